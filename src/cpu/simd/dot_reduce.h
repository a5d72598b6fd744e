/* Rearranges the dot microkernel's partials into row-major accumulators.
 *
 * Stream s of tile t is row s * tile_count + t of the block. One lane of consecutive tiles' partials therefore belongs
 * to consecutive rows, and a transpose makes them contiguous. */
#ifndef AFFINE_CPU_SIMD_DOT_REDUCE_H
#define AFFINE_CPU_SIMD_DOT_REDUCE_H

#include "cpu/simd/dot_microkernel.h"
#include "cpu/simd/pack.h"

typedef struct {
    affine_dot_tiling tiling;
    int k_unroll, stationary_rows;
    int partial_vectors;       /* per tile, over all passes */
    int row_count, tile_count; /* of the streaming operand */
} dot_block;

INLINE int count_partial_vectors(const dot_block *block, int tile_vectors)
{
    return (tile_vectors * block->tiling.streaming_rows + block->k_unroll - 1) >>
           __builtin_ctz((unsigned)block->k_unroll);
}

/* Transposes min(count, LANES) vectors that are `stride` elements apart. */
static void transpose_block(real destination[LANES][LANES], const real *source, int64_t stride, int count)
{
    pack_transposed_block(PACKED_DTYPE, (real *)destination, LANES, (const char *)source, stride * ACCUMULATOR_BYTES,
                          count, VECTOR_ELEMENTS, &(vkeys){0});
}

/* Stores the accumulators with one row per stationary row. */
static void store_stationary_major(const dot_block *block, const vec *partials, real *destination, int64_t stride)
{
    const int k_unroll = block->k_unroll, streaming_rows = block->tiling.streaming_rows,
              rows_per_vector = LANES >> __builtin_ctz((unsigned)k_unroll);
    const int tile_count = block->tile_count, row_count = block->row_count, stationary_rows = block->stationary_rows;
    _Alignas(VECTOR_BYTES) real transposed[LANES][LANES];
    for (int tile = 0; tile < tile_count; tile += LANES) {
        const vec *next = partials + tile * block->partial_vectors;
        for (int pass = 0, first = 0; pass < block->tiling.pass_count; pass++) {
            const int end = first + affine_get_tile_vectors(&block->tiling, pass) * rows_per_vector;
            for (int lane = 0; first < end; first += rows_per_vector) {
                for (int s = 0, row = tile; s < streaming_rows;
                     s++, row += tile_count, lane = (lane + 1) & (k_unroll - 1)) {
                    if (lane == 0)
                        transpose_block(transposed, (const real *)next++, block->partial_vectors * LANES,
                                        tile_count - tile);
                    const int count = (int)affine_min(tile_count - tile, row_count - row);
                    for (int i = 0; i < rows_per_vector && first + i < stationary_rows && count > 0; i++)
                        store(ACCUMULATOR_DTYPE, destination, (first + i) * stride + row, count,
                              load_vector(transposed[i * k_unroll + lane]));
                }
            }
        }
    }
}

/* Stores the accumulators with one row per streaming row, transposing through `buffer`. */
static void store_streaming_major(const dot_block *block, const vec *partials, real *buffer, real *destination,
                                  int64_t stride)
{
    const int64_t width = affine_round_up(block->row_count, LANES);
    _Alignas(VECTOR_BYTES) real transposed[LANES][LANES];
    store_stationary_major(block, partials, buffer, width);
    for (int row = 0; row < block->row_count; row += LANES) {
        for (int column = 0; column < block->stationary_rows; column += LANES) {
            transpose_block(transposed, buffer + column * width + row, width, block->stationary_rows - column);
            for (int i = 0; i < LANES && row + i < block->row_count; i++)
                store(ACCUMULATOR_DTYPE, destination, (row + i) * stride + column, block->stationary_rows - column,
                      load_vector(transposed[i]));
        }
    }
}

#endif

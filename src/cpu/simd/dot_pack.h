/* Packs the stationary operand in the order that the dot microkernel reads it. */
#ifndef AFFINE_CPU_SIMD_DOT_PACK_H
#define AFFINE_CPU_SIMD_DOT_PACK_H

#include "cpu/simd/dot_microkernel.h"

/* Interleaves one vector from each of LANES / k_unroll rows, starting at row `first`, into as many K steps, stored
 * `tile_vectors` vectors apart. */
INLINE void interleave_rows(affine_dtype dtype, int k_unroll, vec *destination, int tile_vectors, affine_matrix source,
                            int64_t first, int64_t k, int64_t count)
{
    vec v[LANES];
    UNROLLED
    for (int i = 0; i < LANES / k_unroll; i++)
        v[i] = load_k_major(dtype, source.data, affine_min(first + i, source.rows - 1) * source.row_stride + k, count);
    transpose_vectors(v, k_unroll);
    UNROLLED
    for (int i = 0; i < LANES / k_unroll; i++)
        destination[i * tile_vectors] = v[i];
}

INLINE void pack_stationary_rows(affine_dtype dtype, int k_unroll, const affine_dot_tiling *tiling, vec *destination,
                                 affine_matrix source)
{
    const int rows_per_vector = LANES / k_unroll;
    for (int pass = 0, first = 0; pass < tiling->pass_count; pass++) {
        const int tile_vectors = affine_get_tile_vectors(tiling, pass);
        for (int64_t k = 0; k < source.columns; k += VECTOR_ELEMENTS, destination += tile_vectors * rows_per_vector)
            for (int i = 0; i < tile_vectors; i++)
                interleave_rows(dtype, k_unroll, destination + i, tile_vectors, source, (first + i) * rows_per_vector,
                                k, source.columns - k);
        first += tile_vectors;
    }
}

INLINE void pack_stationary_typed(affine_dtype dtype, int k_unroll, const affine_dot_tiling *tiling, vec *destination,
                                  affine_matrix source)
{
    WITH_K_UNROLL(dtype, k_unroll, pack_stationary_rows, tiling, destination, source);
}

typedef struct {
    const char *data;
    int64_t vector_bytes; /* stride between stationary vectors */
    bool packed;
    uint16_t key_limit; /* for the streaming operand */
} stationary_operand;

/* Packs `rows` into *buffer and advances it. Skips packing if the layout already matches and there are at most 128
 * streaming rows to amortize it. */
INLINE stationary_operand pack_stationary(affine_matrix rows, int k_unroll, const affine_dot_tiling *tiling,
                                          int64_t streaming_row_count, char **buffer)
{
    const uint16_t key_limit = get_key_limit(scan_keys(rows));
    if (k_unroll == LANES && rows.dtype == PACKED_DTYPE && streaming_row_count <= 128)
        return (stationary_operand){rows.data, affine_get_size_bytes(PACKED_DTYPE, rows.row_stride), false, key_limit};
    const stationary_operand stationary = {
        *buffer, affine_ceil_div(rows.columns, VECTOR_ELEMENTS) * (LANES / k_unroll) * VECTOR_BYTES, true, key_limit};
    WITH_OPERAND(rows.dtype, pack_stationary_typed, k_unroll, tiling, (vec *)*buffer, rows);
    *buffer += tiling->vectors * stationary.vector_bytes;
    return stationary;
}

INLINE operand_view get_stationary_view(const stationary_operand *stationary, int first_vector, int tile_vectors)
{
    const char *data = stationary->data + first_vector * stationary->vector_bytes;
    return stationary->packed ? make_packed_view(data, tile_vectors)
                              : (operand_view){data, stationary->vector_bytes, VECTOR_BYTES};
}

#endif

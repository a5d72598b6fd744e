/* GEMM for a quantized w and many rows of an f32 x: w is dequantized into panels for the packed microkernel.
 *
 * Bound         FMA throughput. Dequantizing a weight costs about as much as multiplying it by two rows.
 * Partitioning  One panel at a time is multiplied by every row of x. A tile's vectors need no transposition, unless w
 *               is transposed.
 * Caching       The panel is in L1 and x in L2. The microkernel prefetches the codes of a later panel.
 * Accumulation  Sequential within a chunk of K, then the chunks in order, whatever the row count. */
#ifndef AFFINE_CPU_SIMD_QUANTIZED_PANELS_H
#define AFFINE_CPU_SIMD_QUANTIZED_PANELS_H

#include "cpu/simd/dequantize.h"
#include "cpu/simd/pack.h"
#include "cpu/simd/packed_microkernel.h"

enum {
    PANEL_WIDTH = (int)NR > (int)AFFINE_TILE_ROWS ? (int)NR : (int)AFFINE_TILE_ROWS,
    PANEL_COLUMNS = PANEL_WIDTH > AFFINE_TILE_ROWS ? 128 : 256
};

static_assert(sizeof(float[PANEL_COLUMNS][PANEL_WIDTH]) <= AFFINE_PANEL_BYTES, "the workspace holds a panel");
static_assert(AFFINE_MAX_PANEL_WIDTH % PANEL_WIDTH == 0 && AFFINE_CHUNK_COLUMNS % PANEL_COLUMNS == 0,
              "the driver's blocks consist of whole panels");

INLINE void dequantize_block_part(affine_weight_format format, const decoded_chunk *w, int64_t block_index, int part,
                                  float *destination)
{
    block_codes block;
    load_block_codes(format, w, block_index, part, &block);
    const block_parameters parameters = load_block_parameters(format, w, block_index, part);
    UNROLLED
    for (int index = 0; index < 8; index++) {
        const int t = index / 2, quad = index % 2;
        const code_quad codes = decode_quad(format, &block, t, quad);
        UNROLLED
        for (int i = 0; i < 4; i++)
            *(vec *)(destination + get_quad_column(format, t, quad, i) * PANEL_WIDTH) =
                get_quad_weight(format, &codes, &parameters, quad, i);
    }
}

INLINE void dequantize_blocks(affine_weight_format format, const decoded_chunk *w, float *restrict destination)
{
    for (int64_t i = 0, count = count_blocks(&w->chunk) * TILE_PARTS; i < count; i++) {
        const int64_t block_index = i / TILE_PARTS;
        const int part = (int)(i % TILE_PARTS);
        dequantize_block_part(format, w, block_index, part,
                              destination + block_index * AFFINE_BLOCK_COLUMNS * PANEL_WIDTH + part * LANES);
    }
}

/* Turns decoded values into weights, for a group size at which every column is a segment of its own. */
static void scale_columns(const tile_chunk *chunk, segment_parameters *parameters, float *destination)
{
    for (int64_t first = 0; first < chunk->column_count; first += MAX_SEGMENTS) {
        tile_chunk columns = *chunk;
        columns.column += first;
        columns.column_count = affine_min(MAX_SEGMENTS, chunk->column_count - first);
        columns.segment_columns = 1;
        decode_parameters(&columns, parameters);
        for (int64_t i = 0; i < columns.column_count * TILE_PARTS; i++) {
            const int64_t column = i / TILE_PARTS;
            const int part = (int)(i % TILE_PARTS);
            vec *weights = (vec *)(destination + (first + column) * PANEL_WIDTH) + part;
            *weights = multiply_add(*weights - get_zero_points(parameters, column, part),
                                    parameters->scales[column][part], get_offsets(parameters, column, part));
        }
    }
}

/* Writes the 16 weights of each column to `destination`, PANEL_WIDTH elements apart, up to the end of the block. */
__attribute__((noinline)) static void dequantize_chunk(decoded_chunk *w, float *destination)
{
    const affine_quantization *quantization = &w->chunk.matrix->quantization;
    const bool has_whole_segments = quantization->group_size % AFFINE_MIN_SEGMENT_COLUMNS == 0;
    segment_parameters *parameters = &w->parameters;
    if (has_whole_segments) {
        decode_parameters(&w->chunk, parameters);
    } else {
        parameters->has_zero_points = parameters->has_offsets = false;
        set_constant_parameters(0, parameters);
        for (int i = 0; i < MAX_SEGMENTS * TILE_PARTS; i++)
            parameters->scales[i / TILE_PARTS][i % TILE_PARTS] = splat(1);
    }
    WITH_FORMAT(quantization->format, dequantize_blocks, w, destination);
    if (!has_whole_segments)
        scale_columns(&w->chunk, parameters, destination);
}

/* Adds the product of x, from column `k`, and `panels` to the accumulators from element `first`. Consecutive groups of
 * NR features are `panel_stride` elements apart. `next_codes` are prefetched meanwhile. */
static void multiply_by_panels(const affine_quantized_product *product, operand_view panels, int64_t panel_stride,
                               affine_region block, affine_matrix next_codes)
{
    vec chunk_totals[AFFINE_MR][NR_VECTORS];
    prefetch_queue prefetcher = {0};
    enqueue_prefetch(&prefetcher, next_codes);
    spread_prefetches(&prefetcher, affine_ceil_div(product->row_count, AFFINE_MR) * affine_ceil_div(block.rows, NR),
                      block.columns);
    microkernel_params params = {
        .x = {(const char *)((const float *)product->x + block.column), product->x_stride_bytes, sizeof(float)},
        .w = panels,
        .k_steps = block.columns,
        .chunk_steps = product->k_chunk,
        .chunk_totals = chunk_totals,
        .prefetcher = &prefetcher,
        .addend_stride = product->accumulator_stride,
        .row_stride = product->accumulator_stride,
        .lower_bound = -INFINITY};
    for (int64_t j = 0; j < block.rows; j += NR, params.w.data += panel_stride * (int64_t)sizeof(float)) {
        params.addend = params.accumulators = product->accumulators + block.row + j;
        run_packed_microkernel(&params, product->row_count, affine_min(NR, block.rows - j));
    }
}

static void multiply_panels(const affine_quantized_product *product)
{
    const affine_quantization *quantization = &product->w.quantization;
    const operand_view panel = {product->panel, sizeof(float), PANEL_WIDTH * sizeof(float)};
    decoded_chunk w;
    initialize_code_tables(quantization->format, &w.tables);
    for (int64_t j = 0; j < product->feature_count; j += PANEL_WIDTH) {
        const int64_t feature = product->feature + j, width = affine_min(PANEL_WIDTH, product->feature_count - j);
        for (int64_t k = product->k_begin; k < product->k_end; k += PANEL_COLUMNS) {
            const int64_t columns = affine_min(PANEL_COLUMNS, product->k_end - k);
            for (int64_t i = 0; i < width; i += AFFINE_TILE_ROWS) {
                w.chunk = get_tile_chunk(product, feature + i, k, columns, get_segment_columns(quantization));
                dequantize_chunk(&w, (float *)product->panel + i);
            }
            multiply_by_panels(product, panel, NR, (affine_region){0, j, width, k, columns},
                               get_codes(&product->w, feature + width,
                                         affine_min(feature + width + PANEL_WIDTH, product->prefetch_end), k, columns));
        }
    }
}

/* K indexes the rows of w, so a dequantized tile is 16 K steps of a K-major operand. */
static void multiply_transposed(const affine_quantized_product *product)
{
    enum { SIDE = AFFINE_TRANSPOSED_SIDE, STEP = AFFINE_TILE_ROWS * SIDE / PANEL_WIDTH };
    const affine_quantization *quantization = &product->w.quantization;
    float *panels = product->panel, *weights = panels + SIDE * SIDE;
    decoded_chunk w;
    initialize_code_tables(quantization->format, &w.tables);
    for (int64_t j = 0; j < product->feature_count; j += SIDE) {
        const int64_t column = product->feature + j, width = affine_min(SIDE, product->feature_count - j);
        for (int64_t k = product->k_begin; k < product->k_end; k += SIDE) {
            const int64_t k_count = affine_min(SIDE, product->k_end - k);
            for (int64_t i = 0; i < k_count; i += AFFINE_TILE_ROWS) {
                for (int64_t first = 0; first < width; first += STEP) {
                    w.chunk = get_tile_chunk(product, k + i, column + first, affine_min(STEP, width - first),
                                             get_segment_columns(quantization));
                    w.chunk.prefetch_distance = product->w.layout.tile_bytes;
                    dequantize_chunk(&w, weights);
                    vkeys keys = {0};
                    for (int64_t row = 0; row < w.chunk.column_count; row += NR)
                        pack_k_major(AFFINE_F32, panels + (first + row) * SIDE + i * NR, NR,
                                     (affine_matrix){weights + row * PANEL_WIDTH, AFFINE_F32,
                                                     affine_min(NR, w.chunk.column_count - row), AFFINE_TILE_ROWS,
                                                     PANEL_WIDTH},
                                     &keys);
                }
            }
            multiply_by_panels(
                product, (operand_view){product->panel, sizeof(float), NR * sizeof(float)}, NR * SIDE,
                (affine_region){0, j, width, k, k_count},
                get_codes(&product->w, k + k_count, affine_min(k + k_count + SIDE, product->w.rows), column, width));
        }
    }
}

#endif

/* affine_linear_dequantize. The host computes the weight in blocks of f64 rows, so that it is rounded once. */
#include "segments.h"
#include "transfer.h"

#include <stdlib.h>

enum { BLOCK_ELEMENTS = 1 << 18 };

typedef struct {
    affine_context *context;
    const affine_linear *layer;
    affine_matrix output;
    affine_matrix block; /* in host memory */
    float *row_weights;
    affine_segment_reader reader;
} dequantizer;

static affine_status read_quantized_rows(dequantizer *state, const affine_weight_segment *segment, int64_t first_row,
                                         affine_matrix block)
{
    affine_segment_reader *reader = &state->reader;
    double *values = block.data;
    for (int64_t i = 0; i < block.rows; i++) {
        AFFINE_TRY(affine_read_segment_row(reader, affine_get_stored_row(state->layer, segment, first_row + i)));
        affine_dequantize_row(&reader->matrix, &reader->row, reader->order, state->row_weights);
        for (int64_t j = 0; j < block.columns; j++)
            *values++ = state->row_weights[j];
    }
    return AFFINE_OK;
}

/* Downloads A to `a` and B's rows from `b_row` to `b`, and adds their scaled product to `values`. */
static affine_status add_product(affine_context *context, const affine_adapter *adapter, affine_matrix a,
                                 affine_matrix b, int64_t b_row, double *values)
{
    AFFINE_TRY(affine_download(context, a, affine_get_adapter_matrix(&adapter->a)));
    AFFINE_TRY(affine_download(
        context, b, affine_get_submatrix(affine_get_adapter_matrix(&adapter->b), b_row, 0, b.rows, b.columns)));
    const double *a_values = a.data, *b_values = b.data;
    for (int64_t i = 0; i < b.rows; i++)
        for (int64_t r = 0; r < a.rows; r++) {
            const double factor = adapter->scale * b_values[i * b.columns + r];
            for (int64_t j = 0; j < a.columns; j++)
                values[i * a.columns + j] += factor * a_values[r * a.columns + j];
        }
    return AFFINE_OK;
}

static affine_status add_adapter(affine_context *context, const affine_adapter *adapter, int64_t first_row,
                                 affine_matrix block)
{
    const int64_t rank = adapter->a.shape[0], begin = affine_max(first_row, adapter->first_row);
    const int64_t rows = affine_min(first_row + block.rows, adapter->first_row + adapter->b.shape[0]) - begin;
    if (rows <= 0)
        return AFFINE_OK;
    double *factors = malloc((size_t)(rank * (block.columns + rows)) * sizeof *factors);
    if (!factors)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for an adapter of rank %" PRId64, rank);
    const affine_matrix a = {factors, AFFINE_F64, rank, block.columns, block.columns};
    const affine_matrix b = {factors + rank * block.columns, AFFINE_F64, rows, rank, rank};
    const affine_status status = add_product(context, adapter, a, b, begin - adapter->first_row,
                                             (double *)block.data + (begin - first_row) * block.columns);
    free(factors);
    return status;
}

/* Writes one group's rows of `segment`. `dense` holds all its groups, and has NULL data if it is quantized. */
static affine_status write_rows(dequantizer *state, const affine_weight_segment *segment, affine_matrix dense,
                                int64_t group)
{
    const affine_linear *layer = state->layer;
    const int64_t rows = segment->matrix.rows, columns = layer->in_features;
    for (int64_t i = 0; i < rows; i += state->block.rows) {
        const affine_matrix block = affine_get_submatrix(state->block, 0, 0, rows - i, columns);
        const int64_t first_row = segment->first_row + i;
        AFFINE_TRY(dense.data ? affine_download(state->context, block,
                                                affine_get_submatrix(dense, group * rows + i, 0, block.rows, columns))
                              : read_quantized_rows(state, segment, first_row, block));
        for (int64_t j = 0; j < layer->adapter_count; j++)
            AFFINE_TRY(add_adapter(state->context, &layer->adapters[j], first_row, block));
        const int64_t output_row = group * affine_count_weight_rows(layer) + first_row;
        AFFINE_TRY(affine_upload(
            state->context, affine_get_submatrix(state->output, output_row, 0, block.rows, columns), block, false));
    }
    return AFFINE_OK;
}

static affine_status write_segment(dequantizer *state, const affine_weight_segment *segment, int64_t group)
{
    if (segment->matrix.quantization.format == AFFINE_WEIGHT_DENSE)
        return write_rows(state, segment, affine_get_dense_segment(state->layer, segment), group);
    affine_status status = affine_segment_reader_open(state->context, segment, group, &state->reader);
    if (status == AFFINE_OK)
        status = write_rows(state, segment, (affine_matrix){0}, group);
    affine_segment_reader_close(&state->reader);
    return status;
}

static affine_status write_groups(dequantizer *state)
{
    const affine_linear *layer = state->layer;
    const affine_weight_segment all_rows = {.matrix.rows = affine_count_weight_rows(layer)};
    for (int64_t group = 0; group < affine_count_matrices(layer); group++) {
        if (!affine_is_quantized(layer))
            AFFINE_TRY(write_rows(state, &all_rows, affine_get_weight_matrix(layer), group));
        for (int64_t i = 0; i < layer->weight.segment_count; i++)
            AFFINE_TRY(write_segment(state, &layer->weight.segments[i], group));
    }
    return AFFINE_OK;
}

static affine_status dequantize_layer(affine_context *context, const affine_linear *layer, const affine_tensor *weight)
{
    AFFINE_REQUIRE(layer);
    AFFINE_TRY(affine_validate_layer(context, "the layer", layer));
    dequantizer state = {context, layer, .output = {0}};
    AFFINE_TRY(affine_validate_operand(context, "weight", weight, affine_get_shape(&layer->weight.dense),
                                       AFFINE_ANY_DTYPE, &state.output));
    AFFINE_TRY(affine_check_layer_overlap(layer, "weight", &state.output));
    if (affine_is_empty(state.output))
        return AFFINE_OK;
    const int64_t columns = layer->in_features;
    const int64_t rows = affine_min(affine_ceil_div(BLOCK_ELEMENTS, columns), affine_count_weight_rows(layer));
    double *values = malloc((size_t)((rows + 1) * columns) * sizeof *values);
    if (!values)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for rows of %" PRId64 " weights", columns);
    state.block = (affine_matrix){values, AFFINE_F64, rows, columns, columns};
    state.row_weights = (float *)(values + rows * columns);
    const affine_status status = write_groups(&state);
    free(values);
    return status;
}

affine_status affine_linear_dequantize(affine_context *context, const affine_linear *layer, const affine_tensor *weight)
{
    AFFINE_WITH_DEVICE_GUARD(context, dequantize_layer(context, layer, weight));
}

#include "checkpoint/dequantize.h"

#include "checkpoint/overflow.h"
#include "checkpoint/row_reader.h"
#include "cpu/cpu.h"
#include "transfer.h"

enum { BATCH_BYTES = 4 << 20 };

typedef struct {
    affine_context *context;
    const affine_stored_weight *weight;
    affine_column_map map;
    affine_quantized_matrix matrix; /* without data */
    affine_matrix destination;
    affine_matrix batch; /* f32 on the host, followed by room for it in a narrower dtype */
    int64_t first_row;   /* of the batch, in its matrix */
} dequantize_state;

static void dequantize_row(void *argument, int64_t row_index, const affine_quantized_row *row, int thread_index)
{
    (void)thread_index;
    const dequantize_state *state = argument;
    affine_dequantize_row(&state->matrix, row, state->map.order,
                          (float *)state->batch.data + (row_index - state->first_row) * state->batch.row_stride);
}

static affine_status check_overflow(const dequantize_state *state, affine_matrix batch)
{
    affine_matrix narrowed = batch;
    narrowed.dtype = state->destination.dtype;
    narrowed.data = affine_get_element_address(batch.data, AFFINE_F32, batch.rows * batch.columns);
    const double value = affine_cpu_convert(narrowed, batch, false, &state->context->device->executor)
                             ? affine_find_overflow(batch, narrowed.dtype)
                             : 0;
    return value == 0 ? AFFINE_OK
                      : affine_fail_overflow(affine_get_tensor_key(state->weight->planes[AFFINE_CODE_PLANE].tensor),
                                             value, narrowed.dtype);
}

static affine_status dequantize_matrix(dequantize_state *state, affine_row_reader *reader, int64_t matrix_index,
                                       bool is_dry_run)
{
    const int64_t rows = state->weight->rows;
    for (state->first_row = 0; state->first_row < rows; state->first_row += state->batch.rows) {
        const affine_matrix batch =
            affine_get_submatrix(state->batch, 0, 0, rows - state->first_row, state->batch.columns);
        const affine_matrix destination = affine_get_submatrix(
            state->destination, matrix_index * rows + state->first_row, 0, batch.rows, batch.columns);
        AFFINE_TRY(affine_visit_rows(reader, state->first_row, batch.rows, dequantize_row, state));
        AFFINE_TRY(is_dry_run ? check_overflow(state, batch)
                              : affine_upload(state->context, destination, batch, false));
    }
    return AFFINE_OK;
}

static affine_status dequantize_matrices(dequantize_state *state, bool is_dry_run)
{
    affine_row_reader_options options = {.executor = &state->context->device->executor,
                                         .weight = state->weight,
                                         .map = &state->map,
                                         .end_row = state->weight->rows,
                                         .group_size = state->matrix.quantization.group_size};
    affine_status status = AFFINE_OK;
    for (; status == AFFINE_OK && options.matrix_index < affine_max(state->weight->matrix_count, 1);
         options.matrix_index++) {
        affine_row_reader *reader;
        status = affine_row_reader_create(&options, &reader);
        if (status == AFFINE_OK)
            status = dequantize_matrix(state, reader, options.matrix_index, is_dry_run);
        affine_row_reader_destroy(reader);
    }
    return status;
}

static affine_status dequantize_weight(dequantize_state *state)
{
    const affine_stored_weight *weight = state->weight;
    const int64_t columns = weight->columns;
    AFFINE_TRY(affine_column_map_create(weight, 0, columns, &state->map));
    affine_quantization quantization = weight->quantization;
    quantization.group_size = affine_get_group_size(state->map.group_size, columns);
    state->matrix = affine_make_quantized_matrix(NULL, quantization, weight->rows, columns);
    const int64_t batch_rows = affine_min(affine_ceil_div(BATCH_BYTES / sizeof(float), columns), weight->rows);
    state->batch = (affine_matrix){malloc((size_t)(batch_rows * columns) * (sizeof(float) + sizeof(uint16_t))),
                                   AFFINE_F32, batch_rows, columns, columns};
    if (!state->batch.data)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a read buffer");
    if (affine_can_overflow(AFFINE_F32, state->destination.dtype))
        AFFINE_TRY(dequantize_matrices(state, true));
    return dequantize_matrices(state, false);
}

affine_status affine_read_dequantized(affine_context *context, const affine_stored_weight *weight,
                                      affine_matrix destination)
{
    dequantize_state state = {.context = context, .weight = weight, .destination = destination};
    const affine_status status = dequantize_weight(&state);
    affine_column_map_clear(&state.map);
    free(state.batch.data);
    return status;
}

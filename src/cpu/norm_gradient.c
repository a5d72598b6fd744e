/* The operations of core/norm.h, in f64 on chunks of a row. They take a small part of a backward pass's time. */
#include "cpu/cpu.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"

#include <math.h>

enum { CHUNK_COLUMNS = 256, CYCLES_PER_ELEMENT = 4 };

typedef double row_chunk[CHUNK_COLUMNS];

static const affine_executor one_thread = {.thread_count = 1};

/* Returns the number of elements loaded. */
static int64_t load_chunk(affine_matrix matrix, int64_t row, int64_t column, row_chunk values)
{
    const affine_matrix chunk = affine_get_submatrix(matrix, row, column, 1, CHUNK_COLUMNS);
    affine_cpu_convert((affine_matrix){values, AFFINE_F64, 1, chunk.columns, chunk.columns}, chunk, false, &one_thread);
    return chunk.columns;
}

static void store_chunk(affine_matrix matrix, int64_t row, int64_t column, row_chunk values, bool accumulate)
{
    const affine_matrix chunk = affine_get_submatrix(matrix, row, column, 1, CHUNK_COLUMNS);
    row_chunk previous;
    for (int64_t j = 0, count = accumulate ? load_chunk(matrix, row, column, previous) : 0; j < count; j++)
        values[j] += previous[j];
    affine_cpu_convert(chunk, (affine_matrix){values, AFFINE_F64, 1, chunk.columns, chunk.columns}, false, &one_thread);
}

static double load_inverse_rms(const affine_norm_params *params, int64_t row)
{
    return affine_load(params->inverse_rms.data, params->inverse_rms.dtype, row * params->inverse_rms.row_stride);
}

static void normalize_row(void *argument, int64_t row, int thread)
{
    (void)thread;
    const affine_norm_params *params = argument;
    row_chunk x, weight;
    double sum = 0;
    for (int64_t column = 0; column < params->x.columns; column += CHUNK_COLUMNS)
        for (int64_t j = 0, count = load_chunk(params->x, row, column, x); j < count; j++)
            sum += x[j] * x[j];
    const double inverse_rms = 1 / sqrt(sum / (double)params->x.columns + params->epsilon);
    affine_store(params->inverse_rms.data, params->inverse_rms.dtype, row * params->inverse_rms.row_stride,
                 inverse_rms);
    for (int64_t column = 0; params->normalized.data && column < params->x.columns; column += CHUNK_COLUMNS) {
        load_chunk(params->weight, 0, column, weight);
        for (int64_t j = 0, count = load_chunk(params->x, row, column, x); j < count; j++)
            x[j] *= inverse_rms * weight[j];
        store_chunk(params->normalized, row, column, x, false);
    }
}

/* Loads x, and grad_normalized times the weight. Returns the number of elements. */
static int64_t load_gradient_chunk(const affine_norm_params *params, int64_t row, int64_t column, row_chunk x,
                                   row_chunk gradient)
{
    load_chunk(params->weight, 0, column, x);
    for (int64_t j = 0, count = load_chunk(params->grad_normalized, row, column, gradient); j < count; j++)
        gradient[j] *= x[j];
    return load_chunk(params->x, row, column, x);
}

static void compute_grad_x_row(void *argument, int64_t index, int thread)
{
    (void)thread;
    const affine_norm_params *params = argument;
    const int64_t row = affine_get_gradient_rows(params).start + index;
    const double inverse_rms = load_inverse_rms(params, row);
    row_chunk x, gradient;
    double sum = 0;
    for (int64_t column = 0; column < params->x.columns; column += CHUNK_COLUMNS)
        for (int64_t j = 0, count = load_gradient_chunk(params, row, column, x, gradient); j < count; j++)
            sum += gradient[j] * x[j];
    const double mean = sum * inverse_rms / (double)params->x.columns;
    for (int64_t column = 0; column < params->x.columns; column += CHUNK_COLUMNS) {
        for (int64_t j = 0, count = load_gradient_chunk(params, row, column, x, gradient); j < count; j++)
            gradient[j] = inverse_rms * (gradient[j] - x[j] * inverse_rms * mean);
        store_chunk(params->grad_x, row, column, gradient, params->accumulate_grad_x);
    }
}

static void compute_grad_weight_chunk(void *argument, int64_t index, int thread)
{
    (void)thread;
    const affine_norm_params *params = argument;
    const affine_row_range rows = affine_get_gradient_rows(params);
    const int64_t column = index * CHUNK_COLUMNS;
    row_chunk x, gradient, sums = {0};
    for (int64_t row = rows.start; row < rows.end; row++) {
        const double inverse_rms = load_inverse_rms(params, row);
        load_chunk(params->x, row, column, x);
        for (int64_t j = 0, count = load_chunk(params->grad_normalized, row, column, gradient); j < count; j++)
            sums[j] += gradient[j] * x[j] * inverse_rms;
    }
    store_chunk(params->grad_weight, 0, column, sums, params->accumulate_grad_weight);
}

static void run_loop(affine_device_state *device, const affine_norm_params *params, int64_t count,
                     affine_loop_body *body)
{
    const int worker_count = affine_select_thread_count(
        CYCLES_PER_ELEMENT * (double)params->x.rows * (double)params->x.columns, device->properties.processor_count);
    affine_parallel_for_workers(&device->executor, worker_count, count, body, (void *)params);
}

affine_status affine_cpu_normalize(affine_device_state *device, const affine_norm_params *params)
{
    run_loop(device, params, params->x.rows, normalize_row);
    return AFFINE_OK;
}

affine_status affine_cpu_compute_norm_gradient(affine_device_state *device, const affine_norm_params *params)
{
    const affine_row_range rows = affine_get_gradient_rows(params);
    if (params->grad_x.data && rows.end > rows.start)
        run_loop(device, params, rows.end - rows.start, compute_grad_x_row);
    if (params->grad_weight.data)
        run_loop(device, params, affine_ceil_div(params->x.columns, CHUNK_COLUMNS), compute_grad_weight_chunk);
    return AFFINE_OK;
}

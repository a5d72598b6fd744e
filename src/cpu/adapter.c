/* LoRA adapters at one row. They are a few percent of a layer's work, so one thread runs portable vectors. */
#include "cpu/cpu.h"
#include "cpu/operations.h"

#include <math.h>
#include <string.h>

typedef float float4 __attribute__((vector_size(4 * sizeof(float))));

static float4 load_float4(const float *source)
{
    float4 values;
    memcpy(&values, source, sizeof values);
    return values;
}

static inline float compute_dot_product(const float *a, const float *b, int64_t length)
{
    float4 sums[4] = {0}; /* Independent sums hide the latency of an addition. */
    int64_t i = 0;
    for (; i + 16 <= length; i += 16)
        for (int64_t j = 0; j < 4; j++)
            sums[j] += load_float4(a + i + 4 * j) * load_float4(b + i + 4 * j);
    for (; i + 4 <= length; i += 4)
        sums[0] += load_float4(a + i) * load_float4(b + i);
    const float4 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    float total = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    for (; i < length; i++)
        total += a[i] * b[i];
    return total;
}

static void convert_row(float *destination, affine_matrix source, int64_t row, int64_t column, int64_t count)
{
    static const affine_executor one_thread = {.thread_count = 1};
    if (count > 0)
        affine_cpu_convert((affine_matrix){destination, AFFINE_F32, 1, count, count},
                           affine_get_submatrix(source, row, column, 1, count), false, &one_thread);
}

/* Squares are summed in f64, where they neither overflow nor underflow. */
static void normalize_row(const affine_adapter_params *params, float *x)
{
    enum { CHUNK_LENGTH = 512 };
    const int64_t length = params->x.columns;
    double sums[4] = {0};
    for (int64_t i = 0; i < length; i++)
        sums[i % 4] += (double)x[i] * x[i];
    const double mean_square = (sums[0] + sums[1] + sums[2] + sums[3]) / (double)length;
    const float inverse_rms = (float)(1 / sqrt(mean_square + params->norm_epsilon));
    float weights[CHUNK_LENGTH];
    for (int64_t first = 0; first < length; first += CHUNK_LENGTH) {
        const int64_t count = affine_min(CHUNK_LENGTH, length - first);
        convert_row(weights, params->norm_weight, 0, first, count);
        for (int64_t i = 0; i < count; i++)
            x[first + i] = x[first + i] * inverse_rms * weights[i];
    }
}

static void add_range(const affine_adapter_range *range, const float *x, int64_t length, float *hidden, float *output)
{
    for (int64_t j = 0; j < range->rank; j++)
        hidden[j] =
            length > 0 ? (float)range->scale * compute_dot_product(x, (const float *)range->a + j * length, length) : 0;
    for (int64_t i = 0; range->rank > 0 && i < range->rows; i++)
        output[range->first_row + i] +=
            compute_dot_product(hidden, (const float *)range->b + i * range->rank, range->rank);
}

affine_status affine_cpu_apply_adapters(affine_device_state *device, const affine_adapter_params *params)
{
    (void)device;
    float *x = params->x_copy.data;
    for (int64_t row = 0; row < params->x.rows; row++) {
        float *output = (float *)params->output.data + row * params->output.row_stride;
        convert_row(x, params->x, row, 0, params->x.columns);
        if (params->norm_weight.data)
            normalize_row(params, x);
        if (params->bias.data)
            convert_row(output, params->bias, 0, 0, params->output.columns);
        else
            memset(output, 0, (size_t)params->output.columns * sizeof *output);
        for (int i = 0; i < params->range_count; i++)
            add_range(&params->ranges[i], x, params->x.columns, params->hidden.data, output);
    }
    return AFFINE_OK;
}

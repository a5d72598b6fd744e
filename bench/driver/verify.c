#include "driver/verify.h"

#include "core/random.h"
#include "gemm.h"
#include "reference/backend.h"
#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    PERIOD = 1048573, /* of the data, so that filling a large tensor is mostly copying; a prime */
    MAX_SAMPLED_ROWS = 16,
    MAX_BIAS_TERMS = 1 << 20, /* over all samples of grad_bias */
};

void bench_fill_inputs(const bench_case *spec, char *tensor_buffer)
{
    for (int t = 0; t < BENCH_Y; t++) {
        const bench_tensor *tensor = &spec->tensors[t];
        const int64_t count = spec->group_count * tensor->rows * tensor->columns;
        const double scale = t >= BENCH_WEIGHT && t < BENCH_BIAS ? 3 / sqrt((double)tensor->columns) : 1;
        char *data = tensor_buffer + tensor->offset;
        for (int64_t i = 0; t == BENCH_OFFSETS && i < count; i++)
            ((int32_t *)data)[i] = (int32_t)bench_get_expert_offset(spec, i);
        for (int64_t i = 0; t != BENCH_OFFSETS && i < affine_min(count, PERIOD); i++) {
            const double uniform = affine_uniform((uint64_t)t, (uint64_t)i);
            const double class = floor((uniform + 1) / 2 * (double)spec->widths[spec->layer_count]);
            affine_store(data, tensor->dtype, i, t == BENCH_TARGET ? class : scale * uniform);
        }
        for (int64_t done = PERIOD; done < count; done += PERIOD)
            memcpy(affine_get_element_address(data, tensor->dtype, done), data,
                   (size_t)affine_get_size_bytes(tensor->dtype, affine_min(PERIOD, count - done)));
    }
}

void bench_poison_outputs(const bench_case *spec, char *tensor_buffer)
{
    memset(tensor_buffer + spec->outputs_offset, 0xFF, spec->buffer_bytes - spec->outputs_offset);
}

typedef struct {
    const bench_case *spec;
    const char *tensor_buffer;
    char *vectors[2];      /* in the case's dtype: a row of a GEMM's x, and the next layer's */
    double *column_buffer; /* for compute_grad_z_column */
} reference_state;

/* Returns index number `sample` of `sample_count` among `count`: all of them if there are few, else the last, which is
 * in a partial tile, and others at random. */
static int64_t select_index(int64_t sample, int64_t sample_count, int64_t count, uint64_t seed)
{
    if (count <= sample_count || sample == 0)
        return count - 1 - sample;
    return (int64_t)(affine_random(seed, (uint64_t)sample) % (uint64_t)count);
}

/* `row_count` rows of a tensor, from `row`, which counts through the groups. An absent tensor has NULL data. */
static affine_matrix get_rows(const reference_state *state, int tensor, int64_t row, int64_t row_count)
{
    const int64_t columns = state->spec->tensors[tensor].columns;
    const void *data = bench_get_data(state->spec, state->tensor_buffer, tensor);
    return (affine_matrix){data ? affine_get_element_address(data, state->spec->dtype, row * columns) : NULL,
                           state->spec->dtype, row_count, columns, columns};
}

/* One element of the GEMM that computes `output`, given that row of its x as a dense vector. */
static double compute_element(const reference_state *state, int layer, int output, const void *x_row, int64_t row,
                              int64_t column)
{
    const bench_case *spec = state->spec;
    affine_problem problem = bench_make_problem(spec, layer, output);
    problem.x.row_stride = problem.x.group_stride = 0;
    problem.x_transposed = problem.quantize_activations = false;
    problem.w_quantization = (affine_quantization){0};
    int64_t expert = 0;
    while (expert + 1 < spec->expert_count && bench_get_expert_offset(spec, expert + 1) <= row)
        expert++;
    const int w = output == BENCH_GRAD_WEIGHT ? BENCH_X : BENCH_WEIGHT + layer;
    const affine_operands operands = {.x = x_row,
                                      .w = get_rows(state, w, expert * affine_get_weight_rows(&problem), 1).data,
                                      .bias = get_rows(state, BENCH_BIAS + layer, expert, 1).data,
                                      .residual = bench_get_data(spec, state->tensor_buffer, BENCH_RESIDUAL)};
    return affine_compute_reference(&problem, &operands, row / problem.m, row % problem.m, column,
                                    (affine_tolerance){0})
        .y.value;
}

/* Returns the input of the last layer. */
static const void *compute_hidden_row(const reference_state *state, int64_t row)
{
    const bench_case *spec = state->spec;
    const void *x_row = get_rows(state, BENCH_X, row, 1).data;
    for (int layer = 0; layer < spec->layer_count - 1; layer++) {
        char *y_row = state->vectors[layer % 2];
        for (int64_t column = 0; column < spec->widths[layer + 1]; column++)
            affine_store(y_row, spec->dtype, column, compute_element(state, layer, BENCH_Y, x_row, row, column));
        x_row = y_row;
    }
    return x_row;
}

static const void *compute_grad_z_row(const reference_state *state, int64_t row)
{
    const bench_case *spec = state->spec;
    const int64_t columns = spec->tensors[BENCH_WEIGHT].rows;
    affine_reference_gradient(&(affine_gradient_params){.groups = 1,
                                                        .grad_y = get_rows(state, BENCH_GRAD_Y, row, 1),
                                                        .z = get_rows(state, BENCH_PREACTIVATION, row, 1),
                                                        .grad_z = {state->vectors[0], spec->dtype, 1, columns, columns},
                                                        .activation = spec->activation,
                                                        .gated = spec->gated});
    return state->vectors[0];
}

/* Writes the column of grad_z for one row of the weight to vectors[0], and returns its sum. The column is the gradient
 * of a layer with a single output, whose z is gathered here because a gate's two columns are not adjacent. */
static double compute_grad_z_column(const reference_state *state, int64_t weight_row)
{
    const bench_case *spec = state->spec;
    const int64_t rows = spec->rows, out = spec->widths[1], width = spec->gated ? 2 : 1;
    const int64_t first_row = weight_row / (width * out) * rows, column = weight_row % out,
                  half = weight_row / out % width;
    const affine_matrix source = get_rows(state, BENCH_PREACTIVATION, first_row, rows);
    double *z = state->column_buffer, *grad_z = z + rows * width, sums[2];
    for (int64_t i = 0; source.data && i < rows * width; i++)
        z[i] = affine_load(source.data, source.dtype, i * out + column);
    affine_reference_gradient(&(affine_gradient_params){
        .groups = 1,
        .grad_y = affine_get_submatrix(get_rows(state, BENCH_GRAD_Y, first_row, rows), 0, column, rows, 1),
        .z = {z, AFFINE_F64, rows, width, width},
        .grad_z = {grad_z, AFFINE_F64, rows, width, width},
        .grad_bias = {sums, AFFINE_F64, 1, width, width},
        .activation = spec->activation,
        .gated = spec->gated});
    for (int64_t row = 0; row < rows; row++)
        affine_store(state->vectors[0], spec->dtype, row, grad_z[row * width + half]);
    return sums[half];
}

static const void *compute_x_row(const reference_state *state, int output, int64_t row)
{
    if (output != BENCH_GRAD_WEIGHT)
        return output == BENCH_Y ? compute_hidden_row(state, row) : compute_grad_z_row(state, row);
    compute_grad_z_column(state, row);
    return state->vectors[0];
}

static void add_sample(bench_samples *samples, int64_t index, double value)
{
    samples->indices[samples->count] = index;
    samples->values[samples->count++] = value;
}

static void sample_gemm(const reference_state *state, int output, bench_samples *samples)
{
    const bench_case *spec = state->spec;
    const int64_t rows = spec->group_count * spec->tensors[output].rows, columns = spec->tensors[output].columns;
    const int64_t sampled_rows = affine_min(rows, MAX_SAMPLED_ROWS);
    const int64_t sampled_columns = affine_min(columns, BENCH_MAX_SAMPLES / sampled_rows);
    for (int64_t i = 0; i < sampled_rows; i++) {
        const int64_t row = select_index(i, sampled_rows, rows, 0);
        const void *x_row = compute_x_row(state, output, row);
        for (int64_t j = 0; j < sampled_columns; j++) {
            const int64_t column = select_index(j, sampled_columns, columns, (uint64_t)i + 1);
            add_sample(samples, row * columns + column,
                       compute_element(state, spec->layer_count - 1, output, x_row, row, column));
        }
    }
}

/* For grad_bias, and for the y of a training case. */
static void sample_elements(const reference_state *state, int output, int64_t max_count, bench_samples *samples)
{
    const bench_case *spec = state->spec;
    const int64_t count = spec->group_count * spec->tensors[output].rows * spec->tensors[output].columns;
    const int64_t sample_count = affine_min(count, affine_min(max_count, BENCH_MAX_SAMPLES));
    for (int64_t i = 0; i < sample_count; i++) {
        const int64_t index = select_index(i, sample_count, count, 0);
        add_sample(samples, index,
                   output == BENCH_GRAD_BIAS
                       ? compute_grad_z_column(state, index)
                       : affine_load(bench_get_data(spec, state->tensor_buffer, output), spec->dtype, index));
    }
}

static void sample_output(const reference_state *state, int output, bench_samples *samples)
{
    const bench_case *spec = state->spec;
    samples->count = 0;
    if (spec->tensors[output].rows == 0)
        return;
    if (spec->kind == BENCH_TRAIN)
        sample_elements(state, output, BENCH_MAX_SAMPLES, samples);
    else if (output == BENCH_GRAD_BIAS)
        sample_elements(state, output, affine_max(MAX_BIAS_TERMS / spec->rows, MAX_SAMPLED_ROWS), samples);
    else
        sample_gemm(state, output, samples);
}

affine_status bench_compute_expected(const bench_case *spec, const char *tensor_buffer, bench_expected *expected)
{
    int64_t max_length = spec->rows;
    for (int layer = 0; layer < spec->layer_count; layer++)
        max_length = affine_max(max_length, spec->tensors[BENCH_WEIGHT + layer].rows);
    /* Two vectors, and two matrices of two columns. */
    double *workspace = calloc(6 * (size_t)max_length, sizeof *workspace);
    if (!workspace)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for vectors of %" PRId64 " elements", max_length);
    const reference_state state = {
        spec, tensor_buffer, {(char *)workspace, (char *)(workspace + max_length)}, workspace + 2 * max_length};
    for (int output = BENCH_Y; output < BENCH_TENSOR_COUNT; output++)
        sample_output(&state, output, &expected->outputs[output - BENCH_Y]);
    free(workspace);
    return AFFINE_OK;
}

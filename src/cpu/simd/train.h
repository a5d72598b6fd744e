/* Vectorized losses, scaled gradients and optimizers. */
#ifndef AFFINE_CPU_SIMD_TRAIN_H
#define AFFINE_CPU_SIMD_TRAIN_H

#include "cpu/simd/elements.h"
#include "cpu/simd/gated.h"

#include <string.h>

/* A loss's tensors may mix f64 with narrower dtypes. A tensor whose accumulator dtype differs from y's uses scalar
 * code. */
INLINE vec load_any(affine_dtype dtype, const void *row, int64_t j, int64_t count)
{
    if (affine_get_accumulator_dtype(dtype) == ACCUMULATOR_DTYPE)
        return load(dtype, row, j, count);
    real values[LANES] = {0};
    for (int64_t lane = 0; lane < count; lane++)
        values[lane] = (real)affine_load(row, dtype, j + lane);
    return load_vector(values);
}

INLINE void store_any(affine_dtype dtype, void *row, int64_t j, int64_t count, vec v)
{
    if (affine_get_accumulator_dtype(dtype) == ACCUMULATOR_DTYPE) {
        store(dtype, row, j, count, v);
        return;
    }
    real values[LANES];
    store_vector(values, v);
    for (int64_t lane = 0; lane < count; lane++)
        affine_store(row, dtype, j + lane, values[lane]);
}

/* Elements accumulated in a vector before the sum is added to a double, which limits the rounding error. */
enum { LOSS_BLOCK = 32 * LANES };

typedef struct {
    vec sum, max_logit;
    const affine_loss_params *params;
    const void *y, *target;
    void *grad_y;       /* may be NULL */
    real scale, weight; /* gradient scale; for cross-entropy, weight = scale / sum of exponentials */
    int64_t label;
} loss_row;

INLINE void accumulate_squared_error(loss_row *row, int64_t start, int64_t j, int64_t count)
{
    const affine_loss_params *params = row->params;
    const vec error =
        load(params->y.dtype, row->y, start + j, count) - load_any(params->target.dtype, row->target, start + j, count);
    row->sum = multiply_add(error, error, row->sum);
    if (row->grad_y)
        store_any(params->grad_y.dtype, row->grad_y, start + j, count, error * (2 * row->scale));
}

INLINE double compute_squared_error(loss_row *row, int64_t begin, int64_t end)
{
    double total = 0;
    for (; begin < end; begin += LOSS_BLOCK) {
        row->sum = splat(0);
        FOR_EACH_VECTOR(affine_min(LOSS_BLOCK, end - begin), accumulate_squared_error, row, begin);
        total += sum_lanes(row->sum);
    }
    return total;
}

INLINE vec load_logits(const loss_row *row, int64_t j, int64_t count)
{
    const vec logits = load(row->params->y.dtype, row->y, j, count);
    return count < LANES ? blend(make_prefix_mask(count), logits, splat(-INFINITY)) : logits;
}

INLINE void update_max_logit(loss_row *row, int64_t j, int64_t count)
{
    row->max_logit = max_keep_nan(row->max_logit, load_logits(row, j, count));
}

INLINE void add_exponentials(loss_row *row, int64_t start, int64_t j, int64_t count)
{
    row->sum += exp_minus(load_logits(row, start + j, count) - row->max_logit, 0);
}

INLINE void store_softmax_gradient(loss_row *row, int64_t j, int64_t count)
{
    const vmask is_label = make_lane_indices() == (lane_mask)affine_max(affine_min(row->label - j, LANES), -1);
    const vec scaled_probability = exp_minus(load_logits(row, j, count) - row->max_logit, 0) * row->weight;
    store_any(row->params->grad_y.dtype, row->grad_y, j, count,
              scaled_probability - blend(is_label, splat(row->scale), splat(0)));
}

INLINE double compute_cross_entropy(loss_row *row, int64_t classes)
{
    row->max_logit = splat(-INFINITY);
    FOR_EACH_VECTOR(classes, update_max_logit, row);
    UNROLLED
    for (int level = 0; level < LANES_LOG2; level++) {
        vec other = row->max_logit;
        transpose_2x2(&row->max_logit, &other, 1 << level);
        row->max_logit = max_keep_nan(row->max_logit, other);
    }
    double total = 0;
    for (int64_t begin = 0; begin < classes; begin += LOSS_BLOCK) {
        row->sum = splat(0);
        FOR_EACH_VECTOR(affine_min(LOSS_BLOCK, classes - begin), add_exponentials, row, begin);
        total += sum_lanes(row->sum);
    }
    const double margin = (double)row->max_logit[0] - load(row->params->y.dtype, row->y, row->label, 1)[0];
    row->weight = (real)(row->scale / total);
    if (row->grad_y)
        FOR_EACH_VECTOR(classes, store_softmax_gradient, row);
    return margin + log(total);
}

static double compute_loss_region(const affine_loss_params *params, affine_region region, double scale)
{
    double total = 0;
    for (int64_t i = region.row; i < region.row + region.rows; i++) {
        loss_row row = {.params = params,
                        .y = get_row(params->y, i),
                        .target = get_row(params->target, i),
                        .grad_y = params->grad_y.data ? get_row(params->grad_y, i) : NULL,
                        .scale = (real)scale};
        if (params->kind == AFFINE_LOSS_MSE) {
            total += compute_squared_error(&row, region.column, region.column + region.columns);
        } else if (!affine_is_ignored_row(&params->target, i)) {
            row.label = (int64_t)affine_load_class_target(&params->target, i);
            total += compute_cross_entropy(&row, region.columns);
        } else if (row.grad_y) {
            memset(row.grad_y, 0, (size_t)affine_get_size_bytes(params->grad_y.dtype, region.columns));
        }
    }
    return total;
}

typedef struct {
    const affine_gradient_params *params;
    const void *grad_y, *z; /* z may be NULL */
    void *grad_z;           /* may be NULL */
    vec scale, maximum;
} scaled_gradient_row;

/* Updates the maximum, and returns the scaled gradient. */
INLINE vec track_and_scale(scaled_gradient_row *row, vec gradient)
{
    const vec magnitude = abs_vector(gradient);
    row->maximum = blend((magnitude > row->maximum) & (magnitude < (real)INFINITY), magnitude, row->maximum);
    return gradient * row->scale;
}

INLINE void scale_gated_gradient(scaled_gradient_row *row, int64_t column, int64_t count, vec grad_y)
{
    const affine_gradient_params *params = row->params;
    const int64_t gate = affine_get_gradient_feature(params, column, false),
                  up_offset = affine_get_gradient_feature(params, column, true) - gate;
    const affine_dtype dtype = params->z.dtype;
    gated_pair gradient =
        gate_backward(params->activation,
                      load_gated(dtype, affine_get_element_address(row->z, dtype, gate), up_offset, 0, count), grad_y);
    gradient.gate = track_and_scale(row, gradient.gate);
    gradient.up = track_and_scale(row, gradient.up);
    if (row->grad_z)
        store_gated(dtype, affine_get_element_address(row->grad_z, dtype, gate), up_offset, 0, count, gradient);
}

INLINE void scale_gradient_vector(scaled_gradient_row *row, int64_t start, int64_t j, int64_t count)
{
    const affine_gradient_params *params = row->params;
    const int64_t column = start + j;
    vec gradient = load(params->grad_y.dtype, row->grad_y, column, count);
    if (params->gated) {
        scale_gated_gradient(row, column, count, gradient);
        return;
    }
    if (row->z)
        gradient = activation_backward(params->activation, load(params->z.dtype, row->z, column, count), gradient);
    gradient = track_and_scale(row, gradient);
    if (row->grad_z)
        store(params->grad_z.dtype, row->grad_z, column, count, gradient);
}

static float scale_gradient_region(const affine_gradient_params *params, affine_region region, float scale)
{
    scaled_gradient_row row = {.params = params, .scale = splat(scale), .maximum = splat(0)};
    for (int64_t i = region.row; i < region.row + region.rows; i++) {
        row.grad_y = get_row(params->grad_y, i);
        row.z = params->gated || params->activation != AFFINE_ACTIVATION_NONE ? get_row(params->z, i) : NULL;
        row.grad_z = params->grad_z.data ? get_row(params->grad_z, i) : NULL;
        FOR_EACH_VECTOR(region.columns, scale_gradient_vector, &row, region.column);
    }
    real maximum = 0;
    for (int lane = 0; lane < LANES; lane++)
        maximum = row.maximum[lane] > maximum ? row.maximum[lane] : maximum;
    return (float)maximum;
}

/* Pointers start at the task's first parameter. The state buffers are padded, so only `parameters` needs a masked
 * tail. */
typedef struct {
    void *parameters;
    const real *gradient;
    real *momentum, *variance, *master;
    real step_size, decay_factor, inverse_bias_correction2, weight_decay, epsilon, beta1, one_minus_beta1, beta2,
        one_minus_beta2, clip_factor;
} step_operands;

INLINE vec load_parameters(affine_dtype dtype, const step_operands *operands, int64_t j, int64_t count)
{
    const vec stored = load(dtype, operands->parameters, j, count);
#if ACCUMULATOR_BYTES == 4
    if (dtype != AFFINE_F32) {
        const vec master = load_vector(operands->master + j);
        return blend((vbits)upconvert(dtype, downconvert(dtype, master)) == (vbits)stored, master, stored);
    }
#endif
    return stored;
}

INLINE void step_vector(affine_dtype dtype, const step_operands *operands, int64_t j, int64_t count)
{
    vec value = load_parameters(dtype, operands, j, count),
        update = load(ACCUMULATOR_DTYPE, operands->gradient, j, count) * operands->clip_factor;
    if (operands->variance) {
        const vec mean = multiply_add(load_vector(operands->momentum + j), splat(operands->beta1),
                                      update * operands->one_minus_beta1);
        const vec square = multiply_add(load_vector(operands->variance + j), splat(operands->beta2),
                                        update * operands->one_minus_beta2 * update);
        store_vector(operands->momentum + j, mean);
        store_vector(operands->variance + j, square);
        value *= operands->decay_factor;
        update = mean /
                 multiply_add(square_root(square), splat(operands->inverse_bias_correction2), splat(operands->epsilon));
    } else {
        if (operands->weight_decay != 0)
            update = multiply_add(value, splat(operands->weight_decay), update);
        if (operands->momentum) {
            update = multiply_add(load_vector(operands->momentum + j), splat(operands->beta1), update);
            store_vector(operands->momentum + j, update);
        }
    }
    value = multiply_add(update, splat(-operands->step_size), value);
    if (dtype != ACCUMULATOR_DTYPE)
        store_vector(operands->master + j, value);
    store(dtype, operands->parameters, j, count, value);
}

INLINE void step_typed(affine_dtype dtype, const step_operands *operands, int64_t count)
{
    FOR_EACH_VECTOR(count, step_vector, dtype, operands);
}

static void step_segment(const affine_step_factors *factors, const affine_segment *segment, int64_t first,
                         int64_t count)
{
    const affine_step_params *params = factors->params;
    const affine_trainer_options *options = &params->options;
    const int64_t start = segment->start + first;
    const step_operands operands = {
        .parameters = affine_get_element_address(segment->data, params->dtype, first),
        .gradient = (const real *)params->gradient + start,
        .momentum = params->momentum ? (real *)params->momentum + start : NULL,
        .variance = params->variance ? (real *)params->variance + start : NULL,
        .master = params->master ? affine_get_element_address(params->master, AFFINE_F32, start) : NULL,
        .step_size = (real)factors->step_size,
        .decay_factor = (real)factors->decay_factor,
        .inverse_bias_correction2 = (real)factors->inverse_bias_correction2,
        .weight_decay = (real)options->weight_decay,
        .epsilon = (real)options->epsilon,
        .beta1 = (real)(params->variance ? options->beta1 : options->momentum),
        .one_minus_beta1 = (real)(1 - options->beta1),
        .beta2 = (real)options->beta2,
        .one_minus_beta2 = (real)(1 - options->beta2),
        .clip_factor = (real)affine_get_clip_factor(params),
    };
    WITH_DTYPE(params->dtype, step_typed, &operands, count);
}

#endif

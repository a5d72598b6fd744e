/* Parameters of the device operations other than a single GEMM. Devices may assume that they are validated. */
#ifndef AFFINE_CORE_OPERATIONS_H
#define AFFINE_CORE_OPERATIONS_H

#include "core/problem.h"

#include <affine/train.h>

/* The elementwise kernel of the backward pass, which reads grad_y once:
 *
 *     grad_z = grad_y activation'(z)
 *     gated:   grad_z[j] = grad_y[j] z[n + j] activation'(z[j]), and grad_z[n + j] = grad_y[j] activation(z[j])
 *     grad_bias[group] (+)= the sum of the group's unrounded rows of grad_z, in a fixed order
 *
 * The ReLU gradient is a select: 0 where z <= 0, else grad_y. rows may be 0; n and groups are positive.
 *
 * If is_scaled, grad_y and grad_z hold their values times powers of two (see gradient_scale.h), and grad_bias its true
 * value, which may be summed from the rounded grad_z. There is then one group, at least one row and no accumulation.
 * grad_z is required, and has z's dtype if there is a z; grad_y has that dtype or f32. grad_z may alias grad_y if it
 * has no exponent. */
typedef struct {
    int64_t groups;          /* divides the row count */
    affine_matrix grad_y;    /* [rows, n] */
    affine_matrix z;         /* [rows, n or 2n], grad_y's dtype; unused without an activation or gate */
    affine_matrix grad_z;    /* same shape and dtype as z; data is NULL if not requested */
    affine_matrix grad_bias; /* [groups, n or 2n], any dtype with grad_y's accumulator dtype; optional like grad_z */
    affine_activation activation;
    affine_gate_layout gate_layout; /* of z, grad_z and grad_bias; the formula above is for AFFINE_GATE_FIRST */
    bool gated, accumulate, is_scaled;
    const int *grad_y_exponent; /* in device memory; NULL stands for 0 */
    int *grad_z_exponent;       /* likewise; set by affine_update_scale_exponent from grad_z's largest magnitude */
} affine_gradient_params;

/* Returns the column of z, grad_z and grad_bias that holds the gate of grad_y's `column`, or its up value. */
AFFINE_INLINE int64_t affine_get_gradient_feature(const affine_gradient_params *params, int64_t column, bool is_up)
{
    return affine_locate_gated_feature(params->gate_layout, params->grad_y.columns, column, is_up);
}

/* Parameters of affine_loss. The dtypes are independent. Accumulates in a fixed order, in f64 if y is f64 and otherwise
 * in f32 or wider. */
typedef struct {
    affine_loss_kind kind;
    affine_matrix y;      /* rows may be 0; columns is positive, and for cross-entropy at most 2^24 */
    affine_matrix target; /* y's shape; for cross-entropy [rows, 1] class indices, validated on the CPU */
    affine_matrix loss;   /* [1, 1]; data is NULL if not requested */
    affine_matrix grad_y; /* y's shape, and may alias y; data is NULL if not requested */
    double scale;         /* of the loss and of grad_y */
} affine_loss_params;

/* Loads an f32, I32 or I64 target. f32 holds every valid class index, and rounds no invalid one to a valid one. */
AFFINE_INLINE float affine_load_class_target(const affine_matrix *target, int64_t row)
{
    const int64_t index = row * target->row_stride;
    return target->dtype == AFFINE_F32   ? ((const float *)target->data)[index]
           : target->dtype == AFFINE_I32 ? (float)((const int32_t *)target->data)[index]
                                         : (float)((const int64_t *)target->data)[index];
}

/* f32 targets ignore no row, so their loss needs no pass that counts the rows. */
AFFINE_INLINE bool affine_is_ignored_row(const affine_matrix *target, int64_t row)
{
    return target->dtype != AFFINE_F32 && affine_load_class_target(target, row) == AFFINE_IGNORE_INDEX;
}

/* Counts the rows first, first + step and so on that are not ignored. */
AFFINE_INLINE int64_t affine_count_targets(const affine_matrix *target, int64_t first, int64_t step)
{
    int64_t count = 0;
    for (int64_t row = first; row < target->rows; row += step)
        count += !affine_is_ignored_row(target, row);
    return count;
}

/* One parameter tensor and its range in the optimizer's flat vectors. */
typedef struct {
    void *data;
    int64_t start, count; /* start is a multiple of AFFINE_SEGMENT_ALIGNMENT, increasing across segments */
} affine_segment;

enum { AFFINE_SEGMENT_ALIGNMENT = 64 };

/* Optimizer state in device memory, so that graph replays read the current values. */
typedef struct {
    double learning_rate;
    int64_t steps; /* completed steps */
} affine_step_state;

/* One step of torch.optim.SGD or AdamW on every segment. Increments step_state->steps.
 *
 * A 16-bit parameter is updated from its master weight if that rounds to the parameter's bits. Otherwise (on the first
 * step, or after the user wrote it) the parameter's value is used. Subnormal values may be flushed to zero. All
 * pointers are device pointers. */
typedef struct {
    affine_trainer_options options; /* defaults resolved; the learning rate is read from `step_state` */
    affine_dtype dtype;             /* of the parameters; the vectors use its accumulator dtype */
    const affine_segment *segments;
    int64_t segment_count, length; /* length of each vector: a positive multiple of AFFINE_SEGMENT_ALIGNMENT */
    affine_step_state *step_state;
    const void *gradient;
    void *momentum;              /* zero-initialized; NULL for SGD without momentum */
    void *variance;              /* zero-initialized; NULL for SGD */
    float *master;               /* NULL unless the parameters are f16 or bf16 */
    const double *gradient_norm; /* of all trained parameters; NULL unless options.max_gradient_norm is set */
} affine_step_params;

/* Returns the factor of the gradients, as in torch.nn.utils.clip_grad_norm_. A NaN norm gives NaN. */
AFFINE_INLINE double affine_get_clip_factor(const affine_step_params *params)
{
    const double factor =
        params->gradient_norm ? params->options.max_gradient_norm / (*params->gradient_norm + 1e-6) : 1;
    return factor > 1 ? 1 : factor;
}

#endif

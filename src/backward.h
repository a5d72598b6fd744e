/* The backward pass on validated matrices. */
#ifndef AFFINE_BACKWARD_H
#define AFFINE_BACKWARD_H

#include "validate.h"

/* A gradient that is not requested is a zero-initialized affine_matrix. */
typedef struct {
    affine_linear_inputs inputs;
    affine_matrix preactivation, grad_y, grad_x, grad_weight, grad_bias, grad_norm_weight;
    /* Optional: always written, in place of a temporary. It has grad_y's dtype, or x's if grad_z_exponent is set. */
    affine_matrix grad_z;
    struct affine_packed_weight_cache *packed_weights; /* optional; used only for a quantized weight */
    bool accumulate, accumulate_grad_x;
    /* If not NULL, grad_z is scaled into the range of x's dtype, and its exponent is stored here. grad_y may then be
     * f32 and scaled, and grad_x and grad_weight have grad_z's scale. See affine_gradient_params. */
    int *grad_z_exponent;
    const int *grad_y_exponent;
} affine_backward_call;

/* Rejects a group_stride. grad_y has x's dtype or f32, and the preactivation grad_y's. See affine_validate_inputs for
 * `is_quantized`. */
affine_status affine_validate_backward_args(const affine_context *context, const affine_backward_args *args,
                                            bool is_quantized, affine_backward_call *call);

/* Ignores the norm. Uses context->device->intermediates unless call->grad_z is set. All allocations happen before the
 * first output is written, except for the parameter gradients of ragged groups, which also wait for the stream. */
affine_status affine_run_backward(affine_context *context, const affine_backward_call *call);
/* As affine_run_backward, for a call with a norm weight and no grad_z. */
affine_status affine_run_normalized_backward(affine_context *context, const affine_backward_call *call);

#endif

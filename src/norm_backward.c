/* The backward pass of a layer with a norm: the backward pass on the normalized x, then the norm's own gradient. */
#include "backward.h"
#include "forward.h"

/* Points each matrix, whose dtype and columns are set, into device->intermediates. */
static affine_status allocate_matrices(affine_context *context, affine_matrix *const *matrices, size_t count,
                                       int64_t rows)
{
    size_t offsets[4], size_bytes = 0;
    assert(count <= AFFINE_COUNT(offsets));
    for (size_t i = 0; i < count; i++) {
        size_t bytes;
        AFFINE_TRY(affine_make_intermediate(matrices[i]->dtype, rows, matrices[i]->columns, matrices[i], &bytes));
        offsets[i] = size_bytes;
        size_bytes += bytes;
    }
    AFFINE_TRY(affine_workspace_reserve(context->device, &context->device->intermediates, size_bytes));
    for (size_t i = 0; i < count; i++)
        if (!affine_is_empty(*matrices[i]))
            matrices[i]->data = (char *)context->device->intermediates.memory + offsets[i];
    return AFFINE_OK;
}

affine_status affine_run_normalized_backward(affine_context *context, const affine_backward_call *call)
{
    const affine_linear_inputs *inputs = &call->inputs;
    const affine_matrix x = inputs->x;
    const affine_dtype accumulator_dtype = affine_get_accumulator_dtype(x.dtype);
    const bool needs_norm_gradient = call->grad_x.data || call->grad_norm_weight.data;
    affine_norm_params norm = {
        .x = x,
        .weight = inputs->norm_weight,
        .epsilon = inputs->norm_epsilon,
        .inverse_rms = {.dtype = accumulator_dtype, .columns = 1},
        .normalized = {.dtype = x.dtype, .columns = call->grad_weight.data ? x.columns : 0},
        .grad_normalized = {.dtype = accumulator_dtype, .columns = needs_norm_gradient ? x.columns : 0},
        .grad_x = call->grad_x,
        .grad_weight = call->grad_norm_weight,
        .accumulate_grad_x = call->accumulate_grad_x,
        .accumulate_grad_weight = call->accumulate,
        .group_offsets = inputs->group_offsets,
        .groups = inputs->groups,
    };
    affine_backward_call linear = *call;
    linear.grad_z =
        (affine_matrix){.dtype = call->grad_y.dtype, .columns = affine_is_nonlinear(inputs) ? inputs->weight_rows : 0};
    affine_matrix *const temporaries[] = {&norm.inverse_rms, &norm.normalized, &norm.grad_normalized, &linear.grad_z};
    AFFINE_TRY(allocate_matrices(context, temporaries, AFFINE_COUNT(temporaries), x.rows));
    if (norm.normalized.data)
        linear.inputs.x = norm.normalized;
    linear.grad_x = norm.grad_normalized;
    linear.accumulate_grad_x = false;

    affine_device_state *device = context->device;
    if (x.rows > 0)
        AFFINE_TRY(device->ops->normalize(device, &norm));
    AFFINE_TRY(affine_run_backward(context, &linear));
    return needs_norm_gradient ? device->ops->compute_norm_gradient(device, &norm) : AFFINE_OK;
}

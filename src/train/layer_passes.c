#include "train/layer_passes.h"

affine_status affine_run_forward_layers(affine_context *context, const affine_chain_params *params)
{
    for (int64_t i = 0; i < params->count; i++) {
        const affine_training_buffers *buffers = &params->buffers[i];
        affine_forward_call call =
            affine_make_layer_call(params->layers[i], buffers->x, i + 1 < params->count ? buffers[1].x : params->y);
        call.preactivation = buffers->preactivation;
        AFFINE_TRY(affine_run_layer(context, params->layers[i], &call, 0));
    }
    return AFFINE_OK;
}

/* Returns where a layer's backward pass looks for the parameter's gradient. */
static affine_matrix *get_gradient_operand(const affine_trainer *trainer, affine_backward_call *call,
                                           const affine_parameter *parameter)
{
    switch (parameter->kind) {
    case AFFINE_PARAMETER_WEIGHT:
        return &call->grad_weight;
    case AFFINE_PARAMETER_BIAS:
        return &call->grad_bias;
    case AFFINE_PARAMETER_LORA_A:
        return &trainer->adapter_gradients[parameter->adapter_index].grad_a;
    default:
        return &trainer->adapter_gradients[parameter->adapter_index].grad_b;
    }
}

/* Builds layer i's backward call, without a grad_x. The gradients go to `scratch` unless it is NULL. */
static affine_backward_call make_backward_call(const affine_trainer *trainer, int64_t i, affine_matrix grad_y,
                                               float *scratch)
{
    const affine_training_buffers *buffers = &trainer->buffers[i];
    const bool uses_output = !buffers->preactivation.data && i + 1 < trainer->chain->count;
    affine_backward_call call = {
        .inputs = affine_make_layer_call(trainer->chain->layers[i], buffers->x, grad_y).inputs,
        .preactivation = uses_output ? buffers[1].x : buffers->preactivation,
        .grad_y = grad_y,
    };
    const affine_parameter_list *parameters = &trainer->parameters;
    for (int64_t j = parameters->layer_starts[i]; j < parameters->layer_starts[i + 1]; j++) {
        affine_matrix *operand = get_gradient_operand(trainer, &call, &parameters->items[j]);
        *operand = affine_get_parameter_matrix(&parameters->items[j].gradient);
        if (scratch && operand->data) {
            operand->data = scratch;
            scratch += affine_get_padded_length(&parameters->items[j]);
        }
    }
    return call;
}

/* Without a grad_x, the pass ends at the first layer that has a trained parameter. */
static int64_t find_first_layer(const affine_trainer *trainer, const affine_chain_params *params)
{
    for (int64_t i = 0; !params->grad_x.data && i < trainer->parameters.count; i++)
        if (!trainer->parameters.items[i].is_frozen)
            return trainer->parameters.items[i].layer_index;
    return params->grad_x.data ? 0 : params->count;
}

static affine_status run_unscaled_backward(affine_context *context, affine_trainer *trainer,
                                           const affine_chain_params *params)
{
    affine_workspace *workspace = &trainer->hidden_gradients;
    const int64_t first_layer = find_first_layer(trainer, params);
    affine_hidden_layout hidden;
    AFFINE_TRY(affine_make_hidden_layout(params, first_layer + 1, params->x.dtype, &hidden));
    AFFINE_TRY(affine_workspace_reserve_exact(context->device, workspace, hidden.size_bytes));
    affine_matrix grad_y = params->y;
    grad_y.dtype = params->x.dtype; /* They differ only if there are no rows. */
    for (int64_t i = params->count - 1; i >= first_layer; i--) {
        affine_backward_call call = make_backward_call(trainer, i, grad_y, NULL);
        call.grad_x = i > first_layer ? affine_get_hidden_matrix(&hidden, workspace->memory, i, call.inputs.x.columns)
                                      : params->grad_x;
        call.accumulate = params->accumulate;
        AFFINE_TRY(affine_run_layer_backward(context, params->layers[i], &call, trainer->adapter_gradients, 0));
        grad_y = call.grad_x;
    }
    return AFFINE_OK;
}

static affine_status remove_scale(affine_device_state *device, affine_matrix source, const int *exponent,
                                  affine_matrix destination)
{
    if (affine_is_empty(destination))
        return AFFINE_OK;
    const affine_gradient_params params = {
        .groups = 1, .grad_y = source, .grad_z = destination, .is_scaled = true, .grad_y_exponent = exponent};
    return device->ops->compute_gradient(device, &params);
}

/* Removes the scale from layer i's gradients, which grad_bias never has: in place, or while adding them from the
 * scratch memory. */
static affine_status finish_gradients(affine_device_state *device, const affine_trainer *trainer, int64_t i,
                                      affine_backward_call *call, const int *exponent)
{
    const affine_parameter_list *parameters = &trainer->parameters;
    for (int64_t j = parameters->layer_starts[i]; j < parameters->layer_starts[i + 1]; j++) {
        const affine_parameter *parameter = &parameters->items[j];
        const affine_matrix computed = *get_gradient_operand(trainer, call, parameter);
        const bool is_scaled = parameter->kind != AFFINE_PARAMETER_BIAS;
        if (computed.data != parameter->gradient.data && !affine_is_empty(computed))
            AFFINE_TRY(device->ops->add_gradient(device, parameter->gradient.data, computed.data,
                                                 computed.rows * computed.columns, is_scaled ? exponent : NULL));
        else if (is_scaled)
            AFFINE_TRY(remove_scale(device, computed, exponent, computed));
    }
    return AFFINE_OK;
}

/* Returns the size of the largest layer's gradients. */
static size_t get_scratch_bytes(const affine_trainer *trainer)
{
    const affine_parameter_list *parameters = &trainer->parameters;
    int64_t max_length = 0;
    for (int64_t i = 0; i < trainer->chain->count; i++) {
        int64_t length = 0;
        for (int64_t j = parameters->layer_starts[i]; j < parameters->layer_starts[i + 1]; j++)
            length += parameters->items[j].is_frozen ? 0 : affine_get_padded_length(&parameters->items[j]);
        max_length = affine_max(max_length, length);
    }
    return (size_t)max_length * sizeof(float);
}

/* Each layer scales its 16-bit grad_z by a power of two, so that it neither underflows nor overflows. The workspace
 * holds the f32 gradients between the layers, then the scratch memory for accumulation, then the exponents. */
static affine_status run_scaled_backward(affine_context *context, affine_trainer *trainer,
                                         const affine_chain_params *params)
{
    affine_workspace *workspace = &trainer->hidden_gradients;
    const int64_t first_layer = find_first_layer(trainer, params);
    const int64_t first_grad_x = params->grad_x.data ? 0 : first_layer + 1;
    affine_hidden_layout hidden;
    AFFINE_TRY(affine_make_hidden_layout(params, first_grad_x, AFFINE_F32, &hidden));
    const size_t exponents_offset = hidden.size_bytes + (params->accumulate ? get_scratch_bytes(trainer) : 0);
    AFFINE_TRY(affine_workspace_reserve_exact(context->device, workspace,
                                              exponents_offset + (size_t)params->count * sizeof(int)));
    float *scratch = params->accumulate ? (float *)((char *)workspace->memory + hidden.size_bytes) : NULL;
    int *exponents = (int *)((char *)workspace->memory + exponents_offset);
    affine_matrix grad_y = params->y;
    const int *exponent = NULL;
    for (int64_t i = params->count - 1; i >= first_layer; i--) {
        affine_backward_call call = make_backward_call(trainer, i, grad_y, scratch);
        if (i >= first_grad_x)
            call.grad_x = affine_get_hidden_matrix(&hidden, workspace->memory, i, call.inputs.x.columns);
        call.grad_y_exponent = exponent;
        call.grad_z_exponent = &exponents[i];
        AFFINE_TRY(affine_run_layer_backward(context, params->layers[i], &call, trainer->adapter_gradients, 0));
        exponent = grad_y.columns > 0 ? &exponents[i] : NULL; /* A layer without outputs sets no exponent. */
        AFFINE_TRY(finish_gradients(context->device, trainer, i, &call, exponent));
        grad_y = call.grad_x;
    }
    return remove_scale(context->device, grad_y, exponent, params->grad_x);
}

affine_status affine_run_backward_layers(affine_context *context, affine_trainer *trainer,
                                         const affine_chain_params *params)
{
    const bool is_scaled = params->x.rows > 0 && (params->x.dtype == AFFINE_F16 || params->y.dtype != params->x.dtype);
    return (is_scaled ? run_scaled_backward : run_unscaled_backward)(context, trainer, params);
}

#include "train/parameters.h"

#include "overlap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t count_layer_parameters(const affine_linear *layer)
{
    return !affine_is_quantized(layer) + layer->has_bias + 2 * layer->adapter_count;
}

static void append_parameter(affine_parameter_list *parameters, const affine_tensor *tensor, affine_parameter parameter)
{
    parameter.tensor = tensor;
    parameter.value = *tensor;
    parameters->items[parameters->count++] = parameter;
}

/* As in PEFT, an adapter is all that is trained of its layer. */
static void append_layer(affine_parameter_list *parameters, const affine_linear *layer, int64_t layer_index)
{
    affine_parameter parameter = {.kind = AFFINE_PARAMETER_WEIGHT,
                                  .layer_index = layer_index,
                                  .is_frozen = affine_is_frozen(layer) || layer->adapter_count > 0};
    if (!affine_is_quantized(layer))
        append_parameter(parameters, &layer->weight.dense, parameter);
    parameter.kind = AFFINE_PARAMETER_BIAS;
    if (layer->has_bias)
        append_parameter(parameters, &layer->bias, parameter);
    parameter.is_frozen = false;
    for (; parameter.adapter_index < layer->adapter_count; parameter.adapter_index++) {
        parameter.kind = AFFINE_PARAMETER_LORA_A;
        append_parameter(parameters, &layer->adapters[parameter.adapter_index].a, parameter);
        parameter.kind = AFFINE_PARAMETER_LORA_B;
        append_parameter(parameters, &layer->adapters[parameter.adapter_index].b, parameter);
    }
}

static affine_status check_unique_layer(const affine_chain *chain, int64_t index)
{
    for (int64_t other = 0; other < index; other++)
        if (chain->layers[other] == chain->layers[index])
            return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                               "layers %" PRId64 " and %" PRId64
                               " are the same layer, and shared weights cannot be trained",
                               other, index);
    return AFFINE_OK;
}

affine_status affine_collect_parameters(const affine_chain *chain, affine_parameter_list *parameters)
{
    int64_t count = 0;
    for (int64_t i = 0; i < chain->count; i++) {
        AFFINE_TRY(check_unique_layer(chain, i));
        count += count_layer_parameters(chain->layers[i]);
    }
    parameters->items = calloc((size_t)count + 1, sizeof *parameters->items);
    parameters->layer_starts = calloc((size_t)chain->count + 1, sizeof *parameters->layer_starts);
    if (!parameters->items || !parameters->layer_starts)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a list of %" PRId64 " parameters", count);
    for (int64_t i = 0; i < chain->count; i++) {
        append_layer(parameters, chain->layers[i], i);
        parameters->layer_starts[i + 1] = parameters->count;
    }
    for (int64_t i = 0; i < count; i++)
        if (!parameters->items[i].is_frozen)
            AFFINE_TRY(affine_check_trainable(chain, parameters, &parameters->items[i]));
    return AFFINE_OK;
}

void affine_clear_parameters(affine_parameter_list *parameters)
{
    free(parameters->items);
    free(parameters->layer_starts);
}

affine_parameter *affine_find_parameter(const affine_parameter_list *parameters, const affine_tensor *tensor)
{
    for (int64_t i = 0; i < parameters->count; i++)
        if (parameters->items[i].tensor == tensor)
            return &parameters->items[i];
    return NULL;
}

affine_parameter_name affine_get_parameter_name(const affine_parameter *parameter)
{
    static const char *const kind_names[] = {"weight", "bias", "lora_A", "lora_B"};
    affine_parameter_name name;
    const int length =
        snprintf(name.text, sizeof name.text, "%" PRId64 ".%s", parameter->layer_index, kind_names[parameter->kind]);
    if (parameter->kind >= AFFINE_PARAMETER_LORA_A)
        snprintf(name.text + length, sizeof name.text - (size_t)length, ".%" PRId64, parameter->adapter_index);
    return name;
}

static affine_status check_writable(const affine_chain *chain, const affine_parameter *parameter)
{
    if (parameter->kind == AFFINE_PARAMETER_WEIGHT && affine_is_frozen(chain->layers[parameter->layer_index]))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "layer %" PRId64 " is frozen, so its weight cannot be trained",
                           parameter->layer_index);
    return AFFINE_OK;
}

/* `parameter->tensor` may point into an array that the layer has freed. */
static bool is_replaced(const affine_linear *layer, const affine_parameter *parameter)
{
    if (parameter->kind < AFFINE_PARAMETER_LORA_A)
        return false;
    const affine_adapter *adapter = &layer->adapters[parameter->adapter_index];
    const affine_tensor *tensor = parameter->kind == AFFINE_PARAMETER_LORA_A ? &adapter->a : &adapter->b;
    return tensor != parameter->tensor || tensor->data != parameter->value.data ||
           memcmp(tensor->shape, parameter->value.shape, 2 * sizeof *tensor->shape) != 0;
}

affine_status affine_check_parameters(const affine_chain *chain, const affine_parameter_list *parameters)
{
    for (int64_t i = 0; i < chain->count; i++) {
        const int64_t begin = parameters->layer_starts[i], end = parameters->layer_starts[i + 1];
        bool has_changed = end - begin != count_layer_parameters(chain->layers[i]);
        for (int64_t j = begin; j < end && !has_changed; j++) {
            has_changed = is_replaced(chain->layers[i], &parameters->items[j]);
            if (!parameters->items[j].is_frozen)
                AFFINE_TRY(check_writable(chain, &parameters->items[j]));
        }
        if (has_changed)
            return AFFINE_FAIL(
                AFFINE_ERROR_ARGUMENT,
                "the adapters of layer %" PRId64 " have changed since the trainer was created: create it again", i);
    }
    return AFFINE_OK;
}

/* Only a layer on the caller's memory can have padded rows, or share a parameter. */
affine_status affine_check_trainable(const affine_chain *chain, const affine_parameter_list *parameters,
                                     const affine_parameter *parameter)
{
    AFFINE_TRY(check_writable(chain, parameter));
    const affine_matrix matrix = affine_get_parameter_matrix(&parameter->value);
    const affine_parameter_name name = affine_get_parameter_name(parameter);
    if (matrix.rows > 1 && matrix.row_stride != matrix.columns)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "%s has row_stride %" PRId64 ", but a trained parameter must be contiguous", name.text,
                           matrix.row_stride);
    for (const affine_parameter *other = parameters->items; other < parameters->items + parameters->count; other++) {
        if (other == parameter ||
            !(chain->layers[parameter->layer_index]->is_borrowed || chain->layers[other->layer_index]->is_borrowed))
            continue;
        const affine_matrix other_matrix = affine_get_parameter_matrix(&other->value);
        AFFINE_TRY(affine_check_disjoint(
            (affine_named_matrix[]){{name.text, &matrix}, {affine_get_parameter_name(other).text, &other_matrix}}, 1,
            2));
    }
    return AFFINE_OK;
}

/* The parameters of a chain, and which of them are trained. */
#ifndef AFFINE_TRAIN_PARAMETERS_H
#define AFFINE_TRAIN_PARAMETERS_H

#include "chain.h"

typedef enum {
    AFFINE_PARAMETER_WEIGHT, /* dense; a quantized weight is not a parameter */
    AFFINE_PARAMETER_BIAS,
    AFFINE_PARAMETER_LORA_A,
    AFFINE_PARAMETER_LORA_B
} affine_parameter_kind;

typedef struct {
    const affine_tensor *tensor; /* the layer's own, whose address identifies the parameter */
    affine_tensor value;         /* a copy, which shows whether the layer has replaced it */
    affine_parameter_kind kind;
    int64_t layer_index, adapter_index;
    bool is_frozen;
    affine_tensor gradient; /* a view of the optimizer's memory; its data is NULL while there is none */
} affine_parameter;

typedef struct {
    affine_parameter *items; /* in the order of the layers */
    int64_t count;
    int64_t *layer_starts; /* the index of each layer's first parameter, then `count` */
} affine_parameter_list;

/* Fills a zero-initialized list. Call affine_clear_parameters also on failure. */
affine_status affine_collect_parameters(const affine_chain *chain, affine_parameter_list *parameters);
void affine_clear_parameters(affine_parameter_list *parameters);
/* Returns NULL if `tensor` is not in the list. */
affine_parameter *affine_find_parameter(const affine_parameter_list *parameters, const affine_tensor *tensor);

/* Fails if an adapter was added or replaced, or a trained weight's layer was frozen, since the list was made. */
affine_status affine_check_parameters(const affine_chain *chain, const affine_parameter_list *parameters);
/* Fails unless the optimizer may update `parameter` together with the other trained ones. */
affine_status affine_check_trainable(const affine_chain *chain, const affine_parameter_list *parameters,
                                     const affine_parameter *parameter);

/* "2.weight", "2.lora_A.0": the layer's index, as in nn.Sequential, and after that an adapter's. */
typedef struct {
    char text[56];
} affine_parameter_name;

affine_parameter_name affine_get_parameter_name(const affine_parameter *parameter);

/* Views a parameter or its gradient, which has rank 1 or 2, as a matrix. That is empty if the data is NULL. */
static inline affine_matrix affine_get_parameter_matrix(const affine_tensor *tensor)
{
    if (!tensor->data)
        return (affine_matrix){0};
    const int64_t columns = tensor->shape[tensor->rank - 1];
    return (affine_matrix){tensor->data, tensor->dtype, tensor->rank > 1 ? tensor->shape[0] : 1, columns,
                           tensor->row_stride != 0 ? tensor->row_stride : columns};
}

static inline int64_t affine_count_parameter_elements(const affine_parameter *parameter)
{
    return parameter->value.shape[0] * (parameter->value.rank > 1 ? parameter->value.shape[1] : 1);
}

/* Returns the parameter's length in a flat vector, padding included. */
static inline int64_t affine_get_padded_length(const affine_parameter *parameter)
{
    return affine_round_up(affine_max(affine_count_parameter_elements(parameter), 1), AFFINE_SEGMENT_ALIGNMENT);
}

#endif

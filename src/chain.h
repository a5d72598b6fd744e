/* The definition of affine_chain, and the chain functions that the trainer also uses. */
#ifndef AFFINE_CHAIN_H
#define AFFINE_CHAIN_H

#include "linear.h"

struct affine_chain {
    int64_t count;
    const affine_linear *layers[];
};

/* Validates x and y for training, where x has the layers' dtype, and fills `params`. */
affine_status affine_validate_chain(const affine_context *context, const affine_chain *chain, const affine_tensor *x,
                                    const affine_tensor *y, affine_chain_params *params);

/* Fails if `output` overlaps a weight or bias of the chain. */
affine_status affine_check_parameter_overlap(const affine_chain *chain, const char *name, const affine_matrix *output);

/* Two buffers in one allocation, for the matrices between layers. Layer i's input uses buffer i % 2. */
typedef struct {
    affine_dtype dtype;
    int64_t rows;
    size_t offsets[2], size_bytes;
} affine_hidden_layout;

/* Reserves memory for the input of each layer from `first_layer` on. */
affine_status affine_make_hidden_layout(const affine_chain_params *params, int64_t first_layer, affine_dtype dtype,
                                        affine_hidden_layout *layout);
affine_matrix affine_get_hidden_matrix(const affine_hidden_layout *layout, void *memory, int64_t layer_index,
                                       int64_t columns);

/* Runs the pass on the device's fused kernel if that is forced or preferred, and reports which in *is_fused. Otherwise
 * the caller runs the layers one by one. */
affine_status affine_try_fused_chain(affine_context *context, const affine_chain_params *params, bool *is_fused);

#endif

/* Finds the tensors that belong to a weight, by the naming conventions of the common frameworks. A layer that is
 * loaded without one of them would compute another function. */
#ifndef AFFINE_CHECKPOINT_RELATED_TENSORS_H
#define AFFINE_CHECKPOINT_RELATED_TENSORS_H

#include "checkpoint/checkpoint.h"

/* Returns the length of a tensor of shape [n] or [1, ..., n], and otherwise -1. */
int64_t affine_get_vector_length(const affine_checkpoint_entry *entry);

/* Fills checkpoint->unpaired_biases. */
affine_status affine_collect_unpaired_biases(affine_checkpoint *checkpoint);

/* Finds the bias of the layer `name`, which may be NULL, or sets `bias` to NULL if it has none. Fails if a tensor may
 * be its bias and the keys do not decide it. The bias may be an unlisted tensor. */
affine_status affine_find_bias(const affine_checkpoint *checkpoint, const char *name, affine_text weight_key,
                               int64_t in_features, int64_t out_features, const affine_tensor_record **bias);

/* Fails if scales, zero points, an adapter or a parametrization modify the weight. `name` may be NULL, and the weight
 * need not exist. */
affine_status affine_check_weight_modifiers(const affine_checkpoint *checkpoint, const char *name,
                                            const char *weight_key);
/* Likewise, but omits the scales beside the weight, which its format has accounted for. */
affine_status affine_check_quantized_weight_modifiers(const affine_checkpoint *checkpoint, const char *name,
                                                      const char *weight_key);

#endif

/* Finds and validates the tensors of a quantized weight in a safetensors checkpoint. */
#ifndef AFFINE_CHECKPOINT_FORMATS_TENSORS_H
#define AFFINE_CHECKPOINT_FORMATS_TENSORS_H

#include "checkpoint/formats/format.h"
#include "tensor.h"

/* The arguments for "%s is %s". */
#define AFFINE_KEY_AND_SHAPE(tensor) AFFINE_QUOTED_KEY(tensor), AFFINE_FORMAT_SHAPE(&(tensor)->entry)

/* `tensor` may be NULL. */
bool affine_has_type(const affine_tensor_record *tensor, const char *type);
affine_status affine_check_type(const affine_tensor_record *tensor, const char *type);

/* Returns NAME.`leaf`, or NULL. For stacked experts, which are parameters rather than modules, it also finds
 * NAME_`leaf`, and NAME_scale for weight_scale. The tensor may be unlisted, with an unknown type and shape. */
const affine_tensor_record *affine_find_companion(const affine_weight_query *query, const char *leaf);
/* These also add the tensor to weight->companions, and fail if it is unlisted. Only the first accepts its absence. */
affine_status affine_take_optional_companion(const affine_weight_query *query, const char *leaf,
                                             affine_stored_weight *weight, const affine_tensor_record **tensor);
affine_status affine_take_companion(const affine_weight_query *query, const char *leaf, affine_stored_weight *weight,
                                    const affine_tensor_record **tensor);

/* Validates that `codes` is a non-empty tensor of `rank` dimensions, or a stack of them, and sets weight->matrix_count.
 * `shape` receives those dimensions. */
affine_status affine_get_code_shape(const affine_tensor_record *codes, int rank, affine_stored_weight *weight,
                                    const int64_t **shape);
/* Whether `tensor` is [rows, columns], or a stack of weight->matrix_count such matrices. */
bool affine_has_matrix_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor, int64_t rows,
                             int64_t columns);
/* These two name the weight's shape and its codes, so weight->rows, columns and planes[0] must be set. */
affine_status affine_check_matrix_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor,
                                        int64_t rows, int64_t columns);
affine_status affine_fail_companion_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor);
/* The tensor's type must be one whose size the header validates. */
int64_t affine_count_stored_elements(const affine_tensor_record *tensor);

/* Validates the type and the shape of a g_idx tensor, and sets weight->group_indices. */
affine_status affine_set_group_indices(affine_stored_weight *weight, const affine_tensor_record *tensor);
/* Likewise for the optional weight_g_idx of compressed-tensors. */
affine_status affine_take_group_indices(const affine_weight_query *query, affine_stored_weight *weight);
/* Reads the tensor until it finds a byte other than `value`. */
affine_status affine_is_filled_with(const affine_tensor_record *tensor, uint8_t value, bool *is_filled);

#endif

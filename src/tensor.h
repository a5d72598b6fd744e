/* Tensor validation, and conversion to the affine_matrix views that the library uses internally. */
#ifndef AFFINE_TENSOR_H
#define AFFINE_TENSOR_H

#include "context.h"

typedef struct {
    char text[8 + 22 * AFFINE_MAX_RANK];
} affine_shape_text;

/* Formats a shape as "[64, 3, 32, 32]". Dimensions beyond AFFINE_MAX_RANK print as "...". */
affine_shape_text affine_format_shape(int rank, const int64_t *shape);
#define AFFINE_FORMAT_SHAPE(tensor) affine_format_shape((tensor)->rank, (tensor)->shape).text

/* Sets the tensor's rank and shape. Fails if rank is outside 0 to AFFINE_MAX_RANK. */
affine_status affine_set_shape(affine_tensor *tensor, int rank, const int64_t *shape);

/* Sets row_stride and group_stride from each dimension's stride in elements. The tensor's shape must be valid. */
affine_status affine_set_strides(affine_tensor *tensor, const int64_t *strides);

/* Rejects a NULL, malformed or oversized tensor, and fills `batch`. Rank 0 is a 1 x 1 matrix. */
affine_status affine_validate_layout(const char *name, const affine_tensor *tensor, affine_batch *batch);
/* Rejects a tensor that is not on the context's device. */
affine_status affine_check_device(const affine_context *context, const char *name, const affine_tensor *tensor);
/* Both of the above. */
affine_status affine_validate_batch(const affine_context *context, const char *name, const affine_tensor *tensor,
                                    affine_batch *batch);
/* As affine_validate_batch, and also rejects a group_stride. */
affine_status affine_validate_any_dtype(const affine_context *context, const char *name, const affine_tensor *tensor,
                                        affine_matrix *matrix);
/* As affine_validate_any_dtype, and also rejects integers. */
affine_status affine_validate_tensor(const affine_context *context, const char *name, const affine_tensor *tensor,
                                     affine_matrix *matrix);
/* Rejects a broadcast. */
affine_status affine_check_writable(const char *name, const affine_batch *batch);

/* As affine_tensor_alloc, but requires the device guard. The memory is uninitialized unless `zeroed`. */
affine_status affine_tensor_create(affine_context *context, affine_dtype dtype, int rank, const int64_t *shape,
                                   bool zeroed, affine_tensor *tensor);

#endif

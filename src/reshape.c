/* Reshape, flatten and slice: views that share the tensor's memory. */
#include "tensor.h"

/* Infers the -1 dimension, if any. Returns false if the shape cannot have `element_count` elements. */
static bool resolve_shape(affine_tensor *view, int64_t element_count)
{
    int64_t *inferred_size = NULL, known_product = 1;
    for (int i = 0; i < view->rank; i++) {
        if (view->shape[i] == -1 && !inferred_size)
            inferred_size = &view->shape[i];
        else if (view->shape[i] < 0 || __builtin_mul_overflow(known_product, view->shape[i], &known_product))
            return false;
    }
    if (!inferred_size)
        return known_product == element_count;
    if (known_product == 0 || element_count % known_product != 0)
        return false;
    *inferred_size = element_count / known_product;
    return true;
}

/* Gives `view` the strides of `source`, whose first and last dimensions it must keep if they are not contiguous. */
static bool copy_strides(const affine_tensor *source, const affine_batch *batch, affine_tensor *view)
{
    const affine_matrix matrix = batch->matrix;
    const bool is_padded = matrix.row_stride != matrix.columns && matrix.rows > 1;
    if (is_padded && view->shape[view->rank - 1] != matrix.columns)
        return false;
    view->row_stride = is_padded ? matrix.row_stride : 0;
    if (batch->count == 1)
        return true;
    if (view->rank == 2) /* Each group becomes one row. */
        view->row_stride = batch->stride;
    else
        view->group_stride = source->group_stride;
    return view->shape[0] == batch->count && (view->rank > 2 || batch->stride > 0);
}

affine_status affine_tensor_reshape(const affine_tensor *tensor, int rank, const int64_t *shape, affine_tensor *view)
{
    AFFINE_REQUIRE(view);
    affine_batch source, checked;
    AFFINE_TRY(affine_validate_layout("tensor", tensor, &source));
    const int64_t element_count = source.count * source.matrix.rows * source.matrix.columns;
    affine_tensor result = *tensor;
    result.row_stride = result.group_stride = 0;
    AFFINE_TRY(affine_set_shape(&result, rank, shape));
    if (!resolve_shape(&result, element_count))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "cannot reshape %s, which has %" PRId64 " elements, to %s",
                           AFFINE_FORMAT_SHAPE(tensor), element_count, affine_format_shape(rank, shape).text);
    AFFINE_TRY(affine_validate_layout("the view", &result, &checked));
    if (element_count > 0 && !copy_strides(tensor, &source, &result))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "cannot reshape %s with %s %" PRId64 " to %s without a copy",
                           AFFINE_FORMAT_SHAPE(tensor), source.count > 1 ? "group_stride" : "row_stride",
                           source.count > 1 ? source.stride : source.matrix.row_stride, AFFINE_FORMAT_SHAPE(&result));
    *view = result;
    return AFFINE_OK;
}

affine_status affine_tensor_flatten(const affine_tensor *tensor, int start_dim, int end_dim, affine_tensor *view)
{
    affine_batch batch;
    AFFINE_TRY(affine_validate_layout("tensor", tensor, &batch));
    const int rank = tensor->rank > 0 ? tensor->rank : 1; /* As in PyTorch, a scalar flattens to [1]. */
    const int start = start_dim < 0 ? start_dim + rank : start_dim, end = end_dim < 0 ? end_dim + rank : end_dim;
    if (start < 0 || start > end || end >= rank)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "cannot flatten dimensions %d to %d of %s", start_dim, end_dim,
                           AFFINE_FORMAT_SHAPE(tensor));
    int64_t shape[AFFINE_MAX_RANK] = {1};
    for (int i = 0; i < tensor->rank; i++) {
        if (i > start && i <= end)
            shape[start] *= tensor->shape[i];
        else
            shape[i > end ? i - (end - start) : i] = tensor->shape[i];
    }
    return affine_tensor_reshape(tensor, rank - (end - start), shape, view);
}

static void get_strides(const affine_tensor *tensor, const affine_batch *batch, int64_t *strides)
{
    const int last = tensor->rank - 1;
    strides[last] = 1;
    for (int i = last - 1; i >= 0; i--)
        strides[i] = i == last - 1 ? batch->matrix.row_stride : strides[i + 1] * tensor->shape[i + 1];
    if (batch->count > 1)
        strides[0] = batch->stride;
}

affine_status affine_tensor_slice(const affine_tensor *tensor, int dim, int64_t start, int64_t length,
                                  affine_tensor *view)
{
    AFFINE_REQUIRE(view);
    affine_batch batch;
    AFFINE_TRY(affine_validate_layout("tensor", tensor, &batch));
    if (dim < -tensor->rank || dim >= tensor->rank)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "dim is %d but the tensor is %s", dim, AFFINE_FORMAT_SHAPE(tensor));
    const int axis = dim < 0 ? dim + tensor->rank : dim;
    const int64_t size = tensor->shape[axis], first = start < 0 ? start + size : start;
    if (first < 0 || first > size || length < 0 || length > size - first)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "start %" PRId64 " and length %" PRId64 " exceed dimension %d of %s",
                           start, length, dim, AFFINE_FORMAT_SHAPE(tensor));
    int64_t strides[AFFINE_MAX_RANK];
    get_strides(tensor, &batch, strides);
    affine_tensor result = *tensor;
    result.shape[axis] = length;
    if (length > 0 && !affine_is_empty(batch.matrix))
        result.data = affine_get_element_address(tensor->data, tensor->dtype, first * strides[axis]);
    AFFINE_TRY(affine_set_strides(&result, strides));
    *view = result;
    return AFFINE_OK;
}

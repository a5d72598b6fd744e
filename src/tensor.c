/* Tensor validation, allocation and wrapping. */
#include "tensor.h"

#include <stdio.h>

affine_shape_text affine_format_shape(int rank, const int64_t *shape)
{
    affine_shape_text result = {"["};
    size_t length = 1;
    for (int i = 0; i < rank && i < AFFINE_MAX_RANK; i++)
        length +=
            (size_t)snprintf(result.text + length, sizeof result.text - length, "%s%" PRId64, i ? ", " : "", shape[i]);
    snprintf(result.text + length, sizeof result.text - length, rank > AFFINE_MAX_RANK ? ", ...]" : "]");
    return result;
}

affine_status affine_set_shape(affine_tensor *tensor, int rank, const int64_t *shape)
{
    if (rank < 0 || rank > AFFINE_MAX_RANK)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "rank is %d but must be from 0 to %d", rank, AFFINE_MAX_RANK);
    if (rank > 0)
        AFFINE_REQUIRE(shape);
    for (int i = 0; i < AFFINE_MAX_RANK; i++)
        tensor->shape[i] = i < rank ? shape[i] : 0;
    tensor->rank = rank;
    return AFFINE_OK;
}

/* Validates the dtype, shape and row stride. Does not use tensor->data, so it applies before allocation. */
static inline affine_status validate_shape(const char *name, const affine_tensor *tensor, affine_matrix *matrix)
{
    if ((unsigned)tensor->dtype > AFFINE_I64)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s has dtype %d, which is not an affine_dtype", name,
                           (int)tensor->dtype);
    if (tensor->rank < 0 || tensor->rank > AFFINE_MAX_RANK)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s has rank %d, which is not from 0 to %d", name, tensor->rank,
                           AFFINE_MAX_RANK);
    int64_t rows = 1, columns = 1, bytes = affine_get_size_bytes(tensor->dtype, 1);
    for (int i = 0; i < tensor->rank; i++) {
        rows *= columns;
        columns = tensor->shape[i];
        if (columns < 0)
            return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s, which has a negative size", name,
                               AFFINE_FORMAT_SHAPE(tensor));
        if (__builtin_mul_overflow(bytes, affine_max(columns, 1), &bytes) || bytes > AFFINE_MAX_BYTES)
            return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s, whose size overflows the limit of 2^56 bytes", name,
                               AFFINE_FORMAT_SHAPE(tensor));
    }
    int64_t row_stride = columns;
    if (tensor->row_stride != 0 && rows > 1) {
        row_stride = tensor->row_stride;
        if (row_stride < columns)
            return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                               "%s is %s but its row_stride is %" PRId64 ", less than the last dimension", name,
                               AFFINE_FORMAT_SHAPE(tensor), row_stride);
        if (__builtin_mul_overflow(affine_get_size_bytes(tensor->dtype, rows), row_stride, &bytes) ||
            bytes > AFFINE_MAX_BYTES)
            return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                               "%s is %s with row_stride %" PRId64 ", which overflows the limit of 2^56 bytes", name,
                               AFFINE_FORMAT_SHAPE(tensor), row_stride);
    }
    *matrix = (affine_matrix){tensor->data, tensor->dtype, rows, columns, row_stride};
    return AFFINE_OK;
}

/* Ignores the group_stride. */
static inline affine_status validate_matrix(const char *name, const affine_tensor *tensor, affine_matrix *matrix)
{
    if (!tensor)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is NULL", name);
    AFFINE_TRY(validate_shape(name, tensor, matrix));
    if (!tensor->data && !affine_is_empty(*matrix))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %s but its data is NULL", name, AFFINE_FORMAT_SHAPE(tensor));
    if ((uintptr_t)tensor->data & (uintptr_t)(affine_get_size_bytes(tensor->dtype, 1) - 1))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is at %p, which is not aligned for %s", name, tensor->data,
                           affine_dtype_name(tensor->dtype));
    return AFFINE_OK;
}

/* Returns the number of elements from a matrix's first to the end of its last. */
static int64_t get_span(affine_matrix matrix)
{
    return (matrix.rows - 1) * matrix.row_stride + matrix.columns;
}

static affine_status validate_group_stride(const char *name, const affine_tensor *tensor, affine_batch *batch)
{
    const int64_t group_stride = tensor->group_stride;
    if (tensor->rank < 3)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s with group_stride %" PRId64 ", which requires rank 3 or more",
                           name, AFFINE_FORMAT_SHAPE(tensor), group_stride);
    if (affine_is_empty(batch->matrix) || tensor->shape[0] == 1)
        return AFFINE_OK;
    *batch = affine_split_batch(*batch, tensor->shape[0]);
    batch->stride = group_stride == AFFINE_BROADCAST ? 0 : group_stride;
    if (group_stride != AFFINE_BROADCAST && group_stride < get_span(batch->matrix))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "%s is %s but its group_stride is %" PRId64 ", less than the %" PRId64 " that a group spans",
                           name, AFFINE_FORMAT_SHAPE(tensor), group_stride, get_span(batch->matrix));
    if (batch->stride > AFFINE_MAX_BYTES / affine_get_size_bytes(tensor->dtype, batch->count))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "%s is %s with group_stride %" PRId64 ", which overflows the limit of 2^56 bytes", name,
                           AFFINE_FORMAT_SHAPE(tensor), group_stride);
    return AFFINE_OK;
}

affine_status affine_validate_layout(const char *name, const affine_tensor *tensor, affine_batch *batch)
{
    *batch = (affine_batch){.count = 1};
    AFFINE_TRY(validate_matrix(name, tensor, &batch->matrix));
    return tensor->group_stride != 0 ? validate_group_stride(name, tensor, batch) : AFFINE_OK;
}

affine_status affine_check_writable(const char *name, const affine_batch *batch)
{
    if (batch->count > 1 && batch->stride == 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is written, so its group_stride cannot be AFFINE_BROADCAST",
                           name);
    return AFFINE_OK;
}

typedef struct {
    char text[32];
} device_text;

static device_text format_device(affine_device device, int index)
{
    device_text result = {"the CPU"};
    if (device == AFFINE_DEVICE_CUDA)
        snprintf(result.text, sizeof result.text, "GPU %d", index);
    else if (device != AFFINE_DEVICE_CPU)
        snprintf(result.text, sizeof result.text, "unknown device %d", (int)device);
    return result;
}

static inline affine_status check_device(const affine_context *context, const char *name, const affine_tensor *tensor)
{
    const affine_device device = context->device->ops->device;
    const int index = context->device->device_index;
    if (tensor->device != AFFINE_DEVICE_AUTO &&
        (tensor->device != device || (device == AFFINE_DEVICE_CUDA && tensor->device_index != index)))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is on %s but the context is on %s", name,
                           format_device(tensor->device, tensor->device_index).text, format_device(device, index).text);
    return AFFINE_OK;
}

affine_status affine_check_device(const affine_context *context, const char *name, const affine_tensor *tensor)
{
    return check_device(context, name, tensor);
}

affine_status affine_validate_batch(const affine_context *context, const char *name, const affine_tensor *tensor,
                                    affine_batch *batch)
{
    AFFINE_TRY(affine_validate_layout(name, tensor, batch));
    return check_device(context, name, tensor);
}

affine_status affine_validate_any_dtype(const affine_context *context, const char *name, const affine_tensor *tensor,
                                        affine_matrix *matrix)
{
    AFFINE_TRY(validate_matrix(name, tensor, matrix));
    if (tensor->group_stride != 0)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "%s has group_stride %" PRId64 ", which this call does not support: make a contiguous copy "
                           "with affine_tensor_copy",
                           name, tensor->group_stride);
    return check_device(context, name, tensor);
}

affine_status affine_validate_tensor(const affine_context *context, const char *name, const affine_tensor *tensor,
                                     affine_matrix *matrix)
{
    if (!tensor)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is NULL", name);
    if (affine_is_integer_dtype(tensor->dtype))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %s but must be f32, f16, bf16 or f64", name,
                           affine_dtype_name(tensor->dtype));
    return affine_validate_any_dtype(context, name, tensor, matrix);
}

static affine_tensor make_device_tensor(const affine_context *context, void *data, affine_dtype dtype)
{
    return (affine_tensor){.data = data,
                           .dtype = dtype,
                           .device = context->device->ops->device,
                           .device_index = context->device->device_index};
}

affine_status affine_tensor_create(affine_context *context, affine_dtype dtype, int rank, const int64_t *shape,
                                   bool zeroed, affine_tensor *tensor)
{
    AFFINE_REQUIRE(tensor);
    affine_tensor created = make_device_tensor(context, NULL, dtype);
    affine_matrix matrix;
    AFFINE_TRY(affine_set_shape(&created, rank, shape));
    AFFINE_TRY(validate_shape("the tensor", &created, &matrix));
    if (!affine_is_empty(matrix))
        AFFINE_TRY(context->device->ops->allocate(context->device,
                                                  (size_t)affine_get_size_bytes(dtype, matrix.rows * matrix.columns),
                                                  zeroed, &created.data));
    *tensor = created;
    return AFFINE_OK;
}

affine_status affine_tensor_alloc(affine_context *context, affine_dtype dtype, int rank, const int64_t *shape,
                                  affine_tensor *tensor)
{
    AFFINE_WITH_DEVICE_GUARD(context, affine_tensor_create(context, dtype, rank, shape, true, tensor));
}

void affine_tensor_free(affine_context *context, affine_tensor *tensor)
{
    if (!context || !tensor || (tensor->data && tensor->device != context->device->ops->device))
        return;
    affine_release(affine_get_deallocator(context->device), tensor->data);
    *tensor = (affine_tensor){0};
}

/* Returns whether the dimensions from `first_dim` on are evenly spaced rows, and stores the matrix that they form.
 * Ignores the strides of dimensions of size 1. */
static bool find_matrix(const affine_tensor *tensor, const int64_t *strides, int first_dim, affine_matrix *matrix)
{
    const int last = tensor->rank - 1;
    const int64_t columns = tensor->shape[last];
    bool is_matrix = columns == 1 || strides[last] == 1;
    int64_t rows = 1, row_stride = columns;
    for (int i = last - 1; i >= first_dim && is_matrix; rows *= tensor->shape[i--]) {
        if (tensor->shape[i] == 1)
            continue;
        if (rows == 1)
            row_stride = strides[i];
        is_matrix = row_stride >= columns && strides[i] % rows == 0 && strides[i] / rows == row_stride;
    }
    *matrix = (affine_matrix){NULL, tensor->dtype, rows, columns, row_stride};
    return is_matrix;
}

affine_status affine_set_strides(affine_tensor *tensor, const int64_t *strides)
{
    affine_matrix matrix;
    tensor->row_stride = tensor->group_stride = 0;
    AFFINE_TRY(validate_shape("the tensor", tensor, &matrix));
    if (!strides || affine_is_empty(matrix) || tensor->rank == 0)
        return AFFINE_OK;
    if (!find_matrix(tensor, strides, 0, &matrix)) {
        const bool has_groups = tensor->rank >= 3 && find_matrix(tensor, strides, 1, &matrix);
        if (!has_groups || matrix.row_stride > AFFINE_MAX_BYTES / matrix.rows ||
            (strides[0] != 0 && strides[0] < get_span(matrix)))
            return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                               "shape %s with strides %s is not row-major with one row stride and one group stride: "
                               "make a contiguous copy",
                               AFFINE_FORMAT_SHAPE(tensor), affine_format_shape(tensor->rank, strides).text);
        tensor->group_stride = strides[0] == 0 ? AFFINE_BROADCAST : strides[0];
    }
    tensor->row_stride = matrix.row_stride == matrix.columns ? 0 : matrix.row_stride;
    return AFFINE_OK;
}

static affine_status wrap_memory(affine_context *context, void *data, affine_dtype dtype, int rank,
                                 const int64_t *shape, const int64_t *strides, affine_tensor *view)
{
    AFFINE_REQUIRE(view);
    affine_tensor wrapped = make_device_tensor(context, data, dtype);
    affine_batch batch;
    AFFINE_TRY(affine_set_shape(&wrapped, rank, shape));
    AFFINE_TRY(affine_set_strides(&wrapped, strides));
    AFFINE_TRY(affine_validate_layout("the tensor", &wrapped, &batch));
    if (!affine_is_empty(batch.matrix))
        AFFINE_TRY(context->device->properties.has_host_memory
                       ? affine_check_host_pointer(data, "the context is on the CPU")
                       : context->device->ops->check_pointer(context->device, data));
    *view = wrapped;
    return AFFINE_OK;
}

affine_status affine_tensor_wrap_strided(affine_context *context, void *data, affine_dtype dtype, int rank,
                                         const int64_t *shape, const int64_t *strides, affine_tensor *view)
{
    AFFINE_WITH_DEVICE_GUARD(context, wrap_memory(context, data, dtype, rank, shape, strides, view));
}

affine_status affine_tensor_wrap(affine_context *context, void *data, affine_dtype dtype, int rank,
                                 const int64_t *shape, affine_tensor *view)
{
    return affine_tensor_wrap_strided(context, data, dtype, rank, shape, NULL, view);
}

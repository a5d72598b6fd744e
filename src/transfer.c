#include "transfer.h"

#include "cpu/cpu.h"
#include "overlap.h"
#include "tensor.h"

#include <stdlib.h>

/* Large enough to amortize the copy call, and small enough to stay in cache between conversion and copy. */
enum { STAGING_BYTES = 4 << 20 };

static affine_status transfer_block(affine_device_state *device, const affine_executor *executor,
                                    affine_matrix device_matrix, affine_matrix host_matrix, void *staging_buffer,
                                    bool is_upload, bool transpose)
{
    const affine_matrix staged = {staging_buffer, device_matrix.dtype, device_matrix.rows, device_matrix.columns,
                                  device_matrix.columns};
    if (is_upload) {
        affine_cpu_convert(staged, host_matrix, transpose, executor);
        return device->ops->copy(device, device_matrix, staged);
    }
    AFFINE_TRY(device->ops->copy(device, staged, device_matrix));
    affine_cpu_convert(host_matrix, staged, false, executor);
    return AFFINE_OK;
}

static affine_status transfer_matrix(affine_device_state *device, const affine_executor *executor,
                                     affine_matrix device_matrix, affine_matrix host_matrix, bool is_upload,
                                     bool transpose)
{
    const affine_matrix destination = is_upload ? device_matrix : host_matrix,
                        source = is_upload ? host_matrix : device_matrix;
    if (affine_is_empty(device_matrix))
        return AFFINE_OK;
    if (device->properties.has_host_memory) {
        affine_cpu_convert(destination, source, transpose, executor);
        return AFFINE_OK;
    }
    if (destination.dtype == source.dtype && !transpose)
        return device->ops->copy(device, destination, source);

    const int64_t capacity = STAGING_BYTES / affine_get_size_bytes(device_matrix.dtype, 1);
    const int64_t columns = affine_min(device_matrix.columns, capacity),
                  rows = affine_min(device_matrix.rows, capacity / columns);
    void *staging_buffer = malloc((size_t)affine_get_size_bytes(device_matrix.dtype, rows * columns));
    if (!staging_buffer)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a conversion buffer");
    affine_status status = AFFINE_OK;
    for (int64_t i = 0; i < device_matrix.rows && status == AFFINE_OK; i += rows)
        for (int64_t j = 0; j < device_matrix.columns && status == AFFINE_OK; j += columns)
            status = transfer_block(device, executor, affine_get_submatrix(device_matrix, i, j, rows, columns),
                                    transpose ? affine_get_submatrix(host_matrix, j, i, columns, rows)
                                              : affine_get_submatrix(host_matrix, i, j, rows, columns),
                                    staging_buffer, is_upload, transpose);
    free(staging_buffer);
    return status;
}

affine_status affine_upload(affine_context *context, affine_matrix device_matrix, affine_matrix host_matrix,
                            bool transpose)
{
    return transfer_matrix(context->device, &context->device->executor, device_matrix, host_matrix, true, transpose);
}

affine_status affine_upload_with_executor(affine_device_state *device, const affine_executor *executor,
                                          affine_matrix device_matrix, affine_matrix host_matrix, bool transpose)
{
    return transfer_matrix(device, executor, device_matrix, host_matrix, true, transpose);
}

affine_status affine_download(affine_context *context, affine_matrix host_matrix, affine_matrix device_matrix)
{
    return transfer_matrix(context->device, &context->device->executor, device_matrix, host_matrix, false, false);
}

static affine_status transfer_tensor(affine_context *context, const affine_tensor *tensor, void *host,
                                     affine_dtype host_dtype, int64_t count, bool is_upload)
{
    affine_batch batch;
    AFFINE_TRY(affine_validate_batch(context, "tensor", tensor, &batch));
    AFFINE_TRY(is_upload ? affine_check_conversion(host_dtype, tensor->dtype)
                         : affine_check_conversion(tensor->dtype, host_dtype));
    const int64_t element_count = batch.count * batch.matrix.rows * batch.matrix.columns;
    if (count != element_count)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "count is %" PRId64 " but the tensor is %s, which has %" PRId64 " elements", count,
                           AFFINE_FORMAT_SHAPE(tensor), element_count);
    if (count == 0)
        return AFFINE_OK;
    AFFINE_REQUIRE(host);
    if (is_upload)
        AFFINE_TRY(affine_check_writable("tensor", &batch));
    const affine_batch host_batch = affine_make_contiguous_batch(host, host_dtype, &batch);
    AFFINE_TRY(affine_check_batches_disjoint("host", &host_batch, "tensor", &batch));
    if (context->device->properties.has_host_memory || host_dtype != tensor->dtype) /* The CPU accesses it. */
        AFFINE_TRY(affine_check_host_pointer(host, "`host` must be memory of the CPU"));
    for (int64_t index = 0; index < batch.count; index++)
        AFFINE_TRY(transfer_matrix(context->device, &context->device->executor, affine_get_batch_matrix(&batch, index),
                                   affine_get_batch_matrix(&host_batch, index), is_upload, false));
    return AFFINE_OK;
}

affine_status affine_tensor_write(affine_context *context, const affine_tensor *tensor, const void *host,
                                  affine_dtype host_dtype, int64_t count)
{
    AFFINE_WITH_DEVICE_GUARD(context, transfer_tensor(context, tensor, (void *)host, host_dtype, count, true));
}

affine_status affine_tensor_read(affine_context *context, const affine_tensor *tensor, void *host,
                                 affine_dtype host_dtype, int64_t count)
{
    AFFINE_WITH_DEVICE_GUARD(context, transfer_tensor(context, tensor, host, host_dtype, count, false));
}

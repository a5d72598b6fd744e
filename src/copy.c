/* affine_tensor_copy. */
#include "copy.h"

#include "overlap.h"
#include "tensor.h"

#include <string.h>

/* Host memory is converted in blocks of this many elements, which bounds the staging memory. */
enum { BLOCK_ELEMENTS = 1 << 22 };

affine_status affine_copy_batch(affine_context *context, affine_batch destination, affine_batch source)
{
    if (affine_is_empty(destination.matrix))
        return AFFINE_OK;
    return context->device->ops->convert(context->device, &destination, &source);
}

/* One side of a copy between a GPU and the host. */
typedef struct {
    affine_batch batch;
    bool is_on_host;
    void *buffer; /* device memory for one block, if is_on_host */
} copy_side;

/* Returns where the conversion finds the block. */
static affine_matrix get_device_block(const copy_side *side, affine_matrix block)
{
    if (side->is_on_host)
        return (affine_matrix){side->buffer, block.dtype, block.rows, block.columns, block.columns};
    return block;
}

static affine_status convert_block(affine_context *context, const copy_side *destination,
                                   affine_matrix destination_block, const copy_side *source, affine_matrix source_block)
{
    affine_device_state *device = context->device;
    const affine_matrix output = get_device_block(destination, destination_block),
                        input = get_device_block(source, source_block);
    if (source->is_on_host)
        AFFINE_TRY(device->ops->enqueue_copy(device, input, source_block));
    AFFINE_TRY(affine_copy_matrix(context, output, input));
    return destination->is_on_host ? device->ops->enqueue_copy(device, destination_block, output) : AFFINE_OK;
}

static affine_status convert_with_host(affine_context *context, copy_side *destination, copy_side *source)
{
    const affine_matrix shape = source->batch.matrix;
    const int64_t columns = affine_min(shape.columns, BLOCK_ELEMENTS),
                  rows = affine_min(shape.rows, BLOCK_ELEMENTS / columns);
    const int64_t source_bytes = affine_round_up(
        source->is_on_host ? affine_get_size_bytes(shape.dtype, rows * columns) : 0, AFFINE_MAX_ALIGNMENT);
    const int64_t destination_bytes =
        destination->is_on_host ? affine_get_size_bytes(destination->batch.matrix.dtype, rows * columns) : 0;
    affine_workspace *staging = &context->device->staging;
    AFFINE_TRY(affine_workspace_reserve(context->device, staging, (size_t)(source_bytes + destination_bytes)));
    source->buffer = staging->memory;
    destination->buffer = (char *)staging->memory + source_bytes;
    for (int64_t index = 0; index < source->batch.count; index++) {
        const affine_matrix output = affine_get_batch_matrix(&destination->batch, index),
                            input = affine_get_batch_matrix(&source->batch, index);
        for (int64_t i = 0; i < shape.rows; i += rows)
            for (int64_t j = 0; j < shape.columns; j += columns)
                AFFINE_TRY(convert_block(context, destination, affine_get_submatrix(output, i, j, rows, columns),
                                         source, affine_get_submatrix(input, i, j, rows, columns)));
    }
    return AFFINE_OK;
}

static affine_status copy_with_host(affine_context *context, copy_side *destination, copy_side *source)
{
    if (destination->batch.matrix.dtype != source->batch.matrix.dtype)
        return convert_with_host(context, destination, source);
    for (int64_t index = 0; index < source->batch.count; index++)
        AFFINE_TRY(context->device->ops->enqueue_copy(context->device,
                                                      affine_get_batch_matrix(&destination->batch, index),
                                                      affine_get_batch_matrix(&source->batch, index)));
    return AFFINE_OK;
}

static affine_status validate_side(const affine_context *context, const char *name, const affine_tensor *tensor,
                                   copy_side *side)
{
    AFFINE_TRY(affine_validate_layout(name, tensor, &side->batch));
    side->is_on_host = tensor->device == AFFINE_DEVICE_CPU && !context->device->properties.has_host_memory;
    return side->is_on_host ? AFFINE_OK : affine_check_device(context, name, tensor);
}

static affine_status copy_tensor(affine_context *context, const affine_tensor *source, const affine_tensor *destination)
{
    copy_side input, output;
    AFFINE_TRY(validate_side(context, "source", source, &input));
    AFFINE_TRY(validate_side(context, "destination", destination, &output));
    if (source->rank != destination->rank ||
        memcmp(source->shape, destination->shape, (size_t)source->rank * sizeof *source->shape) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "destination is %s but source is %s", AFFINE_FORMAT_SHAPE(destination),
                           AFFINE_FORMAT_SHAPE(source));
    AFFINE_TRY(affine_check_conversion(source->dtype, destination->dtype));
    AFFINE_TRY(affine_check_writable("destination", &output.batch));
    if (affine_is_empty(input.batch.matrix) || affine_are_batches_equal(&input.batch, &output.batch))
        return AFFINE_OK;
    AFFINE_TRY(affine_check_batches_disjoint("destination", &output.batch, "source", &input.batch));
    const int64_t count = affine_max(input.batch.count, output.batch.count);
    input.batch = affine_split_batch(input.batch, count);
    output.batch = affine_split_batch(output.batch, count);
    return input.is_on_host || output.is_on_host ? copy_with_host(context, &output, &input)
                                                 : affine_copy_batch(context, output.batch, input.batch);
}

affine_status affine_tensor_copy(affine_context *context, const affine_tensor *source, const affine_tensor *destination)
{
    AFFINE_WITH_DEVICE_GUARD(context, copy_tensor(context, source, destination));
}

#include "staging.h"

#include "copy.h"
#include "overlap.h"

static bool needs_copy(const affine_staged_operand *operand)
{
    const affine_tensor *tensor = operand->original;
    if (!tensor || (operand->may_broadcast && tensor->group_stride == AFFINE_BROADCAST))
        return false;
    return tensor->group_stride != 0 || (operand->needs_f32 && affine_is_16_bit(tensor->dtype));
}

static affine_status check_operands(const affine_context *context, affine_staged_operand *operands, size_t count)
{
    for (affine_staged_operand *operand = operands; operand < operands + count; operand++) {
        operand->original = *operand->tensor;
        operand->batch = (affine_batch){0};
        /* The call validates a tensor without data, which may stand for a quantized weight. */
        if (needs_copy(operand) || (operand->original && operand->original->data))
            AFFINE_TRY(affine_validate_batch(context, operand->name, operand->original, &operand->batch));
        if (operand->access & AFFINE_WRITE)
            AFFINE_TRY(affine_check_writable(operand->name, &operand->batch));
        for (const affine_staged_operand *other = operands; other < operand; other++) {
            const bool is_in_place = operand->may_alias_output && other == operands &&
                                     affine_are_batches_equal(&operand->batch, &other->batch);
            if ((operand->access | other->access) & AFFINE_WRITE && !is_in_place)
                AFFINE_TRY(affine_check_batches_disjoint(other->name, &other->batch, operand->name, &operand->batch));
        }
    }
    return AFFINE_OK;
}

static size_t get_copy_bytes(const affine_staged_operand *operand)
{
    const affine_batch *batch = &operand->batch;
    const int64_t element_count = batch->count * batch->matrix.rows * batch->matrix.columns;
    return (size_t)affine_round_up(affine_get_size_bytes(operand->copy.dtype, element_count), AFFINE_MAX_ALIGNMENT);
}

affine_status affine_begin_staging(affine_context *context, affine_staged_operand *operands, size_t count)
{
    AFFINE_TRY(check_operands(context, operands, count));
    size_t size_bytes = 0;
    for (affine_staged_operand *operand = operands; operand < operands + count; operand++) {
        if (!needs_copy(operand))
            continue;
        operand->copy = *operand->original;
        operand->copy.row_stride = operand->copy.group_stride = 0;
        if (operand->needs_f32 && affine_is_16_bit(operand->copy.dtype))
            operand->copy.dtype = AFFINE_F32;
        size_bytes += get_copy_bytes(operand);
    }
    affine_workspace *staging = &context->device->staging;
    AFFINE_TRY(affine_workspace_reserve(context->device, staging, size_bytes));
    size_t offset = 0;
    for (affine_staged_operand *operand = operands; operand < operands + count; operand++) {
        if (!needs_copy(operand))
            continue;
        operand->copy.data = size_bytes > 0 ? (char *)staging->memory + offset : NULL;
        offset += get_copy_bytes(operand);
        *operand->tensor = &operand->copy;
    }
    return AFFINE_OK;
}

affine_status affine_copy_staged(affine_context *context, const affine_staged_operand *operands, size_t count,
                                 affine_access access)
{
    for (const affine_staged_operand *operand = operands; operand < operands + count; operand++) {
        if (!needs_copy(operand) || !(operand->access & access))
            continue;
        const affine_batch batch = operand->batch;
        const affine_batch copy = affine_make_contiguous_batch(operand->copy.data, operand->copy.dtype, &batch);
        AFFINE_TRY(access == AFFINE_READ ? affine_copy_batch(context, copy, batch)
                                         : affine_copy_batch(context, batch, copy));
    }
    return AFFINE_OK;
}

/* affine_activate: a standalone elementwise activation. */
#include "overlap.h"
#include "staging.h"
#include "validate.h"

static affine_status apply_activation(affine_context *context, affine_activation activation, const affine_tensor *x,
                                      const affine_tensor *y)
{
    affine_matrix input, output;
    AFFINE_TRY(affine_check_activation(activation));
    AFFINE_TRY(affine_validate_tensor(context, "x", x, &input));
    AFFINE_TRY(affine_validate_operand(context, "y", y, affine_get_shape(x), 0, &output));
    AFFINE_TRY(affine_check_disjoint(
        (affine_named_matrix[]){{"y", &output}, {"x", affine_exclude_in_place(&input, &output)}}, 1, 2));
    if (affine_is_empty(input))
        return AFFINE_OK;
    if (input.row_stride == input.columns &&
        output.row_stride == output.columns) { /* Contiguous: flatten to one row. */
        input.row_stride = input.columns = output.row_stride = output.columns = input.rows * input.columns;
        input.rows = output.rows = 1;
    }
    return context->device->ops->activate(context->device, activation, input, output);
}

static affine_status stage_and_apply(affine_context *context, affine_activation activation, const affine_tensor *x,
                                     const affine_tensor *y)
{
    affine_staged_operand operands[] = {{"y", &y, .access = AFFINE_WRITE},
                                        {"x", &x, AFFINE_READ, .may_alias_output = true}};
    AFFINE_TRY(affine_begin_staging(context, operands, AFFINE_COUNT(operands)));
    AFFINE_TRY(affine_copy_staged(context, operands, AFFINE_COUNT(operands), AFFINE_READ));
    AFFINE_TRY(apply_activation(context, activation, x, y));
    return affine_copy_staged(context, operands, AFFINE_COUNT(operands), AFFINE_WRITE);
}

affine_status affine_activate(affine_context *context, affine_activation activation, const affine_tensor *x,
                              const affine_tensor *y)
{
    const bool needs_staging = affine_get_group_stride(x) | affine_get_group_stride(y);
    AFFINE_WITH_DEVICE_GUARD(context, (needs_staging ? stage_and_apply : apply_activation)(context, activation, x, y));
}

#include "overlap.h"
#include "validate.h"

#include <math.h>

enum { MAX_CLASS_COUNT = 1 << 24 };

static affine_status validate_class_targets(const affine_context *context, const affine_loss_args *args,
                                            affine_loss_params *params)
{
    const affine_tensor *y = args->y, *target = args->target;
    const affine_expected_shape target_shape = {y, y->rank - 2, y->rank > 1 ? y->shape[y->rank - 2] : 1};
    affine_matrix classes;
    AFFINE_TRY(affine_validate_operand(context, "target", target, target_shape,
                                       AFFINE_ANY_DTYPE | AFFINE_MAY_BE_INTEGER, &classes));
    if (classes.dtype != AFFINE_F32 && !affine_is_integer_dtype(classes.dtype))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "target is %s, but classes must be f32, i32 or i64",
                           affine_dtype_name(classes.dtype));
    if (params->y.columns > MAX_CLASS_COUNT)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "y has %" PRId64 " classes, but the limit is 2^24", params->y.columns);
    if (classes.columns > 1 && classes.row_stride != classes.columns)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "target has row_stride %" PRId64 ", but classes must be dense",
                           classes.row_stride);
    params->target =
        (affine_matrix){classes.data, classes.dtype, params->y.rows, 1, classes.columns > 1 ? 1 : classes.row_stride};
    for (int64_t row = 0; affine_context_device(context) == AFFINE_DEVICE_CPU && row < params->y.rows; row++) {
        const double label = affine_load_class_target(&params->target, row);
        if (!(label >= 0 && label < (double)params->y.columns && label == floor(label)) &&
            !affine_is_ignored_row(&params->target, row))
            return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                               "target %" PRId64 " is %g, which is not one of the %" PRId64 " classes", row, label,
                               params->y.columns);
    }
    return AFFINE_OK;
}

static affine_status compute_loss(affine_context *context, const affine_loss_args *args)
{
    AFFINE_REQUIRE(args);
    if ((unsigned)args->kind > AFFINE_LOSS_MSE)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "kind is %d, which is not an affine_loss_kind", (int)args->kind);
    affine_loss_params params = {.kind = args->kind, .scale = args->scale ? *args->scale : 1};
    if (!isfinite(params.scale))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "scale is %g but must be finite", params.scale);
    AFFINE_TRY(affine_validate_tensor(context, "y", args->y, &params.y));
    if (args->y->rank == 0 || params.y.columns == 0)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "y is %s, but a loss needs at least one feature",
                           AFFINE_FORMAT_SHAPE(args->y));
    if (args->kind == AFFINE_LOSS_CROSS_ENTROPY)
        AFFINE_TRY(validate_class_targets(context, args, &params));
    else
        AFFINE_TRY(affine_validate_operand(context, "target", args->target, affine_get_shape(args->y), AFFINE_ANY_DTYPE,
                                           &params.target));
    AFFINE_TRY(affine_validate_operand(context, "grad_y", args->grad_y, affine_get_shape(args->y),
                                       AFFINE_OPTIONAL | AFFINE_ANY_DTYPE, &params.grad_y));
    if (args->loss) {
        AFFINE_TRY(affine_validate_tensor(context, "loss", args->loss, &params.loss));
        if (params.loss.rows * params.loss.columns != 1)
            return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "loss is %s but must have one element",
                               AFFINE_FORMAT_SHAPE(args->loss));
    }
    const affine_named_matrix matrices[] = {{"loss", &params.loss},
                                            {"grad_y", &params.grad_y},
                                            {"y", affine_exclude_in_place(&params.y, &params.grad_y)},
                                            {"target", &params.target}};
    AFFINE_TRY(affine_check_disjoint(matrices, 2, AFFINE_COUNT(matrices)));
    return context->device->ops->compute_loss(context->device, &params);
}

affine_status affine_loss(affine_context *context, const affine_loss_args *args)
{
    AFFINE_WITH_DEVICE_GUARD(context, compute_loss(context, args));
}

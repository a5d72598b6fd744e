#include "validate.h"

#include <float.h>
#include <math.h>

static inline affine_status validate_ranks(const affine_forward_args *args)
{
    const affine_tensor *x = args->x, *weight = args->weight;
    if (x->rank < 1 || weight->rank < 2 || weight->rank > 3)
        return AFFINE_FAIL(
            AFFINE_ERROR_SHAPE,
            "x is %dD and weight is %dD, but x must be at least 1D, and weight [out, in] or [groups, out, in]", x->rank,
            weight->rank);
    if (weight->rank == 3 && !args->group_offsets && (x->rank < 2 || x->shape[0] != weight->shape[0]))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "x is %s but weight is %s, so x must be [%" PRId64 ", *, %" PRId64 "]",
                           AFFINE_FORMAT_SHAPE(x), AFFINE_FORMAT_SHAPE(weight), weight->shape[0],
                           weight->shape[args->weight_transposed ? 1 : 2]);
    return AFFINE_OK;
}

static affine_status validate_shared_x(const affine_context *context, const affine_tensor *x, affine_matrix *matrix)
{
    affine_batch batch;
    AFFINE_TRY(affine_validate_batch(context, "x", x, &batch));
    *matrix = batch.matrix;
    return affine_check_dtype("x", x->dtype);
}

static affine_status validate_quantized_weight(const affine_context *context, const affine_forward_args *args,
                                               affine_matrix *matrix)
{
    const affine_tensor *weight = args->weight;
    const int64_t columns = weight->shape[weight->rank - 1];
    *matrix = (affine_matrix){NULL, args->x->dtype, weight->shape[0] * (weight->rank == 3 ? weight->shape[1] : 1),
                              columns, columns};
    if (args->x->dtype == AFFINE_F64)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "x is f64, but a quantized layer takes f32, f16 or bf16");
    return affine_check_device(context, "weight", weight);
}

static affine_status validate_dense_weight(const affine_context *context, const affine_forward_args *args,
                                           affine_matrix *matrix)
{
    AFFINE_TRY(affine_validate_tensor(context, "weight", args->weight, matrix));
    const affine_dtype x_dtype = args->x->dtype;
    if (x_dtype != matrix->dtype && x_dtype != affine_get_accumulator_dtype(matrix->dtype))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "x is %s and weight is %s, but x must have the weight's dtype%s",
                           affine_dtype_name(x_dtype), affine_dtype_name(matrix->dtype),
                           affine_is_16_bit(matrix->dtype) ? ", or f32" : "");
    return AFFINE_OK;
}

static inline affine_status validate_sizes(const affine_forward_args *args, affine_linear_inputs *inputs)
{
    const affine_tensor *weight = args->weight;
    const int64_t in_features = weight->shape[weight->rank - 1 - args->weight_transposed],
                  weight_rows = weight->shape[weight->rank - 2 + args->weight_transposed];
    if (inputs->x.columns != in_features)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "x is %s but the layer expects %" PRId64 " features (%" PRId64 "x%" PRId64 " and %" PRId64
                           "x%" PRId64 " cannot be multiplied)",
                           AFFINE_FORMAT_SHAPE(args->x), in_features, inputs->x.rows, inputs->x.columns, in_features,
                           weight_rows);
    if (args->gated && weight_rows % 2 != 0)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "weight is %s, but a gated layer needs two halves of equal size",
                           AFFINE_FORMAT_SHAPE(weight));
    inputs->groups = weight->rank == 3 ? weight->shape[0] : 1;
    inputs->weight_rows = weight_rows;
    inputs->out_features = args->gated ? weight_rows / 2 : weight_rows;
    return AFFINE_OK;
}

static affine_status check_gate_layout(const affine_forward_args *args)
{
    if ((unsigned)args->gate_layout > AFFINE_GATE_INTERLEAVED)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "gate_layout is %d, which is not an affine_gate_layout",
                           (int)args->gate_layout);
    return args->gated
               ? AFFINE_OK
               : AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "gate_layout is %d, but gated is false", (int)args->gate_layout);
}

/* Kernels convert a scalar to the accumulator dtype. */
static affine_status check_scalar(const char *name, double value, affine_dtype x_dtype)
{
    if (!isfinite(value) || (x_dtype != AFFINE_F64 && fabs(value) > FLT_MAX))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %g, which is not finite in %s", name, value,
                           affine_dtype_name(affine_get_accumulator_dtype(x_dtype)));
    return AFFINE_OK;
}

static affine_status validate_norm(const affine_context *context, const affine_forward_args *args,
                                   affine_linear_inputs *inputs)
{
    AFFINE_TRY(check_scalar("norm_epsilon", args->norm_epsilon, inputs->x.dtype));
    if (args->norm_epsilon < 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "norm_epsilon is %g, which is negative", args->norm_epsilon);
    inputs->norm_epsilon = args->norm_epsilon;
    AFFINE_TRY(affine_validate_operand(context, "norm_weight", args->norm_weight,
                                       (affine_expected_shape){args->x, 0, inputs->x.columns}, AFFINE_MAY_MIX,
                                       &inputs->norm_weight));
    if (inputs->x.columns == 0)
        inputs->norm_weight.data = NULL;
    return AFFINE_OK;
}

affine_status affine_check_group_offsets(const int32_t *offsets, int64_t group_count, int64_t row_count)
{
    for (int64_t i = 0; i <= group_count; i++) {
        const int32_t minimum = i > 0 ? offsets[i - 1] : 0;
        if (offsets[i] < minimum || offsets[i] > row_count)
            return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                               "group_offsets[%" PRId64 "] is %" PRId32 " but must be from %" PRId32 " to %" PRId64
                               ": offsets ascend within the rows of x",
                               i, offsets[i], minimum, row_count);
    }
    return AFFINE_OK;
}

static affine_status validate_group_offsets(const affine_context *context, const affine_forward_args *args,
                                            affine_linear_inputs *inputs)
{
    if (args->x->rank != 2 || args->weight->rank != 3)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "x is %s and weight is %s, but group_offsets requires [rows, in] and [groups, out, in]",
                           AFFINE_FORMAT_SHAPE(args->x), AFFINE_FORMAT_SHAPE(args->weight));
    affine_matrix offsets;
    AFFINE_TRY(affine_validate_operand(context, "group_offsets", args->group_offsets,
                                       (affine_expected_shape){args->x, 0, inputs->groups + 1},
                                       AFFINE_ANY_DTYPE | AFFINE_MAY_BE_INTEGER, &offsets));
    if (offsets.dtype != AFFINE_I32)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "group_offsets is %s but must be i32",
                           affine_dtype_name(offsets.dtype));
    inputs->group_offsets = offsets.data;
    return context->device->properties.has_host_memory
               ? affine_check_group_offsets(offsets.data, inputs->groups, inputs->x.rows)
               : AFFINE_OK;
}

static affine_status validate_options(const affine_context *context, const affine_forward_args *args,
                                      affine_linear_inputs *inputs)
{
    inputs->activation = args->activation;
    inputs->gate_layout = args->gate_layout;
    inputs->gated = args->gated;
    inputs->weight_transposed = args->weight_transposed;
    inputs->quantization = (affine_quantization){0};
    inputs->scale = args->scale;
    inputs->group_offsets = NULL;
    inputs->norm_weight = (affine_matrix){0};
    inputs->norm_epsilon = 0;
    if (args->gate_layout != AFFINE_GATE_FIRST)
        AFFINE_TRY(check_gate_layout(args));
    if (args->scale)
        AFFINE_TRY(check_scalar("scale", *args->scale, inputs->x.dtype));
    if (args->norm_weight)
        AFFINE_TRY(validate_norm(context, args, inputs));
    return args->group_offsets ? validate_group_offsets(context, args, inputs) : AFFINE_OK;
}

affine_status affine_validate_inputs(const affine_context *context, const affine_forward_args *args, bool is_quantized,
                                     affine_linear_inputs *inputs)
{
    inputs->shares_x = affine_has_shared_x(args);
    AFFINE_TRY(inputs->shares_x ? validate_shared_x(context, args->x, &inputs->x)
                                : affine_validate_tensor(context, "x", args->x, &inputs->x));
    AFFINE_TRY(is_quantized ? validate_quantized_weight(context, args, &inputs->weight)
                            : validate_dense_weight(context, args, &inputs->weight));
    AFFINE_TRY(affine_check_activation(args->activation));
    AFFINE_TRY(validate_ranks(args));
    AFFINE_TRY(validate_sizes(args, inputs));
    return validate_options(context, args, inputs);
}

__attribute__((cold, noinline)) static affine_status fail_shape(const char *name, const affine_tensor *tensor,
                                                                const affine_expected_shape *shape)
{
    affine_tensor expected = *shape->reference;
    expected.rank = shape->leading_rank + 1;
    expected.shape[affine_max(shape->leading_rank, 0)] = shape->columns;
    return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s but must be %s", name, AFFINE_FORMAT_SHAPE(tensor),
                       AFFINE_FORMAT_SHAPE(&expected));
}

static affine_status validate_expected_shape(const char *name, const affine_tensor *tensor, int64_t columns,
                                             const affine_expected_shape *shape)
{
    bool matches = tensor->rank == shape->leading_rank + 1 && columns == shape->columns;
    for (int i = 0; matches && i < shape->leading_rank; i++)
        matches = tensor->shape[i] == shape->reference->shape[i];
    return matches ? AFFINE_OK : fail_shape(name, tensor, shape);
}

static affine_status check_differing_dtype(const char *name, affine_dtype dtype, affine_dtype reference, unsigned flags)
{
    if (flags & AFFINE_ANY_DTYPE || affine_is_integer_dtype(dtype))
        return AFFINE_OK;
    if (flags & AFFINE_MAY_MIX && reference != AFFINE_F64)
        return dtype != AFFINE_F64 ? AFFINE_OK
                                   : AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                                                 "%s is f64 but must be f32, f16 or bf16 beside operands of dtype %s",
                                                 name, affine_dtype_name(reference));
    const bool may_upconvert = (flags & AFFINE_MAY_UPCONVERT) && affine_is_16_bit(reference);
    if (may_upconvert && dtype == AFFINE_F32)
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %s but must have the same dtype as the other operands, %s%s", name,
                       affine_dtype_name(dtype), affine_dtype_name(reference), may_upconvert ? ", or f32" : "");
}

affine_status affine_validate_present_operand(const affine_context *context, const char *name,
                                              const affine_tensor *tensor, const affine_expected_shape *shape,
                                              unsigned flags, affine_matrix *matrix)
{
    AFFINE_TRY(flags & AFFINE_MAY_BE_INTEGER ? affine_validate_any_dtype(context, name, tensor, matrix)
                                             : affine_validate_tensor(context, name, tensor, matrix));
    AFFINE_TRY(validate_expected_shape(name, tensor, matrix->columns, shape));
    const affine_dtype reference = shape->reference->dtype;
    return tensor->dtype == reference ? AFFINE_OK : check_differing_dtype(name, tensor->dtype, reference, flags);
}

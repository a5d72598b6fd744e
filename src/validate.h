/* Shape and dtype validation shared by forward, backward and chains. */
#ifndef AFFINE_VALIDATE_H
#define AFFINE_VALIDATE_H

#include "tensor.h"

/* A layer's x and weight, validated against each other, and the options that both passes have. Zero is each option's
 * default. */
typedef struct {
    affine_matrix x, weight; /* the rows of all groups. If quantized, weight.data is the first group's matrix */
    int64_t groups;
    int64_t weight_rows, out_features; /* per group; weight_rows is 2 * out_features if gated */
    affine_activation activation;
    affine_gate_layout gate_layout;
    bool gated;
    bool weight_transposed;
    bool shares_x; /* x has the rows of one group, and serves all. Forward only */
    affine_quantization quantization;
    const double *scale;
    const int32_t *group_offsets; /* in device memory */
    affine_matrix norm_weight;
    double norm_epsilon;
} affine_linear_inputs;

static inline bool affine_is_nonlinear(const affine_linear_inputs *inputs)
{
    return inputs->activation != AFFINE_ACTIVATION_NONE || inputs->gated;
}

static inline bool affine_is_scaled(const affine_linear_inputs *inputs)
{
    return inputs->scale && *inputs->scale != 1;
}

/* Returns the number of equal parts into which the groups divide the rows of y. */
static inline int64_t affine_count_row_groups(const affine_linear_inputs *inputs)
{
    return inputs->group_offsets ? 1 : inputs->groups;
}

static inline affine_matrix affine_get_offsets_matrix(const affine_linear_inputs *inputs)
{
    return (affine_matrix){(void *)inputs->group_offsets, AFFINE_I32, 1, inputs->groups + 1, inputs->groups + 1};
}

/* Whether one x serves all of the weight's groups. */
static inline bool affine_has_shared_x(const affine_forward_args *args)
{
    return args->x && args->x->group_stride == AFFINE_BROADCAST && args->weight && args->weight->rank == 3;
}

/* Validates the members of `args` that correspond to `inputs`. If `is_quantized`, args->weight supplies only a shape
 * and a device, x may be f32, f16 or bf16, and the caller then sets inputs->weight.data and inputs->quantization. */
affine_status affine_validate_inputs(const affine_context *context, const affine_forward_args *args, bool is_quantized,
                                     affine_linear_inputs *inputs);

/* Checks offsets that are in host memory. */
affine_status affine_check_group_offsets(const int32_t *offsets, int64_t group_count, int64_t row_count);

/* An expected shape: the first `leading_rank` dimensions of `reference`, followed by `columns`. */
typedef struct {
    const affine_tensor *reference;
    int leading_rank;
    int64_t columns;
} affine_expected_shape;

/* Returns [*, columns] for x of shape [*, in_features]. */
static inline affine_expected_shape affine_get_rows_shape(const affine_tensor *x, int64_t columns)
{
    return (affine_expected_shape){x, x->rank - 1, columns};
}

/* Returns [weight_rows] or [groups, weight_rows]. */
static inline affine_expected_shape affine_get_bias_shape(const affine_tensor *weight, int64_t weight_rows)
{
    return (affine_expected_shape){weight, weight->rank - 2, weight_rows};
}

static inline affine_expected_shape affine_get_shape(const affine_tensor *tensor)
{
    return affine_get_rows_shape(tensor, tensor->rank > 0 ? tensor->shape[tensor->rank - 1] : 1);
}

enum {
    AFFINE_OPTIONAL = 1,
    AFFINE_MAY_UPCONVERT = 2, /* f32, if the reference has 16 bits */
    AFFINE_MAY_MIX = 4,       /* any dtype that has the reference's accumulator dtype */
    AFFINE_ANY_DTYPE = 8,     /* any floating-point dtype */
    AFFINE_MAY_BE_INTEGER = 16,
};

affine_status affine_validate_present_operand(const affine_context *context, const char *name,
                                              const affine_tensor *tensor, const affine_expected_shape *shape,
                                              unsigned flags, affine_matrix *matrix);

/* Validates that `tensor` has the expected shape and the dtype of shape.reference, as relaxed by `flags`, and fills
 * `matrix`. An absent optional tensor yields a zero-initialized matrix. This is inline because copying `shape` to a
 * callee's stack stalls store forwarding. */
static inline affine_status affine_validate_operand(const affine_context *context, const char *name,
                                                    const affine_tensor *tensor, affine_expected_shape shape,
                                                    unsigned flags, affine_matrix *matrix)
{
    if (tensor)
        return affine_validate_present_operand(context, name, tensor, &shape, flags, matrix);
    *matrix = (affine_matrix){0};
    return flags & AFFINE_OPTIONAL ? AFFINE_OK : AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is NULL", name);
}

#endif

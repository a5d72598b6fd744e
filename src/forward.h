/* The forward pass on validated matrices. */
#ifndef AFFINE_FORWARD_H
#define AFFINE_FORWARD_H

#include "staging.h"
#include "validate.h"

/* An absent operand has NULL data. */
typedef struct {
    affine_linear_inputs inputs;
    affine_matrix bias, residual, y, preactivation;
    struct affine_packed_weight_cache *packed_weights; /* NULL unless the weight is frozen or quantized */
    bool has_matrix_bias;                              /* bias has y's rows */
} affine_forward_call;

/* Rejects a group_stride, except that of a shared x. See affine_validate_inputs for `is_quantized`. */
affine_status affine_validate_forward_args(const affine_context *context, const affine_forward_args *args,
                                           bool is_quantized, affine_forward_call *call);
/* Neither uses device->intermediates or device->staging. */
affine_status affine_prepare_forward(affine_context *context, const affine_forward_call *call);
affine_status affine_run_forward(affine_context *context, const affine_forward_call *call);

typedef affine_status affine_forward_body(affine_context *context, const affine_forward_args *args,
                                          const void *argument);

/* Calls `body` with a contiguous copy of each tensor that affine_validate_forward_args would reject for its
 * group_stride, and copies the outputs back. */
affine_status affine_stage_forward(affine_context *context, const affine_forward_args *args, affine_forward_body *body,
                                   const void *argument);

static inline bool affine_needs_staging(const affine_forward_args *args)
{
    return affine_get_group_stride(args->x) | affine_get_group_stride(args->weight) |
           affine_get_group_stride(args->residual) | affine_get_group_stride(args->y) |
           affine_get_group_stride(args->preactivation);
}

/* Returns the layout of the weight as a problem's w. */
static inline affine_layout affine_make_weight_layout(const affine_linear_inputs *inputs, affine_dtype x_dtype)
{
    const affine_matrix weight = inputs->weight;
    if (inputs->quantization.format == AFFINE_WEIGHT_DENSE)
        return affine_make_layout(weight, inputs->groups);
    return affine_make_layout((affine_matrix){NULL, x_dtype, weight.rows, weight.columns, weight.columns},
                              inputs->groups);
}

/* Returns affine_make_layout(matrix, groups), or a zeroed layout if the matrix is absent. */
static inline affine_layout affine_make_optional_layout(affine_matrix matrix, int64_t groups)
{
    return matrix.data ? affine_make_layout(matrix, groups) : (affine_layout){0};
}

/* The rows of a temporary matrix are padded to 16 bytes. */
static inline int64_t affine_get_intermediate_stride(affine_dtype dtype, int64_t columns)
{
    return affine_round_up(columns, 16 / affine_get_size_bytes(dtype, 1));
}

/* Computes the shape and size in bytes of a temporary matrix. Leaves matrix->data NULL. */
affine_status affine_make_intermediate(affine_dtype dtype, int64_t rows, int64_t columns, affine_matrix *matrix,
                                       size_t *bytes);

#endif

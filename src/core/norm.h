/* RMSNorm in the backward pass. The forward pass fuses the norm into its GEMM. */
#ifndef AFFINE_CORE_NORM_H
#define AFFINE_CORE_NORM_H

#include "core/problem.h"

/* With u = x inverse_rms and g = grad_normalized, the device's `normalize` computes
 *
 *     inverse_rms = 1 / sqrt(mean of x^2 + epsilon)        normalized = u weight
 *
 * and its `compute_norm_gradient`
 *
 *     grad_x (+)= inverse_rms (g weight - u mean of (g weight u))        grad_weight (+)= the sum over the rows of g u
 *
 * All matrices have x's accumulator dtype or one that accumulates in it. Neither function uses the workspace. */
typedef struct {
    affine_matrix x, weight; /* x has at least one column, and for `normalize` at least one row */
    double epsilon;
    affine_matrix inverse_rms; /* one column */
    affine_matrix grad_normalized;
    affine_matrix normalized, grad_x, grad_weight; /* each optional */
    bool accumulate_grad_x, accumulate_grad_weight;
    const int32_t *group_offsets; /* optional, in device memory: only the rows that a group owns have a gradient */
    int64_t groups;
} affine_norm_params;

AFFINE_INLINE affine_row_range affine_get_gradient_rows(const affine_norm_params *params)
{
    const int32_t *offsets = params->group_offsets;
    const affine_row_range all_rows = {0, params->x.rows};
    if (!offsets)
        return all_rows;
    const int32_t bounds[] = {offsets[0], offsets[params->groups]};
    return affine_get_ragged_rows(bounds, 0, params->x.rows);
}

#endif

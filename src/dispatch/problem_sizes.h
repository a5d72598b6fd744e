/* Problems that differ from a given one only in their sizes and strides. */
#ifndef AFFINE_DISPATCH_PROBLEM_SIZES_H
#define AFFINE_DISPATCH_PROBLEM_SIZES_H

#include "core/problem.h"

/* The sizes of a problem or of a block of it, or the indices at which a block starts. */
typedef struct {
    int64_t m, n, k, groups;
} affine_sizes;

static inline affine_sizes affine_get_sizes(const affine_problem *problem)
{
    return (affine_sizes){problem->m, problem->n, problem->k, problem->groups};
}

/* Returns the problem with other sizes and the same layouts. */
affine_problem affine_replace_sizes(const affine_problem *problem, affine_sizes sizes);
/* Returns the problem with other sizes, and with the smallest strides that are congruent to its own modulo
 * `stride_modulus_bytes`, a power of two. With 1, every operand is dense. */
affine_problem affine_resize_problem(const affine_problem *problem, affine_sizes sizes, int stride_modulus_bytes);

#endif

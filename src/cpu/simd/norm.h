/* RMSNorm of x, in the accumulator dtype. */
#ifndef AFFINE_CPU_SIMD_NORM_H
#define AFFINE_CPU_SIMD_NORM_H

#include "cpu/simd/elements.h"

/* Squares are summed in f64, where those of f32 values neither overflow nor underflow. */
typedef double vsquares __attribute__((vector_size(LANES * sizeof(double))));

INLINE void add_squares(affine_dtype dtype, const void *row, vsquares *sums, int64_t index, int64_t count)
{
    const vsquares values = __builtin_convertvector(load(dtype, row, index, count), vsquares);
    *sums += values * values;
}

/* Sums in chunks, so that the rounding error of f64 values grows slowly with `length`. */
INLINE void sum_squares(affine_dtype dtype, const void *row, int64_t length, double *total)
{
    enum { CHUNK_ELEMENTS = 64 * LANES };
    for (int64_t begin = 0; begin < length; begin += CHUNK_ELEMENTS) {
        vsquares sums = {0};
        FOR_EACH_VECTOR(affine_min(CHUNK_ELEMENTS, length - begin), add_squares, dtype,
                        affine_get_element_address(row, dtype, begin), &sums);
        double chunk_total = 0;
        UNROLLED
        for (int lane = 0; lane < LANES; lane++)
            chunk_total += sums[lane];
        *total += chunk_total;
    }
}

/* Returns 1 / sqrt(mean of squares + norm_epsilon) for one row of x. Requires k > 0. */
static inline real compute_inverse_rms(const affine_problem *problem, const affine_operands *operands, int64_t group,
                                       int64_t row)
{
    const affine_layout *x = &problem->x;
    double total = 0;
    WITH_DTYPE(x->dtype, sum_squares,
               affine_get_element_address(operands->x, x->dtype, affine_get_offset(x, group, row, 0)), problem->k,
               &total);
    return (real)(1 / sqrt(total / (double)problem->k + operands->norm_epsilon));
}

INLINE void normalize_vector(affine_dtype x_dtype, const void *x, affine_dtype weight_dtype, const void *weight,
                             real inverse_rms, real *destination, int64_t index, int64_t count)
{
    store(ACCUMULATOR_DTYPE, destination, index, count,
          load(x_dtype, x, index, count) * inverse_rms * load(weight_dtype, weight, index, count));
}

/* Writes exactly `count` normalized elements of one row of x, from column `begin` on. */
static inline void normalize_row(const affine_problem *problem, const affine_operands *operands, int64_t group,
                                 int64_t row, int64_t begin, int64_t count, real inverse_rms, real *destination)
{
    const affine_dtype x_dtype = problem->x.dtype, weight_dtype = problem->norm_weight.dtype;
    const void *x = affine_get_element_address(operands->x, x_dtype, affine_get_offset(&problem->x, group, row, begin));
    const void *weight = affine_get_element_address(operands->norm_weight, weight_dtype, begin);
    FOR_EACH_VECTOR(count, normalize_vector, x_dtype, x, weight_dtype, weight, inverse_rms, destination);
}

static inline void normalize_region(const affine_problem *problem, const affine_operands *operands,
                                    affine_region region, void *destination, int64_t row_stride)
{
    for (int64_t i = 0; i < region.rows; i++)
        normalize_row(problem, operands, region.group, region.row + i, 0, problem->k,
                      compute_inverse_rms(problem, operands, region.group, region.row + i),
                      (real *)destination + i * row_stride);
}

#endif

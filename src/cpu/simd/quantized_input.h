/* Prepares a row of x in f32 for a quantized w. */
#ifndef AFFINE_CPU_SIMD_QUANTIZED_INPUT_H
#define AFFINE_CPU_SIMD_QUANTIZED_INPUT_H

#include "cpu/quantized_simd.h"
#include "cpu/simd/norm.h"

INLINE void upconvert_vector(affine_dtype dtype, float *destination, const void *source, int64_t index, int64_t count)
{
    store_vector(destination + index, load(dtype, source, index, count));
}

INLINE void upconvert_row(affine_dtype dtype, float *destination, const void *source, int64_t length)
{
    FOR_EACH_VECTOR(length, upconvert_vector, dtype, destination, source);
}

static void prepare_row(const affine_x_row *row)
{
    const affine_problem *problem = row->problem;
    const int64_t k = problem->k;
    float *values = row->k_order || problem->has_interleaved_k ? row->scratch : row->destination;
    if (k > 0 && affine_has_operand(&problem->norm_weight))
        normalize_row(problem, row->operands, row->group, row->row, 0, k,
                      compute_inverse_rms(problem, row->operands, row->group, row->row), values);
    else if (k > 0)
        WITH_DTYPE(problem->x.dtype, upconvert_row, values,
                   affine_get_element_address(row->operands->x, problem->x.dtype,
                                              affine_get_offset(&problem->x, row->group, row->row, 0)),
                   k);
    for (int64_t i = 0; row->k_order && i < k; i++)
        row->destination[i] = values[row->k_order[i]];
    for (int64_t i = 0; problem->has_interleaved_k && i < k; i++)
        row->destination[affine_get_stored_k(problem, i)] = values[i];
    for (int64_t i = k; i % AFFINE_BLOCK_COLUMNS != 0; i++)
        row->destination[i] = 0;
}

#endif

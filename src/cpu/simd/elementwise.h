/* Standalone activations and their gradients, and the table of all non-GEMM kernels. */
#ifndef AFFINE_CPU_SIMD_ELEMENTWISE_H
#define AFFINE_CPU_SIMD_ELEMENTWISE_H

#include "cpu/simd/activation.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/train.h"

INLINE void activate_vector(affine_dtype dtype, affine_activation activation, const void *x, void *y, int64_t j,
                            int64_t count)
{
    store(dtype, y, j, count, activate(activation, load(dtype, x, j, count)));
}

INLINE void activate_rows(affine_dtype dtype, affine_activation activation, affine_matrix x, affine_matrix y)
{
    for (int64_t i = 0; i < x.rows; i++) {
        const void *source = get_row(x, i);
        void *destination = get_row(y, i);
        FOR_EACH_VECTOR(x.columns, activate_vector, dtype, activation, source, destination);
    }
}

static void activate_matrix(affine_activation activation, affine_matrix x, affine_matrix y)
{
    WITH_DTYPE(x.dtype, activate_rows, activation, x, y);
}

/* One row of a region. z, grad_z and accumulators may be NULL, and point to the first gate if gated. */
typedef struct {
    const void *grad_y, *z;
    void *grad_z;
    real *accumulators;
    int64_t feature_up_offset, accumulator_up_offset; /* see gated.h */
    affine_dtype dtype;
    affine_activation activation;
} gradient_row;

INLINE void compute_gradient_vector(const gradient_row *row, int64_t j, int64_t count)
{
    vec gradient = load(row->dtype, row->grad_y, j, count);
    if (row->z)
        gradient = activation_backward(row->activation, load(row->dtype, row->z, j, count), gradient);
    if (row->grad_z)
        store(row->dtype, row->grad_z, j, count, gradient);
    if (row->accumulators)
        store_vector(row->accumulators + j, load_vector(row->accumulators + j) + gradient);
}

INLINE void compute_gated_gradient_vector(const gradient_row *row, int64_t j, int64_t count)
{
    const gated_pair gradient =
        gate_backward(row->activation, load_gated(row->dtype, row->z, row->feature_up_offset, j, count),
                      load(row->dtype, row->grad_y, j, count));
    if (row->grad_z)
        store_gated(row->dtype, row->grad_z, row->feature_up_offset, j, count, gradient);
    if (!row->accumulators)
        return;
    const gated_pair sums = load_gated(ACCUMULATOR_DTYPE, row->accumulators, row->accumulator_up_offset, j, LANES);
    store_gated(ACCUMULATOR_DTYPE, row->accumulators, row->accumulator_up_offset, j, LANES,
                (gated_pair){sums.gate + gradient.gate, sums.up + gradient.up});
}

/* Column sums are compensated (Kahan summation) between chunks of this many rows. */
enum { CHUNK_ROWS = 32 };

/* Moves `sums` into `totals`, and leaves the rounding error of that addition in `sums`. */
static void flush_column_sums(real *totals, real *sums, int64_t count, bool is_first)
{
    for (int64_t j = 0; j < count; j += LANES) {
        const vec previous = is_first ? splat(0) : load_vector(totals + j), sum = load_vector(sums + j);
        const vec total = previous + sum;
        const vmask is_finite = (vmask)abs_vector(total) < (vmask)splat(INFINITY);
        store_vector(totals + j, total);
        store_vector(sums + j, blend(is_finite, sum - (total - previous), splat(0)));
    }
}

INLINE void compute_gradient_rows(affine_dtype dtype, const affine_gradient_params *params, affine_region region,
                                  affine_accumulators accumulators)
{
    const int64_t feature = affine_get_gradient_feature(params, region.column, false);
    gradient_row row = {.accumulators = accumulators.data,
                        .feature_up_offset = affine_get_gradient_feature(params, region.column, true) - feature,
                        .accumulator_up_offset = accumulators.gate_offset,
                        .dtype = dtype,
                        .activation = params->activation};
    const bool reads_z = params->gated || params->activation != AFFINE_ACTIVATION_NONE;
    for (int64_t i = region.row; i < region.row + region.rows; i++) {
        row.grad_y = affine_get_element_address(get_row(params->grad_y, i), row.dtype, region.column);
        row.z = reads_z ? affine_get_element_address(get_row(params->z, i), row.dtype, feature) : NULL;
        row.grad_z =
            params->grad_z.data ? affine_get_element_address(get_row(params->grad_z, i), row.dtype, feature) : NULL;
        if (params->gated)
            FOR_EACH_VECTOR(region.columns, compute_gated_gradient_vector, &row);
        else
            FOR_EACH_VECTOR(region.columns, compute_gradient_vector, &row);
    }
}

static void compute_gradient_region(const affine_gradient_params *params, affine_region region,
                                    affine_accumulators accumulators)
{
    _Alignas(AFFINE_CACHE_LINE) real totals[2][AFFINE_GRADIENT_WIDTH];
    real *const sums = accumulators.data;
    const int half_count = sums ? 1 + params->gated : 0;
    const int64_t width = affine_round_up(region.columns, LANES);
    const int64_t half_offset =
        accumulators.gate_offset == AFFINE_INTERLEAVED_OFFSET ? width : accumulators.gate_offset;
    for (int half = 0; half < half_count; half++)
        memset(sums + half * half_offset, 0, (size_t)width * sizeof(real));
    for (int64_t done = 0; done < region.rows; done += CHUNK_ROWS) {
        for (int half = 0; half < half_count && done > 0; half++)
            flush_column_sums(totals[half], sums + half * half_offset, width, done == CHUNK_ROWS);
        const affine_region chunk = {0, region.row + done, affine_min(CHUNK_ROWS, region.rows - done), region.column,
                                     region.columns};
        WITH_DTYPE(params->grad_y.dtype, compute_gradient_rows, params, chunk, accumulators);
    }
    for (int half = 0; half < half_count && region.rows > CHUNK_ROWS; half++)
        flush_column_sums(sums + half * half_offset, totals[half], width, false);
}

#define ELEMENTWISE_KERNELS                                                                                            \
    {                                                                                                                  \
        convert, transpose, activate_matrix, compute_gradient_region, compute_loss_region, step_segment,               \
            scale_gradient_region                                                                                      \
    }

#endif

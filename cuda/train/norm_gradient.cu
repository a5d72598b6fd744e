/* The operations of core/norm.h.
 *
 * Bound   Memory bandwidth.
 * Tiling  A block takes a row, or for grad_weight 128 bytes of every row of accumulators.
 * Order   Accumulates per thread, then across the block. */
#include "cuda/common/ptx.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"

namespace affine
{
namespace
{

constexpr int threads = 256, vector_length = 4, threads_per_tile_row = 8;

/* Elements of one row, which are 0 beyond its end. */
template <typename S>
struct RowVector {
    S values[vector_length];

    __device__ static int count_elements(const affine_matrix &matrix, int64_t column)
    {
        return int(affine_max(affine_min(matrix.columns - column, vector_length), 0));
    }

    __device__ static RowVector load(const affine_matrix &matrix, int64_t row, int64_t column)
    {
        RowVector vector;
        load_elements(matrix.data, matrix.dtype, row * matrix.row_stride + column, count_elements(matrix, column),
                      vector.values);
        return vector;
    }

    __device__ void store(const affine_matrix &matrix, int64_t row, int64_t column, bool accumulate)
    {
        const RowVector previous = accumulate ? load(matrix, row, column) : RowVector();
        for (int i = 0; i < vector_length; i++)
            values[i] += previous.values[i];
        store_elements(matrix.data, matrix.dtype, row * matrix.row_stride + column, count_elements(matrix, column),
                       values);
    }
};

template <typename S>
__device__ __forceinline__ S &get_inverse_rms(const affine_norm_params &params, int64_t row)
{
    return static_cast<S *>(params.inverse_rms.data)[row * params.inverse_rms.row_stride];
}

/* Calls visit(column) for each of the thread's vectors of a row. */
template <typename Visit>
__device__ __forceinline__ void for_each_vector(const affine_norm_params &params, Visit visit)
{
    for (int64_t column = threadIdx.x * vector_length; column < params.x.columns; column += threads * vector_length)
        visit(column);
}

template <typename S>
__global__ void __launch_bounds__(threads) normalize_kernel(const __grid_constant__ affine_norm_params params)
{
    using Vector = RowVector<S>;
    const int64_t row = blockIdx.x;
    grid_dependency_wait();
    double sum = 0; /* The square of an f32 may overflow. */
    for_each_vector(params, [&](int64_t column) {
        for (const double x : Vector::load(params.x, row, column).values)
            sum += x * x;
    });
    const S inverse_rms = S(1 / sqrt(all_reduce_block<threads>(sum, Plus()) / params.x.columns + params.epsilon));
    if (threadIdx.x == 0)
        get_inverse_rms<S>(params, row) = inverse_rms;
    if (!params.normalized.data)
        return;
    for_each_vector(params, [&](int64_t column) {
        Vector x = Vector::load(params.x, row, column);
        const Vector weight = Vector::load(params.weight, 0, column);
        for (int i = 0; i < vector_length; i++)
            x.values[i] = x.values[i] * inverse_rms * weight.values[i];
        x.store(params.normalized, row, column, false);
    });
}

template <typename S>
__global__ void __launch_bounds__(threads) grad_x_kernel(const __grid_constant__ affine_norm_params params)
{
    using Vector = RowVector<S>;
    const int64_t row = blockIdx.x;
    grid_dependency_wait();
    const affine_row_range rows = affine_get_gradient_rows(&params);
    if (row < rows.start || row >= rows.end)
        return;
    const S inverse_rms = get_inverse_rms<S>(params, row);
    Vector unit, gradient;
    const auto load_vectors = [&](int64_t column) {
        unit = Vector::load(params.x, row, column);
        gradient = Vector::load(params.grad_normalized, row, column);
        const Vector weight = Vector::load(params.weight, 0, column);
        for (int i = 0; i < vector_length; i++) {
            unit.values[i] *= inverse_rms;
            gradient.values[i] *= weight.values[i];
        }
    };
    S sum = 0;
    for_each_vector(params, [&](int64_t column) {
        load_vectors(column);
        for (int i = 0; i < vector_length; i++)
            sum += gradient.values[i] * unit.values[i];
    });
    const S mean = all_reduce_block<threads>(sum, Plus()) / S(params.x.columns);
    for_each_vector(params, [&](int64_t column) {
        load_vectors(column);
        for (int i = 0; i < vector_length; i++)
            gradient.values[i] = inverse_rms * (gradient.values[i] - unit.values[i] * mean);
        gradient.store(params.grad_x, row, column, params.accumulate_grad_x);
    });
}

template <typename S>
__global__ void __launch_bounds__(threads) grad_weight_kernel(const __grid_constant__ affine_norm_params params)
{
    using Vector = RowVector<S>;
    const int64_t column =
        (int64_t(blockIdx.x) * threads_per_tile_row + threadIdx.x % threads_per_tile_row) * vector_length;
    grid_dependency_wait();
    const affine_row_range rows = affine_get_gradient_rows(&params);
    CompensatedSum<S> sums[vector_length];
    for (int64_t row = rows.start + threadIdx.x / threads_per_tile_row; row < rows.end;
         row += threads / threads_per_tile_row) {
        const Vector x = Vector::load(params.x, row, column),
                     gradient = Vector::load(params.grad_normalized, row, column);
        const S inverse_rms = get_inverse_rms<S>(params, row);
        for (int i = 0; i < vector_length; i++)
            sums[i].add(x.values[i] * inverse_rms * gradient.values[i]);
    }
    Vector totals;
    for (int i = 0; i < vector_length; i++)
        totals.values[i] = sums[i].get_total();
    all_reduce_block_columns<threads, threads_per_tile_row>(totals.values, Plus(), threads_per_tile_row);
    if (threadIdx.x < threads_per_tile_row)
        totals.store(params.grad_weight, 0, column, params.accumulate_grad_weight);
}

using Kernel = void(affine_norm_params);

affine_status launch_kernel(affine_device_state *device, const affine_norm_params *params, Kernel *f32_kernel,
                            Kernel *f64_kernel, int64_t block_count)
{
    affine_launch_config launch = {};
    launch.function = (const void *)(params->x.dtype == AFFINE_F64 ? f64_kernel : f32_kernel);
    launch.blocks = block_count;
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, params);
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_normalize(affine_device_state *device, const affine_norm_params *params)
{
    return launch_kernel(device, params, normalize_kernel<float>, normalize_kernel<double>, params->x.rows);
}

affine_status affine_cuda_compute_norm_gradient(affine_device_state *device, const affine_norm_params *params)
{
    if (params->grad_x.data && params->x.rows > 0)
        AFFINE_TRY(launch_kernel(device, params, grad_x_kernel<float>, grad_x_kernel<double>, params->x.rows));
    if (!params->grad_weight.data)
        return AFFINE_OK;
    return launch_kernel(device, params, grad_weight_kernel<float>, grad_weight_kernel<double>,
                         affine_ceil_div(params->x.columns, threads_per_tile_row * vector_length));
}

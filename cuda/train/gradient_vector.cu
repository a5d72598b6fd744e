/* Operations on flat gradients: their norm, for clipping, and the accumulation of a scaled gradient.
 *
 * Bound   Memory bandwidth. Each kernel is a grid-stride loop over vectors of four elements.
 * Order   The squares accumulate in f64: per thread, across the block, then across blocks in the last to arrive. */
#include "core/gradient_scale.h"
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"
#include "cuda/train/grid_sum.cuh"

namespace affine
{
namespace
{

constexpr int threads = 256, blocks_per_sm = 8, vector_length = 4;
static_assert(AFFINE_SEGMENT_ALIGNMENT % vector_length == 0, "the norm loads whole vectors");

/* Calls visit(index) with the first element of each of this thread's vectors. */
template <typename Visit>
__device__ __forceinline__ void for_each_vector(int64_t count, Visit visit)
{
    for (int64_t index = (int64_t(blockIdx.x) * threads + threadIdx.x) * vector_length; index < count;
         index += int64_t(gridDim.x) * threads * vector_length)
        visit(index);
}

struct NormParams {
    affine_matrix vector;
    double *norm, *partials;
    unsigned *arrival_counter;
};

template <typename S>
__global__ void __launch_bounds__(threads) norm_kernel(const __grid_constant__ NormParams params)
{
    grid_dependency_wait();
    double total = 0;
    for_each_vector(params.vector.columns, [&](int64_t index) {
        double values[vector_length];
        load_vector(static_cast<const S *>(params.vector.data) + index, vector_length, values);
#pragma unroll
        for (const double value : values)
            total += value * value;
    });
    if (sum_over_grid<threads>(total, params.partials, params.arrival_counter) && threadIdx.x == 0)
        *params.norm = sqrt(total);
}

struct AdditionParams {
    float *sums;
    const float *values;
    int64_t count;
    const int *exponent;
};

__global__ void __launch_bounds__(threads) addition_kernel(const __grid_constant__ AdditionParams params)
{
    grid_dependency_wait();
    const float scale = affine_get_power_of_two(-affine_load_scale_exponent(params.exponent));
    for_each_vector(params.count, [&](int64_t index) {
        const int count = int(affine_min(vector_length, params.count - index));
        float sums[vector_length], values[vector_length];
        load_vector(params.sums + index, count, sums);
        load_vector(params.values + index, count, values);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            sums[i] += values[i] * scale;
        store_vector(params.sums + index, count, sums);
    });
}

affine_launch_config make_launch(const affine_device_state *device, const void *function, int64_t count)
{
    affine_launch_config launch = {};
    launch.function = function;
    launch.blocks =
        affine_min(affine_ceil_div(count, threads * vector_length), blocks_per_sm * device->properties.processor_count);
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return launch;
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_compute_norm(affine_device_state *device, affine_matrix vector, double *norm)
{
    const affine_launch_config launch = make_launch(
        device, vector.dtype == AFFINE_F64 ? (const void *)norm_kernel<double> : (const void *)norm_kernel<float>,
        vector.columns);
    AFFINE_TRY(affine_workspace_reserve(device, &device->workspace, launch.blocks * sizeof(double)));
    const NormParams params = {vector, norm, static_cast<double *>(device->workspace.memory),
                               affine_get_cuda_device(device)->arrival_counters};
    return affine_cuda_launch(device, &launch, &params);
}

affine_status affine_cuda_add_gradient(affine_device_state *device, float *sums, const float *values, int64_t count,
                                       const int *exponent)
{
    const affine_launch_config launch = make_launch(device, (const void *)addition_kernel, count);
    const AdditionParams params = {sums, values, count, exponent};
    return affine_cuda_launch(device, &launch, &params);
}

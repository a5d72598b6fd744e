/* LoRA adapters for up to 8 rows, in one launch: output = bias + scale (norm(x) A^T) B^T.
 *
 * Bound         Latency: A and B are a few hundred KB, which the grid reads about once.
 * Partitioning  First a block per element of hidden = x A^T. After a rendezvous of the grid, a thread per output.
 * Accumulation  f32, in an order that depends on the sizes alone. */
#include "cuda/common/reduce.cuh"
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"

namespace affine
{
namespace
{

constexpr int threads = 512, vector_length = 4;

struct AdapterParams : affine_adapter_params {
    unsigned *arrival_counter;
};

/* Returns row `row` of x times row `index` of the range's A, normalized and scaled, in every thread. */
__device__ __forceinline__ float compute_hidden(const AdapterParams &params, const affine_adapter_range &range, int row,
                                                int index)
{
    const affine_matrix &x = params.x, &norm_weight = params.norm_weight;
    const float *a = static_cast<const float *>(range.a) + index * x.columns;
    float sums[2] = {}; /* of products, and of squares */
#pragma unroll 2
    for (int64_t column = threadIdx.x * vector_length; column < x.columns; column += threads * vector_length) {
        const int count = affine_min(x.columns - column, vector_length);
        float a_values[vector_length], x_values[vector_length], weights[vector_length] = {1, 1, 1, 1};
        load_vector(a + column, count, a_values);
        load_elements(x.data, x.dtype, row * x.row_stride + column, count, x_values);
        if (norm_weight.data)
            load_elements(norm_weight.data, norm_weight.dtype, column, count, weights);
#pragma unroll
        for (int i = 0; i < vector_length; i++) {
            sums[0] = fmaf(x_values[i] * weights[i], a_values[i], sums[0]);
            sums[1] = fmaf(x_values[i], x_values[i], sums[1]);
        }
    }
    all_reduce_block_columns<threads, 1>(sums, Plus(), 1);
    const float inverse_rms = norm_weight.data ? 1 / sqrtf(sums[1] / x.columns + float(params.norm_epsilon)) : 1;
    return sums[0] * inverse_rms * float(range.scale);
}

/* `hidden` is the row's, for all ranges. */
__device__ __forceinline__ float compute_output(const AdapterParams &params, const float *hidden, int64_t column)
{
    const affine_adapter_range *range = params.ranges;
    for (; column >= range->first_row + range->rows; range++)
        hidden += range->rank;
    const int rank = range->rank;
    const float *b = static_cast<const float *>(range->b) + (column - range->first_row) * rank;
    float bias[1] = {}, sum = 0;
    if (params.bias.data)
        load_elements(params.bias.data, params.bias.dtype, column, 1, bias);
#pragma unroll 4
    for (int first = 0; first < rank; first += vector_length) {
        float b_values[vector_length];
        load_vector(b + first, min(rank - first, vector_length), b_values);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            if (first + i < rank)
                sum = fmaf(b_values[i], hidden[first + i], sum);
    }
    return bias[0] + sum;
}

__global__ void __launch_bounds__(threads) adapter_kernel(const __grid_constant__ AdapterParams params)
{
    __shared__ GridRendezvous rendezvous;
    __shared__ float shared_hidden[AFFINE_ADAPTER_MAX_ROWS * AFFINE_ADAPTER_MAX_RANK];
    const int total_rank = params.hidden.columns, hidden_count = params.x.rows * total_rank;
    float *hidden = static_cast<float *>(params.hidden.data); /* used as a contiguous matrix */
    grid_dependency_wait();
    rendezvous.start(params.arrival_counter);
    for (int element = blockIdx.x; element < hidden_count; element += gridDim.x) {
        const affine_adapter_range *range = params.ranges, *last = range + params.range_count - 1;
        int index = element % total_rank;
        for (; range < last && index >= range->rank; range++)
            index -= range->rank;
        const float value = index < range->rank ? compute_hidden(params, *range, element / total_rank, index) : 0;
        if (threadIdx.x == 0)
            hidden[element] = value;
    }
    const ReductionGroup group = rendezvous.join(params.arrival_counter);
    if (group.rank < 0)
        return;
    for (int element = threadIdx.x; element < hidden_count; element += threads)
        shared_hidden[element] = __ldcg(hidden + element);
    __syncthreads();
    const affine_matrix &output = params.output;
    for (int64_t element = int64_t(group.rank) * threads + threadIdx.x; element < output.rows * output.columns;
         element += int64_t(group.size) * threads) {
        const int64_t row = element / output.columns, column = element % output.columns;
        static_cast<float *>(output.data)[row * output.row_stride + column] =
            compute_output(params, shared_hidden + row * total_rank, column);
    }
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_apply_adapters(affine_device_state *device, const affine_adapter_params *params)
{
    const AdapterParams kernel_params = {*params, affine_get_cuda_device(device)->arrival_counters};
    const int64_t useful_blocks =
        params->x.rows * affine_max(params->hidden.columns, affine_ceil_div(params->output.columns, threads));
    affine_launch_config launch = {};
    launch.function = (const void *)adapter_kernel;
    launch.blocks =
        affine_min(useful_blocks, affine_min(device->properties.processor_count, GridRendezvous::max_blocks));
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, &kernel_params);
}

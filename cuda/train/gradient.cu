/* The elementwise part of the backward pass: grad_z and the bias gradient, in one read of grad_y.
 *
 * Bound   Memory bandwidth.
 * Tiling  A block covers up to 128 bytes of each row of one group, or of one split of its rows. A thread has one
 *         16-byte column vector, and strides over the rows.
 * Order   Accumulates per thread, then across the block, then across the splits in the last block to arrive.
 * Scale   A scaled grad_z is first written with grad_y's exponent, while its largest magnitude is found. A second
 *         launch writes it again, or exits at once if that exponent was good enough. */
#include "core/gradient_scale.h"
#include "cuda/common/activation.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"

namespace affine
{
namespace
{

constexpr int threads = 256, max_threads_n = 8;

/* The arrival counters before these two belong to the column tiles. */
constexpr int maximum_bits_index = AFFINE_CUDA_COUNTER_COUNT - 2, grid_counter_index = AFFINE_CUDA_COUNTER_COUNT - 1;

struct KernelParams {
    affine_gradient_params args;
    int64_t rows, split_rows; /* per group; per split */
    unsigned column_tiles, splits;
    int threads_n;     /* threads per row: a power of two */
    bool is_rescaling; /* the second launch of a scaled gradient */
    void *partials;
    unsigned *arrival_counters;
};

/* A thread's values, or if gated its gates and its up values. */
template <typename T, int Halves>
using GateHalves = Accumulator<T>[Halves][16 / sizeof(T)];

/* The distance between the gates, or the up values, of adjacent columns. */
template <int Halves>
__device__ __forceinline__ int get_feature_stride(const affine_gradient_params &args)
{
    return Halves == 2 && args.gate_layout == AFFINE_GATE_INTERLEAVED ? 2 : 1;
}

template <int Halves>
__device__ __forceinline__ int64_t get_feature(const affine_gradient_params &args, int64_t column, int half)
{
    return Halves == 2 ? affine_get_gradient_feature(&args, column, half) : column;
}

template <typename T, int Halves>
__device__ __forceinline__ void compute_row_gradient(const affine_gradient_params &args, int64_t row, int64_t column,
                                                     int count, GateHalves<T, Halves> &grad_z)
{
    load_output<T>(args.grad_y.data, args.grad_y.dtype, row * args.grad_y.row_stride + column, count, grad_z[0]);
    if (args.activation == AFFINE_ACTIVATION_NONE && Halves == 1)
        return;
    const T *const source = static_cast<const T *>(args.z.data) + row * args.z.row_stride;
    GateHalves<T, Halves> z;
#pragma unroll
    for (int half = 0; half < Halves; half++)
        load_vector(source + get_feature<Halves>(args, column, half), count, z[half], get_feature_stride<Halves>(args));
    if constexpr (Halves == 2) {
        memcpy(grad_z[1], z[0], sizeof z[0]);
        activate(args.activation, grad_z[1]);
#pragma unroll
        for (int i = 0; i < 16 / sizeof(T); i++) {
            grad_z[1][i] *= grad_z[0][i];
            grad_z[0][i] *= z[1][i];
        }
    }
#pragma unroll
    for (int i = 0; i < 16 / sizeof(T); i++)
        grad_z[0][i] = activation_backward(args.activation, z[0][i], grad_z[0][i]);
}

/* A thread's column vector, and its block's split of the rows. */
struct ThreadCoord {
    unsigned tile, split;
    int64_t group, column;
    int count; /* of the vector's elements that are in bounds */
};

/* Writes `scale` times grad_z for the thread's rows. Returns its largest finite magnitude, and the column sums, both
 * without the scale. */
template <typename T, int Halves>
__device__ __forceinline__ float process_rows(const KernelParams &params, const ThreadCoord &coord, float scale,
                                              GateHalves<T, Halves> &totals)
{
    constexpr int vector_length = 16 / sizeof(T);
    const affine_gradient_params &args = params.args;
    const int64_t first = coord.group * params.rows;
    const int64_t end = first + affine_min((coord.split + 1) * params.split_rows, params.rows);
    CompensatedSum<Accumulator<T>> sums[Halves][vector_length];
    float maximum = 0;
#pragma unroll 1
    for (int64_t row = first + coord.split * params.split_rows + threadIdx.x / params.threads_n; row < end;
         row += threads / params.threads_n) {
        GateHalves<T, Halves> grad_z;
        compute_row_gradient<T>(args, row, coord.column, coord.count, grad_z);
#pragma unroll
        for (int half = 0; half < Halves; half++) {
#pragma unroll
            for (int i = 0; i < vector_length; i++) {
                sums[half][i].add(grad_z[half][i]);
                if constexpr (sizeof(T) == 2)
                    maximum = affine_update_finite_maximum(maximum, grad_z[half][i]);
                grad_z[half][i] *= scale;
            }
            if (args.grad_z.data)
                store_vector(static_cast<T *>(args.grad_z.data) + row * args.grad_z.row_stride +
                                 get_feature<Halves>(args, coord.column, half),
                             coord.count, grad_z[half], get_feature_stride<Halves>(args));
        }
    }
#pragma unroll
    for (int i = 0; i < Halves * vector_length; i++)
        totals[i / vector_length][i % vector_length] = sums[i / vector_length][i % vector_length].get_total();
    return maximum;
}

/* The last block to arrive sets grad_z's exponent from the grid's maximum. */
__device__ __forceinline__ void select_exponent(const KernelParams &params, float maximum, int grad_y_exponent)
{
    unsigned *const maximum_bits = params.arrival_counters + maximum_bits_index;
    maximum = all_reduce_block<threads>(maximum, Maximum());
    if (threadIdx.x == 0)
        atomicMax(maximum_bits, __float_as_uint(maximum)); /* Non-negative floats are ordered as their bits are. */
    if (arrive_and_test_last(params.arrival_counters + grid_counter_index, gridDim.x) && threadIdx.x == 0)
        *params.args.grad_z_exponent =
            affine_update_scale_exponent(__uint_as_float(atomicExch(maximum_bits, 0)), grad_y_exponent);
}

/* Sums the columns over the block, then over the splits. Returns whether this block has the totals. */
template <typename S, int Halves, int N>
__device__ __forceinline__ bool reduce_columns(const KernelParams &params, const ThreadCoord &coord,
                                               S (&totals)[Halves][N])
{
    const int threads_n = params.threads_n;
    const auto reduce_block = [&] {
#pragma unroll
        for (S(&half)[N] : totals)
            all_reduce_block_columns<threads, max_threads_n>(half, Plus(), threads_n);
    };
    reduce_block();
    if (params.splits == 1)
        return true;
    using Partial = AlignedArray<S, Halves * N>;
    Partial *const partials = static_cast<Partial *>(params.partials) + int64_t(coord.tile) * params.splits * threads_n;
    if (threadIdx.x < threads_n)
        memcpy(partials + coord.split * threads_n + threadIdx.x, totals, sizeof totals);
    if (!arrive_and_test_last(params.arrival_counters + coord.tile, params.splits))
        return false;
    memset(totals, 0, sizeof totals);
    for (unsigned partial = threadIdx.x; partial < params.splits * threads_n; partial += threads)
#pragma unroll
        for (int i = 0; i < Halves * N; i++)
            totals[i / N][i % N] += __ldcg(partials[partial].data + i);
    reduce_block();
    return true;
}

template <typename T, int Halves>
__device__ __forceinline__ void store_bias_gradient(const affine_gradient_params &args, const ThreadCoord &coord,
                                                    float scale, const GateHalves<T, Halves> &totals)
{
#pragma unroll
    for (int half = 0; half < Halves; half++) {
        const int64_t offset = coord.group * args.grad_bias.row_stride + get_feature<Halves>(args, coord.column, half);
        Accumulator<T> values[16 / sizeof(T)];
        load_elements(args.grad_bias.data, args.grad_bias.dtype, offset, args.accumulate ? coord.count : 0, values,
                      get_feature_stride<Halves>(args));
#pragma unroll
        for (int i = 0; i < 16 / sizeof(T); i++)
            values[i] += scale * totals[half][i];
        store_elements(args.grad_bias.data, args.grad_bias.dtype, offset, coord.count, values,
                       get_feature_stride<Halves>(args));
    }
}

template <typename T, int Halves>
__global__ void __launch_bounds__(threads) gradient_kernel(const __grid_constant__ KernelParams params)
{
    constexpr int vector_length = 16 / sizeof(T);
    const affine_gradient_params &args = params.args;
    ThreadCoord coord = {blockIdx.x / params.splits, blockIdx.x % params.splits};
    coord.group = coord.tile / params.column_tiles;
    coord.column =
        (int64_t(coord.tile % params.column_tiles) * params.threads_n + threadIdx.x % params.threads_n) * vector_length;
    coord.count = int(affine_max(affine_min(vector_length, args.grad_y.columns - coord.column), 0));
    grid_dependency_wait();

    const int grad_y_exponent = affine_load_scale_exponent(args.grad_y_exponent);
    const int grad_z_exponent = params.is_rescaling    ? *args.grad_z_exponent
                                : args.grad_z_exponent ? grad_y_exponent
                                                       : 0;
    if (params.is_rescaling && grad_z_exponent == grad_y_exponent)
        return;
    GateHalves<T, Halves> totals;
    const float maximum =
        process_rows<T>(params, coord, affine_get_power_of_two(grad_z_exponent - grad_y_exponent), totals);
    if (params.is_rescaling)
        return;
    if (sizeof(T) == 2 && args.grad_z_exponent)
        select_exponent(params, maximum, grad_y_exponent);
    if (args.grad_bias.data && reduce_columns(params, coord, totals) && threadIdx.x < params.threads_n)
        store_bias_gradient<T>(args, coord, affine_get_power_of_two(-grad_y_exponent), totals);
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_gradient(affine_device_state *device, const affine_gradient_params *args)
{
    const affine_dtype dtype = args->is_scaled ? args->grad_z.dtype : args->grad_y.dtype;
    const int64_t vectors_per_row = affine_ceil_div(affine_get_size_bytes(dtype, args->grad_y.columns), 16);
    KernelParams params = {*args, args->grad_y.rows / args->groups};
    for (params.threads_n = 1; params.threads_n < affine_min(vectors_per_row, max_threads_n);)
        params.threads_n *= 2;
    const int64_t column_tiles = affine_ceil_div(vectors_per_row, params.threads_n),
                  tiles = args->groups * column_tiles;
    /* Enough blocks to occupy the GPU, with at least two rows per thread. */
    const int64_t requested =
        affine_min(8 * device->properties.processor_count / tiles, params.rows * params.threads_n / (2 * threads));
    params.splits = unsigned(tiles > maximum_bits_index ? 1 : affine_max(requested, 1));
    params.split_rows = affine_ceil_div(params.rows, params.splits);
    params.column_tiles = unsigned(column_tiles);
    if (params.splits > 1 && args->grad_bias.data) {
        const int64_t accumulators =
            tiles * params.splits * params.threads_n * 2 * (16 / affine_get_size_bytes(dtype, 1));
        AFFINE_TRY(affine_workspace_reserve(device, &device->workspace,
                                            affine_get_size_bytes(affine_get_accumulator_dtype(dtype), accumulators)));
    }
    params.partials = device->workspace.memory;
    params.arrival_counters = affine_get_cuda_device(device)->arrival_counters;
    affine_launch_config launch = {};
    launch.function = dispatch_dtype(dtype, [&](auto type) {
        using T = decltype(type);
        return args->gated ? (const void *)gradient_kernel<T, 2> : (const void *)gradient_kernel<T, 1>;
    });
    launch.blocks = tiles * params.splits;
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    AFFINE_TRY(affine_cuda_launch(device, &launch, &params));
    params.is_rescaling = true;
    return args->grad_z_exponent ? affine_cuda_launch(device, &launch, &params) : AFFINE_OK;
}

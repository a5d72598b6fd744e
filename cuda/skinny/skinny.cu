/* GEMV and small M or small N, in any dtype, on CUDA cores: token decoding, and classifiers with very large K.
 *
 * Bound   Memory bandwidth on large layers (W is read once); launch plus one memory latency on small ones.
 * Tiling  A warp has a few rows of W, read in coalesced 16-byte loads, with up to 16 loads in flight per lane.
 *         block.cuh shows how warps and blocks partition K.
 * Cache   W is streamed without allocating in L1, which keeps x for the block's other warps.
 * Order   Accumulates in f32 or f64, in a fixed order: per lane, then across the warp, the block and the splits.
 * Needs   No alignment: rows that do not allow 16-byte loads use scalar loads. f64 has no norm and no ragged groups. */
#include "cuda/common/reduce.cuh"
#include "cuda/kernel_table.h"
#include "cuda/skinny/block.cuh"

namespace affine
{
namespace
{

template <typename T, int Width>
__device__ __forceinline__ AlignedArray<T, Width> load_weights(const T *source, bool predicate)
{
    if constexpr (sizeof(T) * Width == 16) {
        const uint4 bits = load_no_allocate(source, predicate);
        return reinterpret_cast<const AlignedArray<T, Width> &>(bits);
    } else {
        return {predicate ? *source : T()};
    }
}

/* Reduce-scatter of Count values across the warp. Each butterfly step exchanges half of the remaining values, so it
 * takes about Count shuffles instead of 5 Count. On return values[i] is the total of value lane * Count / 32 + i. */
template <int Count, int Distance = 16, typename S>
__device__ __forceinline__ void warp_reduce_scatter(S *values)
{
    if constexpr (Count > 1) {
        const bool upper = threadIdx.x & Distance;
#pragma unroll
        for (int i = 0; i < Count / 2; i++) {
            const S low = values[i], high = values[i + Count / 2];
            values[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, Distance);
        }
    } else {
        values[0] += __shfl_xor_sync(~0u, values[0], Distance);
    }
    if constexpr (Distance > 1)
        warp_reduce_scatter<(Count + 1) / 2, Distance / 2>(values);
}

/* Adds the products of one vector from each row of x and one from each row of w. x is 0 unless `is_in_bounds`. */
template <typename T, int Width, int TileN, int Count>
__device__ __forceinline__ void multiply_stored(const T *x, int64_t row_stride, int rows, bool is_in_bounds,
                                                const AlignedArray<T, Width> (&weights)[TileN],
                                                Accumulator<T> (&accumulators)[Count])
{
#pragma unroll
    for (int r = 0; r < Count / TileN; r++) {
        AlignedArray<T, Width> inputs = {};
        if (r < rows && is_in_bounds)
            inputs = *reinterpret_cast<const AlignedArray<T, Width> *>(x + r * row_stride);
#pragma unroll
        for (int i = 0; i < Width * TileN; i++)
            accumulators[r * TileN + i % TileN] +=
                Accumulator<T>(inputs.data[i / TileN]) * Accumulator<T>(weights[i % TileN].data[i / TileN]);
    }
}

/* The same for the vectors at column `k` of an x that has a norm or another dtype. */
template <typename Partition, typename T, int Width, int TileM, int TileN>
__device__ __forceinline__ void multiply_converted(const affine_skinny_params &params, const Partition &partition,
                                                   int k, const AlignedArray<T, Width> (&weights)[TileN],
                                                   float (&accumulators)[TileM * TileN],
                                                   float (&sums_of_squares)[TileM])
{
    const affine_problem &problem = params.problem;
    float factors[Width];
#pragma unroll
    for (float &factor : factors)
        factor = 1;
    if (affine_has_operand(&problem.norm_weight))
        load_elements(params.operands.norm_weight, problem.norm_weight.dtype, k, Width, factors);
#pragma unroll
    for (int r = 0; r < TileM && r < partition.rows; r++) {
        float inputs[Width];
        load_elements(params.operands.x, problem.x.dtype, partition.get_x_offset(r) + k, Width, inputs);
#pragma unroll
        for (int i = 0; i < Width; i++) {
            sums_of_squares[r] += inputs[i] * inputs[i];
#pragma unroll
            for (int j = 0; j < TileN; j++)
                accumulators[r * TileN + j] += inputs[i] * factors[i] * float(weights[j].data[i]);
        }
    }
}

/* Each lane has UnrollK vectors of Width elements in flight from each of TileN rows of w. With Converts, x has any
 * dtype that accumulates in f32, and may have a norm or ragged groups. */
template <typename T, int TileM, int TileN, int UnrollK, int Width, int BlocksPerSm, bool Converts>
__global__ void __launch_bounds__(skinny_max_threads, BlocksPerSm)
    skinny_kernel(const __grid_constant__ affine_skinny_params params)
{
    using Elements = AlignedArray<T, Width>;
    constexpr int vector_stride = warp_size * Width, tile_k = vector_stride * UnrollK, count = TileM * TileN;
    extern __shared__ __align__(16) char smem[];
    WarpPartition<T, Converts ? staged_tile_m : TileM, TileN, false, Converts> partition(params, smem);
    if (partition.is_idle)
        return;
    const int lane = threadIdx.x % warp_size, k_stride = params.grid.warps_k * tile_k;
    const int k_end = partition.weight_rows > 0 ? partition.k_end : 0;
    const T *const x = partition.get_x_row(0), *const w = partition.get_w_row(0);

    const int first_k = partition.k_begin + partition.warp_k * tile_k + lane * Width;
    if (!params.problem.w_frozen)
        partition.wait_for_inputs(partition.k_begin);

    Accumulator<T> accumulators[count] = {}, sums_of_squares[TileM] = {};
#pragma unroll 1
    for (int k = first_k; k == first_k || k < k_end; k += k_stride) {
        Elements weights[UnrollK][TileN];
#pragma unroll
        for (int d = 0; d < UnrollK; d++)
#pragma unroll
            for (int j = 0; j < TileN; j++)
                weights[d][j] = load_weights<T, Width>(w + k + j / 2 * params.grid.pair_stride +
                                                           j % 2 * params.grid.odd_row_offset + d * vector_stride,
                                                       j < partition.weight_rows && k + d * vector_stride < k_end);
        if (k == first_k) {
            if (params.problem.w_frozen)
                partition.wait_for_inputs(partition.k_begin + k_stride);
            partition.load_first_epilogue_inputs();
        }
#pragma unroll
        for (int d = 0; d < UnrollK; d++) {
            const int vector_k = k + d * vector_stride;
            if constexpr (!Converts)
                multiply_stored(x + k + d * vector_stride, params.problem.x.row_stride, partition.rows,
                                vector_k < k_end, weights[d], accumulators);
            else if (vector_k < k_end)
                multiply_converted(params, partition, vector_k, weights[d], accumulators, sums_of_squares);
        }
    }

    warp_reduce_scatter<count>(accumulators);
#pragma unroll
    for (int i = 0; i < (count + warp_size - 1) / warp_size; i++)
        if (const int index = lane * count / warp_size + i;
            lane * count % warp_size == 0 && (!Converts || index / TileN < partition.rows))
            partition.get_partial(index / TileN, index % TileN) = accumulators[i];
    if (Converts && affine_has_operand(&params.problem.norm_weight) && partition.warp_n == 0) {
#pragma unroll
        for (int r = 0; r < TileM; r++)
            if (const auto sum = all_reduce_warp(sums_of_squares[r], Plus()); r < partition.rows)
                partition.store_sum_of_squares(r, sum, lane, warp_size);
    }
    partition.reduce_and_store();
}

template <typename T, int TileM, int TileN, int UnrollK, int BlocksPerSm, int Width = 16 / sizeof(T),
          bool Converts = false>
affine_skinny_instance make_instance()
{
    return {(const void *)skinny_kernel<T, TileM, TileN, UnrollK, Width, BlocksPerSm, Converts>, TileM, TileN,
            warp_size * Width * UnrollK, BlocksPerSm};
}

/* Whether the problem takes the instances with Converts. */
bool needs_conversion_kernel(const affine_problem &problem)
{
    return affine_skinny_converts_x(&problem) || problem.is_ragged;
}

/* The instance whose warp tile is closest to `tile_m` x `tile_n`. Only f32 has tall tiles: 16-bit dtypes use the
 * tensor-core kernel, and f64 would spill registers. */
template <typename T>
affine_skinny_instance select_instance(const affine_problem &problem, int64_t tile_m, int tile_n)
{
    if constexpr (!std::is_same_v<T, double>)
        if (needs_conversion_kernel(problem))
            return affine_skinny_is_aligned(&problem) ? make_instance<T, 4, 4, 2, 2, 16 / sizeof(T), true>()
                                                      : make_instance<T, 4, 4, 2, 2, 1, true>();
    if (!affine_skinny_is_aligned(&problem))
        return make_instance<T, 4, 4, 4, 2, 1>();
    if (tile_m == 1)
        return tile_n > 4 ? make_instance < T, 1, 16, 1, sizeof(T) == 8 ? 1 : 2 > () : make_instance<T, 1, 4, 2, 3>();
    if constexpr (std::is_same_v<T, float>)
        if (tile_m > 4)
            return tile_m > 8 ? make_instance<T, 16, 4, 1, 2>() : make_instance<T, 8, 4, 1, 2>();
    return make_instance < T, 4, 4, sizeof(T) == 4 ? 2 : 1, 2 > ();
}

/* 0 selects the default for a field. */
struct Variant {
    int max_tile_m, tile_n, warps_k, split_k;
    bool launch_early;
};

constexpr Variant variants[] = {
    {0, 0, 0, 0}, {0, 0, 1, 1}, {0, 0, 2, 1},   {0, 0, 4, 1},       {0, 0, 8, 1}, {0, 0, 2, 2},
    {0, 0, 4, 2}, {0, 0, 8, 2}, {0, 0, 2, 4},   {0, 0, 8, 4},       {0, 0, 8, 8}, {0, 0, 8, 16},
    {4, 4, 0, 0}, {8, 4, 0, 0}, {16, 16, 0, 0}, {0, 0, 0, 0, true},
};

/* One warp per K tile, up to 8, so that a small GEMM waits for one global load latency. Fewer if that would take more
 * than one wave of blocks, or if a block would read more of x than of w and there are blocks to spare. */
int select_warps_k(const affine_problem &problem, const affine_device_properties &properties,
                   affine_skinny_config config)
{
    const affine_skinny_instance &instance = config.instance;
    for (config.warps_k = AFFINE_SKINNY_MAX_WARPS; config.warps_k > 1; config.warps_k /= 2) {
        config.warps_n = AFFINE_SKINNY_MAX_WARPS / config.warps_k;
        const int64_t tile_count = affine_skinny_count_tiles(&problem, &config);
        const bool has_idle_warps = problem.k <= int64_t(instance.tile_k) * config.warps_k / 2;
        const bool reads_mostly_x = affine_min(problem.m, instance.tile_m) > config.warps_n * instance.tile_n;
        if (!has_idle_warps && tile_count <= int64_t(properties.processor_count) * instance.blocks_per_sm &&
            !(reads_mostly_x && 10 * tile_count >= 18 * properties.processor_count))
            break;
    }
    return config.warps_k;
}

affine_skinny_config select_config(const affine_problem &problem, const affine_device_properties &properties,
                                   Variant variant)
{
    const int64_t weight_rows = affine_get_weight_rows(&problem), sm_count = properties.processor_count;
    /* For large K, a warp tile that covers all of N reads x once, instead of once per four rows of w. */
    const bool is_small_n =
        weight_rows > 4 && weight_rows <= 16 && affine_get_size_bytes(problem.w.dtype, problem.k) > 32 << 10;
    const int max_tile_m = variant.max_tile_m ? variant.max_tile_m : weight_rows < 4 * sm_count ? 8 : 16;
    const int tile_n = variant.tile_n ? variant.tile_n : is_small_n ? 16 : 4;
    affine_skinny_config config = {};
    config.instance = dispatch_dtype(problem.w.dtype, [&](auto type) {
        return select_instance<decltype(type)>(problem, affine_min(problem.m, max_tile_m), tile_n);
    });
    config.term_count = needs_conversion_kernel(problem);
    config.warps_k = variant.warps_k ? variant.warps_k : select_warps_k(problem, properties, config);
    config.warps_n = AFFINE_SKINNY_MAX_WARPS / config.warps_k;
    config.split_k = variant.split_k;
    if (!config.split_k) {
        /* The reduction through global memory costs about three load latencies. */
        const int64_t tile_count = affine_skinny_count_tiles(&problem, &config);
        const int64_t k_iterations = affine_ceil_div(problem.k, config.instance.tile_k * config.warps_k);
        const int64_t blocks_per_sm =
            affine_min(config.instance.blocks_per_sm, affine_ceil_div(k_iterations * tile_count, sm_count));
        config.split_k = k_iterations <= 4
                             ? 1
                             : int(affine_max(affine_min(blocks_per_sm * sm_count / tile_count, 2 * k_iterations), 1));
        config.split_k = int(affine_min(config.split_k, affine_max(affine_skinny_count_lines(&problem, &config), 1)));
    }
    config.launch_early = variant.launch_early;
    return config;
}

affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const affine_skinny_config config = select_config(plan->problem, device->properties, variants[plan->variant]);
    return affine_skinny_plan(device, &config, plan);
}

bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return (problem->x.dtype != AFFINE_F64 || !needs_conversion_kernel(*problem)) &&
           affine_skinny_supports(problem, properties);
}

} // namespace
} // namespace affine

const affine_kernel affine_cuda_skinny = {
    .name = "cuda.skinny",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_CAPABILITIES_FLOAT | AFFINE_SKINNY_CAPABILITIES | AFFINE_CAPABILITY_NORM,
    .variant_count = AFFINE_COUNT(affine::variants),
    .tile = {.m = 4, .n = 32, .k = 2048},
    .supports = affine::supports,
    .plan = affine::create_plan,
    .run = affine_skinny_run,
};

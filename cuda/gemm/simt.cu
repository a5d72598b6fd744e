/* SIMT GEMM on CUDA cores, for every dtype, size, stride, alignment and transposition.
 *
 * Bound    FMA throughput on large problems, which normally go to cuBLASLt or a tensor-core kernel.
 * Tiling   A 64 x 64 block tile and a 4 x 4 thread tile. K tiles of 16 are upconverted and double-buffered in shared
 *          memory, while the next global loads are in flight. A gated tile has 32 output columns: each thread has two
 *          gate rows of w and the matching two up rows.
 * Split-K  Used when there are too few tiles for the GPU. The last block to arrive reduces the partials.
 * Order    Accumulates in f32 or f64, in a fixed order. With K = 0, only the epilogue pass runs. */
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ragged.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/elementwise/elementwise.h"
#include "cuda/kernel_table.h"
#include "cuda/unfused.h"

#include <stdio.h>

namespace affine
{
namespace
{

constexpr int tile_size = 64, block_k = 16, threads = 256, per_thread = 4;
constexpr int warp_count = threads / warp_size;
constexpr int threads_n = tile_size / per_thread, loads = tile_size * block_k / threads;
static_assert(threads_n * threads_n == threads);

struct Grid {
    int64_t tiles_m, tiles_n, split_length; /* split_length is a multiple of block_k */
    int split_k;
};

struct KernelParams {
    KernelArgs args;
    Grid grid;
    unsigned *arrival_counters;
};

/* The 4 padding elements keep rows aligned for vector loads, and reduce bank conflicts on column stores. */
template <typename T>
using SmemTile = Accumulator<T>[block_k][tile_size + 4];

/* One thread's global to shared memory copies for an operand. Adjacent lanes follow the contiguous dimension. */
template <typename T>
struct GmemLoader {
    const T *next[loads]; /* NULL for an out-of-bounds row */
    int64_t advance;
    bool transposed;
    T registers[loads];

    __device__ int mn(int i) const
    {
        return transposed ? threadIdx.x % tile_size : threadIdx.x / 8 + i / 2 * 32;
    }

    __device__ int get_k(int i) const
    {
        return transposed ? threadIdx.x / tile_size + i * 4 : threadIdx.x % 8 + i % 2 * 8;
    }

    /* `get_row` maps an index in the tile to a row of x or w, or to -1 if out of bounds. */
    template <typename GetRow>
    __device__ GmemLoader(const void *data, const affine_layout &layout, bool is_transposed, int64_t group, int64_t k,
                          GetRow get_row)
        : advance(is_transposed ? block_k * layout.row_stride : block_k), transposed(is_transposed)
    {
#pragma unroll
        for (int i = 0; i < loads; i++) {
            const int64_t index = get_row(mn(i));
            const int64_t offset = transposed ? affine_get_offset(&layout, group, k + get_k(i), index)
                                              : affine_get_offset(&layout, group, index, k + get_k(i));
            next[i] = index < 0 ? nullptr : static_cast<const T *>(data) + offset;
        }
    }

    __device__ void load_gmem(int64_t remaining)
    {
#pragma unroll
        for (int i = 0; i < loads; i++) {
            registers[i] = next[i] && get_k(i) < remaining ? *next[i] : T();
            next[i] += next[i] ? advance : 0;
        }
    }

    __device__ void store_smem(SmemTile<T> &smem_tile) const
    {
#pragma unroll
        for (int i = 0; i < loads; i++)
            smem_tile[get_k(i)][mn(i)] = static_cast<Accumulator<T>>(registers[i]);
    }
};

template <typename T>
__global__ void __launch_bounds__(threads, sizeof(T) == 8 ? 1 : 2)
    simt_kernel(const __grid_constant__ KernelParams params)
{
    using Vector4 = AlignedArray<Accumulator<T>, per_thread>;
    __shared__ __align__(16) SmemTile<T> x_tiles[2], w_tiles[2];
    const KernelArgs &args = params.args;
    const affine_problem &problem = args.problem;
    const Grid &grid = params.grid;
    grid_dependency_wait();

    const unsigned tile_index = blockIdx.x / grid.split_k, split = blockIdx.x % grid.split_k;
    const unsigned tiles_n = grid.tiles_n, tiles_m = grid.tiles_m;
    int64_t group = tile_index / tiles_n / tiles_m, end_row = problem.m;
    int64_t first_row = int64_t(tile_index / tiles_n % tiles_m) * tile_size;
    if (problem.is_ragged) {
        const RaggedGroup rows = find_ragged_group(problem, args.operands, tile_size, tile_index / tiles_n);
        if (rows.index < 0)
            return;
        group = rows.index;
        first_row = rows.start_row + (tile_index / tiles_n - rows.first_tile) * tile_size;
        end_row = rows.end_row;
    }
    const int64_t first_column = int64_t(tile_index % tiles_n) * (problem.gated ? tile_size / 2 : tile_size);
    const int64_t first_k = split * grid.split_length, length = affine_min(grid.split_length, problem.k - first_k);

    GmemLoader<T> x(args.operands.x, problem.x, problem.x_transposed, group, first_k,
                    [&](int mn) { return first_row + mn < end_row ? first_row + mn : -1; });
    GmemLoader<T> w(args.operands.w, problem.w, problem.w_transposed, group, first_k, [&](int mn) {
        const int64_t column = first_column + (problem.gated ? mn / 4 * 2 + mn % 2 : mn);
        return column >= problem.n ? -1 : problem.gated && mn % 4 >= 2 ? problem.n + column : column;
    });

    const int row = threadIdx.x / threads_n * per_thread, weight_row = threadIdx.x % threads_n * per_thread;
    Accumulator<T> accumulators[per_thread][per_thread] = {};
    x.load_gmem(length);
    w.load_gmem(length);
    int buffer = 0;
    for (int64_t remaining = length; remaining > 0; remaining -= block_k, buffer ^= 1) {
        x.store_smem(x_tiles[buffer]);
        w.store_smem(w_tiles[buffer]);
        __syncthreads();
        x.load_gmem(remaining - block_k);
        w.load_gmem(remaining - block_k);
#pragma unroll 8
        for (int l = 0; l < block_k; l++) {
            const Vector4 a = reinterpret_cast<const Vector4 &>(x_tiles[buffer][l][row]);
            const Vector4 b = reinterpret_cast<const Vector4 &>(w_tiles[buffer][l][weight_row]);
#pragma unroll
            for (int i = 0; i < per_thread * per_thread; i++)
                accumulators[i / per_thread][i % per_thread] += a.data[i / per_thread] * b.data[i % per_thread];
        }
    }

    constexpr int accumulator_count = per_thread * per_thread;
    auto &flat = reinterpret_cast<Accumulator<T>(&)[accumulator_count]>(accumulators);
    const unsigned first_partial = (tile_index * warp_count + threadIdx.x / warp_size) * grid.split_k;
    if (!reduce_warp_split_k(flat,
                             static_cast<Accumulator<T> *>(args.operands.workspace) +
                                 first_partial * accumulator_count * warp_size,
                             params.arrival_counters + first_partial, split, grid.split_k))
        return;

        /* Each iteration takes the first two outputs and shifts the array, so register indices stay constant. */
#pragma unroll 1
    for (int pair = 0; pair < per_thread * per_thread / 2; pair++) {
        Accumulator<T> first[] = {flat[0], flat[1]}, second[] = {flat[2], flat[3]};
        if ((!problem.gated || pair % 2 == 0) && first_row + row + pair / 2 < end_row)
            apply_epilogue<T>(args, group, first_row + row + pair / 2,
                              first_column + (problem.gated ? weight_row / 2 : weight_row + pair % 2 * 2), first,
                              second);
#pragma unroll
        for (int i = 0; i + 2 < per_thread * per_thread; i++)
            flat[i] = flat[i + 2];
    }
}

struct State {
    affine_launch_config launch;
    Grid grid;
};

/* The split-K of each variant. 0 fills the GPU. */
constexpr int variants[] = {0, 1, 2, 4, 8, 16};

constexpr affine_fused_features fused_features = {
    AFFINE_CAPABILITIES_FLOAT | AFFINE_CAPABILITIES_FORWARD_BACKWARD | AFFINE_CAPABILITY_SHARED_X |
    AFFINE_CAPABILITY_SCALE | AFFINE_CAPABILITY_MATRIX_BIAS | AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE |
    AFFINE_CAPABILITY_MIXED_DTYPES | AFFINE_CAPABILITY_RAGGED | AFFINE_CAPABILITY_BATCH_INVARIANT};

affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    constexpr int64_t min_split_length = 8 * block_k;
    const affine_problem &problem = plan->problem;
    if (problem.k == 0)
        return plan->variant ? affine_fail_unknown_variant(plan) : affine_cuda_load_elementwise(&problem);
    if (const affine_unfused unfused = affine_unfuse_features(&problem, fused_features); affine_has_passes(&unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    State *state = AFFINE_STATE(State, plan);
    Grid &grid = state->grid;
    grid.tiles_m = affine_ceil_div(problem.m, tile_size);
    grid.tiles_n = affine_ceil_div(affine_get_weight_rows(&problem), tile_size);
    const int64_t tiles = affine_count_row_tiles(&problem, tile_size) * grid.tiles_n,
                  slots = 2 * device->properties.processor_count;
    const int64_t max_split_k =
        problem.is_batch_invariant
            ? 1
            : affine_max(affine_min(AFFINE_CUDA_COUNTER_COUNT / warp_count / tiles, problem.k / min_split_length), 1);
    const int64_t split_k =
        plan->variant ? variants[plan->variant] : affine_min(max_split_k, affine_max(slots / tiles, 1));
    if (split_k > max_split_k)
        return affine_fail_unknown_variant(plan);
    grid.split_length = affine_round_up(affine_ceil_div(problem.k, split_k), block_k);
    grid.split_k = int(affine_ceil_div(problem.k, grid.split_length));
    if (grid.split_k > 1)
        plan->workspace_bytes = affine_get_size_bytes(affine_get_accumulator_dtype(problem.x.dtype),
                                                      tiles * grid.split_k * tile_size * tile_size);
    state->launch.function =
        dispatch_dtype(problem.x.dtype, [](auto type) { return (const void *)simt_kernel<decltype(type)>; });
    state->launch.blocks = tiles * grid.split_k;
    state->launch.threads = threads;
    state->launch.use_pdl = device->properties.architecture >= 90;
    snprintf(plan->detail, sizeof plan->detail, "split_k %d", grid.split_k);
    return affine_cuda_load_kernel(state->launch.function);
}

affine_status run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_problem &problem = plan->problem;
    if (problem.k == 0)
        return affine_cuda_apply_epilogue(device, &problem, operands,
                                          {nullptr, problem.y, AFFINE_GATE_FIRST, 0, problem.n});
    if (plan->inner)
        return affine_unfused_run(device, plan, operands);
    const State *state = AFFINE_STATE(const State, plan);
    const KernelParams params = {{problem, *operands}, state->grid, affine_get_cuda_device(device)->arrival_counters};
    return affine_cuda_launch(device, &state->launch, &params);
}

} // namespace
} // namespace affine

const affine_kernel affine_cuda_simt = {
    .name = "cuda.general",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = affine::fused_features.capabilities | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = AFFINE_COUNT(affine::variants),
    .tile = {.m = affine::tile_size, .n = affine::tile_size, .k = affine::block_k},
    .plan = affine::create_plan,
    .run = affine::run,
};

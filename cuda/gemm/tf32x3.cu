/* f32 GEMM at f32's accuracy in one launch, by three TF32 products; sm_80. For small and medium problems.
 *
 * Bound     Latency and the number of busy SMs; DRAM bandwidth up to about 32 rows of a large layer.
 * Tiling    Eight warps with 32 x 32 warp tiles. A block tile of fewer than eight splits K among the warps. With too
 *           few tiles for the GPU, K is split among blocks too.
 * Operands  A multistage cp.async pipeline streams x and w as they are, at any alignment. They are split in registers.
 * Order     Fixed, so results are bitwise reproducible. */
#include "cuda/gemm/tf32x3_epilogue.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"
#include "cuda/unfused.h"

#include <stdio.h>

namespace affine::tf32x3
{

struct Grid {
    unsigned tiles_m, tiles_n, split_k;
    int split_length; /* a multiple of the K tile */
    bool is_vectorized;
};

struct KernelParams {
    KernelArgs args;
    Grid grid;
    unsigned *arrival_counters;
};

/* The tile and the part of K that this block computes. */
template <typename Shape>
struct BlockWork {
    unsigned tile, split;
    int group;
    Mainloop<Shape> mainloop;

    __device__ explicit BlockWork(const KernelParams &params)
        : tile(blockIdx.x / params.grid.split_k), split(blockIdx.x % params.grid.split_k)
    {
        const affine_problem &problem = params.args.problem;
        const Grid &grid = params.grid;
        const bool gated = !Shape::w_transposed && problem.gated;
        /* The dimension with fewer tiles varies faster, so that the larger operand comes from DRAM once. */
        const unsigned minor_count = min(grid.tiles_m, grid.tiles_n), major_count = max(grid.tiles_m, grid.tiles_n);
        const unsigned minor = tile % minor_count, major = tile / minor_count % major_count;
        group = tile / minor_count / major_count;
        const int row = (grid.tiles_m < grid.tiles_n ? minor : major) * Shape::m;
        const int column = (grid.tiles_m < grid.tiles_n ? major : minor) * (gated ? Shape::n / 2 : Shape::n);
        const int first_k = split * grid.split_length, k_length = min(grid.split_length, int(problem.k) - first_k);
        const float *x = static_cast<const float *>(params.args.operands.x) + group * problem.x.group_stride;
        const float *w = static_cast<const float *>(params.args.operands.w) + group * problem.w.group_stride;
        mainloop.x = OperandSlice{x, problem.x.row_stride, row, int(problem.m), first_k, k_length, false};
        mainloop.w = OperandSlice{w, problem.w.row_stride, column, int(problem.n), first_k, k_length, gated};
        mainloop.is_vectorized = grid.is_vectorized;
    }
};

/* Not inlined, so that it keeps no registers live during the main loop. */
template <typename Shape>
__device__ __noinline__ void recompute_partials(const KernelParams &params)
{
    Accumulators accumulators = {};
    BlockWork<Shape>(params).mainloop.multiply_f32(accumulators);
    TileEpilogue<Shape>::store_partials(accumulators);
}

template <typename Shape>
__global__ void __launch_bounds__(thread_count, 2) tf32x3_kernel(const __grid_constant__ KernelParams params)
{
#if __CUDA_ARCH__ >= 800
    const BlockWork<Shape> work(params);
    const int row = work.mainloop.x.first_mn, column = work.mainloop.w.first_mn;
    work.mainloop.prefetch_w();
    TileEpilogue<Shape>(params.args, work.group, row, column).prefetch_inputs();
    grid_dependency_wait();

    Accumulators accumulators = {};
    if (work.mainloop.multiply_tf32(accumulators))
        TileEpilogue<Shape>::store_partials(accumulators);
    else
        recompute_partials<Shape>(params);
    TileEpilogue<Shape> epilogue(params.args, work.group, row, column);
    epilogue.load_inputs();
    __syncthreads();
    if (epilogue.reduce_partials(params.arrival_counters, work.tile, work.split, params.grid.split_k))
        epilogue.store_outputs();
#endif
}

namespace
{

struct TileConfig {
    int m, n, k, steps;
    const void *functions[3]; /* by the number of transposed operands; NULL if not instantiated */
};

template <int M, int N, bool HasBackward = true>
TileConfig make_tile_config()
{
    using Forward = TileShape<M, N, false, false>;
    TileConfig config = {M, N, Forward::k, Forward::steps, {(const void *)tf32x3_kernel<Forward>}};
    if constexpr (HasBackward) {
        config.functions[1] = (const void *)tf32x3_kernel<TileShape<M, N, false, true>>;
        config.functions[2] = (const void *)tf32x3_kernel<TileShape<M, N, true, true>>;
    }
    return config;
}

enum Tile { tile_32x32, tile_32x64, tile_64x64, tile_128x64, tile_count };

TileConfig get_tile_config(Tile tile)
{
    /* The smallest tile has the most copies per thread, and spills with a transposed operand. */
    const TileConfig configs[tile_count] = {make_tile_config<32, 32, false>(), make_tile_config<32, 64>(),
                                            make_tile_config<64, 64>(), make_tile_config<128, 64>()};
    return configs[tile];
}

struct Variant {
    Tile tile;
    int split_k; /* across blocks */
};

/* Variant v > 0 is variants[v - 1]. Variant 0 is the one that estimate_clocks ranks first. */
constexpr Variant variants[] = {
    {tile_32x32, 1},  {tile_32x32, 2},  {tile_32x32, 4},  {tile_32x32, 8},  {tile_32x32, 32},
    {tile_32x64, 1},  {tile_32x64, 2},  {tile_32x64, 4},  {tile_32x64, 8},  {tile_32x64, 64},
    {tile_64x64, 1},  {tile_64x64, 2},  {tile_64x64, 4},  {tile_64x64, 8},  {tile_64x64, 128},
    {tile_128x64, 1}, {tile_128x64, 2}, {tile_128x64, 4}, {tile_128x64, 8},
};

/* The cost model's constants, in clocks of one SM. */
constexpr double step_clocks = 600;         /* one step of all eight warps */
constexpr double clocks_per_byte = 1. / 32; /* of x and w, from L2 */
constexpr double clocks_per_output = 0.25;  /* in the epilogue */
constexpr double wave_clocks = 2000;        /* to fill the pipeline, for two blocks per SM */
constexpr double reduction_clocks = 1500;   /* per level of the split-K tree */
constexpr double partial_clocks = 400;      /* per partial that a level adds */

/* Below this K, the error bound is too tight for the 8u that the split can lose in one product. */
constexpr int64_t min_k = 32, max_size = 1 << 29;

int64_t count_blocks(const affine_problem &problem, const Grid &grid)
{
    return problem.groups * grid.tiles_m * grid.tiles_n * grid.split_k;
}

const void *get_function(const affine_problem &problem, const Variant &variant)
{
    return get_tile_config(variant.tile).functions[problem.x_transposed + problem.w_transposed];
}

bool has_whole_vectors(const affine_problem &problem, affine_operand operand)
{
    const affine_extent extent = affine_get_extent(&problem, operand);
    return affine_has_aligned_rows(extent.layout, 16) && extent.columns % 4 == 0;
}

Grid make_grid(const affine_problem &problem, const Variant &variant)
{
    const TileConfig tile = get_tile_config(variant.tile);
    const int64_t split_length = affine_round_up(affine_ceil_div(problem.k, variant.split_k), tile.k);
    return {unsigned(affine_ceil_div(problem.m, tile.m)),
            unsigned(affine_ceil_div(affine_get_weight_rows(&problem), tile.n)),
            unsigned(affine_ceil_div(problem.k, split_length)), int(split_length),
            has_whole_vectors(problem, AFFINE_X) && has_whole_vectors(problem, AFFINE_W)};
}

/* A split needs a counter for each warp, and must not repeat the variant with half of its split_k. */
bool is_variant_valid(const affine_problem &problem, const Variant &variant)
{
    if (!get_function(problem, variant))
        return false;
    const Grid grid = make_grid(problem, variant);
    return variant.split_k == 1 || (2 * int(grid.split_k) > variant.split_k &&
                                    count_blocks(problem, grid) * warp_count <= AFFINE_CUDA_COUNTER_COUNT);
}

double estimate_clocks(const affine_problem &problem, const Variant &variant, int sm_count)
{
    const TileConfig tile = get_tile_config(variant.tile);
    const Grid grid = make_grid(problem, variant);
    const int64_t blocks_per_sm = affine_ceil_div(count_blocks(problem, grid), sm_count);
    const double k_tile_clocks =
        fmax(tile.steps * step_clocks, (tile.m + tile.n) * tile.k * sizeof(float) * clocks_per_byte);
    double clocks = blocks_per_sm * (grid.split_length / tile.k * k_tile_clocks + tile.m * tile.n * clocks_per_output) +
                    affine_ceil_div(blocks_per_sm, 2) * wave_clocks;
    for (int64_t partials = grid.split_k; partials > 1; partials = affine_ceil_div(partials, AFFINE_SPLIT_K_FAN_IN))
        clocks += reduction_clocks + affine_min(partials, AFFINE_SPLIT_K_FAN_IN) * partial_clocks;
    return clocks;
}

const Variant &select_variant(const affine_problem &problem, int sm_count)
{
    const Variant *best = nullptr;
    for (const Variant &variant : variants)
        if (is_variant_valid(problem, variant) &&
            (!best || estimate_clocks(problem, variant, sm_count) < estimate_clocks(problem, *best, sm_count)))
            best = &variant;
    return *best;
}

constexpr unsigned fused_capabilities =
    AFFINE_CAPABILITY_F32 | AFFINE_CAPABILITIES_FORWARD_BACKWARD | AFFINE_CAPABILITY_SHARED_X | AFFINE_CAPABILITY_SCALE;
constexpr affine_fused_features fused_features = {fused_capabilities};

bool supports_fused(const affine_problem *problem, const affine_device_properties *properties)
{
    return properties->architecture >= 80 && properties->shared_memory_bytes >= smem_bytes && problem->k >= min_k &&
           affine_max(affine_max(problem->m, problem->n), problem->k) <= max_size;
}

bool supports_problem(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, fused_features, supports_fused);
}

struct State {
    affine_launch_config launch;
    Grid grid;
};

affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const affine_problem &problem = plan->problem;
    if (const affine_unfused unfused = affine_unfuse_features(&problem, fused_features); affine_has_passes(&unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    const Variant &variant =
        plan->variant ? variants[plan->variant - 1] : select_variant(problem, device->properties.processor_count);
    if (!is_variant_valid(problem, variant))
        return affine_fail_unknown_variant(plan);
    const TileConfig tile = get_tile_config(variant.tile);
    State *state = AFFINE_STATE(State, plan);
    state->grid = make_grid(problem, variant);
    state->launch.function = get_function(problem, variant);
    state->launch.blocks = count_blocks(problem, state->grid);
    state->launch.threads = thread_count;
    state->launch.smem_bytes = smem_bytes;
    state->launch.use_pdl = device->properties.architecture >= 90;
    if (state->grid.split_k > 1)
        plan->workspace_bytes = state->launch.blocks * tile.m * tile.n * sizeof(float);
    snprintf(plan->detail, sizeof plan->detail, "tile %dx%d, split_k %u", tile.m, tile.n, state->grid.split_k);
    return affine_cuda_set_max_dynamic_smem(device, state->launch.function);
}

affine_status run_plan(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    if (plan->inner)
        return affine_unfused_run(device, plan, operands);
    const State *state = AFFINE_STATE(const State, plan);
    const KernelParams params = {
        {plan->problem, *operands}, state->grid, affine_get_cuda_device(device)->arrival_counters};
    return affine_cuda_launch(device, &state->launch, &params);
}

} // namespace
} // namespace affine::tf32x3

const affine_kernel affine_cuda_f32_tf32x3 = {
    .name = "cuda.f32_tf32x3",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = affine::tf32x3::fused_capabilities | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = 1 + AFFINE_COUNT(affine::tf32x3::variants),
    .tile = {.m = 128, .n = 64, .k = 128},
    .supports = affine::tf32x3::supports_problem,
    .plan = affine::tf32x3::create_plan,
    .run = affine::tf32x3::run_plan,
};

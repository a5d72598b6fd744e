/* f16 and bf16 GEMM for small M on tensor cores: token-by-token decoding.
 *
 * Bound         DRAM bandwidth on large layers, and the latency of a kernel boundary on small ones.
 * Partitioning  See block.cuh. w is the 16-row operand of mma.m16n8k16, and x the 8-column one.
 * Pipeline      Each warp streams w and x through its own multistage cp.async pipeline, so the main loop has no block
 *               barrier. Frozen weights fill it before the previous kernel ends.
 * Accumulation  f32, in a fixed order: within a warp, then across the block and the splits.
 * Requirements  sm_80. Any size and alignment. */
#include "cuda/kernel_table.h"
#include "cuda/skinny/block.cuh"
#include "cuda/skinny/stream_tile.cuh"

namespace affine
{
namespace
{

template <typename T, int TileM, int TileN, bool Aligned>
__global__ void __launch_bounds__(skinny_max_threads, TileN > 32 ? 1 : 2)
    skinny_mma_kernel(const __grid_constant__ affine_skinny_params params)
{
#if __CUDA_ARCH__ >= 800
    extern __shared__ __align__(16) char smem[];
    const affine_skinny_grid &grid = params.grid;
    WarpPartition<T, TileM, TileN, true> partition(params, smem);
    if (partition.is_idle)
        return;
    const StreamTile<TileN, Aligned> w([&](int row) { return partition.get_w_row(row); }, partition.weight_rows);
    const StreamTile<TileM, Aligned> x([&](int row) { return partition.get_x_row(row); }, partition.rows);

    /* A stage is a tile of w, then the rows of x that exist. */
    constexpr unsigned x_offset = TileN * stream_row_stride_bytes;
    const unsigned pipeline_bytes = grid.stage_count * grid.stage_bytes;
    const unsigned first_stage = cvta_to_shared(smem) + threadIdx.x / warp_size * pipeline_bytes;
    const int first_k = partition.k_begin + partition.warp_k * stream_tile_k;
    const int k_end = partition.weight_rows > 0 ? partition.k_end : 0;
    const int k_stride = grid.warps_k * stream_tile_k, pipeline_k = grid.stage_count * k_stride;
    const auto fill_stage = [&](unsigned stage, int k, bool with_w) {
        if (k < k_end) {
            if (with_w)
                w.copy(stage, k, k_end);
            x.copy(stage + x_offset, k, k_end);
        }
        cp_async_commit_group();
    };

    const bool frozen = params.problem.w_frozen;
    if (frozen) {
#pragma unroll 1
        for (int k = first_k, stage = first_stage; k < min(k_end, first_k + pipeline_k); k += k_stride) {
            w.copy(stage, k, k_end);
            stage += grid.stage_bytes;
        }
    }
    partition.wait_for_inputs(partition.k_begin + (frozen ? pipeline_k : 0));
#pragma unroll 1
    for (int i = 0; i < grid.stage_count; i++)
        fill_stage(first_stage + i * grid.stage_bytes, first_k + i * k_stride, !frozen);
    partition.load_first_epilogue_inputs();

    float accumulators[TileN / 16][TileM / 8][4] = {};
    unsigned stage = first_stage;
#pragma unroll 1
    for (int k = first_k; k < k_end; k += k_stride) {
        cp_async_wait_group_dynamic<AFFINE_SKINNY_MAX_STAGES - 1>(grid.stage_count - 1);
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t b[TileM / 8][4];
#pragma unroll
            for (int j = 0; j < TileM / 8; j++)
                x.load_fragments(b[j], stage + x_offset, j, half);
#pragma unroll
            for (int i = 0; i < TileN / 16; i++) {
                uint32_t upper[4], lower[4];
                w.load_fragments(upper, stage, 2 * i, half);
                w.load_fragments(lower, stage, 2 * i + 1, half);
#pragma unroll
                for (int j = 0; j < TileM / 8; j++) {
                    mma_m16n8k16<T>(accumulators[i][j], {upper[0], lower[0], upper[1], lower[1]}, b[j][0], b[j][1]);
                    mma_m16n8k16<T>(accumulators[i][j], {upper[2], lower[2], upper[3], lower[3]}, b[j][2], b[j][3]);
                }
            }
        }
        __syncwarp();
        fill_stage(stage, k + pipeline_k, true);
        stage += grid.stage_bytes;
        stage -= stage == first_stage + pipeline_bytes ? pipeline_bytes : 0;
    }

    __syncthreads(); /* The partials overwrite other warps' stages. */
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int i = 0; i < TileN / 16; i++)
#pragma unroll
        for (int j = 0; j < TileM / 8 * 4; j++)
            partition.get_partial(j / 4 * 8 + lane % 4 * 2 + j % 2, 16 * i + j % 4 / 2 * 8 + lane / 4) =
                accumulators[i][j / 4][j % 4];
    partition.reduce_and_store();
#endif
}

template <int TileM, int TileN, bool Aligned = true>
affine_skinny_instance make_instance(affine_dtype dtype)
{
    const auto function = dtype == AFFINE_F16 ? skinny_mma_kernel<f16, TileM, TileN, Aligned>
                                              : skinny_mma_kernel<bf16, TileM, TileN, Aligned>;
    return {(const void *)function, TileM, TileN, stream_tile_k, 4};
}

/* The instance whose warp tile has the fewest rows that cover M, and is closest to `tile_n` wide. */
affine_skinny_instance select_instance(const affine_problem &problem, int tile_n)
{
    const affine_dtype dtype = problem.w.dtype;
    const int64_t rows = affine_skinny_estimate_rows(&problem);
    if (!affine_has_aligned_rows(&problem.x, 16) || !affine_has_aligned_rows(&problem.w, 16))
        return rows <= 8 ? make_instance<8, 16, false>(dtype) : make_instance<16, 32, false>(dtype);
    if (rows <= 8)
        return tile_n <= 16 ? make_instance<8, 16>(dtype) : make_instance<8, 32>(dtype);
    if (rows <= 16 || tile_n <= 16)
        return tile_n <= 16   ? make_instance<16, 16>(dtype)
               : tile_n <= 32 ? make_instance<16, 32>(dtype)
                              : make_instance<16, 64>(dtype);
    return tile_n <= 32 ? make_instance<32, 32>(dtype) : make_instance<32, 64>(dtype);
}

/* 0 selects the default for a field. */
struct Variant {
    int tile_n, warps_k, split_k, stage_count;
    bool launch_early;
};

constexpr Variant variants[] = {
    {0, 0, 0, 0},  {16, 8, 1, 0}, {16, 4, 1, 0}, {16, 8, 2, 0}, {16, 4, 4, 0}, {16, 8, 16, 0},
    {32, 8, 1, 0}, {32, 4, 1, 0}, {32, 2, 1, 0}, {32, 4, 2, 0}, {32, 4, 4, 0}, {64, 4, 1, 0},
    {64, 2, 1, 0}, {64, 4, 2, 0}, {64, 4, 4, 0}, {0, 0, 0, 2},  {0, 0, 0, 3},  {0, 0, 0, 0, true},
};

/* Wider tiles read x fewer times, which matters with many rows, provided that there is a tile for most SMs. */
int select_tile_n(const affine_problem &problem, int64_t sm_count)
{
    const int64_t total_rows = problem.groups * affine_get_weight_rows(&problem);
    const int64_t rows = affine_skinny_estimate_rows(&problem);
    return rows <= 4 || 10 * total_rows < 9 * 32 * sm_count ? 16 : rows <= 16 ? 32 : 64;
}

/* One warp per K tile, so that a small GEMM waits for one load latency. Wide tiles have shared memory for fewer. */
int select_warps_k(const affine_skinny_instance &instance, int64_t k_tile_count)
{
    int warps_k = instance.tile_n > 16 ? AFFINE_SKINNY_MAX_WARPS / 2 : AFFINE_SKINNY_MAX_WARPS;
    while (warps_k > 1 && warps_k >= 2 * k_tile_count)
        warps_k /= 2;
    return warps_k;
}

/* With PDL, the next layer's blocks can start only if this one's leave them half of an SM's shared memory. */
int64_t select_stage_count(const affine_skinny_config &config, const affine_device_properties &properties,
                           int64_t block_count)
{
    const int64_t blocks_per_half_sm = block_count > properties.processor_count ? 2 : 1;
    const int64_t budget_bytes = (properties.shared_memory_bytes / 2 - 2048) / blocks_per_half_sm;
    return affine_max(budget_bytes / (config.warps_k * config.stage_bytes), 2);
}

affine_skinny_config select_config(const affine_problem &problem, const affine_device_properties &properties,
                                   Variant variant)
{
    const int64_t sm_count = properties.processor_count, k_tile_count = affine_ceil_div(problem.k, stream_tile_k);
    affine_skinny_config config = {};
    config.instance = select_instance(problem, variant.tile_n ? variant.tile_n : select_tile_n(problem, sm_count));
    config.warps_n = 1;
    config.warps_k = variant.warps_k ? variant.warps_k : select_warps_k(config.instance, k_tile_count);
    const int64_t tile_count = affine_skinny_count_tiles(&problem, &config);
    const int64_t k_iterations = affine_ceil_div(k_tile_count, config.warps_k);
    config.split_k =
        variant.split_k ? variant.split_k : int(affine_max(affine_min(sm_count / tile_count, k_iterations / 2), 1));
    config.stage_bytes =
        int(config.instance.tile_n + affine_min(problem.m, config.instance.tile_m)) * stream_row_stride_bytes;
    const int64_t useful_stages = affine_max(affine_ceil_div(k_iterations, config.split_k), 1);
    const int64_t stage_count =
        variant.stage_count ? variant.stage_count : select_stage_count(config, properties, tile_count * config.split_k);
    config.stage_count = int(affine_min(affine_min(stage_count, useful_stages), AFFINE_SKINNY_MAX_STAGES));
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
    return properties->architecture >= 80 && !affine_skinny_converts_x(problem) &&
           affine_skinny_supports(problem, properties);
}

} // namespace
} // namespace affine

const affine_kernel affine_cuda_skinny_mma = {
    .name = "cuda.skinny_mma",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_CAPABILITIES_16_BIT | AFFINE_SKINNY_CAPABILITIES,
    .variant_count = AFFINE_COUNT(affine::variants),
    .tile = {.m = 16, .n = 64, .k = 1024},
    .supports = affine::supports,
    .plan = affine::create_plan,
    .run = affine_skinny_run,
};

/* Tensor-core GEMM on mma.sync, for sm_80 and later: f16, bf16, and f32 by 3xFP16 emulation.
 *
 * Bound    Tensor cores. Two blocks of four warps share an SM, so that one's epilogue overlaps the other's main loop.
 *          For large K, one block of eight warps has less L2 traffic.
 * Tiling   A block tile is 128 columns wide; a warp tile is 32 or 64 rows x 64 columns. K tiles of 32 go through a
 *          multistage cp.async pipeline of 3 or 4 stages, with one barrier per K tile. Operand fragments are
 *          double-buffered in registers.
 * f32      A K tile holds 16 hi values, then 16 lo values. Tensor cores truncate when they accumulate, so each hi x hi
 *          MMA starts from zero and is added on CUDA cores. The cross terms, 2^-11 as large, accumulate on tensor
 *          cores.
 * Split-K  Used when there are too few tiles for the GPU. The partials are reduced in a fixed tree. */
#include "cuda/gemm/sm80.h"
#include "cuda/gemm/smem_tile.cuh"
#include "cuda/gemm/warp_epilogue.cuh"

#if __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced /* The kernel is empty here. */
#endif

namespace affine
{
namespace
{

constexpr int fragments_n = AFFINE_SM80_FRAGMENTS_N, block_n = fragments_n * AFFINE_FRAGMENT_N,
              min_stages = AFFINE_SM80_MIN_STAGES;

struct KernelParams : GemmParams {
    unsigned stages;
};

/* T is x's dtype. f32 has two accumulators per output, so its warp tile has fewer rows. Registers allow 8 warps per
 * SM. */
template <typename T, int Rows>
struct TileConfig {
    using Type = T;
    static constexpr bool emulates_f32 = std::is_same_v<T, float>;
    static constexpr int rows = Rows, warp_rows = emulates_f32 || Rows == 64 ? 32 : 64;
    static constexpr int threads = Rows / warp_rows * fragments_n * warp_size, blocks_per_sm = 8 * warp_size / threads;
    static constexpr unsigned stage_bytes = (Rows + block_n) * block_k * 2;
    using Accumulators = WarpAccumulators<warp_rows / AFFINE_FRAGMENT_M, 1, AFFINE_FRAGMENT_M>;
    static_assert(threads / warp_size * sizeof(EpilogueSmem) <= min_stages * stage_bytes);
};

/* A warp's operands for one K block of 16. */
template <int FragmentsM>
struct OperandFragments {
    uint32_t x[FragmentsM][4], w[AFFINE_FRAGMENT_N / 16][4];
};

/* With RoundEachProduct, each MMA starts from zero and is added with round-to-nearest. The serpentine order keeps one
 * operand in the register reuse cache. */
template <typename T, bool RoundEachProduct = false, typename WarpAccumulators>
__device__ __forceinline__ void multiply_add(WarpAccumulators &accumulators,
                                             const OperandFragments<WarpAccumulators::count_m> &x,
                                             const OperandFragments<WarpAccumulators::count_m> &w)
{
    constexpr int mma_count_n = AFFINE_FRAGMENT_N / 8;
#pragma unroll
    for (int index = 0; index < WarpAccumulators::count_m * mma_count_n; index++) {
        const int i = index / mma_count_n, j = i % 2 ? mma_count_n - 1 - index % mma_count_n : index % mma_count_n;
        auto &vector = reinterpret_cast<float(&)[4]>(accumulators.fragments[i][0][4 * j]);
        float partial_accumulators[4] = {};
        mma_m16n8k16<T>(RoundEachProduct ? partial_accumulators : vector, x.x[i], w.w[j / 2][j % 2 * 2],
                        w.w[j / 2][j % 2 * 2 + 1]);
        if constexpr (RoundEachProduct)
            add_to(vector, partial_accumulators);
    }
}

/* Accumulates `length_k` elements of K from `first_k`. `stage_buffers` is the shared memory address of stage 0. */
template <typename TileConfig, bool XTransposed, bool WTransposed>
__device__ __forceinline__ void run_mainloop(const KernelParams &params, TileCoord tile, TileCoord warp_tile,
                                             int first_k, int length_k, unsigned stage_buffers,
                                             typename TileConfig::Accumulators &accumulators)
{
    using WarpAccumulators = typename TileConfig::Accumulators;
    using XTile = SmemTile<AFFINE_INPUT_X, TileConfig::rows, XTransposed>;
    using WTile = SmemTile<AFFINE_INPUT_W, block_n, WTransposed>;
    GmemLoader<XTile, TileConfig::threads> x_loader(params, tile, first_k);
    GmemLoader<WTile, TileConfig::threads> w_loader(params, tile, first_k);
    const FragmentLoader<XTile, WarpAccumulators::count_m> x_fragment_loader(warp_tile.row - tile.row);
    const FragmentLoader<WTile, AFFINE_FRAGMENT_N / 16> w_fragment_loader((warp_tile.fragment_n - tile.fragment_n) *
                                                                          AFFINE_FRAGMENT_N);
    const int k_tiles = (length_k + block_k - 1) / block_k, stages = int(params.stages);
    const unsigned stage_buffers_end = stage_buffers + stages * TileConfig::stage_bytes;

    const auto load_stage = [&](unsigned stage, bool predicate) {
        if (predicate) {
            x_loader.load_next(stage);
            w_loader.load_next(stage + XTile::bytes);
        }
        cp_async_commit_group();
    };
    const auto load = [&](unsigned stage, int k_block) {
        OperandFragments<WarpAccumulators::count_m> fragments;
        x_fragment_loader.load(stage, k_block, fragments.x);
        w_fragment_loader.load(stage + XTile::bytes, k_block, fragments.w);
        return fragments;
    };
    /* On return the oldest stage is visible to all warps, and all have finished reading the previous one. */
    const auto wait_for_stage = [&] {
        if (stages == min_stages)
            cp_async_wait_group<min_stages - 2>();
        cp_async_wait_group<min_stages - 1>();
        __syncthreads();
    };

    const int last_k = (k_tiles - 1) * block_k;
    x_loader.load_residue(stage_buffers, last_k, length_k - last_k);
    w_loader.load_residue(stage_buffers + XTile::bytes, last_k, length_k - last_k);
    cp_async_commit_group();
#pragma unroll 1
    for (int k_tile = 1; k_tile < stages; k_tile++)
        load_stage(stage_buffers + k_tile * TileConfig::stage_bytes, k_tile < k_tiles);
    wait_for_stage();

    [[maybe_unused]] WarpAccumulators cross = {};
    unsigned stage = stage_buffers;
    auto first = load(stage, 0);
#pragma unroll 1
    for (int remaining = k_tiles; remaining > 0; remaining--) {
        const auto second = load(stage, 1);
        if constexpr (TileConfig::emulates_f32) {
            multiply_add<f16, true>(accumulators, first, first);
            multiply_add<f16>(cross, first, second);
        } else {
            multiply_add<typename TileConfig::Type>(accumulators, first, first);
        }
        wait_for_stage();
        const unsigned free_stage = stage;
        stage = stage + TileConfig::stage_bytes == stage_buffers_end ? stage_buffers : stage + TileConfig::stage_bytes;
        const auto next = load(stage, 0); /* Unused after the last K tile. */
        load_stage(free_stage, remaining > stages);
        if constexpr (TileConfig::emulates_f32)
            multiply_add<f16>(cross, second, first);
        else
            multiply_add<typename TileConfig::Type>(accumulators, second, second);
        first = next;
    }
    if constexpr (TileConfig::emulates_f32)
        add_cross_terms(accumulators, cross);
}

template <typename TileConfig>
__global__ void __launch_bounds__(TileConfig::threads, TileConfig::blocks_per_sm)
    gemm_sm80_kernel(const __grid_constant__ KernelParams params)
{
#if __CUDA_ARCH__ >= 800
    extern __shared__ __align__(128) EpilogueSmem epilogue_buffers[]; /* aliases the pipeline stages */
    const unsigned tiles = params.gemm.tiling.count, index = blockIdx.x % tiles, split_index = blockIdx.x / tiles;
    const unsigned warp = get_warp_index(), stage_buffers = cvta_to_shared(epilogue_buffers);
    grid_dependency_wait();
    const TileCoord tile = get_tile_coord(params, params.gemm.tiling, index);
    if (tile.end_row == 0)
        return;
    const auto get_warp_tile = [](TileCoord block_tile, unsigned warp_index) -> TileCoord {
        return {block_tile.group, block_tile.row + int(warp_index / fragments_n * TileConfig::warp_rows),
                block_tile.fragment_n + int(warp_index % fragments_n), block_tile.end_row};
    };
    TileCoord warp_tile = get_warp_tile(tile, warp);
    const int first_k = int(split_index) * params.gemm.length_k,
              length_k = min(params.gemm.length_k, params.gemm.extent_k - first_k);

    if (split_index == 0)
        prefetch_residual<typename TileConfig::Accumulators>(params, warp_tile);
    typename TileConfig::Accumulators accumulators = {};
    if (TileConfig::emulates_f32 || !params.problem.w_transposed)
        run_mainloop<TileConfig, false, false>(params, tile, warp_tile, first_k, length_k, stage_buffers, accumulators);
    else if (!params.problem.x_transposed)
        run_mainloop<TileConfig, false, true>(params, tile, warp_tile, first_k, length_k, stage_buffers, accumulators);
    else
        run_mainloop<TileConfig, true, true>(params, tile, warp_tile, first_k, length_k, stage_buffers, accumulators);
    __syncthreads();
    /* Computed again, because the main loop has no registers to keep it in. */
    warp_tile = get_warp_tile(get_tile_coord(params, params.gemm.tiling, index), warp);
    if (reduce_warp_tile(params, warp_tile, index * (TileConfig::threads / warp_size) + warp, split_index,
                         accumulators))
        run_warp_epilogue<typename TileConfig::Type>(params, warp_tile, epilogue_buffers[warp], accumulators);
#endif
}

template <typename T, int Rows>
affine_gemm_instance make_instance()
{
    using Config = TileConfig<T, Rows>;
    return {(const void *)gemm_sm80_kernel<Config>, Config::threads, Config::blocks_per_sm, Config::stage_bytes};
}

template <typename T>
affine_gemm_instance get_instance(int tile_m)
{
    if (tile_m <= 128)
        return tile_m == 128 ? make_instance<T, 128>() : make_instance<T, 64>();
    if constexpr (std::is_same_v<T, float>)
        return {};
    else
        return make_instance<T, 256>();
}

} // namespace
} // namespace affine

using namespace affine;

affine_gemm_instance affine_sm80_get_instance(affine_dtype dtype, int tile_m)
{
    return dtype == AFFINE_F32   ? get_instance<float>(tile_m)
           : dtype == AFFINE_F16 ? get_instance<f16>(tile_m)
                                 : get_instance<bf16>(tile_m);
}

affine_status affine_sm80_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_sm80_state *state = AFFINE_STATE(const affine_sm80_state, plan);
    const KernelParams params = {
        {{plan->problem, *operands}, state->base.gemm, affine_get_cuda_device(device)->arrival_counters},
        state->stage_count};
    return affine_gemm_run(device, plan, operands, &params);
}

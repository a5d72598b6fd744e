/* Tensor-core GEMM on Hopper's wgmma: f16, bf16, and f32 by 3xFP16 emulation.
 *
 * Bound   Tensor cores, closely followed by shared memory bandwidth.
 * Tiling  A warp-specialized persistent kernel: one block per SM, tiles of 128 rows. One producer thread fills a
 *         multistage pipeline by TMA, in K tiles of 64, for two consumer warpgroups. The two blocks of a cluster are
 *         adjacent along M, and each multicasts half of their w tile.
 * 16-bit  Ping-pong schedule: the consumers take alternate tiles, so one's epilogue overlaps the other's main loop.
 * f32     Cooperative schedule: each consumer has half of every tile, and a stage holds 32 elements of K. Tensor cores
 *         truncate when they accumulate, so each stage's hi x hi starts from zero and is added on CUDA cores,
 *         overlapped with the MMAs of its cross terms.
 * Split-K With too few tiles for the GPU, a work unit is a range of K of a 128-column tile, and each consumer warp
 *         reduces its own partials. */
#include "cuda/common/ptx_sm90.cuh"
#include "cuda/gemm/sm90.h"
#include "cuda/gemm/warp_epilogue.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#pragma nv_diag_suppress declared_but_not_referenced /* The kernel is empty here. */
#endif

namespace affine
{
namespace
{

constexpr int consumers = 2, threads = (1 + consumers) * warpgroup_size, x_boxes = 2,
              tile_rows = x_boxes * AFFINE_TMA_BOX;
constexpr int k_blocks = AFFINE_TMA_BOX / 16, max_smem_bytes = 227 * 1024;
static_assert(AFFINE_TMA_BOX == box_size && tile_rows == AFFINE_SM90_TILE_M);
/* setmaxnreg redistributes the block's register allocation. Requesting more than the total would deadlock. */
constexpr int producer_registers = 24, consumer_registers = 240;
static_assert(producer_registers + consumers * consumer_registers == (1 + consumers) * (65536 / threads / 8 * 8));

struct KernelParams : GemmParams {
    unsigned cluster_size; /* in blocks; one tile of gemm.tiling covers a cluster */
    CUtensorMap maps[AFFINE_INPUT_COUNT];
};

/* T is x's dtype. */
template <typename T, int FragmentsN>
struct TileConfig {
    using Type = T;
    static constexpr bool emulates_f32 = std::is_same_v<T, float>;
    static constexpr unsigned fragments_n = FragmentsN, stage_bytes = (x_boxes + FragmentsN) * box_bytes;
    static constexpr unsigned stages =
        (max_smem_bytes - consumers * warpgroup_warps * sizeof(EpilogueSmem)) / stage_bytes;
    using Accumulators = WarpAccumulators<emulates_f32 ? 1 : x_boxes, FragmentsN, AFFINE_TMA_BOX>;

    struct SharedStorage {
        char stage_buffers[stages][stage_bytes];
        EpilogueSmem epilogue_buffers[consumers * warpgroup_warps];
        uint64_t full_barrier[stages], empty_barrier[stages];
    };
    static_assert(sizeof(SharedStorage) <= max_smem_bytes);
};

/* A stage index and its mbarrier phase parity. */
template <typename TileConfig>
struct PipelineState {
    using SharedStorage = typename TileConfig::SharedStorage;

    unsigned smem, stage = 0, parity = 0;

    __device__ unsigned x() const
    {
        return smem + stage * TileConfig::stage_bytes;
    }

    __device__ unsigned w() const
    {
        return x() + x_boxes * box_bytes;
    }

    __device__ unsigned full_barrier() const
    {
        return smem + unsigned(offsetof(SharedStorage, full_barrier)) + stage * unsigned(sizeof(uint64_t));
    }

    __device__ unsigned empty_barrier() const
    {
        return full_barrier() +
               unsigned(offsetof(SharedStorage, empty_barrier) - offsetof(SharedStorage, full_barrier));
    }

    __device__ void advance()
    {
        const bool wraps = stage == TileConfig::stages - 1;
        stage = wraps ? 0 : stage + 1;
        parity ^= wraps;
    }

    __device__ void skip(unsigned k_tiles)
    {
        parity ^= (stage + k_tiles) / TileConfig::stages % 2;
        stage = (stage + k_tiles) % TileConfig::stages;
    }
};

/* This block's work units, in a static round-robin schedule. Unit `split * tile count + tile` is one split of a tile.
 * A whole warp must use it. */
struct PersistentScheduler {
    const KernelParams &params;
    const unsigned rank = blockIdx.x % params.cluster_size, first = blockIdx.x / params.cluster_size,
                   stride = gridDim.x / params.cluster_size, count = count_tiles() * params.gemm.split_k;

    __device__ unsigned count_tiles() const
    {
        const affine_tiling &tiling = params.gemm.tiling;
        if (!params.problem.is_ragged)
            return tiling.count;
        const RaggedGroup end = find_ragged_group(params.problem, params.operands, tiling.rows, ~0U);
        return min(end.first_tile, tiling.count / tiling.tiles_n) * tiling.tiles_n;
    }

    __device__ unsigned get_split(unsigned unit) const
    {
        return unit / params.gemm.tiling.count;
    }

    __device__ TileCoord get_coord(unsigned unit) const
    {
        TileCoord coord = get_tile_coord(params, params.gemm.tiling, unit % params.gemm.tiling.count);
        coord.row += int(rank * tile_rows);
        return coord;
    }

    __device__ int get_first_k(unsigned unit) const
    {
        return int(get_split(unit)) * params.gemm.length_k;
    }

    /* 0 past the last unit. */
    __device__ unsigned count_k_tiles(unsigned unit) const
    {
        const int length_k = min(params.gemm.length_k, params.gemm.extent_k - get_first_k(unit));
        return unit < count ? (length_k + AFFINE_TMA_BOX - 1U) / AFFINE_TMA_BOX : 0;
    }
};

/* Completes a unit in warp `warp` of the `warp_count` that share it. Tiles of 192 columns have no registers left for
 * split-K. */
template <typename TileConfig>
__device__ __forceinline__ void finish_unit(const PersistentScheduler &scheduler, unsigned unit, TileCoord warp_tile,
                                            unsigned warp, unsigned warp_count, EpilogueSmem &epilogue_smem,
                                            typename TileConfig::Accumulators &accumulators)
{
    const KernelParams &params = scheduler.params;
    if constexpr (TileConfig::fragments_n == 2) {
        const unsigned block_tile = unit % params.gemm.tiling.count * params.cluster_size + scheduler.rank;
        if (!reduce_warp_tile(params, warp_tile, block_tile * warp_count + warp, scheduler.get_split(unit),
                              accumulators))
            return;
    }
    run_warp_epilogue<typename TileConfig::Type>(params, warp_tile, epilogue_smem, accumulators);
}

/* Issues the loads of `k_tile_count` K tiles of a block tile, from one thread. */
template <typename TileConfig>
__device__ __forceinline__ void load_tile(const KernelParams &params, TileCoord coord, unsigned first_k_tile,
                                          unsigned k_tile_count, unsigned rank, PipelineState<TileConfig> pipeline)
{
    const int fragment_columns = affine_get_fragment_columns(&params.problem);
#pragma unroll 1
    for (unsigned k_tile = first_k_tile; k_tile < first_k_tile + k_tile_count; k_tile++, pipeline.advance()) {
        const auto load_box = [&](affine_input_id input_id, unsigned destination, int mn, bool multicast) {
            const affine_input &input = params.gemm.inputs[input_id];
            const int k = int(k_tile * AFFINE_TMA_BOX);
            const bool transposed = !TileConfig::emulates_f32 && input.transposed;
            tma_load(destination, params.maps[input_id], transposed ? mn : k, transposed ? k : mn,
                     input.layout.group_stride ? coord.group : 0, pipeline.full_barrier(), multicast);
        };
        mbarrier_wait_parity(pipeline.empty_barrier(), pipeline.parity ^ 1);
        mbarrier_arrive_expect_tx(pipeline.full_barrier(), TileConfig::stage_bytes);
#pragma unroll
        for (int i = 0; i < x_boxes; i++)
            load_box(AFFINE_INPUT_X, pipeline.x() + i * box_bytes, coord.row + i * AFFINE_TMA_BOX, false);
#pragma unroll
        for (int i = 0; i < int(TileConfig::fragments_n); i++)
            if (params.cluster_size == 1 || (i + k_tile) % 2 == rank)
                load_box(AFFINE_INPUT_W, pipeline.w() + i * box_bytes, (coord.fragment_n + i) * fragment_columns,
                         params.cluster_size > 1);
    }
}

template <typename TileConfig>
__device__ __forceinline__ void produce(const KernelParams &params, PipelineState<TileConfig> pipeline)
{
    const PersistentScheduler scheduler = {params};
    for (unsigned unit = scheduler.first; unit < scheduler.count; unit += scheduler.stride) {
        const TileCoord coord = scheduler.get_coord(unit);
        const unsigned k_tile_count = scheduler.count_k_tiles(unit);
        if (elect_sync())
            load_tile(params, coord, scheduler.get_first_k(unit) / unsigned(AFFINE_TMA_BOX), k_tile_count,
                      scheduler.rank, pipeline);
        __syncwarp();
        pipeline.skip(k_tile_count);
    }
    /* The block must not exit before the other block's last remote arrivals on its mbarriers. */
    for (unsigned stage = 0; stage < TileConfig::stages; stage++, pipeline.advance())
        mbarrier_wait_parity(pipeline.empty_barrier(), pipeline.parity ^ 1);
}

/* Arrives for this warp on the stage's empty barrier in each block of the cluster. */
__device__ __forceinline__ void release_stage(const KernelParams &params, unsigned empty_barrier)
{
    if (threadIdx.x % warp_size < params.cluster_size)
        mbarrier_arrive_remote(empty_barrier, threadIdx.x % warp_size);
}

/* Main loop for one output tile. After the last wgmma is issued, arrives on named barrier `next_barrier` (0 = none) to
 * start the other consumer. */
template <typename TileConfig, bool XTransposed, bool WTransposed>
__device__ __forceinline__ void run_mainloop(const KernelParams &params, unsigned k_tile_count,
                                             PipelineState<TileConfig> &pipeline, unsigned next_barrier,
                                             typename TileConfig::Accumulators &accumulators)
{
    unsigned previous_empty_barrier = 0;
#pragma unroll 1
    for (unsigned k_tile = 0; k_tile < k_tile_count; k_tile++, pipeline.advance()) {
        mbarrier_wait_parity(pipeline.full_barrier(), pipeline.parity);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < k_blocks * x_boxes; i++) {
            const int k_block = i / x_boxes, box = i % x_boxes;
            wgmma_mma_async<typename TileConfig::Type, XTransposed, WTransposed>(
                accumulators.fragments[box],
                make_smem_descriptor<XTransposed>(pipeline.x(), k_block) + box * box_bytes / 16,
                make_smem_descriptor<WTransposed>(pipeline.w(), k_block), k_tile > 0 || k_block > 0);
        }
        wgmma_commit_group();
        wgmma_wait_group<1>();
        if (k_tile > 0)
            release_stage(params, previous_empty_barrier);
        previous_empty_barrier = pipeline.empty_barrier();
    }
    if (next_barrier)
        named_barrier_arrive(next_barrier);
    wgmma_wait_group<0>();
    fence_accumulators(accumulators);
    release_stage(params, previous_empty_barrier);
}

/* Named barrier 1 + c starts consumer c's main loop. It also stops a consumer from getting a full pipeline cycle ahead,
 * where the mbarrier parity would be ambiguous. */
template <typename TileConfig>
__device__ __forceinline__ void consume_pingpong(const KernelParams &params, PipelineState<TileConfig> pipeline,
                                                 unsigned warp, EpilogueSmem &epilogue_smem)
{
    const PersistentScheduler scheduler = {params};
    const unsigned consumer = warp / warpgroup_warps;
    pipeline.skip(consumer * scheduler.count_k_tiles(scheduler.first));
    for (unsigned unit = scheduler.first + consumer * scheduler.stride; unit < scheduler.count;
         unit += consumers * scheduler.stride) {
        TileCoord warp_tile = scheduler.get_coord(unit);
        warp_tile.row += int(warp % warpgroup_warps * AFFINE_FRAGMENT_M);
        prefetch_residual<typename TileConfig::Accumulators>(params, warp_tile);
        const unsigned k_tile_count = scheduler.count_k_tiles(unit),
                       next_barrier = unit + scheduler.stride < scheduler.count ? 2 - consumer : 0;
        typename TileConfig::Accumulators accumulators = {};
        fence_accumulators(accumulators);
        if (unit != scheduler.first)
            named_barrier_sync(1 + consumer);
        if (!params.problem.w_transposed)
            run_mainloop<TileConfig, false, false>(params, k_tile_count, pipeline, next_barrier, accumulators);
        else if (!params.problem.x_transposed)
            run_mainloop<TileConfig, false, true>(params, k_tile_count, pipeline, next_barrier, accumulators);
        else
            run_mainloop<TileConfig, true, true>(params, k_tile_count, pipeline, next_barrier, accumulators);
        pipeline.skip(scheduler.count_k_tiles(unit + scheduler.stride));
        finish_unit<TileConfig>(scheduler, unit, warp_tile, warp % warpgroup_warps, warpgroup_warps, epilogue_smem,
                                accumulators);
    }
}

/* A stage's K blocks are hi, lo, hi, lo. */
template <typename TileConfig>
__device__ __forceinline__ void run_mainloop_3xfp16(const KernelParams &params, unsigned k_tile_count,
                                                    PipelineState<TileConfig> &pipeline, unsigned box,
                                                    typename TileConfig::Accumulators &accumulators)
{
    typename TileConfig::Accumulators partial_accumulators = {}, cross = {};
    fence_accumulators(partial_accumulators);
    fence_accumulators(cross);
    unsigned previous_empty_barrier = 0;
#pragma unroll 1
    for (unsigned k_tile = 0; k_tile < k_tile_count; k_tile++, pipeline.advance()) {
        const auto start = [&](auto &destination, int x_k_block, int w_k_block, bool accumulate) {
            wgmma_mma_async<f16, false, false>(destination.fragments[0],
                                               make_smem_descriptor<false>(pipeline.x() + box * box_bytes, x_k_block),
                                               make_smem_descriptor<false>(pipeline.w(), w_k_block), accumulate);
        };
        mbarrier_wait_parity(pipeline.full_barrier(), pipeline.parity);
        wgmma_fence();
        start(partial_accumulators, 0, 0, false);
        start(partial_accumulators, 2, 2, true);
        wgmma_commit_group();
#pragma unroll
        for (int k_block = 0; k_block < k_blocks; k_block++)
            start(cross, k_block, k_block ^ 1, true);
        wgmma_commit_group();
        wgmma_wait_group<1>();
        fence_accumulators(partial_accumulators);
        if (k_tile > 0)
            release_stage(params, previous_empty_barrier);
        previous_empty_barrier = pipeline.empty_barrier();
#pragma unroll
        for (int i = 0; i < accumulators.count; i++)
            accumulators[i] += partial_accumulators[i];
        fence_accumulators(accumulators);
    }
    wgmma_wait_group<0>();
    fence_accumulators(cross);
    release_stage(params, previous_empty_barrier);
    add_cross_terms(accumulators, cross);
}

template <typename TileConfig>
__device__ __forceinline__ void consume_cooperative(const KernelParams &params, PipelineState<TileConfig> pipeline,
                                                    unsigned warp, EpilogueSmem &epilogue_smem)
{
    const PersistentScheduler scheduler = {params};
    for (unsigned unit = scheduler.first; unit < scheduler.count; unit += scheduler.stride) {
        TileCoord warp_tile = scheduler.get_coord(unit);
        warp_tile.row += int(warp * AFFINE_FRAGMENT_M);
        prefetch_residual<typename TileConfig::Accumulators>(params, warp_tile);
        typename TileConfig::Accumulators accumulators = {};
        run_mainloop_3xfp16(params, scheduler.count_k_tiles(unit), pipeline, warp / warpgroup_warps, accumulators);
        finish_unit<TileConfig>(scheduler, unit, warp_tile, warp, consumers * warpgroup_warps, epilogue_smem,
                                accumulators);
    }
}

template <typename TileConfig>
__global__ void __launch_bounds__(threads, 1) gemm_sm90_kernel(const __grid_constant__ KernelParams params)
{
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    extern __shared__ __align__(1024) char smem[]; /* the swizzle's period */
    const PipelineState<TileConfig> start = {cvta_to_shared(smem)};
    const unsigned warp = get_warp_index();
    if (threadIdx.x == 0) {
        for (const CUtensorMap &map : params.maps)
            prefetch_tensormap(map);
        for (PipelineState<TileConfig> pipeline = start; pipeline.parity == 0; pipeline.advance()) {
            mbarrier_init(pipeline.full_barrier(), 1);
            mbarrier_init(pipeline.empty_barrier(),
                          (TileConfig::emulates_f32 ? consumers : 1) * warpgroup_warps * params.cluster_size);
        }
        fence_mbarrier_init();
    }
    __syncthreads();
    if (params.cluster_size > 1) {
        barrier_cluster_arrive();
        barrier_cluster_wait();
    }
    grid_dependency_wait();

    if (warp >= consumers * warpgroup_warps) {
        setmaxnreg_dec<producer_registers>();
        if (warp == consumers * warpgroup_warps)
            produce(params, start);
    } else {
        setmaxnreg_inc<consumer_registers>();
        EpilogueSmem &epilogue_smem =
            reinterpret_cast<typename TileConfig::SharedStorage *>(smem)->epilogue_buffers[warp];
        if constexpr (TileConfig::emulates_f32)
            consume_cooperative(params, start, warp, epilogue_smem);
        else
            consume_pingpong(params, start, warp, epilogue_smem);
    }
#endif
}

template <typename T, int FragmentsN>
affine_gemm_instance make_instance()
{
    using Config = TileConfig<T, FragmentsN>;
    return {(const void *)gemm_sm90_kernel<Config>, threads, 1, Config::stage_bytes, Config::stages,
            sizeof(typename Config::SharedStorage)};
}

} // namespace
} // namespace affine

using namespace affine;

affine_gemm_instance affine_sm90_get_instance(affine_dtype dtype, int fragments_n)
{
    if (fragments_n == 2)
        return dtype == AFFINE_F32   ? make_instance<float, 2>()
               : dtype == AFFINE_F16 ? make_instance<f16, 2>()
                                     : make_instance<bf16, 2>();
    return dtype == AFFINE_F32   ? affine_gemm_instance{}
           : dtype == AFFINE_F16 ? make_instance<f16, 3>()
                                 : make_instance<bf16, 3>();
}

affine_status affine_sm90_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_sm90_state *state = AFFINE_STATE(const affine_sm90_state, plan);
    KernelParams params = {
        {{plan->problem, *operands}, state->base.gemm, affine_get_cuda_device(device)->arrival_counters},
        state->base.launch.cluster_size};
    for (const affine_input_id input_id : {AFFINE_INPUT_X, AFFINE_INPUT_W})
        AFFINE_TRY(affine_encode_tensor_map(state->encoder, &plan->problem, operands, &params.gemm, input_id,
                                            &params.maps[input_id]));
    return affine_gemm_run(device, plan, operands, &params);
}

/* The fallback of 3xFP16 emulation: recomputes the outputs that failed the guard in f32, from the original x and w.
 *
 * A block has a 64 x 64 tile, and a warp one fragment of it. On most data no flag is set and the block exits at once.
 * With few flags, a warp computes one dot product per flag; with more, the block recomputes the full tile. */
#include "cuda/gemm/f32/guard.cuh"

#if __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced /* The kernel is empty here. */
#endif

namespace affine
{
namespace
{

constexpr int tile_size = AFFINE_FRAGMENT_N, warps = tile_size / AFFINE_FRAGMENT_M, threads = warps * warp_size,
              block_k = 16;
static_assert(tile_size == AFFINE_GUARD_ROWS);
/* Above this count, the dot products read as much memory as the full tile does. */
constexpr int max_dot_products = 64;

/* One group of x or w, indexed by (mn, k). */
struct OperandView {
    const float *data;
    int64_t mn_stride, k_stride; /* in elements */

    __device__ OperandView(const void *operand, const affine_layout &layout, bool transposed, int group)
        : data(static_cast<const float *>(operand) + group * layout.group_stride),
          mn_stride(transposed ? 1 : layout.row_stride), k_stride(transposed ? layout.row_stride : 1)
    {
    }

    __device__ float get(int mn, int k) const
    {
        return data[mn * mn_stride + k * k_stride];
    }
};

struct RecomputeTile {
    const GemmParams &params;
    TileCoord coord;
    OperandView x, w;
    float (&accumulators)[tile_size][tile_size];

    /* These return -1 if out of bounds. */
    __device__ int row(int index) const
    {
        return coord.row + index < int(params.problem.m) ? coord.row + index : -1;
    }

    __device__ int weight_row(int index) const
    {
        return affine_get_fragment_weight_row(&params.problem, coord.fragment_n * tile_size + index);
    }

    /* Call from all lanes of a warp. */
    __device__ void compute_dot(int i, int j) const
    {
        const int x_row = row(i), w_row = weight_row(j);
        if (x_row < 0 || w_row < 0)
            return;
        float accumulator = 0;
#pragma unroll 16
        for (int k = int(get_lane_index()); k < int(params.problem.k); k += warp_size)
            accumulator = fmaf(x.get(x_row, k), w.get(w_row, k), accumulator);
        for (int distance = 1; distance < warp_size; distance *= 2)
            accumulator += __shfl_xor_sync(full_mask, accumulator, distance);
        if (get_lane_index() == 0)
            accumulators[i][j] = accumulator;
    }

    /* Loads one K tile as [k][mn]. Adjacent lanes follow the contiguous dimension. */
    template <typename GetRow>
    __device__ void load_k_tile(const OperandView &view, GetRow get_row, int first_k,
                                float (&smem_tile)[block_k][tile_size + 4]) const
    {
#pragma unroll
        for (unsigned i = 0; i < tile_size * block_k; i += threads) {
            const unsigned position = i + threadIdx.x;
            const unsigned index = view.k_stride == 1 ? position / block_k : position % tile_size,
                           k = view.k_stride == 1 ? position % block_k : position / tile_size;
            const int mn = get_row(int(index));
            smem_tile[k][index] = mn >= 0 && first_k + k < params.problem.k ? view.get(mn, first_k + int(k)) : 0;
        }
    }

    /* Call from all threads of the block. The thread tile is 8 x 4. */
    __device__ void compute_tile() const
    {
        __shared__ __align__(16) float x_tile[block_k][tile_size + 4], w_tile[block_k][tile_size + 4];
        const unsigned first_row = threadIdx.x / 16 * 8, first_column = threadIdx.x % 16 * 4;
        AlignedArray<float, 4> thread_tile[8] = {};
        for (int first_k = 0; first_k < int(params.problem.k); first_k += block_k) {
            load_k_tile(
                x, [&](int index) { return row(index); }, first_k, x_tile);
            load_k_tile(
                w, [&](int index) { return weight_row(index); }, first_k, w_tile);
            __syncthreads();
#pragma unroll 4
            for (int k = 0; k < block_k; k++) {
                const auto a = reinterpret_cast<const AlignedArray<float, 8> &>(x_tile[k][first_row]);
                const auto b = reinterpret_cast<const AlignedArray<float, 4> &>(w_tile[k][first_column]);
#pragma unroll
                for (int i = 0; i < 8 * 4; i++)
                    thread_tile[i / 4].data[i % 4] = fmaf(a.data[i / 4], b.data[i % 4], thread_tile[i / 4].data[i % 4]);
            }
            __syncthreads();
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            reinterpret_cast<AlignedArray<float, 4> &>(accumulators[first_row + i][first_column]) = thread_tile[i];
    }
};

__global__ void __launch_bounds__(threads) recompute_kernel(const __grid_constant__ GemmParams params)
{
#if __CUDA_ARCH__ >= 800
    __shared__ __align__(16) float accumulators[tile_size][tile_size];
    const affine_problem &problem = params.problem;
    const unsigned tiles_m = affine_get_scale_count(&params.gemm, AFFINE_INPUT_X) / tile_size,
                   fragment_n = blockIdx.x / tiles_m;
    const TileCoord coord = {int(fragment_n / params.gemm.fragments_n), int(blockIdx.x % tiles_m * tile_size),
                             int(fragment_n % params.gemm.fragments_n), int(problem.m)};
    const int lane = int(get_lane_index()), first_row = int(get_warp_index()) * AFFINE_FRAGMENT_M;
    const TileCoord fragment = {coord.group, coord.row + first_row, coord.fragment_n, coord.end_row};
    grid_dependency_wait();
    unsigned flags = is_in_bounds(params, fragment) ? get_flags(params, fragment) : 0;
    if (!__syncthreads_or(flags != 0))
        return;
    if (problem.gated) /* An output needs its gate and up accumulators, whose flags are 16 bits apart. */
        flags |= flags << 16 | flags >> 16;

    const RecomputeTile tile = {
        params, coord, OperandView(params.operands.x, problem.x, problem.x_transposed, coord.group),
        OperandView(params.operands.w, problem.w, problem.w_transposed, coord.group), accumulators};
    if (__syncthreads_or(__reduce_add_sync(full_mask, __popc(flags)) > max_dot_products / warps)) {
        tile.compute_tile();
    } else {
        for (int owner = 0; owner < warp_size; owner++)
            for (unsigned remaining = __shfl_sync(full_mask, flags, owner); remaining; remaining &= remaining - 1)
                tile.compute_dot(first_row + get_fragment_row(owner, __ffs(remaining) - 1),
                                 get_fragment_column(owner, __ffs(remaining) - 1));
    }
    __syncthreads();

    for (unsigned remaining = problem.gated ? flags & UINT16_MAX : flags; remaining; remaining &= remaining - 1) {
        const int i = first_row + get_fragment_row(lane, __ffs(remaining) - 1),
                  j = get_fragment_column(lane, __ffs(remaining) - 1);
        if (tile.row(i) >= 0 && tile.weight_row(j) >= 0)
            apply_epilogue_scalar<float>(params, coord.group, tile.row(i), tile.weight_row(j), accumulators[i][j],
                                         problem.gated ? accumulators[i][j + tile_size / 2] : 0);
    }
#endif
}

} // namespace
} // namespace affine

const void *affine_get_recompute_kernel(void)
{
    return (const void *)affine::recompute_kernel;
}

affine_status affine_gemm_recompute(affine_device_state *device, const affine_problem *problem,
                                    const affine_operands *operands, const affine_gemm *gemm)
{
    const affine::GemmParams params = {{*problem, *operands}, *gemm};
    affine_launch_config launch = {};
    launch.function = (const void *)affine::recompute_kernel;
    launch.blocks =
        problem->groups * gemm->fragments_n * (affine_get_scale_count(gemm, AFFINE_INPUT_X) / affine::tile_size);
    launch.threads = affine::threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, &params);
}

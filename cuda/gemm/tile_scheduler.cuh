/* Tile scheduling, and the mapping from accumulators to output coordinates. */
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/ragged.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/gemm/gemm.h"

namespace affine
{

/* The common prefix of the tensor-core kernels' parameter structs. */
struct GemmParams : KernelArgs {
    affine_gemm gemm;
    unsigned *arrival_counters;

    template <typename Element>
    __device__ Element *get_workspace(int64_t offset) const
    {
        return reinterpret_cast<Element *>(static_cast<char *>(operands.workspace) + offset);
    }
};

/* The origin of a block tile, warp tile or fragment. `fragment_n` is in units of AFFINE_FRAGMENT_N. */
struct TileCoord {
    int group, row, fragment_n;
    int end_row; /* of the group; 0 past the last tile of a ragged problem */
};

/* Call it from a whole warp, after grid_dependency_wait. */
__device__ __forceinline__ TileCoord get_tile_coord(const KernelArgs &args, const affine_tiling &tiling, unsigned tile)
{
    const int group_index = int(tile / (tiling.tiles_m * tiling.tiles_n));
    RaggedGroup group = {group_index, 0, int(args.problem.m), group_index * tiling.tiles_m};
    unsigned tiles_m = tiling.tiles_m;
    if (args.problem.is_ragged) {
        group = find_ragged_group(args.problem, args.operands, tiling.rows, tile / tiling.tiles_n);
        if (group.index < 0)
            return {};
        tiles_m = (group.end_row - group.start_row + tiling.rows - 1) / tiling.rows;
    }
    tile -= group.first_tile * tiling.tiles_n;
    const unsigned tiles_per_raster_group = tiling.raster_group_m * tiling.tiles_n;
    const unsigned first_tile_m = tile / tiles_per_raster_group * tiling.raster_group_m,
                   index = tile % tiles_per_raster_group;
    const unsigned height = min(tiling.raster_group_m, tiles_m - first_tile_m);
    return {group.index, group.start_row + int((first_tile_m + index % height) * tiling.rows),
            int(index / height * tiling.fragments_n), group.end_row};
}

/* One thread's accumulators of a fragment, in the layout of both mma.sync and wgmma. */
constexpr int fragment_elements = AFFINE_FRAGMENT_M * AFFINE_FRAGMENT_N / warp_size;
using AccumulatorFragment = float[fragment_elements];

__device__ __forceinline__ int get_fragment_row(int lane, int element)
{
    return lane / 4 + element / 2 % 2 * 8;
}

__device__ __forceinline__ int get_fragment_column(int lane, int element)
{
    return element / 4 * 8 + lane % 4 * 2 + element % 2;
}

/* One thread's accumulators of a warp tile: FragmentsM x FragmentsN fragments, RowStride rows apart along M. */
template <int FragmentsM, int FragmentsN, int RowStride>
struct WarpAccumulators {
    static constexpr int count_m = FragmentsM, count_n = FragmentsN,
                         count = FragmentsM * FragmentsN * fragment_elements;
    AccumulatorFragment fragments[FragmentsM][FragmentsN];

    /* Flat indexing. */
    __device__ float &operator[](int i)
    {
        return fragments[i / fragment_elements / FragmentsN][i / fragment_elements % FragmentsN][i % fragment_elements];
    }

    static __device__ TileCoord get_fragment_coord(TileCoord warp_tile, int i, int j)
    {
        return {warp_tile.group, warp_tile.row + i * RowStride, warp_tile.fragment_n + j, warp_tile.end_row};
    }
};

__device__ __forceinline__ bool is_in_bounds(const GemmParams &params, TileCoord fragment)
{
    return fragment.row < fragment.end_row && fragment.fragment_n < params.gemm.fragments_n;
}

/* Reduces the split-K partials of warp tile number `index`. Returns true in the warp that runs its epilogue. */
template <typename Accumulators>
__device__ __forceinline__ bool reduce_warp_tile(const GemmParams &params, TileCoord warp_tile, unsigned index,
                                                 unsigned split, Accumulators &accumulators)
{
    const unsigned split_k = params.gemm.split_k, first_partial = index * split_k;
    return is_in_bounds(params, warp_tile) &&
           reduce_warp_split_k(reinterpret_cast<float(&)[Accumulators::count]>(accumulators),
                               params.get_workspace<float>(params.gemm.partials_offset) +
                                   first_partial * (Accumulators::count * warp_size),
                               params.arrival_counters + first_partial, split, split_k);
}

/* Volatile, so that the compiler does not hoist the epilogue's address arithmetic above the main loop, where it would
 * take registers from the accumulators. */
__device__ __forceinline__ unsigned get_lane_index()
{
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread % warp_size;
}

/* The shuffle proves to the compiler that the value is warp-uniform, so derived values use uniform registers. */
__device__ __forceinline__ unsigned get_warp_index()
{
    return __shfl_sync(full_mask, threadIdx.x / warp_size, 0);
}

} // namespace affine

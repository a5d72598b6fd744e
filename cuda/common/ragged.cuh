/* Maps the tiles of a ragged problem to its groups, on the device. Each group's rows are divided into tiles of their
 * own, so an empty group has none. */
#pragma once

#include "core/problem.h"
#include "cuda/common/offsets_check.cuh"

namespace affine
{

struct RaggedGroup {
    int index; /* -1 past the last tile */
    int start_row, end_row;
    unsigned first_tile; /* past the last tile, the number of tiles */
};

/* The sum of `value` over this lane and the lanes before it. */
__device__ __forceinline__ unsigned scan_warp(unsigned value)
{
#pragma unroll
    for (int distance = 1; distance < warp_size; distance *= 2)
        if (const unsigned addend = __shfl_up_sync(full_mask, value, distance); threadIdx.x % warp_size >= distance)
            value += addend;
    return value;
}

/* Returns the group that has row tile number `tile`. Call it from a whole warp, after grid_dependency_wait. It takes
 * one load latency for each 32 LaneGroups groups. */
template <int LaneGroups = 1>
__device__ __forceinline__ RaggedGroup find_ragged_group(const affine_problem &problem, const affine_operands &operands,
                                                         unsigned tile_rows, unsigned tile)
{
    const int group_count = int(problem.groups);
    if (blockIdx.x == gridDim.x - 1) /* The grid is sized for the most tiles possible, so this block is often idle. */
        report_invalid_offsets(problem, operands);
    unsigned first_tile = 0;
#pragma unroll 1
    for (int first_group = 0; first_group < group_count; first_group += warp_size * LaneGroups) {
        const int lane_group = first_group + threadIdx.x % warp_size * LaneGroups;
        int32_t offsets[LaneGroups + 1]; /* A group past the last is empty. */
#pragma unroll
        for (int i = 0; i <= LaneGroups; i++)
            offsets[i] = operands.group_offsets[min(lane_group + i, group_count)];
        RaggedGroup groups[LaneGroups];
        unsigned tile_count = 0;
#pragma unroll
        for (int i = 0; i < LaneGroups; i++) {
            const affine_row_range rows = affine_get_ragged_rows(offsets, i, problem.m);
            groups[i] = {lane_group + i, int(rows.start), int(rows.end), tile_count};
            tile_count += (unsigned(rows.end - rows.start) + tile_rows - 1) / tile_rows;
        }
        const unsigned end_tile = first_tile + scan_warp(tile_count), lane_tile = end_tile - tile_count;
        if (const unsigned later_lanes = __ballot_sync(full_mask, end_tile > tile)) {
            RaggedGroup group = groups[0];
#pragma unroll
            for (int i = 1; i < LaneGroups; i++)
                if (lane_tile + groups[i].first_tile <= tile)
                    group = groups[i];
            const auto broadcast = [&](auto value) { return __shfl_sync(full_mask, value, __ffs(later_lanes) - 1); };
            return {broadcast(group.index), broadcast(group.start_row), broadcast(group.end_row),
                    broadcast(lane_tile + group.first_tile)};
        }
        first_tile = __shfl_sync(full_mask, end_tile, warp_size - 1);
    }
    return {-1, 0, 0, first_tile};
}

} // namespace affine

/* Converts 3xFP16 accumulators (see split.cu) to f32 results, and flags those that fail the accuracy guard. */
#pragma once

#include "cuda/gemm/tile_scheduler.cuh"

namespace affine
{

/* value = hi + lo / lo_scale */
constexpr float lo_scale = 0x1p11F;

__device__ __forceinline__ affine_scale *get_scales(const GemmParams &params, affine_input_id input_id, int group)
{
    return reinterpret_cast<affine_scale *>(affine_get_hi_lo_base(&params.gemm, &params.operands, input_id) +
                                            params.gemm.inputs[input_id].scales_offset) +
           int64_t(group) * affine_get_scale_count(&params.gemm, input_id);
}

/* This lane's flags for a fragment: bit i is for accumulator i. */
__device__ __forceinline__ unsigned &get_flags(const GemmParams &params, TileCoord fragment)
{
    const int64_t fragment_n = int64_t(fragment.group) * params.gemm.fragments_n + fragment.fragment_n;
    const int64_t row = fragment_n * affine_get_scale_count(&params.gemm, AFFINE_INPUT_X) + fragment.row;
    return params.get_workspace<unsigned>(
        params.gemm.flags_offset)[row * (warp_size / AFFINE_FRAGMENT_M) + get_lane_index()];
}

template <typename WarpAccumulators>
__device__ __forceinline__ void add_cross_terms(WarpAccumulators &accumulators, WarpAccumulators &cross)
{
#pragma unroll
    for (int i = 0; i < WarpAccumulators::count; i++)
        accumulators[i] = fmaf(cross[i], 1 / lo_scale, accumulators[i]);
}

/* Removes the row scales. An accumulator that fails the guard is flagged and set to NaN; no other is NaN. */
template <typename WarpAccumulators>
__device__ __forceinline__ void unscale(const GemmParams &params, TileCoord warp_tile, WarpAccumulators &accumulators)
{
    const affine_scale *x_scales = get_scales(params, AFFINE_INPUT_X, warp_tile.group);
    const affine_scale *w_scales = get_scales(params, AFFINE_INPUT_W, warp_tile.group);
    const int lane = int(get_lane_index()), last_fragment_row = (int(params.problem.m) - 1) & -AFFINE_FRAGMENT_M;
#pragma unroll
    for (int index = 0; index < WarpAccumulators::count_m * WarpAccumulators::count_n; index++) {
        const TileCoord fragment = WarpAccumulators::get_fragment_coord(warp_tile, index / WarpAccumulators::count_n,
                                                                        index % WarpAccumulators::count_n);
        /* Out-of-bounds fragments clamp the index, because a branch would serialize the loads. */
        const affine_scale *row_scales = x_scales + min(fragment.row, last_fragment_row);
        const affine_scale *column_scales =
            w_scales + min(fragment.fragment_n, params.gemm.fragments_n - 1) * AFFINE_FRAGMENT_N;
        unsigned flags = 0;
#pragma unroll
        for (int i = 0; i < fragment_elements; i++) {
            const auto x =
                reinterpret_cast<const AlignedArray<affine_scale, 1> &>(row_scales[get_fragment_row(lane, i)]);
            const auto pair = reinterpret_cast<const AlignedArray<affine_scale, 2> &>(
                column_scales[get_fragment_column(lane, i & ~1)]);
            const affine_scale w = pair.data[i % 2];
            float &accumulator = accumulators[index * fragment_elements + i];
            const bool is_valid = fabsf(accumulator) >= x.data[0].min_magnitude + w.min_magnitude;
            const float sqrt_scale =
                x.data[0].sqrt_scale * w.sqrt_scale; /* Its square can overflow when the result does not. */
            accumulator = is_valid ? accumulator * sqrt_scale * sqrt_scale : NAN;
            flags |= is_valid ? 0 : 1U << i;
        }
        if (is_in_bounds(params, fragment))
            get_flags(params, fragment) = flags;
    }
}

} // namespace affine

/* The scales and offsets of a quantized tile in f32, and the factors that keep dequantized weights in f16's range. */
#pragma once

#include "cuda/common/dequantize.cuh"

namespace affine
{

/* For rows 2g and 2g + 1 of a tile: weight = scale (value(code) - zero) + offset. */
struct GroupScales {
    float2 scale, offset;
};

__device__ __forceinline__ float2 multiply_pairs(float2 a, float2 b)
{
    return {a.x * b.x, a.y * b.y};
}

/* Loads the parameters of group number `group`, for rows 2 `row_pair` and 2 `row_pair` + 1. They include the
 * super scales and the row scale. */
__device__ __forceinline__ GroupScales load_group_scales(const affine_quantized_matrix &matrix, const char *tile,
                                                         unsigned group, unsigned row_pair)
{
    constexpr unsigned pair_count = AFFINE_TILE_ROWS / 2;
    const affine_quantized_layout &layout = matrix.layout;
    const affine_scale_type type = matrix.quantization.scale_type;
    const auto load = [&](int64_t plane, int64_t super_plane) {
        const float2 values = load_scale_pair(tile + plane, type, group * pair_count + row_pair);
        if (type == AFFINE_SCALE_I8)
            return multiply_pairs(
                values, load_scale_pair(tile + super_plane, AFFINE_SCALE_F16,
                                        group * matrix.quantization.group_size / AFFINE_SUPER_GROUP_SIZE * pair_count +
                                            row_pair));
        if (type == AFFINE_SCALE_E4M3)
            return multiply_pairs(values, load_scale_pair(tile + layout.row_scales, AFFINE_SCALE_F32, row_pair));
        return values;
    };
    return {load(layout.scales, layout.super_scales),
            matrix.quantization.has_offsets ? load(layout.offsets, layout.super_offsets) : float2{}};
}

/* The argument of ZeroPoints::make for the same two rows. */
__device__ __forceinline__ uint32_t load_zero_points(const affine_quantized_matrix &matrix, const char *tile,
                                                     unsigned group, unsigned row_pair)
{
    if (!matrix.quantization.has_zero_points)
        return matrix.quantization.zero_point * 0x0101U;
    return load_zero_point_pair(tile + matrix.layout.zero_points, group * (AFFINE_TILE_ROWS / 2) + row_pair);
}

/* An upper bound on |value(code) - zero|. */
__device__ __forceinline__ float get_max_code_magnitude(affine_weight_format format)
{
    return affine_is_integer_format(format) ? float(1 << affine_get_code_bits(format))
           : format == AFFINE_WEIGHT_FP8    ? 448
           : format == AFFINE_WEIGHT_IQ4_NL ? 127
                                            : 6;
}

/* Raises `bounds` to the largest magnitudes that the weights of a group can have. */
__device__ __forceinline__ void update_weight_bounds(float2 &bounds, GroupScales group, affine_weight_format format)
{
    const float max_code = get_max_code_magnitude(format);
    bounds.x = fmaxf(bounds.x, fabsf(group.scale.x) * max_code + fabsf(group.offset.x));
    bounds.y = fmaxf(bounds.y, fabsf(group.scale.y) * max_code + fabsf(group.offset.y));
}

/* Returns a power of two that divides `bound` into [2^14, 2^15). A feature's weights are divided by it before they are
 * rounded to f16, and its f32 sums are multiplied by it. It and its reciprocal are normal numbers. */
__device__ __forceinline__ float compute_feature_scale(float bound)
{
    constexpr unsigned target_exponent = 14, max_biased_exponent = 254;
    const unsigned biased_exponent = min(max(__float_as_uint(bound) >> 23, target_exponent + 1), max_biased_exponent);
    return __uint_as_float((biased_exponent - target_exponent) << 23);
}

__device__ __forceinline__ float invert_power_of_two(float value)
{
    return __uint_as_float((254U << 23) - __float_as_uint(value));
}

} // namespace affine

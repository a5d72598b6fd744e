/* One warp's stream of a quantized tile: a cp.async ring in shared memory, and its conversion to scaled A fragments. */
#pragma once

#include "cuda/common/quantized_scales.cuh"
#include "cuda/gemm/quantized_sm90.h"

namespace affine
{

constexpr int stage_blocks = AFFINE_STAGE_COLUMNS / AFFINE_BLOCK_COLUMNS;

/* Copies the codes and group parameters of consecutive stages. Past the end of a plane it writes zeros. */
template <int Bits>
class WeightRing
{
    static constexpr unsigned chunk_bytes = 16, depth = AFFINE_WEIGHT_STAGE_COUNT(Bits);
    static constexpr unsigned stage_code_bytes = Bits * AFFINE_TILE_ROWS * AFFINE_STAGE_COLUMNS / 8;

    const affine_quantized_gemm &gemm;
    const char *const tile;
    char *const slots;
    const unsigned end_stage, lane_offset = threadIdx.x % warp_size * chunk_bytes;
    affine_parameter_plane parameters = {}; /* this lane's chunk of them */
    unsigned slot = depth - 1;              /* of the stage that acquire returned last */

    __device__ char *get_slot() const
    {
        return slots + slot * unsigned(gemm.stage_tile.layout.tile_bytes);
    }

    __device__ void copy_chunk(unsigned destination, unsigned offset, unsigned end) const
    {
        cp_async(destination, tile + (offset < end ? offset : 0), offset < end ? chunk_bytes : 0);
    }

    /* Loads `stage` into the current slot, and advances. */
    __device__ void load_stage(unsigned stage)
    {
        const unsigned destination = cvta_to_shared(get_slot()) + lane_offset;
        if (stage < end_stage) {
#pragma unroll
            for (unsigned offset = 0; offset < stage_code_bytes; offset += warp_size * chunk_bytes)
                if (offset + lane_offset < stage_code_bytes)
                    copy_chunk(destination + offset, stage * stage_code_bytes + offset + lane_offset, gemm.code_bytes);
            if (parameters.stage_bytes > 0)
                copy_chunk(destination + stage_code_bytes,
                           parameters.start + (stage >> parameters.stage_shift) * parameters.stage_bytes,
                           parameters.end);
        }
        cp_async_commit_group();
        slot = slot == depth - 1 ? 0 : slot + 1;
    }

  public:
    /* Starts the first loads. `rings` is the memory of all the block's warps. */
    __device__ WeightRing(const affine_quantized_gemm &quantized_gemm, const char *weight_tile, char *rings,
                          unsigned warp, unsigned first_stage, unsigned end)
        : gemm(quantized_gemm), tile(weight_tile),
          slots(rings + warp * depth * unsigned(quantized_gemm.stage_tile.layout.tile_bytes)), end_stage(end)
    {
        unsigned offset = lane_offset;
#pragma unroll
        for (const affine_parameter_plane &plane : gemm.planes) {
            if (offset < plane.stage_bytes)
                parameters = {plane.start + offset, plane.end, plane.stage_bytes, plane.stage_shift};
            offset -= plane.stage_bytes; /* wraps around after this lane's plane */
        }
#pragma unroll 1
        for (unsigned stage = first_stage; stage < first_stage + depth - 1; stage++)
            load_stage(stage);
    }

    /* Waits for `stage`, the next in order, and returns it as a tile. The previous stage's slot is refilled. */
    __device__ const char *acquire(unsigned stage)
    {
        cp_async_wait_group<depth - 2>();
        __syncwarp();
        load_stage(stage + depth - 1);
        return get_slot();
    }
};

/* Element `index` of a pair, in both halves. ptxas folds this into the operand of an FMA. */
__device__ __forceinline__ uint32_t replicate_element(uint32_t pair, int index)
{
    const __half2 halves = reinterpret_cast<const __half2 &>(pair);
    const __half2 result = index ? __high2half2(halves) : __low2half2(halves);
    return reinterpret_cast<const uint32_t &>(result);
}

/* The group parameters of a stage. Lane 4g + t loads and rounds those of rows 2g and 2g + 1 in block t, and the other
 * lanes get them by shuffles. The main loop is then the same for every scale type and group size. */
template <typename T, CodeType Type>
class StageParameters
{
    static constexpr bool is_integer = Type <= CodeType::int8;
    /* Q6_K and NVFP4 have groups of 16. */
    static constexpr int block_scale_count = Type == CodeType::int6 || Type == CodeType::fp4 ? 2 : 1;

    GroupScales groups[block_scale_count];
    uint32_t zero_points = 0;

  public:
    __device__ StageParameters(const affine_quantized_matrix &stage_tile, const char *stage)
    {
        const unsigned group_shift = __ffs(stage_tile.quantization.group_size) - 1;
        const unsigned row_pair = threadIdx.x % warp_size / 4, column = threadIdx.x % 4 * AFFINE_BLOCK_COLUMNS;
#pragma unroll
        for (int i = 0; i < block_scale_count; i++)
            groups[i] =
                load_group_scales(stage_tile, stage, (column + i * AFFINE_BLOCK_COLUMNS / 2) >> group_shift, row_pair);
        if constexpr (is_integer)
            zero_points = load_zero_points(stage_tile, stage, column >> group_shift, row_pair);
    }

    /* The largest magnitudes that the lane's two rows can have in its block. */
    __device__ float2 get_bounds(affine_weight_format format) const
    {
        float2 bounds = {};
#pragma unroll
        for (const GroupScales &group : groups)
            update_weight_bounds(bounds, group, format);
        return bounds;
    }

    __device__ void multiply(float2 factors)
    {
#pragma unroll
        for (GroupScales &group : groups)
            group = {multiply_pairs(group.scale, factors), multiply_pairs(group.offset, factors)};
    }

    /* The two A fragments of block `block`. */
    __device__ void dequantize(uint32_t (&fragments)[2][4], const BlockCodes<Type> &codes, int block,
                               const CodeTable &table) const
    {
        const auto share = [&](uint32_t value) { return __shfl_sync(full_mask, value, block, 4); };
        const auto zeros = ZeroPoints<T, Type>::make(is_integer ? share(zero_points) : 0);
        const uint32_t offsets = is_integer ? share(pack<T>(groups[0].offset.x, groups[0].offset.y)) : 0;
        uint32_t scales = 0;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half < block_scale_count)
                scales = share(pack<T>(groups[half].scale.x, groups[half].scale.y));
            dequantize_fragment<T>(fragments[half], codes, half, zeros, table);
#pragma unroll
            for (int i = 0; i < 4; i++)
                fragments[half][i] = fma_pairs<T>(fragments[half][i], replicate_element(scales, i % 2),
                                                  replicate_element(offsets, i % 2));
        }
    }
};

} // namespace affine

/* Dequantizes a block of a quantized weight to a dense matrix, in f32 arithmetic with one rounding.
 *
 * Bound         Memory bandwidth: the stores have two to eight times the bytes of the loads.
 * Partitioning  A warp takes one block of codes at a time. The four lanes that share two rows transpose their codes, so
 *               that each has 8 consecutive columns, and the warp writes whole sectors.
 * Range         f16 cannot hold every scale, so another kernel first finds a power of two for each feature. */
#include "cuda/common/quantized_scales.cuh"
#include "cuda/common/reduce.cuh"
#include "cuda/elementwise/launch.cuh"

namespace affine
{
namespace
{

constexpr int threads = elementwise_threads, warp_count = threads / warp_size, lane_columns = 8;
constexpr int row_pairs = AFFINE_TILE_ROWS / 2;
constexpr int segment_blocks = 4 * warp_count; /* a thread block takes this many blocks of one tile */

struct KernelParams : affine_dequantization {
    unsigned tile_count, segment_count;
    unsigned first_block, end_block; /* those that may have columns of the result */
    float code_table[16];

    __device__ bool is_group_empty(unsigned group) const
    {
        if (!group_offsets)
            return false;
        const affine_row_range rows = affine_get_ragged_rows(group_offsets, group, ragged_row_count);
        return rows.start == rows.end;
    }

    __device__ const char *get_matrix(unsigned group) const
    {
        return static_cast<const char *>(matrix.data) + group * matrix.layout.matrix_bytes;
    }

    /* `tile` counts from first_row. */
    __device__ const char *get_tile(unsigned group, unsigned tile) const
    {
        return get_matrix(group) + (first_row / AFFINE_TILE_ROWS + tile) * matrix.layout.tile_bytes;
    }

    /* These two return the result's row or column for a stored one, or -1 if it has none. */
    __device__ int64_t get_result_row(unsigned tile, unsigned tile_row) const
    {
        const int64_t row = int64_t(tile) * AFFINE_TILE_ROWS + tile_row;
        return row >= row_count     ? -1
               : deinterleaves_rows ? (row % 2 ^ has_odd_rows_first) * (row_count / 2) + row / 2
                                    : row;
    }

    __device__ int64_t get_result_column(unsigned group, unsigned stored_column) const
    {
        if (stored_column >= matrix.columns)
            return -1;
        const int32_t *order = reinterpret_cast<const int32_t *>(get_matrix(group) + matrix.layout.order);
        const int64_t column = (applies_order ? order[stored_column] : stored_column) - first_column;
        return column >= 0 && column < column_count ? column : -1;
    }
};

/* One block per tile. */
__device__ __forceinline__ void find_row_scales(const KernelParams &params, unsigned group, unsigned tile)
{
    const affine_quantized_matrix &matrix = params.matrix;
    const unsigned row_pair = threadIdx.x % row_pairs;
    float2 bounds = {};
    for (int64_t index = threadIdx.x / row_pairs; index < matrix.layout.group_count; index += threads / row_pairs)
        update_weight_bounds(bounds, load_group_scales(matrix, params.get_tile(group, tile), unsigned(index), row_pair),
                             matrix.quantization.format);
    float row_bounds[] = {bounds.x, bounds.y};
    all_reduce_block_columns<threads, row_pairs>(row_bounds, Maximum(), row_pairs);
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (const int64_t row = params.get_result_row(tile, 2 * row_pair + i); threadIdx.x < row_pairs && row >= 0)
            params.feature_scales[group * params.feature_scales_stride + row] = compute_feature_scale(row_bounds[i]);
}

/* One block for the columns that share the scales at `scale_index`. */
__device__ __forceinline__ void find_column_scales(const KernelParams &params, unsigned group, unsigned scale_index)
{
    const affine_quantized_matrix &matrix = params.matrix;
    const unsigned first_column = scale_index * matrix.quantization.group_size;
    float2 bounds = {};
    for (unsigned tile = threadIdx.x / row_pairs; tile < params.tile_count; tile += threads / row_pairs)
        update_weight_bounds(
            bounds, load_group_scales(matrix, params.get_tile(group, tile), scale_index, threadIdx.x % row_pairs),
            matrix.quantization.format);
    const float scale = compute_feature_scale(all_reduce_block<threads>(fmaxf(bounds.x, bounds.y), Maximum()));
    const int64_t column_count = affine_min(matrix.quantization.group_size, matrix.columns - first_column);
    for (unsigned i = threadIdx.x; i < column_count; i += threads)
        if (const int64_t column = params.get_result_column(group, first_column + i); column >= 0)
            params.feature_scales[group * params.feature_scales_stride + column] = scale;
}

__global__ void __launch_bounds__(threads) feature_scales_kernel(const __grid_constant__ KernelParams params)
{
    const unsigned group = blockIdx.x % unsigned(params.groups), index = blockIdx.x / unsigned(params.groups);
    grid_dependency_wait();
    if (params.is_group_empty(group))
        return;
    if (params.is_transposed)
        find_column_scales(params, group, index);
    else
        find_row_scales(params, group, index);
}

/* Lane 4g + c's codes of a block. Word t has columns 8c + 2t and 8c + 2t + 1 of row 2g, then of row 2g + 1. */
struct LaneCodes {
    uint32_t words[4];

    __device__ LaneCodes(const char *block, affine_weight_format format)
    {
        dispatch_code_type(format, [&](auto type) {
            const auto codes = BlockCodes<decltype(type)::value>::load(block);
#pragma unroll
            for (int c = 0; c < 4; c++)
                words[c] = prmt(codes.get_bytes(0, c / 2), codes.get_bytes(1, c / 2), c % 2 ? 0x7531 : 0x6420);
        });
        exchange(0, 1, 1);
        exchange(2, 3, 1);
        exchange(0, 2, 2);
        exchange(1, 3, 2);
    }

    /* A 2 x 2 transposition of two words, between two lanes. */
    __device__ void exchange(int first, int second, int distance)
    {
        const bool is_second_lane = threadIdx.x & distance;
        const uint32_t received = __shfl_xor_sync(full_mask, is_second_lane ? words[first] : words[second], distance);
        words[first] = is_second_lane ? received : words[first];
        words[second] = is_second_lane ? words[second] : received;
    }

    /* The values of the codes in column `index` of the lane's two rows. Lane i has table entry i. */
    __device__ float2 decode(int index, affine_weight_format format, float table_entry) const
    {
        const uint32_t word = words[index / 2];
        const uint32_t first = word >> index % 2 * 8 & 0xFF, second = word >> (index % 2 * 8 + 16) & 0xFF;
        if (format == AFFINE_WEIGHT_FP8)
            return unpack<f16>(convert_fp8<f16>(word, index % 2));
        if (affine_is_table_format(format))
            return {__shfl_sync(full_mask, table_entry, first), __shfl_sync(full_mask, table_entry, second)};
        return {float(first), float(second)};
    }
};

/* Applies the group parameters of `count` columns from `column`, to the values of the lane's two rows. */
__device__ __forceinline__ void apply_scales(const affine_quantized_matrix &matrix, const char *tile, unsigned column,
                                             int count, float (&values)[2][lane_columns])
{
    const unsigned row_pair = threadIdx.x % warp_size / 4, group_size = matrix.quantization.group_size;
#pragma unroll 1
    for (int start = 0, end; start < count; start = end) {
        const unsigned group = (column + start) / group_size;
        end = int(min((group + 1) * group_size - column, unsigned(count)));
        const GroupScales scales = load_group_scales(matrix, tile, group, row_pair);
        const uint32_t zero_points = load_zero_points(matrix, tile, group, row_pair);
        const float2 zero = {float(zero_points & 0xFF), float(zero_points >> 8)};
#pragma unroll
        for (int i = 0; i < lane_columns; i++) {
            if (i >= start && i < end) {
                values[0][i] = scales.scale.x * (values[0][i] - zero.x) + scales.offset.x;
                values[1][i] = scales.scale.y * (values[1][i] - zero.y) + scales.offset.y;
            }
        }
    }
}

/* Stores `count` weights of a row from `stored_column`, divided by their feature scales. */
__device__ __forceinline__ void store_weights(const KernelParams &params, unsigned group, int64_t row,
                                              unsigned stored_column, int count, float (&values)[lane_columns])
{
    const float *scales = params.feature_scales + group * params.feature_scales_stride;
    const int64_t row_offset = affine_get_offset(&params.layout, group, row, 0);
    const int64_t column = stored_column - params.first_column;
    if (!params.applies_order && column >= 0 && column + count <= params.column_count) {
        if (params.feature_scales) {
            float feature_scales[lane_columns];
            load_vector(scales + (params.is_transposed ? column : row), count, feature_scales, params.is_transposed);
#pragma unroll
            for (int i = 0; i < lane_columns; i++)
                values[i] *= invert_power_of_two(feature_scales[i]);
        }
        store_elements(params.data, params.layout.dtype, row_offset + column, count, values);
        return;
    }
#pragma unroll
    for (int i = 0; i < lane_columns; i++) {
        if (const int64_t index = params.get_result_column(group, stored_column + i); index >= 0) {
            const float scale = params.feature_scales ? scales[params.is_transposed ? index : row] : 1;
            const float value[] = {values[i] * invert_power_of_two(scale)};
            store_elements(params.data, params.layout.dtype, row_offset + index, 1, value);
        }
    }
}

/* Stores the lane's FP8 codes from `column`, and their scales if a group starts there. */
__device__ __forceinline__ void store_codes(const KernelParams &params, const char *tile, unsigned tile_index,
                                            unsigned column, const LaneCodes &codes)
{
    const unsigned row_pair = threadIdx.x % warp_size / 4, group_size = params.matrix.quantization.group_size;
    const bool starts_group = column % group_size == 0;
    const float2 scales =
        starts_group ? load_group_scales(params.matrix, tile, column / group_size, row_pair).scale : float2{};
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const int64_t row = params.get_result_row(tile_index, 2 * row_pair + i);
        const uint32_t selectors = i ? 0x7632 : 0x5410;
        if (row >= 0)
            *reinterpret_cast<uint2 *>(static_cast<char *>(params.data) + row * params.layout.row_stride + column) = {
                prmt(codes.words[0], codes.words[1], selectors), prmt(codes.words[2], codes.words[3], selectors)};
        if (row >= 0 && starts_group)
            params.feature_scales[column / group_size * params.feature_scales_stride + row] = i ? scales.y : scales.x;
    }
}

__global__ void __launch_bounds__(threads, 4) dequantize_kernel(const __grid_constant__ KernelParams params)
{
    const affine_weight_format format = params.matrix.quantization.format;
    const unsigned lane = threadIdx.x % warp_size, segment = blockIdx.x % params.segment_count;
    const unsigned tile_index = blockIdx.x / params.segment_count % params.tile_count,
                   group = blockIdx.x / params.segment_count / params.tile_count;
    const char *tile = params.get_tile(group, tile_index);
    const float table_entry = affine_is_table_format(format) ? params.code_table[lane % 16] : 0;
    const unsigned first_block = params.first_block + segment * segment_blocks,
                   end_block = min(first_block + segment_blocks, params.end_block);
    grid_dependency_wait();
    if (params.is_group_empty(group))
        return;
#pragma unroll 1
    for (unsigned block = first_block + threadIdx.x / warp_size; block < end_block; block += warp_count) {
        const LaneCodes codes(tile + int64_t(block) * affine_get_block_bytes(format), format);
        const unsigned column = block * AFFINE_BLOCK_COLUMNS + lane % 4 * lane_columns;
        const int count = int(affine_min(lane_columns, params.matrix.columns - column));
        if (params.keeps_codes) {
            if (count > 0)
                store_codes(params, tile, tile_index, column, codes);
            continue;
        }
        float values[2][lane_columns];
#pragma unroll
        for (int i = 0; i < lane_columns; i++) {
            const float2 pair = codes.decode(i, format, table_entry);
            values[0][i] = pair.x;
            values[1][i] = pair.y;
        }
        apply_scales(params.matrix, tile, column, count, values);
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (const int64_t row = params.get_result_row(tile_index, lane / 4 * 2 + i); row >= 0 && count > 0)
                store_weights(params, group, row, column, count, values[i]);
    }
}

KernelParams make_params(const affine_dequantization &dequantization)
{
    KernelParams params = {dequantization};
    const affine_quantized_matrix &matrix = params.matrix;
    params.tile_count = unsigned(affine_ceil_div(params.row_count, AFFINE_TILE_ROWS));
    params.first_block = params.applies_order ? 0 : unsigned(params.first_column / AFFINE_BLOCK_COLUMNS);
    params.end_block = unsigned(affine_ceil_div(
        params.applies_order ? matrix.columns : params.first_column + params.column_count, AFFINE_BLOCK_COLUMNS));
    params.segment_count = unsigned(affine_ceil_div(params.end_block - params.first_block, segment_blocks));
    if (affine_is_table_format(matrix.quantization.format))
        memcpy(params.code_table, affine_get_code_table(matrix.quantization.format), sizeof params.code_table);
    return params;
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_load_dequantization(void)
{
    AFFINE_TRY(affine_cuda_load_kernel((const void *)feature_scales_kernel));
    return affine_cuda_load_kernel((const void *)dequantize_kernel);
}

affine_status affine_cuda_dequantize(affine_device_state *device, const affine_dequantization *dequantization)
{
    const KernelParams params = make_params(*dequantization);
    if (params.feature_scales && !params.keeps_codes)
        AFFINE_TRY(launch_elementwise(
            device, (const void *)feature_scales_kernel,
            params.groups * (params.is_transposed ? params.matrix.layout.group_count : params.tile_count), &params));
    return launch_elementwise(device, (const void *)dequantize_kernel,
                              params.groups * params.tile_count * params.segment_count, &params);
}

/* The pass over x before a GEMM: RMSNorm, a gather of columns, and a conversion or a quantization to FP8.
 *
 * Bound  Memory bandwidth. A block takes one row at a time, and reads it again from the cache after the norm's sum. */
#include "cuda/common/reduce.cuh"
#include "cuda/elementwise/launch.cuh"

namespace affine
{
namespace
{

constexpr int threads = elementwise_threads, vector_length = 8;

/* Calls visit(column, count) for each of this thread's vectors of a row. Warps stay converged, so the count may
 * be 0 or negative. */
template <typename Visit>
__device__ __forceinline__ void for_each_vector(int64_t columns, Visit visit)
{
    const int lane_offset = threadIdx.x % warp_size * vector_length;
    for (int64_t column = threadIdx.x * vector_length; column - lane_offset < columns;
         column += threads * vector_length)
        visit(column, int(affine_min(vector_length, columns - column)));
}

/* Loads the elements of `row` that belong in `count` destination columns from `column`. */
template <typename S>
__device__ __forceinline__ void load_columns(const void *row, affine_dtype dtype, const int32_t *order, int64_t column,
                                             int count, S (&values)[vector_length])
{
    if (!order)
        return load_elements(row, dtype, column, count, values);
    int32_t indices[vector_length];
    load_vector(order + column, count, indices);
    dispatch_element_type<S>(dtype, [&](auto type) {
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            values[i] = i < count ? S(static_cast<const decltype(type) *>(row)[indices[i]]) : 0;
    });
}

template <typename S>
__device__ __forceinline__ S compute_inverse_rms(const affine_input_pass &pass, const void *row)
{
    S sum = 0;
    for_each_vector(pass.copy.columns, [&](int64_t column, int count) {
        S values[vector_length];
        load_elements(row, pass.copy.source_layout.dtype, column, count, values);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            sum += values[i] * values[i];
    });
    return rsqrt(all_reduce_block<threads>(sum, Plus()) / S(pass.copy.columns) + S(pass.norm_epsilon));
}

/* One row of x, as the GEMM takes it. S is the accumulator type. */
template <typename S>
struct InputRow {
    const affine_input_pass &pass;
    const void *source;
    S inverse_rms;

    /* Call it from the whole block. */
    __device__ InputRow(const affine_input_pass &input_pass, int64_t group, int64_t row)
        : pass(input_pass),
          source(affine_get_element_address(pass.copy.source, pass.copy.source_layout.dtype,
                                            affine_get_offset(&pass.copy.source_layout, group, row, 0))),
          inverse_rms(pass.norm_weight ? compute_inverse_rms<S>(pass, source) : 1)
    {
    }

    __device__ void load(int64_t column, int count, S (&values)[vector_length]) const
    {
        load_columns(source, pass.copy.source_layout.dtype, pass.column_order, column, count, values);
        if (!pass.norm_weight)
            return;
        S weights[vector_length];
        load_columns(pass.norm_weight, pass.norm_dtype, pass.column_order, column, count, weights);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            values[i] = values[i] * inverse_rms * weights[i];
    }
};

template <typename S>
__global__ void __launch_bounds__(threads) input_pass_kernel(const __grid_constant__ affine_input_pass pass)
{
    const affine_matrix_copy &copy = pass.copy;
    grid_dependency_wait();
    for (int64_t index = blockIdx.x; index < copy.groups * copy.rows; index += gridDim.x) {
        const int64_t group = copy.groups > 1 ? index / copy.rows : 0, row = index - group * copy.rows;
        const InputRow<S> input(pass, group, row);
        for_each_vector(copy.columns, [&](int64_t column, int count) {
            S values[vector_length];
            input.load(column, count, values);
            store_elements(copy.destination, copy.destination_layout.dtype,
                           affine_get_offset(&copy.destination_layout, group, row, column), count, values);
        });
    }
}

constexpr float max_e4m3 = 448;

/* Rounds to nearest even, saturates, and preserves NaN. The instruction for it needs sm_89 code. */
__device__ __forceinline__ uint8_t encode_e4m3(float value)
{
    /* The factor gives the f32 the exponent field of the E4M3, subnormals included. */
    const uint32_t bits = __float_as_uint(fminf(fabsf(value), max_e4m3) * 0x1p-120F);
    const uint32_t magnitude = isnan(value) ? 0x7F : (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    return uint8_t(magnitude | (__float_as_uint(value) >> 24 & 0x80));
}

__device__ __forceinline__ float find_max_magnitude(const float (&values)[vector_length], float initial)
{
#pragma unroll
    for (const float value : values)
        initial = fmaxf(initial, fabsf(value));
    return initial;
}

/* An infinite x gives an infinite scale, and the only nonzero code among those that share it. */
__global__ void __launch_bounds__(threads) quantize_kernel(const __grid_constant__ affine_input_pass pass)
{
    constexpr float min_magnitude = 0x1p-116F; /* Its scale and the reciprocal are normal numbers. */
    const affine_matrix_copy &copy = pass.copy;
    const int group_size = pass.fp8_group_size;
    grid_dependency_wait();
    for (int64_t row = blockIdx.x; row < copy.rows; row += gridDim.x) {
        const InputRow<float> input(pass, 0, row);
        float values[vector_length], row_max = min_magnitude;
        if (group_size == 0) {
            for_each_vector(copy.columns, [&](int64_t column, int count) {
                input.load(column, count, values);
                row_max = find_max_magnitude(values, row_max);
            });
            row_max = all_reduce_block<threads>(row_max, Maximum());
        }
        for_each_vector(copy.columns, [&](int64_t column, int count) {
            input.load(column, count, values);
            const float max_magnitude =
                all_reduce_warp(find_max_magnitude(values, row_max), Maximum(), 1, group_size / vector_length);
            const float inverse_scale = max_e4m3 / max_magnitude;
            uint8_t codes[vector_length];
#pragma unroll
            for (int i = 0; i < vector_length; i++)
                codes[i] = encode_e4m3(isinf(values[i]) ? values[i] : values[i] * inverse_scale);
            store_vector(static_cast<uint8_t *>(copy.destination) + row * copy.destination_layout.row_stride + column,
                         count, codes);
            if (count > 0 && (group_size ? column & (group_size - 1) : column) == 0)
                pass.fp8_scales[int(column) / max(group_size, 1) * pass.fp8_scales_stride + row] =
                    max_magnitude / max_e4m3;
        });
    }
}

const void *get_kernel(affine_dtype dtype, bool is_fp8)
{
    return is_fp8                ? (const void *)quantize_kernel
           : dtype == AFFINE_F64 ? (const void *)input_pass_kernel<double>
                                 : (const void *)input_pass_kernel<float>;
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_load_input_pass(affine_dtype dtype, bool is_fp8)
{
    return affine_cuda_load_kernel(get_kernel(dtype, is_fp8));
}

affine_status affine_cuda_run_input_pass(affine_device_state *device, const affine_input_pass *pass)
{
    return launch_grid_stride(device, get_kernel(pass->copy.source_layout.dtype, pass->fp8_scales),
                              pass->copy.groups * pass->copy.rows, pass);
}

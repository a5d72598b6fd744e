/* Device element types, and vectorized loads and stores with a scalar fallback. */
#pragma once

#include "core/dtype.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

namespace affine
{

using f16 = __half;
using bf16 = __nv_bfloat16;

/* The accumulator type for elements of type T. */
template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

#define AFFINE_COUNT_DTYPE(...) +1
static_assert(0 AFFINE_DTYPES(AFFINE_COUNT_DTYPE) == 4, "dispatch_dtype must name every dtype");
#undef AFFINE_COUNT_DTYPE

/* Calls `visit` with a value of the C++ type of `dtype`, to select a template instantiation. */
template <typename Visit>
auto dispatch_dtype(affine_dtype dtype, Visit visit)
{
    return dtype == AFFINE_F32    ? visit(float())
           : dtype == AFFINE_F16  ? visit(f16())
           : dtype == AFFINE_BF16 ? visit(bf16())
                                  : visit(double());
}

/* N elements aligned for one vector access, or for several of 16 bytes. */
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) AlignedArray {
    T data[N];
};

template <typename T, int N>
__device__ __forceinline__ bool is_full_vector(const T *address, int count)
{
    return count == N && reinterpret_cast<uintptr_t>(address) % alignof(AlignedArray<T, N>) == 0;
}

/* Loads `count` <= N elements that are `stride` apart, at any alignment, and zero-fills the rest of `values`. */
template <typename T, typename S, int N>
__device__ __forceinline__ void load_vector(const T *source, int count, S (&values)[N], int stride = 1)
{
    AlignedArray<T, N> vector;
    if (stride == 1 && is_full_vector<T, N>(source, count)) {
        vector = *reinterpret_cast<const AlignedArray<T, N> *>(source);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            vector.data[i] = i < count ? source[i * stride] : T();
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = static_cast<S>(vector.data[i]);
}

/* Inline PTX: next to the scalar fallback branch, the compiler would scalarize a plain assignment. */
template <typename T, int N>
__device__ __forceinline__ void store_full_vector(T *destination, const AlignedArray<T, N> &vector)
{
    constexpr int count = (sizeof vector + 3) / 4;
    uint32_t words[count];
    memcpy(words, &vector, sizeof vector);
    if constexpr (count % 4 == 0) {
#pragma unroll
        for (int i = 0; i < count; i += 4)
            asm volatile("st.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(reinterpret_cast<uint32_t *>(destination) + i),
                         "r"(words[i]), "r"(words[i + 1]), "r"(words[i + 2]), "r"(words[i + 3])
                         : "memory");
    } else if constexpr (sizeof vector == 8) {
        asm volatile("st.v2.b32 [%0], {%1, %2};" ::"l"(destination), "r"(words[0]), "r"(words[1]) : "memory");
    } else {
        *reinterpret_cast<AlignedArray<T, N> *>(destination) = vector;
    }
}

/* Rounds to nearest even, and writes `count` elements that are `stride` apart, at any alignment. */
template <typename T, typename S, int N>
__device__ __forceinline__ void store_vector(T *destination, int count, const S (&values)[N], int stride = 1)
{
    AlignedArray<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++)
        vector.data[i] = static_cast<T>(values[i]);
    if (stride == 1 && is_full_vector<T, N>(destination, count)) {
        store_full_vector(destination, vector);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (i < count)
                destination[i * stride] = vector.data[i];
    }
}

/* Calls `visit` with a value of the C++ type of `dtype`, which is one of those that accumulate in S. */
template <typename S, typename Visit>
__device__ __forceinline__ void dispatch_element_type(affine_dtype dtype, Visit visit)
{
    if constexpr (std::is_same_v<S, double>)
        visit(double());
    else if (dtype == AFFINE_F32)
        visit(float());
    else if (dtype == AFFINE_F16)
        visit(f16());
    else
        visit(bf16());
}

/* load_vector and store_vector at element `offset`, for any dtype that accumulates in S. */
template <typename S, int N>
__device__ __forceinline__ void load_elements(const void *data, affine_dtype dtype, int64_t offset, int count,
                                              S (&values)[N], int stride = 1)
{
    dispatch_element_type<S>(dtype, [&](auto type) {
        load_vector(static_cast<const decltype(type) *>(data) + offset, count, values, stride);
    });
}

template <typename S, int N>
__device__ __forceinline__ void store_elements(void *data, affine_dtype dtype, int64_t offset, int count,
                                               const S (&values)[N], int stride = 1)
{
    dispatch_element_type<S>(
        dtype, [&](auto type) { store_vector(static_cast<decltype(type) *>(data) + offset, count, values, stride); });
}

/* load_vector and store_vector for an output, whose dtype is T or, if T is 16-bit, optionally f32. */
template <typename T, int N>
__device__ __forceinline__ void load_output(const void *data, affine_dtype dtype, int64_t offset, int count,
                                            Accumulator<T> (&values)[N])
{
    if (sizeof(T) == 2 && dtype == AFFINE_F32)
        load_vector(static_cast<const float *>(data) + offset, count, values);
    else
        load_vector(static_cast<const T *>(data) + offset, count, values);
}

template <typename T, int N>
__device__ __forceinline__ void store_output(void *data, affine_dtype dtype, int64_t offset, int count,
                                             const Accumulator<T> (&values)[N])
{
    if (sizeof(T) == 2 && dtype == AFFINE_F32)
        store_vector(static_cast<float *>(data) + offset, count, values);
    else
        store_vector(static_cast<T *>(data) + offset, count, values);
}

} // namespace affine

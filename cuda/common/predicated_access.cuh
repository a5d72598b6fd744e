/* Predicated global loads and stores of 16- or 32-bit elements, packed in 32-bit registers. Inline PTX keeps each to
 * one instruction: from C++ the compiler emits branches, and may scalarize a vector store. */
#pragma once

#include "cuda/common/ptx.cuh"

namespace affine
{

#define AFFINE_PREDICATED(operand, instruction) "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " instruction "; }"

/* Leaves `words` unchanged if `predicate` is false. The thread stalls only at their first use. */
template <int Bytes>
__device__ __forceinline__ void load_predicated(uint32_t *words, uintptr_t source, bool predicate)
{
    if constexpr (Bytes == 2)
        asm volatile(AFFINE_PREDICATED("%2", "ld.global.u16 %0, [%1]") : "+r"(words[0]) : "l"(source), "r"(+predicate));
    else if constexpr (Bytes == 4)
        asm volatile(AFFINE_PREDICATED("%2", "ld.global.b32 %0, [%1]") : "+r"(words[0]) : "l"(source), "r"(+predicate));
    else if constexpr (Bytes == 8)
        asm volatile(AFFINE_PREDICATED("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                     : "+r"(words[0]), "+r"(words[1])
                     : "l"(source), "r"(+predicate));
    else
        asm volatile(AFFINE_PREDICATED("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                     : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                     : "l"(source), "r"(+predicate));
}

/* Element i of the packed `words`, as f32. */
template <typename T>
__device__ __forceinline__ float upconvert(const uint32_t *words, int i)
{
    if constexpr (std::is_same_v<T, f16>)
        return __half2float(__ushort_as_half(uint16_t(words[i / 2] >> i % 2 * 16)));
    else if constexpr (std::is_same_v<T, bf16>)
        return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    else
        return __uint_as_float(words[i]);
}

/* Stores the low 16 bits of `word`. */
__device__ __forceinline__ void store_b16(uintptr_t destination, uint32_t word, bool predicate)
{
    asm volatile(AFFINE_PREDICATED("%0", "st.global.b16 [%1], %2")::"r"(+predicate), "l"(destination), "r"(word));
}

/* Stores one value or four, rounded to T. */
template <typename T, int Count>
__device__ __forceinline__ void store_rounded(uintptr_t destination, const float *values, bool predicate)
{
    static_assert(Count == 1 || Count == 4);
    if constexpr (sizeof(T) == 2 && Count == 1)
        store_b16(destination, pack<T>(values[0], 0), predicate);
    else if constexpr (sizeof(T) == 2)
        asm volatile(AFFINE_PREDICATED("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(+predicate), "l"(destination),
                     "r"(pack<T>(values[0], values[1])), "r"(pack<T>(values[2], values[3])));
    else if constexpr (Count == 1)
        asm volatile(AFFINE_PREDICATED("%0", "st.global.f32 [%1], %2")::"r"(+predicate), "l"(destination),
                     "f"(values[0]));
    else
        asm volatile(AFFINE_PREDICATED("%0", "st.global.v4.f32 [%1], {%2, %3, %4, %5}")::"r"(+predicate),
                     "l"(destination), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

#undef AFFINE_PREDICATED

} // namespace affine

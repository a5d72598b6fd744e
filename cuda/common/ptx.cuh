/* Wrappers for the PTX instructions that several kernels use. */
#pragma once

#include "cuda/common/vector_access.cuh"

namespace affine
{

constexpr int warp_size = 32;
constexpr unsigned full_mask = ~0U;

__device__ __forceinline__ uint32_t cvta_to_shared(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <typename T = char>
__device__ __forceinline__ T *cvta_from_shared(uint32_t address)
{
    return static_cast<T *>(__cvta_shared_to_generic(address));
}

/* Returns `value`, hiding how it was computed. The compiler may otherwise compute it again in each loop iteration. */
__device__ __forceinline__ uint32_t keep_in_register(uint32_t value)
{
    asm volatile("" : "+r"(value));
    return value;
}

__device__ __forceinline__ const char *keep_in_register(const char *pointer)
{
    asm volatile("" : "+l"(pointer));
    return pointer;
}

/* The shuffle tells ptxas that the index is uniform, so what depends on it can use uniform registers and branches. */
__device__ __forceinline__ unsigned get_uniform_warp_index()
{
    return __shfl_sync(full_mask, threadIdx.x / warp_size, 0);
}

/* Two values rounded to a 16-bit T, `low` in the low half. */
template <typename T>
__device__ __forceinline__ uint32_t pack(float low, float high)
{
    if constexpr (std::is_same_v<T, f16>) {
        const __half2_raw pair = __floats2half2_rn(low, high);
        return reinterpret_cast<const uint32_t &>(pair);
    } else {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return reinterpret_cast<const uint32_t &>(pair);
    }
}

/* pack<bf16> that rounds toward zero, so it cannot overflow; sm_80. */
__device__ __forceinline__ uint32_t pack_truncated_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rz.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* The inverse of pack. */
template <typename T>
__device__ __forceinline__ float2 unpack(uint32_t pair)
{
    if constexpr (std::is_same_v<T, f16>)
        return __half22float2(reinterpret_cast<const __half2 &>(pair));
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

/* pack with a fused ReLU that propagates NaN; sm_80. */
template <typename T>
__device__ __forceinline__ uint32_t pack_relu(float low, float high)
{
    uint32_t pair;
    if constexpr (std::is_same_v<T, f16>)
        asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* accumulators (16 x 8) += a (16 x 16) b (16 x 8), per warp; sm_80. With g = lane / 4 and t = lane % 4, a lane holds
 *     a             rows g, g + 8, g, g + 8 at k = 2t, 2t, 2t + 8, 2t + 8, each with k + 1
 *     b             column g at k = 2t and 2t + 8, each with k + 1
 *     accumulators  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1) */
template <typename T>
__device__ __forceinline__ void mma_m16n8k16(float (&accumulators)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
#define AFFINE_MMA(type)                                                                                               \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                                         \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                   \
        : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])                   \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, f16>)
        AFFINE_MMA("f16");
    else
        AFFINE_MMA("bf16");
#undef AFFINE_MMA
}

/* Four 8 x 8 matrices of 16-bit elements from shared memory. Lanes 8i to 8i + 7 give the rows of matrix i. */
template <bool transposed>
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&fragments)[4], uint32_t row_address)
{
#define AFFINE_LDMATRIX(modifier)                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];"                           \
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])                      \
                 : "r"(row_address)                                                                                    \
                 : "memory")
    if constexpr (transposed)
        AFFINE_LDMATRIX(".trans");
    else
        AFFINE_LDMATRIX("");
#undef AFFINE_LDMATRIX
}

/* Asynchronously copies `bytes` (at most 16) from global to shared memory, and zero-fills up to 16; sm_80. */
__device__ __forceinline__ void cp_async(uint32_t destination, const void *source, int bytes)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(bytes)
                 : "memory");
}

/* cp_async of all 16 bytes, which takes fewer instructions. Also prefetches the rest of the cache line to L2. */
__device__ __forceinline__ void cp_async_16(unsigned destination, const void *source)
{
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

/* From C++, the compiler would emit a branch. */
__device__ __forceinline__ void cp_async_16_predicated(unsigned destination, const void *source, bool predicate)
{
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }"
                 :
                 : "r"(destination), "l"(source), "r"(+predicate)
                 : "memory");
}

__device__ __forceinline__ void cp_async_commit_group()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most `pending` of this thread's committed groups are unfinished. */
template <int pending>
__device__ __forceinline__ void cp_async_wait_group()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

/* The same for a count that is known only at run time, and is at most MaxPending. */
template <int MaxPending>
__device__ __forceinline__ void cp_async_wait_group_dynamic(int pending)
{
    if constexpr (MaxPending > 0)
        if (pending < MaxPending)
            return cp_async_wait_group_dynamic<MaxPending - 1>(pending);
    cp_async_wait_group<MaxPending>();
}

__device__ __forceinline__ uint32_t load_smem_u16(uint32_t address)
{
    uint32_t value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}

/* Streaming 16-byte load that does not allocate in L1. Returns zeros if `predicate` is false. */
__device__ __forceinline__ uint4 load_no_allocate(const void *source, bool predicate)
{
    uint4 bits = {};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4]; }"
                 : "+r"(bits.x), "+r"(bits.y), "+r"(bits.z), "+r"(bits.w)
                 : "l"(source), "r"(int(predicate)));
    return bits;
}

/* A hint only, so it may precede the last write to `address`. */
__device__ __forceinline__ void prefetch_l2(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/* Programmatic dependent launch (PDL): lets the next grid launch once every block of this one has called it; sm_90. */
__device__ __forceinline__ void launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* PDL: waits for the previous grid's writes, then lets the next grid launch. Before it, a kernel may not write global
 * memory, nor read any that is not frozen. */
__device__ __forceinline__ void grid_dependency_wait()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    launch_dependents();
}

} // namespace affine

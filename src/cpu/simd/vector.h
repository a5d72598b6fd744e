/* SIMD vectors of VECTOR_BYTES with lanes of ACCUMULATOR_BYTES. The including .c file defines both.
 *
 * Arithmetic uses GCC vector extensions. x86.h and baseline.h define the primitives that need intrinsics:
 *
 *     multiply_add(a, b, c)            a b + c, fused if the CPU has FMA
 *     max_keep_nan(v, lower_bound)     the maximum, or v if v is NaN
 *     square_root(v)
 *     load_bytes, store_bytes          masked access to an even byte count, up to a vector; loads are zero-filled
 *     broadcast_bytes                  replicates 8, 16 or 32 bytes across a wider vector (x86.h only)
 *     zero_extend_bits, truncate_bits  between 16-bit and 32-bit lanes
 *     upconvert_f16, downconvert_f16   between f16 and f32, rounding to nearest even */
#ifndef AFFINE_CPU_SIMD_VECTOR_H
#define AFFINE_CPU_SIMD_VECTOR_H

#include "cpu/simd.h"

#include <math.h>
#include <string.h>

/* Accumulators stay in registers only if tile functions are inlined with constant sizes and their loops are
 * unrolled. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLLED /* ASan keeps the accumulators in memory, so unrolling would only slow the build. */
#elif defined(__clang__)
#define UNROLLED _Pragma("clang loop unroll(full)")
#pragma clang diagnostic ignored "-Wpass-failed" /* Unoptimized builds may not unroll. */
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#if ACCUMULATOR_BYTES == 8
typedef double real;
typedef int64_t lane_mask;
typedef uint64_t lane_bits;
#define ACCUMULATOR_DTYPE AFFINE_F64
#else
typedef float real;
typedef int32_t lane_mask;
typedef uint32_t lane_bits;
#define ACCUMULATOR_DTYPE AFFINE_F32
#endif

#define LANES (VECTOR_BYTES / ACCUMULATOR_BYTES)
typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef lane_mask vmask __attribute__((vector_size(VECTOR_BYTES))); /* result of a comparison */
typedef lane_bits vbits __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vhalves __attribute__((vector_size(VECTOR_BYTES / 2)));

#define EACH_2(f, s, i) f(s, i), f(s, (i) + 1)
#define EACH_4(f, s, i) EACH_2(f, s, i), EACH_2(f, s, (i) + 2)
#define EACH_8(f, s, i) EACH_4(f, s, i), EACH_4(f, s, (i) + 4)
#if LANES == 2
#define EACH_LANE(f, s) EACH_2(f, s, 0)
#elif LANES == 4
#define EACH_LANE(f, s) EACH_4(f, s, 0)
#elif LANES == 8
#define EACH_LANE(f, s) EACH_8(f, s, 0)
#else
#define EACH_LANE(f, s) EACH_8(f, s, 0), EACH_8(f, s, 8)
#endif

#define REPEAT_VALUE(value, i) (value)
#define LANE_INDEX(unused, i) (i)

INLINE vec splat(real value)
{
    return (vec){EACH_LANE(REPEAT_VALUE, value)};
}

INLINE vmask make_lane_indices(void)
{
    return (vmask){EACH_LANE(LANE_INDEX, 0)};
}

INLINE vmask make_prefix_mask(int64_t count)
{
    return make_lane_indices() < (lane_mask)affine_min(count, LANES);
}

INLINE vec blend(vmask mask, vec if_set, vec if_clear)
{
    return (vec)((mask & (vmask)if_set) | (~mask & (vmask)if_clear));
}

INLINE vbits get_sign_bits(vec v)
{
    return (vbits)v & (vbits)splat((real)-0.0);
}

INLINE vec abs_vector(vec v)
{
    return (vec)((vbits)v ^ get_sign_bits(v));
}

INLINE vmask is_nan(vec v)
{
    return (vmask)abs_vector(v) > (vmask)splat(INFINITY);
}

INLINE vec load_vector(const void *source)
{
    vec v;
    memcpy(&v, source, sizeof v);
    return v;
}

/* Loads a vector that a tile uses `uses` times. For 2 or 3 uses, `volatile` stops GCC from reloading it for each
 * FMA. */
INLINE vec load_reused(const void *source, int uses)
{
    typedef vec unaligned __attribute__((aligned(1), may_alias));
    if (uses == 2 || uses == 3)
        return *(const volatile unaligned *)source;
    return load_vector(source);
}

INLINE void store_vector(void *destination, vec v)
{
    memcpy(destination, &v, sizeof v);
}

/* The address may be out of bounds, where pointer arithmetic is undefined, so it is computed as an integer. */
INLINE void prefetch(const void *base, int64_t bytes)
{
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)bytes)); // NOLINT(performance-no-int-to-ptr)
}

#if VECTOR_BYTES > 16
#include "cpu/simd/x86.h"
#else
#include "cpu/simd/baseline.h"
#endif

#ifdef __clang__
#define SHUFFLE(a, b, index, s) __builtin_shufflevector(a, b, EACH_LANE(index, s))
#else
#define SHUFFLE(a, b, index, s) __builtin_shuffle(a, b, (vmask){EACH_LANE(index, s)})
#endif
#define FIRST_OF_PAIR(s, i) ((i) & (s) ? LANES + (i) - (s) : (i))
#define SECOND_OF_PAIR(s, i) ((i) & (s) ? LANES + (i) : (i) + (s) % LANES)
#define TRANSPOSE_CASE(s)                                                                                              \
    case s:                                                                                                            \
        *a = SHUFFLE(first, second, FIRST_OF_PAIR, s);                                                                 \
        *b = SHUFFLE(first, second, SECOND_OF_PAIR, s);                                                                \
        break

/* Transposes 2 x 2 blocks whose entries are `group_lanes` lanes wide. With group_lanes = 1, a0 a1 a2 a3 and b0 b1 b2 b3
 * become a0 b0 a2 b2 and a1 b1 a3 b3. */
INLINE void transpose_2x2(vec *a, vec *b, int group_lanes)
{
    const vec first = *a, second = *b;
    switch (group_lanes) {
        TRANSPOSE_CASE(1);
        TRANSPOSE_CASE(2);
        TRANSPOSE_CASE(4);
        TRANSPOSE_CASE(8);
    default:
        break;
    }
}

enum { LANES_LOG2 = LANES == 16 ? 4 : LANES == 8 ? 3 : LANES / 2 };

/* Transposes LANES / group_lanes vectors, treating each group of `group_lanes` lanes as one element. */
INLINE void transpose_vectors(vec *v, int group_lanes)
{
    UNROLLED
    for (int level = 0; level < LANES_LOG2; level++) {
        UNROLLED
        for (int i = 0; i < LANES / group_lanes; i++)
            if (group_lanes << level < LANES && !(i >> level & 1))
                transpose_2x2(&v[i], &v[i + (1 << level)], group_lanes << level);
    }
}

/* Horizontally sums each group of `group_lanes` lanes in `count` vectors. A sum from vector i is stored in the same
 * group of v[i / group_lanes], at lane i % group_lanes. The summation order does not depend on i or `count`. */
INLINE void reduce_lanes(vec *v, int count, int group_lanes)
{
    UNROLLED
    for (int level = 0; level < LANES_LOG2; level++) {
        const int remaining = 1 << level < group_lanes ? (count + (1 << level) - 1) >> level : 0;
        UNROLLED
        for (int i = 0; i < remaining; i += 2) {
            vec a = v[i], b = v[i + 1 < remaining ? i + 1 : i];
            transpose_2x2(&a, &b, 1 << level);
            v[i / 2] = a + b;
        }
    }
}

INLINE real sum_lanes(vec v)
{
    reduce_lanes(&v, 1, LANES);
    return v[0];
}

#endif

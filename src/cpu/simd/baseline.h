/* The primitives of vector.h for NEON, with portable fallbacks. */
#ifndef AFFINE_CPU_SIMD_BASELINE_H
#define AFFINE_CPU_SIMD_BASELINE_H

#ifdef __aarch64__
#include <arm_neon.h>
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

INLINE vec multiply_add(vec a, vec b, vec c)
{
#if defined(__aarch64__) && ACCUMULATOR_BYTES == 8
    return (vec)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
#elif defined(__aarch64__)
    return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
    return a * b + c;
#endif
}

INLINE vec max_keep_nan(vec v, vec lower_bound)
{
    return blend(v < lower_bound, lower_bound, v);
}

INLINE vec square_root(vec v)
{
#if defined(__aarch64__) && ACCUMULATOR_BYTES == 8
    return (vec)vsqrtq_f64((float64x2_t)v);
#elif defined(__aarch64__)
    return (vec)vsqrtq_f32((float32x4_t)v);
#else
    for (int i = 0; i < LANES; i++)
        v[i] = _Generic(v[i], float : sqrtf, double : sqrt)(v[i]);
    return v;
#endif
}

/* The bound changes no valid count. Without it, GCC at -O1 warns that `bytes` could be negative. */
INLINE size_t clamp_byte_count(int64_t bytes)
{
    return (size_t)bytes < VECTOR_BYTES ? (size_t)bytes : VECTOR_BYTES;
}

INLINE vec load_bytes(const void *source, int64_t bytes)
{
    vec v = {0};
    memcpy(&v, source, clamp_byte_count(bytes));
    return v;
}

INLINE void store_bytes(void *destination, vec v, int64_t bytes)
{
    memcpy(destination, &v, clamp_byte_count(bytes));
}

#if ACCUMULATOR_BYTES == 4

INLINE vbits zero_extend_bits(vhalves v)
{
#ifdef __aarch64__
    return (vbits)vmovl_u16((uint16x4_t)v);
#else
    return __builtin_convertvector(v, vbits);
#endif
}

INLINE vhalves truncate_bits(vbits v)
{
    return __builtin_convertvector(v, vhalves);
}

#ifdef __aarch64__

INLINE vec upconvert_f16(vhalves v)
{
    return (vec)vcvt_f32_f16((float16x4_t)v);
}

INLINE vhalves downconvert_f16(vec v)
{
    return (vhalves)vcvt_f16_f32((float32x4_t)v);
}

#else

/* EXPONENT_BIAS_DELTA is the f32 exponent bias minus the f16 one. The ulp of 0.5 in f32 is 2^-24, the smallest f16
 * subnormal, so adding 0.5 to a subnormal f16 value leaves its significand in the low bits of the sum. */
enum { EXPONENT_BIAS_DELTA = (127 - 15) << 23, ONE_HALF_BITS = 0x3F000000 };

INLINE vec upconvert_f16(vhalves v)
{
    const vbits bits = zero_extend_bits(v), abs_value = bits & 0x7FFF;
    const vbits normal =
        (abs_value << 13) + EXPONENT_BIAS_DELTA + ((vbits)((vmask)abs_value >= 0x7C00) & EXPONENT_BIAS_DELTA);
    const vec value = blend((vmask)abs_value < 0x400, (vec)(abs_value | ONE_HALF_BITS) - 0.5F, (vec)normal);
    return (vec)((vbits)value | (bits ^ abs_value) << 16);
}

INLINE vhalves downconvert_f16(vec v)
{
    const vec abs_value = blend(abs_vector(v) < 0x1p16F, abs_vector(v), splat(0x1p16F));
    const vbits normal = ((vbits)abs_value - EXPONENT_BIAS_DELTA + 0xFFF + ((vbits)abs_value >> 13 & 1)) >> 13;
    const vbits bits =
        (vbits)blend(abs_value < 0x1p-14F, (vec)((vbits)(abs_value + 0.5F) ^ ONE_HALF_BITS), (vec)normal);
    return truncate_bits(bits | ((vbits)is_nan(v) & 0x200) | get_sign_bits(v) >> 16);
}

#endif
#endif
#endif

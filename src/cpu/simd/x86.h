/* The primitives of vector.h for AVX2 and AVX-512. */
#ifndef AFFINE_CPU_SIMD_X86_H
#define AFFINE_CPU_SIMD_X86_H

#include <immintrin.h>

#if VECTOR_BYTES == 64
#define REGISTERS 32
#define X86(name) _mm512_##name
typedef __m512i x86_bits;
typedef __m256i x86_halves;
#else
#define REGISTERS 16
#define X86(name) _mm256_##name
typedef __m256i x86_bits;
typedef __m128i x86_halves;
#endif

#if ACCUMULATOR_BYTES == 8
#define X86_REAL(name) X86(name##_pd)
#else
#define X86_REAL(name) X86(name##_ps)
#endif

INLINE vec multiply_add(vec a, vec b, vec c)
{
    return X86_REAL(fmadd)(a, b, c);
}

/* vmaxps and vmaxpd return their second operand if either is NaN. */
INLINE vec max_keep_nan(vec v, vec lower_bound)
{
    return X86_REAL(max)(lower_bound, v);
}

INLINE vec square_root(vec v)
{
    return X86_REAL(sqrt)(v);
}

INLINE vec broadcast_bytes(const void *source, int bytes)
{
    long long low;
    memcpy(&low, source, sizeof low);
#if VECTOR_BYTES == 64
    if (bytes == 32)
        return (vec)_mm512_broadcast_i64x4(_mm256_loadu_si256(source));
    return bytes == 8 ? (vec)_mm512_set1_epi64(low) : (vec)_mm512_broadcast_i32x4(_mm_loadu_si128(source));
#else
    return bytes == 8 ? (vec)_mm256_set1_epi64x(low) : (vec)_mm256_broadcastsi128_si256(_mm_loadu_si128(source));
#endif
}

#if VECTOR_BYTES == 64

INLINE __mmask32 make_byte_mask(int64_t bytes)
{
    return (__mmask32)((UINT64_C(1) << (bytes >> 1)) - 1);
}

INLINE vec load_bytes(const void *source, int64_t bytes)
{
    return (vec)_mm512_maskz_loadu_epi16(make_byte_mask(bytes), source);
}

INLINE void store_bytes(void *destination, vec v, int64_t bytes)
{
    _mm512_mask_storeu_epi16(destination, make_byte_mask(bytes), (x86_bits)v);
}

#else

/* AVX2 masks have 32-bit granularity, so a trailing 16-bit element is handled separately. */
INLINE x86_bits make_byte_mask(int64_t bytes)
{
    return _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(bytes >> 2)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

INLINE vec load_bytes(const void *source, int64_t bytes)
{
    const x86_bits mask = make_byte_mask(bytes), full = _mm256_maskload_epi32(source, mask);
    if (!(bytes & 2))
        return (vec)full;
    uint16_t last;
    memcpy(&last, (const char *)source + bytes - 2, sizeof last);
    return (vec)(full | ((make_byte_mask(bytes + 2) ^ mask) & _mm256_set1_epi32(last)));
}

/* A masked store is microcoded on AMD CPUs before Zen 4, and slower than these four. */
INLINE void store_bytes(void *destination, vec v, int64_t bytes)
{
    char *next = destination;
    __m128i rest = _mm256_castsi256_si128((x86_bits)v);
    if (bytes & 16) {
        memcpy(next, &rest, 16);
        rest = _mm256_extracti128_si256((x86_bits)v, 1);
        next += 16;
    }
    if (bytes & 8) {
        _mm_storel_epi64((void *)next, rest);
        rest = _mm_srli_si128(rest, 8);
        next += 8;
    }
    if (bytes & 4) {
        memcpy(next, &(int){_mm_cvtsi128_si32(rest)}, 4);
        rest = _mm_srli_si128(rest, 4);
        next += 4;
    }
    if (bytes & 2)
        memcpy(next, &(int){_mm_cvtsi128_si32(rest)}, 2);
}

#endif

#if ACCUMULATOR_BYTES == 4

INLINE vbits zero_extend_bits(vhalves v)
{
    return (vbits)X86(cvtepu16_epi32)((x86_halves)v);
}

INLINE vhalves truncate_bits(vbits v)
{
#if VECTOR_BYTES == 64
    return (vhalves)_mm512_cvtepi32_epi16((x86_bits)v);
#else
    return (vhalves)_mm_packus_epi32(_mm256_castsi256_si128((x86_bits)v), _mm256_extracti128_si256((x86_bits)v, 1));
#endif
}

INLINE vec upconvert_f16(vhalves v)
{
    return X86(cvtph_ps)((x86_halves)v);
}

INLINE vhalves downconvert_f16(vec v)
{
    return (vhalves)X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
}

#endif
#endif

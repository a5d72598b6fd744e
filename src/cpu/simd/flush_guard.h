/* Detects operands on which the bf16 dot-product instruction could flush a value to zero.
 *
 * vdpbf16ps reads subnormal inputs, and writes subnormal sums, as 0. Let a and b be the smallest exponents among the
 * nonzero elements of x and of w. Every product and every sum is a multiple of 2^(a - 7 + b - 7), so nothing is flushed
 * if no element is subnormal and a + b >= -112. Other tiles take the microkernels' `use_fma` path. Both paths give the
 * same bits wherever nothing is flushed, so results do not depend on which outputs share a tile or a task.
 *
 * An element's key is -2 times its bit pattern, modulo 2^16: 0 for a zero, and otherwise larger for a smaller
 * magnitude. With K_PACK = 1 nothing is flushed, and these functions compile to nothing. */
#ifndef AFFINE_CPU_SIMD_FLUSH_GUARD_H
#define AFFINE_CPU_SIMD_FLUSH_GUARD_H

#include "cpu/simd/operand.h"

typedef uint16_t vkeys __attribute__((vector_size(VECTOR_BYTES)));

#if K_PACK == 2

INLINE vkeys max_keys(vkeys a, vkeys b)
{
    return (vkeys)X86(max_epu16)((x86_bits)a, (x86_bits)b);
}

/* In assembly, because compilers split a constant multiplication in two and reassociate the maxima, which spills the
 * largest register tiles. */
INLINE void track_keys(vkeys *keys, vec elements)
{
    static const vbits factor = {EACH_LANE(REPEAT_VALUE, 0xFFFEFFFE)};
    __asm__("vpmullw %2, %1, %1\n\tvpmaxuw %1, %0, %0" : "+v"(*keys), "+v"(elements) : "m"(factor));
}

static vkeys scan_keys(affine_matrix matrix)
{
    vkeys even = {0}, odd = {0}; /* two dependency chains */
    for (int64_t i = 0; i < matrix.rows; i++) {
        const void *row = affine_get_element_address(matrix.data, PACKED_DTYPE, i * matrix.row_stride);
        int64_t k = 0;
        for (; k + 2 * VECTOR_ELEMENTS <= matrix.columns; k += 2 * VECTOR_ELEMENTS) {
            track_keys(&even, load_k_major(PACKED_DTYPE, row, k, VECTOR_ELEMENTS));
            track_keys(&odd, load_k_major(PACKED_DTYPE, row, k + VECTOR_ELEMENTS, VECTOR_ELEMENTS));
        }
        for (; k < matrix.columns; k += VECTOR_ELEMENTS)
            track_keys(&even, load_k_major(PACKED_DTYPE, row, k, matrix.columns - k));
    }
    return max_keys(even, odd);
}

/* Given the keys of one operand, returns the largest safe key of the other. */
INLINE uint16_t get_key_limit(vkeys keys)
{
    enum { KEY_MODULUS = 1 << 16, EXPONENT_SHIFT = 8, MIN_BIASED_EXPONENT_SUM = 2 * 127 - 112 };
    UNROLLED
    for (int level = 0; level < LANES_LOG2; level++) {
        vec a = (vec)keys, b = a;
        transpose_2x2(&a, &b, 1 << level);
        keys = max_keys((vkeys)a, (vkeys)b);
    }
    const int64_t biased_exponent = (KEY_MODULUS - affine_max(keys[0], keys[1])) >> EXPONENT_SHIFT;
    if (biased_exponent == 0) /* A subnormal is safe only against zeros. */
        return 0;
    return (uint16_t)(KEY_MODULUS - (affine_max(MIN_BIASED_EXPONENT_SUM - biased_exponent, 1) << EXPONENT_SHIFT));
}

INLINE bool exceeds_key_limit(vkeys keys, uint16_t limit)
{
#if VECTOR_BYTES == 64
    return _mm512_cmpgt_epu16_mask((x86_bits)keys, _mm512_set1_epi16((short)limit)) != 0;
#else
    return _mm256_movemask_epi8((x86_bits)(keys > limit)) != 0;
#endif
}

#else

INLINE void track_keys(vkeys *keys, vec elements)
{
    (void)keys, (void)elements;
}

INLINE vkeys scan_keys(affine_matrix matrix)
{
    (void)matrix;
    return (vkeys){0};
}

INLINE uint16_t get_key_limit(vkeys keys)
{
    (void)keys;
    return 0;
}

INLINE bool exceeds_key_limit(vkeys keys, uint16_t limit)
{
    (void)keys, (void)limit;
    return false;
}

#endif
#endif

/* Unaligned vector loads and stores with dtype conversion. `count` is the number of elements remaining in the row: at
 * most LANES are accessed, and lanes beyond `count` load as 0. */
#ifndef AFFINE_CPU_SIMD_ELEMENTS_H
#define AFFINE_CPU_SIMD_ELEMENTS_H

#include "cpu/simd/vector.h"

/* Validation and the kernels' capabilities admit only the dtypes below. A new dtype that bypassed them would be read as
 * another, with wrong results and out-of-bounds accesses, so every dispatch traps on it. */
#define FAIL_UNKNOWN_DTYPE() __builtin_trap()

/* Calls function(dtype, ...) with a compile-time constant `dtype`, which specializes the function for each dtype. */
#if ACCUMULATOR_BYTES == 8
#define WITH_DTYPE(dtype, function, ...)                                                                               \
    ((dtype) == AFFINE_F64 ? function(AFFINE_F64, __VA_ARGS__) : FAIL_UNKNOWN_DTYPE())
#else
#define WITH_DTYPE(dtype, function, ...)                                                                               \
    ((dtype) == AFFINE_F32    ? function(AFFINE_F32, __VA_ARGS__)                                                      \
     : (dtype) == AFFINE_F16  ? function(AFFINE_F16, __VA_ARGS__)                                                      \
     : (dtype) == AFFINE_BF16 ? function(AFFINE_BF16, __VA_ARGS__)                                                     \
                              : FAIL_UNKNOWN_DTYPE())
#endif

/* Calls function(..., index, count) for each vector of a row. `count` is the constant LANES except in the tail. */
#define FOR_EACH_VECTOR(length, function, ...)                                                                         \
    do {                                                                                                               \
        const int64_t each_length = (length);                                                                          \
        int64_t each_index = 0;                                                                                        \
        for (; each_index + LANES <= each_length; each_index += LANES)                                                 \
            function(__VA_ARGS__, each_index, LANES);                                                                  \
        if (each_index < each_length)                                                                                  \
            function(__VA_ARGS__, each_index, each_length - each_index);                                               \
    } while (0)

INLINE void *get_row(affine_matrix matrix, int64_t row)
{
    return affine_get_element_address(matrix.data, matrix.dtype, row * matrix.row_stride);
}

#if ACCUMULATOR_BYTES == 4

typedef union {
    vec full;
    vhalves low;
} vsplit;

INLINE vhalves load_halves(const void *source, int64_t count)
{
    if (count < LANES)
        return (vsplit){.full = load_bytes(source, 2 * count)}.low;
    vhalves v;
    memcpy(&v, source, sizeof v);
    return v;
}

INLINE void store_halves(void *destination, vhalves v, int64_t count)
{
    if (count < LANES)
        store_bytes(destination, (vsplit){.low = v}.full, 2 * count);
    else
        memcpy(destination, &v, sizeof v);
}

INLINE vec upconvert(affine_dtype dtype, vhalves v)
{
    if (dtype == AFFINE_F16)
        return upconvert_f16(v);
    if (dtype != AFFINE_BF16)
        FAIL_UNKNOWN_DTYPE();
    return (vec)(zero_extend_bits(v) << 16);
}

/* Rounds to nearest even. */
INLINE vhalves downconvert(affine_dtype dtype, vec v)
{
    if (dtype == AFFINE_F16)
        return downconvert_f16(v);
    if (dtype != AFFINE_BF16)
        FAIL_UNKNOWN_DTYPE();
#if defined(__AVX512BF16__) && VECTOR_BYTES == 64
    enum { SUBNORMAL = 0x20 }; /* vfpclassps category; vcvtneps2bf16 would flush these to zero */
    if (!_mm512_fpclass_ps_mask(v, SUBNORMAL))
        return (vhalves)_mm512_cvtneps_pbh(v);
#endif
    const vbits bits = (vbits)v, rounded = bits + 0x7FFF + (bits >> 16 & 1);
    return truncate_bits((vbits)blend(is_nan(v), (vec)(bits | 0x400000), (vec)rounded) >> 16);
}

#endif

/* The accumulator dtype of `dtype` must be ACCUMULATOR_DTYPE. */
INLINE vec load(affine_dtype dtype, const void *row, int64_t index, int64_t count)
{
#if ACCUMULATOR_BYTES == 4
    if (dtype != AFFINE_F32)
        return upconvert(dtype, load_halves((const char *)row + 2 * index, count));
#endif
    (void)dtype;
    const char *source = (const char *)row + ACCUMULATOR_BYTES * index;
    return count < LANES ? load_bytes(source, ACCUMULATOR_BYTES * count) : load_vector(source);
}

INLINE void store(affine_dtype dtype, void *row, int64_t index, int64_t count, vec v)
{
#if ACCUMULATOR_BYTES == 4
    if (dtype != AFFINE_F32) {
        store_halves((char *)row + 2 * index, downconvert(dtype, v), count);
        return;
    }
#endif
    (void)dtype;
    char *destination = (char *)row + ACCUMULATOR_BYTES * index;
    if (count < LANES)
        store_bytes(destination, v, ACCUMULATOR_BYTES * count);
    else
        store_vector(destination, v);
}

#endif

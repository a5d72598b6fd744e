/* Dtype properties, scalar loads and stores, and the matrix view. */
#ifndef AFFINE_CORE_DTYPE_H
#define AFFINE_CORE_DTYPE_H

#include "core/base.h"

AFFINE_BEGIN_C

/* The table of floating-point dtypes. The smallest normal number is 2^min_exponent.
 * X(enumerator, name, bits, accumulator dtype, safetensors name, fraction_bits, min_exponent) */
#define AFFINE_DTYPES(X)                                                                                               \
    X(AFFINE_F32, "f32", 32, AFFINE_F32, "F32", 23, -126)                                                              \
    X(AFFINE_F16, "f16", 16, AFFINE_F32, "F16", 10, -14)                                                               \
    X(AFFINE_BF16, "bf16", 16, AFFINE_F32, "BF16", 7, -126)                                                            \
    X(AFFINE_F64, "f64", 64, AFFINE_F64, "F64", 52, -1022)

/* Two columns of the table as integers with 4 bits per dtype, so that a lookup is a shift, on the host or a GPU. */
#define AFFINE_PACK_SIZE(dtype, name, bits, ...) | (bits) / 8U << 4 * (dtype)
#define AFFINE_PACK_ACCUMULATOR(dtype, name, bits, accumulator, ...) | (unsigned)(accumulator) << 4 * (dtype)
#define AFFINE_CHECK_PACKING(dtype, name, bits, ...)                                                                   \
    static_assert((dtype) < 8 && (bits) % 8 == 0 && (bits) / 8 < 16, name " must fit the packed columns");
AFFINE_DTYPES(AFFINE_CHECK_PACKING)

AFFINE_INLINE bool affine_is_16_bit(affine_dtype dtype)
{
    return dtype == AFFINE_F16 || dtype == AFFINE_BF16;
}

AFFINE_INLINE bool affine_is_integer_dtype(affine_dtype dtype)
{
    return dtype == AFFINE_I32 || dtype == AFFINE_I64;
}

/* Returns the size of `count` elements of a valid dtype. */
AFFINE_INLINE int64_t affine_get_size_bytes(affine_dtype dtype, int64_t count)
{
    return count * ((4U << 4 * AFFINE_I32 | 8U << 4 * AFFINE_I64 AFFINE_DTYPES(AFFINE_PACK_SIZE)) >> 4 * dtype & 15);
}

/* Returns the dtype in which dot products of `dtype` are accumulated. */
AFFINE_INLINE affine_dtype affine_get_accumulator_dtype(affine_dtype dtype)
{
    return (affine_dtype)((0 AFFINE_DTYPES(AFFINE_PACK_ACCUMULATOR)) >> 4 * dtype & 15);
}

/* Returns "F32", "BF16" and so on, or NULL for an unknown dtype. */
const char *affine_get_safetensors_name(affine_dtype dtype);
/* Returns whether a floating-point dtype has this safetensors name, and if so stores it. */
bool affine_find_safetensors_dtype(const char *name, affine_dtype *dtype);
/* The default case of a dispatch on dtype: reports that `operation` has no code for it. */
affine_status affine_fail_unsupported_dtype(const char *operation, affine_dtype dtype);

/* Returns the address of element `index`. Discards const, as strchr does. */
AFFINE_INLINE void *affine_get_element_address(const void *data, affine_dtype dtype, int64_t index)
{
    return (char *)data + affine_get_size_bytes(dtype, index);
}

/* Loads element `index` from host memory, without rounding. The memory may be unaligned. */
double affine_load(const void *data, affine_dtype dtype, int64_t index);
/* Stores element `index`, rounding once to nearest even. Preserves NaN. An integer dtype must hold the value. */
void affine_store(void *data, affine_dtype dtype, int64_t index, double value);
/* Returns half a ULP of `dtype` at the finite `value`: the maximum rounding error of affine_store. */
double affine_get_rounding_error(affine_dtype dtype, double value);

/* Rejects an invalid dtype and an integer one. */
affine_status affine_check_dtype(const char *name, affine_dtype dtype);
/* Rejects an invalid dtype, and a conversion to or from an integer one. */
affine_status affine_check_conversion(affine_dtype source, affine_dtype destination);
affine_status affine_check_activation(affine_activation activation);

/* A row-major matrix view. `row_stride` is the leading dimension, in elements. */
typedef struct {
    void *data;
    affine_dtype dtype;
    int64_t rows, columns, row_stride;
} affine_matrix;

AFFINE_INLINE bool affine_is_empty(affine_matrix matrix)
{
    return matrix.rows == 0 || matrix.columns == 0;
}

/* Returns the rows x columns submatrix at (row, column), clipped to the bounds of `matrix`. */
AFFINE_INLINE affine_matrix affine_get_submatrix(affine_matrix matrix, int64_t row, int64_t column, int64_t rows,
                                                 int64_t columns)
{
    matrix.data = affine_get_element_address(matrix.data, matrix.dtype, row * matrix.row_stride + column);
    matrix.rows = affine_min(rows, matrix.rows - row);
    matrix.columns = affine_min(columns, matrix.columns - column);
    return matrix;
}

AFFINE_END_C
#endif

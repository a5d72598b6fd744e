/* Decodes the codes of core/quantized.h. A vector holds one word from each of LANES rows: one `part` of a tile. */
#ifndef AFFINE_CPU_SIMD_QUANTIZED_CODES_H
#define AFFINE_CPU_SIMD_QUANTIZED_CODES_H

#include "cpu/quantized_simd.h"
#include "cpu/simd/integer.h"

enum { TILE_PARTS = AFFINE_TILE_ROWS / LANES, PLANE_BYTES = 256 };

/* Calls function(format, ...) with a compile-time constant `format`, for which affine_has_byte_values holds. */
#define WITH_BYTE_FORMAT(format, function, ...)                                                                        \
    ((format) == AFFINE_WEIGHT_INT4     ? function(AFFINE_WEIGHT_INT4, __VA_ARGS__)                                    \
     : (format) == AFFINE_WEIGHT_INT8   ? function(AFFINE_WEIGHT_INT8, __VA_ARGS__)                                    \
     : (format) == AFFINE_WEIGHT_INT5   ? function(AFFINE_WEIGHT_INT5, __VA_ARGS__)                                    \
     : (format) == AFFINE_WEIGHT_INT6   ? function(AFFINE_WEIGHT_INT6, __VA_ARGS__)                                    \
     : (format) == AFFINE_WEIGHT_FP4    ? function(AFFINE_WEIGHT_FP4, __VA_ARGS__)                                     \
     : (format) == AFFINE_WEIGHT_IQ4_NL ? function(AFFINE_WEIGHT_IQ4_NL, __VA_ARGS__)                                  \
                                        : __builtin_trap())

/* The same for any format. NF4 also stands for BNB_FP4, which differs only in its table. */
#define WITH_FORMAT(format, function, ...)                                                                             \
    ((format) == AFFINE_WEIGHT_FP8 ? function(AFFINE_WEIGHT_FP8, __VA_ARGS__)                                          \
     : has_float_table(format)     ? function(AFFINE_WEIGHT_NF4, __VA_ARGS__)                                          \
                                   : WITH_BYTE_FORMAT(format, function, __VA_ARGS__))

INLINE bool has_float_table(affine_weight_format format)
{
    return format == AFFINE_WEIGHT_NF4 || format == AFFINE_WEIGHT_BNB_FP4;
}

/* Returns the bits of a format's byte values. */
INLINE int get_value_bits(affine_weight_format format)
{
    return format == AFFINE_WEIGHT_FP4 ? 5 : format == AFFINE_WEIGHT_IQ4_NL ? 8 : affine_get_code_bits(format);
}

/* Returns the middle of the range of a format's byte values, which for a table format represents 0. */
INLINE int get_center(affine_weight_format format)
{
    return affine_has_byte_values(format) ? 1 << (get_value_bits(format) - 1) : 0;
}

/* Returns the ratio of a code's value to its decoded value. */
INLINE float get_value_unit(affine_weight_format format)
{
    return format == AFFINE_WEIGHT_FP8 ? 256 : format == AFFINE_WEIGHT_FP4 ? 0.5F : 1;
}

typedef struct {
    vbits bytes;
    float_table floats;
} code_tables;

/* Sets the table that `format` needs, if any. */
INLINE void initialize_code_tables(affine_weight_format format, code_tables *tables)
{
    if (!affine_is_table_format(format))
        return;
    const float *values = affine_get_code_table(format);
    if (has_float_table(format)) {
        tables->floats = make_float_table(values);
        return;
    }
    uint8_t bytes[16];
    for (int i = 0; i < 16; i++)
        bytes[i] = (uint8_t)((int)(values[i] / get_value_unit(format)) + get_center(format));
    tables->bytes = load_byte_table(bytes);
}

/* Loads word `index` of each row from a plane that is indexed [row / 8][word_count][row % 8]. */
INLINE vbits load_words(const char *plane, int word_count, int index, int part)
{
    const size_t row = (size_t)(unsigned)part * LANES;
    const char *source = plane + row / 8 * word_count * 32 + row % 8 * 4 + index * 32;
#if VECTOR_BYTES == 64
    return (vbits)_mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)source)),
                                     _mm256_loadu_si256((const void *)(source + word_count * 32)), 1);
#else
    return (vbits)load_vector(source);
#endif
}

/* Returns word `t` of a half block with a byte per weight: its byte value if the format has those, or else its code. */
INLINE vbits decode_bytes(affine_weight_format format, const code_tables *tables, const char *block, int part, int half,
                          int t)
{
    const int bits = affine_get_code_bits(format);
    if (bits == 8)
        return load_words(block + half * PLANE_BYTES, 4, t, part);
    const vbits nibbles = load_words(block, 4, t, part) >> 4 * half & 0x0F0F0F0F;
    if (affine_is_table_format(format))
        return has_float_table(format) ? nibbles : look_up_bytes(tables->bytes, nibbles);
    if (bits == 4)
        return nibbles;
    const int high_bits = bits - 4, shift = 4 - 4 * half - t * high_bits % 4;
    const vbits high = load_words(block + PLANE_BYTES, high_bits, t * high_bits / 4, part);
    return nibbles | ((shift >= 0 ? high << shift : high >> -shift) & (bits == 5 ? 0x10101010 : 0x30303030));
}

/* Takes E4M3 codes in the high bytes of 16-bit lanes with zero low bytes, and returns f16 values 256 times smaller. */
INLINE vbits convert_e4m3_to_f16(vbits codes)
{
    /* The shift copies the sign to bit 14. The addition flips that bit for NaN alone, whose other bits are all set. */
    const vushorts shifted = (vushorts)((vshorts)codes >> 1);
    return (vbits)(shifted ^ ((shifted + 0x80) & 0x4000));
}

#endif

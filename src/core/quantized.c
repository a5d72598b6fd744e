#include "core/quantized.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Appends a plane of `row_bytes` per row to the tile, and returns its offset, or 0 if it is absent. */
static int64_t add_plane(affine_quantized_layout *layout, bool is_present, int64_t row_bytes)
{
    if (!is_present)
        return 0;
    layout->tile_bytes += AFFINE_TILE_ROWS * row_bytes;
    return layout->tile_bytes - AFFINE_TILE_ROWS * row_bytes;
}

static int64_t count_super_groups(int64_t columns)
{
    return affine_ceil_div(columns, AFFINE_SUPER_GROUP_SIZE);
}

affine_quantized_matrix affine_make_quantized_matrix(const void *data, affine_quantization quantization, int64_t rows,
                                                     int64_t columns)
{
    affine_quantized_layout layout = {.block_count = affine_ceil_div(columns, AFFINE_BLOCK_COLUMNS),
                                      .group_count = affine_ceil_div(columns, quantization.group_size)};
    const int64_t scale_bytes = layout.group_count * affine_get_scale_bytes(quantization.scale_type);
    const bool has_super_scales = quantization.scale_type == AFFINE_SCALE_I8;
    layout.tile_bytes = layout.block_count * affine_get_block_bytes(quantization.format);
    layout.scales = add_plane(&layout, true, scale_bytes);
    layout.zero_points = add_plane(&layout, quantization.has_zero_points, layout.group_count);
    layout.offsets = add_plane(&layout, quantization.has_offsets, scale_bytes);
    layout.super_scales = add_plane(&layout, has_super_scales, 2 * count_super_groups(columns));
    layout.super_offsets =
        add_plane(&layout, has_super_scales && quantization.has_offsets, 2 * count_super_groups(columns));
    layout.row_scales = add_plane(&layout, quantization.scale_type == AFFINE_SCALE_E4M3, sizeof(float));
    /* Tiles start on a 32-byte boundary: a sector of a GPU, and an AVX2 vector. */
    layout.tile_bytes = affine_round_up(layout.tile_bytes, 32);
    layout.matrix_bytes = affine_ceil_div(rows, AFFINE_TILE_ROWS) * layout.tile_bytes;
    if (quantization.has_order) {
        layout.order = layout.matrix_bytes;
        layout.matrix_bytes += layout.block_count * AFFINE_BLOCK_COLUMNS * (int64_t)sizeof(int32_t);
    }
    return (affine_quantized_matrix){(void *)data, rows, columns, quantization, layout};
}

const float *affine_get_code_table(affine_weight_format format)
{
    static const float tables[][16] = {
        [AFFINE_WEIGHT_FP4] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6},
        [AFFINE_WEIGHT_NF4] = {-1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                               -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0,
                               0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F, 0.33791524171829224F,
                               0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1},
        [AFFINE_WEIGHT_BNB_FP4] = {0, 0.0625F / 12, 8.0F / 12, 1, 4.0F / 12, 0.5F, 2.0F / 12, 0.25F, 0, -0.0625F / 12,
                                   -8.0F / 12, -1, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F},
        [AFFINE_WEIGHT_IQ4_NL] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    };
    return tables[format];
}

/* Moves the bits into an f32's place, without a branch, so that a loop of it vectorizes. Subnormal codes are
 * normalized by subtraction, which is exact whether or not the FPU flushes subnormal numbers. */
static inline float convert_e4m3(uint8_t code)
{
    const uint32_t magnitude = code & 0x7FU, is_subnormal = magnitude < 8;
    uint32_t bits = (magnitude << 20) + ((120 + is_subnormal) << 23), subtrahend_bits = -is_subnormal & 121U << 23;
    float value, subtrahend;
    memcpy(&value, &bits, sizeof value);
    memcpy(&subtrahend, &subtrahend_bits, sizeof subtrahend);
    value -= subtrahend;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits & 0x7FFFFFFF) | (uint32_t)(code >> 7) << 31 | (-(uint32_t)(magnitude == 0x7F) & 0x7FC00000);
    memcpy(&value, &bits, sizeof value);
    return value;
}

float affine_decode_e4m3(uint8_t code)
{
    return convert_e4m3(code);
}

uint8_t affine_encode_e4m3(float value)
{
    const int sign = signbit(value) ? 0x80 : 0;
    if (isnan(value))
        return (uint8_t)(sign | 0x7F);
    const float magnitude = fminf(fabsf(value), 448);
    const int exponent = magnitude < 0x1p-6F ? -6 : ilogbf(magnitude);
    /* A fraction that rounds up to 16 carries into the exponent. */
    return (uint8_t)(sign | ((exponent + 6) * 8 + (int)rintf(ldexpf(magnitude, 3 - exponent))));
}

affine_status affine_quantized_row_create(const affine_quantized_matrix *matrix, affine_quantized_row *row)
{
    const size_t group_count = (size_t)matrix->layout.group_count;
    const size_t super_count = (size_t)count_super_groups(matrix->columns);
    const size_t byte_count = (size_t)matrix->layout.block_count * AFFINE_BLOCK_COLUMNS + group_count;
    float *values = calloc(2 * (group_count + super_count) * sizeof(float) + byte_count + 1, 1);
    *row = (affine_quantized_row){.scales = values, .row_scale = 1};
    if (!values)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a row of %" PRId64 " codes", matrix->columns);
    row->offsets = row->scales + group_count;
    row->super_scales = row->offsets + group_count;
    row->super_offsets = row->super_scales + super_count;
    row->zero_points = (uint8_t *)(row->super_offsets + super_count);
    row->codes = row->zero_points + group_count;
    return AFFINE_OK;
}

void affine_quantized_row_destroy(affine_quantized_row *row)
{
    free(row->scales);
    *row = (affine_quantized_row){0};
}

typedef uint8_t byte_vector __attribute__((vector_size(16)));
typedef uint32_t word_vector __attribute__((vector_size(16)));
typedef uint64_t half_vector __attribute__((vector_size(16)));

/* Returns the word for each t < 4 of 16 consecutive codes. */
static inline word_vector gather_codes(const uint8_t *codes)
{
    uint64_t halves[2];
    memcpy(halves, codes, sizeof halves);
    const byte_vector low = (byte_vector)(half_vector){halves[0], 0}, high = (byte_vector)(half_vector){halves[1], 0};
#ifdef __clang__
    return (word_vector)__builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
#else
    return (word_vector)__builtin_shuffle(low, high,
                                          (byte_vector){0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23});
#endif
}

static void scatter_codes(uint8_t *codes, int t, uint32_t word)
{
    codes += 2 * (ptrdiff_t)t;
    codes[0] = (uint8_t)word;
    codes[8] = (uint8_t)(word >> 8);
    codes[1] = (uint8_t)(word >> 16);
    codes[9] = (uint8_t)(word >> 24);
}

enum { PLANE_WORDS = 64, LOW_NIBBLES = 0x0F0F0F0F };

static int get_word_index(int row, int t)
{
    return row / 8 * 32 + t * 8 + row % 8;
}

/* The word that holds the bits above the fourth, of which a code has `high_bits`. */
static int get_high_word_index(int row, int t, int high_bits)
{
    return PLANE_WORDS + (row / 8 * high_bits + t * high_bits / 4) * 8 + row % 8;
}

static inline void pack_block(uint32_t *words, int row, int bits, const uint8_t *codes)
{
    const word_vector first = gather_codes(codes), second = gather_codes(codes + 16);
    const word_vector low = bits == 8 ? first : (first & LOW_NIBBLES) | (second & LOW_NIBBLES) << 4;
    const word_vector high = (first >> 4 & LOW_NIBBLES) | (second & ~(uint32_t)LOW_NIBBLES);
    for (int t = 0; t < 4; t++) {
        words[get_word_index(row, t)] = low[t];
        if (bits == 8)
            words[PLANE_WORDS + get_word_index(row, t)] = second[t];
    }
    if (bits == 5)
        words[get_high_word_index(row, 0, 1)] = high[0] | high[1] << 1 | high[2] << 2 | high[3] << 3;
    for (int t = 0; bits == 6 && t < 4; t += 2)
        words[get_high_word_index(row, t, 2)] = high[t] | high[t + 1] << 2;
}

static inline void pack_blocks(uint32_t *words, int row, int bits, int64_t block_count, const uint8_t *codes)
{
    for (int64_t block = 0; block < block_count; block++)
        pack_block(words + block * bits * (PLANE_WORDS / 4), row, bits, codes + block * AFFINE_BLOCK_COLUMNS);
}

static void unpack_block(const uint32_t *words, int row, int bits, uint8_t *codes)
{
    for (int t = 0; t < 4; t++) {
        const uint32_t word = words[get_word_index(row, t)];
        uint32_t first = bits == 8 ? word : word & LOW_NIBBLES;
        uint32_t second = bits == 8 ? words[PLANE_WORDS + get_word_index(row, t)] : word >> 4 & LOW_NIBBLES;
        if (bits == 5 || bits == 6) {
            const uint32_t high_word = words[get_high_word_index(row, t, bits - 4)] >> t * (bits - 4) % 4;
            const uint32_t mask = bits == 5 ? 0x10101010 : 0x30303030;
            first |= high_word << 4 & mask;
            second |= high_word & mask;
        }
        scatter_codes(codes, t, first);
        scatter_codes(codes + 16, t, second);
    }
}

/* Scales are nearly always normal numbers that their type holds exactly. Their conversion then only moves bits, which
 * is many times faster than the general one. */
typedef struct {
    int bits, fraction_bits;
    uint32_t bias_difference;              /* from f32's exponent, shifted into place */
    uint32_t min_magnitude, max_magnitude; /* the codes of the normal numbers */
} float_format;

static const float_format f16_format = {16, 10, 112U << 23, 0x0400, 0x7BFF}, bf16_format = {16, 7, 0, 0, 0x7FFF},
                          e4m3_format = {8, 3, 120U << 23, 0x08, 0x7E};

static inline bool encode_normal(float value, float_format format, uint16_t *code)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    const int shift = 23 - format.fraction_bits;
    const uint32_t magnitude = ((bits & 0x7FFFFFFF) - format.bias_difference) >> shift;
    *code = (uint16_t)(bits >> 31 << (format.bits - 1) | magnitude);
    return bits << (32 - shift) == 0 && magnitude >= format.min_magnitude && magnitude <= format.max_magnitude;
}

static inline bool decode_normal(uint32_t code, float_format format, float *value)
{
    const uint32_t magnitude = code & ((1U << (format.bits - 1)) - 1);
    const uint32_t bits =
        code >> (format.bits - 1) << 31 | ((magnitude << (23 - format.fraction_bits)) + format.bias_difference);
    memcpy(value, &bits, sizeof bits);
    return magnitude >= format.min_magnitude && magnitude <= format.max_magnitude;
}

static inline void store_scale(uint8_t *element, affine_scale_type type, float value)
{
    uint16_t code;
    if (type == AFFINE_SCALE_I8)
        *element = (uint8_t)(int8_t)value;
    else if (type == AFFINE_SCALE_E4M3)
        *element = encode_normal(value, e4m3_format, &code) ? (uint8_t)code : affine_encode_e4m3(value);
    else if (type == AFFINE_SCALE_F32)
        memcpy(element, &value, sizeof value);
    else if (type == AFFINE_SCALE_F16 ? encode_normal(value, f16_format, &code)
                                      : encode_normal(value, bf16_format, &code))
        memcpy(element, &code, sizeof code);
    else
        affine_store(element, (affine_dtype)type, 0, value);
}

static inline float load_scale(const uint8_t *element, affine_scale_type type)
{
    float value;
    uint16_t code;
    if (type == AFFINE_SCALE_I8)
        return (int8_t)*element;
    if (type == AFFINE_SCALE_E4M3)
        return convert_e4m3(*element);
    if (type == AFFINE_SCALE_F32) {
        memcpy(&value, element, sizeof value);
        return value;
    }
    memcpy(&code, element, sizeof code);
    if (type == AFFINE_SCALE_F16 ? decode_normal(code, f16_format, &value) : decode_normal(code, bf16_format, &value))
        return value;
    return (float)affine_load(element, (affine_dtype)type, 0);
}

void affine_load_scales(const void *data, int64_t stride_bytes, affine_scale_type type, int64_t count, float *values)
{
    for (int64_t i = 0; i < count; i++)
        values[i] = load_scale((const uint8_t *)data + i * stride_bytes, type);
}

static void store_scales(void *data, int64_t stride_bytes, affine_scale_type type, int64_t count, const float *values)
{
    for (int64_t i = 0; i < count; i++)
        store_scale((uint8_t *)data + i * stride_bytes, type, values[i]);
}

bool affine_are_scales_exact(const float *values, int64_t count, affine_scale_type type)
{
    for (int64_t i = 0; i < count; i++) {
        uint8_t element[sizeof(float)];
        store_scale(element, type, values[i]);
        if (load_scale(element, type) != values[i])
            return false;
    }
    return true;
}

/* Copies the row's scales, offsets and zero points to the tile if `is_packing`, and otherwise from it. */
static void copy_parameters(const affine_quantized_matrix *matrix, char *tile, int tile_row, affine_quantized_row *row,
                            bool is_packing)
{
    const affine_quantized_layout *layout = &matrix->layout;
    const int64_t super_count = count_super_groups(matrix->columns);
    const struct {
        int64_t offset, count;
        affine_scale_type type;
        float *values;
    } planes[] = {
        {layout->scales, layout->group_count, matrix->quantization.scale_type, row->scales},
        {layout->offsets, layout->group_count, matrix->quantization.scale_type, row->offsets},
        {layout->super_scales, super_count, AFFINE_SCALE_F16, row->super_scales},
        {layout->super_offsets, super_count, AFFINE_SCALE_F16, row->super_offsets},
        {layout->row_scales, 1, AFFINE_SCALE_F32, &row->row_scale},
    };
    for (size_t i = 0; i < AFFINE_COUNT(planes); i++) {
        const int64_t element_bytes = affine_get_scale_bytes(planes[i].type);
        const int64_t count = planes[i].offset > 0 ? planes[i].count : 0;
        char *data = tile + planes[i].offset + tile_row * element_bytes;
        if (is_packing)
            store_scales(data, AFFINE_TILE_ROWS * element_bytes, planes[i].type, count, planes[i].values);
        else
            affine_load_scales(data, AFFINE_TILE_ROWS * element_bytes, planes[i].type, count, planes[i].values);
    }
    uint8_t *stored = (uint8_t *)tile + layout->zero_points + tile_row, *zero_points = row->zero_points;
    for (int64_t group = 0, count = layout->zero_points > 0 ? layout->group_count : 0; group < count; group++) {
        if (is_packing)
            stored[group * AFFINE_TILE_ROWS] = zero_points[group];
        else
            zero_points[group] = stored[group * AFFINE_TILE_ROWS];
    }
}

static char *get_tile(const affine_quantized_matrix *matrix, int64_t row_index)
{
    return (char *)matrix->data + row_index / AFFINE_TILE_ROWS * matrix->layout.tile_bytes;
}

void affine_pack_row(const affine_quantized_matrix *matrix, int64_t row_index, const affine_quantized_row *row)
{
    const int bits = affine_get_code_bits(matrix->quantization.format), tile_row = (int)(row_index % AFFINE_TILE_ROWS);
    char *tile = get_tile(matrix, row_index);
    /* A constant bit width removes the branches from the loop. */
    if (bits == 4)
        pack_blocks((uint32_t *)tile, tile_row, 4, matrix->layout.block_count, row->codes);
    else if (bits == 8)
        pack_blocks((uint32_t *)tile, tile_row, 8, matrix->layout.block_count, row->codes);
    else
        pack_blocks((uint32_t *)tile, tile_row, bits, matrix->layout.block_count, row->codes);
    affine_quantized_row source = *row;
    copy_parameters(matrix, tile, tile_row, &source, true);
}

void affine_unpack_row(const affine_quantized_matrix *matrix, int64_t row_index, affine_quantized_row *row)
{
    const affine_weight_format format = matrix->quantization.format;
    const int tile_row = (int)(row_index % AFFINE_TILE_ROWS);
    char *tile = get_tile(matrix, row_index);
    for (int64_t block = 0; block < matrix->layout.block_count; block++)
        unpack_block((const uint32_t *)(tile + block * affine_get_block_bytes(format)), tile_row,
                     affine_get_code_bits(format), row->codes + block * AFFINE_BLOCK_COLUMNS);
    copy_parameters(matrix, tile, tile_row, row, false);
}

typedef struct {
    affine_weight_format format;
    float row_scale, scale, offset;
    int zero_point;
} group_parameters;

static void dequantize_codes(group_parameters group, const uint8_t *restrict codes, int64_t count,
                             float *restrict weights)
{
    if (affine_is_table_format(group.format)) {
        const float *table = affine_get_code_table(group.format);
        for (int64_t i = 0; i < count; i++)
            weights[i] = group.row_scale * (group.scale * table[codes[i]] + group.offset);
    } else if (group.format == AFFINE_WEIGHT_FP8) {
        for (int64_t i = 0; i < count; i++)
            weights[i] = group.row_scale * (group.scale * convert_e4m3(codes[i]) + group.offset);
    } else {
        for (int64_t i = 0; i < count; i++)
            weights[i] = group.row_scale * (group.scale * (float)(codes[i] - group.zero_point) + group.offset);
    }
}

static void scatter_dequantized_codes(group_parameters group, const uint8_t *codes, const int32_t *order, int64_t count,
                                      float *weights)
{
    enum { STEP = 128 };
    float values[STEP];
    for (int64_t begin = 0; begin < count; begin += STEP) {
        const int64_t step_count = affine_min(STEP, count - begin);
        dequantize_codes(group, codes + begin, step_count, values);
        for (int64_t i = 0; i < step_count; i++)
            weights[order[begin + i]] = values[i];
    }
}

void affine_dequantize_row(const affine_quantized_matrix *matrix, const affine_quantized_row *row, const int32_t *order,
                           float *weights)
{
    const affine_quantization quantization = matrix->quantization;
    const float row_scale = quantization.scale_type == AFFINE_SCALE_E4M3 ? row->row_scale : 1;
    for (int64_t group = 0, column = 0; group < matrix->layout.group_count; group++) {
        float scale = row->scales[group], offset = quantization.has_offsets ? row->offsets[group] : 0;
        if (quantization.scale_type == AFFINE_SCALE_I8) {
            scale *= row->super_scales[column / AFFINE_SUPER_GROUP_SIZE];
            offset *= quantization.has_offsets ? row->super_offsets[column / AFFINE_SUPER_GROUP_SIZE] : 0;
        }
        const int zero_point = quantization.has_zero_points ? row->zero_points[group] : quantization.zero_point;
        const group_parameters parameters = {quantization.format, row_scale, scale, offset, zero_point};
        const int64_t count = affine_min(quantization.group_size, matrix->columns - column);
        if (order)
            scatter_dequantized_codes(parameters, row->codes + column, order + column, count, weights);
        else
            dequantize_codes(parameters, row->codes + column, count, weights + column);
        column += count;
    }
}

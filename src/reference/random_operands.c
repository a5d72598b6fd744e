#include "reference/random_operands.h"

#include "core/random.h"

#include <math.h>
#include <string.h>

/* Later tiles repeat the first ones, so filling a large matrix is mostly memcpy. Prime, to expose indexing errors. */
enum { TILE_PERIOD = 31 };

typedef struct {
    affine_random_weight_options options;
    uint64_t counter;
} weight_generator;

static uint64_t generate_bits(weight_generator *generator)
{
    return affine_random(generator->options.seed, generator->counter++);
}

/* Returns a value from limit / 4 to limit, or a power of two from limit / 8 to limit if the weights are to be exact. */
static float generate_scale(weight_generator *generator, double limit)
{
    const double scale = limit * (0.625 + 0.375 * affine_uniform(generator->options.seed, generator->counter++));
    return (float)(generator->options.is_exact ? ldexp(1, ilogb(scale)) : scale);
}

static void generate_codes(weight_generator *generator, const affine_quantized_matrix *matrix, uint8_t *codes)
{
    const affine_weight_format format = matrix->quantization.format;
    const unsigned mask = (1U << affine_get_code_bits(format)) - 1;
    uint64_t bits = 0;
    for (int64_t i = 0; i < matrix->columns; i++, bits >>= 8) {
        if (i % 8 == 0)
            bits = generate_bits(generator);
        const bool is_nan = format == AFFINE_WEIGHT_FP8 && (bits & 0x7F) == 0x7F;
        codes[i] = (uint8_t)((bits & mask) - is_nan);
    }
}

static double get_max_code_value(affine_weight_format format)
{
    if (affine_is_integer_format(format))
        return 1 << (affine_get_code_bits(format) - 1);
    return format == AFFINE_WEIGHT_FP8      ? 448
           : format == AFFINE_WEIGHT_FP4    ? 6
           : format == AFFINE_WEIGHT_IQ4_NL ? 127
                                            : 1;
}

static void generate_parameters(weight_generator *generator, const affine_quantized_matrix *matrix,
                                affine_quantized_row *row)
{
    const affine_quantization quantization = matrix->quantization;
    const bool is_exact = generator->options.is_exact;
    const int code_count = 1 << affine_get_code_bits(quantization.format);
    const double max_scale = generator->options.magnitude / get_max_code_value(quantization.format);
    /* An 8-bit scale uses its own range, and a row scale or a super scale brings it to max_scale. */
    const double limit = affine_get_scale_bytes(quantization.scale_type) == 1 ? 127 : max_scale;
    row->row_scale = generate_scale(generator, max_scale / limit);
    for (int64_t i = 0; i < affine_ceil_div(matrix->columns, AFFINE_SUPER_GROUP_SIZE); i++) {
        row->super_scales[i] = generate_scale(generator, max_scale / limit);
        row->super_offsets[i] = row->super_scales[i] * (float)code_count / (i % 2 ? 2.0F : 4.0F);
    }
    for (int64_t group = 0; group < matrix->layout.group_count; group++) {
        const uint64_t bits = generate_bits(generator);
        const bool is_negative = quantization.scale_type != AFFINE_SCALE_E4M3 && bits >> 62 == 0;
        const float scale = row->scales[group] = generate_scale(generator, limit) * (is_negative ? -1.0F : 1.0F);
        const bool has_8_bit_offsets = affine_get_scale_bytes(quantization.scale_type) == 1;
        const float factor = generate_scale(generator, has_8_bit_offsets ? 1 : code_count * 0.75);
        row->offsets[group] = -scale * (is_exact && has_8_bit_offsets ? 1 : factor);
        row->zero_points[group] = (uint8_t)(bits % (unsigned)code_count);
    }
}

static void generate_order(weight_generator *generator, int32_t *order, int64_t column_count)
{
    for (int64_t i = 0; i < column_count; i++) {
        const uint64_t other = generate_bits(generator) % (uint64_t)(i + 1);
        order[i] = order[other];
        order[other] = (int32_t)i;
    }
}

static void generate_matrix(weight_generator *generator, const affine_quantized_matrix *matrix,
                            affine_quantized_row *row)
{
    const int64_t tile_bytes = matrix->layout.tile_bytes;
    memset(matrix->data, 0, (size_t)matrix->layout.matrix_bytes);
    for (int64_t tile = 0; tile * AFFINE_TILE_ROWS < matrix->rows; tile++) {
        const int64_t end = affine_min((tile + 1) * AFFINE_TILE_ROWS, matrix->rows);
        if (tile >= TILE_PERIOD && end % AFFINE_TILE_ROWS == 0) {
            char *destination = (char *)matrix->data + tile * tile_bytes;
            memcpy(destination, destination - TILE_PERIOD * tile_bytes, (size_t)tile_bytes);
            continue;
        }
        for (int64_t row_index = tile * AFFINE_TILE_ROWS; row_index < end; row_index++) {
            generate_codes(generator, matrix, row->codes);
            generate_parameters(generator, matrix, row);
            affine_pack_row(matrix, row_index, row);
        }
    }
    if (matrix->quantization.has_order)
        generate_order(generator, affine_get_column_order(matrix), matrix->columns);
}

affine_status affine_generate_quantized_weight(affine_quantized_matrix matrix, int64_t matrix_count,
                                               affine_random_weight_options options)
{
    weight_generator generator = {options, 0};
    affine_quantized_row row;
    AFFINE_TRY(affine_quantized_row_create(&matrix, &row));
    for (int64_t i = 0; i < matrix_count; i++) {
        generate_matrix(&generator, &matrix, &row);
        matrix.data = (char *)matrix.data + matrix.layout.matrix_bytes;
    }
    affine_quantized_row_destroy(&row);
    return AFFINE_OK;
}

/* Returns a group's relative size, which is 0 for a third of them. */
static double generate_group_share(int64_t group, uint64_t seed)
{
    return fmax(affine_uniform(seed, (uint64_t)group) + 1.0 / 3, 0);
}

void affine_generate_group_offsets(int32_t *offsets, int64_t group_count, int64_t row_count, uint64_t seed)
{
    double total = 0, sum = 0;
    for (int64_t group = 0; group < group_count; group++)
        total += generate_group_share(group, seed);
    for (int64_t group = 0; group < group_count; group++) {
        offsets[group] = sum > 0 ? (int32_t)round(sum / total * (double)row_count) : 0;
        sum += generate_group_share(group, seed);
    }
    offsets[group_count] = (int32_t)row_count;
}

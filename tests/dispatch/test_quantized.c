/* Tests core/quantized.c against the layout that its header documents. */
#include "reference/quantized_weight.h"
#include "reference/random_operands.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static const affine_quantization quantizations[] = {
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 128, .zero_point = 8},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_BF16, 7, .has_zero_points = true, .has_order = true},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_I8, 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F16, 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT6, AFFINE_SCALE_I8, 16, .zero_point = 32},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F32, 320, .has_zero_points = true},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_I8, 32, .has_offsets = true},
    {AFFINE_WEIGHT_FP8, AFFINE_SCALE_F32, .group_size = 128},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_E4M3, .group_size = 16},
    {AFFINE_WEIGHT_NF4, AFFINE_SCALE_F32, .group_size = 64},
    {AFFINE_WEIGHT_BNB_FP4, AFFINE_SCALE_F32, .group_size = 64},
    {AFFINE_WEIGHT_IQ4_NL, AFFINE_SCALE_I8, .group_size = 32},
};

enum { ROW_COUNT = 21, COLUMN_COUNT = 300 };

static affine_quantized_matrix create_matrix(affine_quantization quantization, int64_t rows, int64_t columns)
{
    affine_quantized_matrix matrix = affine_make_quantized_matrix(NULL, quantization, rows, columns);
    matrix.data = test_allocate_array((size_t)matrix.layout.matrix_bytes, 1);
    return matrix;
}

/* The offsets are worked out by hand from the header's description. */
static void test_code_bits_are_at_documented_positions(void **state)
{
    static const struct {
        affine_weight_format format;
        int row, column, code, byte_offset, byte;
    } cases[] = {
        {AFFINE_WEIGHT_INT4, 0, 0, 0xA, 0, 0x0A},           {AFFINE_WEIGHT_INT4, 0, 8, 0xA, 1, 0x0A},
        {AFFINE_WEIGHT_INT4, 0, 1, 0xA, 2, 0x0A},           {AFFINE_WEIGHT_INT4, 0, 25, 0xA, 3, 0xA0},
        {AFFINE_WEIGHT_INT4, 1, 2, 0x7, 36, 0x07},          {AFFINE_WEIGHT_INT4, 15, 63, 0x7, 511, 0x70},
        {AFFINE_WEIGHT_INT5, 9, 22, 0x10, 256 + 36, 0x80},  {AFFINE_WEIGHT_INT5, 0, 32 + 11, 0x10, 320 + 256 + 3, 0x02},
        {AFFINE_WEIGHT_INT6, 9, 22, 0x20, 256 + 100, 0x80}, {AFFINE_WEIGHT_INT6, 0, 4, 0x30, 256 + 32, 0x03},
        {AFFINE_WEIGHT_INT8, 8, 9, 0xC5, 128 + 3, 0xC5},    {AFFINE_WEIGHT_FP8, 2, 18, 0xC5, 256 + 40, 0xC5},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_quantized_matrix matrix =
            create_matrix((affine_quantization){.format = cases[i].format, .group_size = 64}, AFFINE_TILE_ROWS, 64);
        affine_quantized_row row;
        assert_ok(affine_quantized_row_create(&matrix, &row));
        row.codes[cases[i].column] = (uint8_t)cases[i].code;
        affine_pack_row(&matrix, cases[i].row, &row);
        for (int offset = 0; offset < matrix.layout.matrix_bytes; offset++)
            assert_int_equal(((uint8_t *)matrix.data)[offset], offset == cases[i].byte_offset ? cases[i].byte : 0);
        affine_quantized_row_destroy(&row);
        free(matrix.data);
    }
}

static void test_layout_has_documented_planes(void **state)
{
    const affine_quantization quantization = {AFFINE_WEIGHT_INT5, AFFINE_SCALE_I8, 32, .has_offsets = true,
                                              .has_order = true};
    const affine_quantized_layout layout = affine_make_quantized_matrix(NULL, quantization, 17, 300).layout;
    const affine_quantized_layout expected = {.block_count = 10,
                                              .group_count = 10,
                                              .scales = 3200,
                                              .offsets = 3360,
                                              .super_scales = 3520,
                                              .super_offsets = 3584,
                                              .tile_bytes = 3648,
                                              .order = 7296,
                                              .matrix_bytes = 7296 + 4 * 320};
    assert_memory_equal(&layout, &expected, sizeof layout);
}

static void check_row(const affine_quantized_matrix *matrix, int64_t row_index, const affine_quantized_row *row)
{
    const int32_t *order = affine_get_column_order(matrix);
    float weights[COLUMN_COUNT];
    for (int i = 0; i < COLUMN_COUNT; i++)
        weights[i] = NAN;
    affine_dequantize_row(matrix, row, order, weights);
    for (int i = 0; i < COLUMN_COUNT; i++) {
        const affine_reference_weight expected = affine_load_quantized_weight(matrix, row_index, i);
        assert_true(fabs(expected.value) < 4);
        assert_near(weights[order ? order[i] : i], expected.value, 0x1p-22 * expected.rounded_magnitude);
    }
}

static void test_rows_match_reference_decoder_and_repack_identically(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(quantizations); i++) {
        const affine_quantized_matrix matrix = create_matrix(quantizations[i], ROW_COUNT, COLUMN_COUNT);
        const affine_quantized_matrix copy = create_matrix(quantizations[i], ROW_COUNT, COLUMN_COUNT);
        assert_ok(affine_generate_quantized_weight(matrix, 1, (affine_random_weight_options){test_seed, 1, false}));
        affine_quantized_row row;
        assert_ok(affine_quantized_row_create(&matrix, &row));
        for (int64_t row_index = 0; row_index < ROW_COUNT; row_index++) {
            affine_unpack_row(&matrix, row_index, &row);
            check_row(&matrix, row_index, &row);
            affine_pack_row(&copy, row_index, &row);
        }
        assert_memory_equal(copy.data, matrix.data, 2 * (size_t)matrix.layout.tile_bytes);
        affine_quantized_row_destroy(&row);
        free(matrix.data);
        free(copy.data);
    }
}

static void test_exact_random_weights_fit_16_bits(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(quantizations); i++) {
        if (quantizations[i].format == AFFINE_WEIGHT_NF4 || quantizations[i].format == AFFINE_WEIGHT_BNB_FP4)
            continue;
        const affine_quantized_matrix matrix = create_matrix(quantizations[i], ROW_COUNT, COLUMN_COUNT);
        assert_ok(affine_generate_quantized_weight(matrix, 1, (affine_random_weight_options){test_seed, 2, true}));
        for (int index = 0; index < ROW_COUNT * COLUMN_COUNT; index++) {
            const double value = affine_load_quantized_weight(&matrix, index % ROW_COUNT, index / ROW_COUNT).value;
            for (affine_dtype dtype = AFFINE_F16; dtype <= AFFINE_BF16; dtype++) {
                uint16_t rounded;
                affine_store(&rounded, dtype, 0, value);
                assert_near(affine_load(&rounded, dtype, 0), value, 0);
            }
        }
        free(matrix.data);
    }
}

static void test_e4m3_rounds_to_nearest_even_and_saturates(void **state)
{
    assert_near(affine_decode_e4m3(0x01), 0x1p-9, 0);
    assert_near(affine_decode_e4m3(0x38), 1, 0);
    assert_near(affine_decode_e4m3(0xFE), -448, 0);
    assert_near(affine_decode_e4m3(affine_encode_e4m3(NAN)), NAN, 0);
    assert_int_equal(affine_encode_e4m3(INFINITY), 0x7E);
    for (uint8_t code = 0; code < 0x7E; code++) {
        const float value = affine_decode_e4m3(code), midpoint = (value + affine_decode_e4m3(code + 1)) / 2;
        assert_int_equal(affine_encode_e4m3(-value), code | 0x80);
        assert_int_equal(affine_encode_e4m3(nextafterf(midpoint, 0)), code);
        assert_int_equal(affine_encode_e4m3(midpoint), code + code % 2);
        assert_int_equal(affine_encode_e4m3(nextafterf(midpoint, 448)), code + 1);
    }
}

TEST_MAIN(cmocka_unit_test(test_code_bits_are_at_documented_positions),
          cmocka_unit_test(test_layout_has_documented_planes),
          cmocka_unit_test(test_rows_match_reference_decoder_and_repack_identically),
          cmocka_unit_test(test_exact_random_weights_fit_16_bits),
          cmocka_unit_test(test_e4m3_rounds_to_nearest_even_and_saturates))

/* The quantized kernels on data that defeats shortcuts: outliers, extreme codes and values that are not finite. The
 * bound is that of a dense f32 GEMM on the dequantized weights, which is tighter than the reference's. */
#include "core/random.h"
#include "isas.h"
#include "quantized_kernels.h"
#include "support/gemm_case.h"

#include <fenv.h>

#include <math.h>
#include <stdlib.h>

enum { ROW_COUNT = 11, FEATURE_COUNT = 19, COLUMN_COUNT = 608, MAX_CODE = 255 };

typedef struct {
    float (*get_x)(int row, int column);
    /* `zero_code` has the weight that is nearest to 0. The result is masked to the format's bits. */
    int (*get_code)(int feature, int column, int zero_code);
    bool is_exact_in_int8; /* rounding x changes no row that is finite */
} test_data;

typedef struct {
    affine_quantized_matrix w;
    float weights[FEATURE_COUNT][COLUMN_COUNT], x[ROW_COUNT][COLUMN_COUNT];
} test_operands;

static float get_uniform(int row, int column)
{
    return (float)affine_uniform(test_seed + (uint64_t)row, (uint64_t)column);
}

/* Feature 1 has scales of 0. With offsets, a weight of 0 is the cancellation of two large terms. */
static void fill_weight_row(const test_data *data, const affine_quantized_matrix *w, int feature,
                            affine_quantized_row *row)
{
    const affine_quantization quantization = w->quantization;
    const int max_code = (1 << affine_get_code_bits(quantization.format)) - 1;
    const int zero_code = quantization.has_zero_points || quantization.has_offsets
                              ? max_code - feature % 3 * (max_code / 2)
                          : quantization.format == AFFINE_WEIGHT_NF4 ? 7
                                                                     : quantization.zero_point;
    for (int64_t group = 0; group < w->layout.group_count; group++) {
        const float sign = (feature + group) % 2 ? -1.0F : 1.0F;
        const bool is_i8 = quantization.scale_type == AFFINE_SCALE_I8;
        row->scales[group] = feature == 1 ? 0 : !is_i8 ? 0.5F * sign : quantization.has_offsets ? sign : -128;
        row->offsets[group] = -row->scales[group] * (float)zero_code;
        row->zero_points[group] = (uint8_t)zero_code;
        row->super_scales[group * quantization.group_size / AFFINE_SUPER_GROUP_SIZE] = 0x1.554p-9F;
        row->super_offsets[group * quantization.group_size / AFFINE_SUPER_GROUP_SIZE] = 0x1.554p-9F;
    }
    for (int column = 0; column < COLUMN_COUNT; column++)
        row->codes[column] = (uint8_t)(data->get_code(feature, column, zero_code) & max_code);
}

static test_operands *create_operands(const test_data *data, affine_quantization quantization)
{
    test_operands *operands = test_allocate_array(1, sizeof *operands);
    quantization.has_order = false;
    quantization.group_size = quantization.group_size ? quantization.group_size : COLUMN_COUNT;
    operands->w = affine_make_quantized_matrix(NULL, quantization, FEATURE_COUNT, COLUMN_COUNT);
    operands->w.data = test_allocate_array((size_t)operands->w.layout.matrix_bytes, 1);
    affine_quantized_row row;
    assert_ok(affine_quantized_row_create(&operands->w, &row));
    for (int feature = 0; feature < FEATURE_COUNT; feature++) {
        fill_weight_row(data, &operands->w, feature, &row);
        affine_pack_row(&operands->w, feature, &row);
        affine_unpack_row(&operands->w, feature, &row);
        affine_dequantize_row(&operands->w, &row, NULL, operands->weights[feature]);
    }
    affine_quantized_row_destroy(&row);
    for (int i = 0; i < ROW_COUNT * COLUMN_COUNT; i++)
        operands->x[i / COLUMN_COUNT][i % COLUMN_COUNT] = data->get_x(i / COLUMN_COUNT, i % COLUMN_COUNT);
    return operands;
}

static void destroy_operands(test_operands *operands)
{
    free(operands->w.data);
    free(operands);
}

/* Returns false if the kernel has no such variant. */
static bool multiply_rows(const affine_isa *isa, int variant, test_gemm_case gemm, const test_operands *operands,
                          int first_row, float y[][FEATURE_COUNT])
{
    gemm.n = FEATURE_COUNT;
    gemm.k = COLUMN_COUNT;
    gemm.quantization = operands->w.quantization;
    const affine_problem problem = test_make_problem(&gemm);
    affine_context *context = test_open_isa(1);
    affine_plan plan;
    const bool has_variant = affine_plan_create(context->device, &isa->kernel, variant, &problem, &plan) == AFFINE_OK;
    if (has_variant)
        assert_ok(affine_plan_run(context->device, &plan,
                                  (affine_operands){.x = operands->x[first_row], .w = operands->w.data, .y = y}));
    affine_plan_release(&plan);
    affine_context_destroy(context);
    return has_variant;
}

static void check_outputs(const test_operands *operands, int variant, int quantization_index, float y[][FEATURE_COUNT])
{
    for (int i = 0; i < ROW_COUNT * FEATURE_COUNT; i++) {
        const int row = i / FEATURE_COUNT, feature = i % FEATURE_COUNT;
        double expected = 0, magnitude = 0;
        for (int column = 0; column < COLUMN_COUNT; column++) {
            const double product = (double)operands->x[row][column] * operands->weights[feature][column];
            expected += product;
            /* A rounded x is multiplied by the codes and the offsets separately, and both are below 512. */
            magnitude += fabs(product) + (variant == AFFINE_QUANTIZED_INT8 ? 512 * fabsf(operands->x[row][column]) : 0);
        }
        const double actual = y[row][feature];
        const double bound = (4 + 2 * sqrt(COLUMN_COUNT)) * 0x1p-24 * magnitude + COLUMN_COUNT * 0x1p-150;
        if (isnan(expected)   ? !isnan(actual)
            : isinf(expected) ? actual != expected
                              : !(fabs(actual - expected) <= bound))
            fail_msg("quantization %d, variant %d: y[%d][%d] is %.9g, expected %.9g within %g", quantization_index,
                     variant, row, feature, actual, expected, bound);
    }
}

static const test_data *current_data;

static void check_variants(const affine_isa *isa)
{
    for (int i = 0; i < TEST_QUANTIZATION_COUNT; i++) {
        test_operands *operands = create_operands(current_data, test_quantizations[i]);
        for (int variant = 1;
             variant <= (current_data->is_exact_in_int8 ? AFFINE_QUANTIZED_INT8 : AFFINE_QUANTIZED_STREAMING);
             variant++) {
            const test_gemm_case gemm = {.m = ROW_COUNT, .quantize_activations = variant == AFFINE_QUANTIZED_INT8};
            float y[ROW_COUNT][FEATURE_COUNT];
            if (multiply_rows(isa, variant, gemm, operands, 0, y))
                check_outputs(operands, variant, i, y);
            else
                assert_int_not_equal(variant, AFFINE_QUANTIZED_PANELS);
        }
        destroy_operands(operands);
    }
}

static void check_data(test_data data)
{
    current_data = &data;
    test_for_each_int8_kernel_set(check_variants);
    current_data = NULL;
}

/* Avoids FP8's NaN. */
static int get_random_code(int feature, int column, int zero_code)
{
    const int code = (int)(fabsf(get_uniform(ROW_COUNT + feature, column)) * MAX_CODE);
    return code % 128 == 127 ? zero_code : code;
}

static int get_sparse_code(int feature, int column, int zero_code)
{
    return column % 5 == 0 ? zero_code : get_random_code(feature, column, zero_code);
}

/* The outliers grow with the row. The last rows also vary every exponent, which no few scales can represent. */
static float get_outlier_x(int row, int column)
{
    const int exponent = column % 5 == 0 ? 5 * row : row > 7 ? -(column * 7 % 32) * (row - 7) : 0;
    return ldexpf(get_uniform(row, column), exponent);
}

static void test_outliers_on_zero_weights_add_no_error(void **state)
{
    check_data((test_data){get_outlier_x, get_sparse_code, false});
}

static int get_extreme_code(int feature, int column, int zero_code)
{
    return feature % 2 ? 0 : MAX_CODE;
}

/* Column 1 makes each block's scale 1, so that the other values have limbs of -128 and of 127. */
static float get_extreme_limb_x(int row, int column)
{
    const float values[] = {1.0F / 3, 0x1F7F7F80p0F, 0x207F7F80p0F, 0x3FFFFFC0p0F, -0x8080p0F};
    return (column % 32 == 1 ? 0x1p29F : values[row % 5]) * (row < 5 ? 1.0F : -1.0F);
}

static float get_constant_x(int row, int column)
{
    return row % 2 ? -3.0F : 3.0F;
}

static void test_extreme_codes_do_not_overflow_integer_sums(void **state)
{
    check_data((test_data){get_extreme_limb_x, get_extreme_code, false});
    check_data((test_data){get_constant_x, get_extreme_code, true});
}

/* Row 4 is ordinary, and row 3 is all zeros. */
static float get_special_x(int row, int column)
{
    const float specials[ROW_COUNT] = {NAN, INFINITY, -INFINITY, 0, 1, 0x1p105F};
    const float magnitudes[ROW_COUNT] = {1, 1, 1, 0, 1, 0x1p105F, 0x1p-149F, 0x1p-130F, 0x1p-110F, 0x1p-97F, 0x1p-95F};
    return row < 6 && column == 97 * (row + 1) ? specials[row] : roundf(get_uniform(row, column)) * magnitudes[row];
}

static void test_nan_inf_and_subnormals_follow_ieee_754(void **state)
{
    check_data((test_data){get_special_x, get_random_code, true});
}

static float get_one_hot_x(int row, int column)
{
    return column == 37 * row ? 1.0F : 0.0F;
}

/* Features 2 to 15 have every 7-bit code but FP8's NaN in the columns of get_one_hot_x. Feature 18 has that NaN. */
static int get_sequential_code(int feature, int column, int zero_code)
{
    const int code = feature == 18 ? 127 : (feature * ROW_COUNT + column / 37) % 127;
    return column % 37 == 0 ? code + feature % 2 * 128 : zero_code;
}

static void test_each_code_has_its_value(void **state)
{
    check_data((test_data){get_one_hot_x, get_sequential_code, true});
}

static void check_batch_invariance(const affine_isa *isa)
{
    for (int i = 0; i < 2 * TEST_QUANTIZATION_COUNT; i++) {
        test_operands *operands =
            create_operands(&(test_data){get_outlier_x, get_random_code, false}, test_quantizations[i / 2]);
        test_gemm_case gemm = {.m = ROW_COUNT, .batch_invariant = true, .quantize_activations = i % 2};
        float expected[ROW_COUNT][FEATURE_COUNT], actual[ROW_COUNT][FEATURE_COUNT];
        assert_true(multiply_rows(isa, 0, gemm, operands, 0, expected));
        for (gemm.m = 1; gemm.m < ROW_COUNT; gemm.m++) {
            const int first_row = (int)((ROW_COUNT - gemm.m) / 2 + gemm.m % 2);
            assert_true(multiply_rows(isa, 0, gemm, operands, first_row, actual));
            assert_memory_equal(actual, expected[first_row], (size_t)gemm.m * sizeof actual[0]);
        }
        destroy_operands(operands);
    }
}

static void test_batch_invariant_rows_have_equal_bits(void **state)
{
    test_for_each_int8_kernel_set(check_batch_invariance);
}

/* Has blocks of zeros, as the output of ReLU does. */
static float get_ordinary_x(int row, int column)
{
    return column / 256 % 2 ? 0 : get_uniform(row, column) * (row % 2 ? 1e11F : 1e-11F);
}

static void check_exceptions(const affine_isa *isa)
{
    for (int i = 0; i < TEST_QUANTIZATION_COUNT; i++) {
        test_operands *operands =
            create_operands(&(test_data){get_ordinary_x, get_random_code, false}, test_quantizations[i]);
        float y[ROW_COUNT][FEATURE_COUNT];
        feclearexcept(FE_ALL_EXCEPT);
        for (int variant = 1; variant <= AFFINE_QUANTIZED_INT8; variant++)
            multiply_rows(isa, variant, (test_gemm_case){.m = 2, .quantize_activations = true}, operands, 0, y);
        assert_int_equal(fetestexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO), 0);
        destroy_operands(operands);
    }
}

static void test_zero_scales_and_zero_blocks_raise_no_exception(void **state)
{
    test_for_each_int8_kernel_set(check_exceptions);
}

ISA_TEST_MAIN(cmocka_unit_test(test_outliers_on_zero_weights_add_no_error),
              cmocka_unit_test(test_extreme_codes_do_not_overflow_integer_sums),
              cmocka_unit_test(test_nan_inf_and_subnormals_follow_ieee_754),
              cmocka_unit_test(test_each_code_has_its_value),
              cmocka_unit_test(test_batch_invariant_rows_have_equal_bits),
              cmocka_unit_test(test_zero_scales_and_zero_blocks_raise_no_exception))

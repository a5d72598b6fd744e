/* affine_linear_quantize: its error, its size in memory, extreme values and refusals. */
#include "layer_cases.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static const affine_weight_format formats[] = {AFFINE_WEIGHT_INT8, AFFINE_WEIGHT_FP8, AFFINE_WEIGHT_INT4};

static affine_linear *create_dense(affine_linear_options options)
{
    affine_linear *layer;
    assert_ok(affine_linear_create(test_context, &options, &layer));
    return layer;
}

static affine_linear *quantize(const affine_linear *dense, affine_weight_format format, int64_t group_size)
{
    affine_linear *layer;
    assert_ok(affine_linear_quantize(test_context, dense, &(affine_quantize_options){format, group_size}, &layer));
    return layer;
}

static double *read_weight(const affine_linear *layer)
{
    affine_tensor weight = dequantize_to_f64(test_context, layer);
    double *values = test_read_tensor(test_context, &weight);
    affine_tensor_free(test_context, &weight);
    return values;
}

/* Bounds the root mean square error of each row, relative to the row's largest magnitude. For uniform weights it is
 * step / sqrt(12): 0.0023 for int8 and 0.0385 for int4. FP8 has 3 fraction bits, which gives 0.0136. */
static void check_error(const affine_linear *dense, const affine_linear *quantized)
{
    const affine_weight_format format = affine_linear_get_info(quantized).format;
    const double limit = format == AFFINE_WEIGHT_INT8 ? 0.003 : format == AFFINE_WEIGHT_FP8 ? 0.019 : 0.05;
    const int64_t columns = dense->in_features;
    double *expected = read_weight(dense), *actual = read_weight(quantized);
    for (int64_t i = 0; i < affine_count_matrices(dense) * affine_count_weight_rows(dense); i++) {
        double largest = DBL_MIN, squares = 0;
        for (int64_t j = i * columns; j < (i + 1) * columns; j++)
            largest = fmax(largest, fabs(expected[j]));
        for (int64_t j = i * columns; j < (i + 1) * columns; j++)
            squares += pow((actual[j] - expected[j]) / largest, 2);
        assert_near(sqrt(squares / (double)columns), 0, limit);
    }
    free(expected);
    free(actual);
}

static void test_error_is_that_of_the_format(void **state)
{
    const int64_t group_sizes[] = {0, 32, 7, INT64_MAX};
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_linear *dense = create_dense(
            (affine_linear_options){300, 19, .dtype = dtype, .gated = dtype > AFFINE_F32,
                                    .gate_layout = dtype > AFFINE_F32 ? (affine_gate_layout)(dtype - 1) : 0});
        for (size_t i = 0; i < AFFINE_COUNT(formats); i++) {
            affine_linear *quantized = quantize(dense, formats[i], group_sizes[(dtype + i) % 4]);
            check_error(dense, quantized);
            double *bias = test_read_tensor(test_context, affine_linear_bias(dense));
            assert_values(test_context, affine_linear_bias(quantized), bias, dtype == AFFINE_F64 ? 1e-8 : 0);
            free(bias);
            affine_linear_destroy(quantized);
        }
        affine_linear_destroy(dense);
    }
}

static void test_experts_are_quantized_separately(void **state)
{
    affine_linear *dense = create_case_layer((layer_case){0, .gated = true, .group_count = 3}, AFFINE_BF16);
    affine_linear *quantized = quantize(dense, AFFINE_WEIGHT_INT8, 0);
    assert_int_equal(affine_linear_get_info(quantized).group_count, 3);
    check_error(dense, quantized);
    affine_linear_destroy(dense);
    affine_linear_destroy(quantized);
}

/* 4.4 MB of int8 take two batches of tiles, and two blocks of the dense weight. */
static void test_weight_larger_than_a_batch(void **state)
{
    affine_linear *dense = create_dense((affine_linear_options){1000, 2200, .dtype = AFFINE_BF16, .gated = true});
    affine_linear *quantized = quantize(dense, AFFINE_WEIGHT_INT8, 0);
    check_error(dense, quantized);
    affine_linear_destroy(dense);
    affine_linear_destroy(quantized);
}

static void test_info_gives_the_size_in_memory(void **state)
{
    affine_linear *dense = create_dense((affine_linear_options){256, 32, .dtype = AFFINE_BF16});
    assert_int_equal(affine_linear_get_info(dense).weight_bytes, 32 * 256 * 2);
    const size_t row_bytes[] = {256 + 2, 256 + 2, 128 + 2 * (2 + 1)};
    for (size_t i = 0; i < AFFINE_COUNT(formats); i++) {
        affine_linear *quantized = quantize(dense, formats[i], 0);
        const affine_linear_info info = affine_linear_get_info(quantized);
        assert_true(info.format == formats[i] && info.dtype == AFFINE_BF16 && info.in_features == 256);
        assert_int_equal(info.weight_bytes, 32 * row_bytes[i]);
        assert_null(affine_linear_weight(quantized));
        affine_linear_destroy(quantized);
    }
    affine_linear_destroy(dense);
}

/* Rows of zeros, of tiny weights, and of the dtype's largest ones. A scale of the first kind would underflow f16. */
static void test_extreme_weights_stay_finite_and_accurate(void **state)
{
    enum { COLUMNS = 128 };
    const double magnitudes[][3] = {
        [AFFINE_F32] = {0, 1e-34, FLT_MAX}, [AFFINE_F16] = {0, 1e-5, 65504}, [AFFINE_BF16] = {0, 1e-34, 0x1.FEp127}};
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_BF16; dtype++) {
        double weights[3 * COLUMNS];
        for (int i = 0; i < 3 * COLUMNS; i++)
            weights[i] = magnitudes[dtype][i / COLUMNS] * (2.0 * (i % COLUMNS) / (COLUMNS - 1) - 1);
        affine_linear *dense = create_dense((affine_linear_options){COLUMNS, 3, .dtype = dtype});
        test_write_tensor(test_context, affine_linear_weight(dense), weights);
        for (size_t i = 0; i < AFFINE_COUNT(formats); i++) {
            affine_linear *quantized = quantize(dense, formats[i], 0);
            double *actual = read_weight(quantized);
            for (int j = 0; j < 3 * COLUMNS; j++) {
                const double magnitude = magnitudes[dtype][j / COLUMNS];
                assert_near(actual[j], weights[j], magnitude * (i == 0 ? 0.015 : i == 1 ? 0.05 : 0.14));
                assert_true(fabs(actual[j]) <= magnitudes[dtype][2]);
            }
            free(actual);
            affine_linear_destroy(quantized);
        }
        affine_linear_destroy(dense);
    }
}

static void test_invalid_requests_are_refused(void **state)
{
    affine_linear *dense = create_dense((affine_linear_options){3, 1, .gated = true}), *quantized = NULL;
    affine_quantize_options options = {AFFINE_WEIGHT_INT4, 0};
    test_write_tensor(test_context, affine_linear_weight(dense), (double[]){1, 2, 3, 4, 5, NAN});
    assert_error(affine_linear_quantize(test_context, dense, &options, &quantized), AFFINE_ERROR_ARGUMENT,
                 "a NaN at [1, 2]");
    test_write_tensor(test_context, affine_linear_weight(dense), (double[]){1, -INFINITY, 3, 4, 5, 6});
    assert_error(affine_linear_quantize(test_context, dense, &options, &quantized), AFFINE_ERROR_ARGUMENT, "an Inf");
    options.group_size = -1;
    assert_error(affine_linear_quantize(test_context, dense, &options, &quantized), AFFINE_ERROR_ARGUMENT,
                 "group_size is -1");
    options = (affine_quantize_options){AFFINE_WEIGHT_NF4, 0};
    assert_error(affine_linear_quantize(test_context, dense, &options, &quantized), AFFINE_ERROR_UNSUPPORTED,
                 "format is nf4");
    assert_error(affine_linear_dequantize(test_context, dense, affine_linear_weight(dense)), AFFINE_ERROR_ARGUMENT,
                 "overlap");
    assert_error(affine_linear_dequantize(test_context, dense, affine_linear_bias(dense)), AFFINE_ERROR_SHAPE,
                 "must be [2, 3]");
    options.format = AFFINE_WEIGHT_INT8;
    assert_ok(affine_linear_add_adapter(test_context, dense, 1, 1));
    assert_error(affine_linear_quantize(test_context, dense, &options, &quantized), AFFINE_ERROR_ARGUMENT,
                 "has an adapter");
    assert_null(quantized);
    affine_linear_destroy(dense);
}

static void test_empty_weights(void **state)
{
    for (int in_features = 0; in_features < 2; in_features++) {
        affine_linear *dense = create_dense((affine_linear_options){in_features, .out_features = 1 - in_features});
        affine_linear *quantized = quantize(dense, AFFINE_WEIGHT_INT4, 0);
        assert_ok(affine_linear_add_adapter(test_context, quantized, 2, 1));
        check_layer_passes(quantized, AFFINE_F32, 1);
        affine_linear_destroy(dense);
        affine_linear_destroy(quantized);
    }
}

/* On the CPU these fill more than one arena of shared huge pages. */
static void test_destroying_layers_leaves_their_neighbors_intact(void **state)
{
    if (affine_context_device(test_context) != AFFINE_DEVICE_CPU)
        skip();
    affine_linear *dense = create_dense((affine_linear_options){.in_features = 1000, .out_features = 1000}),
                  *layers[20];
    for (size_t i = 0; i < AFFINE_COUNT(layers); i++)
        layers[i] = quantize(dense, AFFINE_WEIGHT_INT8, 0);
    const affine_quantized_matrix *expected = &layers[0]->weight.segments[0].matrix;
    for (size_t i = 1; i < AFFINE_COUNT(layers); i += 2)
        affine_linear_destroy(layers[i]);
    for (size_t i = 2; i < AFFINE_COUNT(layers); i += 2) {
        assert_memory_equal(layers[i]->weight.segments[0].matrix.data, expected->data, expected->layout.matrix_bytes);
        affine_linear_destroy(layers[i]);
    }
    check_error(dense, layers[0]);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(dense);
}

TEST_MAIN(cmocka_unit_test(test_destroying_layers_leaves_their_neighbors_intact),
          cmocka_unit_test(test_error_is_that_of_the_format), cmocka_unit_test(test_experts_are_quantized_separately),
          cmocka_unit_test(test_weight_larger_than_a_batch), cmocka_unit_test(test_info_gives_the_size_in_memory),
          cmocka_unit_test(test_extreme_weights_stay_finite_and_accurate),
          cmocka_unit_test(test_invalid_requests_are_refused), cmocka_unit_test(test_empty_weights))

/* affine_forward and affine_activate through the public API, on every backend. */
#include "reference/reference.h"
#include "support/test.h"

#include <stdlib.h>

#define create_f32(values, ...) test_create_tensor(test_context, AFFINE_F32, values, __VA_ARGS__)
#define run_forward(...) affine_forward(test_context, &(affine_forward_args){__VA_ARGS__})

static void test_forward_flattened_input_matches_pytorch(void **state)
{
    static const double weight[] = {-0.0599, -0.0909, -0.0604, -0.2137, -0.2691, -0.1303, 0.2168,  -0.3297, 0.0611,
                                    -0.0993, -0.3031, 0.1966,  0.1967,  0.2793,  -0.2698, 0.0496,  -0.0892, 0.2717,
                                    -0.0223, 0.0500,  -0.2856, -0.0966, 0.0443,  -0.2155, -0.2655, -0.2882, -0.2355};
    static const double inputs[] = {1, 1, 1, 2, 2, 2, 3, 3, 3, 10, 10, 10, 20, 20, 20, 30, 30, 30};
    affine_linear *layer;
    assert_ok(
        affine_linear_create(test_context, &(affine_linear_options){.in_features = 9, .out_features = 3}, &layer));
    assert_ok(affine_tensor_write(test_context, affine_linear_weight(layer), weight, AFFINE_F64, 27));
    assert_ok(affine_tensor_write(test_context, affine_linear_bias(layer), (double[]){0.0395, 0.2642, 0.0221},
                                  AFFINE_F64, 3));
    affine_tensor stacked = create_f32(inputs, 2, 3, 3), x, y = create_f32(NULL, 2, 3), first_row = y;
    assert_ok(affine_tensor_flatten(&stacked, 1, -1, &x));
    assert_ok(affine_linear_forward(test_context, layer, &x, &y));

    /* Each parameter and result has a rounding error of up to 5e-5, and a row's inputs sum to 18 or 180. */
    const double expected[] = {-1.5531, 1.1671, -3.1387, -15.8861, 9.2933, -31.5863};
    first_row.shape[0] = 1;
    assert_values(test_context, &first_row, expected, 20 * 5e-5);
    assert_values(test_context, &y, expected, 182 * 5e-5);
    assert_ok(affine_activate(test_context, AFFINE_ACTIVATION_RELU, &y, &y));
    assert_values(test_context, &y, ((double[]){0, 1.1671, 0, 0, 9.2933, 0}), 182 * 5e-5);
    test_free_tensors(test_context, &stacked, &y);
    affine_linear_destroy(layer);
}

static void test_forward_any_leading_dimensions(void **state)
{
    static const struct {
        int rank;
        int64_t shape[AFFINE_MAX_RANK];
    } inputs[] = {{1, {2}},
                  {2, {0, 2}},
                  {2, {8, 2}},
                  {3, {2, 3, 2}},
                  {3, {2, 0, 2}},
                  {5, {2, 1, 2, 1, 2}},
                  {8, {1, 2, 1, 1, 3, 1, 1, 2}}};
    affine_tensor weight = create_f32(((double[]){1, 0, 0, 1, 1, 1}), 3, 2),
                  bias = create_f32(((double[]){0, 0, 0.5}), 3);
    for (size_t i = 0; i < AFFINE_COUNT(inputs); i++) {
        affine_tensor x = test_create_tensor_from_shape(test_context, AFFINE_F32, NULL, inputs[i].rank,
                                                        inputs[i].shape),
                      y = x;
        y.shape[y.rank - 1] = 3;
        y = test_create_tensor_from_shape(test_context, AFFINE_F32, NULL, y.rank, y.shape);
        assert_ok(run_forward(.x = &x, .weight = &weight, .bias = &bias, .y = &y));
        double *in = test_read_tensor(test_context, &x), expected[3 * 8];
        for (int64_t j = 0; j < test_count_elements(&y); j++)
            expected[j] = j % 3 < 2 ? in[j / 3 * 2 + j % 3] : in[j / 3 * 2] + in[j / 3 * 2 + 1] + 0.5;
        assert_values(test_context, &y, expected, 3e-7);
        free(in);
        test_free_tensors(test_context, &x, &y);
    }
    test_free_tensors(test_context, &weight, &bias);
}

static void test_forward_empty_dimensions(void **state)
{
    affine_tensor x = create_f32(NULL, 2, 0), weight = create_f32(NULL, 2, 0), y = create_f32(NULL, 2, 2);
    affine_tensor bias = create_f32(((double[]){-3, 4}), 2), empty_weight = create_f32(NULL, 0, 2);
    assert_ok(run_forward(.x = &x, .weight = &weight, .bias = &bias, .y = &y, .activation = AFFINE_ACTIVATION_RELU));
    assert_values(test_context, &y, ((double[]){0, 4, 0, 4}), 0);
    assert_ok(run_forward(.x = &x, .weight = &weight, .y = &y, .activation = AFFINE_ACTIVATION_SIGMOID));
    assert_values(test_context, &y, ((double[]){0.5, 0.5, 0.5, 0.5}), 1e-7);
    assert_ok(run_forward(.x = &y, .weight = &empty_weight, .y = &x));
    assert_string_equal(affine_context_last_kernel(test_context), "none");
    const affine_tensor no_groups = {.rank = 3, .shape = {0, 2, 2}};
    assert_ok(run_forward(.x = &no_groups, .weight = &no_groups, .y = &no_groups));
    test_free_tensors(test_context, &x, &weight, &y, &bias, &empty_weight);
}

static void test_forward_gated_residual_preactivation(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_tensor x = test_create_tensor(test_context, dtype, ((double[]){1, 2}), 2);
        affine_tensor weight = test_create_tensor(test_context, dtype, ((double[]){1, 1, -1, 0, 0, 2, 3, 0}), 4, 2);
        affine_tensor bias = test_create_tensor(test_context, dtype, ((double[]){1, 0, 1, 0}), 4),
                      z = test_create_tensor(test_context, dtype, NULL, 4);
        affine_tensor y =
            test_create_tensor(test_context, affine_get_accumulator_dtype(dtype), ((double[]){0.001, 7}), 2);
        assert_ok(run_forward(.x = &x, .weight = &weight, .bias = &bias, .residual = &y, .y = &y, .preactivation = &z,
                              .activation = AFFINE_ACTIVATION_RELU, .gated = true));
        assert_values(test_context, &z, ((double[]){4, -1, 5, 3}), 0);
        assert_values(test_context, &y, ((double[]){20.001, 7}), 1e-6);
        test_free_tensors(test_context, &x, &weight, &bias, &z, &y);
    }
}

static void test_forward_per_group_parameters(void **state)
{
    affine_tensor x = create_f32(((double[]){1, 2, 3, 4, 5, 6, 7, 8}), 2, 2, 2), y = create_f32(NULL, 2, 2, 1);
    affine_tensor weight = create_f32(((double[]){1, 1, 10, -10}), 2, 1, 2),
                  bias = create_f32(((double[]){0.5, 100}), 2, 1);
    assert_ok(run_forward(.x = &x, .weight = &weight, .bias = &bias, .y = &y));
    assert_values(test_context, &y, ((double[]){3.5, 7.5, 90, 90}), 0);
    affine_tensor flat;
    assert_ok(affine_tensor_flatten(&x, 0, 1, &flat));
    assert_error(run_forward(.x = &flat, .weight = &weight, .y = &y), AFFINE_ERROR_SHAPE, "x must be [2, *, 2]");
    assert_ok(affine_tensor_flatten(&bias, 0, 1, &flat));
    assert_error(run_forward(.x = &x, .weight = &weight, .bias = &flat, .y = &y), AFFINE_ERROR_SHAPE,
                 "bias is [2] but must be [2, 1]");
    test_free_tensors(test_context, &x, &y, &weight, &bias);
}

static void test_forward_disjoint_columns_of_one_buffer(void **state)
{
    affine_tensor buffer = create_f32(((double[]){1, 2, -1, -1, 3, 4, -1, -1}), 2, 4),
                  weight = create_f32(((double[]){1, 10}), 1, 2);
    const affine_tensor x = test_slice_columns(&buffer, 0, 2), y = test_slice_columns(&buffer, 2, 1),
                        overlapping = test_slice_columns(&buffer, 1, 1);
    assert_ok(run_forward(.x = &x, .weight = &weight, .y = &y));
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &overlapping), AFFINE_ERROR_ARGUMENT, "overlaps x");
    assert_values(test_context, &buffer, ((double[]){1, 2, 21, -1, 3, 4, 43, -1}), 0);
    test_free_tensors(test_context, &buffer, &weight);
}

static void test_forward_invalid_arguments_preserve_output(void **state)
{
    const affine_status shape_error = AFFINE_ERROR_SHAPE, argument_error = AFFINE_ERROR_ARGUMENT;
    const double before[] = {1, 2, 3, 4, 5, 6, 7, 8, 9};
    affine_tensor x = create_f32(NULL, 3, 3), weight = create_f32(NULL, 3, 3), y = create_f32(before, 3, 3);
    affine_tensor wide = create_f32(NULL, 3, 4), short_bias = create_f32(NULL, 2),
                  f16_tensor = test_create_tensor(test_context, AFFINE_F16, NULL, 3, 3);
    const affine_tensor scalar = {.data = x.data},
                        offset_view = {.data = (float *)y.data + 1, .rank = 2, .shape = {3, 3}};
    affine_tensor small_stride = x, huge_stride = x;
    small_stride.row_stride = 2;
    huge_stride.row_stride = INT64_MAX;

    assert_error(run_forward(.x = &wide, .weight = &weight, .y = &y), shape_error,
                 "x is [3, 4] but the layer expects 3 features");
    assert_error(run_forward(.x = &x, .weight = &wide, .y = &y), shape_error, "3x3 and 4x3 cannot be multiplied");
    assert_error(run_forward(.x = &scalar, .weight = &weight, .y = &y), shape_error, "x is 0D and weight is 2D");
    assert_error(run_forward(.x = &x, .weight = &weight, .bias = &short_bias, .y = &y), shape_error,
                 "bias is [2] but must be [3]");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &wide), shape_error, "y is [3, 4] but must be [3, 3]");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &y, .residual = &wide), shape_error,
                 "residual is [3, 4]");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &y, .gated = true), shape_error, "two halves");
    assert_error(run_forward(.x = &small_stride, .weight = &weight, .y = &y), shape_error, "row_stride is 2");
    assert_error(run_forward(.x = &huge_stride, .weight = &weight, .y = &y), shape_error, "overflows");
    assert_error(run_forward(.x = &f16_tensor, .weight = &weight, .y = &y), argument_error,
                 "x is f16 and weight is f32");
    const affine_tensor f64_view = {.data = wide.data, .dtype = AFFINE_F64, .rank = 1, .shape = {3}};
    assert_error(run_forward(.x = &x, .weight = &weight, .bias = &f64_view, .y = &y), argument_error, "bias is f64");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &y, .activation = (affine_activation)7), argument_error,
                 "activation is 7");
    assert_error(run_forward(.x = &x, .y = &y), argument_error, "weight is NULL");
    assert_error(run_forward(.x = &y, .weight = &weight, .y = &y), argument_error, "overlaps x");
    assert_error(run_forward(.x = &x, .weight = &y, .y = &y), argument_error, "overlaps weight");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &y, .preactivation = &y), argument_error,
                 "overlaps preactivation");
    assert_error(run_forward(.x = &x, .weight = &weight, .y = &y, .residual = &offset_view), argument_error,
                 "overlaps residual");
    assert_error(affine_activate(test_context, AFFINE_ACTIVATION_RELU, &offset_view, &y), argument_error, "overlaps x");
    assert_error(affine_activate(test_context, AFFINE_ACTIVATION_RELU, &wide, &y), shape_error,
                 "y is [3, 3] but must be [3, 4]");
    assert_ok(affine_forward_prepare(test_context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y}));
    assert_values(test_context, &y, before, 0);
    assert_ok(run_forward(.x = &x, .weight = &weight, .y = &y));
    test_free_tensors(test_context, &x, &weight, &y, &wide, &short_bias, &f16_tensor);
}

static void test_activate_strided_rows_match_reference(void **state)
{
    enum { ROWS = 37, WIDTH = 75, COLUMNS = 67 };
    static double values[ROWS * WIDTH];
    for (int i = 0; i < ROWS * WIDTH; i++)
        values[i] = 12.0 * i / (ROWS * WIDTH) - 6;
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        for (affine_activation activation = 0; affine_activation_name(activation); activation++) {
            affine_tensor buffer = test_create_tensor(test_context, dtype, values, ROWS, WIDTH);
            const affine_tensor slice = test_slice_columns(&buffer, 3, COLUMNS);
            double *expected = test_read_tensor(test_context, &buffer);
            for (int i = 0; i < ROWS * WIDTH; i++)
                if (i % WIDTH >= 3 && i % WIDTH < 3 + COLUMNS)
                    expected[i] = affine_reference_activation(activation, expected[i]);
            assert_ok(affine_activate(test_context, activation, &slice, &slice));
            assert_values(test_context, &buffer, expected,
                          4 * test_get_unit_roundoff(dtype) +
                              48 * test_get_unit_roundoff(affine_get_accumulator_dtype(dtype)));
            free(expected);
            affine_tensor_free(test_context, &buffer);
        }
    }
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_forward_flattened_input_matches_pytorch),
                           cmocka_unit_test(test_forward_any_leading_dimensions),
                           cmocka_unit_test(test_forward_empty_dimensions),
                           cmocka_unit_test(test_forward_gated_residual_preactivation),
                           cmocka_unit_test(test_forward_per_group_parameters),
                           cmocka_unit_test(test_forward_disjoint_columns_of_one_buffer),
                           cmocka_unit_test(test_forward_invalid_arguments_preserve_output),
                           cmocka_unit_test(test_activate_strided_rows_match_reference))

/* The options of affine_forward and affine_backward, on values that are worked out by hand. tests/pytorch compares them
 * with autograd on random data. */
#include "dispatch/capture.h"

#include <math.h>
#include <stdlib.h>

#define create_tensor(dtype, values, ...) test_create_tensor(test_context, dtype, values, __VA_ARGS__)
#define create_f32(values, ...) create_tensor(AFFINE_F32, values, __VA_ARGS__)
#define run_forward(...) affine_forward(test_context, &(affine_forward_args){__VA_ARGS__})
#define run_backward(...) affine_backward(test_context, &(affine_backward_args){__VA_ARGS__})
#define VALUES(...) ((const double[]){__VA_ARGS__})

static void test_f32_x_is_not_rounded_to_weight_dtype(void **state)
{
    affine_tensor x = create_f32(VALUES(1 + 0x1p-15, -1), 2), weight = create_tensor(AFFINE_BF16, VALUES(2, 2), 1, 2),
                  bias = create_tensor(AFFINE_F16, VALUES(0x1p-14), 1), y = create_tensor(AFFINE_BF16, NULL, 1);
    assert_ok(run_forward(&x, &weight, &bias, .y = &y));
    assert_values(test_context, &y, VALUES(0x1p-13), 0);
    test_free_tensors(test_context, &x, &weight, &bias, &y);
}

/* In f16, grad_y would underflow to 0. */
static void test_f32_grad_y_is_not_rounded_to_x_dtype(void **state)
{
    affine_tensor x = create_tensor(AFFINE_F16, VALUES(3), 1, 1), weight = create_tensor(AFFINE_F16, VALUES(5), 1, 1),
                  z = create_tensor(AFFINE_F16, VALUES(15), 1, 1), grad_y = create_f32(VALUES(0x1p-40), 1, 1),
                  grad_x = create_f32(NULL, 1, 1), grad_weight = create_f32(NULL, 1, 1);
    for (int is_transposed = 0; is_transposed < 2; is_transposed++) {
        assert_ok(run_backward(&x, &weight, &z, &grad_y, &grad_x, &grad_weight, .activation = AFFINE_ACTIVATION_RELU,
                               .weight_transposed = is_transposed));
        assert_values(test_context, &grad_x, VALUES(0x5p-40), 0);
        assert_values(test_context, &grad_weight, VALUES(0x3p-40), 0);
    }
    test_free_tensors(test_context, &x, &weight, &z, &grad_y, &grad_x, &grad_weight);
}

static void test_scale_and_transposed_weight(void **state)
{
    affine_tensor x = create_f32(VALUES(1, 10), 1, 2), weight = create_f32(VALUES(1, 2, 3, 4, 5, 6), 2, 3),
                  bias = create_f32(VALUES(1, 1, 1), 3), y = create_f32(NULL, 1, 3),
                  grad_x = create_f32(VALUES(1, 2), 1, 2), grad_weight = create_f32(NULL, 2, 3),
                  grad_y = create_f32(VALUES(2, 0, 4), 1, 3);
    const double scale = 0.5;
    assert_ok(run_forward(&x, &weight, &bias, .y = &y, .scale = &scale, .weight_transposed = true));
    assert_values(test_context, &y, VALUES(21.5, 27, 32.5), 0);
    assert_ok(run_backward(&x, &weight, NULL, &grad_y, &grad_x, &grad_weight, &bias, .scale = &scale,
                           .weight_transposed = true, .accumulate_grad_x = true));
    assert_values(test_context, &grad_x, VALUES(8, 18), 0);
    assert_values(test_context, &grad_weight, VALUES(1, 0, 2, 10, 0, 20), 0);
    assert_values(test_context, &bias, VALUES(2, 0, 4), 0);
    test_free_tensors(test_context, &x, &weight, &bias, &y, &grad_x, &grad_weight, &grad_y);
}

static void test_gate_layouts(void **state)
{
    static const double expected_y[][2] = {{10, 0}, {10, -21}, {-6, 35}};
    static const double expected_grad_z[][4] = {{5, 0, 2, 0}, {5, 70, 2, -30}, {-3, 2, 70, 50}};
    affine_tensor x = create_f32(VALUES(1), 1), weight = create_f32(VALUES(2, -3, 5, 7), 4, 1), y = create_f32(NULL, 2),
                  z = create_f32(NULL, 4), grad_y = create_f32(VALUES(1, 10), 2), grad_bias = create_f32(NULL, 4),
                  grad_weight = create_f32(NULL, 4, 1);
    for (affine_gate_layout layout = AFFINE_GATE_FIRST; layout <= AFFINE_GATE_INTERLEAVED; layout++) {
        assert_ok(run_forward(&x, &weight, NULL, NULL, &y, &z, AFFINE_ACTIVATION_RELU, true, .gate_layout = layout));
        assert_ok(run_backward(&x, &weight, &z, &grad_y, NULL, &grad_weight, &grad_bias, AFFINE_ACTIVATION_RELU, true,
                               .gate_layout = layout));
        assert_values(test_context, &y, expected_y[layout], 0);
        assert_values(test_context, &grad_bias, expected_grad_z[layout], 0);
        assert_values(test_context, &grad_weight, expected_grad_z[layout], 0);
    }
    test_free_tensors(test_context, &x, &weight, &y, &z, &grad_y, &grad_bias, &grad_weight);
}

/* The mean square is 12.5, so the root is 4 with this epsilon. */
static void test_norm(void **state)
{
    affine_tensor x = create_f32(VALUES(3, 4), 2), norm_weight = create_tensor(AFFINE_BF16, VALUES(2, 1), 2),
                  weight = create_f32(VALUES(1, 2), 1, 2), y = create_f32(NULL, 1), grad_y = create_f32(VALUES(8), 1),
                  grad_x = create_f32(NULL, 2), grad_weight = create_f32(NULL, 1, 2), grad_norm = create_f32(NULL, 2);
    assert_ok(run_forward(&x, &weight, .y = &y, .norm_weight = &norm_weight, .norm_epsilon = 3.5));
    assert_values(test_context, &y, VALUES(3.5), 1e-6);
    assert_ok(run_backward(&x, &weight, NULL, &grad_y, &grad_x, &grad_weight, .norm_weight = &norm_weight,
                           .norm_epsilon = 3.5, .grad_norm_weight = &grad_norm));
    assert_values(test_context, &grad_x, VALUES(1.375, 0.5), 1e-6);
    assert_values(test_context, &grad_weight, VALUES(12, 8), 1e-6);
    assert_values(test_context, &grad_norm, VALUES(6, 16), 1e-6);
    test_free_tensors(test_context, &x, &norm_weight, &weight, &y, &grad_y, &grad_x, &grad_weight, &grad_norm);
}

/* Group 1 is empty, so its NaN weight must not matter. No group owns the last row. */
static void test_ragged_groups(void **state)
{
    affine_context *context = test_create_capturable_context((affine_context_options){0});
    affine_tensor x = create_f32(VALUES(1, 2, 3, 4), 4, 1), weight = create_f32(VALUES(10, NAN, 100), 3, 1, 1),
                  offsets = create_tensor(AFFINE_I32, VALUES(0, 1, 1, 3), 4), y = create_f32(VALUES(7, 7, 7, 7), 4, 1),
                  grad_weight = create_f32(NULL, 3, 1, 1), grad_bias = create_f32(NULL, 3, 1);
    test_begin_capture();
    assert_ok(affine_forward(context, &(affine_forward_args){&x, &weight, .y = &y, .group_offsets = &offsets}));
    assert_ok(affine_backward(context, &(affine_backward_args){&x, &weight, NULL, &x, &y, .group_offsets = &offsets,
                                                               .accumulate_grad_x = true}));
    assert_int_equal(test_end_capture_and_launch(), test_device == AFFINE_DEVICE_CUDA ? 2 : 0);
    assert_values(test_context, &y, VALUES(20, 400, 600, 7), 0);
    assert_ok(run_backward(&x, &weight, NULL, &x, &y, &grad_weight, &grad_bias, .group_offsets = &offsets));
    assert_values(test_context, &y, VALUES(10, 200, 300, 7), 0);
    assert_values(test_context, &grad_weight, VALUES(1, 0, 13), 0);
    assert_values(test_context, &grad_bias, VALUES(1, 0, 5), 0);
    test_free_tensors(test_context, &x, &weight, &offsets, &y, &grad_weight, &grad_bias);
    affine_context_destroy(context);
}

/* y is the middle of a buffer, whose first and last rows must keep their values. */
static void check_invalid_offsets(affine_dtype dtype, int64_t rows, const double *values)
{
    enum { WIDTH = 8 };
    affine_tensor x = create_tensor(dtype, NULL, rows, WIDTH), weight = create_tensor(dtype, NULL, 2, WIDTH, WIDTH),
                  offsets = create_tensor(AFFINE_I32, values, 3), buffer = create_tensor(dtype, NULL, rows + 2, WIDTH),
                  y;
    assert_ok(affine_tensor_slice(&buffer, 0, 1, rows, &y));
    double *before = test_read_tensor(test_context, &buffer);
    const affine_status status = run_forward(&x, &weight, .y = &y, .group_offsets = &offsets);
    assert_error(test_device == AFFINE_DEVICE_CPU ? status : affine_context_synchronize(test_context),
                 AFFINE_ERROR_ARGUMENT, "group_offsets");
    double *after = test_read_tensor(test_context, &buffer);
    assert_memory_equal(after, before, WIDTH * sizeof *after);
    assert_memory_equal(after + (rows + 1) * WIDTH, before + (rows + 1) * WIDTH, WIDTH * sizeof *after);
    free(before);
    free(after);
    test_free_tensors(test_context, &x, &weight, &offsets, &buffer);
}

static void test_invalid_offsets_are_reported(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F16; dtype++) {
        for (int64_t rows = 4; rows < 1000; rows *= 75) {
            check_invalid_offsets(dtype, rows, VALUES(0, 3, 2));
            check_invalid_offsets(dtype, rows, VALUES(-1, 2, 4));
            check_invalid_offsets(dtype, rows, VALUES(0, 2, INT32_MAX));
            check_invalid_offsets(dtype, rows, VALUES(4, 0, 0));
        }
    }
}

static void test_invalid_options_are_rejected(void **state)
{
    affine_tensor x = create_f32(NULL, 2, 2), weight = create_f32(NULL, 2, 2), y = create_f32(VALUES(1, 2, 3, 4), 2, 2),
                  experts = create_f32(NULL, 2, 2, 2), pair = create_f32(NULL, 2), triple = create_f32(NULL, 3), y_row;
    assert_ok(affine_tensor_wrap(test_context, y.data, AFFINE_F32, AFFINE_SHAPE(2), &y_row));
    const affine_status argument_error = AFFINE_ERROR_ARGUMENT, shape_error = AFFINE_ERROR_SHAPE;
    assert_error(run_forward(&x, &weight, .y = &y, .scale = &(double){1e39}), argument_error, "scale is 1e+39");
    assert_error(run_forward(&x, &weight, .y = &y, .gate_layout = AFFINE_GATE_SECOND), argument_error,
                 "gated is false");
    assert_error(run_forward(&x, &weight, .y = &y, .gate_layout = (affine_gate_layout)3), argument_error,
                 "gate_layout is 3");
    assert_error(run_forward(&x, &weight, .y = &y, .norm_weight = &triple), shape_error,
                 "norm_weight is [3] but must be [2]");
    assert_error(run_forward(&x, &weight, .y = &y, .norm_weight = &pair, .norm_epsilon = -1), argument_error,
                 "norm_epsilon is -1");
    assert_error(run_forward(&x, &weight, .y = &y, .norm_weight = &y_row), argument_error, "overlaps norm_weight");
    assert_error(run_forward(&x, &weight, .y = &y, .group_offsets = &pair), shape_error, "group_offsets requires");
    assert_error(run_forward(&x, &experts, .y = &y, .group_offsets = &pair), shape_error,
                 "group_offsets is [2] but must be [3]");
    assert_error(run_forward(&x, &experts, .y = &y, .group_offsets = &triple), argument_error, "must be i32");
    assert_error(run_backward(&x, &weight, NULL, &x, &y, .grad_norm_weight = &pair), argument_error,
                 "norm_weight is NULL");
    assert_values(test_context, &y, VALUES(1, 2, 3, 4), 0);
    test_free_tensors(test_context, &x, &weight, &y, &experts, &pair, &triple);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_f32_x_is_not_rounded_to_weight_dtype),
                           cmocka_unit_test(test_f32_grad_y_is_not_rounded_to_x_dtype),
                           cmocka_unit_test(test_scale_and_transposed_weight), cmocka_unit_test(test_gate_layouts),
                           cmocka_unit_test(test_norm), cmocka_unit_test(test_ragged_groups),
                           cmocka_unit_test(test_invalid_offsets_are_reported),
                           cmocka_unit_test(test_invalid_options_are_rejected))

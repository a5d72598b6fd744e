/* affine_tensor_copy, and the integer dtypes. */
#include "dispatch/capture.h"

#include <math.h>
#include <stdlib.h>

static affine_tensor view_host(void *data, affine_dtype dtype, int64_t rows, int64_t columns)
{
    return (affine_tensor){data, dtype, AFFINE_DEVICE_CPU, .rank = 2, .shape = {rows, columns}};
}

static double round_to(affine_dtype dtype, double value)
{
    double stored;
    affine_store(&stored, dtype, 0, value);
    return affine_load(&stored, dtype, 0);
}

/* The first two values round differently if they pass through f32. */
static void test_copy_rounds_once_between_any_dtypes(void **state)
{
    enum { COUNT = 11 };
    const double values[COUNT] = {257 + 0x1p-40, 2049 + 0x1p-40, 259, -65520, 1e300, NAN,
                                  0x3p-25,       0x1p-133,       0.1, -7,     0};
    for (affine_dtype source_dtype = AFFINE_F32; source_dtype <= AFFINE_F64; source_dtype++) {
        for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
            affine_tensor source = test_create_tensor(test_context, source_dtype, values, COUNT),
                          destination = test_create_tensor(test_context, dtype, NULL, COUNT);
            double expected[COUNT];
            for (int i = 0; i < COUNT; i++)
                expected[i] = round_to(dtype, round_to(source_dtype, values[i]));
            assert_ok(affine_tensor_copy(test_context, &source, &destination));
            assert_values(test_context, &destination, expected, 0);
            test_free_tensors(test_context, &source, &destination);
        }
    }
}

static void test_copy_between_strided_views(void **state)
{
    affine_tensor rows = test_create_tensor(test_context, AFFINE_BF16, ((double[]){1, 2, 3, 4}), 1, 2, 2),
                  buffer = test_create_tensor(test_context, AFFINE_F32, (double[18]){0}, 2, 3, 3), source = rows,
                  destination;
    source.shape[0] = 2;
    source.group_stride = AFFINE_BROADCAST;
    assert_ok(affine_tensor_slice(&buffer, 1, 1, 2, &destination));
    assert_ok(affine_tensor_slice(&destination, 2, 1, 2, &destination));
    assert_ok(affine_tensor_copy(test_context, &source, &destination));
    assert_values(test_context, &buffer, ((double[]){0, 0, 0, 0, 1, 2, 0, 3, 4, 0, 0, 0, 0, 1, 2, 0, 3, 4}), 0);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F16; dtype++) {
        float host[8];
        const affine_tensor host_view = {host, dtype, AFFINE_DEVICE_CPU, .rank = 3, .shape = {2, 2, 2}};
        assert_ok(affine_tensor_copy(test_context, &destination, &host_view));
        assert_ok(affine_context_synchronize(test_context));
        for (int i = 0; i < 8; i++)
            assert_near(affine_load(host, dtype, i), 1 + i % 4, 0);
    }
    test_free_tensors(test_context, &rows, &buffer);
}

static void test_host_copies_are_captured(void **state)
{
    affine_context *context = test_create_capturable_context((affine_context_options){0});
    float input[] = {1, 257, -1, 3, 4, -1};
    double output[4] = {0};
    affine_tensor tensor = test_create_tensor(context, AFFINE_BF16, NULL, 2, 2),
                  source = view_host(input, AFFINE_F32, 2, 2);
    const affine_tensor destination = view_host(output, AFFINE_F64, 2, 2);
    source.row_stride = 3;
    test_begin_capture();
    assert_ok(affine_tensor_copy(context, &source, &tensor));
    assert_ok(affine_tensor_copy(context, &tensor, &destination));
    assert_near(output[0], test_device == AFFINE_DEVICE_CPU, 0);
    test_end_capture_and_launch();
    assert_memory_equal(output, ((double[]){1, 256, 3, 4}), sizeof output);
    affine_tensor_free(context, &tensor);
    affine_context_destroy(context);
}

static void test_host_copy_exceeds_staging_block(void **state)
{
    enum { ROWS = 3, COLUMNS = 1500001, PERIOD = 251 };
    float *values = test_allocate_array((size_t)ROWS * COLUMNS, sizeof *values);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        values[i] = (float)(i % PERIOD);
    affine_tensor tensor;
    const affine_tensor host = view_host(values, AFFINE_F32, ROWS, COLUMNS);
    assert_ok(affine_tensor_alloc(test_context, AFFINE_BF16, AFFINE_SHAPE(ROWS, COLUMNS), &tensor));
    assert_ok(affine_tensor_copy(test_context, &host, &tensor));
    double *actual = test_read_tensor(test_context, &tensor);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        assert_near(actual[i], i % PERIOD, 0);
    affine_tensor_free(test_context, &tensor);
    free(actual);
    free(values);
}

static void test_integers_are_copied_exactly(void **state)
{
    int64_t values[] = {INT64_MAX, -100, INT64_C(0x7FF0000000000001)}, actual[3];
    for (affine_dtype dtype = AFFINE_I32; dtype <= AFFINE_I64; dtype++) {
        const int64_t count = (int64_t)(sizeof values / affine_dtype_size(dtype));
        const affine_tensor host = view_host(values, dtype, 1, count);
        affine_tensor first, second;
        assert_ok(affine_tensor_alloc(test_context, dtype, AFFINE_SHAPE(1, count), &first));
        assert_ok(affine_tensor_alloc(test_context, dtype, AFFINE_SHAPE(1, count), &second));
        assert_ok(affine_tensor_copy(test_context, &host, &first));
        assert_ok(affine_tensor_copy(test_context, &first, &second));
        assert_ok(affine_tensor_read(test_context, &second, actual, dtype, count));
        assert_memory_equal(actual, values, sizeof values);
        test_free_tensors(test_context, &first, &second);
    }
}

static void test_arithmetic_rejects_integers(void **state)
{
    affine_context *context = test_context;
    const double ones[] = {1};
    affine_tensor integers = test_create_tensor(context, AFFINE_I32, ones, 1, 1),
                  x = test_create_tensor(context, AFFINE_F32, ones, 1, 1),
                  y = test_create_tensor(context, AFFINE_F32, ones, 1, 1);
    const affine_status error = AFFINE_ERROR_ARGUMENT;
    assert_error(affine_forward(context, &(affine_forward_args){&integers, &integers, .y = &y}), error, "x is i32");
    assert_error(affine_forward(context, &(affine_forward_args){&x, &integers, .y = &y}), error, "weight is i32");
    assert_error(affine_forward(context, &(affine_forward_args){&x, &x, .y = &integers}), error, "y is i32");
    assert_error(affine_backward(context, &(affine_backward_args){&x, &x, .grad_y = &integers, .grad_x = &y}), error,
                 "grad_y is i32");
    assert_error(affine_activate(context, AFFINE_ACTIVATION_RELU, &integers, &integers), error, "x is i32");
    assert_error(affine_loss(context, &(affine_loss_args){AFFINE_LOSS_MSE, .y = &x, .target = &integers}), error,
                 "i32");
    assert_error(affine_tensor_copy(context, &integers, &y), error, "cannot convert i32 to f32");
    assert_error(affine_tensor_write(context, &integers, (int64_t[]){5}, AFFINE_I64, 1), error,
                 "cannot convert i64 to i32");
    assert_values(context, &integers, ones, 0);
    test_free_tensors(context, &integers, &x, &y);
}

static void test_copy_invalid_arguments(void **state)
{
    const double values[] = {1, 2, 3, 4};
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, values, 4), head, tail, other_device = tensor;
    assert_ok(affine_tensor_slice(&tensor, 0, 0, 3, &head));
    assert_ok(affine_tensor_slice(&tensor, 0, 1, 3, &tail));
    other_device.device = AFFINE_DEVICE_CUDA;
    other_device.device_index = 5;
    assert_error(affine_tensor_copy(test_context, &head, &tail), AFFINE_ERROR_ARGUMENT, "overlaps source");
    assert_error(affine_tensor_copy(test_context, &head, &tensor), AFFINE_ERROR_SHAPE,
                 "destination is [4] but source is [3]");
    assert_error(affine_tensor_copy(test_context, NULL, &tensor), AFFINE_ERROR_ARGUMENT, "source is NULL");
    assert_error(affine_tensor_copy(test_context, &other_device, &tensor), AFFINE_ERROR_ARGUMENT, "is on GPU 5");
    assert_ok(affine_tensor_copy(test_context, &tensor, &tensor));
    assert_values(test_context, &tensor, values, 0);
    affine_tensor_free(test_context, &tensor);
}

TEST_MAIN(cmocka_unit_test(test_copy_rounds_once_between_any_dtypes), cmocka_unit_test(test_copy_between_strided_views),
          cmocka_unit_test(test_host_copies_are_captured), cmocka_unit_test(test_host_copy_exceeds_staging_block),
          cmocka_unit_test(test_integers_are_copied_exactly), cmocka_unit_test(test_arithmetic_rejects_integers),
          cmocka_unit_test(test_copy_invalid_arguments))

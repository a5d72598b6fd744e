/* affine_tensor_slice, and calls on tensors that have a group_stride. */
#include "dispatch/capture.h"

#define create_f32(values, ...) test_create_tensor(test_context, AFFINE_F32, values, __VA_ARGS__)
#define run_forward(...) affine_forward(test_context, &(affine_forward_args){__VA_ARGS__})

static const double counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

static affine_tensor slice(const affine_tensor *tensor, int dim, int64_t start, int64_t length)
{
    affine_tensor view;
    assert_ok(affine_tensor_slice(tensor, dim, start, length, &view));
    return view;
}

static void test_slice_selects_each_dimension(void **state)
{
    affine_tensor tensor = create_f32(counting, 2, 3, 2);
    const affine_tensor group = slice(&tensor, 0, 1, 1), tail = slice(&tensor, 1, 1, 2),
                        last = slice(&tensor, -2, -1, 1), column = slice(&tail, -1, 1, 1),
                        empty = slice(&tail, 0, 2, 0);
    assert_values(test_context, &group, counting + 6, 0);
    assert_values(test_context, &tail, ((double[]){2, 3, 4, 5, 8, 9, 10, 11}), 0);
    assert_values(test_context, &last, ((double[]){4, 5, 10, 11}), 0);
    assert_values(test_context, &column, ((double[]){3, 5, 9, 11}), 0);
    assert_true(tail.group_stride == 6 && last.group_stride == 0 && last.row_stride == 6 && empty.shape[0] == 0);
    test_write_tensor(test_context, &column, (double[]){-1, -2, -3, -4});
    assert_values(test_context, &tensor, ((double[]){0, 1, 2, -1, 4, -2, 6, 7, 8, -3, 10, -4}), 0);
    affine_tensor_free(test_context, &tensor);
}

static void test_reshape_keeps_group_stride(void **state)
{
    affine_tensor tensor = create_f32(counting, 2, 3, 2), view;
    const affine_tensor tail = slice(&tensor, 1, 1, 2);
    for (int rank = 2; rank <= 4; rank++) {
        assert_ok(affine_tensor_reshape(&tail, rank, (int64_t[]){2, -1, 1, 2}, &view));
        assert_values(test_context, &view, ((double[]){2, 3, 4, 5, 8, 9, 10, 11}), 0);
    }
    assert_error(affine_tensor_flatten(&tail, 0, 1, &view), AFFINE_ERROR_SHAPE, "group_stride 6 to [4, 2]");
    affine_tensor_free(test_context, &tensor);
}

static void test_invalid_views_are_rejected(void **state)
{
    affine_tensor tensor = create_f32(NULL, 2, 2, 3, 2), view = {.rank = -5};
    assert_error(affine_tensor_slice(&tensor, 4, 0, 1, &view), AFFINE_ERROR_SHAPE, "dim is 4");
    assert_error(affine_tensor_slice(&tensor, 2, 2, 2, &view), AFFINE_ERROR_SHAPE, "start 2 and length 2 exceed");
    assert_error(affine_tensor_slice(&tensor, 2, -4, 1, &view), AFFINE_ERROR_SHAPE, "start -4");
    assert_error(affine_tensor_slice(&tensor, 2, 1, INT64_MAX, &view), AFFINE_ERROR_SHAPE, "exceed");
    assert_error(affine_tensor_slice(&tensor, 2, 1, 2, &view), AFFINE_ERROR_UNSUPPORTED, "contiguous copy");
    assert_int_equal(view.rank, -5);
    const struct {
        int rank;
        int64_t group_stride;
        const char *message;
    } cases[] = {{4, 11, "less than the 12"}, {4, -2, "is -2"}, {4, INT64_MAX, "overflows"}, {2, 8, "requires rank 3"}};
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        view = tensor;
        view.rank = cases[i].rank;
        view.group_stride = cases[i].group_stride;
        assert_error(affine_activate(test_context, AFFINE_ACTIVATION_RELU, &view, &view), AFFINE_ERROR_SHAPE,
                     cases[i].message);
    }
    affine_tensor_free(test_context, &tensor);
}

/* The slices of one buffer interleave without sharing an element. */
static void test_forward_on_slices_of_one_buffer(void **state)
{
    affine_context *context = test_create_capturable_context((affine_context_options){0});
    affine_tensor buffer = create_f32(counting, 2, 3, 2), weight = create_f32(((double[]){10}), 1, 1);
    const affine_tensor tail = slice(&buffer, 1, 1, 2), x = slice(&tail, 2, 0, 1), y = slice(&tail, 2, 1, 1);
    const affine_forward_args args = {&x, &weight, .residual = &y, .y = &y};
    assert_ok(affine_forward_prepare(context, &args));
    test_begin_capture();
    assert_ok(affine_forward(context, &args));
    test_end_capture_and_launch();
    const double expected[] = {0, 1, 2, 23, 4, 45, 6, 7, 8, 89, 10, 111};
    assert_values(test_context, &buffer, expected, 0);

    const affine_tensor head = slice(&buffer, 1, 0, 2), overlapping = slice(&head, 2, 0, 1);
    affine_tensor broadcast = y;
    broadcast.group_stride = AFFINE_BROADCAST;
    assert_error(run_forward(&x, &weight, .y = &overlapping), AFFINE_ERROR_ARGUMENT, "overlaps x");
    assert_error(run_forward(&x, &weight, .y = &broadcast), AFFINE_ERROR_ARGUMENT, "y is written");
    assert_error(run_forward(&x, &weight, .y = &tail), AFFINE_ERROR_ARGUMENT, "overlaps x");
    assert_error(run_forward(&x, &weight, .y = &y, .gated = true), AFFINE_ERROR_SHAPE, "two halves");
    assert_values(test_context, &buffer, expected, 0);
    test_free_tensors(test_context, &buffer, &weight);
    affine_context_destroy(context);
}

static void test_one_x_serves_all_groups(void **state)
{
    affine_context *context = test_create_context((affine_context_options){0});
    affine_tensor rows = create_f32(((double[]){1, 2, 3, 4}), 2, 2), weight = create_f32(counting, 3, 1, 2),
                  y = create_f32(NULL, 3, 2, 1), x;
    assert_ok(
        affine_tensor_wrap_strided(context, rows.data, AFFINE_F32, AFFINE_SHAPE(3, 2, 2), (int64_t[]){0, 2, 1}, &x));
    assert_int_equal(x.group_stride, AFFINE_BROADCAST);
    assert_ok(affine_forward(context, &(affine_forward_args){&x, &weight, .y = &y}));
    assert_values(context, &y, ((double[]){2, 4, 8, 18, 14, 32}), 0);
    assert_int_equal(context->device->staging.size, 0);
    test_free_tensors(test_context, &rows, &weight, &y);
    affine_context_destroy(context);
}

static void test_activate_in_place_on_slice(void **state)
{
    affine_tensor buffer = create_f32(((double[]){-1, -2, 3, -4, 5, -6}), 2, 3, 1);
    const affine_tensor tail = slice(&buffer, 1, 1, 2);
    assert_ok(affine_activate(test_context, AFFINE_ACTIVATION_RELU, &tail, &tail));
    assert_values(test_context, &buffer, ((double[]){-1, 0, 3, -4, 5, 0}), 0);
    assert_error(affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_MSE, .y = &tail, .target = &tail}),
                 AFFINE_ERROR_UNSUPPORTED, "y has group_stride 3");
    affine_tensor_free(test_context, &buffer);
}

TEST_MAIN(cmocka_unit_test(test_slice_selects_each_dimension), cmocka_unit_test(test_reshape_keeps_group_stride),
          cmocka_unit_test(test_invalid_views_are_rejected), cmocka_unit_test(test_forward_on_slices_of_one_buffer),
          cmocka_unit_test(test_one_x_serves_all_groups), cmocka_unit_test(test_activate_in_place_on_slice))

/* The two losses against their definitions. */
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

#define run_loss(...) affine_loss(test_context, &(affine_loss_args){__VA_ARGS__})

/* Returns the loss, and overwrites y with the gradient. */
static double compute_cross_entropy(double *y, const double *labels, int64_t rows, int64_t class_count)
{
    double loss = 0;
    for (int64_t i = 0; i < rows; i++, y += class_count) {
        double sum = 0;
        for (int64_t j = 0; j < class_count; j++)
            sum += exp(y[j]);
        loss += log(sum) - y[(int64_t)labels[i]];
        for (int64_t j = 0; j < class_count; j++)
            y[j] = (exp(y[j]) / sum - (j == (int64_t)labels[i])) / (double)rows;
    }
    return loss / (double)rows;
}

static double compute_mse(double *y, const double *target, int64_t count)
{
    double loss = 0;
    for (int64_t i = 0; i < count; i++) {
        loss += (y[i] - target[i]) * (y[i] - target[i]);
        y[i] = 2 * (y[i] - target[i]) / (double)count;
    }
    return loss / (double)count;
}

static void check_loss(affine_loss_kind kind, affine_dtype dtype, int64_t rows, int64_t class_count, bool in_place)
{
    const bool is_mse = kind == AFFINE_LOSS_MSE;
    const affine_dtype accumulator_dtype = affine_get_accumulator_dtype(dtype);
    double *labels = test_allocate_array((size_t)rows, sizeof *labels);
    for (int64_t i = 0; i < rows; i++)
        labels[i] = (double)((7 * i + class_count - 1) % class_count);
    affine_tensor buffer = test_create_tensor(test_context, dtype, NULL, rows, class_count + 1),
                  gradient_buffer = test_create_tensor(test_context, accumulator_dtype, NULL, rows, class_count);
    affine_tensor target = is_mse ? test_create_tensor(test_context, AFFINE_F32, NULL, rows, class_count)
                                  : test_create_tensor(test_context, AFFINE_F32, labels, rows);
    affine_tensor loss = test_create_tensor(test_context, accumulator_dtype, NULL, 1);
    const affine_tensor y = test_slice_columns(&buffer, 1, class_count), *grad_y = in_place ? &y : &gradient_buffer;
    double *expected = test_read_tensor(test_context, &y), *targets = test_read_tensor(test_context, &target);
    const double expected_loss = is_mse ? compute_mse(expected, targets, rows * class_count)
                                        : compute_cross_entropy(expected, targets, rows, class_count);

    assert_ok(run_loss(kind, &y, &target, .loss = &loss, .grad_y = grad_y));
    assert_values(test_context, &loss, &expected_loss,
                  64 * test_get_unit_roundoff(accumulator_dtype) * (1 + expected_loss));
    const double max_gradient = is_mse ? 4 / (double)(rows * class_count) : 1 / (double)rows;
    assert_values(test_context, grad_y, expected,
                  affine_get_rounding_error(grad_y->dtype, max_gradient) +
                      16 * test_get_unit_roundoff(accumulator_dtype) * max_gradient);
    free(labels);
    free(expected);
    free(targets);
    test_free_tensors(test_context, &buffer, &gradient_buffer, &target, &loss);
}

static void test_losses_match_definitions(void **state)
{
    static const int64_t sizes[][2] = {{1, 1}, {5, 10}, {300, 33}, {3, 2500}, {700, 1}, {9, 300}, {70, 64}};
    for (int i = 0; i < 2 * 4 * 7; i++)
        check_loss((affine_loss_kind)(i / 28), (affine_dtype)(i % 4), sizes[i % 7][0], sizes[i % 7][1], i % 3 == 0);
}

static void test_loss_extreme_logits_and_empty_input(void **state)
{
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, ((double[]){1e4, -INFINITY, 1e4 - 200}), 3);
    affine_tensor target = test_create_tensor_from_shape(test_context, AFFINE_F32, (double[]){2}, 0, NULL),
                  loss = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
    assert_ok(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .loss = &loss));
    assert_ok(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .grad_y = &y));
    assert_values(test_context, &loss, (double[]){200}, 1e-4);
    assert_values(test_context, &y, ((double[]){1, 0, -1}), 1e-6);
    const affine_tensor no_rows = {.rank = 2, .shape = {0, 3}};
    assert_ok(run_loss(AFFINE_LOSS_MSE, &no_rows, &no_rows, .loss = &loss));
    assert_values(test_context, &loss, (double[]){NAN}, 0);
    test_free_tensors(test_context, &y, &target, &loss);
}

static void test_cross_entropy_invalid_label_is_reported(void **state)
{
    static const double invalid_labels[] = {2, -1, 0.5, NAN, 1e30};
    for (size_t i = 0; i < AFFINE_COUNT(invalid_labels); i++) {
        affine_tensor y = test_create_tensor(test_context, AFFINE_F32, ((double[]){1, 1, 3, 4}), 2, 2),
                      loss = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
        affine_tensor target = test_create_tensor(test_context, AFFINE_F32, ((double[]){0, invalid_labels[i]}), 2);
        const affine_status status = run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .loss = &loss, .grad_y = &y);
        if (test_device == AFFINE_DEVICE_CPU) {
            assert_error(status, AFFINE_ERROR_ARGUMENT, "not one of the 2 classes");
            assert_values(test_context, &y, ((double[]){1, 1, 3, 4}), 0);
        } else {
            assert_ok(status);
            assert_error(affine_context_synchronize(test_context), AFFINE_ERROR_ARGUMENT,
                         "not a class index from 0 to 1");
            assert_values(test_context, &loss, (double[]){NAN}, 0);
            assert_values(test_context, &y, ((double[]){-0.25, 0.25, 0, 0}), 1e-7);
        }
        test_free_tensors(test_context, &y, &target, &loss);
    }
}

static void test_invalid_label_is_reported_without_loss_tensor(void **state)
{
    affine_tensor y = test_create_tensor(test_context, AFFINE_F16, NULL, 1, 3),
                  target = test_create_tensor(test_context, AFFINE_F32, (double[]){3}, 1);
    double gradient[3];
    affine_status status = run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .grad_y = &y);
    if (test_device == AFFINE_DEVICE_CUDA && status == AFFINE_OK)
        status = affine_tensor_read(test_context, &y, gradient, AFFINE_F64, 3);
    assert_error(status, AFFINE_ERROR_ARGUMENT, "is 3, which is not");
    assert_ok(affine_context_synchronize(test_context));
    test_free_tensors(test_context, &y, &target);
}

static affine_tensor create_constant_row(double value, int64_t count)
{
    double *values = test_allocate_array((size_t)count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = value;
    const affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, values, count);
    free(values);
    return tensor;
}

/* Equal terms make the rounding errors of a sequential f32 sum add up. */
static void test_long_sums_keep_f32_accuracy(void **state)
{
    enum { COUNT = 1 << 19 };
    const double value = -0.7F, zero = 0;
    affine_tensor y = create_constant_row(value, COUNT), zeros = create_constant_row(0, COUNT);
    affine_tensor loss = test_create_tensor(test_context, AFFINE_F64, NULL, 1);
    assert_ok(run_loss(AFFINE_LOSS_MSE, &y, &zeros, .loss = &loss));
    assert_values(test_context, &loss, (double[]){value * value}, 1e-6 * value * value);

    const affine_tensor label = {.data = zeros.data}, first_logit = {.data = y.data};
    assert_ok(affine_tensor_write(test_context, &first_logit, &zero, AFFINE_F64, 1));
    assert_ok(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, &label, .grad_y = &y));
    const double probability = exp(value) / (1 + (COUNT - 1) * exp(value));
    double *gradient = test_read_tensor(test_context, &y);
    assert_near(gradient[1], probability, 1e-6 * probability);
    free(gradient);
    test_free_tensors(test_context, &y, &zeros, &loss);
}

static void test_loss_invalid_arguments(void **state)
{
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 3),
                  f16_tensor = test_create_tensor(test_context, AFFINE_F16, NULL, 2);
    assert_error(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, .target = &y), AFFINE_ERROR_SHAPE,
                 "target is [2, 3] but must be [2]");
    assert_error(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &y, .target = &f16_tensor), AFFINE_ERROR_ARGUMENT,
                 "classes must be f32");
    assert_error(run_loss(AFFINE_LOSS_MSE, &y, .target = &f16_tensor), AFFINE_ERROR_SHAPE,
                 "target is [2] but must be [2, 3]");
    assert_error(run_loss(AFFINE_LOSS_MSE, &y, &y, .loss = &f16_tensor), AFFINE_ERROR_SHAPE, "one element");
    assert_error(run_loss(AFFINE_LOSS_MSE, &y, &y, .grad_y = &y), AFFINE_ERROR_ARGUMENT, "overlaps target");
    assert_error(run_loss(AFFINE_LOSS_CROSS_ENTROPY, &(affine_tensor){.rank = 2, .shape = {0, (1 << 24) + 1}},
                          .target = &(affine_tensor){.rank = 1}),
                 AFFINE_ERROR_SHAPE, "16777217 classes");
    assert_error(run_loss((affine_loss_kind)2, &y, .target = &y), AFFINE_ERROR_ARGUMENT, "kind is 2");
    test_free_tensors(test_context, &y, &f16_tensor);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_losses_match_definitions),
                           cmocka_unit_test(test_loss_extreme_logits_and_empty_input),
                           cmocka_unit_test(test_cross_entropy_invalid_label_is_reported),
                           cmocka_unit_test(test_invalid_label_is_reported_without_loss_tensor),
                           cmocka_unit_test(test_long_sums_keep_f32_accuracy),
                           cmocka_unit_test(test_loss_invalid_arguments))

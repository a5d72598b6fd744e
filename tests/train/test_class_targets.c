/* Cross-entropy with integer targets and ignored rows, and the scale of a loss. */
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

/* Every `period`-th row is ignored, and has NaN logits. The others have equal logits, so their loss is log(classes). */
static void check_ignored_rows(affine_dtype target_dtype, int64_t rows, int64_t classes, int64_t period)
{
    const double scale = 0.25;
    const int64_t count = rows - (rows + period - 1) / period;
    double *targets = test_allocate_array((size_t)rows, sizeof *targets);
    double *logits = test_allocate_array((size_t)(rows * classes), sizeof *logits);
    double *gradients = test_allocate_array((size_t)(rows * classes), sizeof *gradients);
    for (int64_t i = 0; i < rows * classes; i++) {
        const int64_t row = i / classes, label = 5 * row % classes;
        const bool is_ignored = row % period == 0;
        targets[row] = is_ignored ? AFFINE_IGNORE_INDEX : (double)label;
        logits[i] = is_ignored ? NAN : 3;
        gradients[i] = is_ignored ? 0 : scale * (1 / (double)classes - (i % classes == label)) / (double)count;
    }
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, logits, rows, classes),
                  target = test_create_tensor(test_context, target_dtype, targets, rows),
                  loss = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
    assert_ok(
        affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_CROSS_ENTROPY, &y, &target, &loss, &y, &scale}));
    assert_values(test_context, &loss, &(double){count > 0 ? scale * log((double)classes) : NAN}, 3e-7);
    assert_values(test_context, &y, gradients, 1e-7 / (double)affine_max(count, 1));
    free(targets);
    free(logits);
    free(gradients);
    test_free_tensors(test_context, &y, &target, &loss);
}

static void test_ignored_rows_are_not_in_the_mean(void **state)
{
    check_ignored_rows(AFFINE_I32, 7, 11, 3);
    check_ignored_rows(AFFINE_I64, 5, 1100, 2);
    check_ignored_rows(AFFINE_I64, 2048, 3, 5);
    check_ignored_rows(AFFINE_I32, 4500, 3, 7); /* A GPU counts these rows in a launch of its own. */
    check_ignored_rows(AFFINE_I64, 4, 11, 1);
}

static void test_invalid_integer_target_is_refused(void **state)
{
    static const double targets[] = {-1, 3, 0x1p32, 0x1p32 - 100};
    for (size_t i = 0; i < AFFINE_COUNT(targets); i++) {
        affine_tensor y = test_create_tensor(test_context, AFFINE_F32, NULL, 1, 3),
                      target = test_create_tensor(test_context, AFFINE_I64, &targets[i], 1);
        const affine_status status =
            affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .grad_y = &y});
        assert_error(status == AFFINE_OK ? affine_context_synchronize(test_context) : status, AFFINE_ERROR_ARGUMENT,
                     "which is not");
        test_free_tensors(test_context, &y, &target);
    }
}

static void test_scale_multiplies_squared_error(void **state)
{
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, ((double[]){3, 1}), 2),
                  target = test_create_tensor(test_context, AFFINE_F32, ((double[]){1, 2}), 2),
                  loss = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
    double scale = 0.5;
    const affine_loss_args args = {AFFINE_LOSS_MSE, &y, &target, &loss, &y, &scale};
    assert_ok(affine_loss(test_context, &args));
    assert_values(test_context, &loss, &(double){1.25}, 0);
    assert_values(test_context, &y, ((double[]){1, -0.5}), 0);
    scale = INFINITY;
    assert_error(affine_loss(test_context, &args), AFFINE_ERROR_ARGUMENT, "scale is inf");
    test_free_tensors(test_context, &y, &target, &loss);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_ignored_rows_are_not_in_the_mean),
                           cmocka_unit_test(test_invalid_integer_target_is_refused),
                           cmocka_unit_test(test_scale_multiplies_squared_error))

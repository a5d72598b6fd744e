/* The autotuner on the device's real kernels. */
#include "context.h"
#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct trial_counter {
    int problem_count;
    char problem[640];
};

static void count_trial(const affine_trial *trial, void *user)
{
    struct trial_counter *trial_counter = user;
    if (!trial->correct || !(trial->microseconds > 0))
        test_fail("%s, variant %d, failed on %s: %s", trial->kernel, trial->variant, trial->problem,
                  affine_last_error());
    trial_counter->problem_count += strcmp(trial_counter->problem, trial->problem) != 0;
    snprintf(trial_counter->problem, sizeof trial_counter->problem, "%s", trial->problem);
}

static int tune_and_count_problems(affine_context *context)
{
    struct trial_counter trial_counter = {0};
    assert_ok(affine_context_tune(context, &(affine_tune_options){count_trial, &trial_counter}));
    return trial_counter.problem_count;
}

/* A small l2_bytes reduces the number of weight buffers that the autotuner rotates, which keeps the test short. */
static affine_context *create_small_l2_context(void)
{
    affine_context *context = test_create_context((affine_context_options){0});
    context->device->properties.l2_bytes = 4096;
    return context;
}

static void test_autotune_forward_tuned_once_with_same_result(void **state)
{
    affine_context *context = create_small_l2_context();
    affine_tensor x_buffer = test_create_tensor(context, AFFINE_F32, NULL, 2, 3, 41), x = x_buffer;
    affine_tensor weight = test_create_tensor(context, AFFINE_F32, NULL, 2, 10, 33),
                  bias = test_create_tensor(context, AFFINE_F32, NULL, 2, 10);
    affine_tensor y = test_create_tensor(context, AFFINE_F32, NULL, 2, 3, 5),
                  z = test_create_tensor(context, AFFINE_F32, NULL, 2, 3, 10);
    affine_tensor residual = test_create_tensor(context, AFFINE_F32, NULL, 2, 3, 5);
    x.data = (float *)x_buffer.data + 1;
    x.shape[2] = 33;
    x.row_stride = 41;
    const affine_forward_args args = {&x, &weight, &bias, &residual, &y, &z, AFFINE_ACTIVATION_SILU, .gated = true};
    assert_ok(affine_forward(context, &args));
    double *before = test_read_tensor(context, &y);
    assert_int_equal(tune_and_count_problems(context), 1);
    assert_values(context, &y, before, 0);
    assert_ok(affine_forward(context, &args));
    assert_values(context, &y, before, 1e-4);
    assert_int_equal(tune_and_count_problems(context), 0);
    free(before);
    test_free_tensors(context, &x_buffer, &weight, &bias, &y, &z, &residual);
    affine_context_destroy(context);
}

static void test_autotune_backward_tunes_both_gemms(void **state)
{
    affine_context *context = create_small_l2_context();
    affine_tensor x = test_create_tensor(context, AFFINE_BF16, NULL, 17, 5),
                  grad_x = test_create_tensor(context, AFFINE_BF16, NULL, 17, 5);
    affine_tensor weight = test_create_tensor(context, AFFINE_BF16, NULL, 3, 5),
                  grad_y = test_create_tensor(context, AFFINE_BF16, NULL, 17, 3);
    affine_tensor grad_weight = test_create_tensor(context, AFFINE_F32, NULL, 3, 5);
    assert_ok(affine_backward(context, &(affine_backward_args){.x = &x,
                                                               .weight = &weight,
                                                               .grad_y = &grad_y,
                                                               .grad_x = &grad_x,
                                                               .grad_weight = &grad_weight,
                                                               .accumulate = true}));
    assert_int_equal(tune_and_count_problems(context), 2);
    test_free_tensors(context, &x, &grad_x, &weight, &grad_y, &grad_weight);
    affine_context_destroy(context);
}

static void test_autotune_packs_frozen_weight_for_candidates(void **state)
{
    affine_context *context = create_small_l2_context();
    affine_linear *layer;
    assert_ok(affine_linear_create(context, &(affine_linear_options){.in_features = 40, .out_features = 9}, &layer));
    assert_ok(affine_linear_freeze(context, layer));
    affine_tensor x = test_create_tensor(context, AFFINE_F32, NULL, 20, 40),
                  y = test_create_tensor(context, AFFINE_F32, NULL, 20, 9);
    assert_ok(affine_linear_forward(context, layer, &x, &y));
    double *before = test_read_tensor(context, &y);
    assert_int_equal(tune_and_count_problems(context), 1);
    assert_ok(affine_linear_forward(context, layer, &x, &y));
    assert_values(context, &y, before, 1e-5);
    free(before);
    test_free_tensors(context, &x, &y);
    affine_linear_destroy(layer);
    affine_context_destroy(context);
}

static void test_autotune_prepared_problem_with_zero_k(void **state)
{
    affine_context *context = create_small_l2_context();
    assert_int_equal(tune_and_count_problems(context), 0);
    affine_tensor x = test_create_tensor(context, AFFINE_F64, NULL, 2, 0),
                  weight = test_create_tensor(context, AFFINE_F64, NULL, 3, 0);
    affine_tensor y = test_create_tensor(context, AFFINE_F64, NULL, 2, 3);
    assert_ok(affine_forward_prepare(context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y}));
    assert_int_equal(tune_and_count_problems(context), 1);
    assert_error(affine_context_tune(NULL, NULL), AFFINE_ERROR_ARGUMENT, "context");
    test_free_tensors(context, &x, &weight, &y);
    affine_context_destroy(context);
}

TEST_MAIN(cmocka_unit_test(test_autotune_forward_tuned_once_with_same_result),
          cmocka_unit_test(test_autotune_backward_tunes_both_gemms),
          cmocka_unit_test(test_autotune_packs_frozen_weight_for_candidates),
          cmocka_unit_test(test_autotune_prepared_problem_with_zero_k))

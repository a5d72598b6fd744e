/* Losses and optimizers against their double-precision formulas, and the fused chain, at sizes that use several
 * threads. */
#include "chain.h"
#include "isas.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

/* Checks the gradient of row `i`, and returns that row's loss. */
static double check_row(const affine_loss_params *params, int64_t i, double divisor, double unit_roundoff)
{
    const bool mse = params->kind == AFFINE_LOSS_MSE;
    const int64_t label = mse ? 0 : (int64_t)test_get_element(params->target, i, 0);
    double sum = 0;
    for (int64_t j = 0; j < params->y.columns; j++)
        sum += mse ? pow(test_get_element(params->y, i, j) - test_get_element(params->target, i, j), 2)
                   : exp(test_get_element(params->y, i, j));
    for (int64_t j = 0; j < params->y.columns; j++) {
        const double y = test_get_element(params->y, i, j);
        const double expected =
            (mse ? 2 * (y - test_get_element(params->target, i, j)) : exp(y) / sum - (j == label)) / divisor;
        assert_near(test_get_element(params->grad_y, i, j), expected,
                    64 * unit_roundoff / divisor + 2 * affine_get_rounding_error(params->grad_y.dtype, expected));
    }
    return mse ? sum : log(sum) - test_get_element(params->y, i, label);
}

static void test_losses_match_reference_across_thread_counts(void **state)
{
    static const int64_t shapes[][2] = {{1, 1}, {3000, 10}, {5, 9001}};
    affine_context *contexts[] = {test_open_isa(1), test_open_isa(3)};
    for (int trial = 0; trial < 8 * (int)AFFINE_COUNT(shapes); trial++) {
        const int64_t rows = shapes[trial / 8][0], n = shapes[trial / 8][1], padding = trial % 3 == 0;
        const affine_dtype dtype = (affine_dtype)(trial % 4), other = (affine_dtype)((trial + trial / 3) % 4);
        const bool mse = trial & 4;
        affine_loss_params params = {
            mse ? AFFINE_LOSS_MSE : AFFINE_LOSS_CROSS_ENTROPY, test_make_matrix(dtype, rows, n, padding, 4),
            .target = test_make_matrix(mse ? other : AFFINE_F32, rows, mse ? n : 1, 0, 1), .scale = 1};
        for (int64_t i = 0; i < rows && !mse; i++)
            test_set_element(params.target, i, 0, (double)((n - 1 + i * 7) % n));
        double losses[2];
        affine_matrix gradients[2];
        for (int i = 0; i < 2; i++) {
            params.loss = (affine_matrix){&losses[i], AFFINE_F64, 1, 1, 1};
            params.grad_y = gradients[i] = test_make_matrix(other, rows, n, padding, 0);
            assert_ok(contexts[i]->device->ops->compute_loss(contexts[i]->device, &params));
        }
        assert_near(losses[0], losses[1], 0);
        test_assert_bitwise_equal(gradients[0], gradients[1]);

        const double divisor = (double)(mse ? rows * n : rows), unit_roundoff = dtype == AFFINE_F64 ? 0x1p-50 : 0x1p-24;
        double expected = 0;
        for (int64_t i = 0; i < rows; i++)
            expected += check_row(&params, i, divisor, unit_roundoff);
        assert_near(losses[0], expected / divisor, 64 * unit_roundoff);
        free(gradients[0].data);
        free(gradients[1].data);
        free(params.y.data);
        free(params.target.data);
    }
    affine_context_destroy(contexts[0]);
    affine_context_destroy(contexts[1]);
}

enum { STEPS = 3 };

static double compute_expected_parameter(const affine_trainer_options *options, double value, double gradient)
{
    double mean = 0, square = 0;
    for (int step = 1; step <= STEPS; step++) {
        if (options->optimizer == AFFINE_OPTIMIZER_SGD) {
            mean = options->momentum * mean + gradient + options->weight_decay * value;
            value -= options->learning_rate * mean;
            continue;
        }
        mean += (1 - options->beta1) * (gradient - mean);
        square += (1 - options->beta2) * (gradient * gradient - square);
        const double denominator = sqrt(square / (1 - pow(options->beta2, step))) + options->epsilon;
        value -= options->learning_rate *
                 (options->weight_decay * value + mean / (1 - pow(options->beta1, step)) / denominator);
    }
    return value;
}

static void check_steps(affine_device_state *device, const affine_trainer_options *options, affine_dtype dtype)
{
    enum { LENGTH = 40192 };
    affine_segment segments[] = {{NULL, 0, 3}, {NULL, 64, 40001}, {NULL, 40128, 64}};
    for (size_t i = 0; i < AFFINE_COUNT(segments); i++)
        segments[i].data = test_make_matrix(dtype, 1, segments[i].count, 0, 1).data;
    const affine_matrix before = test_make_matrix(dtype, 1, LENGTH, 0, 1);
    const affine_matrix gradient = test_make_matrix(affine_get_accumulator_dtype(dtype), 1, LENGTH, 0, 2);
    const bool adamw = options->optimizer == AFFINE_OPTIMIZER_ADAMW;
    affine_step_state step_state = {options->learning_rate, 0};
    const affine_step_params params = {
        *options,
        dtype,
        segments,
        AFFINE_COUNT(segments),
        LENGTH,
        &step_state,
        gradient.data,
        adamw || options->momentum != 0 ? test_allocate_array(LENGTH, sizeof(double)) : NULL,
        adamw ? test_allocate_array(LENGTH, sizeof(double)) : NULL,
        .master = affine_is_16_bit(dtype) ? test_allocate_array(LENGTH, sizeof(float)) : NULL};
    for (int step = 0; step < STEPS; step++)
        assert_ok(device->ops->run_optimizer_step(device, &params));
    assert_int_equal(step_state.steps, STEPS);
    for (const affine_segment *segment = segments; segment < segments + AFFINE_COUNT(segments); segment++) {
        for (int64_t j = 0; j < segment->count; j++) {
            const double expected = compute_expected_parameter(options, test_get_element(before, 0, j),
                                                               test_get_element(gradient, 0, segment->start + j));
            assert_near(affine_load(segment->data, dtype, j), expected,
                        (dtype == AFFINE_F64 ? 1e-14 : 1e-6) + 1.001 * affine_get_rounding_error(dtype, expected));
        }
        free(segment->data);
    }
    void *const buffers[] = {before.data, gradient.data, params.momentum, params.variance, params.master};
    for (size_t i = 0; i < AFFINE_COUNT(buffers); i++)
        free(buffers[i]);
}

static void test_optimizer_steps_match_reference(void **state)
{
    static const affine_trainer_options options[] = {
        {AFFINE_OPTIMIZER_SGD, .learning_rate = 0.01},
        {AFFINE_OPTIMIZER_SGD, .learning_rate = 0.01, .weight_decay = 0.1, .momentum = 0.9},
        {AFFINE_OPTIMIZER_ADAMW, .learning_rate = 0.01, .weight_decay = 0.1, .beta1 = 0.8, .beta2 = 0.9,
         .epsilon = 0.01},
    };
    affine_context *context = test_open_isa(3);
    for (size_t i = 0; i < 4 * AFFINE_COUNT(options); i++)
        check_steps(context->device, &options[i / 4], (affine_dtype)(i % 4));
    affine_context_destroy(context);
}

/* Subnormal state would make every later step slow. The f16 parameters are subnormal, and must stay so. */
static void test_optimizer_state_never_becomes_subnormal(void **state)
{
    enum { LENGTH = AFFINE_SEGMENT_ALIGNMENT };
    affine_context *context = test_open_isa(1);
    uint16_t parameters[LENGTH];
    float gradient[LENGTH], momentum[LENGTH] = {0}, variance[LENGTH] = {0}, master[LENGTH] = {0};
    affine_step_params params = {affine_trainer_get_default_options(AFFINE_OPTIMIZER_ADAMW),
                                 AFFINE_F16,
                                 &(affine_segment){parameters, 0, LENGTH},
                                 1,
                                 LENGTH,
                                 &(affine_step_state){0},
                                 gradient,
                                 momentum,
                                 variance,
                                 .master = master};
    params.options.beta2 = 0.9;
    for (int i = 0; i < LENGTH; i++)
        parameters[i] = (uint16_t)i;
    for (int step = 0; step < 1000; step++) {
        for (int i = 0; i < LENGTH; i++)
            gradient[i] = step == 0 ? 1 : i % 2 ? 1e-20F : 0;
        assert_ok(context->device->ops->run_optimizer_step(context->device, &params));
        for (int i = 0; i < LENGTH; i++)
            assert_true(fpclassify(momentum[i]) != FP_SUBNORMAL && fpclassify(variance[i]) != FP_SUBNORMAL &&
                        parameters[i] == i);
    }
    assert_near(momentum[0], 0, 0);
    const volatile float smallest_normal = FLT_MIN;
    assert_true(smallest_normal / 2 > 0); /* The caller's mode is restored. */
    affine_context_destroy(context);
}

static void test_fused_chain_bitwise_equals_unfused(void **state)
{
    static const int64_t widths[] = {37, 130, 64, 5, 3};
    enum { LAYERS = AFFINE_COUNT(widths) - 1, ROWS = 1201 };
    affine_context *context = test_open_isa(3);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_linear *layers[LAYERS];
        for (int i = 0; i < LAYERS; i++) {
            const affine_linear_options options = {
                widths[i], widths[i + 1], i == 2, dtype, (affine_activation)(4 - i), i == 1, .seed = (uint64_t)i};
            assert_ok(affine_linear_create(context, &options, &layers[i]));
        }
        affine_chain *chain;
        assert_ok(affine_chain_create(context, LAYERS, layers, &chain));
        const affine_matrix unfused = test_make_matrix(dtype, ROWS, widths[LAYERS], 2, 0);
        const affine_chain_params params = {.layers = chain->layers,
                                            .count = LAYERS,
                                            .x = test_make_matrix(dtype, ROWS, widths[0], 1, 1),
                                            .y = test_make_matrix(dtype, ROWS, widths[LAYERS], 2, 0)};
        const affine_chain_kernel *fused = context->device->ops->chain;
        assert_true(fused->is_preferred(&params, &context->device->properties));
        assert_ok(fused->run(context->device, &params));

        /* With a forced GEMM kernel, affine_chain_forward runs the layers unfused. */
        const affine_tensor x = {params.x.data, dtype, .rank = 2, .shape = {ROWS, widths[0]},
                                 .row_stride = params.x.row_stride};
        const affine_tensor y = {unfused.data, dtype, .rank = 2, .shape = {ROWS, unfused.columns},
                                 .row_stride = unfused.row_stride};
        assert_ok(affine_chain_forward(context, chain, &x, &y));
        assert_string_equal(affine_context_last_kernel(context), test_isa->kernel.name);
        test_assert_bitwise_equal(params.y, unfused);

        affine_chain_destroy(chain);
        for (int i = 0; i < LAYERS; i++)
            affine_linear_destroy(layers[i]);
        free(params.x.data);
        free(params.y.data);
        free(unfused.data);
    }
    affine_context_destroy(context);
}

ISA_TEST_MAIN(cmocka_unit_test(test_optimizer_state_never_becomes_subnormal),
              cmocka_unit_test(test_fused_chain_bitwise_equals_unfused),
              cmocka_unit_test(test_losses_match_reference_across_thread_counts),
              cmocka_unit_test(test_optimizer_steps_match_reference))

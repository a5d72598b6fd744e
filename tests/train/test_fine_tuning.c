/* Frozen parameters, quantized and adapted layers, gradient accumulation and clipping. */
#include "train/run.h"

#include <math.h>
#include <stdlib.h>

static const run_config dense_configs[] = {{.dtype = AFFINE_F32, .gated = true},
                                           {.dtype = AFFINE_F16},
                                           {.dtype = AFFINE_F16, .gated = true},
                                           {.dtype = AFFINE_BF16},
                                           {.dtype = AFFINE_F64}};
static const affine_trainer_options decaying_options = {AFFINE_OPTIMIZER_ADAMW, 0.01, .weight_decay = 0.5};

static const affine_tensor *get_gradient(const training_run *run, int index)
{
    return affine_trainer_gradient(run->trainer, get_parameter(run, index));
}

static int64_t count_gradient_elements(const training_run *run)
{
    return test_count_elements(affine_trainer_gradient(run->trainer, NULL));
}

/* Bit i of `mask` freezes parameter i. */
static void check_frozen_parameters(run_config config, unsigned mask)
{
    training_run initial = create_run(config, decaying_options), trained = create_run(config, decaying_options),
                 partial = create_run(config, decaying_options);
    for (int i = 0; i < 2 * RUN_LAYER_COUNT; i++)
        assert_ok(affine_trainer_set_frozen(partial.trainer, get_parameter(&partial, i), mask >> i & 1));
    compute_gradients(&trained, 0, false);
    compute_gradients(&partial, 0, false);
    assert_ok(affine_trainer_step(test_context, trained.trainer));
    assert_ok(affine_trainer_step(test_context, partial.trainer));
    int64_t frozen_elements = 0;
    for (int i = 0; i < 2 * RUN_LAYER_COUNT; i++) {
        const bool is_frozen = mask >> i & 1;
        assert_tensors_close(get_parameter(&partial, i), get_parameter(is_frozen ? &initial : &trained, i), 0);
        if (is_frozen)
            assert_null(get_gradient(&partial, i));
        else
            assert_tensors_close(get_gradient(&partial, i), get_gradient(&trained, i), 0);
        frozen_elements += is_frozen ? test_count_elements(get_parameter(&partial, i)) : 0;
    }
    assert_true(count_gradient_elements(&partial) <= count_gradient_elements(&trained) - frozen_elements);
    destroy_run(&initial);
    destroy_run(&trained);
    destroy_run(&partial);
}

static void test_frozen_parameters_keep_their_values_and_have_no_gradient(void **state)
{
    static const unsigned masks[] = {0x0C, 0x07, 0x36};
    for (size_t i = 0; i < AFFINE_COUNT(dense_configs); i++)
        check_frozen_parameters(dense_configs[i], masks[i % AFFINE_COUNT(masks)]);
    check_frozen_parameters(dense_configs[0], 0x0F);
}

static void test_freezing_keeps_the_state_of_other_parameters(void **state)
{
    training_run runs[2];
    for (int i = 0; i < 2; i++) {
        runs[i] = create_run((run_config){.dtype = AFFINE_BF16}, decaying_options);
        for (int step = 0; step < 3; step++) {
            compute_gradients(&runs[i], step % 2, false);
            if (i == 1 && step == 2)
                assert_ok(affine_trainer_set_frozen(runs[i].trainer, get_parameter(&runs[i], 0), true));
            assert_ok(affine_trainer_step(test_context, runs[i].trainer));
        }
    }
    for (int i = 1; i < 2 * RUN_LAYER_COUNT; i++)
        assert_tensors_close(get_parameter(&runs[1], i), get_parameter(&runs[0], i), 0);
    destroy_run(&runs[0]);
    destroy_run(&runs[1]);
}

static void test_chain_without_trained_parameters_gives_grad_x_only(void **state)
{
    training_run runs[2];
    for (int i = 0; i < 2; i++) {
        runs[i] = create_run((run_config){.dtype = AFFINE_F16, .gated = true}, decaying_options);
        for (int j = 0; j < 2 * RUN_LAYER_COUNT; j++)
            assert_ok(affine_trainer_set_frozen(runs[i].trainer, get_parameter(&runs[i], j), i == 1));
        compute_gradients(&runs[i], 0, false);
        assert_ok(affine_trainer_backward(test_context, runs[i].trainer, &runs[i].y, &runs[i].grad_x));
    }
    assert_tensors_close(&runs[1].grad_x, &runs[0].grad_x, 0);
    assert_int_equal(count_gradient_elements(&runs[1]), 0);
    assert_error(affine_trainer_step(test_context, runs[1].trainer), AFFINE_ERROR_ARGUMENT,
                 "every parameter is frozen");
    destroy_run(&runs[0]);
    destroy_run(&runs[1]);
}

/* Returns grad_weight A^T, or B^T grad_weight, times `scale`: the gradient of B or of A by the chain rule. */
static affine_tensor project_gradient(const affine_tensor *grad_weight, const affine_tensor *factor, bool is_a,
                                      double scale)
{
    const int64_t rows = grad_weight->shape[0], columns = grad_weight->shape[1], rank = factor->shape[!is_a];
    double *gradients = test_read_tensor(test_context, grad_weight), *factors = test_read_tensor(test_context, factor);
    double *sums = test_allocate_array((size_t)(rank * (is_a ? rows : columns)), sizeof *sums);
    for (int64_t i = 0; i < rows * columns; i++)
        for (int64_t r = 0, row = i / columns, column = i % columns; r < rank; r++)
            sums[is_a ? row * rank + r : r * columns + column] +=
                scale * gradients[i] * factors[is_a ? r * columns + column : row * rank + r];
    const affine_tensor result = test_create_tensor(test_context, AFFINE_F64, sums, rank * (is_a ? rows : columns));
    free(gradients);
    free(factors);
    free(sums);
    return result;
}

/* The reference is a dense chain whose middle layer has the effective weight. */
static void test_gradients_pass_through_quantized_and_adapted_layers(void **state)
{
    static const run_config configs[] = {
        {.dtype = AFFINE_F32, .gated = true, .format = AFFINE_WEIGHT_INT4},
        {.dtype = AFFINE_BF16, .format = AFFINE_WEIGHT_FP8},
        {.dtype = AFFINE_F64, .gated = true, .has_adapter = true},
        {.dtype = AFFINE_F32, .gated = true, .format = AFFINE_WEIGHT_INT8, .has_adapter = true},
        {.dtype = AFFINE_F16, .format = AFFINE_WEIGHT_INT4, .has_adapter = true},
        {.dtype = AFFINE_BF16, .has_adapter = true}};
    for (size_t i = 0; i < AFFINE_COUNT(configs); i++) {
        const run_config config = configs[i];
        const double tolerance = 16 * test_get_unit_roundoff(config.dtype);
        training_run run = create_run(config, decaying_options),
                     dense = create_run((run_config){.dtype = config.dtype, .gated = config.gated}, decaying_options);
        assert_ok(affine_linear_dequantize(test_context, run.network.layers[1], get_parameter(&dense, 2)));
        compute_gradients(&run, 0, false);
        compute_gradients(&dense, 0, false);
        assert_tensors_close(get_gradient(&run, 0), get_gradient(&dense, 0), tolerance);
        assert_tensors_close(get_gradient(&run, 4), get_gradient(&dense, 4), tolerance);
        assert_null(get_gradient(&run, 3));
        const affine_adapter_info adapter = affine_linear_get_adapter(run.network.layers[1], 0);
        const affine_tensor *factors[] = {adapter.a, adapter.b};
        for (int j = 0; config.has_adapter && j < 2; j++) {
            affine_tensor expected = project_gradient(get_gradient(&dense, 2), factors[j], j == 0, 0.5);
            assert_tensors_close(affine_trainer_gradient(run.trainer, factors[!j]), &expected, tolerance);
            test_free_tensors(test_context, &expected);
        }
        assert_ok(affine_trainer_set_frozen(run.trainer, get_parameter(&run, 3), false));
        compute_gradients(&run, 0, false);
        assert_tensors_close(get_gradient(&run, 3), get_gradient(&dense, 3), tolerance);
        destroy_run(&run);
        destroy_run(&dense);
    }
}

static void test_wrapped_parameters_must_be_contiguous_and_disjoint(void **state)
{
    affine_tensor memory = test_create_tensor(test_context, AFFINE_F32, NULL, 4, 4), weight = memory;
    for (int64_t size = 3; size <= 4; size++) {
        affine_linear *layers[2];
        affine_chain *chain;
        affine_trainer *trainer;
        weight.row_stride = 4;
        weight.shape[0] = weight.shape[1] = size;
        for (int i = 0; i < 2; i++)
            assert_ok(affine_linear_wrap(test_context, &weight, NULL, NULL, &layers[i]));
        assert_ok(affine_chain_create(test_context, 2, layers, &chain));
        assert_error(affine_trainer_create(test_context, chain, NULL, &trainer),
                     size == 3 ? AFFINE_ERROR_UNSUPPORTED : AFFINE_ERROR_ARGUMENT,
                     size == 3 ? "0.weight has row_stride 4" : "1.weight");
        affine_chain_destroy(chain);
        affine_linear_destroy(layers[0]);
        affine_linear_destroy(layers[1]);
    }
    test_free_tensors(test_context, &memory);
}

static void test_invalid_parameter_changes_are_refused(void **state)
{
    training_run run = create_run((run_config){.dtype = AFFINE_F32}, decaying_options);
    const affine_tensor *weight = get_parameter(&run, 2);
    assert_error(affine_trainer_set_frozen(run.trainer, &run.y, true), AFFINE_ERROR_ARGUMENT, "not the address");
    assert_ok(affine_trainer_set_frozen(run.trainer, weight, true));
    assert_ok(affine_linear_freeze(test_context, run.network.layers[1]));
    compute_gradients(&run, 0, false);
    assert_error(affine_trainer_set_frozen(run.trainer, weight, false), AFFINE_ERROR_ARGUMENT, "layer 1 is frozen");
    assert_ok(affine_linear_add_adapter(test_context, run.network.layers[2], 2, 2));
    assert_error(affine_trainer_backward(test_context, run.trainer, &run.y, NULL), AFFINE_ERROR_ARGUMENT,
                 "adapters of layer 2 have changed");
    destroy_run(&run);
}

static void check_accumulation(run_config config)
{
    training_run run = create_run(config, decaying_options);
    const affine_tensor *gradients = affine_trainer_gradient(run.trainer, NULL);
    compute_gradients(&run, 1, false);
    double *sums = test_read_tensor(test_context, gradients);
    compute_gradients(&run, 0, false);
    double *first = test_read_tensor(test_context, gradients);
    for (int64_t i = 0; i < test_count_elements(gradients); i++)
        sums[i] += first[i];
    affine_tensor expected = test_create_tensor(test_context, AFFINE_F64, sums, test_count_elements(gradients));
    compute_gradients(&run, 1, true);
    affine_tensor empty_x = run.x[0], empty_y = run.y;
    empty_x.shape[0] = empty_y.shape[0] = 0;
    assert_ok(affine_trainer_forward(test_context, run.trainer, &empty_x, &empty_y));
    assert_ok(affine_trainer_accumulate(test_context, run.trainer, &empty_y, NULL));
    assert_tensors_close(gradients, &expected, 4 * test_get_unit_roundoff(gradients->dtype));
    free(sums);
    free(first);
    test_free_tensors(test_context, &expected);
    destroy_run(&run);
}

static void test_accumulation_adds_the_gradients_of_two_batches(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(dense_configs); i++)
        check_accumulation(dense_configs[i]);
    check_accumulation(
        (run_config){.dtype = AFFINE_F16, .gated = true, .format = AFFINE_WEIGHT_INT4, .has_adapter = true});
    check_accumulation((run_config){.dtype = AFFINE_F32, .has_adapter = true});
}

/* One step of plain SGD from zero, which leaves minus the clipped gradient. The vector spans many blocks or tasks. */
static void check_clipping(affine_dtype dtype, double magnitude, double max_norm)
{
    enum { COUNT = 150 * 130 };
    test_network network = test_network_create(test_context, &(test_network_config){1, {150, 130}, .dtype = dtype});
    const affine_tensor *weight = affine_linear_weight(network.layers[0]),
                        *bias = affine_linear_bias(network.layers[0]);
    affine_trainer *trainer;
    assert_ok(affine_trainer_create(test_context, network.chain,
                                    &(affine_trainer_options){.learning_rate = 1, .max_gradient_norm = max_norm},
                                    &trainer));
    double *values = test_allocate_array(COUNT, sizeof *values), sum = 0;
    test_write_tensor(test_context, weight, values);
    for (int i = 0; i < COUNT; i++) {
        values[i] = magnitude * (i % 7 - 3);
        sum += (i < 130 ? 2 : 1) * values[i] * values[i];
    }
    test_write_tensor(test_context, affine_trainer_gradient(trainer, weight), values);
    test_write_tensor(test_context, affine_trainer_gradient(trainer, bias), values);
    assert_ok(affine_trainer_step(test_context, trainer));
    const double factor = fmin(max_norm / (sqrt(sum) + 1e-6), 1);
    for (int i = 0; i < COUNT; i++)
        values[i] *= -factor;
    assert_values(test_context, weight, values, 12 * magnitude * factor * test_get_unit_roundoff(dtype));
    free(values);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_step_clips_by_the_norm_of_all_gradients(void **state)
{
    check_clipping(AFFINE_F32, 1, 0.5);
    check_clipping(AFFINE_F64, 1, 0.5);
    check_clipping(AFFINE_F32, 1, 1000);
    check_clipping(AFFINE_F32, 0x1p80, 2); /* The squares overflow f32. */
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_frozen_parameters_keep_their_values_and_have_no_gradient),
                           cmocka_unit_test(test_freezing_keeps_the_state_of_other_parameters),
                           cmocka_unit_test(test_chain_without_trained_parameters_gives_grad_x_only),
                           cmocka_unit_test(test_gradients_pass_through_quantized_and_adapted_layers),

                           cmocka_unit_test(test_wrapped_parameters_must_be_contiguous_and_disjoint),
                           cmocka_unit_test(test_invalid_parameter_changes_are_refused),
                           cmocka_unit_test(test_accumulation_adds_the_gradients_of_two_batches),
                           cmocka_unit_test(test_step_clips_by_the_norm_of_all_gradients))

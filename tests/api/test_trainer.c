/* The trainer: its gradients against finite differences, and its steps against the optimizers' definitions. */
#include "support/network.h"

#include <math.h>
#include <stdlib.h>

static affine_trainer *create_trainer(const test_network *network, affine_trainer_options options)
{
    affine_trainer *trainer = NULL;
    assert_ok(affine_trainer_create(test_context, network->chain, &options, &trainer));
    return trainer;
}

typedef struct {
    test_network network;
    affine_tensor x, y, target, loss;
} training_case;

static double compute_loss_with(const training_case *training, const affine_tensor *tensor, const double *values)
{
    double loss;
    test_write_tensor(test_context, tensor, values);
    assert_ok(affine_chain_forward(test_context, training->network.chain, &training->x, &training->y));
    assert_ok(affine_loss(
        test_context, &(affine_loss_args){AFFINE_LOSS_MSE, &training->y, &training->target, .loss = &training->loss}));
    assert_ok(affine_tensor_read(test_context, &training->loss, &loss, AFFINE_F64, 1));
    return loss;
}

/* Compares `gradient` with a central difference along a fixed direction that has no zero component. */
static void check_directional_derivative(const training_case *training, const affine_tensor *tensor,
                                         const affine_tensor *gradient)
{
    const double step = 1e-7;
    double *values = test_read_tensor(test_context, tensor), *gradients = test_read_tensor(test_context, gradient),
           derivative = 0, losses[3];
    for (int evaluation = 0; evaluation < 3; evaluation++) {
        for (int64_t i = 0; i < test_count_elements(tensor); i++)
            values[i] += (evaluation == 1 ? -2 : 1) * step * cos((double)i);
        losses[evaluation] = compute_loss_with(training, tensor, values);
    }
    for (int64_t i = 0; i < test_count_elements(tensor); i++)
        derivative += gradients[i] * cos((double)i);
    assert_near(derivative, (losses[0] - losses[1]) / (2 * step), 1e-8);
    free(values);
    free(gradients);
}

static void test_trainer_gradients_match_finite_differences(void **state)
{
    for (int i = 0; i < 8; i++) {
        const test_network_config config = {3,
                                            {5, 7, 6, 3},
                                            AFFINE_F64,
                                            (affine_activation)(i / 2),
                                            (affine_activation)(i % 7),
                                            .gated = i % 2,
                                            .no_bias = i % 3};
        training_case training = {test_network_create(test_context, &config),
                                  test_create_tensor(test_context, AFFINE_F64, NULL, 2, 2, 5),
                                  test_create_tensor(test_context, AFFINE_F64, NULL, 2, 2, 3),
                                  test_create_tensor(test_context, AFFINE_F64, NULL, 2, 2, 3),
                                  test_create_tensor(test_context, AFFINE_F64, NULL, 1)};
        affine_tensor grad_x = test_create_tensor(test_context, AFFINE_F64, NULL, 2, 2, 5);
        affine_trainer *trainer =
            create_trainer(&training.network, affine_trainer_get_default_options(AFFINE_OPTIMIZER_SGD));
        assert_ok(affine_trainer_forward(test_context, trainer, &training.x, &training.y));
        assert_ok(affine_loss(
            test_context, &(affine_loss_args){AFFINE_LOSS_MSE, &training.y, &training.target, .grad_y = &training.y}));
        assert_ok(affine_trainer_backward(test_context, trainer, &training.y, &grad_x));
        check_directional_derivative(&training, &training.x, &grad_x);
        for (int j = 0; j < 2 * config.layer_count; j++) {
            const affine_tensor *parameter =
                (j % 2 ? affine_linear_bias : affine_linear_weight)(training.network.layers[j / 2]);
            if (parameter)
                check_directional_derivative(&training, parameter, affine_trainer_gradient(trainer, parameter));
        }
        affine_trainer_destroy(trainer);
        test_free_tensors(test_context, &training.x, &training.y, &training.target, &training.loss, &grad_x);
        test_network_destroy(&training.network);
    }
}

/* torch.optim's documented algorithms, applied to one scalar. */
static double compute_optimizer_step(const affine_trainer_options *options, int step, double weight, double gradient,
                                     double *moments)
{
    if (options->optimizer == AFFINE_OPTIMIZER_SGD) {
        moments[0] = options->momentum * moments[0] + gradient + options->weight_decay * weight;
        return weight - options->learning_rate * moments[0];
    }
    moments[0] = 0.9 * moments[0] + (1 - 0.9) * gradient;
    moments[1] = 0.999 * moments[1] + (1 - 0.999) * gradient * gradient;
    const double update = moments[0] / (1 - pow(0.9, step)) / (sqrt(moments[1] / (1 - pow(0.999, step))) + 1e-8);
    return weight - options->learning_rate * (options->weight_decay * weight + update);
}

/* The updates are far below one bf16 ULP, so 16-bit layers match only if they keep master weights. */
static void check_steps(affine_dtype dtype, affine_trainer_options options)
{
    enum { WEIGHT_COUNT = 37 * 31 };
    test_network network = test_network_create(
        test_context, &(test_network_config){.layer_count = 2, .widths = {3, 37, 31}, .dtype = dtype});
    affine_trainer *trainer = create_trainer(&network, options);
    const affine_tensor *weight = affine_linear_weight(network.layers[1]);
    double *expected = test_read_tensor(test_context, weight), moments[WEIGHT_COUNT][2] = {{0}},
           gradients[WEIGHT_COUNT];
    for (int step = 1; step <= 20; step++) {
        if (step == 11)
            assert_ok(affine_trainer_set_learning_rate(test_context, trainer, options.learning_rate /= 2));
        for (int i = 0; i < WEIGHT_COUNT; i++) {
            gradients[i] = (i % 5 - 1 + step % 3) / 4.0;
            expected[i] = compute_optimizer_step(&options, step, expected[i], gradients[i], moments[i]);
        }
        test_write_tensor(test_context, affine_trainer_gradient(trainer, weight), gradients);
        assert_ok(affine_trainer_step(test_context, trainer));
    }
    assert_values(test_context, weight, expected,
                  affine_get_rounding_error(dtype, 0.2) +
                      20 * test_get_unit_roundoff(affine_get_accumulator_dtype(dtype)));
    free(expected);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_optimizers_match_definitions(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        check_steps(dtype, (affine_trainer_options){.learning_rate = 2e-4});
        check_steps(dtype, (affine_trainer_options){.learning_rate = 2e-4, .momentum = 0.9, .weight_decay = 0.1});
        check_steps(dtype,
                    (affine_trainer_options){AFFINE_OPTIMIZER_ADAMW, .learning_rate = 2e-4, .weight_decay = 0.5});
    }
}

/* Checks one f32 weight after two steps. */
static void check_two_steps(affine_trainer_options options, double initial, const double *gradients, double expected)
{
    test_network network =
        test_network_create(test_context, &(test_network_config){.layer_count = 1, .widths = {1, 1}});
    affine_trainer *trainer = create_trainer(&network, options);
    const affine_tensor *weight = affine_linear_weight(network.layers[0]);
    test_write_tensor(test_context, weight, &initial);
    for (int step = 0; step < 2; step++) {
        test_write_tensor(test_context, affine_trainer_gradient(trainer, weight), &gradients[step]);
        assert_ok(affine_trainer_step(test_context, trainer));
    }
    assert_values(test_context, weight, &expected, 1e-6);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_zero_in_default_options_means_zero(void **state)
{
    affine_trainer_options options = affine_trainer_get_default_options(AFFINE_OPTIMIZER_SGD);
    check_two_steps(options, 2, (double[]){4, 4}, 1.992);
    options.learning_rate = 0;
    check_two_steps(options, 2, (double[]){4, 4}, 2);

    options = affine_trainer_get_default_options(AFFINE_OPTIMIZER_ADAMW);
    check_two_steps(options, 2, (double[]){0, 0}, 2 * (1 - 1e-5) * (1 - 1e-5));
    options.learning_rate = 0.5;
    options.weight_decay = options.beta1 = 0;
    options.beta2 = 0.9;
    check_two_steps(options, 3, (double[]){2, -2}, 3);
    options.beta2 = options.epsilon = 0; /* Each step is now the learning rate times the gradient's sign. */
    check_two_steps(options, 3, (double[]){1e-9, 7}, 2);
    check_two_steps(options, 3, (double[]){0, -7}, 3.5);
}

static void test_parameter_write_replaces_master_weight(void **state)
{
    test_network network = test_network_create(
        test_context, &(test_network_config){.layer_count = 1, .widths = {2, 1}, .dtype = AFFINE_BF16});
    affine_trainer *trainer = create_trainer(&network, (affine_trainer_options){.learning_rate = 1});
    const affine_tensor *weight = affine_linear_weight(network.layers[0]);
    test_write_tensor(test_context, affine_trainer_gradient(trainer, weight), (double[]){1, 1});
    assert_ok(affine_trainer_step(test_context, trainer));
    test_write_tensor(test_context, weight, (double[]){8, 0});
    assert_ok(affine_trainer_step(test_context, trainer));
    assert_values(test_context, weight, ((double[]){7, -1}), 0);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_flat_gradients_contain_each_gradient_once(void **state)
{
    test_network network = test_network_create(
        test_context, &(test_network_config){.layer_count = 1, .widths = {2, 1}, .dtype = AFFINE_F16});
    affine_trainer *trainer = create_trainer(&network, affine_trainer_get_default_options(AFFINE_OPTIMIZER_SGD));
    affine_tensor x = test_create_tensor(test_context, AFFINE_F16, ((double[]){1, 2, 3, 4}), 2, 2),
                  y = test_create_tensor(test_context, AFFINE_F16, NULL, 2, 1);
    for (x.shape[0] = y.shape[0] = 0; x.shape[0] <= 2; x.shape[0] = ++y.shape[0]) {
        assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
        test_write_tensor(test_context, &y, (double[]){1, 1});
        assert_ok(affine_trainer_backward(test_context, trainer, &y, NULL));
        const affine_tensor *flat_gradients = affine_trainer_gradient(trainer, NULL);
        double *values = test_read_tensor(test_context, flat_gradients), sum_of_squares = 0;
        for (int64_t i = 0; i < test_count_elements(flat_gradients); i++)
            sum_of_squares += values[i] * values[i];
        assert_int_equal(flat_gradients->dtype, AFFINE_F32);
        assert_near(sum_of_squares, ((double[]){0, 1 + 4 + 1, 16 + 36 + 4})[x.shape[0]], 0);
        free(values);
    }
    assert_null(affine_trainer_gradient(trainer, &x));
    test_free_tensors(test_context, &x, &y);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_trainer_invalid_calls_preserve_parameters(void **state)
{
    const affine_status argument_error = AFFINE_ERROR_ARGUMENT;
    test_network network =
        test_network_create(test_context, &(test_network_config){.layer_count = 2, .widths = {3, 4, 4}});
    double *before = test_read_tensor(test_context, affine_linear_weight(network.layers[0]));
    affine_trainer *trainer = NULL;
#define try_create_trainer(...)                                                                                        \
    affine_trainer_create(test_context, network.chain, &(affine_trainer_options){__VA_ARGS__}, &trainer)
    assert_error(try_create_trainer(.learning_rate = 0), argument_error, "learning_rate is 0");
    assert_error(try_create_trainer(.optimizer = AFFINE_OPTIMIZER_ADAMW), argument_error, "learning_rate is 0");
    affine_trainer_options changed = affine_trainer_get_default_options(AFFINE_OPTIMIZER_SGD);
    changed.optimizer = AFFINE_OPTIMIZER_ADAMW;
    assert_error(affine_trainer_create(test_context, network.chain, &changed, &trainer), argument_error,
                 "defaults of another optimizer");
    assert_error(try_create_trainer(.learning_rate = -1), argument_error, "learning_rate is -1");
    assert_error(try_create_trainer(.weight_decay = NAN), argument_error, "weight_decay is nan");
    assert_error(try_create_trainer(AFFINE_OPTIMIZER_ADAMW, .beta2 = 1), argument_error, "beta2 is 1");
    assert_error(try_create_trainer(AFFINE_OPTIMIZER_ADAMW, .momentum = 0.9), argument_error,
                 "AdamW, which has no such hyperparameter");
    assert_error(try_create_trainer(.optimizer = (affine_optimizer)2), argument_error, "optimizer is 2");
    affine_chain *tied;
    assert_ok(affine_chain_create(test_context, 2, (affine_linear *[]){network.layers[1], network.layers[1]}, &tied));
    assert_error(affine_trainer_create(test_context, tied, NULL, &trainer), AFFINE_ERROR_UNSUPPORTED,
                 "layers 0 and 1 are the same");
    affine_chain_destroy(tied);

    assert_ok(affine_trainer_create(test_context, network.chain, NULL, &trainer));
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 3),
                  y = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 4);
    assert_error(affine_trainer_backward(test_context, trainer, &y, NULL), argument_error,
                 "call affine_trainer_forward first");
    assert_error(affine_trainer_forward(test_context, trainer, &y, &y), AFFINE_ERROR_SHAPE, "expects 3 features");
    assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
    assert_error(affine_trainer_backward(test_context, trainer, &x, NULL), AFFINE_ERROR_SHAPE,
                 "grad_y is [2, 3] but must be [2, 4]");
    assert_error(affine_trainer_backward(test_context, trainer, &y, &x), argument_error, "overlaps x");
    assert_error(affine_trainer_set_learning_rate(test_context, trainer, INFINITY), argument_error,
                 "learning_rate is inf");
    assert_ok(affine_trainer_step(test_context, trainer));
    assert_error(affine_trainer_backward(test_context, trainer, &y, NULL), argument_error,
                 "call affine_trainer_forward first");
    assert_values(test_context, affine_linear_weight(network.layers[0]), before, 0);
    free(before);
    test_free_tensors(test_context, &x, &y);
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

static void test_frozen_layer_is_never_trained(void **state)
{
    const char *message = "layer 1 is frozen";
    test_network network =
        test_network_create(test_context, &(test_network_config){.layer_count = 2, .widths = {3, 4, 4}});
    affine_trainer *trainer = create_trainer(&network, (affine_trainer_options){.learning_rate = 1});
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 3),
                  y = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 4);
    const affine_tensor *weight = affine_linear_weight(network.layers[1]);
    double *before = test_read_tensor(test_context, weight);
    assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
    assert_ok(affine_trainer_backward(test_context, trainer, &y, NULL));
    assert_ok(affine_linear_freeze(test_context, network.layers[1]));
    assert_error(affine_trainer_backward(test_context, trainer, &y, NULL), AFFINE_ERROR_ARGUMENT, message);
    assert_error(affine_trainer_step(test_context, trainer), AFFINE_ERROR_ARGUMENT, message);
    assert_error(affine_trainer_forward(test_context, trainer, &x, &y), AFFINE_ERROR_ARGUMENT, message);
    assert_values(test_context, weight, before, 0);
    affine_trainer_destroy(trainer);
    trainer = create_trainer(&network, (affine_trainer_options){.learning_rate = 1});
    assert_null(affine_trainer_gradient(trainer, weight));
    assert_null(affine_trainer_gradient(trainer, affine_linear_bias(network.layers[1])));
    affine_trainer_destroy(trainer);
    free(before);
    test_free_tensors(test_context, &x, &y);
    test_network_destroy(&network);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_zero_in_default_options_means_zero),
                           cmocka_unit_test(test_frozen_layer_is_never_trained),
                           cmocka_unit_test(test_trainer_gradients_match_finite_differences),
                           cmocka_unit_test(test_optimizers_match_definitions),
                           cmocka_unit_test(test_parameter_write_replaces_master_weight),
                           cmocka_unit_test(test_flat_gradients_contain_each_gradient_once),
                           cmocka_unit_test(test_trainer_invalid_calls_preserve_parameters))

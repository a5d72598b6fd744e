#include "train/run.h"

#include "core/random.h"

#include <math.h>
#include <stdlib.h>

enum { IN_FEATURES = 24, OUT_FEATURES = 7 };

static void fill_tensor(const affine_tensor *tensor, uint64_t seed)
{
    double *values = test_read_tensor(test_context, tensor);
    for (int64_t i = 0; i < test_count_elements(tensor); i++)
        values[i] = affine_uniform(test_seed + seed, (uint64_t)i) / 2;
    test_write_tensor(test_context, tensor, values);
    free(values);
}

static affine_tensor create_batch(affine_dtype dtype, int64_t columns, uint64_t seed)
{
    const affine_tensor tensor = test_create_tensor(test_context, dtype, NULL, RUN_ROWS, columns);
    fill_tensor(&tensor, seed);
    return tensor;
}

static void modify_middle_layer(test_network *network, run_config config)
{
    affine_chain_destroy(network->chain);
    if (config.format != AFFINE_WEIGHT_DENSE) {
        affine_linear *dense = network->layers[1];
        assert_ok(affine_linear_quantize(test_context, dense, &(affine_quantize_options){config.format, 32},
                                         &network->layers[1]));
        affine_linear_destroy(dense);
    }
    if (config.has_adapter) {
        assert_ok(affine_linear_add_adapter(test_context, network->layers[1], 3, 1.5));
        fill_tensor(affine_linear_get_adapter(network->layers[1], 0).a, 100);
        fill_tensor(affine_linear_get_adapter(network->layers[1], 0).b, 101);
    }
    assert_ok(affine_chain_create(test_context, RUN_LAYER_COUNT, network->layers, &network->chain));
}

training_run create_run(run_config config, affine_trainer_options options)
{
    const test_network_config design = {RUN_LAYER_COUNT,
                                        {IN_FEATURES, 64, 17, OUT_FEATURES},
                                        config.dtype,
                                        AFFINE_ACTIVATION_SILU,
                                        .gated = config.gated};
    training_run run = {.network = test_network_create(test_context, &design)};
    modify_middle_layer(&run.network, config);
    assert_ok(affine_trainer_create(test_context, run.network.chain, &options, &run.trainer));
    for (uint64_t batch = 0; batch < 2; batch++) {
        run.x[batch] = create_batch(config.dtype, IN_FEATURES, 200 + batch);
        run.target[batch] = create_batch(config.dtype, OUT_FEATURES, 300 + batch);
    }
    run.y = create_batch(config.dtype == AFFINE_F16 ? AFFINE_F32 : config.dtype, OUT_FEATURES, 0);
    run.grad_x = create_batch(config.dtype, IN_FEATURES, 0);
    return run;
}

void destroy_run(training_run *run)
{
    affine_trainer_destroy(run->trainer);
    test_free_tensors(test_context, &run->x[0], &run->x[1], &run->target[0], &run->target[1], &run->y, &run->grad_x);
    test_network_destroy(&run->network);
}

void compute_gradients(const training_run *run, int batch, bool accumulate)
{
    assert_ok(affine_trainer_forward(test_context, run->trainer, &run->x[batch], &run->y));
    assert_ok(affine_loss(test_context,
                          &(affine_loss_args){AFFINE_LOSS_MSE, &run->y, &run->target[batch], .grad_y = &run->y}));
    assert_ok(
        (accumulate ? affine_trainer_accumulate : affine_trainer_backward)(test_context, run->trainer, &run->y, NULL));
}

const affine_tensor *get_parameter(const training_run *run, int index)
{
    return (index % 2 ? affine_linear_bias : affine_linear_weight)(run->network.layers[index / 2]);
}

void assert_tensors_close(const affine_tensor *actual, const affine_tensor *expected, double tolerance)
{
    assert_int_equal(test_count_elements(actual), test_count_elements(expected));
    double *values = test_read_tensor(test_context, expected), maximum = 0;
    for (int64_t i = 0; i < test_count_elements(expected); i++)
        maximum = fmax(maximum, fabs(values[i]));
    assert_true(maximum > 0);
    assert_values(test_context, actual, values, tolerance * maximum);
    free(values);
}

/* Layers: initialization, parameters and lifetime. */
#include "core/random.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static affine_linear *create_layer(affine_context *context, affine_linear_options options)
{
    affine_linear *layer = NULL;
    assert_ok(affine_linear_create(context, &options, &layer));
    return layer;
}

/* Each of 10 equal bins of [-bound, bound] must contain 10% of the values, within five standard deviations. */
static void assert_uniform(const affine_tensor *parameter, double bound)
{
    const double count = (double)test_count_elements(parameter);
    double *values = test_read_tensor(test_context, parameter), bins[10] = {0};
    for (int64_t i = 0; i < test_count_elements(parameter); i++) {
        assert_true(fabs(values[i]) <= bound);
        bins[(int)fmin((values[i] / bound + 1) * 5, 9)]++;
    }
    for (int i = 0; i < 10; i++)
        assert_near(bins[i], count / 10, 5 * sqrt(count * 0.09));
    free(values);
}

static void test_initialization_matches_pytorch_distribution(void **state)
{
    affine_linear *layer =
        create_layer(test_context, (affine_linear_options){.in_features = 64, .out_features = 5000, .seed = 3});
    assert_uniform(affine_linear_weight(layer), 0.125);
    assert_uniform(affine_linear_bias(layer), 0.125);
    affine_linear_destroy(layer);
    layer = create_layer(test_context, (affine_linear_options){.in_features = 0, .out_features = 2});
    assert_values(test_context, affine_linear_bias(layer), ((double[]){0, 0}), 0);
    affine_linear_destroy(layer);
}

static void test_initialization_independent_of_device_and_threads(void **state)
{
    affine_context *host;
    assert_ok(affine_context_create(&(affine_context_options){.device = AFFINE_DEVICE_CPU, .threads = 1}, &host));
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_linear_options options = {.in_features = 601, .out_features = 500, .dtype = dtype, .seed = 1};
        affine_linear *device_layer = create_layer(test_context, options), *host_layer = create_layer(host, options);
        options.seed++;
        affine_linear *reseeded_layer = create_layer(host, options);
        double *weight = test_read_tensor(host, affine_linear_weight(host_layer)),
               *bias = test_read_tensor(host, affine_linear_bias(host_layer));
        double *reseeded_weight = test_read_tensor(host, affine_linear_weight(reseeded_layer)), correlation = 0;
        assert_values(test_context, affine_linear_weight(device_layer), weight, 0);
        assert_values(test_context, affine_linear_bias(device_layer), bias, 0);
        for (int i = 0; i < 601 * 500; i++)
            correlation += weight[i] * reseeded_weight[i] * 3 / 500;
        assert_near(correlation, 0, 5 / sqrt(601 * 500));
        free(weight);
        free(bias);
        free(reseeded_weight);
        affine_linear_destroy(device_layer);
        affine_linear_destroy(host_layer);
        affine_linear_destroy(reseeded_layer);
    }
    affine_context_destroy(host);
}

static void test_layer_outlives_context_and_uses_updated_weight(void **state)
{
    affine_context *creating_context = test_create_context((affine_context_options){0});
    affine_linear *layer = create_layer(
        creating_context, (affine_linear_options){.in_features = 2, .out_features = 1, .no_bias = true, .gated = true});
    affine_context_destroy(creating_context);
    assert_null(affine_linear_bias(layer));
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, ((double[]){1, 2}), 2),
                  y = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
    for (int scale = 1; scale <= 2; scale++) {
        assert_ok(
            affine_tensor_write(test_context, affine_linear_weight(layer), (double[]){scale, 0, 1, 1}, AFFINE_F64, 4));
        assert_ok(affine_linear_forward(test_context, layer, &x, &y));
        assert_values(test_context, &y, (double[]){3 * scale}, 0);
    }
    test_free_tensors(test_context, &x, &y);
    affine_linear_destroy(layer);
}

static void test_default_seeds_differ_and_repeat_in_each_context(void **state)
{
    enum { LAYERS = 3, COUNT = 8 * 8 };
    double *weights[2][LAYERS];
    for (int run = 0; run < 2; run++) {
        affine_context *context = test_create_context((affine_context_options){0});
        for (int i = 0; i < LAYERS; i++) {
            /* An explicit seed takes none of the context's. */
            if (run == 1)
                affine_linear_destroy(create_layer(context, (affine_linear_options){8, 8, .seed = 5}));
            affine_linear *layer = create_layer(context, (affine_linear_options){.in_features = 8, .out_features = 8});
            weights[run][i] = test_read_tensor(context, affine_linear_weight(layer));
            affine_linear_destroy(layer);
        }
        affine_context_destroy(context);
    }
    for (int j = 0; j < COUNT; j++) {
        assert_near(weights[0][0][j], (float)(1 / sqrt(8) * affine_uniform(0, (uint64_t)j)), 0);
        for (int i = 0; i < LAYERS; i++)
            assert_true(weights[0][i][j] == weights[1][i][j] && weights[0][i][j] != weights[0][(i + 1) % LAYERS][j]);
    }
    for (int i = 0; i < 2 * LAYERS; i++)
        free(weights[i / LAYERS][i % LAYERS]);
}

static void test_layer_invalid_options(void **state)
{
    affine_linear *layer = NULL;
#define try_create_layer(...) affine_linear_create(test_context, &(affine_linear_options){__VA_ARGS__}, &layer)
    assert_error(try_create_layer(.in_features = -1, .out_features = 3), AFFINE_ERROR_SHAPE, "Linear(-1, 3)");
    assert_error(try_create_layer(.in_features = 1, .out_features = INT64_MAX, .gated = true), AFFINE_ERROR_SHAPE,
                 "overflows");
    assert_error(try_create_layer(.in_features = INT64_MAX, .out_features = 2), AFFINE_ERROR_SHAPE, "overflows");
    assert_error(try_create_layer(.in_features = 1 << 25, .out_features = 1 << 25), AFFINE_ERROR_MEMORY, "bytes");
    assert_error(try_create_layer(.dtype = (affine_dtype)6), AFFINE_ERROR_ARGUMENT, "dtype 6");
    assert_error(try_create_layer(.dtype = AFFINE_I32), AFFINE_ERROR_ARGUMENT, "is i32");
    assert_error(try_create_layer(.activation = (affine_activation)-1), AFFINE_ERROR_ARGUMENT, "activation is -1");
    assert_null(layer);
}

TEST_MAIN(cmocka_unit_test(test_initialization_matches_pytorch_distribution),
          cmocka_unit_test(test_initialization_independent_of_device_and_threads),
          cmocka_unit_test(test_layer_outlives_context_and_uses_updated_weight),
          cmocka_unit_test(test_default_seeds_differ_and_repeat_in_each_context),
          cmocka_unit_test(test_layer_invalid_options))

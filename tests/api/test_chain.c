/* A chain against separate calls of its layers, on every backend. */
#include "support/network.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static double *run_layers_separately(const test_network_config *config, const test_network *network,
                                     const affine_tensor *x, affine_dtype y_dtype)
{
    affine_tensor in = test_copy_tensor(test_context, x, test_context, x->dtype);
    for (int i = 0; i < config->layer_count; i++) {
        const affine_tensor out = test_create_tensor(test_context, i + 1 < config->layer_count ? x->dtype : y_dtype,
                                                     NULL, x->shape[0], config->widths[i + 1]);
        assert_ok(affine_linear_forward(test_context, network->layers[i], &in, &out));
        affine_tensor_free(test_context, &in);
        in = out;
    }
    double *values = test_read_tensor(test_context, &in);
    affine_tensor_free(test_context, &in);
    return values;
}

/* x and y start at column `margin` of wider buffers, and y's padding must not change. A different accumulation order
 * may change the rounding of a hidden value, which changes outputs near 1 by a few unit roundoffs. */
static void check_chain(const test_network_config *config, int64_t rows, int64_t margin, affine_dtype y_dtype,
                        double first_input)
{
    const int64_t in = config->widths[0], out = config->widths[config->layer_count], width = out + 2 * margin;
    test_network network = test_network_create(test_context, config);
    affine_tensor x_buffer = test_create_tensor(test_context, config->dtype, NULL, rows, in + margin);
    affine_tensor y_buffer = test_create_tensor(test_context, y_dtype, NULL, rows, width);
    const affine_tensor x = test_slice_columns(&x_buffer, margin, in), y = test_slice_columns(&y_buffer, margin, out);
    if (rows > 0 && in > 0)
        assert_ok(affine_tensor_write(test_context, &(affine_tensor){.data = x.data, .dtype = x.dtype}, &first_input,
                                      AFFINE_F64, 1));
    double *outputs = run_layers_separately(config, &network, &x, y_dtype),
           *expected = test_read_tensor(test_context, &y_buffer);
    for (int64_t i = 0; i < rows; i++)
        memcpy(expected + i * width + margin, outputs + i * out, (size_t)out * sizeof *expected);
    assert_ok(affine_chain_forward(test_context, network.chain, &x, &y));
    assert_values(test_context, &y_buffer, expected,
                  (affine_is_16_bit(config->dtype) ? 2 : 32) * test_get_unit_roundoff(config->dtype));
    free(outputs);
    free(expected);
    test_free_tensors(test_context, &x_buffer, &y_buffer);
    test_network_destroy(&network);
}

static void test_chain_all_widths_dtypes_activations(void **state)
{
    static const test_network_config configs[] = {
        {.layer_count = 4, .widths = {64, 64, 64, 64, 64}},
        {.layer_count = 3, .widths = {3, 17, 33, 10}, .no_bias = true},
        {.layer_count = 2, .widths = {128, 128, 128}},
        {.layer_count = 3, .widths = {100, 65, 8, 127}},
        {.layer_count = 2, .widths = {16, 32, 96}},
        {.layer_count = 3, .widths = {20, 129, 24, 1}, .gated = true},
        {.layer_count = 1, .widths = {9, 3}},
        {.layer_count = 3, .widths = {4, 0, 5, 2}},
    };
    static const int64_t rows[] = {1, 31, 33, 70, 0};
    for (int i = 0; i < 4 * (int)AFFINE_COUNT(configs); i++) {
        test_network_config config = configs[i / 4];
        config.dtype = (affine_dtype)(i % 4);
        config.hidden_activation = (affine_activation)(i % 7);
        config.last_activation = (affine_activation)(i / 2 % 7);
        check_chain(&config, rows[i % 5],
                    i % 3 == 0   ? 0
                    : i % 3 == 1 ? 8
                                 : 3,
                    i % 8 < 4 ? config.dtype : affine_get_accumulator_dtype(config.dtype), 0.5);
    }
}

static void test_chain_narrow_16_bit_is_fused(void **state)
{
    const test_network_config config = {
        .layer_count = 3, .widths = {32, 40, 32, 8}, .dtype = AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_RELU};
    const affine_device_properties *properties = &test_context->device->properties;
    const bool expect_fused =
        test_device == AFFINE_DEVICE_CUDA && properties->architecture >= 80 && test_backend != AFFINE_BACKEND_CUBLAS;
    check_chain(&config, expect_fused ? 2 * 256 * properties->processor_count + 77 : 2125, 0, AFFINE_F16, 0.5);
    assert_int_equal(strcmp(affine_context_last_kernel(test_context), "cuda.chain") == 0, expect_fused);
}

static void test_chain_exceeds_fused_layer_limit(void **state)
{
    test_network_config config = {
        .layer_count = TEST_MAX_LAYERS, .dtype = AFFINE_BF16, .hidden_activation = AFFINE_ACTIVATION_TANH};
    for (int i = 0; i <= TEST_MAX_LAYERS; i++)
        config.widths[i] = 8 + i;
    check_chain(&config, 3, 0, AFFINE_BF16, 0.5);
}

static void test_chain_inf_nan_match_layers(void **state)
{
    test_network_config config = {
        .layer_count = 2, .widths = {5, 7, 3}, .dtype = AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_SIGMOID};
    check_chain(&config, 4, 0, AFFINE_F16, INFINITY);
    config.hidden_activation = AFFINE_ACTIVATION_RELU;
    check_chain(&config, 4, 0, AFFINE_F16, NAN);
}

static void test_frozen_layers_match_unfrozen_and_read_updated_bias(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        const test_network_config config = {2, {40, 64, 9}, dtype, .hidden_activation = AFFINE_ACTIVATION_RELU};
        test_network frozen = test_network_create(test_context, &config),
                     unfrozen = test_network_create(test_context, &config);
        affine_tensor x = test_create_tensor(test_context, dtype, NULL, 20, 40),
                      y = test_create_tensor(test_context, dtype, NULL, 20, 9);
        for (int i = 0; i < 4; i++) /* Freezing twice is allowed. */
            assert_ok(affine_linear_freeze(test_context, frozen.layers[i % 2]));
        for (int i = 0; i < 2; i++) {
            double *expected = run_layers_separately(&config, &unfrozen, &x, dtype),
                   *separate = run_layers_separately(&config, &frozen, &x, dtype);
            assert_ok(affine_chain_forward(test_context, frozen.chain, &x, &y));
            assert_values(test_context, &y, expected, 2 * test_get_unit_roundoff(dtype));
            assert_values(test_context, &y, separate, 2 * test_get_unit_roundoff(dtype));
            test_write_tensor(test_context, affine_linear_bias(frozen.layers[1]), expected);
            test_write_tensor(test_context, affine_linear_bias(unfrozen.layers[1]), expected);
            free(expected);
            free(separate);
        }
        test_free_tensors(test_context, &x, &y);
        test_network_destroy(&frozen);
        test_network_destroy(&unfrozen);
    }
}

/* Runs the chain, and returns the first line that the call writes to stderr. */
static void capture_chain_log(affine_context *context, const affine_chain *chain, const affine_tensor *x,
                              const affine_tensor *y, char *line, int size)
{
    FILE *log = tmpfile();
    const int saved_stderr = dup(STDERR_FILENO);
    assert_true(log && saved_stderr >= 0 && dup2(fileno(log), STDERR_FILENO) >= 0);
    const affine_status status = affine_chain_forward(context, chain, x, y);
    dup2(saved_stderr, STDERR_FILENO);
    close(saved_stderr);
    assert_ok(status);
    assert_true(fseek(log, 0, SEEK_SET) == 0 && fgets(line, size, log));
    fclose(log);
}

static void test_fused_kernel_is_forced_by_name_and_logged(void **state)
{
    const char *name = test_context->device->ops->chain->name;
    if (test_device == AFFINE_DEVICE_CUDA && test_context->device->properties.architecture < 80)
        skip();
    setenv("AFFINE_LOG", "1", 1);
    affine_context *context = test_create_context((affine_context_options){.kernel = name});
    unsetenv("AFFINE_LOG");
    /* The heuristics never fuse a single layer. */
    const test_network_config config = {1, {5, 3}, .dtype = AFFINE_F16};
    test_network network = test_network_create(context, &config);
    affine_tensor x = test_create_tensor(context, AFFINE_F16, NULL, 2, 5),
                  y = test_create_tensor(context, AFFINE_F16, NULL, 2, 3);
    double *expected = run_layers_separately(&config, &network, &x, AFFINE_F16);
    char line[256], expected_line[256];
    capture_chain_log(context, network.chain, &x, &y, line, sizeof line);
    snprintf(expected_line, sizeof expected_line, "affine: f16 1-layer chain, 2 x 5 -> 3, forward: %s: forced\n", name);
    assert_string_equal(line, expected_line);
    assert_string_equal(affine_context_last_kernel(context), name);
    assert_values(context, &y, expected, 2 * test_get_unit_roundoff(AFFINE_F16));
    test_network_destroy(&network);

    network = test_network_create(context, &(test_network_config){2, {5, 0, 3}, .dtype = AFFINE_F16});
    assert_error(affine_chain_forward(context, network.chain, &x, &y), AFFINE_ERROR_UNSUPPORTED,
                 ".chain cannot run f16 2-layer chain");
    free(expected);
    test_free_tensors(context, &x, &y);
    test_network_destroy(&network);
    affine_context_destroy(context);
}

static void test_chain_invalid_arguments(void **state)
{
    const affine_status shape_error = AFFINE_ERROR_SHAPE, argument_error = AFFINE_ERROR_ARGUMENT;
    test_network network =
        test_network_create(test_context, &(test_network_config){.layer_count = 2, .widths = {3, 4, 4}});
    test_network f16_network = test_network_create(
        test_context, &(test_network_config){.layer_count = 1, .widths = {4, 4}, .dtype = AFFINE_F16});
    affine_linear *first = network.layers[0];
    affine_chain *chain = NULL;
    assert_error(affine_chain_create(test_context, 0, network.layers, &chain), argument_error, "at least one layer");
    assert_error(affine_chain_create(test_context, 3, network.layers, &chain), argument_error, "layer 2 is NULL");
    assert_error(affine_chain_create(test_context, 2, (affine_linear *[]){first, first}, &chain), shape_error,
                 "layer 0 has out_features 4 but layer 1 has in_features 3");
    assert_error(affine_chain_create(test_context, 2, (affine_linear *[]){first, f16_network.layers[0]}, &chain),
                 argument_error, "layer 1 is f16");
    assert_null(chain);

    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, NULL, 4, 3),
                  y = test_create_tensor(test_context, AFFINE_F32, NULL, 4, 4);
    assert_error(affine_chain_forward(test_context, network.chain, &y, &y), shape_error, "expects 3 features");
    assert_error(affine_chain_forward(test_context, network.chain, &x, &x), shape_error,
                 "y is [4, 3] but must be [4, 4]");
    assert_error(affine_chain_forward(test_context, network.chain, &x, affine_linear_weight(network.layers[1])),
                 argument_error, "overlaps a layer's weight");
    test_free_tensors(test_context, &x, &y);
    test_network_destroy(&network);
    test_network_destroy(&f16_network);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_chain_all_widths_dtypes_activations),
                           cmocka_unit_test(test_chain_narrow_16_bit_is_fused),
                           cmocka_unit_test(test_chain_exceeds_fused_layer_limit),
                           cmocka_unit_test(test_chain_inf_nan_match_layers),
                           cmocka_unit_test(test_frozen_layers_match_unfrozen_and_read_updated_bias),
                           cmocka_unit_test(test_fused_kernel_is_forced_by_name_and_logged),
                           cmocka_unit_test(test_chain_invalid_arguments))

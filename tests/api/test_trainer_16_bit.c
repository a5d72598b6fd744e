/* Training f16 and bf16 chains: the fused kernels, and the range of f16 gradients. */
#include "core/random.h"
#include "support/network.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static affine_trainer *create_default_trainer(const test_network *network)
{
    affine_trainer *trainer = NULL;
    assert_ok(affine_trainer_create(test_context, network->chain, NULL, &trainer));
    return trainer;
}

/* One forward and backward pass. x and grad_y start at column `margin` of wider buffers. */
typedef struct {
    test_network_config config;
    int64_t rows, margin;
    bool has_f32_grad_y, has_grad_x;
    double first_grad_y; /* replaces the first element unless it is 0 */
} backward_case;

typedef struct {
    test_network network;
    affine_trainer *trainer;
    affine_tensor x_buffer, grad_y_buffer, y, grad_x;
} backward_run;

/* The values depend on `seed` alone, so that two contexts get the same ones. */
static affine_tensor create_seeded_matrix(affine_context *context, affine_dtype dtype, int64_t rows, int64_t columns,
                                          uint64_t seed)
{
    double *values = test_allocate_array((size_t)(rows * columns), sizeof *values);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = affine_uniform(seed, (uint64_t)i);
    const affine_tensor tensor = test_create_tensor(context, dtype, values, rows, columns);
    free(values);
    return tensor;
}

static backward_run run_backward_case(affine_context *context, const backward_case *test)
{
    const test_network_config *config = &test->config;
    const int64_t in = config->widths[0], out = config->widths[config->layer_count];
    const affine_dtype dtype = config->dtype, grad_y_dtype = test->has_f32_grad_y ? AFFINE_F32 : dtype;
    backward_run run = {
        .network = test_network_create(context, config),
        .x_buffer = create_seeded_matrix(context, dtype, test->rows, in + test->margin, 101),
        .grad_y_buffer = create_seeded_matrix(context, grad_y_dtype, test->rows, out + test->margin, 102),
        .y = test_create_tensor(context, dtype, NULL, test->rows, out),
        .grad_x = test_create_tensor(context, dtype, NULL, test->rows, in),
    };
    const affine_tensor x = test_slice_columns(&run.x_buffer, test->margin, in),
                        grad_y = test_slice_columns(&run.grad_y_buffer, test->margin, out);
    if (test->first_grad_y != 0)
        test_write_tensor(context, &(affine_tensor){.data = grad_y.data, .dtype = grad_y_dtype}, &test->first_grad_y);
    assert_ok(affine_trainer_create(context, run.network.chain, NULL, &run.trainer));
    assert_ok(affine_trainer_forward(context, run.trainer, &x, &run.y));
    assert_ok(affine_trainer_backward(context, run.trainer, &grad_y, test->has_grad_x ? &run.grad_x : NULL));
    return run;
}

static void destroy_backward_run(affine_context *context, backward_run *run)
{
    affine_trainer_destroy(run->trainer);
    test_free_tensors(context, &run->x_buffer, &run->grad_y_buffer, &run->y, &run->grad_x);
    test_network_destroy(&run->network);
}

/* Each layer rounds the gradient once, so the results differ by a few unit roundoffs of the largest element. That needs
 * enough elements for the largest to be free of cancellation. */
static void assert_close_to(const affine_tensor *actual, affine_context *expected_context,
                            const affine_tensor *expected_tensor, affine_dtype dtype)
{
    double *expected = test_read_tensor(expected_context, expected_tensor), maximum = 0;
    for (int64_t i = 0; i < test_count_elements(actual); i++)
        maximum = fmax(maximum, isfinite(expected[i]) ? fabs(expected[i]) : 0);
    assert_true(maximum > 0 || !isfinite(expected[0]));
    assert_values(test_context, actual, expected,
                  4 * test_get_unit_roundoff(dtype) * maximum + 2 * affine_get_rounding_error(actual->dtype, 0));
    free(expected);
}

/* The CPU is compared with the reference backend, and a GPU with the CPU. */
static void check_backward_case(const backward_case *test)
{
    const affine_dtype dtype = test->config.dtype;
    const bool is_cuda = test_device == AFFINE_DEVICE_CUDA;
    affine_context *host;
    assert_ok(affine_context_create(
        &(affine_context_options){.device = AFFINE_DEVICE_CPU,
                                  .backend = is_cuda ? AFFINE_BACKEND_AUTO : AFFINE_BACKEND_REFERENCE},
        &host));
    backward_run actual = run_backward_case(test_context, test);
    backward_run expected = run_backward_case(host, test);
    const affine_device_properties *properties = &test_context->device->properties;
    if (is_cuda && properties->architecture >= 80 && properties->shared_memory_bytes > 160 << 10)
        assert_int_equal(strcmp(affine_context_last_kernel(test_context), "cuda.chain") == 0,
                         test_backend != AFFINE_BACKEND_CUBLAS && !test->config.gated);
    assert_close_to(&actual.y, host, &expected.y, dtype);
    if (test->has_grad_x)
        assert_close_to(&actual.grad_x, host, &expected.grad_x, dtype);
    for (int i = 0; i < 2 * test->config.layer_count; i++) {
        const affine_tensor *(*get_parameter)(const affine_linear *) =
            i % 2 ? affine_linear_bias : affine_linear_weight;
        if (get_parameter(actual.network.layers[i / 2]))
            assert_close_to(affine_trainer_gradient(actual.trainer, get_parameter(actual.network.layers[i / 2])), host,
                            affine_trainer_gradient(expected.trainer, get_parameter(expected.network.layers[i / 2])),
                            dtype);
    }
    destroy_backward_run(test_context, &actual);
    destroy_backward_run(host, &expected);
    affine_context_destroy(host);
}

static void test_16_bit_gradients_all_widths_and_activations(void **state)
{
    static const test_network_config configs[] = {
        {.layer_count = 4, .widths = {64, 64, 64, 64, 64}},
        {.layer_count = 3, .widths = {3, 17, 33, 10}, .no_bias = true},
        {.layer_count = 2, .widths = {128, 128, 128}},
        {.layer_count = 3, .widths = {100, 65, 8, 127}},
        {.layer_count = 1, .widths = {9, 40}},
        {.layer_count = 3, .widths = {20, 24, 13, 11}, .gated = true},
    };
    static const int64_t rows[] = {70, 32, 31, 33, 130};
    for (int i = 0; i < 4 * (int)AFFINE_COUNT(configs); i++) {
        backward_case test = {configs[i / 4], i == 2 || i == 10 ? 1 : rows[i % 5], ((int64_t[]){0, 8, 3})[i % 3],
                              i % 5 > 2 || i == 11, .has_grad_x = i % 4 != 1};
        test.config.dtype = i % 4 < 3 ? AFFINE_F16 : AFFINE_BF16;
        test.config.hidden_activation = i % 4 == 0 ? AFFINE_ACTIVATION_RELU : (affine_activation)(i % 7);
        test.config.last_activation = (affine_activation)(i % 4 == 0 ? i / 4 % 2 : i / 2 % 7);
        check_backward_case(&test);
    }
}

/* On a GPU, each block has several tiles of rows, with its sums in memory or in registers. No layer has
 * a ReLU: among this many values, some input of one would change sign with the accumulation order. */
static void test_16_bit_gradients_many_rows(void **state)
{
    const int64_t rows =
        test_device == AFFINE_DEVICE_CUDA ? 260 * test_context->device->properties.processor_count + 5 : 300;
    check_backward_case(&(backward_case){
        {2, {16, 40, 8}, AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_TANH}, rows, .has_grad_x = true});
    check_backward_case(&(backward_case){{2, {16, 40, 8}, .dtype = AFFINE_F16}, .rows = rows});
    check_backward_case(&(backward_case){{3, {8, 100, 96, 16}, .dtype = AFFINE_BF16}, .rows = rows});
}

/* Neither the padding of the widths nor the scale may spread a non-finite gradient to other rows and features. */
static void test_16_bit_gradients_with_inf_and_nan(void **state)
{
    for (int i = 0; i < 4; i++)
        check_backward_case(
            &(backward_case){{2,
                              {11, 2, 13},
                              i < 3 ? AFFINE_F16 : AFFINE_BF16,
                              .hidden_activation = i % 2 ? AFFINE_ACTIVATION_TANH : AFFINE_ACTIVATION_NONE},
                             .rows = 35,
                             .has_f32_grad_y = i % 2,
                             .has_grad_x = true,
                             .first_grad_y = i == 2 ? NAN : INFINITY});
}

/* Returns the outputs after three steps. On a GPU, each kernel may start before the previous one ends. */
static double *train_three_steps(affine_dtype dtype, bool synchronizes)
{
    test_network network = test_network_create(
        test_context, &(test_network_config){2, {24, 40, 24}, dtype, .hidden_activation = AFFINE_ACTIVATION_RELU});
    affine_trainer *trainer = NULL;
    assert_ok(affine_trainer_create(test_context, network.chain,
                                    &(affine_trainer_options){AFFINE_OPTIMIZER_ADAMW, .learning_rate = 0.05},
                                    &trainer));
    affine_tensor x = create_seeded_matrix(test_context, dtype, 100, 24, 1),
                  y = create_seeded_matrix(test_context, dtype, 100, 24, 2);
    for (int call = 0; call <= 3 * 4; call++) {
        assert_ok(call % 4 == 0 ? affine_trainer_forward(test_context, trainer, &x, &y)
                  : call % 4 == 1
                      ? affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_MSE, &y, &x, .grad_y = &y})
                  : call % 4 == 2 ? affine_trainer_backward(test_context, trainer, &y, NULL)
                                  : affine_trainer_step(test_context, trainer));
        if (synchronizes)
            assert_ok(affine_context_synchronize(test_context));
    }
    double *outputs = test_read_tensor(test_context, &y);
    affine_trainer_destroy(trainer);
    test_free_tensors(test_context, &x, &y);
    test_network_destroy(&network);
    return outputs;
}

static void test_steps_bitwise_equal_without_synchronization(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_BF16; dtype++) {
        double *expected = train_three_steps(dtype, true), *actual = train_three_steps(dtype, false);
        assert_true(isfinite(expected[0]));
        assert_memory_equal(actual, expected, sizeof *expected * 100 * 24);
        free(expected);
        free(actual);
    }
}

static void fill_tensor(const affine_tensor *tensor, double value)
{
    double *values = test_allocate_array((size_t)test_count_elements(tensor), sizeof *values);
    for (int64_t i = 0; i < test_count_elements(tensor); i++)
        values[i] = value;
    test_write_tensor(test_context, tensor, values);
    free(values);
}

static void assert_constant(const affine_tensor *tensor, double expected)
{
    double *values = test_read_tensor(test_context, tensor);
    for (int64_t i = 0; i < test_count_elements(tensor); i++)
        assert_near(values[i], expected, 0);
    free(values);
}

static void test_f16_loss_gradient_does_not_underflow(void **state)
{
    for (int64_t rows = 128, out = 1024; out >= 128; rows *= 8, out /= 8) { /* Only the second can be fused. */
        test_network network =
            test_network_create(test_context, &(test_network_config){1, {4, out}, .dtype = AFFINE_F16});
        affine_trainer *trainer = create_default_trainer(&network);
        const affine_tensor *weight = affine_linear_weight(network.layers[0]),
                            *bias = affine_linear_bias(network.layers[0]);
        affine_tensor x = test_create_tensor(test_context, AFFINE_F16, NULL, rows, 4),
                      y = test_create_tensor(test_context, AFFINE_F32, NULL, rows, out),
                      target = test_create_tensor(test_context, AFFINE_F16, NULL, rows, out);
        fill_tensor(weight, 0);
        fill_tensor(bias, 0);
        fill_tensor(&x, 3);
        fill_tensor(&target, 0x1p-10);
        assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
        assert_ok(affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_MSE, &y, &target, .grad_y = &y}));
        assert_ok(affine_trainer_backward(test_context, trainer, &y, NULL));
        assert_constant(affine_trainer_gradient(trainer, bias), -0x1p-26 * (double)rows);
        assert_constant(affine_trainer_gradient(trainer, weight), -3 * 0x1p-26 * (double)rows);
        affine_trainer_destroy(trainer);
        test_free_tensors(test_context, &x, &y, &target);
        test_network_destroy(&network);
    }
}

/* Every layer but the first multiplies the gradient by `gain`, a power of two, so the expected values are exact. */
static void check_f16_gradient_range(int64_t width, double gain, double grad_y_value)
{
    enum { LAYERS = 4, ROWS = 2 };
    test_network network = test_network_create(
        test_context, &(test_network_config){LAYERS, {width, width, width, width, width}, .dtype = AFFINE_F16});
    affine_trainer *trainer = create_default_trainer(&network);
    affine_tensor x = test_create_tensor(test_context, AFFINE_F16, NULL, ROWS, width),
                  y = test_create_tensor(test_context, AFFINE_F16, NULL, ROWS, width);
    for (int i = 0; i < LAYERS; i++) {
        fill_tensor(affine_linear_weight(network.layers[i]), gain / (double)width);
        fill_tensor(affine_linear_bias(network.layers[i]), 0);
    }
    fill_tensor(affine_linear_weight(network.layers[0]), 0);
    fill_tensor(&x, 1);
    assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
    fill_tensor(&y, grad_y_value);
    assert_ok(affine_trainer_backward(test_context, trainer, &y, NULL));
    for (int i = 0; i < LAYERS; i++)
        assert_constant(affine_trainer_gradient(trainer, affine_linear_bias(network.layers[i])),
                        ROWS * grad_y_value * pow(gain, LAYERS - 1 - i));
    assert_constant(affine_trainer_gradient(trainer, affine_linear_weight(network.layers[0])),
                    ROWS * grad_y_value * pow(gain, LAYERS - 1));
    affine_trainer_destroy(trainer);
    test_free_tensors(test_context, &x, &y);
    test_network_destroy(&network);
}

static void test_f16_hidden_gradients_neither_underflow_nor_overflow(void **state)
{
    for (int64_t width = 4; width <= 256; width *= 64) { /* Only the first can be fused. */
        check_f16_gradient_range(width, 0x1p-14, 0x3p-24);
        check_f16_gradient_range(width, 0x1p14, -0x3p10);
    }
}

/* Zero rows or a layer without outputs give zero gradients, whatever the trainer's buffers held. */
static void test_f16_empty_products_give_zero_gradients(void **state)
{
    test_network network = test_network_create(
        test_context, &(test_network_config){3, {3, 4, 0, 2}, AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_TANH});
    affine_trainer *trainer = create_default_trainer(&network);
    const affine_tensor *grad_weight = affine_trainer_gradient(trainer, affine_linear_weight(network.layers[0]));
    for (int64_t rows = 0; rows <= 5; rows += 5) {
        affine_tensor x = test_create_tensor(test_context, AFFINE_F16, NULL, rows, 3),
                      grad_x = test_create_tensor(test_context, AFFINE_F16, NULL, rows, 3),
                      y = test_create_tensor(test_context, AFFINE_F32, NULL, rows, 2);
        fill_tensor(grad_weight, 1);
        assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
        fill_tensor(&y, 0.25);
        assert_ok(affine_trainer_backward(test_context, trainer, &y, &grad_x));
        assert_constant(grad_weight, 0);
        assert_constant(&grad_x, 0);
        assert_constant(affine_trainer_gradient(trainer, affine_linear_bias(network.layers[2])), 0.25 * (double)rows);
        test_free_tensors(test_context, &x, &grad_x, &y);
    }
    affine_trainer_destroy(trainer);
    test_network_destroy(&network);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_16_bit_gradients_all_widths_and_activations),
                           cmocka_unit_test(test_16_bit_gradients_many_rows),
                           cmocka_unit_test(test_16_bit_gradients_with_inf_and_nan),
                           cmocka_unit_test(test_steps_bitwise_equal_without_synchronization),
                           cmocka_unit_test(test_f16_loss_gradient_does_not_underflow),
                           cmocka_unit_test(test_f16_hidden_gradients_neither_underflow_nor_overflow),
                           cmocka_unit_test(test_f16_empty_products_give_zero_gradients))

/* Quantized, segmented, wrapped and adapted layers compute what affine_forward does with their effective weight. */
#include "layer_cases.h"
#include "layer_pass.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define INT8 AFFINE_WEIGHT_INT8
#define INT4 AFFINE_WEIGHT_INT4
#define FP8 AFFINE_WEIGHT_FP8
#define DENSE AFFINE_WEIGHT_DENSE

static void check_cases(const layer_case *cases, size_t count, affine_dtype dtype, affine_dtype x_dtype, int64_t rows)
{
    for (size_t i = 0; i < count; i++) {
        affine_linear *layer = create_case_layer(cases[i], dtype);
        check_layer_passes(layer, x_dtype, rows);
        affine_linear_destroy(layer);
    }
}

static void test_one_segment_in_every_gate_layout_and_dtype(void **state)
{
    const layer_case cases[] = {
        {1, {INT4}, .gated = false},
        {1, {INT8}, true, .gate_layout = AFFINE_GATE_FIRST},
        {1, {FP8}, true, .gate_layout = AFFINE_GATE_SECOND},
        {1, {INT4}, true, .gate_layout = AFFINE_GATE_INTERLEAVED},
    };
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_F16, AFFINE_F32, 1);
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_F16, AFFINE_BF16, 3);
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_F32, AFFINE_F16, 21);
}

static void test_several_segments(void **state)
{
    const layer_case cases[] = {
        {3, {INT4, DENSE, INT8}, .gated = false},
        {2, {FP8, INT4}, true, .gate_layout = AFFINE_GATE_FIRST},
        {2, {DENSE, INT8}, true, .gate_layout = AFFINE_GATE_SECOND},
    };
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_BF16, AFFINE_F32, 1);
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_BF16, AFFINE_BF16, 19);
}

static void test_ragged_experts(void **state)
{
    const layer_case cases[] = {
        {0, .gated = true, .group_count = 3},
        {1, {INT4}, true, .group_count = 3},
        {2, {INT8, DENSE}, .group_count = 3},
        {2, {INT4, FP8}, true, .group_count = 3},
    };
    check_cases(cases, AFFINE_COUNT(cases), AFFINE_F16, AFFINE_F16, 9);
}

static void test_dense_rows_reject_another_16_bit_dtype(void **state)
{
    affine_linear *layer = create_case_layer((layer_case){2, .formats = {INT4, DENSE}}, AFFINE_F16);
    affine_tensor x = test_create_tensor(test_context, AFFINE_BF16, NULL, CASE_IN_FEATURES);
    affine_tensor y = test_create_tensor(test_context, AFFINE_BF16, NULL, layer->out_features);
    assert_error(affine_linear_forward(test_context, layer, &x, &y), AFFINE_ERROR_ARGUMENT,
                 "x is bf16, but the layer has dense weights of f16");
    assert_error(affine_linear_backward(test_context, layer, &(affine_linear_backward_args){&y, &y, .grad_x = &x}),
                 AFFINE_ERROR_ARGUMENT, "x is bf16");
    test_free_tensors(test_context, &x, &y);
    affine_linear_destroy(layer);
}

static void test_wrapped_layer_uses_the_callers_memory(void **state)
{
    affine_tensor padded = test_create_tensor(test_context, AFFINE_BF16, NULL, 12, 9);
    affine_tensor bias = test_create_tensor(test_context, AFFINE_F32, NULL, 12);
    const affine_tensor weight = test_slice_columns(&padded, 1, 3);
    affine_linear_options options = {
        .activation = AFFINE_ACTIVATION_TANH, .gated = true, .gate_layout = AFFINE_GATE_SECOND};
    affine_linear *layer;
    assert_ok(affine_linear_wrap(test_context, &weight, &bias, &options, &layer));
    const affine_linear_info info = affine_linear_get_info(layer);
    assert_true(info.in_features == 3 && info.out_features == 6 && info.dtype == AFFINE_BF16 && info.group_count == 1);
    assert_ptr_equal(affine_linear_weight(layer)->data, weight.data);
    check_layer_passes(layer, AFFINE_BF16, 2);
    affine_linear_destroy(layer);

    options.in_features = 4;
    assert_error(affine_linear_wrap(test_context, &weight, &bias, &options, &layer), AFFINE_ERROR_SHAPE,
                 "Linear(4, 0)");
    assert_error(affine_linear_wrap(test_context, &bias, NULL, NULL, &layer), AFFINE_ERROR_SHAPE, "weight is [12]");
    assert_error(affine_linear_wrap(test_context, &weight, &weight, NULL, &layer), AFFINE_ERROR_SHAPE, "must be [12]");
    test_free_tensors(test_context, &padded, &bias);
}

/* A new adapter's B is zero, which would hide every fault. */
static void add_random_adapter(affine_linear *layer, int rank)
{
    assert_ok(affine_linear_add_adapter(test_context, layer, rank, sqrt(rank) / 2));
    for (int64_t i = 0; i < layer->adapter_count; i++) {
        const affine_tensor *b = affine_linear_get_adapter(layer, i).b;
        affine_tensor values = test_create_tensor_from_shape(test_context, b->dtype, NULL, 2, b->shape);
        assert_ok(affine_tensor_copy(test_context, &values, b));
        assert_ok(affine_context_synchronize(test_context));
        affine_tensor_free(test_context, &values);
    }
}

/* Moves the first module's adapter to the second, so that the rows before and after it have none. */
static void keep_middle_adapter(affine_linear *layer)
{
    for (int64_t i = 1; i < layer->adapter_count; i++)
        test_free_tensors(test_context, &layer->adapters[i].a, &layer->adapters[i].b);
    layer->adapter_count = 1;
    layer->adapters[0].first_row = CASE_SEGMENT_ROWS;
}

static void test_adapters_at_few_and_many_rows(void **state)
{
    const layer_case cases[] = {{0, .gated = true},
                                {1, {INT4}, .gated = true},
                                {2, {INT8, FP8}, .gated = true},
                                {3, {INT4, DENSE, INT8}, .gated = false}};
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        affine_linear *layer = create_case_layer(cases[i], AFFINE_BF16);
        add_random_adapter(layer, i % 2 ? 5 : 16);
        assert_int_equal(affine_linear_get_info(layer).adapter_count, i < 3 ? 2 : 3);
        if (i == 3)
            keep_middle_adapter(layer);
        check_layer_passes(layer, AFFINE_F32, 1);
        check_layer_passes(layer, AFFINE_BF16, i % 2 ? 1 : AFFINE_ADAPTER_MAX_ROWS);
        check_layer_passes(layer, i % 2 ? AFFINE_BF16 : AFFINE_F32, AFFINE_ADAPTER_MAX_ROWS + 1);
        affine_linear_destroy(layer);
    }
    affine_linear *layer = create_case_layer(cases[0], AFFINE_F64);
    add_random_adapter(layer, 3);
    check_layer_passes(layer, AFFINE_F64, 1);
    affine_linear_destroy(layer);
}

static void test_new_adapter_changes_nothing_and_can_be_removed(void **state)
{
    affine_linear *layer = create_case_layer((layer_case){1, .formats = {INT4}}, AFFINE_F32);
    affine_tensor before = dequantize_to_f64(test_context, layer);
    assert_error(affine_linear_add_adapter(test_context, layer, 0, 1), AFFINE_ERROR_ARGUMENT, "rank is 0");
    assert_error(affine_linear_add_adapter(test_context, layer, 4, NAN), AFFINE_ERROR_ARGUMENT, "not finite");
    assert_ok(affine_linear_add_adapter(test_context, layer, 4, 6));
    assert_error(affine_linear_add_adapter(test_context, layer, 4, 6), AFFINE_ERROR_ARGUMENT, "already has an adapter");
    const affine_adapter_info adapter = affine_linear_get_adapter(layer, 1);
    assert_true(adapter.scale == 1.5 && adapter.first_row == CASE_SEGMENT_ROWS &&
                !affine_linear_get_adapter(layer, 2).a);
    double *a = test_read_tensor(test_context, adapter.a), largest = 0;
    for (int64_t i = 0; i < test_count_elements(adapter.a); i++)
        largest = fmax(largest, fabs(a[i]));
    assert_near(largest * sqrt(CASE_IN_FEATURES), 0.95, 0.05);

    affine_tensor after = dequantize_to_f64(test_context, layer);
    double *expected = test_read_tensor(test_context, &before);
    assert_values(test_context, &after, expected, 0);
    affine_linear_remove_adapter(layer);
    assert_int_equal(affine_linear_get_info(layer).adapter_count, 0);
    free(a);
    free(expected);
    test_free_tensors(test_context, &before, &after);
    affine_linear_destroy(layer);
}

/* With G = grad_z^T x, the gradient of the effective weight, grad_A = scale B^T G and grad_B = scale G A^T. */
static void check_adapter_gradients(const affine_adapter *adapter, const double *grad_weight,
                                    const affine_tensor *gradients)
{
    const int64_t rank = adapter->a.shape[0];
    double *a = test_read_tensor(test_context, &adapter->a), *b = test_read_tensor(test_context, &adapter->b);
    double *grad_a = test_allocate_array((size_t)rank * CASE_IN_FEATURES, sizeof(double));
    double *grad_b = test_allocate_array((size_t)rank * CASE_SEGMENT_ROWS, sizeof(double));
    for (int64_t i = 0; i < CASE_SEGMENT_ROWS; i++)
        for (int64_t r = 0; r < rank; r++)
            for (int64_t j = 0; j < CASE_IN_FEATURES; j++) {
                const double gradient = adapter->scale * grad_weight[(adapter->first_row + i) * CASE_IN_FEATURES + j];
                grad_a[r * CASE_IN_FEATURES + j] += gradient * b[i * rank + r];
                grad_b[i * rank + r] += gradient * a[r * CASE_IN_FEATURES + j];
            }
    assert_values(test_context, &gradients[0], grad_a, 1e-5);
    assert_values(test_context, &gradients[1], grad_b, 1e-5);
    free(a);
    free(b);
    free(grad_a);
    free(grad_b);
}

static affine_matrix get_matrix(const affine_tensor *tensor)
{
    return affine_get_adapter_matrix(tensor);
}

static void test_adapter_gradients_follow_from_the_weights(void **state)
{
    enum { ROWS = 7, RANK = 3 };
    affine_linear *layer = create_case_layer((layer_case){0, .gated = true}, AFFINE_F32);
    add_random_adapter(layer, RANK);
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, NULL, ROWS, CASE_IN_FEATURES);
    affine_tensor z = test_create_tensor(test_context, AFFINE_F32, NULL, ROWS, 2 * layer->out_features);
    affine_tensor grad_y = test_create_tensor(test_context, AFFINE_F32, NULL, ROWS, layer->out_features);
    affine_tensor grad_weight, tensors[2][2];
    affine_adapter_gradients gradients[2];
    assert_ok(affine_tensor_alloc(test_context, AFFINE_F32, 2, layer->weight.dense.shape, &grad_weight));
    for (int i = 0; i < 2; i++) {
        tensors[i][0] = test_create_tensor(test_context, AFFINE_F32, NULL, RANK, CASE_IN_FEATURES);
        tensors[i][1] = test_create_tensor(test_context, AFFINE_F32, NULL, CASE_SEGMENT_ROWS, RANK);
        gradients[i] = (affine_adapter_gradients){get_matrix(&tensors[i][0]), get_matrix(&tensors[i][1])};
    }
    affine_backward_call call = {affine_make_layer_call(layer, get_matrix(&x), get_matrix(&grad_y)).inputs,
                                 get_matrix(&z), get_matrix(&grad_y), .grad_weight = get_matrix(&grad_weight)};
    for (int pass = 0; pass < 2; pass++) {
        call.accumulate = pass > 0;
        assert_ok(affine_begin_call(test_context, __func__));
        assert_ok(affine_end_call(test_context, affine_run_layer_backward(test_context, layer, &call, gradients, 0)));
        double *values = test_read_tensor(test_context, &grad_weight);
        for (int i = 0; i < 2; i++)
            check_adapter_gradients(&layer->adapters[i], values, tensors[i]);
        free(values);
    }
    test_free_tensors(test_context, &x, &z, &grad_y, &grad_weight, &tensors[0][0], &tensors[0][1], &tensors[1][0],
                      &tensors[1][1]);
    affine_linear_destroy(layer);
}

/* The first layer is small enough for the fused chain kernel, which must leave it alone. */
static void test_chain_equals_its_layers_in_turn(void **state)
{
    enum { ROWS = 5 };
    affine_linear *dense,
        *layers[2] = {NULL, create_case_layer((layer_case){2, {INT4, INT8}, .gated = true}, AFFINE_BF16)};
    assert_ok(affine_linear_create(test_context, &(affine_linear_options){16, CASE_IN_FEATURES, .dtype = AFFINE_BF16},
                                   &dense));
    assert_ok(affine_linear_quantize(test_context, dense, &(affine_quantize_options){.format = INT8}, &layers[0]));
    add_random_adapter(layers[1], 4);
    affine_chain *chain;
    assert_ok(affine_chain_create(test_context, 2, layers, &chain));
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_BF16; dtype++) {
        affine_tensor x = test_create_tensor(test_context, dtype, NULL, ROWS, 16);
        affine_tensor hidden = test_create_tensor(test_context, dtype, NULL, ROWS, CASE_IN_FEATURES);
        affine_tensor y = test_create_tensor(test_context, dtype, NULL, ROWS, CASE_SEGMENT_ROWS);
        assert_ok(affine_chain_forward(test_context, chain, &x, &y));
        assert_null(strstr(affine_context_last_kernel(test_context), "chain"));
        double *actual = test_read_tensor(test_context, &y);
        assert_ok(affine_linear_forward(test_context, layers[0], &x, &hidden));
        assert_ok(affine_linear_forward(test_context, layers[1], &hidden, &y));
        assert_values(test_context, &y, actual, 0);
        free(actual);
        test_free_tensors(test_context, &x, &hidden, &y);
    }
    affine_chain_destroy(chain);
    affine_linear_destroy(dense);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
}

TEST_MAIN_ON_EVERY_BACKEND(cmocka_unit_test(test_one_segment_in_every_gate_layout_and_dtype),
                           cmocka_unit_test(test_several_segments), cmocka_unit_test(test_ragged_experts),
                           cmocka_unit_test(test_dense_rows_reject_another_16_bit_dtype),
                           cmocka_unit_test(test_wrapped_layer_uses_the_callers_memory),
                           cmocka_unit_test(test_adapters_at_few_and_many_rows),
                           cmocka_unit_test(test_new_adapter_changes_nothing_and_can_be_removed),
                           cmocka_unit_test(test_adapter_gradients_follow_from_the_weights),
                           cmocka_unit_test(test_chain_equals_its_layers_in_turn))

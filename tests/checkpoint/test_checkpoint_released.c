/* The checkpoint that release 0.1.0 wrote must load with the values in tests/released/0.1.0/README.md. */
#include "checkpoint/files.h"

#define CHECKPOINT_PATH RELEASED_DIRECTORY "/0.1.0/layers.safetensors"

static const double common_weight[] = {0.5, -1, 2, 0.25, 3, -0.125}, common_bias[] = {1, -2};
static const double common_y[] = {5.5, 3.875};

/* Asserts a [2, 3] weight and a [2] bias with exactly these values. A NULL `expected_bias` means no bias. */
static void assert_parameters(const affine_linear *layer, affine_dtype dtype, const double *expected_weight,
                              const double *expected_bias)
{
    const affine_tensor *weight = affine_linear_weight(layer), *bias = affine_linear_bias(layer);
    assert_int_equal(weight->dtype, dtype);
    assert_string_equal(AFFINE_FORMAT_SHAPE(weight), "[2, 3]");
    assert_values(test_context, weight, expected_weight, 0);
    assert_int_equal(bias != NULL, expected_bias != NULL);
    if (!bias || !expected_bias)
        return;
    assert_int_equal(bias->dtype, dtype);
    assert_string_equal(AFFINE_FORMAT_SHAPE(bias), "[2]");
    assert_values(test_context, bias, expected_bias, 0);
}

/* Asserts the layer's output for x = [1, 2, 3]. */
static void assert_output(const affine_linear *layer, int64_t out_features, const double *expected, double tolerance)
{
    const affine_dtype dtype = affine_linear_weight(layer)->dtype;
    affine_tensor x = test_create_tensor(test_context, dtype, ((double[]){1, 2, 3}), 3);
    affine_tensor y = test_create_tensor(test_context, dtype, NULL, out_features);
    assert_ok(affine_linear_forward(test_context, layer, &x, &y));
    assert_values(test_context, &y, expected, tolerance);
    test_free_tensors(test_context, &x, &y);
}

static void test_released_file_size_metadata_and_tensor_count(void **state)
{
    size_t file_bytes;
    char *contents = read_bytes(CHECKPOINT_PATH, &file_bytes);
    assert_int_equal(file_bytes, 1456);
    assert_non_null(strstr(contents + sizeof(uint64_t), "\"__metadata__\":{\"format\":\"pt\"}"));
    free(contents);
    affine_checkpoint *checkpoint = open_checkpoint(CHECKPOINT_PATH);
    assert_int_equal(affine_checkpoint_count(checkpoint), 17);
    affine_checkpoint_close(checkpoint);
}

static void test_released_layers_with_default_options(void **state)
{
    /* The file stores no activation or gate flag, so "gated" loads as a plain layer by default. */
    static const struct {
        const char *name;
        affine_dtype dtype;
    } cases[] = {
        {"f32", AFFINE_F32}, {"f16", AFFINE_F16},     {"bf16", AFFINE_BF16}, {"f64", AFFINE_F64},
        {"", AFFINE_F32},    {"größe.0", AFFINE_F32}, {"gated", AFFINE_F32},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        affine_linear *layer = load_layer(CHECKPOINT_PATH, cases[i].name, OPTIONS(0));
        assert_parameters(layer, cases[i].dtype, common_weight, common_bias);
        assert_output(layer, 2, common_y, 0);
        affine_linear_destroy(layer);
    }
}

static void test_released_layer_without_bias(void **state)
{
    affine_linear *layer = load_layer(CHECKPOINT_PATH, "no_bias", OPTIONS(0));
    assert_parameters(layer, AFFINE_F32, common_weight, NULL);
    assert_output(layer, 2, (double[]){4.5, 5.875}, 0);
    affine_linear_destroy(layer);
}

static void test_released_layer_with_silu_gate(void **state)
{
    affine_linear *layer =
        load_layer(CHECKPOINT_PATH, "gated", OPTIONS(.gated = true, .activation = AFFINE_ACTIVATION_SILU));
    assert_parameters(layer, AFFINE_F32, common_weight, common_bias);
    assert_output(layer, 1, (double[]){21.225755}, 1e-5);
    affine_linear_destroy(layer);
}

static void test_released_seeded_layer_matches_initializer(void **state)
{
    /* Nine significant digits identify an f32 value, so the comparison is exact. */
    static const double weight[] = {-0.466361761F, 0.185174003F,   0.19213964F,
                                    0.0554554127F, -0.0221540779F, 0.271496028F};
    static const double bias[] = {0.322553039F, 0.176546022F};
    affine_linear *loaded = load_layer(CHECKPOINT_PATH, "seeded", OPTIONS(0)), *created = NULL;
    assert_parameters(loaded, AFFINE_F32, weight, bias);
    assert_output(loaded, 2, (double[]){0.8029582, 1.0021813}, 1e-6);
    const affine_linear_options options = {.in_features = 3, .out_features = 2, .seed = 42};
    assert_ok(affine_linear_create(test_context, &options, &created));
    assert_parameters(created, AFFINE_F32, weight, bias);
    affine_linear_destroy(loaded);
    affine_linear_destroy(created);
}

TEST_MAIN(cmocka_unit_test(test_released_file_size_metadata_and_tensor_count),
          cmocka_unit_test(test_released_layers_with_default_options),
          cmocka_unit_test(test_released_layer_without_bias), cmocka_unit_test(test_released_layer_with_silu_gate),
          cmocka_unit_test(test_released_seeded_layer_matches_initializer))

/* affine_checkpoint_write, and saving dense layers of several modules. */
#include "checkpoint/quantized_files.h"

static affine_status write_tensor(const char *key, const affine_tensor *tensor, affine_linear *layer)
{
    return affine_checkpoint_write(test_context, "out.safetensors",
                                   &(affine_checkpoint_contents){1, &key, &tensor, layer != NULL,
                                                                 (const char *[]){"fc"}, &layer, 1,
                                                                 (const char *[]){"step"}, (const char *[]){"é\"7"}});
}

static void assert_stored_as(const char *key, const affine_tensor *expected)
{
    affine_checkpoint *checkpoint = open_checkpoint("out.safetensors");
    affine_tensor shape = {0};
    double *values = read_stored_tensor(checkpoint, key, &shape);
    assert_int_equal(shape.rank, expected->rank);
    assert_memory_equal(shape.shape, expected->shape, (size_t)shape.rank * sizeof(int64_t));
    assert_values(test_context, expected, values, 0);
    assert_string_equal(affine_checkpoint_get_string(checkpoint, "step"), "é\"7");
    free(values);
    affine_checkpoint_close(checkpoint);
}

static void test_tensors_layers_and_metadata_share_a_file(void **state)
{
    affine_linear *layer = create_layer(AFFINE_BF16, 3, 2, false);
    affine_tensor padded = test_create_tensor(test_context, AFFINE_F16, NULL, 2, 3, 7),
                  views[3] = {test_slice_columns(&padded, 1, 4), padded};
    views[1].rank = 0;
    assert_ok(affine_tensor_slice(&padded, 1, 1, 2, &views[2]));
    for (size_t i = 0; i < AFFINE_COUNT(views); i++) {
        assert_ok(write_tensor("state", &views[i], layer));
        assert_stored_as("state", &views[i]);
        assert_loads_as("out.safetensors", "fc", OPTIONS(0), layer);
    }
    affine_tensor_free(test_context, &padded);
    affine_linear_destroy(layer);
}

static void test_integers_keep_their_type(void **state)
{
    affine_tensor steps = test_create_tensor(test_context, AFFINE_I64, ((double[]){3, -100}), 2);
    assert_ok(write_tensor("steps", &steps, NULL));
    size_t size;
    char *bytes = read_bytes("out.safetensors", &size);
    assert_non_null(strstr(bytes + 8, "\"steps\":{\"dtype\":\"I64\",\"shape\":[2]"));
    assert_memory_equal(bytes + size - 16, ((int64_t[]){3, -100}), 16);
    free(bytes);
    affine_tensor_free(test_context, &steps);
}

static void test_invalid_contents_write_nothing(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 3, 2, false);
    const affine_tensor *tensor = affine_linear_bias(layer);
    assert_error(write_tensor("fc.bias", tensor, layer), AFFINE_ERROR_ARGUMENT, "two tensors have the key \"fc.bias\"");
    assert_error(write_tensor("__metadata__", tensor, NULL), AFFINE_ERROR_ARGUMENT, "safetensors reserves");
    assert_error(write_tensor("\xFF", tensor, NULL), AFFINE_ERROR_ARGUMENT, "keys[0] is not valid UTF-8");
    assert_error(write_tensor(NULL, tensor, NULL), AFFINE_ERROR_ARGUMENT, "keys[0] is NULL");
    assert_error(write_tensor("state", NULL, NULL), AFFINE_ERROR_ARGUMENT, "\"state\" is NULL");
    assert_ok(affine_linear_add_adapter(test_context, layer, 1, 1));
    assert_error(write_tensor("state", tensor, layer), AFFINE_ERROR_ARGUMENT, "has an adapter");
    assert_open_fails("out.safetensors", "No such file");
    affine_linear_destroy(layer);
}

/* Whisper's k_proj has no bias. */
static void test_concatenated_module_gets_a_bias_once_it_is_not_zero(void **state)
{
    write_model("model.safetensors", {"q.weight", AFFINE_F32, 2, {2, 3}, 1}, {"q.bias", AFFINE_F32, 1, {2}, 2},
                {"k.weight", AFFINE_F32, 2, {1, 3}, 3});
    const affine_load_options options = {.concatenate = (const char *[]){"k", NULL}};
    affine_linear *layer = load_layer("model.safetensors", "q", options);
    for (int k_bias = 0; k_bias < 2; k_bias++) {
        test_write_tensor(test_context, affine_linear_bias(layer), (double[]){5, 6, k_bias});
        assert_ok(save_layer("model.safetensors", "q", layer));
        affine_checkpoint *checkpoint = open_checkpoint("model.safetensors");
        assert_int_equal(affine_checkpoint_count(checkpoint), 3 + k_bias);
        affine_checkpoint_close(checkpoint);
        assert_loads_as("model.safetensors", "q", options, layer);
    }
    affine_linear_destroy(layer);
}

static void test_old_bias_stays_only_if_the_load_ignored_it(void **state)
{
    write_model("other.safetensors", {"fc.weight", AFFINE_F32, 2, {2, 3}, 1});
    write_model("model.safetensors", {"fc.weight", AFFINE_F32, 2, {2, 3}, 2}, {"fc.bias", AFFINE_F32, 1, {2}, 3});
    affine_linear *layers[] = {load_layer("model.safetensors", "fc", OPTIONS(.bias_key = "")),
                               load_layer("other.safetensors", "fc", OPTIONS(0))};
    for (int i = 0; i < 2; i++) {
        assert_ok(save_layer("model.safetensors", "fc", layers[i]));
        affine_checkpoint *checkpoint = open_checkpoint("model.safetensors");
        assert_int_equal(affine_checkpoint_count(checkpoint), 2 - i);
        affine_checkpoint_close(checkpoint);
        affine_linear_destroy(layers[i]);
    }
}

static void test_experts_keep_their_keys(void **state)
{
    write_model("model.safetensors", {"e.0.w1.weight", AFFINE_F16, 2, {2, 3}, 1},
                {"e.0.w3.weight", AFFINE_F16, 2, {2, 3}, 2}, {"e.1.w1.weight", AFFINE_F16, 2, {2, 3}, 3},
                {"e.1.w3.weight", AFFINE_F16, 2, {2, 3}, 4}, {"gate", AFFINE_F32, 3, {2, 3, 4}, 5},
                {"gate_bias", AFFINE_F32, 2, {2, 4}, 6}, {"up", AFFINE_F32, 3, {2, 3, 4}, 7},
                {"up_bias", AFFINE_F32, 2, {2, 4}, 8});
    const char *const names[] = {"e.*.w1", "gate"};
    const affine_load_options options[] = {{.up = "e.*.w3", .experts = true},
                                           {.up = "up", .experts = true, .transposed = true}};
    for (int i = 0; i < 2; i++) {
        affine_linear *layer = load_layer("model.safetensors", names[i], options[i]);
        assert_ok(save_layer("model.safetensors", names[i], layer));
        assert_loads_as("model.safetensors", names[i], options[i], layer);
        assert_ok(save_layer("renamed.safetensors", "experts", layer));
        assert_loads_as("renamed.safetensors", "experts", OPTIONS(.gated = true, .experts = true), layer);
        affine_linear_destroy(layer);
    }
    affine_checkpoint *checkpoint = open_checkpoint("model.safetensors");
    assert_int_equal(affine_checkpoint_count(checkpoint), 8);
    affine_checkpoint_close(checkpoint);
}

TEST_MAIN(temp_directory_test(test_tensors_layers_and_metadata_share_a_file),
          temp_directory_test(test_integers_keep_their_type), temp_directory_test(test_invalid_contents_write_nothing),
          temp_directory_test(test_concatenated_module_gets_a_bias_once_it_is_not_zero),
          temp_directory_test(test_old_bias_stays_only_if_the_load_ignored_it),
          temp_directory_test(test_experts_keep_their_keys))

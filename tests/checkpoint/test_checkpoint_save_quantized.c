/* Saving quantized layers: values, refusals, and what happens to the old file and to config.json. */
#include "checkpoint/quantized_files.h"

#include <unistd.h>

static void assert_file_contains(const char *path, const char *expected)
{
    size_t size;
    char *text = read_bytes(path, &size);
    if (!strstr(text, expected))
        test_fail("%s lacks %s:\n%s", path, expected, text);
    free(text);
}

static void assert_reloads_as(const char *path, const char *name, affine_load_options options,
                              const affine_linear *layer)
{
    affine_linear *loaded = load_layer(path, name, options);
    const affine_linear_info info = affine_linear_get_info(layer);
    double *expected = read_layer_weight(layer), *actual = read_layer_weight(loaded);
    for (int64_t i = 0; i < info.group_count * info.in_features * info.out_features * (info.gated ? 2 : 1); i++)
        assert_near(actual[i], expected[i], 0);
    free(expected);
    free(actual);
    assert_int_equal(affine_linear_bias(loaded) != NULL, affine_linear_bias(layer) != NULL);
    if (affine_linear_bias(layer)) {
        assert_values(test_context, affine_linear_bias(loaded),
                      expected = test_read_tensor(test_context, affine_linear_bias(layer)), 0);
        free(expected);
    }
    affine_linear_destroy(loaded);
}

static affine_linear *load_quantized(const char *name, affine_load_options options, affine_weight_format format)
{
    affine_linear *dense = load_layer("model.safetensors", name, options), *layer;
    assert_ok(affine_linear_quantize(test_context, dense, &(affine_quantize_options){format, 0}, &layer));
    affine_linear_destroy(dense);
    return layer;
}

static void write_dense_model(void)
{
    write_model("model.safetensors", {"gate.weight", AFFINE_F16, 2, {11, 130}, 1},
                {"up.weight", AFFINE_F16, 2, {11, 130}, 2}, {"conv.weight", AFFINE_BF16, 2, {5, 3}, 3},
                {"conv.bias", AFFINE_BF16, 1, {3}, 4}, {"norm", AFFINE_F32, 1, {4}, 5});
}

static void test_loaded_formats_keep_their_values(void **state)
{
    const struct {
        weight_spec spec;
        const char *settings;
    } cases[] = {
        {{FORMAT_GPTQ_V1, 24, 160, 64, .groups = GROUPS_SORTED, .is_asymmetric = true, .has_bias = true},
         "'quant_method': 'gptq'"},
        {{FORMAT_AWQ, 16, 64, 32, .is_asymmetric = true}, NULL},
        {{FORMAT_PACKED, 19, 50, 50, .bits = 8, .is_asymmetric = true}, NULL},
        {{FORMAT_INT8, 5, 33, 33, .scale_type = "F32"}, NULL},
        {{FORMAT_FP8_INVERSE, 40, 80, 32, .block_rows = 32, .scale_type = "F32"},
         "'quant_method': 'fp8', 'weight_block_size': [32, 32]"},
        {{FORMAT_MXFP4, 7, 64, .group_size = 32}, NULL},
        {{FORMAT_NVFP4, 18, 48, .group_size = 16}, NULL},
    };
    write_text("saved/config.json", "{}");
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        stage_weight("fc", cases[i].spec);
        write_staged_model(cases[i].settings);
        affine_linear *layer = load_layer(".", "fc", OPTIONS(0));
        assert_ok(save_layer("saved/model.safetensors", "fc", layer));
        assert_reloads_as("saved", "fc", OPTIONS(0), layer);
        affine_linear_destroy(layer);
    }
    assert_file_contains("saved/config.json", "\"format\": \"nvfp4-pack-quantized\",\n  \"config_groups\"");
}

static void test_formats_without_a_lossless_mapping_are_refused(void **state)
{
    stage_weight("nf4", (weight_spec){FORMAT_NF4, 4, 64, .group_size = 64});
    stage_weight("ordered", (weight_spec){FORMAT_PACKED, 8, 64, 32, .groups = GROUPS_SHUFFLED});
    stage_weight("int8", (weight_spec){FORMAT_INT8, 8, 64, .group_size = 64});
    stage_weight("dense", (weight_spec){FORMAT_DENSE, 8, .columns = 64});
    write_staged_model(NULL);
    affine_linear *layers[] = {load_layer(".", "nf4", OPTIONS(0)), load_layer(".", "ordered", OPTIONS(0)),
                               load_layer(".", "int8", OPTIONS(.up = "dense")),
                               load_layer(".", "dense", OPTIONS(.up = "int8"))};
    const char *const messages[] = {"\"fc\" is nf4, which compressed-tensors", "int4 with a column order",
                                    "several formats", "several formats"};
    for (size_t i = 0; i < AFFINE_COUNT(layers); i++) {
        assert_error(save_layer("out.safetensors", "fc", layers[i]), AFFINE_ERROR_UNSUPPORTED, messages[i]);
        assert_int_not_equal(access("out.safetensors", F_OK), 0);
    }
    assert_ok(save_layer("out.safetensors", "dense", layers[3]));
    assert_reloads_as("out.safetensors", "dense", OPTIONS(.up = "int8"), layers[3]);
    for (size_t i = 0; i < AFFINE_COUNT(layers); i++)
        affine_linear_destroy(layers[i]);
}

static void test_saving_over_the_source_keeps_the_rest(void **state)
{
    const char *const config = "{\n  \"epsilon\": 1e-05, \"limit\": [0.0, Infinity], \"name\": \"\\u00e9\"\n}\n";
    write_dense_model();
    write_text("config.json", config);
    affine_linear *gated = load_quantized("gate", OPTIONS(.up = "up"), AFFINE_WEIGHT_INT4);
    affine_linear *requantized = load_quantized("gate", OPTIONS(.up = "up"), AFFINE_WEIGHT_FP8);
    affine_linear *conv = load_quantized("conv", OPTIONS(.transposed = true), AFFINE_WEIGHT_INT8);
    assert_ok(save_layer("model.safetensors", "gate", gated));
    assert_reloads_as(".", "gate", OPTIONS(.up = "up"), gated);
    assert_ok(save_layer("model.safetensors", "conv", conv));
    assert_ok(save_layer("model.safetensors", "gate", requantized));
    assert_reloads_as(".", "gate", OPTIONS(.gated = true), requantized);
    assert_reloads_as(".", "conv", OPTIONS(0), conv);

    affine_checkpoint *checkpoint = open_checkpoint(".");
    assert_non_null(affine_checkpoint_find(checkpoint, "norm"));
    assert_int_equal(affine_checkpoint_count(checkpoint), 2 + 2 + 4 + 1);
    assert_null(strstr(affine_checkpoint_get_string(checkpoint, "quantization_config"), "\"num_bits\": 4"));
    affine_checkpoint_close(checkpoint);
    assert_file_contains(
        "config.json",
        "{\n  \"epsilon\": 1e-05, \"limit\": [0.0, Infinity], \"name\": \"\\u00e9\",\n  \"quantization_config\": {");
    assert_file_contains("config.json", "mixed-precision");
    affine_linear_destroy(gated);
    affine_linear_destroy(requantized);
    affine_linear_destroy(conv);
}

static void test_config_of_another_model_is_not_changed(void **state)
{
    write_dense_model();
    write_text("config.json", "{\"hidden_size\": 3}");
    affine_linear *layer = load_quantized("gate", OPTIONS(.up = "up"), AFFINE_WEIGHT_INT4);
    assert_ok(save_layer("int4.safetensors", "fused", layer));
    assert_reloads_as("int4.safetensors", "fused", OPTIONS(.gated = true), layer);
    assert_file_contains("config.json", "{\"hidden_size\": 3}");
    assert_file_contains("int4.safetensors.config.json", "\"fused\"");

    const char *const configs[][2] = {
        {"{\"quantization_config\": {\"quant_method\": \"gptq\"}}", "is not that of compressed-tensors"},
        {"{\"text_config\": {\"quantization_config\": {}}}", "describes another quantization"},
        {"{\"hidden_size\": ", "config.json"},
        {"{\"quantization_config\": {\"quant_method\": \"compressed-tensors\", \"format\": \"dense\", "
         "\"config_groups\": {}, \"ignore\": [\"re:.*p\"]}}",
         "\"up\" cannot be quantized"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(configs); i++) {
        write_text("config.json", configs[i][0]);
        assert_error(save_layer("model.safetensors", "gate", layer), AFFINE_ERROR_FILE, configs[i][1]);
        assert_file_contains("config.json", configs[i][0]);
    }
    assert_int_equal(unlink("config.json"), 0);
    affine_linear *dense = load_layer("model.safetensors", "gate", OPTIONS(0));
    assert_non_null(affine_linear_weight(dense));
    affine_linear_destroy(dense);
    affine_linear_destroy(layer);
}

static void test_saving_beside_other_weights_leaves_them_unchanged(void **state)
{
    const staged_weight expected = stage_weight("fc", (weight_spec){FORMAT_GPTQ_V1, 8, 64, .group_size = 32});
    write_staged_tensors("gptq.safetensors", "*", NULL);
    write_text("gguf/model.gguf", "");
    write_text("gguf/config.json", "{\"hidden_size\": 3}");
    affine_linear *layer = load_layer("gptq.safetensors", "fc", OPTIONS(0));
    assert_ok(save_layer("int4.safetensors", "fc", layer));
    assert_ok(save_layer("gguf/int4.safetensors", "fc", layer));
    affine_linear_destroy(layer);
    assert_layer_holds(load_layer("gptq.safetensors", "fc", OPTIONS(0)), expected);
    assert_file_contains("gguf/config.json", "{\"hidden_size\": 3}");
}

static void test_stale_tensors_are_never_left_beside_a_layer(void **state)
{
    stage_weight("fc", (weight_spec){FORMAT_DENSE, 8, .columns = 32});
    stage_weight("other", (weight_spec){FORMAT_DENSE, 8, .columns = 32});
    write_staged_model(NULL);
    affine_linear *dense = load_layer(".", "fc", OPTIONS(0)),
                  *quantized = load_quantized("fc", OPTIONS(0), AFFINE_WEIGHT_INT8);
    affine_linear *other = load_quantized("other", OPTIONS(0), AFFINE_WEIGHT_INT8);
    assert_ok(save_layer("model.safetensors", "fc", quantized));
    assert_error(save_layer("model.safetensors", "fc", dense), AFFINE_ERROR_FILE, "has \"fc.weight_scale\"");

    clear_staged_tensors();
    stage_weight("fc", (weight_spec){FORMAT_AWQ, 8, 32, 32, .has_bias = true});
    stage_weight("other", (weight_spec){FORMAT_DENSE, 8, .columns = 32});
    write_staged_model(NULL);
    unlink("config.json");
    affine_linear *awq = load_layer(".", "fc", OPTIONS(0));
    assert_error(save_layer("model.safetensors", "fc", awq), AFFINE_ERROR_FILE, "has \"fc.qweight\"");
    assert_error(save_layer("model.safetensors", "other", other), AFFINE_ERROR_FILE, "other quantized layers");
    assert_reloads_as(".", "fc", OPTIONS(0), awq);
    affine_linear_destroy(dense);
    affine_linear_destroy(quantized);
    affine_linear_destroy(other);
    affine_linear_destroy(awq);
}

static void test_experts_are_saved_as_modules(void **state)
{
    write_model("model.safetensors", {"e.0.w.weight", AFFINE_F32, 2, {3, 40}, 1},
                {"e.1.w.weight", AFFINE_F32, 2, {3, 40}, 2});
    affine_linear *layer = load_quantized("e.*.w", OPTIONS(.experts = true), AFFINE_WEIGHT_INT4);
    assert_error(save_layer("out.safetensors", "stack", layer), AFFINE_ERROR_UNSUPPORTED, "stacked experts");
    assert_ok(save_layer("model.safetensors", "e.*.w", layer));
    assert_reloads_as(".", "e.*.w", OPTIONS(.experts = true), layer);
    affine_linear_destroy(layer);
}

TEST_MAIN(quantized_test(test_loaded_formats_keep_their_values),
          quantized_test(test_formats_without_a_lossless_mapping_are_refused),
          quantized_test(test_saving_over_the_source_keeps_the_rest),
          quantized_test(test_config_of_another_model_is_not_changed),
          quantized_test(test_saving_beside_other_weights_leaves_them_unchanged),
          quantized_test(test_stale_tensors_are_never_left_beside_a_layer),
          quantized_test(test_experts_are_saved_as_modules))

/* Loading and saving PEFT adapters. */
#include "checkpoint/gguf_writer.h"
#include "checkpoint/name_pattern.h"
#include "checkpoint/quantized_files.h"

#include <math.h>
#include <unistd.h>

#define PEFT_KEY(name, factor) "base_model.model." name ".lora_" factor ".weight"

static const affine_load_options qkv_options = {.concatenate = (const char *const[]){"attn.k", "attn.v", NULL}};

/* Adapts q and v. The adapter's names have a prefix that the base's lack. */
static affine_linear *write_base_and_adapter(void)
{
    write_model("model.safetensors", {"attn.q.weight", AFFINE_BF16, 2, {4, 3}, 1},
                {"attn.k.weight", AFFINE_BF16, 2, {2, 3}, 2}, {"attn.v.weight", AFFINE_BF16, 2, {2, 3}, 3});
    write_model("peft/adapter_model.safetensors", {PEFT_KEY("h.attn.q", "A"), AFFINE_F32, 2, {4, 3}, 4},
                {PEFT_KEY("h.attn.q", "B"), AFFINE_F32, 2, {4, 4}, 5},
                {PEFT_KEY("h.attn.v", "A"), AFFINE_F16, 2, {1, 3}, 6},
                {PEFT_KEY("h.attn.v", "B"), AFFINE_F16, 2, {2, 1}, 7});
    write_json("peft/adapter_config.json", "{'peft_type': 'LORA', 'lora_alpha': 3, 'use_rslora': true, "
                                           "'alpha_pattern': {'ttn.v': 1, 'v': 0.3}, 'task_type': 'SEQ_CLS'}");
    return load_layer("model.safetensors", "attn.q", qkv_options);
}

static affine_status load_adapter(affine_linear *layer, const char *directory, const char *name)
{
    affine_checkpoint *adapter = open_checkpoint(directory);
    const affine_status status = affine_linear_load_adapter(test_context, layer, adapter, name);
    affine_checkpoint_close(adapter);
    return status;
}

static affine_status save_adapter(const char *directory, const char *name, affine_linear *layer)
{
    return affine_checkpoint_save_adapter(test_context, directory, 1, &name, &layer);
}

static void test_each_module_takes_its_adapter_and_saves_it(void **state)
{
    affine_linear *layer = write_base_and_adapter();
    for (int pass = 0; pass < 2; pass++) {
        assert_ok(load_adapter(layer, "peft", "h.attn.q"));
        const affine_adapter_info q = affine_linear_get_adapter(layer, 0), v = affine_linear_get_adapter(layer, 1);
        assert_true(q.first_row == 0 && q.scale == 1.5 && v.first_row == 6 && v.scale == 0.3);
        assert_matches_stored(q.b, 0, &(tensor_spec){"", AFFINE_F32, 2, {4, 4}, 5}, false);
        assert_matches_stored(v.a, 0, &(tensor_spec){"", AFFINE_F16, 2, {1, 3}, 6}, false);
        assert_ok(save_adapter("peft", "h.attn.q", layer));
        affine_linear_remove_adapter(layer);
    }
    size_t size;
    char *config = read_bytes("peft/adapter_config.json", &size);
    assert_non_null(strstr(config, "SEQ_CLS"));
    free(config);
    affine_linear_destroy(layer);
}

static void test_saving_loses_no_adapter(void **state)
{
    affine_linear *qkv = write_base_and_adapter(), *q = load_layer("model.safetensors", "attn.q", OPTIONS(0));
    assert_error(save_adapter("peft", "h.attn.q", q), AFFINE_ERROR_ARGUMENT, "has an adapter");
    assert_ok(load_adapter(q, "peft", "h.attn.q"));
    assert_error(save_adapter("peft", "h.attn.q", q), AFFINE_ERROR_FILE, "attn.v.lora_A.weight\", which would be lost");
    assert_ok(load_adapter(qkv, "peft", "h.attn.q"));
    assert_error(save_adapter("other", "qkv", qkv), AFFINE_ERROR_ARGUMENT, "does not identify the modules");
    assert_error(affine_checkpoint_save_adapter(test_context, "other", 2, (const char *[]){"attn.q", "attn.q"},
                                                (affine_linear *[]){qkv, q}),
                 AFFINE_ERROR_ARGUMENT, "two adapters have the key");
    assert_int_not_equal(access("other", F_OK), 0);
    affine_linear_destroy(qkv);
    affine_linear_destroy(q);
}

static void test_unwritable_config_leaves_the_weights(void **state)
{
    affine_linear *layer = write_base_and_adapter();
    assert_ok(affine_linear_add_adapter(test_context, layer, 2, 1));
    size_t expected_size, size;
    char *expected = read_bytes("peft/adapter_model.safetensors", &expected_size);
    assert_int_equal(unlink("peft/adapter_config.json"), 0);
    assert_int_equal(symlink("absent/adapter_config.json", "peft/adapter_config.json"), 0);
    assert_error(save_adapter("peft", "h.attn.q", layer), AFFINE_ERROR_FILE, "adapter_config.json");
    char *actual = read_bytes("peft/adapter_model.safetensors", &size);
    assert_int_equal(size, expected_size);
    assert_memory_equal(actual, expected, size);
    free(actual);
    free(expected);
    affine_linear_destroy(layer);
}

static affine_linear *load_gguf_query(const char *architecture)
{
    static gguf_writer writer;
    gguf_begin(&writer, 1, 1);
    gguf_put_key(&writer, "general.architecture", GGUF_STRING);
    gguf_put_string(&writer, architecture);
    gguf_put_tensor(&writer, "blk.0.attn_q.weight", GGML_F32, 0, 3, 4);
    gguf_put_data(&writer, 32, NULL, 64);
    write_bytes("base.gguf", writer.bytes, writer.size);
    return load_layer("base.gguf", "blk.0.attn_q", OPTIONS(0));
}

static void test_permuted_gguf_rows_take_only_their_own_adapter(void **state)
{
    affine_linear_destroy(write_base_and_adapter());
    affine_linear *llama = load_gguf_query("llama"), *qwen = load_gguf_query("qwen3");
    assert_ok(load_adapter(qwen, "peft", "h.attn.q"));
    assert_error(load_adapter(llama, "peft", "h.attn.q"), AFFINE_ERROR_UNSUPPORTED, "GGUF permutes the rows of");
    assert_ok(affine_linear_add_adapter(test_context, llama, 2, 1));
    assert_error(save_adapter("own", "h.attn.q", llama), AFFINE_ERROR_UNSUPPORTED, "GGUF permutes the rows of");
    assert_ok(save_adapter("own", "blk.0.attn_q", llama));
    affine_linear_remove_adapter(llama);
    assert_ok(load_adapter(llama, "own", "blk.0.attn_q"));
    affine_linear_destroy(llama);
    affine_linear_destroy(qwen);
}

static void test_adapter_that_does_not_fit_is_refused(void **state)
{
    affine_linear *qkv = write_base_and_adapter(), *k = load_layer("model.safetensors", "attn.k", OPTIONS(0));
    affine_checkpoint *adapter = open_checkpoint("peft");
    assert_true(affine_checkpoint_has_adapter(adapter, qkv, "h.attn.q"));
    assert_false(affine_checkpoint_has_adapter(adapter, k, "h.attn.k"));
    affine_checkpoint_close(adapter);
    assert_error(load_adapter(qkv, "peft", "attn.q"), AFFINE_ERROR_FILE, "there is no adapter for \"attn.q\"");
    assert_error(load_adapter(k, "peft", "h.attn.q"), AFFINE_ERROR_SHAPE, "needs [rank, 3] and [2, rank]");

    write_model("peft/adapter_model.safetensors", {PEFT_KEY("attn.q", "A"), AFFINE_F32, 2, {1, 3}, 1},
                {PEFT_KEY("attn.q", "B"), AFFINE_F32, 2, {4, 1}, 2},
                {"base_model.model.attn.v.base_layer.bias", AFFINE_F32, 1, {2}, 3},
                {PEFT_KEY("half", "A"), AFFINE_F32, 2, {1, 3}, 4});
    assert_error(load_adapter(qkv, "peft", "attn.q"), AFFINE_ERROR_UNSUPPORTED, "attn.v.base_layer.bias");
    assert_int_equal(affine_linear_get_info(qkv).adapter_count, 0);
    assert_error(load_adapter(k, "peft", "half"), AFFINE_ERROR_FILE, "half.lora_B.weight");
    affine_linear_destroy(qkv);
    affine_linear_destroy(k);
}

static void test_other_configurations_are_refused(void **state)
{
    const char *const cases[][2] = {
        {"'peft_type': 'IA3'", "peft_type is \"IA3\""},
        {"'use_dora': true", "use_dora is true"},
        {"'use_qalora': true", "use_qalora is true"},
        {"'alora_invocation_tokens': [1]", "alora_invocation_tokens is [1]"},
        {"'target_parameters': ['w']", "target_parameters is [\"w\"]"},
        {"'init_lora_weights': 'pissa_niter_4'", "modified base weight"},
        {"'init_lora_weights': 'loftq'", "modified base weight"},
        {"'lora_alpha': null", "lora_alpha is null"},
        {"'alpha_pattern': {'(?!k)q': 1}", "\"(?!k)q\" is not supported"},
    };
    affine_linear *layer = write_base_and_adapter();
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        char config[128];
        (void)snprintf(config, sizeof config, "{'peft_type': 'LORA', 'lora_alpha': 1, %s}", cases[i][0]);
        write_json("peft/adapter_config.json", config);
        assert_error(load_adapter(layer, "peft", "h.attn.q"), AFFINE_ERROR_UNSUPPORTED, cases[i][1]);
    }
    const char *const damaged[] = {"",
                                   "{",
                                   "{'r': [1,]}",
                                   "{'r': [1 2]}",
                                   "{} 1",
                                   "{'r': 1e999}",
                                   "{'r': NaN}",
                                   "[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[["};
    for (size_t i = 0; i < AFFINE_COUNT(damaged); i++) {
        write_json("peft/adapter_config.json", damaged[i]);
        assert_error(load_adapter(layer, "peft", "h.attn.q"), AFFINE_ERROR_FILE, "adapter_config.json\": ");
    }
    assert_int_equal(unlink("peft/adapter_config.json"), 0);
    assert_error(load_adapter(layer, "peft", "h.attn.q"), AFFINE_ERROR_FILE, "no readable adapter_config.json");
    affine_linear_destroy(layer);
}

static void test_patterns_match_as_in_python(void **state)
{
    const struct {
        const char *pattern;
        bool is_match;
    } cases[] = {
        {"q_proj", true},         {"proj", false},
        {"^q_proj", false},       {"^model\\.layers.12.q_proj", true},
        {"1.q_proj", false},      {"\\d+\\.[qv]_\\w+", true},
        {"(?:k|q)_proj|x", true}, {"layers.*?", true},
        {"layers", false},        {"[\\d.]+q_proj$", true},
    };
    bool is_match;
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        assert_ok(affine_match_name(cases[i].pattern, AFFINE_MATCH_SUFFIX, "model.layers.12.q_proj", &is_match));
        if (is_match != cases[i].is_match)
            test_fail("%s gives %d", cases[i].pattern, is_match);
    }
    const char *const refused[] = {"(a)\\1", "a{9999}{9999}", "a++", "a\\", "(a", "(((((((((a+)+)+)+)+)+)+)+)+)+"};
    for (size_t i = 0; i < AFFINE_COUNT(refused); i++)
        assert_error(affine_match_name(refused[i], AFFINE_MATCH_PREFIX, "a", &is_match), AFFINE_ERROR_UNSUPPORTED,
                     "not supported");
}

/* Returns how many of the directory's layers have an adapter. */
static int check_fixture(const char *directory, bool is_transposed)
{
    assert_int_equal(chdir(directory), 0);
    affine_checkpoint *adapter = open_checkpoint("adapter"), *expected = open_checkpoint("expected.safetensors");
    int adapted_count = 0;
    for (size_t i = 0; i < affine_checkpoint_count(expected); i++) {
        const affine_checkpoint_entry *entry = affine_checkpoint_at(expected, i);
        if (entry->rank != 2)
            continue;
        char name[128];
        (void)snprintf(name, sizeof name, "%.*s", (int)(entry->key_length - strlen(".weight")), entry->key);
        affine_linear *layer = load_layer("model.safetensors", name, OPTIONS(.transposed = is_transposed));
        if (affine_checkpoint_has_adapter(adapter, layer, name)) {
            assert_ok(affine_linear_load_adapter(test_context, layer, adapter, name));
            adapted_count++;
        }
        affine_tensor shape = {0};
        double *values = read_stored_tensor(expected, entry->key, &shape), *actual = read_layer_weight(layer),
               largest = 0;
        for (int64_t j = 0; j < test_count_elements(&shape); j++)
            largest = fmax(largest, fabs(values[j]));
        for (int64_t j = 0; j < test_count_elements(&shape); j++)
            assert_near(actual[j], values[j], 1e-6 * largest);
        free(values);
        free(actual);
        affine_linear_destroy(layer);
    }
    affine_checkpoint_close(adapter);
    affine_checkpoint_close(expected);
    return adapted_count;
}

static void test_fixtures_merge_to_the_expected_weights(void **state)
{
    if (access(FIXTURES_DIRECTORY, F_OK) != 0)
        skip();
    assert_true(check_fixture(FIXTURES_DIRECTORY "/lora", false) >= 2);
    assert_true(check_fixture(FIXTURES_DIRECTORY "/lora-conv1d", true) >= 1);
}

TEST_MAIN(temp_directory_test(test_each_module_takes_its_adapter_and_saves_it),
          temp_directory_test(test_saving_loses_no_adapter),
          temp_directory_test(test_unwritable_config_leaves_the_weights),
          temp_directory_test(test_permuted_gguf_rows_take_only_their_own_adapter),
          temp_directory_test(test_adapter_that_does_not_fit_is_refused),
          temp_directory_test(test_other_configurations_are_refused),
          cmocka_unit_test(test_patterns_match_as_in_python),
          cmocka_unit_test(test_fixtures_merge_to_the_expected_weights))

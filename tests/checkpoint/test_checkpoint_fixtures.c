/* Loads checkpoints that each format's own library has packed, and compares them with that library's dequantizer. */
#include "checkpoint/checkpoint.h"
#include "checkpoint/quantized_files.h"
#include "checkpoint/resolve_path.h"
#include "core/layer.h"

#include <jansson.h>
#include <math.h>
#include <unistd.h>

typedef struct {
    const char *name;
    affine_checkpoint *model, *expected;
} fixture;

static affine_path make_path(const char *name, const char *file_name)
{
    affine_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%s/%s", FIXTURES_DIRECTORY, name, file_name);
    return path;
}

/* Returns NAME + suffix for NAME.weight. */
static affine_path replace_suffix(const char *key, const char *suffix)
{
    affine_path result;
    (void)snprintf(result.text, sizeof result.text, "%.*s%s", (int)(strlen(key) - strlen(".weight")), key, suffix);
    return result;
}

static void check_values(const fixture *files, const char *key, const double *actual)
{
    affine_tensor shape = {0};
    double *expected = read_stored_tensor(files->expected, key, &shape);
    const bool is_reordered = strstr(files->name, "nvfp4") != NULL; /* The tensor scale is applied last. */
    for (int64_t i = 0; i < test_count_elements(&shape); i++)
        if (actual[i] != expected[i] &&
            !(is_reordered && nextafterf((float)expected[i], (float)actual[i]) == (float)actual[i]))
            test_fail("%s: element %" PRId64 " of %s is %.9g, expected %.9g", files->name, i, key, actual[i],
                      expected[i]);
    free(expected);
}

static int64_t count_file_bytes(const affine_checkpoint *model, const char *name)
{
    int64_t size_bytes = 0;
    affine_prefix_iterator iterator = {model, AFFINE_KEY(affine_make_text(name)), 0, 0};
    for (const affine_tensor_record *tensor; (tensor = affine_get_next_tensor(&iterator));)
        size_bytes += affine_ends_with(tensor->entry.key, "bias") ? 0 : tensor->end - tensor->begin;
    return size_bytes;
}

/* These weights are tiny, so the bound excludes what vanishes in a real layer: the padding to whole tiles and blocks,
 * and one f32 scale a row. */
static void check_memory(const fixture *files, const char *name, const affine_linear *layer)
{
    const affine_linear_info info = affine_linear_get_info(layer);
    const int64_t rows = affine_round_up(info.out_features, AFFINE_TILE_ROWS);
    const double padding_ratio = (double)(rows * affine_round_up(info.in_features, AFFINE_BLOCK_COLUMNS)) /
                                 (double)(info.out_features * info.in_features);
    const double limit =
        (info.format == AFFINE_WEIGHT_INT5 ? 1.2 : 1.1) * padding_ratio * (double)count_file_bytes(files->model, name) +
        (info.in_features < 128 ? 4.0 * (double)rows : 0);
    if ((double)info.weight_bytes > limit)
        test_fail("%s: %s takes %zu bytes, over the limit of %.0f", files->name, name, info.weight_bytes, limit);
}

static void check_weight(const fixture *files, const char *key)
{
    const affine_checkpoint_entry *expected = affine_checkpoint_find(files->expected, key);
    affine_tensor shape = {0};
    double *values = read_stored_tensor(files->model, key, &shape);
    assert_int_equal(shape.rank, expected->rank);
    assert_memory_equal(shape.shape, expected->shape, (size_t)shape.rank * sizeof(int64_t));
    check_values(files, key, values);
    free(values);
    if (shape.rank == 1)
        return;

    const affine_path name_buffer = replace_suffix(key, ""), bias_key_buffer = replace_suffix(key, ".bias");
    const char *name = name_buffer.text, *bias_key = bias_key_buffer.text;
    affine_linear *layer;
    affine_load_options options = {.experts = shape.rank == 3};
    assert_ok(affine_linear_load(test_context, files->model, name, &options, &layer));
    check_values(files, key, values = read_layer_weight(layer));
    free(values);
    check_memory(files, name, layer);
    if (!affine_is_quantized(layer)) { /* A dense layer rounds its bias to the weight's dtype. */
        affine_linear_destroy(layer);
        options.convert = true;
        assert_ok(affine_linear_load(test_context, files->model, name, &options, &layer));
    }
    assert_int_equal(layer->has_bias, affine_checkpoint_find(files->expected, bias_key) != NULL);
    if (layer->has_bias) {
        check_values(files, bias_key, values = test_read_tensor(test_context, affine_linear_bias(layer)));
        free(values);
    }
    affine_linear_destroy(layer);
}

/* The expected weight has the adapter merged, in f32. */
static void check_adapted_weight(const fixture *files, const char *key)
{
    const affine_path name = replace_suffix(key, "");
    const affine_load_options options = {.transposed = strstr(files->name, "conv1d") != NULL};
    affine_checkpoint *adapter = open_checkpoint(make_path(files->name, "adapter").text);
    affine_linear *layer;
    assert_ok(affine_linear_load(test_context, files->model, name.text, &options, &layer));
    assert_ok(affine_linear_load_adapter(test_context, layer, adapter, name.text));
    affine_tensor shape = {0};
    double *values = read_layer_weight(layer), *expected = read_stored_tensor(files->expected, key, &shape);
    double max_magnitude = 0;
    for (int64_t i = 0; i < test_count_elements(&shape); i++)
        max_magnitude = fmax(max_magnitude, fabs(expected[i]));
    for (int64_t i = 0; i < test_count_elements(&shape); i++)
        assert_near(values[i], expected[i], 1e-6 * max_magnitude);
    free(values);
    free(expected);
    affine_linear_destroy(layer);
    affine_checkpoint_close(adapter);
}

static void test_fixtures_have_expected_values(void **state)
{
    if (access(FIXTURES_DIRECTORY, F_OK) != 0)
        skip();
    json_t *manifest = json_load_file(FIXTURES_DIRECTORY "/manifest.json", 0, NULL), *entry, *shape;
    assert_true(json_object_size(manifest) > 0);
    const char *name, *key;
    json_object_foreach(manifest, name, entry)
    {
        const bool has_adapter = access(make_path(name, "adapter").text, F_OK) == 0;
        const fixture files = {name,
                               open_checkpoint(make_path(name, json_string_value(json_object_get(entry, "path"))).text),
                               open_checkpoint(make_path(name, "expected.safetensors").text)};
        json_object_foreach(json_object_get(entry, "expected"), key, shape)
        {
            /* GGUF's q and k are loaded as stored, not in Hugging Face's order. */
            if (affine_ends_with(key, ".weight") && !(files.model->is_gguf && strncmp(key, "model.", 6) == 0))
                (has_adapter ? check_adapted_weight : check_weight)(&files, key);
        }
        affine_checkpoint_close(files.model);
        affine_checkpoint_close(files.expected);
    }
    json_decref(manifest);
}

/* Compares a fused layer with the dense one that the same options load from the expected weights. */
static void test_fused_layers_match_dense_layers(void **state)
{
#define LAYER "model.layers.0."
    const struct {
        const char *directory, *file_name, *name;
        affine_load_options options;
        int64_t segment_count;
    } cases[] = {
        {"ct-fp8-tensor", ".", LAYER "mlp.gate_proj", {.up = LAYER "mlp.up_proj"}, 1},
        {"ct-nvfp4", ".", LAYER "mlp.gate_proj", {.up = LAYER "mlp.up_proj"}, 1},
        {"gptq-int4-act-order", ".", LAYER "mlp.gate_proj", {.up = LAYER "mlp.up_proj"}, 1},
        {"modelopt-fp8",
         ".",
         LAYER "self_attn.q_proj",
         {.concatenate = (const char *[]){LAYER "self_attn.k_proj", LAYER "self_attn.v_proj", NULL}},
         1},
        {"gguf-llama-split",
         "model-Q4_K_M-00001-of-00002.gguf",
         "blk.0.attn_q",
         {.concatenate = (const char *[]){"blk.0.attn_k", "blk.0.attn_v", NULL}},
         2},
        {"fp8-block-experts",
         ".",
         LAYER "mlp.experts.*.gate_proj",
         {.up = LAYER "mlp.experts.*.up_proj", .experts = true},
         1},
        {"mxfp4-gpt-oss",
         ".",
         LAYER "mlp.experts.gate_up_proj",
         {.gated = true, .gate_layout = AFFINE_GATE_INTERLEAVED, .experts = true},
         1},
    };
    if (access(FIXTURES_DIRECTORY, F_OK) != 0)
        skip();
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const char *directory = cases[i].directory;
        affine_linear *layer =
            load_layer(make_path(directory, cases[i].file_name).text, cases[i].name, cases[i].options);
        affine_linear *dense =
            load_layer(make_path(directory, "expected.safetensors").text, cases[i].name, cases[i].options);
        assert_int_equal(layer->weight.segment_count, cases[i].segment_count);
        double *values = read_layer_weight(layer),
               *expected = test_read_tensor(test_context, affine_linear_weight(dense));
        for (int64_t j = 0; j < test_count_elements(affine_linear_weight(dense)); j++)
            assert_near(values[j], expected[j], strstr(directory, "nvfp4") ? 0x1p-23 * fabs(expected[j]) : 0);
        free(values);
        free(expected);
        affine_linear_destroy(layer);
        affine_linear_destroy(dense);
    }
}

TEST_MAIN(cmocka_unit_test(test_fixtures_have_expected_values), cmocka_unit_test(test_fused_layers_match_dense_layers))

/* Saving a layer that was loaded: its keys and layout, and the rest of its file. */
#include "checkpoint/files.h"

#include <limits.h>
#include <pthread.h>
#include <unistd.h>

static const tensor_spec model[] = {
    {"gate.weight", AFFINE_F32, 2, {4, 4}, 1},      {"gate.bias", AFFINE_F32, 1, {4}, 2},
    {"up.weight", AFFINE_F32, 2, {4, 4}, 3},        {"up.bias", AFFINE_F32, 1, {4}, 4},
    {"embedding.weight", AFFINE_F16, 2, {7, 4}, 5}, {"logits_bias", AFFINE_F16, 2, {1, 7}, 6},
    {"attn.qkv_weight", AFFINE_F64, 2, {3, 6}, 7},  {"attn.qkv_bias", AFFINE_F64, 1, {6}, 8},
    {"conv.weight", AFFINE_BF16, 3, {3, 1, 3}, 9},  {0}};

/* Asserts that the file holds `expected` with its shape and values. */
static void assert_contains(const char *path, const tensor_spec *expected)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_tensor tensor =
        test_create_tensor_from_shape(test_context, expected->dtype, NULL, expected->rank, expected->shape);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, expected->key, &tensor));
    assert_matches_stored(&tensor, 0, expected, false);
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

static void assert_tensor_count(const char *path, size_t expected)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    assert_int_equal(affine_checkpoint_count(checkpoint), expected);
    affine_checkpoint_close(checkpoint);
}

/* Overwrites the weight with random values, as training would. */
static void modify_weight(const affine_linear *layer)
{
    const affine_tensor *weight = affine_linear_weight(layer);
    affine_tensor random = test_create_tensor_from_shape(test_context, weight->dtype, NULL, 2, weight->shape);
    double *values = test_read_tensor(test_context, &random);
    test_write_tensor(test_context, weight, values);
    free(values);
    test_free_tensors(test_context, &random);
}

static const struct round_trip_case {
    const char *name, *saved_name;
    affine_load_options options;
    int first_tensor, tensor_count; /* in `model` */
} cases[] = {
    {"gate", "gate", {.transposed = true}, 0, 2},
    {"gate", "gate", {.up = "up"}, 0, 4},
    {"gate", "gate", {.up = "up", .transposed = true, .convert = true, .dtype = AFFINE_F64}, 0, 4},
    {"gate", "gate", {.gated = true, .transposed = true}, 0, 2},
    {"head", "head", {.weight_key = "embedding.weight", .bias_key = "logits_bias"}, 4, 2},
    {NULL, "qkv", {.weight_key = "attn.qkv_weight", .transposed = true}, 6, 2},
};

static affine_load_options get_plain_options(const struct round_trip_case *test_case)
{
    return OPTIONS(.gated = test_case->options.gated || test_case->options.up);
}

static void test_new_file_has_source_keys_and_layout(void **state)
{
    write_tensors("source", model);
    for (const struct round_trip_case *c = cases; c < cases + AFFINE_COUNT(cases); c++) {
        unlink("file");
        affine_linear *layer = load_layer("source", c->name, c->options);
        assert_ok(save_layer("file", c->saved_name, layer));
        assert_loads_as("file", c->name, c->options, layer);
        assert_loads_as("file", c->saved_name, get_plain_options(c), layer);

        /* The metadata passes the keys and the layout on to the next save. */
        affine_linear *reloaded = load_layer("file", c->saved_name, get_plain_options(c));
        unlink("file");
        assert_ok(save_layer("file", c->saved_name, reloaded));
        assert_tensor_count("file", (size_t)c->tensor_count);
        for (int i = 0; i < c->tensor_count; i++)
            assert_contains("file", &model[c->first_tensor + i]);
        affine_linear_destroy(layer);
        affine_linear_destroy(reloaded);
    }
}

static void test_save_over_source_keeps_other_tensors(void **state)
{
    for (const struct round_trip_case *c = cases; c < cases + AFFINE_COUNT(cases); c++) {
        write_tensors("file", model);
        affine_linear *layer = load_layer("file", c->name, c->options);
        for (int iteration = 0; iteration < 2; iteration++) {
            modify_weight(layer);
            assert_ok(save_layer("./file", c->saved_name, layer));
            assert_loads_as("file", c->name, c->options, layer);
            assert_loads_as("file", c->saved_name, get_plain_options(c), layer);
        }
        assert_tensor_count("file", AFFINE_COUNT(model) - 1);
        for (int i = 0; model[i].key; i++)
            if (i < c->first_tensor || i >= c->first_tensor + c->tensor_count)
                assert_contains("file", &model[i]);
        affine_linear_destroy(layer);
    }
}

static void test_renamed_layer_leaves_its_source_tensors(void **state)
{
    for (const struct round_trip_case *c = cases; c < cases + AFFINE_COUNT(cases) && c->name; c++) {
        write_tensors("file", model);
        affine_linear *layer = load_layer("file", c->name, c->options);
        modify_weight(layer);
        assert_ok(save_layer("file", "copy", layer));
        assert_loads_as("file", "copy", c->options, layer);
        assert_loads_as("file", "copy", get_plain_options(c), layer);
        for (int i = 0; model[i].key; i++)
            assert_contains("file", &model[i]);
        affine_linear_destroy(layer);
    }
}

static void test_gate_alone_loads_as_before_the_save(void **state)
{
    write_tensors("file", model);
    affine_linear *gated = load_layer("file", "gate", OPTIONS(.up = "up")),
                  *gate = load_layer("file", "gate", OPTIONS(0));
    assert_ok(save_layer("file", "gate", gated));
    assert_loads_as("file", "gate", OPTIONS(0), gate);
    affine_linear_destroy(gated);
    affine_linear_destroy(gate);
}

static void test_tied_layers_are_saved_separately(void **state)
{
    write_model("file", model[4]);
    const char *names[] = {"head", "embedding", "decoder"};
    const affine_load_options options[] = {
        {.weight_key = model[4].key}, {0}, {.weight_key = model[4].key, .transposed = true}};
    affine_linear *layers[3];
    for (int i = 0; i < 3; i++) {
        layers[i] = load_layer("file", names[i], options[i]);
        modify_weight(layers[i]);
    }
    assert_ok(affine_checkpoint_save(test_context, "file", 3, names, layers));
    for (int i = 0; i < 3; i++) {
        assert_loads_as("file", names[i], options[i], layers[i]);
        assert_loads_as("file", names[i], OPTIONS(0), layers[i]);
        affine_linear_destroy(layers[i]);
    }
}

static void test_transposed_save_of_edge_shapes(void **state)
{
    /* The last two exceed the write buffer: in total, and in a single row. */
    static const int64_t shapes[][2] = {{0, 3}, {3, 0}, {1, 5}, {801, 701}, {2, 530001}};
    for (size_t i = 0; i < AFFINE_COUNT(shapes); i++) {
        const tensor_spec weight = {"weight", AFFINE_F64, 2, {shapes[i][0], shapes[i][1]}, 1};
        write_model("file", weight);
        affine_linear *layer = load_layer("file", "", OPTIONS(.transposed = true));
        assert_ok(save_layer("file", "", layer));
        assert_contains("file", &weight);
        affine_linear_destroy(layer);
    }
}

static void test_metadata_and_unreadable_dtypes_are_carried_over(void **state)
{
    write_safetensors("file",
                      "{'__metadata__':{'format':'flax','note':'caf\\u00e9'},"
                      "'mask':{'dtype':'FUTURE','shape':[3],'data_offsets':[0,3]},"
                      "'fc.weight':{'dtype':'F16','shape':[1,1],'data_offsets':[3,5]},"
                      "'ids':{'dtype':'I64','shape':[],'data_offsets':[5,13]}}",
                      "abc\x00\x3C"
                      "12345678",
                      13);
    affine_linear *layer = load_layer("file", "fc", OPTIONS(0));
    test_write_tensor(test_context, affine_linear_weight(layer), (double[]){2});
    assert_ok(save_layer("file", "fc", layer));
    size_t size;
    char *bytes = read_bytes("file", &size);
    assert_non_null(strstr(bytes + 8, "{\"__metadata__\":{\"format\":\"flax\",\"note\":\"caf\xC3\xA9\"},"
                                      "\"ids\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[0,8]},"));
    assert_non_null(strstr(bytes + 8, "\"mask\":{\"dtype\":\"FUTURE\",\"shape\":[3],\"data_offsets\":[10,13]}"));
    assert_memory_equal(bytes + size - 13,
                        "12345678\x00\x40"
                        "abc",
                        13);
    free(bytes);
    affine_linear_destroy(layer);
}

static void test_unrelated_file_is_replaced_whole(void **state)
{
    write_tensors("source", model);
    affine_linear *loaded = load_layer("source", "gate", OPTIONS(0)), *created = create_layer(AFFINE_F32, 4, 4, true);
    write_model("file", model[4], model[8]);
    assert_ok(save_layer("file", "gate", loaded));
    assert_tensor_count("file", 2);
    assert_ok(save_layer("source", "gate", created));
    assert_tensor_count("source", 1);
    write_text("file", "truncated");
    assert_ok(save_layer("file", "gate", loaded));
    assert_tensor_count("file", 2);
    affine_linear_destroy(loaded);
    affine_linear_destroy(created);
}

static void test_new_layer_supersedes_old_bias_and_metadata(void **state)
{
    write_model("file", model[0], model[1], model[2], model[3], {"int8.weight_scale", AFFINE_F32, 0, {0}, 0});
    affine_linear *layers[] = {load_layer("file", "gate", OPTIONS(.transposed = true)),
                               load_layer("file", "up", OPTIONS(0)), create_layer(AFFINE_F32, 4, 4, true)};
    assert_ok(save_layer("file", "gate", layers[0]));
    assert_ok(affine_checkpoint_save(test_context, "file", 2, (const char *[]){"up", "gate"}, &layers[1]));
    assert_loads_as("file", "gate", OPTIONS(0), layers[2]);
    assert_error(affine_checkpoint_save(test_context, "file", 2, (const char *[]){"up", "int8"}, &layers[1]),
                 AFFINE_ERROR_UNSUPPORTED, "\"int8.weight_scale\"");
    for (int i = 0; i < 3; i++)
        affine_linear_destroy(layers[i]);
}

static void test_save_over_shard_agrees_with_index(void **state)
{
    write_model("a.safetensors", model[0], model[1], model[2], model[8]);
    write_model("b.safetensors", model[3]);
    write_json("model.safetensors.index.json",
               "{'weight_map':{'gate.weight':'a.safetensors','gate.bias':'a.safetensors','up.weight':'a.safetensors',"
               "'conv.weight':'a.safetensors','up.bias':'b.safetensors'}}");
    affine_linear *layers[] = {load_layer(".", "gate", OPTIONS(.transposed = true)),
                               create_layer(AFFINE_F32, 4, 4, false), load_layer(".", "up", OPTIONS(0)),
                               create_layer(AFFINE_F32, 4, 4, true)};
    modify_weight(layers[0]);
    for (int i = 0; i < 2; i++) {
        assert_ok(save_layer("a.safetensors", "gate", layers[i]));
        assert_loads_as(".", "gate", OPTIONS(0), layers[i]);
    }
    assert_error(save_layer("a.safetensors", "up", layers[2]), AFFINE_ERROR_FILE,
                 "maps \"up.bias\" to \"b.safetensors\"");
    assert_error(save_layer("a.safetensors", "new", layers[0]), AFFINE_ERROR_FILE, "does not list \"new.weight\"");
    assert_error(save_layer("a.safetensors", "gate", layers[3]), AFFINE_ERROR_FILE, "the layer has no bias");
    assert_loads_as(".", "up", OPTIONS(0), layers[2]);
    assert_contains(".", &model[8]);
    for (int i = 0; i < 4; i++)
        affine_linear_destroy(layers[i]);
}

static void test_save_over_cached_source_twice(void **state)
{
    write_tensors("blobs/b1", model);
    write_symlink("snapshots/c0ffee/model.safetensors", "../../blobs/b1");
    affine_linear *layer = load_layer(".", "gate", OPTIONS(0));
    for (int iteration = 0; iteration < 2; iteration++) {
        modify_weight(layer);
        assert_ok(save_layer("snapshots/c0ffee/model.safetensors", "gate", layer));
        assert_loads_as(".", "gate", OPTIONS(0), layer);
        assert_contains(".", &model[8]);
        assert_contains("blobs/b1", &model[0]);
    }
    affine_linear_destroy(layer);
}

typedef struct {
    char name[16];
    affine_linear *layer;
    affine_status status;
} save_task;

static void *save_in_new_context(void *argument)
{
    save_task *task = argument;
    affine_context *context = NULL;
    task->status = affine_context_create(&(affine_context_options){.device = test_device, .threads = 1}, &context);
    if (task->status == AFFINE_OK)
        task->status = affine_checkpoint_save(context, "file", 1, (const char *[]){task->name}, &task->layer);
    affine_context_destroy(context);
    return NULL;
}

static void test_concurrent_saves_over_source_keep_every_layer(void **state)
{
    enum { THREAD_COUNT = 4 };
    write_tensors("file", model);
    affine_linear *layer = load_layer("file", "gate", OPTIONS(0));
    pthread_t threads[THREAD_COUNT];
    save_task tasks[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++) {
        tasks[i] = (save_task){{(char)('a' + i)}, layer, AFFINE_OK};
        assert_int_equal(pthread_create(&threads[i], NULL, save_in_new_context, &tasks[i]), 0);
    }
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], NULL);
    for (int i = 0; i < THREAD_COUNT; i++) {
        assert_int_equal(tasks[i].status, AFFINE_OK);
        assert_loads_as("file", tasks[i].name, OPTIONS(0), layer);
    }
    affine_linear_destroy(layer);
}

/* Takes the deepest paths: a cache directory, an index with nested values, a link, and transposing conversions. */
static void *load_and_save_shard(void *status_argument)
{
    affine_status *status = status_argument;
    affine_checkpoint *checkpoint = NULL;
    affine_linear *layer = NULL;
    *status = affine_checkpoint_open(".", &checkpoint);
    if (*status == AFFINE_OK)
        *status = affine_linear_load(test_context, checkpoint, "fc",
                                     &OPTIONS(.convert = true, .dtype = AFFINE_F16, .transposed = true), &layer);
    if (*status == AFFINE_OK)
        *status = save_layer("snapshots/c0ffee/model-1-of-2.safetensors", "fc", layer);
    affine_linear_destroy(layer);
    affine_checkpoint_close(checkpoint);
    return NULL;
}

static void test_round_trip_on_small_stack(void **state)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    skip(); /* Instrumented frames are larger. */
#endif
    if (test_device != AFFINE_DEVICE_CPU) /* The CUDA driver has stack requirements of its own. */
        return;
    enum { DEPTH = 120 };
    char brackets[2 * DEPTH + 1] = "", index[512];
    memset(brackets, '[', DEPTH);
    memset(brackets + DEPTH, ']', DEPTH);
    snprintf(index, sizeof index, "{'metadata':%s,'weight_map':{'fc.weight':'model-1-of-2.safetensors'}}", brackets);
    write_json("snapshots/c0ffee/model.safetensors.index.json", index);
    write_model("blobs/b1", {"fc.weight", AFFINE_F64, 2, {70, 90}, 1});
    write_symlink("snapshots/c0ffee/model-1-of-2.safetensors", "../../blobs/b1");
    pthread_attr_t attributes;
    pthread_t thread;
    affine_status status;
    pthread_attr_init(&attributes);
    assert_int_equal(pthread_attr_setstacksize(&attributes, (size_t)affine_max(32 << 10, PTHREAD_STACK_MIN)), 0);
    assert_int_equal(pthread_create(&thread, &attributes, load_and_save_shard, &status), 0);
    pthread_join(thread, NULL);
    pthread_attr_destroy(&attributes);
    assert_int_equal(status, AFFINE_OK);
}

TEST_MAIN(temp_directory_test(test_round_trip_on_small_stack),
          temp_directory_test(test_new_file_has_source_keys_and_layout),
          temp_directory_test(test_save_over_source_keeps_other_tensors),
          temp_directory_test(test_renamed_layer_leaves_its_source_tensors),
          temp_directory_test(test_gate_alone_loads_as_before_the_save),
          temp_directory_test(test_tied_layers_are_saved_separately),
          temp_directory_test(test_transposed_save_of_edge_shapes),
          temp_directory_test(test_metadata_and_unreadable_dtypes_are_carried_over),
          temp_directory_test(test_unrelated_file_is_replaced_whole),
          temp_directory_test(test_new_layer_supersedes_old_bias_and_metadata),
          temp_directory_test(test_save_over_shard_agrees_with_index),
          temp_directory_test(test_save_over_cached_source_twice),
          temp_directory_test(test_concurrent_saves_over_source_keep_every_layer))

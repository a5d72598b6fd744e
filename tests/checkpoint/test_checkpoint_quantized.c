/* Loads and reads one quantized weight in each format. */
#include "checkpoint/quantized_files.h"
#include "checkpoint/row_reader.h"
#include "core/layer.h"

#include <unistd.h>

#define GROUP_SCHEME(members) "'config_groups':{'group_0':{'weights':{" members "}}}"

static void assert_reads_as(const char *path, const char *key, staged_weight expected)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_tensor shape = {0};
    double *values = read_stored_tensor(checkpoint, key, &shape);
    assert_true(shape.rank == 2 && shape.shape[0] == expected.rows && shape.shape[1] == expected.columns);
    for (int64_t i = 0; i < expected.rows * expected.columns; i++)
        assert_near(values[i], expected.values[i], 0);
    free(values);
    affine_checkpoint_close(checkpoint);
}

static void assert_model_holds(staged_weight expected)
{
    assert_layer_holds(load_layer(".", "fc", OPTIONS(0)), expected);
    assert_reads_as(".", "fc.weight", expected);
}

static void test_every_format_loads_exactly(void **state)
{
    static const struct {
        weight_spec spec;
        const char *settings;
    } cases[] = {
        {{FORMAT_GPTQ_V1, 24, 352, 128, .groups = GROUPS_SORTED, .has_bias = true}, NULL},
        {{FORMAT_GPTQ_V1, 24, 192, 128, .is_asymmetric = true}, "'group_size':128,'sym':false"},
        {{FORMAT_GPTQ_V1, 20, 100, 24, .bits = 8, .groups = GROUPS_SHUFFLED, .is_asymmetric = true}, "'sym':false"},
        {{FORMAT_GPTQ_V1, 13, 75, 25, .groups = GROUPS_RANDOM, .is_asymmetric = true}, "'checkpoint_format':'gptq'"},
        {{FORMAT_GPTQ_V1, 4, 64, 32, .bits = 8}, "'dynamic':false,'rotation':null"},
        {{FORMAT_GPTQ_V1, 8, 2200, 2200, .scale_type = "BF16"}, "'group_size':-1"},
        {{FORMAT_GPTQ_V2, 40, 64, 32, .is_asymmetric = true}, "'checkpoint_format':'gptq_v2'"},
        {{FORMAT_GPTQ_V2, 40, 64, 32, .is_asymmetric = true}, "'format':'gptq_v2'"},
        {{FORMAT_GPTQ_V2, 16, 64, 32, .bits = 8}, "'checkpoint_format':'gptq','sym':true"}, /* mislabelled */
        {{FORMAT_GPTQ_V1, 16, 96, .group_size = 48}, "'group_size':32,'dynamic':{'+:.*fc':{'group_size':48}}"},
        {{FORMAT_GPTQ_V1, 16, 64, .group_size = 32},
         "'quant_method':'auto-round','packing_format':'auto_round:auto_gptq'"},
        {{FORMAT_AWQ, 40, 300, 20, .is_asymmetric = true, .has_bias = true}, "'quant_method':'awq','version':'GEMM'"},
        {{FORMAT_AWQ, 8, 64, 64, .is_asymmetric = true}, NULL},
        {{FORMAT_PACKED, 19, 77, 77, .scale_type = "F32"}, NULL},
        {{FORMAT_PACKED, 19, 192, 128, .is_asymmetric = true}, GROUP_SCHEME("'num_bits':4,'group_size':128")},
        {{FORMAT_PACKED, 6, 35, 7, .bits = 8, .groups = GROUPS_SHUFFLED, .is_asymmetric = true}, NULL},
        {{FORMAT_INT8, 17, 33, 33, .block_rows = 17, .is_asymmetric = true}, NULL},
        {{FORMAT_INT8, 17, 48, 16, .is_asymmetric = true, .scale_type = "BF16"}, NULL},
        {{FORMAT_FP8, 1, 1, 1, .scale_type = "F32"}, NULL},
        {{FORMAT_FP8, 33, 70, 32, .block_rows = 24}, GROUP_SCHEME("'block_structure':[24,32],'group_size':null")},
        {{FORMAT_FP8, 5, 96, 32, .scale_type = "U8"}, "'quant_method':'mxfp8'"},
        {{FORMAT_FP8_INVERSE, 192, 192, 128, .block_rows = 128, .scale_type = "F32"}, NULL},
        {{FORMAT_FP8_INVERSE, 192, 192, 128, .block_rows = 128}, "'quant_method':'modelopt','group_size':16"},
        {{FORMAT_FP8_INVERSE, 48, 80, 32, .block_rows = 32, .scale_type = "F8_E8M0"}, "'weight_block_size':[32,32]"},
        {{FORMAT_FP8_INVERSE, 48, 80, 80, .block_rows = 48, .scale_type = "BF16"}, "'weight_block_size':null"},
        {{FORMAT_MXFP4, 18, 96, 32, .has_bias = true}, NULL},
        {{FORMAT_MXFP4_BLOCKS, 18, 32, 32, .has_bias = false}, "'quant_method':'mxfp4'"},
        {{FORMAT_NVFP4, 18, 80, 16, .has_bias = true}, NULL},
        {{FORMAT_NVFP4_MODELOPT, 3, 16, 16, .has_bias = false}, "'quant_method':'modelopt'"},
        {{FORMAT_NF4, 21, 224, 64, .has_bias = true}, NULL},
        {{FORMAT_NF4, 35, 37, 64, .scale_type = "F32"}, NULL}, /* Even a byte crosses rows. */
        {{FORMAT_NF4, 3, 16, 4096, .scale_type = "F32"}, NULL},
        {{FORMAT_NF4_NESTED, 50, 96, 64, .has_bias = false}, NULL},
        {{FORMAT_BNB_FP4, 16, 128, 64, .scale_type = "BF16"}, "'quant_method':'bitsandbytes'"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        const staged_weight expected = stage_weight("fc", cases[i].spec);
        write_staged_model(cases[i].settings);
        assert_model_holds(expected);
    }
}

/* These exceed a read window and an upload batch. */
static void test_large_weights_load_in_batches(void **state)
{
    static const weight_spec specs[] = {
        {FORMAT_GPTQ_V1, 2104, 2048, 128, .bits = 8, .groups = GROUPS_SHUFFLED, .is_asymmetric = true},
        {FORMAT_NF4_NESTED, 2101, 1056, 64, .has_bias = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(specs); i++) {
        clear_staged_tensors();
        const staged_weight expected = stage_weight("fc", specs[i]);
        write_staged_model(NULL);
        assert_model_holds(expected);
    }
}

static void test_smallest_exact_quantization_is_chosen(void **state)
{
    static const struct {
        weight_spec spec;
        affine_quantization expected;
    } cases[] = {
        {{FORMAT_GPTQ_V1, 16, 96, 64, .groups = GROUPS_SORTED},
         {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 64, .zero_point = 8}},
        {{FORMAT_GPTQ_V1, 16, 96, 32, .groups = GROUPS_SHUFFLED, .is_asymmetric = true},
         {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 32, .has_zero_points = true, .has_order = true}},
        {{FORMAT_INT8, 16, 40, 40, .scale_type = "F32"}, {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F32, 64, .zero_point = 128}},
        {{FORMAT_NF4, 16, 224, 64, .scale_type = "F16"}, {AFFINE_WEIGHT_NF4, AFFINE_SCALE_F16, .group_size = 32}},
        {{FORMAT_NF4, 16, 128, 64, .scale_type = "U8"}, {AFFINE_WEIGHT_NF4, AFFINE_SCALE_BF16, .group_size = 64}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        const staged_weight expected = stage_weight("fc", cases[i].spec);
        write_staged_model(NULL);
        affine_linear *layer = load_layer(".", "fc", OPTIONS(0));
        assert_memory_equal(&layer->weight.segments[0].matrix.quantization, &cases[i].expected,
                            sizeof cases[i].expected);
        assert_layer_holds(layer, expected);
    }
}

/* Only the config says that these zero points are version 2. */
static const weight_spec version_2_spec = {FORMAT_GPTQ_V2, 16, 64, 32, .is_asymmetric = true};

static void test_config_is_found_in_every_location(void **state)
{
#define SETTINGS "{'checkpoint_format':'gptq_v2'}"
    static const struct {
        const char *path, *text;
    } cases[] = {
        {"config.json", "\xEF\xBB\xBF{'limit':[0.0,Infinity],'quantization_config':" SETTINGS "}"},
        {"config.json", "{'quantization_config':null,'text_config':{'quantization_config':" SETTINGS "}}"},
        {"config.json", "{'compression_config':" SETTINGS "}"},
        {"config.json", "{'compression_config':{'quantization_config':" SETTINGS "}}"},
        {"quantize_config.json", SETTINGS},
        {"hf_quant_config.json", "{'quantization':" SETTINGS "}"},
    };
    const staged_weight expected = stage_weight("fc", version_2_spec);
    write_staged_model(NULL);
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_json(cases[i].path, cases[i].text);
        assert_model_holds(expected);
        assert_reads_as("model.safetensors", "fc.weight", expected);
        unlink(cases[i].path);
    }
    write_json("config.json", "{'quantization_config':{'quant_method':'another model'}}");
    write_staged_tensors("model.safetensors", "*", "'quantization_config':'{\\'checkpoint_format\\':\\'gptq_v2\\'}'");
    assert_model_holds(expected);
}

static void test_tensors_may_lie_in_different_shards(void **state)
{
    const staged_weight expected = stage_weight("fc", version_2_spec);
    write_staged_tensors("model-00001-of-00002.safetensors", "fc.q*", NULL);
    write_staged_tensors("model-00002-of-00002.safetensors", "fc.scales", NULL);
    write_json("model.safetensors.index.json",
               "{'weight_map':{'fc.qweight':'model-00001-of-00002.safetensors','fc.qzeros':"
               "'model-00001-of-00002.safetensors','fc.scales':'model-00002-of-00002.safetensors'}}");
    write_json("quantize_config.json", SETTINGS);
    assert_model_holds(expected);
    assert_error(load_expecting_failure("model-00001-of-00002.safetensors", "fc", OPTIONS(0)), AFFINE_ERROR_FILE,
                 "no tensor \"fc.scales\", but the model does");
}

static void test_each_shard_may_be_saved_with_another_scheme(void **state)
{
    const char *const names[] = {"a", "b"}, *const paths[] = {"a.safetensors", "b.safetensors"};
    const staged_weight expected[] = {stage_weight("a", (weight_spec){FORMAT_PACKED, 8, 64, .group_size = 32}),
                                      stage_weight("b", (weight_spec){FORMAT_PACKED, 8, 64, 16, .bits = 8})};
    write_staged_tensors("source/model.safetensors", "*", NULL);
    for (size_t i = 0; i < AFFINE_COUNT(names); i++) {
        affine_linear *layer = load_layer("source", names[i], OPTIONS(0));
        assert_ok(save_layer(paths[i], names[i], layer));
        affine_linear_destroy(layer);
    }
    write_json("model.safetensors.index.json",
               "{'weight_map':{'a.weight_packed':'a.safetensors','a.weight_scale':'a.safetensors',"
               "'a.weight_shape':'a.safetensors','b.weight_packed':'b.safetensors','b.weight_scale':'b.safetensors',"
               "'b.weight_shape':'b.safetensors'}}");
    for (size_t i = 0; i < AFFINE_COUNT(names); i++)
        assert_layer_holds(load_layer(".", names[i], OPTIONS(0)), expected[i]);
}

static void test_saved_rows_of_one_word_keep_their_bit_width(void **state)
{
    const char *const names[] = {"int4", "int8"};
    staged_weight expected[2];
    affine_linear *layers[2];
    for (int i = 0; i < 2; i++) {
        expected[i] = stage_weight(names[i], (weight_spec){FORMAT_PACKED, 8, 4, 4, .bits = 4 << i});
        write_staged_model(i == 0 ? GROUP_SCHEME("'num_bits':4") : GROUP_SCHEME("'num_bits':8"));
        layers[i] = load_layer(".", names[i], OPTIONS(0));
    }
    write_text("saved/config.json", "{}");
    assert_ok(affine_checkpoint_save(test_context, "saved/model.safetensors", 2, names, layers));
    for (int i = 0; i < 2; i++) {
        affine_linear_destroy(layers[i]);
        assert_layer_holds(load_layer("saved", names[i], OPTIONS(0)), expected[i]);
    }
}

static void test_hugging_face_cache_snapshot_loads_with_its_config(void **state)
{
    const staged_weight expected = stage_weight("fc", version_2_spec);
    write_json("models--a--b/blobs/1", "{'quantization_config':" SETTINGS "}");
    write_staged_tensors("models--a--b/blobs/2", "*", NULL);
    write_text("models--a--b/snapshots/0/README.md", "");
    assert_int_equal(symlink("../../blobs/1", "models--a--b/snapshots/0/config.json"), 0);
    assert_int_equal(symlink("../../blobs/2", "models--a--b/snapshots/0/model.safetensors"), 0);
    assert_reads_as("models--a--b", "fc.weight", expected);
    assert_reads_as("models--a--b/snapshots/0/model.safetensors", "fc.weight", expected);
}

static void test_variants_of_published_files_load(void **state)
{
    staged_weight expected = stage_weight("fc", (weight_spec){FORMAT_PACKED, 4, 64, .group_size = 32});
    memset(stage_tensor("fc", ".weight_g_idx", "I32", 64), 0xFF, 64 * sizeof(int32_t));
    stage_tensor("fc", ".weight_zero_point", "I8", 4, 2);
    stage_tensor("fc", ".input_scale", "F32", 1);
    stage_tensor("fc", ".k_scale", "F32", 1);
    write_staged_model("'sparsity_config':{'format':'dense'},'transform_config':{}");
    assert_model_holds(expected);
    assert_layer_holds(load_layer(".", NULL, OPTIONS(.weight_key = "fc.weight_packed")), expected);
    assert_layer_holds(load_layer(".", "tied", OPTIONS(.weight_key = "fc.weight")), expected);

    clear_staged_tensors();
    expected = stage_weight("fc", (weight_spec){FORMAT_NF4, 4, 64, .group_size = 64});
    const void *codes = get_staged_data("fc.weight");
    memcpy(stage_tensor("fc", ".weight", "BF16", 64, 1), codes, 128);
    write_staged_model(NULL);
    assert_model_holds(expected);

    clear_staged_tensors();
    expected = stage_weight("fc", (weight_spec){FORMAT_FP8, 4, 64, .group_size = 64});
    const void *scales = get_staged_data("fc.weight_scale");
    memcpy(stage_tensor("fc", ".weight_scale", "F16", 4), scales, 8);
    stage_tensor("fc", ".weight_zero_point", "F8_E4M3", 4, 1);
    memset(stage_tensor("fc", ".weight_g_idx", "I32", 64), 0xFF, 64 * sizeof(int32_t));
    write_staged_model(NULL);
    assert_model_holds(expected);

    clear_staged_tensors();
    expected = stage_weight("fc", (weight_spec){FORMAT_FP8, 256, 384, 128, .block_rows = 128, .scale_type = "F32"});
    scales = get_staged_data("fc.weight_scale");
    memcpy(stage_tensor("fc", ".weight_scale", "F32", 2, 1, 3, 1), scales, 6 * sizeof(float));
    write_staged_model("'quant_method':'modelopt','quant_algo':'FP8_PB_WO'");
    assert_model_holds(expected);
}

static void assert_loads_with_dtype(affine_load_options options, affine_dtype expected)
{
    affine_linear *layer = load_layer(".", "fc", options);
    assert_int_equal(affine_linear_get_info(layer).dtype, expected);
    assert_null(affine_linear_weight(layer));
    affine_linear_destroy(layer);
}

static void test_dtype_follows_bias_then_config_then_scales(void **state)
{
    stage_weight("fc", (weight_spec){FORMAT_INT8, 4, 8, .group_size = 8});
    write_staged_model(NULL);
    assert_loads_with_dtype(OPTIONS(0), AFFINE_F16);
    write_json("config.json", "{'torch_dtype':'bfloat16'}");
    assert_loads_with_dtype(OPTIONS(.frozen = true), AFFINE_BF16);
    stage_tensor("fc", ".bias", "F32", 4);
    write_staged_tensors("model.safetensors", "*", NULL);
    assert_loads_with_dtype(OPTIONS(0), AFFINE_F32);
    assert_loads_with_dtype(OPTIONS(.convert = true, .dtype = AFFINE_F16), AFFINE_F16);
}

static void test_overflowing_read_leaves_tensor_unchanged(void **state)
{
    stage_weight("fc", (weight_spec){FORMAT_MXFP4, 2, 32, .group_size = 32});
    memcpy(get_staged_data("fc.weight_scale"), (uint8_t[]){127, 127 + 20}, 2);
    write_staged_model(NULL);
    affine_checkpoint *checkpoint = open_checkpoint(".");
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F16, NULL, 2, 32);
    double *original = test_read_tensor(test_context, &tensor);
    assert_error(affine_checkpoint_read(test_context, checkpoint, "fc.weight", &tensor), AFFINE_ERROR_ARGUMENT,
                 "which overflows f16");
    assert_values(test_context, &tensor, original, 0);
    free(original);
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

static void test_saved_layer_loads_with_its_original_options(void **state)
{
    const staged_weight expected = stage_weight("fc", (weight_spec){FORMAT_FP8, 16, 16, 16, .is_transposed = true});
    write_staged_model(NULL);
    affine_linear *layer = load_layer(".", "fc", OPTIONS(.transposed = true));
    assert_ok(save_layer("saved", "fc", layer));
    assert_layer_holds(layer, expected);
    assert_layer_holds(load_layer("saved", "fc", OPTIONS(.transposed = true)), expected);
    assert_layer_holds(load_layer("saved", "fc", OPTIONS(0)), expected);
}

static void test_transposed_stack_keeps_its_orientation_in_a_saved_file(void **state)
{
    const weight_spec spec = {FORMAT_FP8, 16, 16, 16, .is_transposed = true};
    const staged_weight first = stage_weight("first", spec), second = stage_weight("second", spec);
    stack_staged_tensors("first", "second", ".weight", "experts.weight");
    stack_staged_tensors("first", "second", ".weight_scale", "experts.weight_scale");
    write_staged_tensors("saved", "*", "'quantization_config':'{}'");
    assert_layer_holds(load_layer("saved", "experts", OPTIONS(.experts = true, .transposed = true)), first, second);
}

typedef struct {
    affine_quantized_matrix matrix;
    const affine_column_map *map;
    float values[24][64];
} column_range;

static void dequantize_range(void *argument, int64_t row_index, const affine_quantized_row *row, int thread_index)
{
    column_range *range = argument;
    affine_dequantize_row(&range->matrix, row, range->map->order, range->values[row_index]);
}

static void test_reader_takes_row_and_column_ranges(void **state)
{
    enum { FIRST_ROW = 5, END_ROW = 23, FIRST_COLUMN = 40, COLUMNS = 64 };
    for (group_assignment groups = GROUPS_IMPLICIT; groups <= GROUPS_RANDOM; groups++) {
        clear_staged_tensors();
        const staged_weight expected =
            stage_weight("fc", (weight_spec){FORMAT_GPTQ_V1, 24, 128, 32, .groups = groups, .is_asymmetric = true});
        write_staged_model(NULL);
        affine_checkpoint *checkpoint = open_checkpoint(".");
        affine_stored_weight weight;
        affine_column_map map;
        assert_ok(affine_find_quantized_weight(checkpoint, AFFINE_TEXT("fc.weight"), false, &weight));
        assert_ok(affine_column_map_create(&weight, FIRST_COLUMN, COLUMNS, &map));
        affine_quantization quantization = weight.quantization;
        quantization.group_size = affine_get_group_size(map.group_size, COLUMNS);
        column_range range = {affine_make_quantized_matrix(NULL, quantization, END_ROW, COLUMNS), .map = &map};
        const affine_row_reader_options options = {&test_context->device->executor, &weight, &map, .end_row = END_ROW,
                                                   .group_size = quantization.group_size};
        affine_row_reader *reader;
        assert_ok(affine_row_reader_create(&options, &reader));
        assert_ok(affine_visit_rows(reader, FIRST_ROW, END_ROW - FIRST_ROW, dequantize_range, &range));
        for (int64_t row = 0; row < expected.rows; row++)
            for (int64_t i = 0; i < COLUMNS; i++)
                assert_near(range.values[row][i],
                            row >= FIRST_ROW && row < END_ROW ? expected.values[row * 128 + FIRST_COLUMN + i] : 0, 0);
        affine_row_reader_destroy(reader);
        affine_column_map_clear(&map);
        affine_checkpoint_close(checkpoint);
    }
}

TEST_MAIN(quantized_test(test_every_format_loads_exactly), quantized_test(test_large_weights_load_in_batches),
          quantized_test(test_smallest_exact_quantization_is_chosen),
          quantized_test(test_config_is_found_in_every_location),
          quantized_test(test_tensors_may_lie_in_different_shards),
          quantized_test(test_each_shard_may_be_saved_with_another_scheme),
          quantized_test(test_saved_rows_of_one_word_keep_their_bit_width),
          quantized_test(test_hugging_face_cache_snapshot_loads_with_its_config),
          quantized_test(test_transposed_stack_keeps_its_orientation_in_a_saved_file),
          quantized_test(test_variants_of_published_files_load),
          quantized_test(test_dtype_follows_bias_then_config_then_scales),
          quantized_test(test_overflowing_read_leaves_tensor_unchanged),
          quantized_test(test_saved_layer_loads_with_its_original_options),
          quantized_test(test_reader_takes_row_and_column_ranges))

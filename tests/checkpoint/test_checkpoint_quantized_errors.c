/* Damaged and unsupported quantized layers are refused, with the key and the value. */
#include "checkpoint/quantized_files.h"

#define STATE_SUFFIX ".weight.quant_state.bitsandbytes__nf4"

/* Stages a valid layer "fc" of [16, 64], with two groups in a row unless the format fixes their size. */
static void stage_valid_layer(file_format format)
{
    clear_staged_tensors();
    const bool is_nvfp4 = format == FORMAT_NVFP4 || format == FORMAT_NVFP4_MODELOPT;
    stage_weight("fc", (weight_spec){format, 16, 64, is_nvfp4 ? 16 : 32,
                                     .groups = format == FORMAT_GPTQ_V1 ? GROUPS_SORTED : GROUPS_IMPLICIT});
}

static void assert_refused(const char *settings, affine_status status, const char *message)
{
    write_staged_model(settings);
    assert_error(load_expecting_failure(".", "fc", OPTIONS(0)), status, message);
}

static void test_unsupported_settings_are_refused(void **state)
{
    static const struct {
        file_format format;
        const char *settings, *message;
    } cases[] = {
        {FORMAT_GPTQ_V1, "'checkpoint_format':'marlin'", "checkpoint_format \"marlin\""},
        {FORMAT_GPTQ_V1, "'format':'bitblas'", "format \"bitblas\""},
        {FORMAT_GPTQ_V1, "'is_marlin_format':true", "\"is_marlin_format\": \"true\""},
        {FORMAT_GPTQ_V1, "'rotation':'hadamard'", "\"rotation\": \"hadamard\""},
        {FORMAT_GPTQ_V1, "'quant_method':'hqq'", "quant_method \"hqq\""},
        {FORMAT_GPTQ_V1, "'quant_method':'auto-round','packing_format':'auto_round'", "packing_format \"auto_round\""},
        {FORMAT_GPTQ_V1, "'quant_method':'awq','version':'gemv'", "version \"gemv\""},
        {FORMAT_AWQ, "'version':'marlin'", "version \"marlin\""},
        {FORMAT_PACKED, "'transform_config':{'config_groups':{'R1':{}}}",
         "\"transform_config\": \"config_groups\": \"R1\""},
        {FORMAT_FP8, "'sparsity_config':{'format':'sparse-24-bitmask'}", "\"format\": \"sparse-24-bitmask\""},
        {FORMAT_PACKED, "'config_groups':{'a':{'weights':{'num_bits':3}}}", "num_bits"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        stage_valid_layer(cases[i].format);
        const staged_weight dense = stage_weight("head", (weight_spec){FORMAT_DENSE, 2, .columns = 3});
        assert_refused(cases[i].settings, AFFINE_ERROR_UNSUPPORTED, cases[i].message);
        assert_layer_holds(load_layer(".", "head", OPTIONS(0)), dense);
    }
    clear_staged_tensors();
    stage_weight("fc", (weight_spec){FORMAT_PACKED, 16, 64, 32, .bits = 8});
    assert_refused("'config_groups':{'a':{'weights':{'num_bits':7}}}", AFFINE_ERROR_UNSUPPORTED, "num_bits 7");
}

static void test_invalid_settings_are_refused(void **state)
{
    stage_valid_layer(FORMAT_FP8_INVERSE);
    assert_refused("'weight_block_size':[0,128]", AFFINE_ERROR_FILE, "\"weight_block_size\": a block of [0, 128]");
    assert_refused("'weight_block_size':[128,128]", AFFINE_ERROR_FILE, "\"fc.weight_scale_inv\" is [16, 2]");
    assert_refused("'group_size':", AFFINE_ERROR_FILE, "config.json\": \"quantization_config\": \"group_size\"");
    stage_valid_layer(FORMAT_GPTQ_V1);
    write_json("quantize_config.json", "{'checkpoint_format':'gptq_v2'}");
    assert_refused("'checkpoint_format':'gptq'", AFFINE_ERROR_FILE, "\"gptq_v2\" here but \"gptq\" elsewhere");
}

static void test_missing_tensors_are_named(void **state)
{
    static const struct {
        file_format format;
        const char *key;
    } cases[] = {
        {FORMAT_GPTQ_V1, "fc.qzeros"},
        {FORMAT_GPTQ_V1, "fc.scales"},
        {FORMAT_AWQ, "fc.qzeros"},
        {FORMAT_PACKED, "fc.weight_shape"},
        {FORMAT_PACKED, "fc.weight_scale"},
        {FORMAT_NVFP4, "fc.weight_global_scale"},
        {FORMAT_NVFP4_MODELOPT, "fc.weight_scale_2"},
        {FORMAT_NF4, "fc.weight.absmax"},
        {FORMAT_NF4_NESTED, "fc.weight.nested_quant_map"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        stage_valid_layer(cases[i].format);
        remove_staged_tensor(cases[i].key);
        assert_refused(NULL, AFFINE_ERROR_FILE, cases[i].key);
    }
    stage_valid_layer(FORMAT_FP8);
    remove_staged_tensor("fc.weight_scale");
    assert_refused(NULL, AFFINE_ERROR_UNSUPPORTED, "\"fc.weight\" has dtype \"F8_E4M3\"");
    stage_valid_layer(FORMAT_INT8);
    remove_staged_tensor("fc.weight_scale");
    stage_tensor("fc", ".SCB", "F32", 16);
    assert_refused(NULL, AFFINE_ERROR_UNSUPPORTED, "\"fc.SCB\"");
    clear_staged_tensors();
    stage_weight("fc", (weight_spec){FORMAT_GPTQ_V1, 16, 192, .group_size = 128});
    assert_refused(NULL, AFFINE_ERROR_FILE, "neither g_idx nor a config gives the group_size");
}

static void test_unexpected_tensors_are_named(void **state)
{
    static const struct {
        file_format format;
        affine_status status;
        const char *key, *type;
        int64_t shape[2]; /* A vector has -1 as its second dimension. */
        const char *message;
    } cases[] = {
        {FORMAT_NVFP4_MODELOPT, AFFINE_ERROR_UNSUPPORTED, "fc.pre_quant_scale", "F16", {64, -1}, ""},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_UNSUPPORTED, "fc.unknown", "F16", {1, -1}, ""},
        {FORMAT_AWQ, AFFINE_ERROR_UNSUPPORTED, "fc.lora_A.weight", "F16", {2, 64}, ""},
        {FORMAT_AWQ, AFFINE_ERROR_UNSUPPORTED, "base_model.model.fc.lora_A.weight", "F16", {2, 64}, ""},
        {FORMAT_FP8_INVERSE, AFFINE_ERROR_UNSUPPORTED, "fc.weight_scale", "F32", {1, -1}, ""},
        {FORMAT_MXFP4_BLOCKS, AFFINE_ERROR_UNSUPPORTED, "fc_offsets", "U8", {16, 2}, ""},
        {FORMAT_INT8, AFFINE_ERROR_UNSUPPORTED, "fc.weight_scale_inv", "F32", {1, 1}, "packed FP4"},
        {FORMAT_FP8, AFFINE_ERROR_UNSUPPORTED, "fc.weight", "F8_E5M2", {16, 64}, "\"F8_E5M2\""},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_UNSUPPORTED, "fc.qweight", "I16", {16, 16}, "\"I16\""},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_UNSUPPORTED, "fc.qzeros", "I32", {2, 1}, "2 bits"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_UNSUPPORTED, "fc.scales", "U8", {2, 16}, "\"U8\""},
        {FORMAT_PACKED, AFFINE_ERROR_UNSUPPORTED, "fc.weight_packed", "I32", {16, 4}, "2 bits"},
        {FORMAT_NVFP4, AFFINE_ERROR_UNSUPPORTED, "fc.weight_scale", "F32", {16, 4}, "\"F32\""},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_FILE, "fc.qweight", "I32", {0, 16}, "[0, 16]"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_FILE, "fc.qweight", "I32", {128, -1}, "[128]"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_FILE, "fc.qzeros", "I32", {3, 2}, "[3, 2]"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_FILE, "fc.scales", "F16", {2, 15}, "[2, 15]"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_FILE, "fc.g_idx", "I32", {32, -1}, "[32]"},
        {FORMAT_AWQ, AFFINE_ERROR_FILE, "fc.scales", "F16", {3, 16}, "[3, 16]"},
        {FORMAT_PACKED, AFFINE_ERROR_FILE, "fc.weight_shape", "I64", {2, -1}, "holds [0, 0]"},
        {FORMAT_PACKED, AFFINE_ERROR_FILE, "fc.weight_zero_point", "I32", {16, 2}, "[16, 2]"},
        {FORMAT_INT8, AFFINE_ERROR_FILE, "fc.weight_zero_point", "I8", {16, 1}, "[16, 1]"},
        {FORMAT_FP8, AFFINE_ERROR_FILE, "fc.weight_scale", "F32", {15, 1}, "[15, 1]"},
        {FORMAT_FP8, AFFINE_ERROR_FILE, "fc.weight_scale", "F32", {16, 0}, "[16, 0]"},
        {FORMAT_MXFP4, AFFINE_ERROR_FILE, "fc.weight_scale", "U8", {16, 4}, "[16, 4]"},
        {FORMAT_NVFP4, AFFINE_ERROR_FILE, "fc.weight_global_scale", "F32", {2, -1}, "[2]"},
        {FORMAT_NF4, AFFINE_ERROR_FILE, "fc.weight", "U8", {511, 1}, "511 bytes"},
        {FORMAT_NF4, AFFINE_ERROR_FILE, "fc.weight.absmax", "F32", {31, -1}, "[31]"},
        {FORMAT_NF4, AFFINE_ERROR_UNSUPPORTED, "fc.weight.quant_map", "F32", {16, -1}, "has 0 at index 0"},
        {FORMAT_GPTQ_V1, AFFINE_ERROR_SHAPE, "fc.bias", "F16", {15, -1}, "is [16, 64]"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        stage_valid_layer(cases[i].format);
        stage_tensor_from_shape(cases[i].key, "", cases[i].type, cases[i].shape[1] < 0 ? 1 : 2, cases[i].shape);
        assert_refused(NULL, cases[i].status, cases[i].key);
        assert_refused(NULL, cases[i].status, cases[i].message);
    }
}

static void test_invalid_values_are_named(void **state)
{
    stage_valid_layer(FORMAT_GPTQ_V1);
    int32_t *group_indices = get_staged_data("fc.g_idx");
    group_indices[5] = 2;
    assert_refused(NULL, AFFINE_ERROR_FILE, "\"fc.g_idx\" has 2 at index 5");
    group_indices[5] = -1;
    assert_refused(NULL, AFFINE_ERROR_FILE, "\"fc.g_idx\" has -1 at index 5");
    stage_valid_layer(FORMAT_PACKED);
    *(int8_t *)stage_tensor("fc", ".weight_zero_point", "I8", 16, 2) = -9;
    assert_refused(NULL, AFFINE_ERROR_FILE, "\"fc.weight_zero_point\" has -9");
    stage_valid_layer(FORMAT_FP8);
    *(int8_t *)stage_tensor("fc", ".weight_zero_point", "F8_E4M3", 16, 2) = 1;
    assert_refused(NULL, AFFINE_ERROR_UNSUPPORTED, "\"fc.weight_zero_point\" is not all zeros");
}

static void test_comfyui_file_loads_only_per_tensor_fp8(void **state)
{
    stage_weight("nvfp4", (weight_spec){FORMAT_NVFP4_MODELOPT, 16, 64, .group_size = 16});
    stage_weight("mxfp8", (weight_spec){FORMAT_FP8, 16, 64, 32, .scale_type = "U8"});
    stage_weight("int8", (weight_spec){FORMAT_INT8, 16, 64, 64, .scale_type = "F32"});
    const staged_weight fp8 = stage_weight("fp8", (weight_spec){FORMAT_FP8, 16, 64, 64, .block_rows = 16});
    write_staged_tensors("file", "*", "'_quantization_metadata':'{}'");
    const char *const names[] = {"nvfp4", "mxfp8", "int8"};
    for (size_t i = 0; i < AFFINE_COUNT(names); i++)
        assert_error(load_expecting_failure("file", names[i], OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED,
                     "_quantization_metadata");
    assert_layer_holds(load_layer("file", "fp8", OPTIONS(0)), fp8);
}

static void test_invalid_bitsandbytes_state_is_named(void **state)
{
    static const struct {
        const char *text, *message;
    } cases[] = {
        {"{\"shape\":[16,64]}", STATE_SUFFIX "\": it has no \"blocksize\""},
        {"{\"shape\":[16,64],\"blocksize\":0}", "\"blocksize\": 0 is not between"},
        {"{\"shape\":[4294967296,4294967296],\"blocksize\":32}", "[4294967296, 4294967296] is not the shape"},
        {"{\"shape\":[16,64],\"blocksize\":32,\"nested_blocksize\":8}", "it has no \"nested_offset\""},
        {"{\"shape\":[16,64", "\"shape\": expected a comma"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        stage_valid_layer(FORMAT_NF4);
        const size_t length = strlen(cases[i].text);
        memcpy(stage_tensor("fc", STATE_SUFFIX, "U8", (int64_t)length), cases[i].text, length);
        assert_refused(NULL, AFFINE_ERROR_FILE, cases[i].message);
    }
}

TEST_MAIN(quantized_test(test_unsupported_settings_are_refused), quantized_test(test_invalid_settings_are_refused),
          quantized_test(test_missing_tensors_are_named), quantized_test(test_unexpected_tensors_are_named),
          quantized_test(test_invalid_values_are_named), quantized_test(test_comfyui_file_loads_only_per_tensor_fp8),
          quantized_test(test_invalid_bitsandbytes_state_is_named))

#include "checkpoint/formats/config.h"

#include "checkpoint/config_file.h"
#include "checkpoint/file_names.h"
#include "checkpoint/key_words.h"
#include "checkpoint/metadata.h"

#include <stdio.h>

static affine_status read_nullable_object(affine_json *json, affine_json_member_callback *read_member, void *argument)
{
    return affine_json_accept_null(json) ? AFFINE_OK : affine_json_read_object(json, read_member, argument);
}

/* Settings may be repeated in several files, and must then agree. */
static affine_status read_setting(affine_json *json, affine_setting *setting)
{
    affine_text text;
    AFFINE_TRY(affine_json_read_value(json, &text));
    affine_setting value = {""};
    for (size_t i = 0; i < text.length && i + 1 < sizeof value.text; i++)
        value.text[i] = affine_to_lowercase(text.data[i]);
    if (setting->text[0] && strcmp(setting->text, value.text) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is %s here but %s elsewhere", AFFINE_QUOTED(value.text),
                           AFFINE_QUOTED(setting->text));
    *setting = value;
    return AFFINE_OK;
}

/* Fails unless the value is one of `supported_values`. */
static affine_status require_value(affine_json *json, const char *const *supported_values)
{
    affine_text value;
    AFFINE_TRY(affine_json_read_value(json, &value));
    return affine_is_one_of(value, supported_values)
               ? AFFINE_OK
               : AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s is not supported", affine_quote_text(value).text);
}

static affine_status refuse_transform(affine_json *json, affine_text key, void *argument)
{
    (void)json, (void)key, (void)argument;
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "transforms of a layer's input or output are not supported");
}

static affine_status read_transform_member(affine_json *json, affine_text key, void *argument)
{
    return affine_text_equals(key, "config_groups") ? read_nullable_object(json, refuse_transform, NULL)
                                                    : refuse_transform(json, key, argument);
}

/* A pruned weight that is stored with its zeros needs no support. */
static affine_status read_sparsity_member(affine_json *json, affine_text key, void *argument)
{
    (void)argument;
    return affine_text_equals(key, "format") ? require_value(json, AFFINE_WORDS("dense", "null"))
                                             : affine_json_skip(json);
}

static affine_status add_block(affine_quantization_config *config, int64_t rows, int64_t columns)
{
    if (rows < 1 || columns < 1 || rows > INT32_MAX || columns > INT32_MAX)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "a block of [%" PRId64 ", %" PRId64 "] is not valid", rows, columns);
    for (int i = 0; i < config->block_count; i++)
        if (config->blocks[i].rows == rows && config->blocks[i].columns == columns)
            return AFFINE_OK;
    if (config->block_count == AFFINE_MAX_SCALE_BLOCKS)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the config exceeds the limit of %d group and block sizes",
                           AFFINE_MAX_SCALE_BLOCKS);
    config->blocks[config->block_count++] = (affine_scale_block){rows, columns};
    return AFFINE_OK;
}

static affine_status read_block_size(affine_json *json, affine_quantization_config *config)
{
    int64_t sizes[2] = {0};
    int count;
    AFFINE_TRY(affine_json_read_sizes(json, 2, sizes, &count));
    return add_block(config, sizes[0], sizes[1]);
}

static affine_status read_group_size(affine_json *json, affine_quantization_config *config)
{
    if (affine_json_peek(json) == '-' || affine_json_peek(json) == '0') /* one group in a row */
        return affine_json_skip(json);
    int64_t group_size;
    AFFINE_TRY(affine_json_read_size(json, &group_size));
    return add_block(config, 1, group_size);
}

/* The settings that may differ between layers. */
static affine_status read_scheme_member(affine_json *json, affine_text key, void *argument)
{
    affine_quantization_config *config = argument;
    if (affine_json_accept_null(json))
        return AFFINE_OK;
    if (affine_is_one_of(key, AFFINE_WORDS("group_size", "q_group_size")))
        return read_group_size(json, config);
    if (affine_is_one_of(key, AFFINE_WORDS("block_structure", "weight_block_size")) && affine_json_peek(json) == '[')
        return read_block_size(json, config);
    if (affine_text_equals(key, "num_bits") && affine_json_peek(json) != '[') {
        int64_t bits;
        AFFINE_TRY(affine_json_read_size(json, &bits));
        config->bit_width_mask |= UINT64_C(1) << affine_min(bits, 63);
        return AFFINE_OK;
    }
    if (affine_text_equals(key, "sym"))
        *(affine_json_peek(json) == 'f' ? &config->has_asymmetric_layers : &config->has_symmetric_layers) = true;
    return affine_json_skip(json);
}

static affine_status read_override(affine_json *json, affine_text pattern, void *config)
{
    (void)pattern;
    return affine_json_peek(json) == '{' ? affine_json_read_object(json, read_scheme_member, config)
                                         : affine_json_skip(json);
}

static affine_status read_group_member(affine_json *json, affine_text key, void *config)
{
    return affine_text_equals(key, "weights") ? read_override(json, key, config) : affine_json_skip(json);
}

/* A group may also be a list of targets under a preset's name. */
static affine_status read_config_group(affine_json *json, affine_text name, void *config)
{
    (void)name;
    return affine_json_peek(json) == '{' ? affine_json_read_object(json, read_group_member, config)
                                         : affine_json_skip(json);
}

static affine_status read_quantization_member(affine_json *json, affine_text key, void *argument)
{
    affine_quantization_config *config = argument;
    const struct {
        const char *key;
        affine_setting *setting;
        affine_json_member_callback *read_member;
    } members[] = {
        {"quant_method", .setting = &config->method},
        {"format", .setting = &config->format},
        {"checkpoint_format", .setting = &config->checkpoint_format},
        {"version", .setting = &config->version},
        {"packing_format", .setting = &config->packing_format},
        {"config_groups", .read_member = read_config_group},
        {"dynamic", .read_member = read_override},
        {"extra_config", .read_member = read_override},
        {"transform_config", .read_member = read_transform_member},
        {"sparsity_config", .read_member = read_sparsity_member},
    };
    if (affine_json_accept_null(json))
        return AFFINE_OK;
    if (affine_json_peek(json) == 'f') /* Any of these may also be false. */
        return read_scheme_member(json, key, config);
    for (size_t i = 0; i < AFFINE_COUNT(members); i++)
        if (affine_text_equals(key, members[i].key))
            return members[i].setting ? read_setting(json, members[i].setting)
                                      : affine_json_read_object(json, members[i].read_member, config);
    if (affine_is_one_of(key, AFFINE_WORDS("rotation", "is_marlin_format")))
        return require_value(json, AFFINE_WORDS("false", ""));
    return read_scheme_member(json, key, config);
}

/* Early versions of compressed-tensors nest the settings once more. */
static affine_status read_compression_member(affine_json *json, affine_text key, void *config)
{
    return affine_text_equals(key, AFFINE_QUANTIZATION_CONFIG_KEY)
               ? read_nullable_object(json, read_quantization_member, config)
               : read_quantization_member(json, key, config);
}

static affine_status read_dtype(affine_json *json, affine_quantization_config *config)
{
    static const char *const names[] = {[AFFINE_F32] = "float32", [AFFINE_F16] = "float16", [AFFINE_BF16] = "bfloat16"};
    affine_text name;
    AFFINE_TRY(affine_json_read_value(json, &name));
    for (size_t i = 0; i < AFFINE_COUNT(names); i++)
        if (affine_text_equals(name, names[i])) {
            config->has_dtype = true;
            config->dtype = (affine_dtype)i;
        }
    return AFFINE_OK;
}

static affine_status read_submodel_member(affine_json *json, affine_text key, void *config)
{
    if (affine_is_one_of(key, AFFINE_WORDS(AFFINE_QUANTIZATION_CONFIG_KEY, "compression_config")))
        return read_nullable_object(json, read_compression_member, config);
    return affine_is_one_of(key, AFFINE_WORDS("torch_dtype", "dtype")) ? read_dtype(json, config)
                                                                       : affine_json_skip(json);
}

static affine_status read_model_member(affine_json *json, affine_text key, void *config)
{
    return affine_is_one_of(key, AFFINE_WORDS("text_config", "llm_config", "language_config"))
               ? read_nullable_object(json, read_submodel_member, config)
               : read_submodel_member(json, key, config);
}

static affine_status read_modelopt_member(affine_json *json, affine_text key, void *config)
{
    return affine_text_equals(key, "quantization") ? read_nullable_object(json, read_quantization_member, config)
                                                   : affine_json_skip(json);
}

static affine_status read_file(const char *path, affine_json_member_callback *read_member,
                               affine_quantization_config *config)
{
    affine_json json;
    affine_status status = affine_read_config_text(path, &json);
    if (status == AFFINE_OK && json.start) {
        json.allows_non_finite = true;
        affine_json_skip_byte_order_mark(&json);
        status = affine_json_read_document(&json, read_member, config);
    }
    free(json.start);
    return status;
}

static affine_status read_files(const char *weights_path, affine_quantization_config *config)
{
    static const struct {
        const char *name;
        affine_json_member_callback *read_member;
    } files[] = {
        {"config.json", read_model_member},
        {"quantize_config.json", read_quantization_member}, /* GPTQ */
        {"quant_config.json", read_quantization_member},    /* AWQ */
        {"hf_quant_config.json", read_modelopt_member},
    };
    for (size_t i = 0; i < AFFINE_COUNT(files); i++) {
        char *path;
        AFFINE_TRY(affine_make_sibling_path(weights_path, affine_make_text(files[i].name), &path));
        const affine_status status = affine_prefix_error(path, read_file(path, files[i].read_member, config));
        free(path);
        AFFINE_TRY(status);
    }
    return AFFINE_OK;
}

static affine_status read_metadata(affine_text text, affine_quantization_config *config)
{
    affine_json json;
    AFFINE_TRY(affine_copy_json_text(text, &json));
    config->format = (affine_setting){""}; /* It summarizes the groups, so it differs between copies. */
    const affine_status status = affine_json_read_document(&json, read_quantization_member, config);
    free(json.start);
    return affine_prefix_error(AFFINE_QUANTIZATION_CONFIG_KEY, status);
}

/* Another method may give the same keys another meaning. */
static affine_status check_method(const affine_quantization_config *config)
{
    const affine_text method = affine_make_text(config->method.text);
    if (affine_is_one_of(method,
                         AFFINE_WORDS("", "gptq", "awq", "compressed-tensors", "compressed_tensors", "sparseml", "fp8",
                                      "fbgemm_fp8", "mxfp8", "mxfp4", "modelopt", "modelopt_fp4", "bitsandbytes")))
        return AFFINE_OK;
    if (!affine_text_equals(method, "auto-round"))
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "quant_method %s is not supported", AFFINE_QUOTED(method.data));
    const char *packing_format = config->packing_format.text;
    if (affine_is_one_of(affine_make_text(packing_format), AFFINE_WORDS("auto_round:auto_gptq", "auto_round:auto_awq")))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "quant_method \"auto-round\" with packing_format %s is not supported",
                       AFFINE_QUOTED(packing_format));
}

static bool has_config_in_every_shard(const affine_checkpoint *checkpoint)
{
    for (size_t i = 0; i < checkpoint->shard_count; i++)
        if (!affine_find_metadata(&checkpoint->shards[i], AFFINE_QUANTIZATION_CONFIG_KEY))
            return false;
    return true;
}

/* A shard's copy of the config lacks what was saved to other shards later, so all copies are merged. */
static affine_status read_config(affine_checkpoint *checkpoint, const char *path)
{
    if (!has_config_in_every_shard(checkpoint))
        AFFINE_TRY(read_files(path, &checkpoint->config));
    for (size_t i = 0; i < checkpoint->shard_count; i++) {
        const affine_metadata_entry *entry =
            affine_find_metadata(&checkpoint->shards[i], AFFINE_QUANTIZATION_CONFIG_KEY);
        if (entry)
            AFFINE_TRY(read_metadata(entry->value, &checkpoint->config));
    }
    return check_method(&checkpoint->config);
}

bool affine_is_code_type(const char *type)
{
    return affine_is_one_of(affine_make_text(type), AFFINE_WORDS("I32", "U8", "I8", "F8_E4M3"));
}

static bool may_be_quantized(const affine_checkpoint *checkpoint)
{
    for (size_t i = 0; !checkpoint->is_gguf && i < checkpoint->tensors.count; i++)
        if (affine_is_code_type(affine_get_tensor(&checkpoint->tensors, i)->entry.type))
            return true;
    return false;
}

affine_status affine_read_quantization_config(affine_checkpoint *checkpoint, const char *path)
{
    affine_quantization_config *config = &checkpoint->config;
    config->status = may_be_quantized(checkpoint) ? read_config(checkpoint, path) : AFFINE_OK;
    if (config->status != AFFINE_OK)
        (void)snprintf(config->error, sizeof config->error, "%s", affine_last_error());
    return config->status == AFFINE_ERROR_MEMORY ? config->status : AFFINE_OK;
}

/* Saves adapters as PEFT does: adapter_model.safetensors and adapter_config.json. */
#include "checkpoint/config_file.h"
#include "checkpoint/peft.h"
#include "checkpoint/save.h"
#include "checkpoint/write.h"

#include <math.h>

typedef struct {
    affine_context *context;
    char *weights_path, *config_path;
    affine_list tensors; /* of affine_output_tensor, which own their keys */
    json_t *keys;        /* a set */
    json_t *config, *metadata;
    char *config_text;
} adapter_writer;

static affine_status add_factor(adapter_writer *writer, const affine_peft_module *module, const char *suffix,
                                const affine_tensor *factor)
{
    affine_output_tensor tensor;
    AFFINE_TRY(affine_make_output_tensor(writer->context, "an adapter", factor, &tensor));
    AFFINE_TRY(affine_list_append(&writer->tensors, &tensor, 1, sizeof tensor));
    const affine_key parts = affine_make_peft_key(module, suffix);
    char *key;
    AFFINE_TRY(affine_join_key(&parts, &key));
    ((affine_output_tensor *)writer->tensors.items)[writer->tensors.count - 1].key = affine_make_text(key);
    if (!affine_is_valid_utf8(affine_make_text(key)))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the key %s is not valid UTF-8", AFFINE_QUOTED(key));
    if (json_object_get(writer->keys, key))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "two adapters have the key %s", AFFINE_QUOTED(key));
    return affine_set_json_member(writer->keys, affine_make_text(key), json_true());
}

/* PEFT declares alpha as an integer, though it takes any number. */
static json_t *create_alpha(const affine_adapter *adapter)
{
    const double rank = (double)adapter->a.shape[0], alpha = adapter->scale * rank;
    return fabs(alpha) < 0x1p53 && round(alpha) / rank == adapter->scale ? json_integer(llround(alpha))
                                                                         : json_real(alpha);
}

/* The first module's value becomes the default, and any other a pattern that matches only its module. Takes the
 * reference to `value`. */
static affine_status set_module_value(json_t *config, const char *default_key, const char *patterns_key,
                                      const char *module_name, json_t *value)
{
    const json_t *default_value = json_object_get(config, default_key);
    if (!default_value)
        return affine_set_json_member(config, affine_make_text(default_key), value);
    if (json_equal(value, default_value)) {
        json_decref(value);
        return AFFINE_OK;
    }
    char *pattern = malloc(2 * strlen(module_name) + 2), *end = pattern;
    if (!pattern) {
        json_decref(value);
        return affine_fail_errno(ENOMEM);
    }
    *end++ = '^';
    for (const char *next = module_name; *next; *end++ = *next++)
        if (strchr(".^$()[]{}|*+?\\", *next))
            *end++ = '\\';
    *end = '\0';
    const affine_status status =
        affine_set_json_member(json_object_get(config, patterns_key), affine_make_text(pattern), value);
    free(pattern);
    return status;
}

static affine_status describe_module(json_t *config, const char *name, const affine_adapter *adapter,
                                     bool is_transposed)
{
    if (json_array_append_new(json_object_get(config, "target_modules"), json_string(name)) != 0)
        return affine_fail_errno(ENOMEM);
    if (is_transposed)
        AFFINE_TRY(affine_set_json_member(config, AFFINE_TEXT("fan_in_fan_out"), json_true()));
    AFFINE_TRY(set_module_value(config, "r", "rank_pattern", name, json_integer(adapter->a.shape[0])));
    return set_module_value(config, "lora_alpha", "alpha_pattern", name, create_alpha(adapter));
}

static affine_status add_module(adapter_writer *writer, const affine_peft_module *module, const affine_adapter *adapter)
{
    AFFINE_TRY(add_factor(writer, module, AFFINE_PEFT_A_SUFFIX, &adapter->a));
    AFFINE_TRY(add_factor(writer, module, AFFINE_PEFT_B_SUFFIX, &adapter->b));
    char *name;
    AFFINE_TRY(affine_join_key(AFFINE_KEY(module->prefix, module->name), &name));
    const affine_status status = describe_module(writer->config, name, adapter, module->part.keys.transposed != NULL);
    free(name);
    return status;
}

static affine_status add_layer(adapter_writer *writer, const char *name, const affine_linear *layer)
{
    const affine_adapter *adapter = layer->adapters;
    int64_t remaining_count = layer->adapter_count;
    if (remaining_count > 0)
        AFFINE_TRY(affine_check_row_order(layer, name));
    for (int64_t i = 0; i < affine_count_peft_modules(layer, name) && remaining_count > 0; i++) {
        const affine_peft_module module = affine_get_peft_module(layer, name, i);
        if (adapter->first_row == module.part.first_row && adapter->b.shape[0] == module.part.rows) {
            AFFINE_TRY(add_module(writer, &module, adapter++));
            remaining_count--;
        }
    }
    if (remaining_count == 0)
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                       "the name %s does not identify the modules that the layer's adapters belong to: pass the name "
                       "that it was loaded with",
                       AFFINE_QUOTED(name));
}

/* Keeps the settings that say which model the adapter is for, and how it is trained. */
static affine_status carry_over_settings(const affine_json *text, json_t *config)
{
    static const char *const keys[] = {"base_model_name_or_path", "revision", "task_type", "auto_mapping",
                                       "lora_dropout"};
    json_t *old_config;
    affine_status status =
        affine_parse_config((affine_text){text->start, (size_t)(text->end - text->start)}, &old_config);
    for (size_t i = 0; i < AFFINE_COUNT(keys) && status == AFFINE_OK; i++)
        if (json_object_get(old_config, keys[i]))
            status = affine_set_json_member(config, affine_make_text(keys[i]),
                                            json_incref(json_object_get(old_config, keys[i])));
    json_decref(old_config);
    return affine_prefix_error(AFFINE_PEFT_CONFIG_NAME, status);
}

static affine_status check_old_adapter(adapter_writer *writer)
{
    if (stat(writer->weights_path, &(struct stat){0}) != 0)
        return AFFINE_OK;
    affine_checkpoint *old;
    AFFINE_TRY(affine_checkpoint_open(writer->weights_path, &old));
    affine_status status = AFFINE_OK;
    for (size_t i = 0; i < old->tensors.count && status == AFFINE_OK; i++) {
        const affine_text key = affine_get_tensor_key(affine_get_tensor(&old->tensors, i));
        if (!json_object_get(writer->keys, key.data))
            status =
                AFFINE_FAIL(AFFINE_ERROR_FILE, "%s has %s, which would be lost: delete it or save to another directory",
                            old->name.text, affine_quote_text(key).text);
    }
    if (status == AFFINE_OK && old->adapter_config.start)
        status = carry_over_settings(&old->adapter_config, writer->config);
    affine_checkpoint_close(old);
    return status;
}

static affine_status write_adapters(adapter_writer *writer, const char *directory, size_t count,
                                    const char *const *names, affine_linear *const *layers)
{
    writer->keys = json_object();
    writer->metadata = json_pack("{s:s}", "format", "pt");
    writer->config = json_pack("{s:s,s:s,s:[],s:{},s:{}}", "peft_type", "LORA", "bias", "none", "target_modules",
                               "rank_pattern", "alpha_pattern");
    if (!writer->keys || !writer->metadata || !writer->config)
        return affine_fail_errno(ENOMEM);
    for (size_t i = 0; i < count; i++)
        AFFINE_TRY(add_layer(writer, names[i], layers[i]));
    if (writer->tensors.count == 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "none of the %zu layers has an adapter", count);
    if (mkdir(directory, 0777) != 0 && errno != EEXIST)
        return affine_prefix_error(directory, affine_fail_errno(errno));
    const affine_text directory_text = affine_make_text(directory);
    AFFINE_TRY(
        affine_join_key(AFFINE_KEY(directory_text, AFFINE_TEXT("/" AFFINE_PEFT_WEIGHTS_NAME)), &writer->weights_path));
    AFFINE_TRY(
        affine_join_key(AFFINE_KEY(directory_text, AFFINE_TEXT("/" AFFINE_PEFT_CONFIG_NAME)), &writer->config_path));
    AFFINE_TRY(check_old_adapter(writer));
    writer->config_text = affine_format_config(writer->config);
    if (!writer->config_text)
        return affine_fail_errno(ENOMEM);
    const affine_text pieces[] = {affine_make_text(writer->config_text), AFFINE_TEXT("\n")};
    const affine_weights_file weights = {writer->context, writer->weights_path, &writer->tensors, writer->metadata};
    return affine_write_config_and_weights(writer->config_path, pieces, AFFINE_COUNT(pieces), &weights);
}

static affine_status save_adapters(affine_context *context, const char *directory, size_t count,
                                   const char *const *names, affine_linear *const *layers)
{
    AFFINE_REQUIRE(directory);
    AFFINE_TRY(affine_check_named_layers(count, names, layers));
    adapter_writer writer = {.context = context};
    const affine_status status = write_adapters(&writer, directory, count, names, layers);
    for (size_t i = 0; i < writer.tensors.count; i++)
        free((char *)((affine_output_tensor *)writer.tensors.items)[i].key.data);
    free(writer.tensors.items);
    free(writer.weights_path);
    free(writer.config_path);
    free(writer.config_text);
    json_decref(writer.keys);
    json_decref(writer.config);
    json_decref(writer.metadata);
    return status;
}

affine_status affine_checkpoint_save_adapter(affine_context *context, const char *directory, size_t count,
                                             const char *const *names, affine_linear *const *layers)
{
    AFFINE_WITH_DEVICE_GUARD(context, save_adapters(context, directory, count, names, layers));
}

#include "checkpoint/save_config.h"

#include "checkpoint/config_file.h"
#include "checkpoint/file_names.h"
#include "checkpoint/key.h"
#include "checkpoint/name_pattern.h"

#include <fnmatch.h>
#include <stdio.h>

static bool is_weights_name(const char *name)
{
    static const char *const patterns[] = {"*.safetensors", "*model*.bin", "*.gguf", "*.pt",
                                           "*.pth",         "*.onnx",      "*.h5",   "*.msgpack"};
    for (size_t i = 0; i < AFFINE_COUNT(patterns); i++)
        if (fnmatch(patterns[i], name, 0) == 0)
            return true;
    return false;
}

static bool is_other_model(const char *name, const char *saved_name)
{
    if (affine_is_index_name(name))
        return true;
    return strcmp(saved_name, AFFINE_DEFAULT_FILE_NAME) != 0 && strcmp(name, saved_name) != 0 &&
           strcmp(name, "adapter_model.safetensors") != 0 && is_weights_name(name);
}

/* config.json would also apply to those weights, even if this save created it. */
static bool has_other_model(const affine_directory *directory, const char *saved_name)
{
    for (int i = 0; i < directory->count; i++)
        if (is_other_model(directory->entries[i]->d_name, saved_name))
            return true;
    return false;
}

static affine_status select_config_path(const char *checkpoint_path, bool is_shard, char **path)
{
    char *directory_path;
    AFFINE_TRY(affine_make_sibling_path(checkpoint_path, AFFINE_TEXT("."), &directory_path));
    affine_directory directory;
    const affine_status status = affine_prefix_error(directory_path, affine_directory_list(directory_path, &directory));
    const bool needs_own_file =
        status == AFFINE_OK && !is_shard && has_other_model(&directory, affine_get_file_name(checkpoint_path));
    affine_directory_clear(&directory);
    free(directory_path);
    AFFINE_TRY(status);
    return needs_own_file
               ? affine_join_key(AFFINE_KEY(affine_make_text(checkpoint_path), AFFINE_TEXT(".config.json")), path)
               : affine_make_sibling_path(checkpoint_path, AFFINE_TEXT("config.json"), path);
}

typedef struct {
    affine_config_update *update;
    bool has_members;
} member_search;

/* Other members that hold a quantization configuration would contradict the new one. */
static affine_status refuse_nested_config(affine_json *json, affine_text key, void *argument)
{
    (void)argument;
    if (!affine_text_equals(key, AFFINE_QUANTIZATION_CONFIG_KEY) && !affine_text_equals(key, "compression_config"))
        return affine_json_skip(json);
    return affine_json_accept_null(json)
               ? AFFINE_OK
               : AFFINE_FAIL(AFFINE_ERROR_FILE, "it describes another quantization: save to another directory");
}

static affine_status locate_member(affine_json *json, affine_text key, void *argument)
{
    member_search *search = argument;
    search->has_members = true;
    if (affine_text_equals(key, "text_config"))
        return affine_json_accept_null(json) ? AFFINE_OK : affine_json_read_object(json, refuse_nested_config, NULL);
    if (!affine_text_equals(key, AFFINE_QUANTIZATION_CONFIG_KEY))
        return refuse_nested_config(json, key, NULL);
    search->update->begin = (size_t)(json->next - json->start);
    AFFINE_TRY(affine_json_skip(json));
    search->update->end = (size_t)(json->next - json->start);
    return AFFINE_OK;
}

/* Finds the bytes of the old value, or else the position after the last member. */
static affine_status locate_old_value(affine_config_update *update)
{
    const char *text = update->old_text.start;
    affine_json json;
    AFFINE_TRY(affine_copy_json_text((affine_text){text, (size_t)(update->old_text.end - text)}, &json));
    member_search search = {update, false};
    const affine_status status = affine_json_read_document(&json, locate_member, &search);
    free(json.start);
    AFFINE_TRY(status);
    update->prefix = " ";
    if (update->end > 0)
        return AFFINE_OK;
    size_t end = (size_t)(strrchr(text, '}') - text);
    while (strchr(" \t\r\n", text[end - 1]))
        end--;
    update->begin = update->end = end;
    update->prefix = &",\n  \"" AFFINE_QUANTIZATION_CONFIG_KEY "\": "[!search.has_members];
    return AFFINE_OK;
}

static const char *get_format_name(affine_saved_format format)
{
    static const char *const names[] = {
        [AFFINE_SAVED_INTEGER] = "pack-quantized",
        [AFFINE_SAVED_FP8] = "float-quantized",
        [AFFINE_SAVED_MXFP4] = "mxfp4-pack-quantized",
        [AFFINE_SAVED_NVFP4] = "nvfp4-pack-quantized",
    };
    return names[format];
}

/* Returns an entry of config_groups without targets, or NULL if out of memory. */
static json_t *create_group(affine_saved_scheme scheme)
{
    json_t *group_size = scheme.group_size > 0 ? json_integer(scheme.group_size) : json_null();
    const char *strategy = scheme.format == AFFINE_SAVED_NVFP4 ? "tensor_group"
                           : scheme.group_size > 0             ? "group"
                                                               : "channel";
    json_t *group =
        json_pack("{s:s,s:n,s:n,s:{s:i,s:s,s:s,s:O,s:b,s:b},s:[]}", "format", get_format_name(scheme.format),
                  "input_activations", "output_activations", "weights", "num_bits", scheme.bits, "type",
                  scheme.format == AFFINE_SAVED_INTEGER ? "int" : "float", "strategy", strategy, "group_size",
                  group_size, "symmetric", !scheme.has_zero_points, "dynamic", false, "targets");
    json_decref(group_size);
    return group;
}

static bool has_equal_member(const json_t *a, const json_t *b, const char *key)
{
    return json_equal(json_object_get(a, key), json_object_get(b, key));
}

static json_t *find_equal_group(json_t *groups, const json_t *expected)
{
    const char *key;
    json_t *group;
    json_object_foreach(groups, key, group) if (has_equal_member(group, expected, "format") &&
                                                has_equal_member(group, expected, "weights") &&
                                                has_equal_member(group, expected, "input_activations") &&
                                                has_equal_member(group, expected, "output_activations")) return group;
    return NULL;
}

static affine_status append_name(json_t *names, const char *name)
{
    return json_array_append_new(names, json_string(name)) == 0 ? AFFINE_OK : affine_fail_errno(ENOMEM);
}

/* The library prefers an exact name to a regular expression and to a class such as "Linear". */
static affine_status add_target(json_t *groups, const affine_saved_module *module)
{
    json_t *created = create_group(module->scheme);
    if (!created)
        return affine_fail_errno(ENOMEM);
    json_t *group = find_equal_group(groups, created);
    if (group) {
        json_decref(created);
    } else {
        char key[32];
        for (int number = 0; snprintf(key, sizeof key, "group_%d", number) && json_object_get(groups, key);)
            number++;
        AFFINE_TRY(affine_set_json_member(groups, affine_make_text(key), group = created));
    }
    return append_name(json_object_get(group, "targets"), module->part.name);
}

/* Removes the elements of `list` that are keys of `names`. */
static void remove_names(json_t *list, const json_t *names)
{
    for (size_t i = json_array_size(list); i-- > 0;)
        if (json_object_get(names, json_string_value(json_array_get(list, i))))
            json_array_remove(list, i);
}

static affine_status check_not_ignored(const json_t *ignore, const char *name)
{
    for (size_t i = 0; i < json_array_size(ignore); i++) {
        const char *entry = json_string_value(json_array_get(ignore, i));
        bool is_match = false;
        if (entry && strncmp(entry, "re:", 3) == 0)
            AFFINE_TRY(affine_match_name(entry + 3, AFFINE_MATCH_PREFIX, name, &is_match));
        if (is_match)
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "ignore has %s, so %s cannot be quantized: save to another directory",
                               AFFINE_QUOTED(entry), AFFINE_QUOTED(name));
    }
    return AFFINE_OK;
}

/* Removes what `config` says about `modules`, and gives each remaining group its own format. */
static affine_status remove_modules(json_t *config, const affine_list *modules, json_t *names)
{
    const affine_saved_module *items = modules->items;
    for (size_t i = 0; i < modules->count; i++)
        if (items[i].part.name)
            AFFINE_TRY(affine_set_json_member(names, affine_make_text(items[i].part.name), json_true()));
    remove_names(json_object_get(config, "ignore"), names);
    json_t *groups = json_object_get(config, "config_groups"), *group;
    const char *key;
    void *next;
    json_object_foreach_safe(groups, next, key, group)
    {
        json_t *targets = json_object_get(group, "targets");
        if (!json_is_array(targets))
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "the group %s has no list of targets", AFFINE_QUOTED(key));
        remove_names(targets, names);
        if (json_array_size(targets) == 0)
            json_object_del(groups, key);
        else if (!json_is_string(json_object_get(group, "format")))
            AFFINE_TRY(
                affine_set_json_member(group, AFFINE_TEXT("format"), json_incref(json_object_get(config, "format"))));
    }
    return AFFINE_OK;
}

static affine_status set_common_format(json_t *config)
{
    json_t *format = NULL, *group;
    const char *key;
    json_object_foreach(json_object_get(config, "config_groups"), key, group)
    {
        if (format && !json_equal(format, json_object_get(group, "format")))
            return affine_set_json_member(config, AFFINE_TEXT("format"), json_string("mixed-precision"));
        format = json_object_get(group, "format");
    }
    return affine_set_json_member(config, AFFINE_TEXT("format"), json_incref(format));
}

static affine_status describe_modules(json_t *config, const affine_list *modules)
{
    if (!json_is_array(json_object_get(config, "ignore")))
        AFFINE_TRY(affine_set_json_member(config, AFFINE_TEXT("ignore"), json_array()));
    json_t *names = json_object(), *ignore = json_object_get(config, "ignore");
    const affine_status status = names ? remove_modules(config, modules, names) : affine_fail_errno(ENOMEM);
    json_decref(names);
    AFFINE_TRY(status);
    const affine_saved_module *items = modules->items;
    for (size_t i = 0; i < modules->count; i++) {
        if (items[i].segment) {
            AFFINE_TRY(check_not_ignored(ignore, items[i].part.name));
            AFFINE_TRY(add_target(json_object_get(config, "config_groups"), &items[i]));
        } else if (items[i].part.name) {
            AFFINE_TRY(append_name(ignore, items[i].part.name));
        }
    }
    return set_common_format(config);
}

static bool has_string(const json_t *object, const char *key, const char *expected)
{
    const char *value = json_string_value(json_object_get(object, key));
    return value && strcmp(value, expected) == 0;
}

/* Sets *config to the value of `text`, unless that is null. Fails if it belongs to another library. */
static affine_status parse_old_config(affine_text text, json_t **config)
{
    json_t *parsed;
    AFFINE_TRY(affine_parse_config(text, &parsed));
    if (json_is_null(parsed))
        return AFFINE_OK;
    json_decref(*config);
    *config = parsed;
    if (has_string(parsed, "quant_method", "compressed-tensors") && json_is_string(json_object_get(parsed, "format")) &&
        json_is_object(json_object_get(parsed, "config_groups")))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "the " AFFINE_QUANTIZATION_CONFIG_KEY
                                          " is not that of compressed-tensors: save to another directory");
}

/* Sets *config to the old value if it still applies, and otherwise to one without modules. */
static affine_status get_base_config(const affine_config_request *request, const affine_config_update *update,
                                     json_t **config)
{
    if (update->end > update->begin)
        AFFINE_TRY(parse_old_config((affine_text){update->old_text.start + update->begin, update->end - update->begin},
                                    config));
    /* One shard's copy lacks what was saved to the others since. */
    if (request->embedded_config && !(*config && request->is_shard))
        AFFINE_TRY(parse_old_config(affine_make_text(request->embedded_config), config));
    if (*config && request->is_carried_over)
        return AFFINE_OK;
    if (request->has_other_quantized_modules)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "it does not describe the other quantized layers of %s: save to another path",
                           AFFINE_QUOTED(request->checkpoint_path));
    json_decref(*config);
    *config = json_pack("{s:s,s:s,s:s,s:{}}", "quant_method", "compressed-tensors", "quantization_status", "compressed",
                        "format", "dense", "config_groups");
    return *config ? AFFINE_OK : affine_fail_errno(ENOMEM);
}

static affine_status compute_new_value(const affine_config_request *request, affine_config_update *update)
{
    AFFINE_TRY(affine_read_config_text(update->path, &update->old_text));
    if (!update->old_text.start) {
        char *empty = update->old_text.start = calloc(sizeof "{\n}\n", 1);
        if (!empty)
            return affine_fail_errno(ENOMEM);
        update->old_text.end = stpcpy(empty, "{\n}\n");
    }
    AFFINE_TRY(locate_old_value(update));
    json_t *config = NULL;
    affine_status status = get_base_config(request, update, &config);
    if (status == AFFINE_OK)
        status = describe_modules(config, request->modules);
    if (status == AFFINE_OK && !(update->value = affine_format_config(config)))
        status = affine_fail_errno(ENOMEM);
    json_decref(config);
    return status;
}

affine_status affine_prepare_config_update(const affine_config_request *request, affine_config_update *update)
{
    *update = (affine_config_update){.lock = -1};
    AFFINE_TRY(select_config_path(request->checkpoint_path, request->is_shard, &update->path));
    AFFINE_TRY(affine_file_lock(update->path, &update->lock));
    return affine_prefix_error(update->path, compute_new_value(request, update));
}

affine_status affine_apply_config_update(const affine_config_update *update, const affine_weights_file *weights)
{
    const affine_text old_text = {update->old_text.start, (size_t)(update->old_text.end - update->old_text.start)};
    const affine_text pieces[] = {affine_get_head(old_text, update->begin), affine_make_text(update->prefix),
                                  affine_make_text(update->value), affine_get_tail(old_text, update->end)};
    return affine_write_config_and_weights(update->path, pieces, AFFINE_COUNT(pieces), weights);
}

void affine_config_update_clear(affine_config_update *update)
{
    if (update->path)
        affine_file_unlock(update->lock);
    free(update->path);
    free(update->old_text.start);
    free(update->value);
}

/* Divides a saved layer into modules, and decides their keys. */
#include "checkpoint/layer_source.h"
#include "checkpoint/related_tensors.h"
#include "checkpoint/save_state.h"
#include "transfer.h"

/* NAME.weight and NAME.bias. */
static affine_status create_default_keys(affine_save_state *state, const char *name, affine_module_source *keys)
{
    AFFINE_TRY(affine_create_saved_string(state, affine_make_parameter_key(name, "weight"), &keys->weight_key));
    return affine_create_saved_string(state, affine_make_parameter_key(name, "bias"), &keys->bias_key);
}

static affine_status reserve_keys(affine_save_state *state, size_t layer_index, const affine_module_source *keys)
{
    const char *const list[] = {keys->weight_key, keys->bias_key};
    for (size_t i = 0; i < AFFINE_COUNT(list); i++)
        if (list[i])
            AFFINE_TRY(affine_set_json_member(state->key_owners, affine_make_text(list[i]),
                                              json_integer((json_int_t)layer_index)));
    return AFFINE_OK;
}

static bool has_key(const affine_module_source *keys, const char *key)
{
    return affine_is_same_key(keys->weight_key, key) || affine_is_same_key(keys->bias_key, key);
}

static bool is_reserved_for_other_layer(const affine_save_state *state, size_t layer_index, const char *key)
{
    const json_t *owner = json_object_get(state->key_owners, key);
    return owner && json_integer_value(owner) != (json_int_t)layer_index;
}

/* Whether the modules' keys are distinct, and none is reserved for another layer. */
static bool are_keys_available(const affine_save_state *state, size_t layer_index, const affine_saved_module *modules,
                               size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const affine_module_source *keys = &modules[i].part.keys;
        if (!keys->weight_key || affine_is_same_key(keys->weight_key, keys->bias_key) ||
            is_reserved_for_other_layer(state, layer_index, keys->weight_key) ||
            is_reserved_for_other_layer(state, layer_index, keys->bias_key))
            return false;
        for (size_t j = 0; j < i; j++)
            if (has_key(&modules[j].part.keys, keys->weight_key) || has_key(&modules[j].part.keys, keys->bias_key))
                return false;
    }
    return true;
}

affine_status affine_reserve_default_keys(affine_save_state *state, size_t layer_index)
{
    const char *name = state->contents->names[layer_index];
    if (!affine_is_valid_utf8(affine_make_text(name)))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the name %s is not valid UTF-8", AFFINE_QUOTED(name));
    affine_module_source keys;
    AFFINE_TRY(create_default_keys(state, name, &keys));
    if (is_reserved_for_other_layer(state, layer_index, keys.weight_key))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "two layers are named %s", AFFINE_QUOTED(name));
    return reserve_keys(state, layer_index, &keys);
}

/* Whether a load without options would find the layer unaided. */
static bool is_default_source(const affine_layer_source *source, const affine_module_source *default_keys)
{
    for (int i = 0; i < AFFINE_SOURCE_FIELD_COUNT; i++) {
        const char *expected = i == 0 ? default_keys->weight_key : i == 1 ? default_keys->bias_key : NULL;
        if (source->fields[i] && (!expected || strcmp(source->fields[i], expected) != 0))
            return false;
    }
    return true;
}

/* Replaces what the metadata records for the layer `name`. */
static affine_status record_source(affine_save_state *state, const char *name, const affine_layer_source *source)
{
    static const affine_layer_source no_source;
    affine_module_source default_keys = {0};
    AFFINE_TRY(create_default_keys(state, name, &default_keys));
    if (is_default_source(source, &default_keys))
        source = &no_source;
    for (int i = 0; i < AFFINE_SOURCE_FIELD_COUNT; i++) {
        if (!source->fields[i] && !state->old_file)
            continue;
        const char *key;
        AFFINE_TRY(affine_create_saved_string(state, affine_make_metadata_key(affine_make_text(name), i), &key));
        if (source->fields[i])
            AFFINE_TRY(affine_set_json_member(state->metadata, affine_make_text(key), json_string(source->fields[i])));
        else
            json_object_del(state->metadata, key);
    }
    return AFFINE_OK;
}

/* Gives the part the keys NAME.weight and NAME.bias. */
static affine_status use_default_keys(affine_save_state *state, bool has_bias, affine_source_part *part)
{
    AFFINE_TRY(create_default_keys(state, part->name, &part->keys));
    if (!has_bias)
        part->keys.bias_key = NULL;
    part->bias_rank = part->group == AFFINE_ALL_GROUPS ? 2 : 1;
    return AFFINE_OK;
}

/* Sets *is_zero to whether the part's elements of the layer's bias are all 0. */
static affine_status test_bias_is_zero(const affine_save_state *state, const affine_linear *layer,
                                       const affine_source_part *part, bool *is_zero)
{
    enum { CHUNK_LENGTH = 256 };
    const affine_matrix bias = affine_get_bias_matrix(layer);
    *is_zero = true;
    for (int64_t group = 0; group < bias.rows; group++)
        for (int64_t i = 0; (part->group == group || part->group == AFFINE_ALL_GROUPS) && i < part->rows;
             i += CHUNK_LENGTH) {
            double values[CHUNK_LENGTH];
            const int64_t count = affine_min(CHUNK_LENGTH, part->rows - i);
            AFFINE_TRY(affine_download(state->context, (affine_matrix){values, AFFINE_F64, 1, count, count},
                                       affine_get_submatrix(bias, group, part->first_row + i, 1, count)));
            for (int64_t j = 0; j < count; j++)
                *is_zero &= values[j] == 0;
        }
    return AFFINE_OK;
}

/* A quantized module has the keys and the orientation of compressed-tensors, whatever its source had. A module that had
 * no bias, in a layer that has one, gets a bias once that is no longer zero. One that needs a key but has no name is
 * left without keys. */
static affine_status append_module(affine_save_state *state, const affine_linear *layer, affine_source_part part)
{
    const affine_weight_segment *segment = affine_find_segment(layer, part.first_row);
    const bool is_quantized = segment && (segment->matrix.quantization.format != AFFINE_WEIGHT_DENSE ||
                                          part.first_row + part.rows > segment->first_row + segment->matrix.rows);
    bool omits_bias = !part.keys.bias_key;
    if (omits_bias && layer->has_bias)
        AFFINE_TRY(test_bias_is_zero(state, layer, &part, &omits_bias));
    affine_saved_module module = {layer, part, .segment = is_quantized ? segment : NULL};
    if (is_quantized || (!omits_bias && !part.keys.bias_key)) {
        module.part.keys = (affine_module_source){0};
        if (part.name)
            AFFINE_TRY(use_default_keys(state, !omits_bias, &module.part));
        if (part.name && !is_quantized)
            module.part.keys =
                (affine_module_source){part.keys.weight_key, module.part.keys.bias_key, part.keys.transposed};
    }
    return affine_list_append(&state->modules, &module, 1, sizeof module);
}

/* Appends the modules of the layer's source, and updates `source` to their keys. Appends none if a key is taken. */
static affine_status append_source_modules(affine_save_state *state, size_t layer_index, affine_layer_source *source)
{
    const size_t first = state->modules.count;
    for (size_t i = 0; i < source->part_count; i++)
        AFFINE_TRY(append_module(state, state->contents->layers[layer_index], source->parts[i]));
    const affine_saved_module *modules = (const affine_saved_module *)state->modules.items + first;
    if (!are_keys_available(state, layer_index, modules, source->part_count)) {
        state->modules.count = first;
        return AFFINE_OK;
    }
    const bool has_expert_modules = state->contents->layers[layer_index]->group_count > 0 && modules->part.group == 0;
    for (size_t i = 0; i < source->part_count; i++) {
        const affine_source_part *part = &modules[i].part;
        AFFINE_TRY(reserve_keys(state, layer_index, &part->keys));
        if (!part->keys.bias_key && part->name && !source->ignores_bias) { /* The old file may be another model's. */
            const char *bias_key;
            AFFINE_TRY(affine_create_saved_string(state, affine_make_parameter_key(part->name, "bias"), &bias_key));
            AFFINE_TRY(affine_delete_saved_key(state, bias_key));
        }
        if (i == 0 && !has_expert_modules)
            source->primary = part->keys;
        else if (i == 1 && source->up.weight_key && !has_expert_modules)
            source->up = part->keys;
        else if (part->name) /* A concatenated module or an expert is found by its own name. */
            AFFINE_TRY(record_source(state, part->name, &(affine_layer_source){.primary = part->keys}));
    }
    if (has_expert_modules)
        *source = (affine_layer_source){0};
    return AFFINE_OK;
}

/* Appends the layer as one module with the default keys, which replaces what the old file stores under `name`. */
static affine_status append_whole_layer(affine_save_state *state, const char *name, const affine_linear *layer,
                                        affine_layer_source *source)
{
    affine_module_source default_keys = {0};
    AFFINE_TRY(create_default_keys(state, name, &default_keys));
    if (state->old_file && !affine_is_quantized(layer))
        AFFINE_TRY(affine_check_weight_modifiers(state->old_file, name, default_keys.weight_key));
    AFFINE_TRY(affine_delete_saved_key(state, default_keys.bias_key));
    affine_source_part part = {.name = name,
                               .keys.transposed = affine_is_quantized(layer) ? NULL : source->primary.transposed,
                               .group = layer->group_count > 0 ? AFFINE_ALL_GROUPS : 0,
                               .rows = affine_count_weight_rows(layer)};
    AFFINE_TRY(use_default_keys(state, layer->has_bias, &part));
    source->primary = part.keys;
    source->up = (affine_module_source){0};
    return append_module(state, layer, part);
}

/* A loaded layer keeps its source's keys, unless it is renamed or shares a key with another layer, as tied weights do.
 * It then gets the default keys, with all its modules in one tensor. */
affine_status affine_add_layer_modules(affine_save_state *state, size_t layer_index)
{
    const char *name = state->contents->names[layer_index];
    const affine_linear *layer = state->contents->layers[layer_index];
    AFFINE_TRY(affine_validate_layer(state->context, "a layer", layer));
    if (layer->adapter_count > 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                           "%s has an adapter, which the file would lack: call affine_checkpoint_save_adapter",
                           AFFINE_QUOTED(name));
    affine_layer_source source = layer->source ? *layer->source : (affine_layer_source){0};
    const size_t module_count = state->modules.count;
    if (layer->source && (!source.name || strcmp(source.name, name) == 0))
        AFFINE_TRY(append_source_modules(state, layer_index, &source));
    if (state->modules.count == module_count)
        AFFINE_TRY(append_whole_layer(state, name, layer, &source));
    return record_source(state, name, &source);
}

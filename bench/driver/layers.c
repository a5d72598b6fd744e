/* Cases from a checkpoint. */
#include "driver/suites.h"

#include <stdio.h>
#include <string.h>

/* Returns NAME for the matrix NAME.weight or its codes, else NULL. A checkpoint does not record a matrix's role, so
 * embedding tables are recognized by their conventional names. */
static json_t *get_layer_name(const affine_checkpoint_entry *entry)
{
    static const char *const tables[] = {"embed", "token_embd.", "wte.", "wpe."};
    static const char *const weights[] = {"weight", "qweight", "weight_packed"};
    if (entry->rank != 2 || entry->shape[0] == 0 || entry->shape[1] == 0 || strlen(entry->key) != entry->key_length)
        return NULL;
    for (size_t i = 0; i < AFFINE_COUNT(tables); i++)
        if (strstr(entry->key, tables[i]))
            return NULL;
    const char *dot = strrchr(entry->key, '.');
    for (size_t i = 0; i < AFFINE_COUNT(weights); i++)
        if (strcmp(dot ? dot + 1 : entry->key, weights[i]) == 0)
            return json_stringn(entry->key, dot ? (size_t)(dot - entry->key) : 0);
    return NULL;
}

static affine_status create_context(affine_context **context)
{
    return affine_context_create(&(affine_context_options){.device = AFFINE_DEVICE_CPU}, context);
}

static affine_status load_layer(affine_context *context, const bench_model *model, const char *name,
                                affine_linear **layer)
{
    return affine_linear_load(context, model->checkpoint, name, &(affine_load_options){.transposed = model->transposed},
                              layer);
}

/* Returns a case's text without the row count. A layer that cannot be loaded gets a case too, which reports why. */
static json_t *describe_layer(affine_context *context, const bench_model *model, const char *name,
                              const affine_checkpoint_entry *entry, bool has_bias)
{
    affine_linear_info info = {entry->shape[!model->transposed], entry->shape[model->transposed],
                               .dtype = entry->dtype};
    affine_linear *layer = NULL;
    if (load_layer(context, model, name, &layer) == AFFINE_OK)
        info = affine_linear_get_info(layer);
    affine_linear_destroy(layer);
    char stored[32] = "";
    if (info.format != AFFINE_WEIGHT_DENSE)
        snprintf(stored, sizeof stored, ",stored=%zu", info.weight_bytes);
    return json_sprintf("%" PRId64 "x%" PRId64 ",%s%s%s", info.in_features, info.out_features,
                        affine_dtype_name(info.dtype), has_bias ? "" : ",nobias", stored);
}

/* Maps each case's text to the names of its layers. Loads one layer of each stored type and shape. */
static json_t *group_layers(affine_context *context, const bench_model *model)
{
    json_t *shapes = json_object(), *descriptions = json_object();
    const affine_checkpoint_entry *entry;
    for (size_t i = 0; (entry = affine_checkpoint_at(model->checkpoint, i)); i++) {
        json_t *name = get_layer_name(entry);
        if (!name)
            continue;
        json_t *bias = json_sprintf("%s%sbias", json_string_value(name), json_string_length(name) ? "." : "");
        const bool has_bias = affine_checkpoint_find(model->checkpoint, json_string_value(bias));
        json_decref(bias);
        char storage[96];
        snprintf(storage, sizeof storage, "%" PRId64 " %" PRId64 " %d %s", entry->shape[0], entry->shape[1], has_bias,
                 entry->type);
        if (!json_object_get(descriptions, storage))
            json_object_set_new_nocheck(descriptions, storage,
                                        describe_layer(context, model, json_string_value(name), entry, has_bias));
        const char *shape = bench_get_string(descriptions, storage);
        if (!json_object_get(shapes, shape))
            json_object_set_new(shapes, shape, json_array());
        json_array_append_new(json_object_get(shapes, shape), name);
    }
    json_decref(descriptions);
    return shapes;
}

static affine_status add_shapes(json_t *cases, json_t *shapes, const char *rows, const char *modifiers)
{
    if (json_object_size(shapes) == 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "the checkpoint has no matrix NAME.weight, NAME.qweight or NAME.weight_packed");
    do {
        const size_t length = strcspn(rows, ",");
        for (void *item = json_object_iter(shapes); item; item = json_object_iter_next(shapes, item)) {
            char text[sizeof(bench_case_text)];
            snprintf(text, sizeof text, "%.*sx%s", (int)length, rows, json_object_iter_key(item));
            AFFINE_TRY(bench_add_case(cases, "checkpoint", text, modifiers));
            json_object_set(json_array_get(cases, json_array_size(cases) - 1), "layers", json_object_iter_value(item));
        }
        rows += length;
    } while (*rows++);
    return AFFINE_OK;
}

affine_status bench_add_layers(json_t *cases, const bench_model *model, const char *modifiers)
{
    affine_context *context;
    AFFINE_TRY(create_context(&context));
    json_t *shapes = group_layers(context, model);
    affine_context_destroy(context);
    const affine_status status = add_shapes(cases, shapes, model->rows, modifiers);
    json_decref(shapes);
    return status;
}

static affine_status copy_parameters(affine_context *context, const affine_linear *layer, const bench_case *spec,
                                     char *tensor_buffer)
{
    affine_tensor weight = {bench_get_data(spec, tensor_buffer, BENCH_WEIGHT), .dtype = spec->dtype};
    weight.rank = bench_get_shape(spec, BENCH_WEIGHT, weight.shape);
    AFFINE_TRY(affine_linear_dequantize(context, layer, &weight));
    if (!spec->bias || !affine_linear_bias(layer))
        return AFFINE_OK;
    return affine_tensor_read(context, affine_linear_bias(layer), bench_get_data(spec, tensor_buffer, BENCH_BIAS),
                              spec->dtype, spec->tensors[BENCH_BIAS].columns);
}

affine_status bench_read_layer(const bench_model *model, const char *name, const bench_case *spec, char *tensor_buffer)
{
    affine_context *context;
    affine_linear *layer = NULL;
    AFFINE_TRY(create_context(&context));
    affine_status status = load_layer(context, model, name, &layer);
    if (status == AFFINE_OK)
        status = copy_parameters(context, layer, spec, tensor_buffer);
    affine_linear_destroy(layer);
    affine_context_destroy(context);
    return status;
}

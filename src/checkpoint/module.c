#include "checkpoint/module.h"

#include "checkpoint/related_tensors.h"

affine_shape_text affine_format_module_shape(const affine_module *module)
{
    if (!module->quantized.format)
        return affine_format_shape(module->weight->entry.rank, module->weight->entry.shape);
    int64_t shape[3];
    return affine_format_shape(affine_get_logical_shape(&module->quantized, shape), shape);
}

static affine_status find_dense_weight(const affine_checkpoint *checkpoint, const char *key, affine_module *module)
{
    /* The modifiers explain more than a missing key does, or than a dtype that supported formats have too. */
    const affine_checkpoint_entry *entry = affine_checkpoint_find(checkpoint, key);
    if (!entry || entry->readable || affine_is_code_type(entry->type))
        AFFINE_TRY(affine_check_weight_modifiers(checkpoint, module->name, key));
    AFFINE_TRY(affine_checkpoint_require_tensor(checkpoint, key, &module->weight));
    entry = &module->weight->entry;
    const bool is_transposed = module->keys.transposed != NULL;
    if (entry->rank == 2 || entry->rank == 3) {
        module->matrix_count = entry->rank == 3 ? entry->shape[0] : 0;
        module->in_features = entry->shape[entry->rank - 1 - is_transposed];
        module->out_features = entry->shape[entry->rank - 2 + is_transposed];
    }
    return AFFINE_OK;
}

static affine_status find_weight(const affine_checkpoint *checkpoint, const char *key, affine_module *module)
{
    const affine_stored_weight *quantized = &module->quantized;
    AFFINE_TRY(affine_find_quantized_weight(checkpoint, affine_make_text(key), module->keys.transposed != NULL,
                                            &module->quantized));
    if (!quantized->format)
        return find_dense_weight(checkpoint, key, module);
    module->weight = quantized->planes[AFFINE_CODE_PLANE].tensor;
    module->matrix_count = quantized->matrix_count;
    module->in_features = quantized->columns;
    module->out_features = quantized->rows;
    return affine_check_quantized_weight_modifiers(checkpoint, module->name, key);
}

static affine_status check_rank(const affine_module *module, bool is_stacked)
{
    const int rank = module->quantized.format ? 2 + (module->matrix_count > 0) : module->weight->entry.rank;
    if (is_stacked && (rank != 3 || module->matrix_count == 0))
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE,
                           "%s is %s, but stacked experts have 3 dimensions and at least one matrix: for a tensor per "
                           "expert, put * in place of the number in the name",
                           AFFINE_DESCRIBE_MODULE(module));
    if (!is_stacked && rank != 2)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s, but a layer's weight has 2 dimensions%s",
                           AFFINE_DESCRIBE_MODULE(module), rank == 3 ? ": set `experts` for stacked experts" : "");
    return AFFINE_OK;
}

/* The bias of stacked experts is [experts, out] or [experts, 1, out]. */
static int64_t get_bias_length(const affine_module *module)
{
    affine_checkpoint_entry entry = module->bias->entry;
    if (module->matrix_count > 0) {
        if (entry.rank < 2 || entry.shape[0] != module->matrix_count)
            return -1;
        entry.rank--;
        entry.shape++;
    }
    return affine_get_vector_length(&entry);
}

static affine_status check_bias_shape(const affine_module *module)
{
    const int64_t bias_length = get_bias_length(module);
    if (bias_length == module->out_features)
        return AFFINE_OK;
    const int64_t shape[] = {module->matrix_count, module->out_features};
    const int rank = module->matrix_count > 0 ? 2 : 1;
    return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s but %s is %s, which needs a bias of %s%s",
                       AFFINE_QUOTED_KEY(module->bias), AFFINE_FORMAT_SHAPE(&module->bias->entry),
                       AFFINE_DESCRIBE_MODULE(module), affine_format_shape(rank, shape + 2 - rank).text,
                       bias_length != module->in_features ? ""
                       : module->keys.transposed ? ": the stored layout appears to be [out, in], so clear `transposed`"
                                                 : ": the stored layout appears to be [in, out], so set `transposed`");
}

static affine_status find_bias(const affine_checkpoint *checkpoint, const char *weight_key, affine_module *module)
{
    const char *key = module->keys.bias_key;
    if (!key)
        AFFINE_TRY(affine_find_bias(checkpoint, module->name, affine_make_text(weight_key), module->in_features,
                                    module->out_features, &module->bias));
    if (!module->bias && (!key || !key[0]))
        return AFFINE_OK;
    AFFINE_TRY(affine_checkpoint_require_tensor(checkpoint, key ? key : module->bias->entry.key, &module->bias));
    return check_bias_shape(module);
}

/* Returns NAME.weight for the key of a quantized weight's codes, and any other key unchanged. */
static affine_key get_logical_key(const affine_checkpoint *checkpoint, const char *key)
{
    static const char *const suffixes[] = {".qweight", ".weight_packed", "_blocks", ".blocks"};
    const affine_text text = affine_make_text(key);
    const affine_checkpoint_entry *entry = affine_checkpoint_find(checkpoint, key);
    for (size_t i = 0; entry && affine_is_code_type(entry->type) && i < AFFINE_COUNT(suffixes); i++)
        if (affine_ends_with(key, suffixes[i]))
            return (affine_key){{affine_get_head(text, text.length - strlen(suffixes[i])), AFFINE_TEXT(".weight")}};
    return (affine_key){{text}};
}

static affine_status find_tensors(const affine_checkpoint *checkpoint, const char *weight_key, bool is_stacked,
                                  affine_module *module)
{
    AFFINE_TRY(find_weight(checkpoint, weight_key, module));
    AFFINE_TRY(check_rank(module, is_stacked));
    AFFINE_TRY(find_bias(checkpoint, weight_key, module));
    module->keys.weight_key = module->weight->entry.key;
    module->keys.bias_key = module->bias ? module->bias->entry.key : NULL;
    return AFFINE_OK;
}

affine_status affine_find_module(const affine_checkpoint *checkpoint, const char *name, affine_module_source keys,
                                 bool is_stacked, affine_module *module)
{
    *module = (affine_module){.name = name, .keys = keys};
    if (!keys.weight_key)
        AFFINE_REQUIRE(name);
    /* Stacked experts are often a parameter of their own, with no ".weight". */
    if (!keys.weight_key && is_stacked && affine_checkpoint_find(checkpoint, name))
        keys.weight_key = name;
    const affine_key parts =
        keys.weight_key ? get_logical_key(checkpoint, keys.weight_key) : affine_make_parameter_key(name, "weight");
    char *weight_key;
    AFFINE_TRY(affine_join_key(&parts, &weight_key));
    const affine_status status = find_tensors(checkpoint, weight_key, is_stacked, module);
    free(weight_key);
    return status;
}

#include "checkpoint/projection.h"

#include <stdio.h>

static affine_status append_module(const affine_checkpoint *checkpoint, const char *name, affine_module_source keys,
                                   bool is_stacked, affine_projection *projection)
{
    affine_module module;
    AFFINE_TRY(affine_find_module(checkpoint, name, keys, is_stacked, &module));
    AFFINE_TRY(affine_list_append(&projection->modules, &module, 1, sizeof module));
    const affine_module *first = projection->modules.items;
    if (module.in_features == first->in_features && module.out_features == first->out_features)
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s but %s is %s: the experts' shapes must match",
                       AFFINE_DESCRIBE_MODULE(first), AFFINE_DESCRIBE_MODULE(&module));
}

/* Returns the number that `text` starts with, saturating at the limit of tensors, or -1. */
static int64_t parse_expert_number(affine_text text)
{
    int64_t number = -1;
    for (size_t i = 0; i < text.length && text.data[i] >= '0' && text.data[i] <= '9'; i++)
        number = affine_min(10 * affine_max(number, 0) + text.data[i] - '0', AFFINE_MAX_TENSORS);
    return number;
}

/* Counts up to the highest number after `prefix` in any of the model's keys, so that a missing expert is an error. */
static int64_t count_experts(const affine_checkpoint *checkpoint, affine_text prefix)
{
    int64_t count = 1;
    affine_prefix_iterator iterator = {checkpoint, AFFINE_KEY(prefix), 0, 0};
    for (const affine_tensor_record *tensor; (tensor = affine_get_next_tensor(&iterator));)
        count =
            affine_max(count, parse_expert_number(affine_get_tail(affine_get_tensor_key(tensor), prefix.length)) + 1);
    return count;
}

/* The projection owns the name. */
static affine_status make_expert_name(affine_text prefix, int64_t index, const char *suffix,
                                      affine_projection *projection, char **name)
{
    char number[24];
    (void)snprintf(number, sizeof number, "%" PRId64, index);
    AFFINE_TRY(affine_join_key(AFFINE_KEY(prefix, affine_make_text(number), affine_make_text(suffix)), name));
    const affine_status status = affine_list_append(&projection->names, (const void *)name, 1, sizeof *name);
    if (status != AFFINE_OK)
        free(*name);
    return status;
}

static affine_status find_experts(const affine_checkpoint *checkpoint, const char *pattern, const char *wildcard,
                                  affine_module_source keys, affine_projection *projection)
{
    if (keys.weight_key || (keys.bias_key && keys.bias_key[0]))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s names many experts, so weight_key and bias_key cannot name a key",
                           AFFINE_QUOTED(pattern));
    const affine_text prefix = {pattern, (size_t)(wildcard - pattern)};
    projection->group_count = count_experts(checkpoint, prefix);
    for (int64_t i = 0; i < projection->group_count; i++) {
        char *name;
        AFFINE_TRY(make_expert_name(prefix, i, wildcard + 1, projection, &name));
        affine_module_source expert_keys = affine_get_recorded_source(checkpoint, affine_make_text(name)).primary;
        expert_keys.bias_key = keys.bias_key ? keys.bias_key : expert_keys.bias_key;
        expert_keys.transposed = keys.transposed ? keys.transposed : expert_keys.transposed;
        AFFINE_TRY(append_module(checkpoint, name, expert_keys, false, projection));
    }
    return AFFINE_OK;
}

affine_status affine_find_projection(const affine_checkpoint *checkpoint, const char *name, affine_module_source keys,
                                     bool has_experts, affine_projection *projection)
{
    const char *wildcard = has_experts && name ? strchr(name, '*') : NULL;
    if (wildcard)
        return find_experts(checkpoint, name, wildcard, keys, projection);
    AFFINE_TRY(append_module(checkpoint, name, keys, has_experts, projection));
    projection->group_count = affine_get_module_at(projection, 0)->matrix_count;
    return AFFINE_OK;
}

void affine_projection_clear(affine_projection *projection)
{
    for (size_t i = 0; i < projection->names.count; i++)
        free(((char **)projection->names.items)[i]);
    free(projection->names.items);
    free(projection->modules.items);
}

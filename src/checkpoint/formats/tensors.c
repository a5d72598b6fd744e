#include "checkpoint/formats/tensors.h"

#include "checkpoint/read_bytes.h"

bool affine_has_type(const affine_tensor_record *tensor, const char *type)
{
    return tensor && tensor->entry.type && strcmp(tensor->entry.type, type) == 0;
}

affine_status affine_check_type(const affine_tensor_record *tensor, const char *type)
{
    if (affine_has_type(tensor, type))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s has dtype %s, but only %s is supported", AFFINE_QUOTED_KEY(tensor),
                       AFFINE_QUOTED(tensor->entry.type), type);
}

static affine_key make_companion_key(const affine_weight_query *query, const char *leaf)
{
    return (affine_key){{query->module, {".", query->module.length > 0}, affine_make_text(leaf)}};
}

const affine_tensor_record *affine_find_companion(const affine_weight_query *query, const char *leaf)
{
    const affine_key key = make_companion_key(query, leaf);
    const affine_tensor_record *tensor = affine_find_model_tensor(query->checkpoint, &key);
    if (!tensor && (!query->tensor || query->module.length == query->key.length))
        tensor = affine_find_model_tensor(query->checkpoint,
                                          AFFINE_KEY(query->module, AFFINE_TEXT("_"), affine_make_text(leaf)));
    const size_t prefix_length = strlen("weight");
    if (!tensor && strncmp(leaf, "weight", prefix_length) == 0)
        tensor =
            affine_find_model_tensor(query->checkpoint, AFFINE_KEY(query->key, affine_make_text(leaf + prefix_length)));
    return tensor;
}

affine_status affine_take_optional_companion(const affine_weight_query *query, const char *leaf,
                                             affine_stored_weight *weight, const affine_tensor_record **tensor)
{
    *tensor = affine_find_companion(query, leaf);
    if (!*tensor)
        return AFFINE_OK;
    assert(weight->companion_count < AFFINE_MAX_COMPANIONS);
    weight->companions[weight->companion_count++] = *tensor;
    if (affine_find_tensor(&query->checkpoint->tensors, AFFINE_KEY(affine_get_tensor_key(*tensor))))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_FILE,
                       "%s has no tensor %s, but the model does: open an index that lists all of its tensors",
                       query->checkpoint->name.text, AFFINE_QUOTED_KEY(*tensor));
}

affine_status affine_take_companion(const affine_weight_query *query, const char *leaf, affine_stored_weight *weight,
                                    const affine_tensor_record **tensor)
{
    AFFINE_TRY(affine_take_optional_companion(query, leaf, weight, tensor));
    if (*tensor)
        return AFFINE_OK;
    const affine_key parts = make_companion_key(query, leaf);
    char *key;
    AFFINE_TRY(affine_join_key(&parts, &key));
    const affine_quoted_text quoted_key = affine_quote_text(affine_make_text(key));
    free(key);
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s has no tensor %s, which the %s weight %s needs",
                       query->checkpoint->name.text, quoted_key.text, weight->format->name,
                       affine_quote_text(query->key).text);
}

affine_status affine_get_code_shape(const affine_tensor_record *codes, int rank, affine_stored_weight *weight,
                                    const int64_t **shape)
{
    const affine_checkpoint_entry *entry = &codes->entry;
    if ((entry->rank != rank && entry->rank != rank + 1) || codes->begin == codes->end)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "%s is %s, but %s codes have %d dimensions, or %d for experts, and are not empty",
                           AFFINE_KEY_AND_SHAPE(codes), weight->format->name, rank, rank + 1);
    weight->matrix_count = entry->rank > rank ? entry->shape[0] : 0;
    *shape = entry->shape + entry->rank - rank;
    return AFFINE_OK;
}

bool affine_has_matrix_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor, int64_t rows,
                             int64_t columns)
{
    const int64_t shape[] = {weight->matrix_count, rows, columns};
    const int rank = weight->matrix_count > 0 ? 3 : 2;
    return tensor->entry.rank == rank &&
           memcmp(tensor->entry.shape, shape + 3 - rank, (size_t)rank * sizeof *shape) == 0;
}

affine_status affine_fail_companion_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor)
{
    return AFFINE_FAIL(AFFINE_ERROR_FILE,
                       "%s is %s, which does not fit the %s weight of [%" PRId64 ", %" PRId64 "] in %s",
                       AFFINE_KEY_AND_SHAPE(tensor), weight->format->name, weight->rows, weight->columns,
                       AFFINE_QUOTED_KEY(weight->planes[AFFINE_CODE_PLANE].tensor));
}

affine_status affine_check_matrix_shape(const affine_stored_weight *weight, const affine_tensor_record *tensor,
                                        int64_t rows, int64_t columns)
{
    if (affine_has_matrix_shape(weight, tensor, rows, columns))
        return AFFINE_OK;
    const affine_status status = affine_fail_companion_shape(weight, tensor);
    return AFFINE_FAIL(status, "%s: expected [%" PRId64 ", %" PRId64 "]", affine_last_error(), rows, columns);
}

int64_t affine_count_stored_elements(const affine_tensor_record *tensor)
{
    int64_t count = tensor->begin < tensor->end;
    for (int i = 0; i < tensor->entry.rank; i++)
        count *= tensor->entry.shape[i];
    return count;
}

affine_status affine_set_group_indices(affine_stored_weight *weight, const affine_tensor_record *tensor)
{
    if (!affine_has_type(tensor, "I64"))
        AFFINE_TRY(affine_check_type(tensor, "I32"));
    if (tensor->entry.rank != 1 || tensor->entry.shape[0] != weight->columns)
        return affine_fail_companion_shape(weight, tensor);
    weight->group_indices = tensor;
    return AFFINE_OK;
}

/* Without activation ordering, some versions store the placeholder -1 for every column. */
affine_status affine_take_group_indices(const affine_weight_query *query, affine_stored_weight *weight)
{
    const affine_tensor_record *group_indices;
    bool is_placeholder = true;
    AFFINE_TRY(affine_take_optional_companion(query, "weight_g_idx", weight, &group_indices));
    if (group_indices)
        AFFINE_TRY(affine_is_filled_with(group_indices, 0xFF, &is_placeholder));
    return is_placeholder ? AFFINE_OK : affine_set_group_indices(weight, group_indices);
}

affine_status affine_is_filled_with(const affine_tensor_record *tensor, uint8_t value, bool *is_filled)
{
    uint8_t bytes[8192];
    *is_filled = true;
    for (int64_t offset = 0; *is_filled && offset < affine_get_stored_bytes(tensor); offset += sizeof bytes) {
        const int64_t size_bytes = affine_min(sizeof bytes, affine_get_stored_bytes(tensor) - offset);
        AFFINE_TRY(affine_read_bytes(tensor, offset, size_bytes, bytes));
        *is_filled = bytes[0] == value && memcmp(bytes, bytes + 1, (size_t)size_bytes - 1) == 0;
    }
    return AFFINE_OK;
}

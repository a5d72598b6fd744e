/* Finding a checkpoint's tensors. */
#include "checkpoint/checkpoint.h"

size_t affine_checkpoint_count(const affine_checkpoint *checkpoint)
{
    return checkpoint ? checkpoint->tensors.count : 0;
}

const affine_checkpoint_entry *affine_checkpoint_at(const affine_checkpoint *checkpoint, size_t index)
{
    return index < affine_checkpoint_count(checkpoint) ? &affine_get_tensor(&checkpoint->tensors, index)->entry : NULL;
}

affine_status affine_create_only_shard(affine_checkpoint *checkpoint)
{
    checkpoint->shards = calloc(1, sizeof *checkpoint->shards);
    if (!checkpoint->shards)
        return affine_fail_errno(ENOMEM);
    checkpoint->shard_count = 1;
    return AFFINE_OK;
}

affine_status affine_list_all_tensors(affine_checkpoint *checkpoint)
{
    for (size_t shard_index = 0; shard_index < checkpoint->shard_count; shard_index++) {
        const affine_list *records = &checkpoint->shards[shard_index].tensors;
        for (size_t i = 0; i < records->count; i++)
            AFFINE_TRY(affine_append_tensor(&checkpoint->tensors, (const affine_tensor_record *)records->items + i));
    }
    return AFFINE_OK;
}

static int compare_tensors(const void *first, const void *second)
{
    const affine_tensor_record *const *a = first, *const *b = second;
    return affine_text_compare(affine_get_tensor_key(*a), affine_get_tensor_key(*b));
}

void affine_sort_tensors(affine_list *tensors)
{
    affine_sort(tensors->items, tensors->count, sizeof(const affine_tensor_record *), compare_tensors);
}

affine_status affine_sort_unique_tensors(affine_list *tensors)
{
    affine_sort_tensors(tensors);
    for (size_t i = 1; i < tensors->count; i++) {
        const affine_text key = affine_get_tensor_key(affine_get_tensor(tensors, i));
        if (affine_text_compare(affine_get_tensor_key(affine_get_tensor(tensors, i - 1)), key) == 0)
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s: duplicate key", affine_quote_text(key).text);
    }
    return AFFINE_OK;
}

size_t affine_find_lower_bound(const affine_list *tensors, const affine_key *key)
{
    size_t begin = 0, end = tensors->count;
    while (begin < end) {
        const size_t middle = begin + (end - begin) / 2;
        if (affine_compare_prefix(key, affine_get_tensor_key(affine_get_tensor(tensors, middle))) > 0)
            begin = middle + 1;
        else
            end = middle;
    }
    return begin;
}

const affine_tensor_record *affine_find_tensor(const affine_list *tensors, const affine_key *key)
{
    const size_t index = affine_find_lower_bound(tensors, key);
    const affine_tensor_record *tensor = index < tensors->count ? affine_get_tensor(tensors, index) : NULL;
    return tensor && affine_compare_key(key, affine_get_tensor_key(tensor)) == 0 ? tensor : NULL;
}

const affine_tensor_record *affine_find_model_tensor(const affine_checkpoint *checkpoint, const affine_key *key)
{
    const affine_tensor_record *tensor = affine_find_tensor(&checkpoint->tensors, key);
    return tensor ? tensor : affine_find_tensor(&checkpoint->unlisted_tensors, key);
}

static const affine_tensor_record *take_next_tensor(const affine_list *tensors, const affine_key *prefix, size_t *count)
{
    const size_t index = affine_find_lower_bound(tensors, prefix) + *count;
    const affine_tensor_record *tensor = index < tensors->count ? affine_get_tensor(tensors, index) : NULL;
    if (!tensor || affine_compare_prefix(prefix, affine_get_tensor_key(tensor)) != 0)
        return NULL;
    ++*count;
    return tensor;
}

const affine_tensor_record *affine_get_next_tensor(affine_prefix_iterator *iterator)
{
    const affine_checkpoint *checkpoint = iterator->checkpoint;
    const affine_tensor_record *tensor =
        take_next_tensor(&checkpoint->tensors, iterator->prefix, &iterator->listed_count);
    return tensor ? tensor
                  : take_next_tensor(&checkpoint->unlisted_tensors, iterator->prefix, &iterator->unlisted_count);
}

const affine_checkpoint_entry *affine_checkpoint_find(const affine_checkpoint *checkpoint, const char *key)
{
    const affine_tensor_record *tensor =
        checkpoint && key ? affine_find_tensor(&checkpoint->tensors, AFFINE_KEY(affine_make_text(key))) : NULL;
    return tensor ? &tensor->entry : NULL;
}

/* Approximates edit distance by the bytes between the common prefix and the common suffix. Extra bytes in `key` have
 * a low weight, since the most common mistake is to omit a prefix such as "transformer.". */
static size_t compute_key_distance(affine_text requested, affine_text key)
{
    const size_t min_length = requested.length < key.length ? requested.length : key.length;
    size_t prefix_length = 0, suffix_length = 0;
    while (prefix_length < min_length && requested.data[prefix_length] == key.data[prefix_length])
        prefix_length++;
    while (prefix_length + suffix_length < min_length &&
           requested.data[requested.length - 1 - suffix_length] == key.data[key.length - 1 - suffix_length])
        suffix_length++;
    return 16 * (requested.length - prefix_length - suffix_length) + (key.length - prefix_length - suffix_length);
}

enum { MAX_SUGGESTIONS = 3 };

static affine_status fail_missing_key(const affine_checkpoint *checkpoint, affine_text requested)
{
    struct {
        size_t distance;
        affine_text key;
    } nearest[MAX_SUGGESTIONS + 1];
    size_t nearest_count = 0;
    for (size_t i = 0; i < checkpoint->tensors.count; i++) {
        const affine_text key = affine_get_tensor_key(affine_get_tensor(&checkpoint->tensors, i));
        const size_t distance = compute_key_distance(requested, key);
        size_t index = nearest_count;
        for (; index > 0 && nearest[index - 1].distance > distance; index--)
            nearest[index] = nearest[index - 1];
        nearest[index].distance = distance;
        nearest[index].key = key;
        nearest_count += nearest_count < MAX_SUGGESTIONS;
    }
    char keys[MAX_SUGGESTIONS * (sizeof(affine_quoted_text) + 2)] = "", *end = keys;
    for (size_t i = 0; i < nearest_count; i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""), affine_quote_text(nearest[i].key).text);
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s has no tensor %s; %s%s", checkpoint->name.text,
                       affine_quote_text(requested).text, nearest_count ? "the nearest keys are " : "it is empty",
                       keys);
}

affine_status affine_checkpoint_require_tensor(const affine_checkpoint *checkpoint, const char *key,
                                               const affine_tensor_record **tensor)
{
    const affine_key *requested = AFFINE_KEY(affine_make_text(key));
    *tensor = affine_find_tensor(&checkpoint->tensors, requested);
    if (!*tensor && affine_find_tensor(&checkpoint->unlisted_tensors, requested))
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "%s has no tensor %s, but the model does: open an index that lists all of its tensors",
                           checkpoint->name.text, AFFINE_QUOTED(key));
    if (!*tensor)
        return fail_missing_key(checkpoint, affine_make_text(key));
    if (!(*tensor)->entry.readable)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "%s has dtype %s, which is not F32, F16, BF16 or F64, and it is not the NAME.weight of a "
                           "supported quantized format with its scales",
                           AFFINE_QUOTED(key), AFFINE_QUOTED((*tensor)->entry.type));
    return AFFINE_OK;
}

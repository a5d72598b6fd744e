#include "checkpoint/layer_source.h"

#include "checkpoint/metadata.h"

affine_key affine_make_metadata_key(affine_text name, int field_index)
{
    static const char *const field_names[AFFINE_SOURCE_FIELD_COUNT] = {
        "weight", "bias", "transposed", "up_weight", "up_bias", "up_transposed", "weight_key", "bias_key", "up"};
    return (affine_key){
        {AFFINE_TEXT(AFFINE_METADATA_PREFIX), affine_make_text(field_names[field_index]), AFFINE_TEXT(":"), name}};
}

affine_status affine_collect_layer_metadata(affine_checkpoint *checkpoint)
{
    affine_list *collected = &checkpoint->layer_metadata;
    for (size_t shard_index = 0; shard_index < checkpoint->shard_count; shard_index++) {
        const affine_list *metadata = &checkpoint->shards[shard_index].metadata;
        const affine_metadata_entry *entries = metadata->items;
        for (size_t i = 0; i < metadata->count; i++)
            if (affine_compare_prefix(AFFINE_KEY(AFFINE_TEXT(AFFINE_METADATA_PREFIX)), entries[i].key) == 0)
                AFFINE_TRY(affine_list_append(collected, &entries[i], 1, sizeof entries[i]));
    }
    affine_sort(collected->items, collected->count, sizeof(affine_metadata_entry), affine_compare_metadata_entries);
    return AFFINE_OK;
}

static int compare_key_to_entry(const void *key, const void *entry)
{
    return affine_compare_key(key, ((const affine_metadata_entry *)entry)->key);
}

affine_layer_source affine_get_recorded_source(const affine_checkpoint *checkpoint, affine_text name)
{
    const affine_list *metadata = &checkpoint->layer_metadata;
    affine_layer_source source = {0};
    for (int i = 0; metadata->count > 0 && i < AFFINE_SOURCE_FIELD_COUNT; i++) {
        const affine_key key = affine_make_metadata_key(name, i);
        const affine_metadata_entry *entry =
            bsearch(&key, metadata->items, metadata->count, sizeof *entry, compare_key_to_entry);
        source.fields[i] = entry ? entry->value.data : NULL;
    }
    return source;
}

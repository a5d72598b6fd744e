/* A sharded model's index: {"weight_map": {KEY: FILE, ...}, ...}. Each FILE is relative to the index's directory. */
#ifndef AFFINE_CHECKPOINT_SHARD_INDEX_H
#define AFFINE_CHECKPOINT_SHARD_INDEX_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/file_names.h"

enum {
    AFFINE_MAX_INDEX_BYTES = 250000000,
    AFFINE_MAX_TOTAL_HEADER_BYTES = 500000000, /* summed over all shards */
};

typedef struct {
    affine_text key, file;
} affine_index_entry;

typedef struct {
    affine_json json;    /* owns the strings */
    affine_list entries; /* of affine_index_entry */
    bool has_map;
} affine_shard_index;

/* Call affine_shard_index_clear after either function, also on failure. */
affine_status affine_shard_index_read(const char *path, affine_shard_index *index);
/* Reads the valid index beside `shard_path` that lists it as a shard. Without one, `index` has no entries. */
affine_status affine_find_shard_index(const char *shard_path, affine_shard_index *index);
void affine_shard_index_clear(affine_shard_index *index);

bool affine_is_entry_in_file(const affine_index_entry *entry, const char *file_name);
bool affine_index_lists_file(const affine_shard_index *index, const char *file_name);

/* Opens every shard, and fills a zero-initialized checkpoint with exactly the tensors that the index lists. */
affine_status affine_shard_index_open(const char *path, affine_checkpoint *checkpoint);

#endif

/* The naming conventions of a model directory's files. */
#ifndef AFFINE_CHECKPOINT_FILE_NAMES_H
#define AFFINE_CHECKPOINT_FILE_NAMES_H

#include "io/text.h"

#include <dirent.h>

#define AFFINE_DEFAULT_FILE_NAME "model.safetensors"
#define AFFINE_DEFAULT_INDEX_NAME "model.safetensors.index.json"

/* The names in a directory, in bytewise order. Hidden files are omitted: macOS creates a "._" metadata file for each
 * file that it copies. */
typedef struct {
    struct dirent **entries;
    int count;
} affine_directory;

/* Call affine_directory_clear also on failure. */
affine_status affine_directory_list(const char *path, affine_directory *directory);
void affine_directory_clear(affine_directory *directory);

/* Returns the last component of `path`. */
const char *affine_get_file_name(const char *path);
/* Rejects an absolute name and one with a ".." component. The check is lexical: the Hugging Face cache consists of
 * symbolic links, which must be followed to any target. */
affine_status affine_check_relative_path(affine_text name);
/* Makes the path of `name`, a relative path, in the directory of `path`. The caller frees it. */
affine_status affine_make_sibling_path(const char *path, affine_text name, char **sibling_path);

/* STEM.safetensors.index.json, or a variant's STEM.safetensors.index.fp16.json. */
bool affine_is_index_name(const char *name);

/* A name such as model-00002-of-00005.safetensors. */
typedef struct {
    int number_offset, digit_count; /* of "00002" */
    int shard_count;
} affine_shard_name;

bool affine_parse_shard_name(const char *name, affine_shard_name *parsed);

/* Returns the length of `path` before its "-00001-of-00003.gguf", or the whole length if it does not end like that. */
size_t affine_get_gguf_stem_length(const char *path);

#endif

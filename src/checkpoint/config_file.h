/* A JSON configuration file beside a checkpoint, which is read whole and replaced atomically. */
#ifndef AFFINE_CHECKPOINT_CONFIG_FILE_H
#define AFFINE_CHECKPOINT_CONFIG_FILE_H

#include "checkpoint/write.h"
#include "io/input_file.h"

#include <jansson.h>

enum { AFFINE_MAX_CONFIG_FILE_BYTES = 64 << 20 };

/* `json->start` stays NULL if the file does not exist. The caller frees it, also on failure. Errors omit the path. */
affine_status affine_read_config_text(const char *path, affine_json *json);
/* Makes a reader of a copy of `text`, since a reader decodes in place. The caller frees json->start. */
affine_status affine_copy_json_text(affine_text text, affine_json *json);
/* Parses `text`, which must be one JSON value. The caller releases `*value`. */
affine_status affine_parse_config(affine_text text, json_t **value);

/* Returns indented JSON for the caller to free, or NULL if out of memory. */
char *affine_format_config(const json_t *value);

/* The arguments of affine_write_safetensors. */
typedef struct {
    affine_context *context;
    const char *path;
    affine_list *tensors;
    json_t *metadata;
} affine_weights_file;

/* Replaces the file at `path` with the concatenation of `pieces`, and writes the weights that it describes. The weights
 * are written while the text is in its temporary file, so a failure to write either leaves both old files. */
affine_status affine_write_config_and_weights(const char *path, const affine_text *pieces, int piece_count,
                                              const affine_weights_file *weights);

#endif

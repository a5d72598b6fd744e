/* Resolves a user-supplied path to the checkpoint file to open. */
#ifndef AFFINE_CHECKPOINT_RESOLVE_PATH_H
#define AFFINE_CHECKPOINT_RESOLVE_PATH_H

#include "io/text.h"

#include <limits.h>

typedef struct {
    char text[PATH_MAX];
} affine_path;

/* Finds the index, safetensors file or, failing those, GGUF file of a model directory or cached repository. Other paths
 * are returned unchanged. */
affine_status affine_resolve_path(const char *path, affine_path *resolved_path);

#endif

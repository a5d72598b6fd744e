/* The tensor types of GGUF, and the decoders of those that are quantized. */
#ifndef AFFINE_CHECKPOINT_GGUF_TYPES_H
#define AFFINE_CHECKPOINT_GGUF_TYPES_H

#include "checkpoint/formats/format.h"

/* A row is a sequence of blocks, with no padding. */
typedef struct {
    const char *name; /* NULL if the id is unknown */
    int block_columns, block_bytes;
} affine_gguf_type;

affine_gguf_type affine_get_gguf_type(uint32_t id);

extern const affine_file_format affine_gguf_format;

#endif

/* A GGUF model: one file, or the parts STEM-00001-of-00003.gguf and so on, each of which is a whole GGUF file. */
#ifndef AFFINE_CHECKPOINT_GGUF_H
#define AFFINE_CHECKPOINT_GGUF_H

#include "checkpoint/checkpoint.h"

/* Decides by the file's first bytes, since Ollama's and the Hugging Face cache's blobs have no extension. */
bool affine_is_gguf_file(const char *path);
/* Fails if `path` is a GGUF file, which a saved safetensors file could not carry the contents of. */
affine_status affine_check_not_gguf(const char *path);

/* Fills the checkpoint's shards and tensors. `path` may be any part. */
affine_status affine_gguf_open(const char *path, affine_checkpoint *checkpoint);

#endif

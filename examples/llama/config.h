/* A Llama-style model's hyperparameters, from its config.json or its GGUF metadata. */
#ifndef AFFINE_EXAMPLES_LLAMA_CONFIG_H
#define AFFINE_EXAMPLES_LLAMA_CONFIG_H

#include <affine/affine.h>

enum { MAX_HEAD_SIZE = 256 };

typedef struct {
    bool is_gguf;
    bool rotates_neighbors; /* RoPE pairs element 2i with 2i + 1, and otherwise i with i + head_size / 2 */
    int block_count, head_count, kv_head_count, head_size, max_length;
    double norm_epsilon;
    double frequencies[MAX_HEAD_SIZE / 2]; /* of RoPE, in radians per position */
} llama_config;

/* `host` is a CPU context. Exits if the model is not one that this example computes. */
llama_config read_config(affine_context *host, const affine_checkpoint *checkpoint, const char *directory);

#endif

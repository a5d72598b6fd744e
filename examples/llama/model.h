/* A Llama-style decoder for one sequence. Its memory lasts until the process ends. */
#ifndef AFFINE_EXAMPLES_LLAMA_MODEL_H
#define AFFINE_EXAMPLES_LLAMA_MODEL_H

#include "device.h"

typedef struct {
    affine_linear *qkv, *attention_output, *gate_up, *down;
    affine_tensor attention_norm, feed_forward_norm, keys, values;
} llama_block;

typedef struct {
    /* Set by the caller. */
    const llama_device *device;
    affine_context *context, *host; /* of that device, and of the CPU */
    affine_weight_format format;    /* to which dense layers are quantized */
    int max_length;

    llama_config config;
    llama_block *blocks;
    affine_linear *head;
    affine_tensor final_norm, rotations, position, hidden, qkv, scores, attention, intermediate, logits;
    affine_tensor embeddings, host_position, host_hidden, host_logits; /* in host memory */
} llama_model;

void load_model(llama_model *model, const char *path);
/* Leaves the next token's logits in model->host_logits. */
void decode_token(llama_model *model, int token, int position);

#endif

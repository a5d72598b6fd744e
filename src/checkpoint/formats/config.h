/* The quantization settings of a model. A layer's tensors identify its format, so only what they leave open is kept. */
#ifndef AFFINE_CHECKPOINT_FORMATS_CONFIG_H
#define AFFINE_CHECKPOINT_FORMATS_CONFIG_H

#include "core/base.h"

/* In config.json, and in the metadata of a saved file. */
#define AFFINE_QUANTIZATION_CONFIG_KEY "quantization_config"

enum { AFFINE_MAX_SCALE_BLOCKS = 16 };

/* The weights that share one scale. A group has one row. */
typedef struct {
    int64_t rows, columns;
} affine_scale_block;

/* A setting's value in lowercase, truncated; empty if it is absent. */
typedef struct {
    char text[40];
} affine_setting;

/* All zeros for a model without settings. It owns no memory. */
typedef struct {
    /* An invalid or unsupported config fails only the quantized layers, so its error is kept. */
    affine_status status;
    char error[512];
    affine_setting method, format, checkpoint_format, version, packing_format;
    bool has_symmetric_layers, has_asymmetric_layers;
    bool has_dtype;
    affine_dtype dtype; /* of the unquantized model */
    /* Of any layer: the patterns that assign them to layers are not evaluated. */
    uint64_t bit_width_mask;
    affine_scale_block blocks[AFFINE_MAX_SCALE_BLOCKS];
    int block_count;
} affine_quantization_config;

/* Whether quantized codes, or the state of bitsandbytes, are stored in this safetensors dtype. */
bool affine_is_code_type(const char *type);

/* If the checkpoint may have quantized layers, fills its config from the metadata or from the files beside `path`. */
affine_status affine_read_quantization_config(affine_checkpoint *checkpoint, const char *path);

#endif

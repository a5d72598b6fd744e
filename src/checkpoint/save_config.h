/* The quantization_config with which the compressed-tensors library reads a saved file. */
#ifndef AFFINE_CHECKPOINT_SAVE_CONFIG_H
#define AFFINE_CHECKPOINT_SAVE_CONFIG_H

#include "checkpoint/config_file.h"
#include "checkpoint/formats/config.h"
#include "checkpoint/save_quantized.h"

/* The new contents of a configuration file. Every byte outside its quantization_config is kept. */
typedef struct {
    char *path;
    int lock;
    affine_json old_text;
    size_t begin, end; /* of the bytes to replace */
    const char *prefix;
    char *value;
} affine_config_update;

typedef struct {
    const char *checkpoint_path;
    bool is_shard;
    const affine_list *modules; /* of affine_saved_module */
    bool is_carried_over;       /* the old file's other modules stay, and so does their description */
    bool has_other_quantized_modules;
    const char *embedded_config; /* from the old file's metadata, or NULL */
} affine_config_request;

/* Computes the update, and writes nothing. Call affine_config_update_clear also on failure. */
affine_status affine_prepare_config_update(const affine_config_request *request, affine_config_update *update);
/* Writes the configuration together with `weights`. */
affine_status affine_apply_config_update(const affine_config_update *update, const affine_weights_file *weights);
/* Accepts a zero-initialized update. */
void affine_config_update_clear(affine_config_update *update);

#endif

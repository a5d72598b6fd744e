/* The state of one save. save_keys.c decides the keys of the layers' modules, save_tensors.c describes their tensors,
 * and save.c adds what is carried over from the old file. */
#ifndef AFFINE_CHECKPOINT_SAVE_STATE_H
#define AFFINE_CHECKPOINT_SAVE_STATE_H

#include "checkpoint/save_config.h"
#include "checkpoint/shard_index.h"

typedef struct {
    affine_context *context;
    const char *path;
    const affine_checkpoint_contents *contents;

    affine_list strings; /* of char *, owned */
    json_t *key_owners;  /* maps each key that is reserved for a layer to that layer's index */
    json_t *new_keys;    /* maps each key that the layers write to true, and each that they delete to false */
    json_t *metadata;
    affine_list modules; /* of affine_saved_module, with the keys that they are saved under */
    affine_list tensors; /* of affine_output_tensor */
    affine_config_update config;

    affine_shard_index index;    /* has entries if the old file is a shard */
    affine_checkpoint *old_file; /* NULL unless it is carried over */
    int lock;
} affine_save_state;

/* Reserves NAME.weight and NAME.bias. Call it for every layer before any is added. */
affine_status affine_reserve_default_keys(affine_save_state *state, size_t layer_index);
/* Appends the layer's modules to state->modules, and records their keys in the metadata. */
affine_status affine_add_layer_modules(affine_save_state *state, size_t layer_index);

/* Makes a NUL-terminated copy of `key`, which lives as long as the state. */
affine_status affine_create_saved_string(affine_save_state *state, affine_key key, const char **string);
/* Keeps the old file's tensor from being carried over. */
affine_status affine_delete_saved_key(affine_save_state *state, const char *key);
affine_status affine_add_saved_tensor(affine_save_state *state, const char *key, affine_output_tensor tensor);
/* The module must not move afterwards. */
affine_status affine_add_module_tensors(affine_save_state *state, const affine_saved_module *module);
/* Whether the key is one of those that mark a quantized weight in every format. */
bool affine_is_quantization_tensor(const char *key);

#endif

/* The files and keys of a PEFT LoRA adapter. */
#ifndef AFFINE_CHECKPOINT_PEFT_H
#define AFFINE_CHECKPOINT_PEFT_H

#include "adapter.h"
#include "checkpoint/checkpoint.h"

#define AFFINE_PEFT_PREFIX "base_model.model."
#define AFFINE_PEFT_A_SUFFIX ".lora_A.weight"
#define AFFINE_PEFT_B_SUFFIX ".lora_B.weight"
#define AFFINE_PEFT_WEIGHTS_NAME "adapter_model.safetensors"
#define AFFINE_PEFT_CONFIG_NAME "adapter_config.json"

/* A module under the name that PEFT has for it: the concatenation of `prefix` and `name`. */
typedef struct {
    affine_text prefix, name;
    affine_source_part part;
} affine_peft_module;

/* `name` is that of the layer's first module. If it extends the name that the layer was loaded with, as
 * "transformer.h.0.mlp.w1" does "h.0.mlp.w1", the other modules get the same prefix. If it is unrelated, the whole
 * layer is one module. */
int64_t affine_count_peft_modules(const affine_linear *layer, const char *name);
affine_peft_module affine_get_peft_module(const affine_linear *layer, const char *name, int64_t index);
/* Fails if `name` is unrelated to the layer's own, and the layer's rows may not be in the order that it implies. */
affine_status affine_check_row_order(const affine_linear *layer, const char *name);

static inline affine_key affine_make_peft_key(const affine_peft_module *module, const char *suffix)
{
    return (affine_key){{AFFINE_TEXT(AFFINE_PEFT_PREFIX), module->prefix, module->name, affine_make_text(suffix)}};
}

/* If the checkpoint at `path` has PEFT's keys, reads the text of the configuration beside it, if that is readable. */
affine_status affine_read_adapter_config(affine_checkpoint *checkpoint, const char *path);

#endif

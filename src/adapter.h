/* Creates a layer's LoRA adapters: one for each module that the layer was loaded from, as PEFT has them. */
#ifndef AFFINE_ADAPTER_H
#define AFFINE_ADAPTER_H

#include "linear.h"
#include "source_keys.h"

/* The modules that may have an adapter. A layer that was not loaded from several named ones is one. */
int64_t affine_count_adapter_modules(const affine_linear *layer);
/* The name is NULL if the layer is one module. */
affine_source_part affine_get_adapter_module(const affine_linear *layer, int64_t index);

/* Calls `fill`, which appends adapters with affine_append_adapter. If it fails, the layer has none. Fails if the layer
 * cannot take adapters. Requires the device guard. */
affine_status affine_attach_adapters(affine_context *context, affine_linear *layer,
                                     affine_status (*fill)(affine_context *context, affine_linear *layer,
                                                           const void *argument),
                                     const void *argument);
/* Allocates an adapter of zeros for a module after those that have one. */
affine_status affine_append_adapter(affine_context *context, affine_linear *layer, affine_source_part module,
                                    int64_t rank, double scale, const affine_adapter **adapter);

#endif

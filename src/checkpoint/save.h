#ifndef AFFINE_CHECKPOINT_SAVE_H
#define AFFINE_CHECKPOINT_SAVE_H

#include "context.h"

/* affine_checkpoint_write inside the device guard. */
affine_status affine_write_contents(affine_context *context, const char *path,
                                    const affine_checkpoint_contents *contents);
/* Rejects NULL among the arrays and their elements. */
affine_status affine_check_named_layers(size_t count, const char *const *names, affine_linear *const *layers);

#endif

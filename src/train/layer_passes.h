/* A trainer's passes with separate kernels for each layer, for chains that no fused kernel takes. */
#ifndef AFFINE_TRAIN_LAYER_PASSES_H
#define AFFINE_TRAIN_LAYER_PASSES_H

#include "train/trainer.h"

affine_status affine_run_forward_layers(affine_context *context, const affine_chain_params *params);
affine_status affine_run_backward_layers(affine_context *context, affine_trainer *trainer,
                                         const affine_chain_params *params);

#endif

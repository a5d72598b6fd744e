/* The definition of affine_trainer. */
#ifndef AFFINE_TRAIN_TRAINER_H
#define AFFINE_TRAIN_TRAINER_H

#include "layer_pass.h"
#include "train/optimizer.h"

struct affine_trainer {
    const affine_chain *chain;
    affine_parameter_list parameters;
    affine_optimizer_state *optimizer;
    affine_tensor gradients; /* the optimizer's, at an address that outlives its replacement */
    affine_workspace activations, hidden_gradients;
    affine_training_buffers *buffers;            /* one per layer */
    affine_adapter_gradients *adapter_gradients; /* for the adapters of one layer at a time */
    affine_tensor x; /* input of the last forward pass; rank 0 if there are no saved activations */
};

/* The first part of every call: validates the trainer, and applies affine_trainer_set_frozen to the optimizer. */
affine_status affine_prepare_trainer(affine_context *context, affine_trainer *trainer);

#endif

/* A training run on three layers and two fixed batches. */
#ifndef AFFINE_TESTS_TRAIN_RUN_H
#define AFFINE_TESTS_TRAIN_RUN_H

#include "support/network.h"

enum { RUN_ROWS = 9, RUN_LAYER_COUNT = 3 };

typedef struct {
    affine_dtype dtype;
    bool gated;                  /* the middle layer; an ungated 16-bit chain is fused on a GPU */
    affine_weight_format format; /* of the middle layer */
    bool has_adapter;            /* on the middle layer */
} run_config;

typedef struct {
    test_network network;
    affine_trainer *trainer;
    affine_tensor x[2], target[2], y, grad_x;
} training_run;

/* Equal configurations give equal parameters and batches. */
training_run create_run(run_config config, affine_trainer_options options);
void destroy_run(training_run *run);

/* Runs the forward pass, the loss, and the backward pass of one batch. */
void compute_gradients(const training_run *run, int batch, bool accumulate);
/* Returns the weight of layer index / 2 for an even index, and its bias for an odd one. */
const affine_tensor *get_parameter(const training_run *run, int index);
/* Asserts that the tensors differ by at most `tolerance` times the largest magnitude in `expected`. */
void assert_tensors_close(const affine_tensor *actual, const affine_tensor *expected, double tolerance);

#endif

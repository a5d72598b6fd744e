/* The optimizers' hyperparameters: defaults and validation. */
#ifndef AFFINE_TRAIN_OPTIONS_H
#define AFFINE_TRAIN_OPTIONS_H

#include "core/operations.h"

/* Validates `options`, which may be NULL, and gives each 0 its meaning. `dtype` is the layers'. */
affine_status affine_resolve_trainer_options(const affine_trainer_options *options, affine_dtype dtype,
                                             affine_trainer_options *resolved);
affine_status affine_validate_learning_rate(double learning_rate);

#endif

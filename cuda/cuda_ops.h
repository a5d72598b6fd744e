/* The CUDA device's operation table. */
#ifndef AFFINE_CUDA_CUDA_OPS_H
#define AFFINE_CUDA_CUDA_OPS_H

#include "core/device.h"

extern const affine_device_ops affine_cuda_ops;

/* Returns the index of the GPU that `memory` belongs to, or -1. Does not initialize CUDA. */
int affine_cuda_find_pointer_device(const void *memory);

#endif

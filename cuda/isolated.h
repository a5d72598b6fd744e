/* A context's private stream, for work that must stay out of the caller's stream and out of its graph captures. */
#ifndef AFFINE_CUDA_ISOLATED_H
#define AFFINE_CUDA_ISOLATED_H

#include "cuda/runtime.h"

/* affine_device_ops.run_isolated. Calls may nest. */
affine_status affine_cuda_run_isolated(affine_device_state *device, affine_status (*body)(void *argument),
                                       void *argument);
/* Frees the private stream and its memory, if they were created. */
void affine_cuda_destroy_isolated_stream(affine_cuda_device *cuda);

#endif

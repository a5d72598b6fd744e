#ifndef AFFINE_CUDA_TIMER_H
#define AFFINE_CUDA_TIMER_H

#include "cuda/runtime.h"

/* affine_device_ops.measure_time. Captures `body` and replays it as a CUDA graph, which excludes host overhead. */
affine_status affine_cuda_time(affine_device_state *device, affine_status (*body)(void *argument), void *argument,
                               double *seconds);

#endif

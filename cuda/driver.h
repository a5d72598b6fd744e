/* CUDA contexts, through the driver API. The runtime API cannot restore a thread that had no context, and its
 * cudaSetDevice creates one. */
#ifndef AFFINE_CUDA_DRIVER_H
#define AFFINE_CUDA_DRIVER_H

#include "cuda/runtime.h"

/* Whether there is a driver, and GPU 0 is not known to be missing or older than Turing. Keeps affine_last_error. */
bool affine_cuda_is_present(void);
/* Returns the thread's CUcontext if it is on this GPU, else the GPU's primary context. It must succeed before the
 * functions below are called. */
affine_status affine_cuda_select_context(int device_index, void **context);
/* Returns the GPU's primary context, or NULL if it is not active. */
void *affine_cuda_find_primary_context(int device_index);
/* Makes `context`, which may be NULL, current on this thread. Returns the previous one. */
void *affine_cuda_exchange_context(void *context);
/* Rejects a stream of another GPU. The device's context must be current, and the stream not being captured. */
affine_status affine_cuda_check_stream_device(const affine_device_state *device, cudaStream_t stream);

#endif

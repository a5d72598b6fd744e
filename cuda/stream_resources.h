/* Work on two streams, or in two graphs, may run concurrently. So a context has one workspace, intermediate buffer and
 * set of arrival counters for each stream, and one more for each stream in each graph capture, which is reused or freed
 * after the graph is destroyed. */
#ifndef AFFINE_CUDA_STREAM_RESOURCES_H
#define AFFINE_CUDA_STREAM_RESOURCES_H

#include "cuda/runtime.h"

/* The device's CUDA context must be current in all of these. */

/* Validates the stream and makes it the device's. */
affine_status affine_cuda_bind_stream(affine_cuda_device *cuda, cudaStream_t stream);
/* Sets is_capturing, the workspaces and arrival_counters for the stream's present capture state. */
affine_status affine_cuda_select_resources(affine_cuda_device *cuda);
bool affine_cuda_release_idle_workspaces(affine_device_state *device);
void affine_cuda_release_resources(affine_cuda_device *cuda);

#endif

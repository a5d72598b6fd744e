/* The launch configuration of the kernels in this directory. */
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/elementwise/elementwise.h"

namespace affine
{

constexpr int elementwise_threads = 256;

/* The kernel must call grid_dependency_wait. */
inline affine_status launch_elementwise(affine_device_state *device, const void *function, int64_t block_count,
                                        const void *params)
{
    affine_launch_config launch = {};
    launch.function = function;
    launch.blocks = block_count;
    launch.threads = elementwise_threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, params);
}

/* For a kernel with a grid-stride loop over `unit_count` blocks of work. */
inline affine_status launch_grid_stride(affine_device_state *device, const void *function, int64_t unit_count,
                                        const void *params)
{
    return launch_elementwise(device, function, affine_min(unit_count, 16 * device->properties.processor_count),
                              params);
}

} // namespace affine

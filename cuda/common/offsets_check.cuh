/* Reports invalid group offsets from within a ragged kernel, because a launch of its own would cost microseconds. */
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/runtime.h"

namespace affine
{

/* Call it from at least one whole warp of the grid, after grid_dependency_wait. */
__device__ __forceinline__ void report_invalid_offsets(const affine_problem &problem, const affine_operands &operands)
{
#pragma unroll 1
    for (int i = threadIdx.x % warp_size; operands.offsets_error_word && i <= problem.groups; i += warp_size) {
        const int32_t offset = operands.group_offsets[i];
        if (offset < (i > 0 ? operands.group_offsets[i - 1] : 0) || offset > problem.m)
            *static_cast<volatile uint64_t *>(operands.offsets_error_word) =
                affine_cuda_encode_offset_error(offset, problem.m);
    }
}

} // namespace affine

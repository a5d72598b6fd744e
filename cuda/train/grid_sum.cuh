/* A sum over every thread of a grid, in a fixed order. */
#pragma once

#include "cuda/common/reduce.cuh"
#include "cuda/common/split_k.cuh"

namespace affine
{

/* Call from every thread. Returns true in the last block to arrive, where `total` becomes the sum. `partials` has an
 * element per block. */
template <int Threads>
__device__ __forceinline__ bool sum_over_grid(double &total, double *partials, unsigned *arrival_counter)
{
    total = all_reduce_block<Threads>(total, Plus());
    if (gridDim.x == 1)
        return true;
    if (threadIdx.x == 0)
        partials[blockIdx.x] = total;
    if (!arrive_and_test_last(arrival_counter, gridDim.x))
        return false;
    total = 0;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += Threads)
        total += __ldcg(partials + block);
    total = all_reduce_block<Threads>(total, Plus());
    return true;
}

} // namespace affine

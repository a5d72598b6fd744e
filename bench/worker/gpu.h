/* CUDA error checking, and the launchers of the benchmark's own kernels. */
#ifndef AFFINE_BENCH_WORKER_GPU_H
#define AFFINE_BENCH_WORKER_GPU_H

#include "core/base.h"

#include <cuda_runtime_api.h>

#define BENCH_CUDA(call)                                                                                               \
    do {                                                                                                               \
        const cudaError_t cuda_error = (call);                                                                         \
        if (cuda_error != cudaSuccess)                                                                                 \
            return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "%s: %s", #call, cudaGetErrorString(cuda_error));                  \
    } while (0)

AFFINE_BEGIN_C

/* Fills memory with bits that are moderate random numbers in every dtype. */
cudaError_t bench_launch_fill(cudaStream_t stream, int block_count, void *memory, size_t size);
/* Reads total_bytes, wrapping around the first `size` bytes of memory. Both are powers of two. */
cudaError_t bench_launch_read(cudaStream_t stream, int block_count, void *memory, size_t size, size_t total_bytes);
cudaError_t bench_launch_empty(cudaStream_t stream);
/* One block that updates 4 KB of its own, without programmatic dependent launch. */
cudaError_t bench_launch_unrelated(cudaStream_t stream);

AFFINE_END_C
#endif

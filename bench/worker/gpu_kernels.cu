/* The kernels that measure a GPU's ceilings, and the one that separates interleaved calls. */
#include "worker/gpu.h"

namespace
{

constexpr int threads = 512;
constexpr int loads_in_flight = 4; /* of 16 bytes: 32 KB a block, which hides the memory's latency */

/* Every 16 bits have a random sign and fraction under the exponent bits 00111, so no dtype reads Inf, NaN or 0 there.
 * Tensor cores draw less power on regular data, and then run faster than real work would. */
__global__ void fill(uint32_t *words, size_t count)
{
    for (size_t i = (size_t)blockIdx.x * threads + threadIdx.x; i < count; i += (size_t)gridDim.x * threads) {
        uint32_t bits = (uint32_t)i * 0x9E3779B1u;
        bits = (bits ^ bits >> 15) * 0x85EBCA77u;
        words[i] = ((bits ^ bits >> 13) & 0x87FF87FFu) | 0x38003800u;
    }
}

__global__ void __launch_bounds__(threads) read_memory(uint4 *vectors, size_t mask, size_t total_bytes)
{
    constexpr size_t chunk = threads * loads_in_flight;
    uint32_t combined_bits = 0;
    for (size_t i = blockIdx.x * chunk + threadIdx.x; i < total_bytes; i += gridDim.x * chunk) {
        uint4 loaded[loads_in_flight];
#pragma unroll
        for (int j = 0; j < loads_in_flight; j++)
            loaded[j] = __ldcg(&vectors[(i + j * threads) & mask]);
#pragma unroll
        for (int j = 0; j < loads_in_flight; j++)
            combined_bits |= loaded[j].x | loaded[j].y | loaded[j].z | loaded[j].w;
    }
    if (combined_bits == UINT32_MAX) /* Never, after fill; but the compiler must keep the loads. */
        vectors->x = 0;
}

__global__ void empty_kernel()
{
}

__device__ float2 unrelated_data[threads];

__global__ void update_unrelated_data()
{
    const float2 value = unrelated_data[threadIdx.x];
    unrelated_data[threadIdx.x] = make_float2(value.y, value.x + 1);
}

} // namespace

cudaError_t bench_launch_fill(cudaStream_t stream, int block_count, void *memory, size_t size)
{
    fill<<<block_count, threads, 0, stream>>>((uint32_t *)memory, size / sizeof(uint32_t));
    return cudaGetLastError();
}

cudaError_t bench_launch_read(cudaStream_t stream, int block_count, void *memory, size_t size, size_t total_bytes)
{
    read_memory<<<block_count, threads, 0, stream>>>((uint4 *)memory, size / sizeof(uint4) - 1,
                                                     total_bytes / sizeof(uint4));
    return cudaGetLastError();
}

cudaError_t bench_launch_unrelated(cudaStream_t stream)
{
    update_unrelated_data<<<1, threads, 0, stream>>>();
    return cudaGetLastError();
}

cudaError_t bench_launch_empty(cudaStream_t stream)
{
    return cudaLaunchKernel((const void *)empty_kernel, dim3(1), dim3(32), nullptr, 0, stream);
}

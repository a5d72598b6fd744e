/* Split-K reductions within one launch. Partials are always added in a fixed order, so results are deterministic.
 *
 * Through global memory, each block or warp stores its partial and increments an arrival counter, and the last to
 * arrive does the reduction. Within a cluster, the partials go straight to other blocks' shared memory. */
#pragma once

#include "cuda/common/ptx_sm90.cuh"
#include "cuda/common/split_k.h"

#include <cuda/std/bit>

namespace affine
{

/* Increments `counter`, which wraps to zero, and returns whether this was the last of `count` arrivals. */
__device__ __forceinline__ bool arrive_from_thread(unsigned *counter, unsigned count)
{
    unsigned arrival_index;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(arrival_index)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
    return arrival_index == count - 1;
}

/* Call from every thread of a block, after its writes. Returns true in the last of `block_count` blocks to arrive on
 * `counter`. That block must read the partials with __ldcg: its L1 may be stale. */
__device__ __forceinline__ bool arrive_and_test_last(unsigned *counter, unsigned block_count)
{
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && arrive_from_thread(counter, block_count));
}

/* The same for a warp. */
__device__ __forceinline__ bool warp_arrive_and_test_last(unsigned *counter, unsigned warp_count)
{
    __syncwarp();
    const bool is_last = __any_sync(full_mask, threadIdx.x % warp_size == 0 && arrive_from_thread(counter, warp_count));
    __syncwarp();
    return is_last;
}

/* Reduces the register accumulators of the `split_k` warps that computed one warp tile, as a tree. The last warp to
 * arrive at a node continues in place of the node's first. Returns true in the warp that has the total.
 *
 * The warp tile needs `split_k` counters, and `split_k` * Count * warp_size elements at `workspace`. */
template <typename S, int Count>
__device__ __forceinline__ bool reduce_warp_split_k(S (&accumulators)[Count], S *workspace, unsigned *counters,
                                                    unsigned split, unsigned split_k)
{
    using Vector = AlignedArray<S, 16 / sizeof(S)>;
    constexpr int width = 16 / sizeof(S), vector_count = Count / width, partial_size = vector_count * warp_size;
    uint4 *const partials = reinterpret_cast<uint4 *>(workspace) + threadIdx.x % warp_size;
#pragma unroll 1
    for (unsigned level = 0, distance = 1; distance < split_k; level++, distance *= AFFINE_SPLIT_K_FAN_IN) {
        const unsigned first = split & ~(distance * AFFINE_SPLIT_K_FAN_IN - 1);
        const unsigned end = min(first + distance * AFFINE_SPLIT_K_FAN_IN, split_k);
        if (first + distance >= end)
            continue;
#pragma unroll
        for (int i = 0; i < vector_count; i++) {
            Vector vector;
#pragma unroll
            for (int j = 0; j < width; j++) {
                vector.data[j] = accumulators[i * width + j];
                accumulators[i * width + j] = 0;
            }
            __stcg(&partials[split * partial_size + i * warp_size], reinterpret_cast<const uint4 &>(vector));
        }
        if (!warp_arrive_and_test_last(counters + first + level, (end - first + distance - 1) / distance))
            return false;
#pragma unroll 1
        for (unsigned other = first; other < end; other += distance) {
#pragma unroll
            for (int i = 0; i < vector_count; i++) {
                const uint4 bits = __ldcg(&partials[other * partial_size + i * warp_size]);
#pragma unroll
                for (int j = 0; j < width; j++)
                    accumulators[i * width + j] += reinterpret_cast<const Vector &>(bits).data[j];
                if (i % 16 == 15)
                    __syncwarp(); /* More loads in flight would spill registers. */
            }
        }
        split = first;
    }
    return true;
}

__device__ __forceinline__ void operator+=(float4 &sum, float4 term)
{
    sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
}

/* `count` partial tiles in shared memory, whose elements are indexed row by row. S may be float4. */
template <typename S>
struct SmemPartials {
    S *data;
    int count, stride;
    int rows, log2_columns, padding; /* each row is followed by `padding` elements */

    __device__ int get_size() const
    {
        return rows << log2_columns;
    }

    __device__ S &get(int partial, int row, int column) const
    {
        return data[partial * stride + row * ((1 << log2_columns) + padding) + column];
    }

    __device__ S &get(int partial, int index) const
    {
        return data[partial * stride + index + (index >> log2_columns) * padding];
    }

    /* The same memory as elements of another size, a power of two. */
    template <typename Other>
    __device__ SmemPartials<Other> reinterpret() const
    {
        constexpr int shift = cuda::std::countr_zero(sizeof(S)) - cuda::std::countr_zero(sizeof(Other));
        const auto convert = [](unsigned length) { return int(length * unsigned(sizeof(S)) / sizeof(Other)); };
        return {reinterpret_cast<Other *>(data), count, convert(stride), rows, log2_columns + shift, convert(padding)};
    }

    __device__ S reduce(int index) const
    {
        constexpr int batch = 8; /* loads in flight */
        const S *next = &get(0, index);
        S sum = {};
#pragma unroll 1
        for (int remaining = count; remaining > 0; remaining -= batch, next += batch * stride) {
            S loaded[batch];
#pragma unroll
            for (int i = 0; i < batch; i++)
                loaded[i] = i < remaining ? next[i * stride] : S{};
#pragma unroll
            for (int i = 0; i < batch; i++)
                sum += loaded[i];
        }
        return sum;
    }
};

/* Reduces the small tiles of `split_k` blocks, which may be hundreds, through `split_k` tiles at `workspace`. Returns
 * true in the last block, whose `partials` then add up to the total. There, spare threads take interleaved splits so
 * that all loads are in flight together, which needs shared memory for blockDim.x / `max_size` partials. `max_size` is
 * the size of the launch's largest tile. */
template <typename S>
__device__ __forceinline__ bool reduce_split_k(SmemPartials<S> &partials, unsigned max_size, S *workspace,
                                               unsigned *counter, unsigned split, unsigned split_k)
{
    const unsigned size = partials.get_size(), reducer_count = max(blockDim.x / max_size, 1U);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < size; i += blockDim.x)
        workspace[split * size + i] = partials.reduce(i);
    if (!arrive_and_test_last(counter, split_k))
        return false;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < reducer_count * size; i += blockDim.x) {
        constexpr int batch = sizeof(S) > 8 ? 8 : 20; /* 264 splits of 16 accumulators in one memory latency */
        const unsigned reducer = i / size, index = i % size;
        S sum = {};
#pragma unroll 1
        for (unsigned first = reducer; first < split_k; first += batch * reducer_count) {
            S loaded[batch];
#pragma unroll
            for (int j = 0; j < batch; j++) {
                const unsigned other = first + j * reducer_count;
                loaded[j] = other < split_k ? __ldcg(workspace + other * size + index) : S{};
            }
#pragma unroll
            for (int j = 0; j < batch; j++)
                sum += loaded[j];
        }
        partials.get(reducer, index) = sum;
    }
    __syncthreads();
    partials.count = reducer_count;
    return true;
}

__device__ __forceinline__ void st_async(unsigned address, float4 value, unsigned mbarrier, unsigned rank)
{
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(mapa(address, rank)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                   "r"(mapa(mbarrier, rank))
                 : "memory");
}

/* Split-K across the blocks of a cluster; sm_90. The tile's columns are divided evenly among the first 2^log2_owners
 * blocks. `buffer` is shared memory for an mbarrier and, 16 bytes on, `split_k` partials of one owner's columns. They
 * are sent with st.async, which needs no fence. Call both methods from every thread. */
template <typename S>
struct ClusterReduction {
    char *buffer;
    unsigned rank, split_k;
    int log2_owners;

    __device__ void initialize(int tile_size) const
    {
#if __CUDA_ARCH__ >= 900
        if (threadIdx.x == 0) {
            mbarrier_init(cvta_to_shared(buffer), 1);
            mbarrier_arrive_expect_tx(cvta_to_shared(buffer), split_k * (tile_size >> log2_owners) * sizeof(S));
            fence_mbarrier_init();
        }
        __syncwarp();
        barrier_cluster_arrive();
#endif
    }

    /* Returns true in the owners, whose `partials` then add up to the total of their columns. */
    __device__ bool reduce(SmemPartials<S> &partials) const
    {
#if __CUDA_ARCH__ >= 900
        const SmemPartials<S> own = partials;
        if (log2_owners > 0) {
            partials.log2_columns -= log2_owners;
            partials.stride = partials.rows * ((1 << partials.log2_columns) + partials.padding);
        }
        partials.data = reinterpret_cast<S *>(buffer + 16);
        partials.count = split_k;
        barrier_cluster_wait();
#pragma unroll 1
        for (int i = threadIdx.x; i < own.get_size(); i += blockDim.x) {
            const S &destination =
                log2_owners > 0 ? partials.get(rank, i >> own.log2_columns, i & ((1 << partials.log2_columns) - 1))
                                : partials.get(rank, i);
            st_async(cvta_to_shared(&destination), own.reduce(i), cvta_to_shared(buffer),
                     i >> partials.log2_columns & ((1 << log2_owners) - 1));
        }
        if (rank >> log2_owners == 0)
            mbarrier_wait_parity(cvta_to_shared(buffer), 0);
#endif
        return rank >> log2_owners == 0;
    }
};

} // namespace affine

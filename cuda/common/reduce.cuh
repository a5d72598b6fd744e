/* Reductions within a thread, a block and a grid. Each has a fixed order, so its result is deterministic. */
#pragma once

#include "cuda/common/ptx.cuh"

namespace affine
{

/* A running sum that also accumulates its rounding errors, so that the error does not grow with the term count. */
template <typename S>
struct CompensatedSum {
    S sum = 0, error = 0;

    __device__ __forceinline__ void add(S term)
    {
        const S previous = sum;
        sum += term;
        error += term - (sum - previous);
    }

    __device__ __forceinline__ S get_total() const
    {
        return isfinite(sum) ? sum + error : sum; /* After an Inf, the error is NaN. */
    }
};

struct Plus {
    template <typename S>
    __device__ __forceinline__ S operator()(S a, S b) const
    {
        return a + b;
    }
};

/* Ignores NaN. */
struct Maximum {
    template <typename S>
    __device__ __forceinline__ S operator()(S a, S b) const
    {
        return fmax(a, b);
    }
};

/* All-reduce over the lanes of each `width` whose indices are equal modulo `columns`. Both are powers of two. */
template <typename S, typename Combine>
__device__ __forceinline__ S all_reduce_warp(S value, Combine combine, int columns = 1, int width = warp_size)
{
    for (int distance = width / 2; distance >= columns; distance /= 2)
        value = combine(value, __shfl_xor_sync(full_mask, value, distance));
    return value;
}

/* Elementwise all-reduce over the threads of a block whose indices are equal modulo `columns`, a power of two up to
 * MaxColumns. cub::BlockReduce has neither the columns nor the broadcast. */
template <int Threads, int MaxColumns, typename S, int N, typename Combine>
__device__ __forceinline__ void all_reduce_block_columns(S (&values)[N], Combine combine, int columns)
{
    __shared__ S warp_values[Threads / warp_size][N][MaxColumns];
    const int lane = threadIdx.x % warp_size;
    __syncthreads(); /* An earlier call may still be reading warp_values. */
#pragma unroll
    for (int i = 0; i < N; i++)
        if (const S value = all_reduce_warp(values[i], combine, columns); lane < columns)
            warp_values[threadIdx.x / warp_size][i][lane] = value;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) {
        values[i] = warp_values[0][i][lane & (columns - 1)];
#pragma unroll
        for (int warp = 1; warp < Threads / warp_size; warp++)
            values[i] = combine(values[i], warp_values[warp][i][lane & (columns - 1)]);
    }
}

template <int Threads, typename S, typename Combine>
__device__ __forceinline__ S all_reduce_block(S value, Combine combine)
{
    S values[] = {value};
    all_reduce_block_columns<Threads, 1>(values, combine, 1);
    return values[0];
}

/* The blocks that share the final stage of a grid-wide reduction, and this block's index among them. */
struct ReductionGroup {
    int rank, size; /* the rank is negative in a block that takes no part */
};

/* Lets the blocks of a grid share the summation of their partials, where one last block would be too slow.
 *
 * A block waits for the others only if all of them had started when it finished. They are then resident, so the wait
 * ends whatever else occupies the GPU. A block that finishes before that exits, and frees its SM for the others.
 * The object is in shared memory. The grid's state is one arrival counter with four fields of 8 bits. */
class GridRendezvous
{
  public:
    static constexpr int max_blocks = 255;

    /* Call from every thread at the start of the kernel, after grid_dependency_wait. */
    __device__ void start(unsigned *counter)
    {
        if (threadIdx.x == blockDim.x - 1)
            state_at_start = atomicAdd(counter, 1U << started);
    }

    /* Call from every thread, after its writes. In the blocks of the group, it returns once every block has called it.
     * They must read the partials with __ldcg. */
    __device__ ReductionGroup join(unsigned *counter)
    {
        __syncthreads();
        if (threadIdx.x == blockDim.x - 1)
            group = arrive_and_wait(counter);
        __syncthreads();
        return group;
    }

  private:
    enum Field { departed = 0, started = 8, arrived = 16, exited_early = 24 }; /* bit offsets */

    unsigned state_at_start;
    ReductionGroup group;

    static __device__ unsigned get_field(unsigned state, Field field)
    {
        return state >> field & max_blocks;
    }

    __device__ ReductionGroup arrive_and_wait(unsigned *counter) const
    {
        /* The blocks that arrived before the last one started are exactly those that exit early. */
        const bool was_last_to_start = get_field(state_at_start, started) == gridDim.x - 1;
        const unsigned increment =
            (1U << arrived) + (was_last_to_start ? get_field(state_at_start, arrived) << exited_early : 0);
        unsigned state;
        asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                     : "=r"(state)
                     : "l"(counter), "r"(increment)
                     : "memory");
        if (get_field(state, started) < gridDim.x)
            return {-1, 0};
        const unsigned arrival_index = get_field(state, arrived);
        for (state += increment; get_field(state, arrived) < gridDim.x;)
            asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(state) : "l"(counter) : "memory");
        const unsigned early_count = get_field(state, exited_early), size = gridDim.x - early_count;
        /* The last block to stop polling wraps the counter to zero. Nothing waits for this atomic's result. */
        atomicInc(counter, (state & ~(max_blocks << departed)) + size - 1);
        return {int(arrival_index - early_count), int(size)};
    }
};

/* Has the group sum partials[block][index] over the grid's blocks, and call store(index, total) once for each index
 * below `count`, a multiple of 32. The order of the additions depends on the grid alone, not on the group. */
template <int Threads, typename Store>
__device__ __forceinline__ void reduce_partials(ReductionGroup group, const float4 *partials, int count, Store store)
{
    constexpr int batch = 9; /* loads in flight per thread */
    if (group.rank < 0)
        return;
    /* Up to 8 lanes share a sum, so that each needs about two batches. */
    const int splits = gridDim.x > 8 * batch ? 8 : gridDim.x > 4 * batch ? 4 : gridDim.x > 2 * batch ? 2 : 1;
    const int columns = warp_size / splits, lane = threadIdx.x % warp_size, split = lane / columns;
    for (int index = (threadIdx.x / warp_size * group.size + group.rank) * columns + lane % columns; index < count;
         index += Threads / warp_size * group.size * columns) {
        float total[4] = {};
#pragma unroll 1
        for (unsigned first = split; first < gridDim.x; first += batch * splits) {
            float4 terms[batch];
#pragma unroll
            for (int i = 0; i < batch; i++) {
                const unsigned block = first + i * splits;
                terms[i] = block < gridDim.x ? __ldcg(partials + block * count + index) : float4{};
            }
#pragma unroll
            for (const float4 &term : terms) {
                total[0] += term.x;
                total[1] += term.y;
                total[2] += term.z;
                total[3] += term.w;
            }
        }
#pragma unroll
        for (float &value : total)
            value = all_reduce_warp(value, Plus(), columns);
        if (split == 0)
            store(index, total);
    }
}

} // namespace affine

/* The backward kernel's tiles in shared memory: their loads, their products on tensor cores, and the scale that keeps
 * an f16 gradient in range. */
#pragma once

#include "cuda/chain/chain.cuh"

namespace affine::chain
{

constexpr int backward_threads = 512, backward_warps = backward_threads / warp_size;

/* Four warps issue a step's copies, and four others its prefetches, so the rest skip the address arithmetic. */
constexpr int loader_threads = 4 * warp_size;

/* Divides a tile's 16-byte vectors among threads: each has one column, in every row_step-th row. */
struct VectorPartition {
    int first_row, row_step, column;
    bool is_active; /* the column is within the padded width */

    static __host__ __device__ constexpr int get_log2_threads_per_row(int columns)
    {
        return columns <= 32 ? 2 : columns <= 64 ? 3 : 4;
    }

    __device__ VectorPartition(int columns, int thread, int thread_count)
    {
        const int shift = get_log2_threads_per_row(columns);
        first_row = thread >> shift;
        row_step = thread_count >> shift;
        column = 8 * (thread & ((1 << shift) - 1));
        is_active = column < count_chunks(columns) * chunk;
    }

    /* Calls visit(row) for this thread's rows, including those that pad `rows` to whole chunks. */
    template <typename Visit>
    __device__ __forceinline__ void for_each_row(int rows, Visit visit) const
    {
        const int end = is_active ? count_chunks(rows) * chunk : 0;
#pragma unroll 1
        for (int row = first_row; row < end; row += row_step)
            visit(row);
    }
};

/* A matrix of 16-bit elements in shared memory. Its pitch is an odd multiple of 16 bytes, so that ldmatrix and stores
 * of accumulator fragments have no bank conflicts. */
struct SmemTile {
    char *data;
    int pitch;

    __device__ __forceinline__ char *get_address(int row, int column) const
    {
        return data + row * pitch + 2 * column;
    }

    /* This lane's ldmatrix_x4 address for the 16 x 16 block at (row, column), whose 8 x 8 matrices are then in
     * column-major order. */
    __device__ __forceinline__ uint32_t get_fragment_address(int row, int column) const
    {
        return cvta_to_shared(get_address(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8));
    }

    /* Has the loader threads start the copy of a rows x columns matrix, and zero-pad it to whole chunks. */
    __device__ __forceinline__ void stage(int loader, const uint16_t *source, int64_t row_stride, int rows, int columns,
                                          bool is_aligned) const
    {
        const VectorPartition partition(columns, loader, loader_threads);
        const int count = columns - partition.column;
        if (is_aligned && rows % chunk == 0 && columns % chunk == 0) { /* No padding: a few instructions per copy. */
            uint32_t destination = cvta_to_shared(get_address(partition.first_row, partition.column));
            source += partition.first_row * row_stride + partition.column;
            partition.for_each_row(rows, [&](int) {
                cp_async(destination, source, 16);
                destination += partition.row_step * pitch;
                source += partition.row_step * row_stride;
            });
            return;
        }
        partition.for_each_row(rows, [&](int row) {
            stage_vector8(get_address(row, partition.column), source, row * row_stride + partition.column,
                          row < rows ? count : 0, is_aligned);
        });
    }
};

/* A warp's 32 x 32 accumulators, as 2 x 4 MMA tiles, and the sums of the rows of its A operand, as 2 MMA tiles. */
struct WarpProduct {
    float tiles[2][4][4] = {}, row_sums[2][4] = {};

    /* Multiplies rows m to m + 31 of A by columns n to n + 31 of B, which is stored [k, n]. A is stored [m, k], or
     * [k, m] if transposed. `k_count` is a multiple of 32. */
    template <typename T, bool IsTransposed>
    __device__ __forceinline__ void multiply(SmemTile a, int m, SmemTile b, int n, int k_count, bool sums_rows)
    {
        constexpr uint32_t ones = std::is_same_v<T, f16> ? 0x3C003C00 : 0x3F803F80;
        const int a_step_m = IsTransposed ? 32 : 16 * a.pitch, a_step_k = IsTransposed ? 16 * a.pitch : 32;
        uint32_t a_address = IsTransposed ? a.get_fragment_address(0, m) : a.get_fragment_address(m, 0);
        uint32_t b_address = b.get_fragment_address(0, n);
        __builtin_assume(k_count > 0 && k_count % chunk == 0);
#pragma unroll 2
        for (int k = 0; k < k_count; k += 16, a_address += a_step_k, b_address += 16 * b.pitch) {
            uint32_t a_words[2][4], b_words[2][4];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                ldmatrix_x4<IsTransposed>(a_words[i], a_address + i * a_step_m);
                ldmatrix_x4<true>(b_words[i], b_address + i * 32);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t *words = a_words[i]; /* Transposing also exchanges the off-diagonal matrices. */
                const uint32_t fragment[] = {words[0], words[IsTransposed ? 2 : 1], words[IsTransposed ? 1 : 2],
                                             words[3]};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    mma_m16n8k16<T>(tiles[i][j], fragment, b_words[j / 2][j % 2 * 2], b_words[j / 2][j % 2 * 2 + 1]);
                if (sums_rows)
                    mma_m16n8k16<T>(row_sums[i], fragment, ones, ones);
            }
        }
    }
};

/* The maximum of non-negative values over a block, in two halves around a barrier that the kernel needs anyway. */
struct BlockMaximum {
    unsigned warp_bits[backward_warps];

    /* Non-negative floats are ordered as their bits are. */
    static __device__ __forceinline__ unsigned reduce_warp(unsigned bits)
    {
#if __CUDA_ARCH__ >= 800
        bits = __reduce_max_sync(full_mask, bits);
#endif
        return bits;
    }

    __device__ __forceinline__ void write(float value)
    {
        const unsigned bits = reduce_warp(__float_as_uint(value));
        if (threadIdx.x % warp_size == 0)
            warp_bits[threadIdx.x / warp_size] = bits;
    }

    __device__ __forceinline__ float read() const
    {
        return __uint_as_float(reduce_warp(warp_bits[threadIdx.x % backward_warps]));
    }
};

/* A thread's largest magnitude among packed f16 values. Ignores NaN, and counts Inf as the largest finite value. */
struct PackedMaximum {
    __half2 pair = __half2_raw{0, 0};

    __device__ __forceinline__ void update(uint32_t word)
    {
        pair = __hmax2(pair, __habs2(reinterpret_cast<const __half2 &>(word)));
    }

    __device__ __forceinline__ float get_value() const
    {
        return fminf(fmaxf(__low2float(pair), __high2float(pair)), 65504);
    }
};

} // namespace affine::chain

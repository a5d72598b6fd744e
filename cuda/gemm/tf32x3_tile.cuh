/* 3xTF32: block tile shapes, and the operand tiles' path from global memory through shared memory to registers. */
#pragma once

#include "core/problem.h"
#include "cuda/common/ptx.cuh"

namespace affine::tf32x3
{

constexpr int warp_count = 8, thread_count = warp_count * warp_size;
/* A warp multiplies 32 x 16 of x by 32 x 16 of w per step. */
constexpr int warp_mn = 32, step_k = 16;
/* Two blocks fit an SM of an A100 or H100, and one fits every other GPU from sm_80. */
constexpr int smem_bytes = 96 << 10;

/* A block tile of M x N. The warps that it leaves over split each K tile. */
template <int M, int N, bool XTransposed, bool WTransposed>
struct TileShape {
    static constexpr int m = M, n = N, warps_m = M / warp_mn, warps_n = N / warp_mn;
    static constexpr int warps_k = warp_count / (warps_m * warps_n);
    static constexpr int steps = warps_k == 1 ? 2 : 1; /* so that a row of a K tile fills a 128-byte line */
    static constexpr int k = warps_k * steps * step_k;
    static constexpr int stage_bytes = (M + N) * k * sizeof(float), stages = smem_bytes / stage_bytes;
    static constexpr bool x_transposed = XTransposed, w_transposed = WTransposed;
    static_assert(stages >= 3);
};

/* One step of an operand. With g = lane / 4 and t = lane % 4, element [i][j] has row OperandTile::get_row(i, g) of the
 * warp tile, and k = 4j + t. */
using Fragment = float[4][4];

/* Copies `Bytes` asynchronously, or writes zeros without reading `source` if `is_valid` is false. */
template <int Bytes>
__device__ __forceinline__ void cp_async_or_zero(uint32_t destination, const float *source, bool is_valid)
{
#define AFFINE_CP_ASYNC(cache)                                                                                         \
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async." cache ".shared.global [%0], [%1], %3, p; }"         \
                 :                                                                                                     \
                 : "r"(destination), "l"(source), "r"(+is_valid), "n"(Bytes)                                           \
                 : "memory")
    if constexpr (Bytes == 16)
        AFFINE_CP_ASYNC("cg");
    else
        AFFINE_CP_ASYNC("ca");
#undef AFFINE_CP_ASYNC
}

template <typename T>
__device__ __forceinline__ T load_shared(uint32_t address)
{
    return *static_cast<const T *>(__cvta_shared_to_generic(address));
}

/* MN x K elements of x or w in shared memory, in the orientation that they have in global memory. `tile` is its
 * shared memory address. */
template <int MN, int K, bool Transposed>
struct OperandTile {
    static constexpr bool transposed = Transposed;
    static constexpr int k = K, rows = Transposed ? K : MN, columns = Transposed ? MN : K;
    static constexpr int row_bytes = columns * sizeof(float), bytes = rows * row_bytes;

    /* The byte offset of a stored element. Vectors of 4 are swizzled so that load_fragment has no bank conflicts. */
    __device__ static int get_offset(int row, int column)
    {
        return row * row_bytes + (column ^ (Transposed ? (row & 3) * 8 : (row & 7) * 4)) * 4;
    }

    __device__ static float get_element(uint32_t tile, int mn, int k_index)
    {
        return load_shared<float>(tile + (Transposed ? get_offset(k_index, mn) : get_offset(mn, k_index)));
    }

    /* A transposed operand's rows are permuted, so that a lane reads four of them with one load. */
    __device__ static int get_row(int i, int g)
    {
        return Transposed ? 4 * g + i : 8 * i + g;
    }

    __device__ static void load_fragment(Fragment &fragment, uint32_t tile, int first_mn, int first_k)
    {
        const int lane = threadIdx.x % warp_size;
        const uint32_t first = tile + (Transposed ? get_offset(first_k + lane % 4, first_mn + lane / 4 * 4)
                                                  : get_offset(first_mn + lane % 8, first_k + lane / 8 * 4));
#pragma unroll
        for (int i = 0; i < 4; i++) {
            AlignedArray<uint32_t, 4> vector;
            if constexpr (Transposed)
                vector = load_shared<decltype(vector)>(first + 4 * i * row_bytes);
            else
                ldmatrix_x4<false>(vector.data, first + 8 * i * row_bytes);
#pragma unroll
            for (int j = 0; j < 4; j++)
                (Transposed ? fragment[j][i] : fragment[i][j]) = __uint_as_float(vector.data[j]);
        }
    }
};

/* The part of x or w that a block multiplies. */
struct OperandSlice {
    const float *data; /* the group's first element */
    int64_t row_stride;
    int first_mn, mn_size, first_k, k_length;
    bool gated; /* every four rows of the tile are two gate rows, then the two up rows `mn_size` further on */
};

/* One thread's copies of successive K tiles. Elements outside the slice become zeros. */
template <typename Tile>
struct TileLoader {
    static constexpr int threads_per_row = Tile::columns / 4, row_step = thread_count / threads_per_row;
    static constexpr int copy_count = Tile::rows / row_step;
    static_assert(row_step % 8 == 0, "all copies of a thread have the same swizzle");

    const float *source;
    int64_t copy_stride;
    int mn_left; /* from this thread's first element to the slice's end, in rows or columns of the tile */

    /* Of this thread's first element in a stored tile. */
    __device__ static int get_row()
    {
        return threadIdx.x / threads_per_row;
    }

    __device__ static int get_column()
    {
        return threadIdx.x % threads_per_row * 4;
    }

    __device__ explicit TileLoader(const OperandSlice &slice)
    {
        const int row = get_row(), column = get_column();
        if constexpr (Tile::transposed) {
            source = slice.data + (slice.first_k + row) * slice.row_stride + slice.first_mn + column;
            mn_left = slice.mn_size - slice.first_mn - column;
        } else {
            const int mn = slice.first_mn + (slice.gated ? row / 4 * 2 + row % 2 : row);
            const int half_offset = slice.gated && row % 4 >= 2 ? slice.mn_size : 0;
            source = slice.data + (mn + half_offset) * slice.row_stride + slice.first_k + column;
            mn_left = (slice.mn_size - mn) * (slice.gated ? 2 : 1);
        }
        copy_stride = slice.row_stride * (slice.gated ? row_step / 2 : row_step);
    }

    /* `k_left` counts from the start of the K tile to the slice's end. */
    __device__ bool is_valid(int copy, int element, int k_left) const
    {
        return Tile::transposed ? element < mn_left && get_row() < k_left - copy * row_step
                                : copy * row_step < mn_left && get_column() < k_left - element;
    }

    __device__ void advance()
    {
        source += Tile::transposed ? copy_count * copy_stride : Tile::k;
    }

    /* `Width` is 4 if every stored row's address and length are multiples of 16 bytes, and otherwise 1. */
    template <int Width>
    __device__ void copy_next(uint32_t tile, int k_left)
    {
        const uint32_t destination = tile + Tile::get_offset(get_row(), get_column());
#pragma unroll 1
        for (int element = 0; element < 4; element += Width) {
            const float *address = source + element;
#pragma unroll
            for (int copy = 0; copy < copy_count; copy++, address += copy_stride)
                cp_async_or_zero<Width * 4>(destination + copy * row_step * Tile::row_bytes + element * 4, address,
                                            is_valid(copy, element, k_left));
        }
        advance();
    }

    __device__ void prefetch_next(int k_left)
    {
#pragma unroll
        for (int copy = 0; copy < copy_count; copy++)
            if (is_valid(copy, 0, k_left))
                prefetch_l2(source + copy * copy_stride);
        advance();
    }
};

} // namespace affine::tf32x3

/* One warp's tiles of a 16-bit operand, a cache line of K wide: cp.async to shared memory, then mma fragments.
 *
 * Each cp.async instruction of the warp covers four whole cache lines. Rows in shared memory are 144 bytes apart, so
 * that ldmatrix has no bank conflicts. A row that is not 16-byte aligned is copied from the aligned address below it,
 * into all 144 bytes, and its fragments are read element by element. */
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/skinny/geometry.h"

namespace affine
{

constexpr int stream_vector_bytes = 16, stream_tile_k = AFFINE_SKINNY_LINE_BYTES / 2;
constexpr int stream_row_stride_bytes = AFFINE_SKINNY_LINE_BYTES + stream_vector_bytes;

/* `get_row(i)` is the address of row i, which must be affine in i for rows of equal parity. Rows from `row_count` on
 * are not copied, and their fragments repeat the last row. */
template <int Rows, bool Aligned>
class StreamTile
{
    static constexpr int row_lanes = AFFINE_SKINNY_LINE_BYTES / stream_vector_bytes, copy_rows = warp_size / row_lanes;

    const unsigned lane = threadIdx.x % warp_size;
    /* Of this lane's first copy. Its others are `copy_rows` rows apart. */
    const int vector_offset = lane % row_lanes * stream_vector_bytes;
    const unsigned destination_offset = lane / row_lanes * stream_row_stride_bytes + vector_offset;
    const int remaining_rows;
    uintptr_t source;
    int64_t source_stride_bytes;

    unsigned fragment_offsets[Rows / 8]; /* in the tile, of this lane's reads from each 8 rows */

  public:
    template <typename GetRow>
    __device__ StreamTile(GetRow get_row, int row_count) : remaining_rows(row_count - int(lane / row_lanes))
    {
        const auto get_address = [&](int row) { return reinterpret_cast<uintptr_t>(get_row(row)); };
        source = get_address(lane / row_lanes) + vector_offset;
        source_stride_bytes = get_address(copy_rows) - get_address(0);
        /* Otherwise the compiler derives these again for every copy. */
        asm volatile("" : "+l"(source), "+l"(source_stride_bytes));
#pragma unroll
        for (int i = 0; i < Rows / 8; i++) {
            const int row = max(min(8 * i + int(Aligned ? lane % 8 : lane / 4), row_count - 1), 0);
            fragment_offsets[i] = row * stream_row_stride_bytes +
                                  (Aligned ? lane / 8 * 16 : lane % 4 * 4 + get_address(row) % stream_vector_bytes);
        }
    }

    /* Starts copying the columns from `k`, with zeros from `k_end` on. */
    __device__ void copy(unsigned tile, int k, int k_end) const
    {
        const int remaining_bytes = 2 * (k_end - k) - vector_offset;
        uintptr_t address = source + 2 * unsigned(k);
        tile += destination_offset;
        if (Aligned && k + stream_tile_k <= k_end) {
#pragma unroll
            for (int row = 0; row < Rows; row += copy_rows, address += source_stride_bytes)
                if (row < remaining_rows)
                    cp_async_16(tile + row * stream_row_stride_bytes, reinterpret_cast<const void *>(address));
            return;
        }
#pragma unroll
        for (int row = 0; row < Rows; row += copy_rows, address += source_stride_bytes) {
            const int misalignment = Aligned ? 0 : address % stream_vector_bytes;
            const auto copy_vector = [&](int offset) {
                cp_async(tile + row * stream_row_stride_bytes + offset,
                         reinterpret_cast<const void *>(address - misalignment + offset),
                         max(min(remaining_bytes + misalignment - offset, stream_vector_bytes), 0));
            };
            if (row < remaining_rows) {
                copy_vector(0);
                if (misalignment && vector_offset == 0)
                    copy_vector(AFFINE_SKINNY_LINE_BYTES);
            }
        }
    }

    /* Four 8 x 8 matrices, side by side: rows 8 `row_block` on, and half `half` of the tile's columns. */
    __device__ void load_fragments(uint32_t (&fragments)[4], unsigned tile, int row_block, int half) const
    {
        const unsigned address = tile + fragment_offsets[row_block] + half * AFFINE_SKINNY_LINE_BYTES / 2;
        if constexpr (Aligned) {
            ldmatrix_x4<false>(fragments, address);
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                fragments[i] = load_smem_u16(address + 16 * i) | load_smem_u16(address + 16 * i + 2) << 16;
        }
    }
};

} // namespace affine

/* Operand staging for mma.sync: global to shared memory by cp.async, then to registers by ldmatrix.
 *
 * An SmemTile holds one K tile (32 elements) of a block tile, in the input's layout: K-major or, if transposed,
 * MN-major. Its 16-byte chunks are XOR-swizzled within each row, so that ldmatrix has no bank conflicts. */
#pragma once

#include "cuda/gemm/tile_scheduler.cuh"

namespace affine
{

constexpr int block_k = 32, chunk_bytes = 16, chunk_length = 8;

template <affine_input_id InputId, int ExtentMN, bool Transposed>
struct SmemTile {
    static constexpr affine_input_id input_id = InputId;
    static constexpr bool transposed = Transposed;
    static constexpr unsigned row_chunks = (Transposed ? ExtentMN : block_k) / chunk_length;
    static constexpr unsigned row_bytes = row_chunks * chunk_bytes, bytes = ExtentMN * block_k * 2;
    static_assert(row_chunks == 4 || row_chunks % 8 == 0);

    static __device__ unsigned offset(unsigned row, unsigned chunk)
    {
        return row * row_bytes + (chunk ^ (Transposed ? row % 8 : row / 2 % 4)) * chunk_bytes;
    }
};

/* One thread's global to shared memory copies over a range of K: one chunk per iteration. Out-of-bounds rows are
 * clamped to the last row or zero-filled; their accumulators are never stored. */
template <typename SmemTile, int Threads>
class GmemLoader
{
    static constexpr unsigned iteration_rows = Threads / SmemTile::row_chunks, iteration_bytes = Threads * chunk_bytes;
    static constexpr int iterations = SmemTile::bytes / iteration_bytes;
    static_assert(iteration_rows % 8 == 0, "every iteration has the same swizzle");

    const int row = int(threadIdx.x / SmemTile::row_chunks),
              column = int(threadIdx.x % SmemTile::row_chunks * chunk_length);
    const unsigned destination = SmemTile::offset(row, threadIdx.x % SmemTile::row_chunks);
    const int64_t row_stride;
    const uint16_t *source[SmemTile::transposed ? 1 : iterations]; /* If transposed, iterations advance along K. */
    int bytes = chunk_bytes;                                       /* If transposed, a chunk may cross extent_mn. */

    static __device__ int clamp_chunk_bytes(int elements)
    {
        return 2 * max(min(elements, chunk_length), 0);
    }

  public:
    __device__ GmemLoader(const GemmParams &params, TileCoord coord, int first_k)
        : row_stride(params.gemm.inputs[SmemTile::input_id].layout.row_stride)
    {
        const affine_input &input = params.gemm.inputs[SmemTile::input_id];
        const auto *data =
            static_cast<const uint16_t *>(affine_get_input_data(&params.gemm, &params.operands, SmemTile::input_id));
        const int first_mn = SmemTile::input_id == AFFINE_INPUT_X ? coord.row : coord.fragment_n * AFFINE_FRAGMENT_N;
        if constexpr (SmemTile::transposed) {
            bytes = clamp_chunk_bytes(input.extent_mn - first_mn - column);
            source[0] =
                data + affine_get_offset(&input.layout, coord.group, first_k + row, bytes ? first_mn + column : 0);
        } else {
#pragma unroll
            for (int i = 0; i < iterations; i++) {
                const int index = first_mn + row + i * int(iteration_rows);
                const unsigned mn = SmemTile::input_id == AFFINE_INPUT_X
                                        ? index
                                        : affine_get_fragment_weight_row(&params.problem, index);
                source[i] = data + affine_get_offset(&input.layout, coord.group, min(mn, input.extent_mn - 1U),
                                                     first_k + column);
            }
        }
    }

    /* Loads the range's last K tile, which starts at offset `k` and has `residue_k` elements. It is loaded first, so
     * that the main loop handles only full K tiles. */
    __device__ void load_residue(unsigned smem_tile, int k, int residue_k) const
    {
#pragma unroll
        for (int i = 0; i < iterations; i++) {
            const int row_offset = i * int(iteration_rows);
            if constexpr (SmemTile::transposed)
                cp_async(smem_tile + destination + i * iteration_bytes, source[0] + (k + row_offset) * row_stride,
                         row + row_offset < residue_k ? bytes : 0);
            else
                cp_async(smem_tile + destination + i * iteration_bytes, source[i] + k,
                         clamp_chunk_bytes(residue_k - column));
        }
    }

    __device__ void load_next(unsigned smem_tile)
    {
#pragma unroll
        for (int i = 0; i < iterations; i++) {
            if constexpr (SmemTile::transposed) {
                cp_async(smem_tile + destination + i * iteration_bytes, source[0], bytes);
                source[0] += iteration_rows * row_stride;
            } else {
                cp_async_16(smem_tile + destination + i * iteration_bytes, source[i]);
                source[i] += block_k;
            }
        }
    }
};

/* Loads a warp's operand fragments for Count x 16 rows of an SmemTile, one K block (16 elements) at a time. */
template <typename SmemTile, int Count>
class FragmentLoader
{
    unsigned lane_offset;

  public:
    /* mma.sync orders x's four 8 x 8 matrices with M varying fastest, and w's with K varying fastest. */
    __device__ explicit FragmentLoader(unsigned first_mn)
    {
        const unsigned lane = get_lane_index(), fast = lane / 8 % 2, slow = lane / 16;
        const unsigned mn = first_mn + 8 * (SmemTile::input_id == AFFINE_INPUT_X ? fast : slow);
        const unsigned k = 8 * (SmemTile::input_id == AFFINE_INPUT_X ? slow : fast);
        lane_offset = SmemTile::transposed ? SmemTile::offset(k + lane % 8, mn / chunk_length)
                                           : SmemTile::offset(mn + lane % 8, k / chunk_length);
    }

    __device__ void load(unsigned smem_tile, int k_block, uint32_t (&fragments)[Count][4]) const
    {
#pragma unroll
        for (int i = 0; i < Count; i++) {
            const unsigned rows = 16 * (SmemTile::transposed ? k_block : i),
                           chunks = 2 * (SmemTile::transposed ? i : k_block);
            ldmatrix_x4<SmemTile::transposed>(fragments[i], smem_tile + (lane_offset ^ chunks * chunk_bytes) +
                                                                rows * SmemTile::row_bytes);
        }
    }
};

} // namespace affine

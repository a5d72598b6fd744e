/* Stores 16-bit outputs in full 32-byte sectors, at any row alignment.
 *
 * A warp iterates over Rows rows, 32 columns at a time, one column per lane. Its 64 bytes of a row usually end inside a
 * sector, which would cause two partial writes to L2. The lanes in that sector therefore defer their stores by one
 * iteration:
 *
 *     iteration |       0       |       1       |
 *     sectors     ..|-------|-------|-------|-------|
 *     stores    |     0     |       1       | 2 | */
#pragma once

#include "cuda/common/predicated_access.cuh"
#include "cuda/gemm/tile_scheduler.cuh"

namespace affine
{

template <typename T, int Rows>
class SectorStore
{
    static constexpr unsigned sector_bytes = 32, iteration_bytes = warp_size * sizeof(T);

    unsigned deferred_mask = 0; /* bit i: this lane defers its store in row i */
    unsigned pending_mask = 0;  /* bit i: a deferred value is pending */
    uint32_t pending_values[Rows / 2] = {};

    /* One instruction, where the compiler would shift, mask and compare. */
    static __device__ bool has_bit(unsigned bits, int i)
    {
        unsigned bit;
        asm("and.b32 %0, %1, %2;" : "=r"(bit) : "r"(bits), "r"(1U << i));
        return bit != 0;
    }

  public:
    /* `first_address` is this lane's address in row 0 of the first iteration. */
    __device__ void start(uintptr_t first_address, int64_t row_stride)
    {
        const unsigned bytes_to_end = iteration_bytes - get_lane_index() * sizeof(T);
        deferred_mask = 0;
#pragma unroll
        for (int i = 0; i < Rows; i++)
            deferred_mask |=
                unsigned(first_address + i * row_stride * sizeof(T)) % sector_bytes + bytes_to_end < sector_bytes
                    ? 1U << i
                    : 0;
    }

    /* `rows` rows of this lane's column are in bounds. A final call with rows = 0 flushes the pending values. */
    __device__ void write(uintptr_t address, int64_t row_stride, const float (&values)[Rows], int rows)
    {
        const unsigned in_bounds_mask = (1U << min(max(rows, 0), Rows)) - 1,
                       predicate = (in_bounds_mask & ~deferred_mask) | pending_mask;
        pending_mask = in_bounds_mask & deferred_mask;
        address -= iteration_bytes;
#pragma unroll
        for (int i = 0; i < Rows; i++, address += row_stride * sizeof(T)) {
            const uint32_t pair = pack<T>(values[i & ~1], values[i | 1]);
            const bool is_deferred = has_bit(deferred_mask, i);
            store_b16(address + (is_deferred ? 0U : iteration_bytes),
                      (is_deferred ? pending_values[i / 2] : pair) >> i % 2 * 16, has_bit(predicate, i));
            if (i % 2)
                pending_values[i / 2] = pair;
        }
    }
};

} // namespace affine

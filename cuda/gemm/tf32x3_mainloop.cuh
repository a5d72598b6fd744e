/* 3xTF32: the hi/lo split, the main loop, its guard, and the plain f32 loop for what the guard rejects.
 *
 * The split scales every element by 2^23. No nonzero hi or lo part is then subnormal, so tiny inputs lose no bits and
 * need no test. What the method cannot handle is large instead: an element from 2^92, a sum from 2^82, Inf or NaN. Each
 * of these leaves an accumulator that is not finite, and that is the guard's only test. */
#pragma once

#include "cuda/gemm/tf32x3_tile.cuh"

namespace affine::tf32x3
{

extern __shared__ __align__(128) float smem[];

constexpr float operand_scale = 0x1p23f;

/* Element [i][j][e] has row get_row(i, g) of x's warp tile, and row get_row(j, 2t + e) of w's. */
using Accumulators = float[4][4][2];

template <typename Function>
__device__ __forceinline__ void for_each_accumulator(Function function)
{
#pragma unroll
    for (int index = 0; index < 32; index++)
        function(index / 8, index / 2 % 4, index % 2);
}

/* Veltkamp's split: hi is the scaled value rounded to TF32's 11 bits, and lo is the exact remainder. */
__device__ __forceinline__ void split_fragment(const Fragment &values, Fragment &hi, Fragment &lo)
{
#pragma unroll
    for (int index = 0; index < 16; index++) {
        const int i = index / 4, j = index % 4;
        const float value = values[i][j];
        hi[i][j] = __fmaf_rn(value, -8192 * operand_scale, __fmul_rn(value, 8193 * operand_scale));
        lo[i][j] = __fmaf_rn(value, operand_scale, -hi[i][j]);
    }
}

/* sums (16 x 8) += rows i and i + 1 of `a` times row j of `b`, over one half of the step. */
__device__ __forceinline__ void mma_m16n8k8(float (&sums)[4], const Fragment &a, int i, const Fragment &b, int j,
                                            int half)
{
    const int k = 2 * half;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[i][k])), "r"(__float_as_uint(a[i + 1][k])), "r"(__float_as_uint(a[i][k + 1])),
          "r"(__float_as_uint(a[i + 1][k + 1])), "r"(__float_as_uint(b[j][k])), "r"(__float_as_uint(b[j][k + 1])));
}

/* Tensor cores truncate when they accumulate. Each step therefore starts from zero, takes the small cross terms before
 * hi x hi, and is added to `accumulators` on CUDA cores. */
__device__ __forceinline__ void multiply_fragments(Accumulators &accumulators, const Fragment &x, const Fragment &w)
{
    Fragment x_hi, x_lo, w_hi, w_lo;
    split_fragment(x, x_hi, x_lo);
    split_fragment(w, w_hi, w_lo);
    float sums[8][4] = {};
    const auto add_product = [&](const Fragment &a, const Fragment &b, int half) {
#pragma unroll
        for (int index = 0; index < 8; index++)
            mma_m16n8k8(sums[index], a, index / 4 * 2, b, index % 4, half);
    };
    add_product(x_lo, w_hi, 0);
    add_product(x_lo, w_hi, 1);
    add_product(x_hi, w_lo, 0);
    add_product(x_hi, w_lo, 1);
    add_product(x_hi, w_hi, 0);
    add_product(x_hi, w_hi, 1);
    for_each_accumulator([&](int i, int j, int e) { accumulators[i][j][e] += sums[i / 2 * 4 + j][i % 2 * 2 + e]; });
}

/* A thread's warp tile within the block tile, its part of each K tile, and its MMA coordinates g and t. */
template <typename Shape>
struct WarpCoord {
    int m, n, split, g, t;

    __device__ explicit WarpCoord(unsigned thread)
        : m(thread / warp_size % Shape::warps_m * warp_mn),
          n(thread / warp_size / Shape::warps_m % Shape::warps_n * warp_mn),
          split(Shape::warps_k == 1 ? 0 : thread / warp_size / (Shape::warps_m * Shape::warps_n)),
          g(thread % warp_size / 4), t(thread % 4)
    {
    }
};

template <typename Shape>
struct Mainloop {
    using XTile = OperandTile<Shape::m, Shape::k, Shape::x_transposed>;
    using WTile = OperandTile<Shape::n, Shape::k, Shape::w_transposed>;

    OperandSlice x, w;
    bool is_vectorized;

    __device__ void prefetch_w() const
    {
        TileLoader<WTile> loader(w);
#pragma unroll 1
        for (int stage = 0; stage < Shape::stages - 1 && stage * Shape::k < w.k_length; stage++)
            loader.prefetch_next(w.k_length - stage * Shape::k);
    }

    /* Calls multiply(stage) for each K tile. */
    template <typename Multiply>
    __device__ void run_pipeline(bool use_vectors, Multiply multiply) const
    {
        TileLoader<XTile> x_loader(x);
        TileLoader<WTile> w_loader(w);
        const auto fill_stage = [&](uint32_t stage, int k_left) {
            if (k_left > 0 && use_vectors) {
                w_loader.template copy_next<4>(stage + XTile::bytes, k_left);
                x_loader.template copy_next<4>(stage, k_left);
            } else if (k_left > 0) {
                w_loader.template copy_next<1>(stage + XTile::bytes, k_left);
                x_loader.template copy_next<1>(stage, k_left);
            }
            cp_async_commit_group();
        };
        const uint32_t first_stage = cvta_to_shared(smem);
        uint32_t read_stage = first_stage, write_stage = first_stage;
#pragma unroll 1
        for (int i = 0; i < Shape::stages - 1; i++, write_stage += Shape::stage_bytes)
            fill_stage(write_stage, x.k_length - i * Shape::k);
        const uint32_t last_stage = write_stage;
#pragma unroll 1
        for (int k_left = x.k_length; k_left > 0; k_left -= Shape::k) {
            cp_async_wait_group<Shape::stages - 2>();
            __syncthreads();
            multiply(read_stage);
            /* Last, so that the tensor cores do not idle after the barrier while every warp computes addresses. */
            fill_stage(write_stage, k_left - (Shape::stages - 1) * Shape::k);
            write_stage = read_stage;
            read_stage = read_stage == last_stage ? first_stage : read_stage + Shape::stage_bytes;
        }
    }

    /* Computes this warp's partial sums in `accumulators`, which must be zero. Returns whether the guard accepts those
     * of the whole block. Like multiply_f32, it ends with a barrier, after which shared memory is free. */
    __device__ bool multiply_tf32(Accumulators &accumulators) const
    {
        const WarpCoord<Shape> warp(threadIdx.x);
        run_pipeline(is_vectorized, [&](uint32_t stage) {
#pragma unroll 1
            for (int step = 0; step < Shape::steps; step++) {
                const int first_k = (warp.split * Shape::steps + step) * step_k;
                Fragment x_fragment, w_fragment;
                WTile::load_fragment(w_fragment, stage + XTile::bytes, warp.n, first_k);
                XTile::load_fragment(x_fragment, stage, warp.m, first_k);
                multiply_fragments(accumulators, x_fragment, w_fragment);
            }
        });
        float checksum = 0; /* Unscaled accumulators are under 2^82, so it is finite if they all are. */
        for_each_accumulator([&](int i, int j, int e) {
            accumulators[i][j][e] *= 1 / (operand_scale * operand_scale);
            checksum += accumulators[i][j][e];
        });
        return __syncthreads_and(isfinite(checksum));
    }

    __device__ void multiply_f32(Accumulators &accumulators) const
    {
        const WarpCoord<Shape> warp(threadIdx.x);
        run_pipeline(false, [&](uint32_t stage) {
            constexpr int length = Shape::steps * step_k;
#pragma unroll 1
            for (int k = warp.split * length; k < (warp.split + 1) * length; k++)
                for_each_accumulator([&](int i, int j, int e) {
                    accumulators[i][j][e] +=
                        XTile::get_element(stage, warp.m + XTile::get_row(i, warp.g), k) *
                        WTile::get_element(stage + XTile::bytes, warp.n + WTile::get_row(j, 2 * warp.t + e), k);
                });
        });
        __syncthreads();
    }
};

} // namespace affine::tf32x3

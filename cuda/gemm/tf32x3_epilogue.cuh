/* 3xTF32: the reduction of the warps' and blocks' partial sums, and the epilogue. */
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/gemm/tf32x3_mainloop.cuh"

namespace affine::tf32x3
{

/* threadIdx.x, read anew. The compiler cannot then keep values derived from it live during the main loop, and spill. */
__device__ __forceinline__ unsigned reload_thread_index()
{
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < thread_count);
    return index;
}

/* Four f32 outputs whose bias and residual are already in registers. */
struct PreloadedOutputs : RowOutputs<float, 4> {
    const Values &bias, &up_bias, &residual;

    __device__ void add_bias(int half, Values &values) const
    {
        add_to(values, half ? up_bias : bias);
    }

    __device__ void add_residual(Values &values) const
    {
        add_to(values, residual);
    }

    __device__ void store(const Values &values) const
    {
        store_vector(static_cast<float *>(args.operands.y) + affine_get_offset(&args.problem.y, group, row, column),
                     count, values);
    }
};

/* The warps' accumulators go through shared memory, from which a thread takes one vector of four columns in every
 * `row_step` rows. In a gated tile, a vector is two gate columns and their up columns. */
template <typename Shape>
struct TileEpilogue {
    using Vector = AlignedArray<float, 4>;
    static constexpr int threads_per_row = Shape::n / 4, row_step = thread_count / threads_per_row;
    static constexpr int vector_count = Shape::m / row_step;
    /* The padding avoids bank conflicts in store_partials. */
    static constexpr int smem_stride = Shape::n + (Shape::w_transposed ? 4 : 8), partial_size = Shape::m * smem_stride;
    static_assert(Shape::warps_k * partial_size * sizeof(float) <= smem_bytes);

    const KernelArgs &args;
    unsigned thread = reload_thread_index();
    int group, first_row, column;
    int count; /* of outputs in each of this thread's vectors; not positive beyond N */
    float bias[4] = {}, up_bias[4] = {}, next_residual[4] = {};

    __device__ TileEpilogue(const KernelArgs &kernel_args, int tile_group, int tile_row, int tile_column)
        : args(kernel_args), group(tile_group), first_row(tile_row + thread / threads_per_row)
    {
        const int width = is_gated() ? 2 : 4;
        column = tile_column + thread % threads_per_row * width;
        count = min(width, int(args.problem.n) - column);
    }

    __device__ bool is_gated() const
    {
        return !Shape::w_transposed && args.problem.gated;
    }

    __device__ bool has_element(affine_operand operand, int row) const
    {
        return affine_has_operand(&args.problem.layouts[operand]) && count > 0 && row < int(args.problem.m);
    }

    __device__ const float *get_address(affine_operand operand, int row) const
    {
        return static_cast<const float *>(args.operands.pointers[operand]) +
               affine_get_offset(&args.problem.layouts[operand], group, row, column);
    }

    /* Before the main loop, which has no registers to spare for the values themselves. */
    __device__ void prefetch_inputs() const
    {
        if (has_element(AFFINE_BIAS, 0))
            prefetch_l2(get_address(AFFINE_BIAS, 0) + (is_gated() && first_row % 2 ? args.problem.n : 0));
#pragma unroll 1
        for (int i = 0; i < vector_count && has_element(AFFINE_RESIDUAL, first_row + i * row_step); i++)
            prefetch_l2(get_address(AFFINE_RESIDUAL, first_row + i * row_step));
    }

    __device__ void load_residual(int row)
    {
        if (has_element(AFFINE_RESIDUAL, row))
            load_vector(get_address(AFFINE_RESIDUAL, row), count, next_residual);
    }

    /* Before the reductions, which hide the latency. */
    __device__ void load_inputs()
    {
        if (has_element(AFFINE_BIAS, 0)) {
            load_vector(get_address(AFFINE_BIAS, 0), count, bias);
            if (is_gated())
                load_vector(get_address(AFFINE_BIAS, 0) + args.problem.n, count, up_bias);
        }
        load_residual(first_row);
    }

    /* The rows of a transposed x stay permuted. */
    __device__ static void store_partials(const Accumulators &accumulators)
    {
        const WarpCoord<Shape> warp(reload_thread_index());
        float *partial = smem + warp.split * partial_size + (warp.m + warp.g) * smem_stride + warp.n;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const auto &sums = accumulators[i];
            float *row = partial + 8 * i * smem_stride;
#pragma unroll
            for (int j = 0; j < (Shape::w_transposed ? 2 : 4); j++) {
                if constexpr (Shape::w_transposed)
                    reinterpret_cast<float4 *>(row)[2 * warp.t + j] = {sums[0][j], sums[1][j], sums[2][j], sums[3][j]};
                else
                    reinterpret_cast<float2 *>(row)[4 * j + warp.t] = {sums[j][0], sums[j][1]};
            }
        }
    }

    __device__ Vector &get_vector(int partial, int index) const
    {
        const unsigned row = thread / threads_per_row + index * row_step;
        const unsigned smem_row = Shape::x_transposed ? row / warp_mn * warp_mn + row % 4 * 8 + row % warp_mn / 4 : row;
        return reinterpret_cast<Vector *>(smem + partial * partial_size +
                                          smem_row * smem_stride)[thread % threads_per_row];
    }

    /* Leaves the totals in partial 0. Returns false in a warp whose outputs another block's warp will write. */
    __device__ bool reduce_partials(unsigned *counters, unsigned tile, unsigned split, unsigned split_k) const
    {
        if (Shape::warps_k == 1 && split_k == 1)
            return true;
        float totals[vector_count][4] = {};
#pragma unroll
        for (int i = 0; i < vector_count * Shape::warps_k; i++) {
            const Vector vector = get_vector(i / vector_count, i % vector_count);
            add_to(totals[i % vector_count], vector.data);
        }
        const unsigned first_partial = (tile * warp_count + thread / warp_size) * split_k;
        float *workspace = static_cast<float *>(args.operands.workspace) + first_partial * vector_count * 4 * warp_size;
        if (!reduce_warp_split_k(reinterpret_cast<float(&)[vector_count * 4]>(totals), workspace,
                                 counters + first_partial, split, split_k))
            return false;
#pragma unroll
        for (int i = 0; i < vector_count; i++)
            get_vector(0, i) = {totals[i][0], totals[i][1], totals[i][2], totals[i][3]};
        return true;
    }

    __device__ void store_outputs()
    {
#pragma unroll 1
        for (int i = 0, row = first_row; i < vector_count && has_element(AFFINE_Y, row); i++, row += row_step) {
            const Vector totals = get_vector(0, i);
            const float up[4] = {totals.data[2], totals.data[3]};
            const float residual[] = {next_residual[0], next_residual[1], next_residual[2], next_residual[3]};
            if (i + 1 < vector_count)
                load_residual(row + row_step);
            PreloadedOutputs outputs = {{args, group, row, column, count, totals.data, up}, bias, up_bias, residual};
            if constexpr (Shape::w_transposed) { /* no epilogue but a residual */
                float values[4];
                outputs.read_accumulators(0, values);
                outputs.add_residual(values);
                outputs.store(values);
            } else {
                run_epilogue<float, 4>(args, outputs);
            }
        }
    }
};

} // namespace affine::tf32x3

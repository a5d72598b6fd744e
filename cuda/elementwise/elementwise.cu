/* Elementwise kernels: the unfused epilogue, and padding copies.
 *
 * Bound  Memory bandwidth. A grid-stride loop over the 16-byte vectors of each row. */
#include "cuda/common/epilogue.cuh"
#include "cuda/common/ragged.cuh"
#include "cuda/elementwise/launch.cuh"
#include "cuda/kernel_table.h"

namespace affine
{
namespace
{

constexpr int threads = elementwise_threads;

/* A thread's index among the `count` that share a loop. */
struct ThreadRank {
    int64_t index, count;
};

__device__ __forceinline__ ThreadRank get_grid_rank()
{
    return {int64_t(blockIdx.x) * threads + threadIdx.x, int64_t(gridDim.x) * threads};
}

/* Calls visit(group, row, column) for each of this thread's vectors. */
template <typename Visit>
__device__ __forceinline__ void for_each_vector(ThreadRank rank, int64_t groups, int64_t rows, int64_t columns,
                                                int length, Visit visit)
{
    const int64_t vectors_per_row = affine_ceil_div(columns, length);
    const int64_t row_step = rank.count / vectors_per_row, vector_step = rank.count % vectors_per_row;
    for (int64_t row = rank.index / vectors_per_row, vector = rank.index % vectors_per_row; row < groups * rows;
         row += row_step, vector += vector_step) {
        if (vector >= vectors_per_row) {
            vector -= vectors_per_row;
            if (++row == groups * rows)
                break;
        }
        const int64_t group = groups > 1 ? row / rows : 0;
        visit(group, row - group * rows, vector * length);
    }
}

int64_t count_blocks(int64_t bytes)
{
    return affine_ceil_div(bytes, 16 * threads);
}

struct EpilogueParams {
    KernelArgs args;
    affine_accumulators accumulators;
};

/* In a ragged problem, a block takes this many rows of one group at a time. */
constexpr int ragged_tile_rows = 4;

/* Loads `half` of the sums of `count` outputs. `column` counts from the first that the accumulators have. */
template <typename S, int N>
__device__ __forceinline__ void load_accumulators(const EpilogueParams &params, int64_t group, int64_t row,
                                                  int64_t column, int half, int count, S (&values)[N])
{
    const affine_accumulators &accumulators = params.accumulators;
    const bool gated = params.args.problem.gated, is_interleaved = accumulators.gate_layout == AFFINE_GATE_INTERLEAVED;
    const bool is_second = gated && half != (accumulators.gate_layout == AFFINE_GATE_SECOND);
    const int stride = is_interleaved ? 2 : 1;
    const int64_t feature = is_interleaved ? 2 * column + half : is_second * accumulators.column_count + column;
    load_elements(accumulators.data, accumulators.layout.dtype,
                  affine_get_offset(&accumulators.layout, group, row, feature), accumulators.data ? count : 0, values,
                  stride);
    if (const float *feature_scales = params.args.operands.feature_scales) {
        S scales[N];
        load_vector(feature_scales + (group << gated) * accumulators.column_count + feature, count, scales, stride);
        const S row_scale = params.args.operands.row_scales ? params.args.operands.row_scales[row] : 1;
#pragma unroll
        for (int i = 0; i < N; i++)
            values[i] = multiply_rounded(values[i] * row_scale, scales[i]);
    }
}

/* S is the accumulator type, and N outputs have 16 bytes. */
template <typename S, int N>
__global__ void __launch_bounds__(threads) epilogue_kernel(const __grid_constant__ EpilogueParams params)
{
    const affine_problem &problem = params.args.problem;
    const int64_t column_count = params.accumulators.column_count;
    grid_dependency_wait();
    for (unsigned tile = blockIdx.x;; tile += gridDim.x) {
        ThreadRank rank = get_grid_rank();
        int64_t first_group = 0, group_count = problem.groups, first_row = 0, row_count = problem.m;
        if (problem.is_ragged) {
            const RaggedGroup group = find_ragged_group(problem, params.args.operands, ragged_tile_rows, tile);
            if (group.index < 0 || tile >= problem.m)
                return;
            rank = {threadIdx.x, threads};
            first_group = group.index;
            group_count = 1;
            first_row = group.start_row + (tile - group.first_tile) * ragged_tile_rows;
            row_count = affine_min(group.end_row - first_row, ragged_tile_rows);
        }
        for_each_vector(rank, group_count, row_count, column_count, N, [&](int64_t group, int64_t row, int64_t column) {
            const int count = int(affine_min(N, column_count - column));
            S sums[N], up[N];
            load_accumulators(params, first_group + group, first_row + row, column, 0, count, sums);
            if (problem.gated)
                load_accumulators(params, first_group + group, first_row + row, column, 1, count, up);
            RowOutputs<S, N> outputs = {params.args,
                                        first_group + group,
                                        first_row + row,
                                        params.accumulators.first_column + column,
                                        count,
                                        sums,
                                        up};
            run_epilogue<S, N>(params.args, outputs);
        });
        if (!problem.is_ragged)
            return;
    }
}

const void *get_epilogue_kernel(affine_dtype y_dtype)
{
    return dispatch_dtype(y_dtype, [](auto type) {
        return (const void *)epilogue_kernel<Accumulator<decltype(type)>, 16 / sizeof type>;
    });
}

struct PadParams {
    affine_padding data[3];
    int count;
};

__global__ void __launch_bounds__(threads) pad_kernel(const __grid_constant__ PadParams params)
{
    using Bits = uint16_t;
    constexpr int length = 16 / sizeof(Bits);
    grid_dependency_wait();
    for (int i = 0; i < params.count; i++) {
        const affine_matrix_copy &copy = params.data[i].copy;
        for_each_vector(get_grid_rank(), copy.groups, params.data[i].padded_rows, copy.destination_layout.row_stride,
                        length, [&](int64_t group, int64_t row, int64_t column) {
                            const int count = row < copy.rows ? int(affine_min(length, copy.columns - column)) : 0;
                            Bits values[length];
                            load_vector(static_cast<const Bits *>(copy.source) +
                                            affine_get_offset(&copy.source_layout, group, row, column),
                                        count, values);
                            store_vector(static_cast<Bits *>(copy.destination) +
                                             affine_get_offset(&copy.destination_layout, group, row, column),
                                         length, values);
                        });
    }
}

struct RebaseParams {
    KernelArgs args;
    int32_t *destination;
    affine_row_range rows;
};

__global__ void __launch_bounds__(threads) rebase_offsets_kernel(const __grid_constant__ RebaseParams params)
{
    grid_dependency_wait();
    if (blockIdx.x == 0) /* Clamping hides an invalid offset from the GEMM. */
        report_invalid_offsets(params.args.problem, params.args.operands);
    const int32_t *const source = params.args.operands.group_offsets;
    if (const int64_t i = get_grid_rank().index; i <= params.args.problem.groups)
        params.destination[i] =
            int32_t(affine_min(affine_max(source[i], params.rows.start), params.rows.end) - params.rows.start);
}

} // namespace
} // namespace affine

using namespace affine;

const void *affine_cuda_get_probe_kernel(void)
{
    return (const void *)pad_kernel;
}

/* Opening the device loaded pad_kernel, the probe. */
affine_status affine_cuda_load_elementwise(const affine_problem *problem)
{
    if (problem->is_ragged)
        AFFINE_TRY(affine_cuda_load_kernel((const void *)rebase_offsets_kernel));
    return affine_cuda_load_kernel(get_epilogue_kernel(problem->y.dtype));
}

affine_status affine_cuda_apply_epilogue(affine_device_state *device, const affine_problem *problem,
                                         const affine_operands *operands, affine_accumulators accumulators)
{
    const EpilogueParams params = {{*problem, *operands}, accumulators};
    const int64_t row_bytes = affine_round_up(affine_get_size_bytes(problem->y.dtype, accumulators.column_count), 16);
    return launch_grid_stride(device, get_epilogue_kernel(problem->y.dtype),
                              problem->is_ragged ? affine_count_row_tiles(problem, ragged_tile_rows)
                                                 : count_blocks(problem->groups * problem->m * row_bytes),
                              &params);
}

affine_status affine_cuda_activate(affine_device_state *device, affine_activation activation, affine_matrix x,
                                   affine_matrix y)
{
    affine_problem problem = {};
    problem.m = x.rows;
    problem.n = x.columns;
    problem.groups = 1;
    problem.y = affine_make_layout(y, 1);
    problem.activation = activation;
    affine_operands operands = {};
    operands.y = y.data;
    return affine_cuda_apply_epilogue(device, &problem, &operands,
                                      {x.data, affine_make_layout(x, 1), AFFINE_GATE_FIRST, 0, x.columns});
}

affine_status affine_cuda_pad(affine_device_state *device, const affine_padding *paddings, int count)
{
    PadParams params = {};
    int64_t bytes = 0;
    for (; params.count < count; params.count++) {
        const affine_padding &padding = params.data[params.count] = paddings[params.count];
        const affine_layout &layout = padding.copy.destination_layout;
        bytes = affine_max(
            bytes, affine_get_size_bytes(layout.dtype, padding.copy.groups * padding.padded_rows * layout.row_stride));
    }
    return launch_grid_stride(device, (const void *)pad_kernel, count_blocks(bytes), &params);
}

affine_status affine_cuda_rebase_offsets(affine_device_state *device, const affine_problem *problem,
                                         const affine_operands *operands, int32_t *destination, affine_row_range rows)
{
    const RebaseParams params = {{*problem, *operands}, destination, rows};
    return launch_elementwise(device, (const void *)rebase_offsets_kernel,
                              affine_ceil_div(problem->groups + 1, threads), &params);
}

/* A loss and its gradient.
 *
 * Tiling  A thread works on vectors of 8 elements. Cross-entropy gives a row to 1 to 32 lanes, or to a block if it is
 *         long, in three passes: maximum, sum of exponentials, gradient. A row of up to one vector per thread stays in
 *         registers between them. Mean squared error is a grid-stride loop.
 * Order   The loss accumulates in f64: per thread, across the block, then across blocks in the last to arrive.
 * Count   With integer targets, the gradient's divisor is the number of rows that are not ignored. Every block counts
 *         them itself, or, if there are many, adds the counts of an earlier launch. */
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"
#include "cuda/train/grid_sum.cuh"

namespace affine
{
namespace
{

constexpr int threads = 256, blocks_per_sm = 4, vector_length = 8;
constexpr int rows_per_count = 8 * threads; /* that one block counts at the least */

struct KernelParams {
    affine_loss_params args;
    int threads_per_row; /* a power of two */
    double *partials;
    double *row_counts; /* from count_kernel */
    int row_count_size; /* 0 if that kernel did not run */
    unsigned *arrival_counter;
    uint64_t *error_word; /* cross-entropy only */
};

/* Dispatches on dtype at run time: a loss is too cheap to justify an instantiation for each combination. */
template <typename Visit>
__device__ __forceinline__ void visit_element(const affine_matrix &matrix, int64_t row, int64_t column, Visit visit)
{
    const int64_t index = row * matrix.row_stride + column;
    switch (matrix.dtype) {
    case AFFINE_F32:
        return visit(static_cast<float *>(matrix.data)[index]);
    case AFFINE_F16:
        return visit(static_cast<f16 *>(matrix.data)[index]);
    case AFFINE_BF16:
        return visit(static_cast<bf16 *>(matrix.data)[index]);
    case AFFINE_F64:
        return visit(static_cast<double *>(matrix.data)[index]);
    default:
        __trap();
    }
}

template <typename S>
__device__ __forceinline__ S load_element(const affine_matrix &matrix, int64_t row, int64_t column)
{
    S value = 0;
    visit_element(matrix, row, column,
                  [&](auto &element) { value = S(Accumulator<std::decay_t<decltype(element)>>(element)); });
    return value;
}

template <typename S>
__device__ __forceinline__ void load_elements(const affine_matrix &matrix, int64_t row, int64_t column, int count,
                                              S (&values)[vector_length])
{
    visit_element(matrix, row, column, [&](auto &first) {
        Accumulator<std::decay_t<decltype(first)>> loaded[vector_length];
        load_vector(&first, count, loaded);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            values[i] = S(loaded[i]);
    });
}

template <typename S>
__device__ __forceinline__ void store_elements(const affine_matrix &matrix, int64_t row, int64_t column, int count,
                                               const S (&values)[vector_length])
{
    visit_element(matrix, row, column, [&](auto &first) { store_vector(&first, count, values); });
}

__device__ __forceinline__ void prefetch_element(const affine_matrix &matrix, int64_t row, int64_t column)
{
    prefetch_l2(affine_get_element_address(matrix.data, matrix.dtype, row * matrix.row_stride + column));
}

/* All-reduce over the threads of a row: part of a warp, or the whole block. */
template <typename S, typename Combine>
__device__ __forceinline__ S all_reduce_row(int threads_per_row, S value, Combine combine)
{
    return threads_per_row <= warp_size ? all_reduce_warp(value, combine, 1, threads_per_row)
                                        : all_reduce_block<threads>(value, combine);
}

__global__ void __launch_bounds__(threads) count_kernel(const __grid_constant__ KernelParams params)
{
    grid_dependency_wait();
    const int64_t count =
        affine_count_targets(&params.args.target, blockIdx.x * threads + threadIdx.x, gridDim.x * threads);
    const double total = all_reduce_block<threads>(double(count), Plus());
    if (threadIdx.x == 0)
        params.row_counts[blockIdx.x] = total;
}

/* Returns the number of terms in the mean. Call from every thread. */
__device__ __forceinline__ double count_terms(const KernelParams &params)
{
    const affine_loss_params &args = params.args;
    if (args.kind == AFFINE_LOSS_MSE || args.target.dtype == AFFINE_F32)
        return double(args.target.rows * args.target.columns);
    const double count = params.row_count_size == 0 ? double(affine_count_targets(&args.target, threadIdx.x, threads))
                         : threadIdx.x < params.row_count_size ? params.row_counts[threadIdx.x]
                                                               : 0;
    return all_reduce_block<threads>(count, Plus());
}

constexpr int invalid_label = -1;

/* Returns the row's class index or AFFINE_IGNORE_INDEX, or invalid_label after reporting the target. */
__device__ __forceinline__ int load_label(const KernelParams &params, int64_t row)
{
    const float target = affine_load_class_target(&params.args.target, row);
    const int64_t classes = params.args.y.columns;
    if ((target >= 0 && target == floorf(target) && int64_t(target) < classes) ||
        affine_is_ignored_row(&params.args.target, row))
        return int(target);
    if ((threadIdx.x & (params.threads_per_row - 1)) == 0)
        *static_cast<volatile uint64_t *>(params.error_word) =
            affine_cuda_encode_target_error(__float_as_uint(target), classes);
    return invalid_label;
}

/* Computes one row with its threads, and returns this thread's part of the loss. A row past the end has no classes. */
template <typename S>
__device__ __forceinline__ S compute_row_cross_entropy(const KernelParams &params, int64_t row, S scale)
{
    const affine_loss_params &args = params.args;
    const int classes = row < args.y.rows ? int(args.y.columns) : 0, label = classes > 0 ? load_label(params, row) : 0;
    const int first = (threadIdx.x & (params.threads_per_row - 1)) * vector_length,
              stride = params.threads_per_row * vector_length;
    const bool is_resident = classes <= stride;
    S values[vector_length], max_logit = -INFINITY;
    const auto load_logits = [&](int column) {
        load_elements(args.y, row, column, min(classes - column, vector_length), values);
    };
    const auto exponentiate = [&](int column) {
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            values[i] = column + i < classes ? exp(values[i] - max_logit) : 0;
    };
#pragma unroll 1
    for (int column = first; column < classes; column += stride) {
        load_logits(column);
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            max_logit = column + i < classes ? fmax(max_logit, values[i]) : max_logit;
    }
    max_logit = all_reduce_row(params.threads_per_row, max_logit, Maximum());

    CompensatedSum<S> exponentials;
#pragma unroll 1
    for (int column = first; column < classes; column += stride) {
        if (!is_resident)
            load_logits(column);
        exponentiate(column);
        exponentials.add(((values[0] + values[1]) + (values[2] + values[3])) +
                         ((values[4] + values[5]) + (values[6] + values[7])));
    }
    const S sum = all_reduce_row(params.threads_per_row, exponentials.get_total(), Plus());

    /* Each element is read and written by one thread only, so grad_y may alias y. */
    const bool has_label = classes > 0 && label >= 0 && (label & (stride - vector_length)) == first;
    const S loss = label == invalid_label        ? NAN
                   : has_label && args.loss.data ? log(sum) - (load_element<S>(args.y, row, label) - max_logit)
                                                 : 0;
    const S inverse_sum = 1 / sum;
#pragma unroll 1
    for (int column = first; column < classes && args.grad_y.data; column += stride) {
        if (!is_resident) {
            load_logits(column);
            exponentiate(column);
        }
#pragma unroll
        for (int i = 0; i < vector_length; i++)
            values[i] = label < 0 ? 0 : (values[i] * inverse_sum - (column + i == label)) * scale;
        store_elements(args.grad_y, row, column, min(classes - column, vector_length), values);
    }
    return loss;
}

/* Each returns this thread's partial sum of the loss. */
template <typename S>
__device__ double compute_cross_entropy(const KernelParams &params, S scale)
{
    const affine_matrix &y = params.args.y;
    const int rows_per_block = threads / params.threads_per_row, row_in_block = threadIdx.x / params.threads_per_row;
    const int column = (threadIdx.x & (params.threads_per_row - 1)) * vector_length;
    const int64_t stride = int64_t(gridDim.x) * rows_per_block;
    double total = 0;
    for (int64_t first_row = int64_t(blockIdx.x) * rows_per_block; first_row < y.rows; first_row += stride) {
        const int64_t row = first_row + row_in_block;
        if (row + stride < y.rows && column < y.columns) {
            prefetch_element(y, row + stride, column);
            prefetch_element(params.args.target, row + stride, 0);
        }
        total += compute_row_cross_entropy<S>(params, row, scale);
    }
    return total;
}

template <typename S>
__device__ double compute_squared_error(const affine_loss_params &args, S scale)
{
    const int64_t columns = args.y.columns, vectors_per_row = affine_ceil_div(columns, vector_length);
    const int64_t first = int64_t(blockIdx.x) * threads + threadIdx.x, stride = int64_t(gridDim.x) * threads;
    const int64_t row_step = stride / vectors_per_row, column_step = stride % vectors_per_row * vector_length;
    double total = 0;
    for (int64_t row = first / vectors_per_row, column = first % vectors_per_row * vector_length; row < args.y.rows;) {
        const bool wraps = column + column_step >= columns;
        const int64_t next_row = row + row_step + wraps;
        const int64_t next_column = column + column_step - (wraps ? vectors_per_row * vector_length : 0);
        /* The dtype dispatch serializes the two loads. Prefetches keep enough bytes in flight regardless. */
        if (next_row < args.y.rows) {
            prefetch_element(args.y, next_row, next_column);
            prefetch_element(args.target, next_row, next_column);
        }
        const int count = int(affine_min(columns - column, vector_length));
        S y[vector_length], target[vector_length], gradient[vector_length], sum = 0;
        load_elements(args.y, row, column, count, y);
        load_elements(args.target, row, column, count, target);
#pragma unroll
        for (int i = 0; i < vector_length; i++) {
            const S difference = y[i] - target[i];
            sum += difference * difference;
            gradient[i] = difference * scale;
        }
        total += sum;
        if (args.grad_y.data)
            store_elements(args.grad_y, row, column, count, gradient);
        row = next_row;
        column = next_column;
    }
    return total;
}

template <typename S>
__global__ void __launch_bounds__(threads, sizeof(S) == 4 ? blocks_per_sm : 2)
    loss_kernel(const __grid_constant__ KernelParams params)
{
    const affine_loss_params &args = params.args;
    const bool is_mse = args.kind == AFFINE_LOSS_MSE;
    grid_dependency_wait();
    const double term_count = count_terms(params);
    const S scale = S(args.scale) / S(term_count);
    double total = is_mse ? compute_squared_error<S>(args, 2 * scale) : compute_cross_entropy<S>(params, scale);
    if (!args.loss.data)
        return;
    if (!sum_over_grid<threads>(total, params.partials, params.arrival_counter))
        return;
    const double mean[] = {args.scale * total / term_count};
    if (threadIdx.x == 0)
        visit_element(args.loss, 0, 0, [&](auto &element) { store_vector(&element, 1, mean); });
}

int select_threads_per_row(int64_t classes)
{
    int count = 1;
    while (count < warp_size && count * vector_length < classes)
        count *= 2;
    return classes > 1024 ? threads : count;
}

/* Views contiguous matrices as single rows, so that narrow rows fill their vectors. */
void flatten_if_contiguous(affine_loss_params &args)
{
    affine_matrix *const matrices[] = {&args.y, &args.target, &args.grad_y};
    for (const affine_matrix *matrix : matrices)
        if (matrix->row_stride != matrix->columns || args.y.rows == 0)
            return;
    for (affine_matrix *matrix : matrices)
        *matrix = {matrix->data, matrix->dtype, 1, matrix->rows * matrix->columns, 0};
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_loss(affine_device_state *device, const affine_loss_params *args)
{
    const bool is_mse = args->kind == AFFINE_LOSS_MSE;
    KernelParams params = {*args, select_threads_per_row(args->y.columns)};
    if (is_mse)
        flatten_if_contiguous(params.args);
    else
        AFFINE_TRY(affine_cuda_get_error_word(device, &params.error_word));
    const affine_matrix &y = params.args.y;
    const int64_t active_threads =
        y.rows * (is_mse ? affine_ceil_div(y.columns, vector_length) : params.threads_per_row);
    affine_launch_config launch = {};
    launch.function = y.dtype == AFFINE_F64 ? (const void *)loss_kernel<double> : (const void *)loss_kernel<float>;
    launch.blocks = affine_max(
        affine_min(affine_ceil_div(active_threads, threads), blocks_per_sm * device->properties.processor_count), 1);
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    if (!is_mse && args->target.dtype != AFFINE_F32 && y.rows > rows_per_count)
        params.row_count_size = int(affine_min(affine_ceil_div(y.rows, rows_per_count), threads));
    AFFINE_TRY(
        affine_workspace_reserve(device, &device->workspace, (launch.blocks + params.row_count_size) * sizeof(double)));
    params.partials = static_cast<double *>(device->workspace.memory);
    params.row_counts = params.partials + launch.blocks;
    if (params.row_count_size > 0) {
        affine_launch_config count_launch = launch;
        count_launch.function = (const void *)count_kernel;
        count_launch.blocks = params.row_count_size;
        AFFINE_TRY(affine_cuda_launch(device, &count_launch, &params));
    }
    params.arrival_counter = affine_get_cuda_device(device)->arrival_counters;
    return affine_cuda_launch(device, &launch, &params);
}

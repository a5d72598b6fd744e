/* Bound         DRAM bandwidth: each tensor is read or written once, in its own dtype.
 * Partitioning  threadIdx.x spans columns in 16-byte vectors, threadIdx.y rows, and blockIdx.z groups.
 * Reduction     Each block writes partial column sums, and the last block of a column tile adds them.
 * Requirements  Pointers aligned to 16 bytes. Rows that are no multiple of 16 bytes use scalar accesses. */
#include "cublaslt/elementwise.h"

#include <algorithm>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

namespace
{

constexpr int block_threads = 256, vector_bytes = 16;
constexpr int64_t max_grid_rows = 65535;
constexpr int64_t gradient_block_count = 1024; /* about one full wave on the largest GPUs */

template <typename T>
using Accumulator = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename T, int N>
struct alignas(N * sizeof(T) < vector_bytes ? N * sizeof(T) : vector_bytes) Vector {
    T values[N];
};
template <typename T, int N>
using Fragment = Vector<Accumulator<T>, N>;

template <typename To, typename From, int N>
__device__ Vector<To, N> convert(const Vector<From, N> source)
{
    Vector<To, N> result;
#pragma unroll
    for (int i = 0; i < N; i++)
        result.values[i] = static_cast<To>(source.values[i]);
    return result;
}

/* The built-in type of the same size, through which a vector is copied in one instruction. */
template <typename T, int N>
using Bits = std::conditional_t<N == 1, T, uint4>;

template <int N, typename T>
__device__ Fragment<T, N> load(const T *address)
{
    const Bits<T, N> bits = *reinterpret_cast<const Bits<T, N> *>(address);
    Vector<T, N> vector;
    memcpy(&vector, &bits, sizeof vector);
    return convert<Accumulator<T>>(vector);
}

template <int N, typename T>
__device__ void store(T *address, const Fragment<T, N> fragment)
{
    const Vector<T, N> vector = convert<T>(fragment);
    Bits<T, N> bits;
    memcpy(&bits, &vector, sizeof bits);
    *reinterpret_cast<Bits<T, N> *>(address) = bits;
}

template <typename A, int N, typename Function>
__device__ Vector<A, N> transform(Vector<A, N> z, Function function)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        z.values[i] = function(z.values[i]);
    return z;
}

template <typename A, int N>
__device__ Vector<A, N> operator+(Vector<A, N> left, const Vector<A, N> &right)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        left.values[i] += right.values[i];
    return left;
}

template <typename A, int N>
__device__ Vector<A, N> operator*(Vector<A, N> left, const Vector<A, N> &right)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        left.values[i] *= right.values[i];
    return left;
}

template <typename A>
__device__ A sigmoid(A z)
{
    if constexpr (std::is_same_v<A, float>)
        return __fdividef(1, 1 + __expf(-z));
    else
        return 1 / (1 + exp(-z));
}

template <typename A>
__device__ A normal_cdf(A z)
{
    return A(0.5) + A(0.5) * erf(z * A(M_SQRT1_2));
}

constexpr double sqrt_2_over_pi = M_2_SQRTPI * M_SQRT1_2, gelu_cubic = 0.044715;

template <typename A>
__device__ A tanh_cdf(A z)
{
    return sigmoid(A(2 * sqrt_2_over_pi) * z * (1 + A(gelu_cubic) * z * z));
}

/* The switch is outside the element loop, so its cost is shared by N elements. */
template <typename A, int N>
__device__ Vector<A, N> activate(affine_activation activation, Vector<A, N> vector)
{
    switch (activation) {
    case AFFINE_ACTIVATION_RELU:
        return transform(vector, [](A z) { return z < 0 ? A(0) : z; });
    case AFFINE_ACTIVATION_SIGMOID:
        return transform(vector, [](A z) { return sigmoid(z); });
    case AFFINE_ACTIVATION_TANH:
        return transform(vector, [](A z) { return tanh(z); });
    case AFFINE_ACTIVATION_GELU:
        return transform(vector, [](A z) { return z * normal_cdf(z); });
    case AFFINE_ACTIVATION_GELU_TANH:
        return transform(vector, [](A z) { return z * tanh_cdf(z); });
    case AFFINE_ACTIVATION_SILU:
        return transform(vector, [](A z) { return z * sigmoid(z); });
    default:
        return vector;
    }
}

template <typename A, int N>
__device__ Vector<A, N> differentiate(affine_activation activation, Vector<A, N> vector)
{
    switch (activation) {
    case AFFINE_ACTIVATION_RELU:
        return transform(vector, [](A z) { return A(z > 0); });
    case AFFINE_ACTIVATION_SIGMOID:
        return transform(vector, [](A z) { return sigmoid(z) * (1 - sigmoid(z)); });
    case AFFINE_ACTIVATION_TANH:
        return transform(vector, [](A z) { return 1 - tanh(z) * tanh(z); });
    case AFFINE_ACTIVATION_GELU:
        return transform(vector, [](A z) { return normal_cdf(z) + z * A(sqrt_2_over_pi / 2) * exp(A(-0.5) * z * z); });
    case AFFINE_ACTIVATION_GELU_TANH:
        return transform(vector, [](A z) {
            const A cdf = tanh_cdf(z);
            return cdf * (1 + z * (1 - cdf) * A(2 * sqrt_2_over_pi) * (1 + A(3 * gelu_cubic) * z * z));
        });
    case AFFINE_ACTIVATION_SILU:
        return transform(vector, [](A z) { return sigmoid(z) * (1 + z * (1 - sigmoid(z))); });
    default:
        return transform(vector, [](A) { return A(1); });
    }
}

__host__ __device__ int64_t get_z_columns(const bench_elementwise_shape &shape)
{
    return shape.gated ? 2 * shape.columns : shape.columns;
}

/* The common case has one load per thread, so it needs the full occupancy that a kernel of its own allows. */
template <typename T, int N>
__global__ void __launch_bounds__(block_threads)
    apply_activation(affine_activation activation, int64_t count, const T *z, T *y)
{
    const int64_t index = ((int64_t)blockIdx.x * block_threads + threadIdx.x) * N;
    if (index < count)
        store<N>(y + index, activate(activation, load<N>(z + index)));
}

template <typename T, int N>
__global__ void __launch_bounds__(block_threads)
    apply_epilogue(bench_elementwise_shape shape, const T *z, const T *bias, const T *residual, T *y)
{
    const int64_t column = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * N, z_columns = get_z_columns(shape);
    if (column >= shape.columns)
        return;
    for (int64_t i = blockIdx.y * blockDim.y + threadIdx.y; i < shape.rows; i += gridDim.y * blockDim.y) {
        const int64_t row = blockIdx.z * shape.rows + i;
        const auto load_z = [&](int64_t z_column) {
            const Fragment<T, N> value = load<N>(z + row * z_columns + z_column);
            return bias ? value + load<N>(bias + blockIdx.z * z_columns + z_column) : value;
        };
        /* All loads come first, so that their latencies overlap. */
        Fragment<T, N> value = load_z(column), up = {}, addend = {};
        if (shape.gated)
            up = load_z(shape.columns + column);
        if (residual)
            addend = load<N>(residual + row * shape.columns + column);
        value = activate(shape.activation, value);
        if (shape.gated)
            value = value * up;
        store<N>(y + row * shape.columns + column, residual ? value + addend : value);
    }
}

template <int N, typename T>
__device__ Fragment<T, N> compute_grad_z(const bench_elementwise_shape &shape, const T *grad_y, const T *z, int64_t row,
                                         int64_t z_column)
{
    const bool is_up_half = z_column >= shape.columns;
    const int64_t column = is_up_half ? z_column - shape.columns : z_column;
    const Fragment<T, N> gradient = load<N>(grad_y + row * shape.columns + column);
    if (!z)
        return gradient;
    const T *gate = z + row * get_z_columns(shape) + column;
    if (is_up_half)
        return gradient * activate(shape.activation, load<N>(gate));
    const Fragment<T, N> product = gradient * differentiate(shape.activation, load<N>(gate));
    return shape.gated ? product * load<N>(gate + shape.columns) : product;
}

/* Sums over threadIdx.y. The result is valid where threadIdx.y is 0. */
template <typename Sums>
__device__ Sums reduce_rows(Sums sums)
{
    __shared__ Sums shared[block_threads];
    const unsigned thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
        if (threadIdx.y >= half && threadIdx.y < 2 * half)
            shared[thread] = sums;
        __syncthreads();
        if (threadIdx.y < half)
            sums = sums + shared[thread + half * blockDim.x];
    }
    return sums;
}

template <typename T, int N>
__global__ void __launch_bounds__(block_threads)
    compute_gradient(bench_elementwise_shape shape, const T *__restrict__ grad_y, const T *__restrict__ z,
                     T *__restrict__ grad_z, T *grad_bias, unsigned *arrival_counters, Fragment<T, N> *partials)
{
    const int64_t column = ((int64_t)blockIdx.x * blockDim.x + threadIdx.x) * N, z_columns = get_z_columns(shape);
    Fragment<T, N> sums = {};
    for (int64_t i = blockIdx.y * blockDim.y + threadIdx.y; i < shape.rows && column < z_columns;
         i += gridDim.y * blockDim.y) {
        const int64_t row = blockIdx.z * shape.rows + i;
        const Fragment<T, N> value = compute_grad_z<N>(shape, grad_y, z, row, column);
        if (grad_z)
            store<N>(grad_z + row * z_columns + column, value);
        sums = sums + value;
    }
    if (!grad_bias)
        return;
    sums = reduce_rows(sums);
    if (gridDim.y > 1) {
        const int64_t tile = (int64_t)blockIdx.z * gridDim.x + blockIdx.x;
        partials += tile * gridDim.y * blockDim.x + threadIdx.x;
        if (threadIdx.y == 0)
            partials[blockIdx.y * blockDim.x] = sums;
        __threadfence();
        __syncthreads();
        /* atomicInc wraps to 0 on the last arrival, ready for the next launch. */
        const bool is_first_thread = threadIdx.x == 0 && threadIdx.y == 0;
        if (!__syncthreads_or(is_first_thread && atomicInc(&arrival_counters[tile], gridDim.y - 1) == gridDim.y - 1))
            return;
        __threadfence();
        sums = {};
#pragma unroll 8
        for (unsigned i = threadIdx.y; i < gridDim.y; i += blockDim.y)
            sums = sums + partials[i * blockDim.x];
        sums = reduce_rows(sums);
    }
    if (threadIdx.y == 0 && column < z_columns)
        store<N>(grad_bias + blockIdx.z * z_columns + column, sums);
}

struct LaunchConfig {
    dim3 grid, block;
};

LaunchConfig make_launch_config(const bench_elementwise_shape &shape, int64_t vector_count, int rows_per_thread)
{
    unsigned width = shape.rows == 1 ? block_threads : 1;
    while (width < 32 && width < vector_count)
        width *= 2;
    const unsigned height = block_threads / width;
    return {dim3(affine_ceil_div(vector_count, width),
                 std::min(affine_ceil_div(shape.rows, height * rows_per_thread), max_grid_rows), shape.group_count),
            dim3(width, height)};
}

/* Calls launch(element, width) with the shape's dtype and the widest access that its rows allow. */
template <typename Launch>
cudaError_t dispatch(const bench_elementwise_shape &shape, Launch launch)
{
    const auto dispatch_width = [&](auto element) {
        using T = decltype(element);
        constexpr int width = vector_bytes / sizeof(T);
        if (shape.columns % width == 0)
            launch(element, std::integral_constant<int, width>{});
        else
            launch(element, std::integral_constant<int, 1>{});
        return cudaGetLastError();
    };
    switch (shape.dtype) {
    case AFFINE_F32:
        return dispatch_width(float{});
    case AFFINE_F16:
        return dispatch_width(__half{});
    case AFFINE_BF16:
        return dispatch_width(__nv_bfloat16{});
    case AFFINE_F64:
        return dispatch_width(double{});
    default:
        return cudaErrorInvalidValue;
    }
}

} // namespace

cudaError_t bench_launch_epilogue(cudaStream_t stream, bench_elementwise_shape shape, const void *z, const void *bias,
                                  const void *residual, void *y)
{
    if (!bias && !shape.gated) { /* As one long row, odd widths are vectorized too. */
        shape.columns *= shape.group_count * shape.rows;
        shape.group_count = shape.rows = 1;
    }
    return dispatch(shape, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int N = decltype(width)::value;
        const LaunchConfig config = make_launch_config(shape, shape.columns / N, 1);
        if (!bias && !shape.gated && !residual)
            apply_activation<T, N>
                <<<config.grid, config.block, 0, stream>>>(shape.activation, shape.columns, (const T *)z, (T *)y);
        else
            apply_epilogue<T, N><<<config.grid, config.block, 0, stream>>>(shape, (const T *)z, (const T *)bias,
                                                                           (const T *)residual, (T *)y);
    });
}

/* Partials exist only in a grid of at most gradient_block_count blocks, with up to 32 fragments of 32 bytes each. */
size_t bench_get_gradient_workspace_bytes(void)
{
    return gradient_block_count * (sizeof(unsigned) + 32 * sizeof(Fragment<__half, 8>));
}

cudaError_t bench_launch_gradient(cudaStream_t stream, bench_elementwise_shape shape, const void *grad_y, const void *z,
                                  void *grad_z, void *grad_bias, void *workspace)
{
    return dispatch(shape, [&](auto element, auto width) {
        using T = decltype(element);
        constexpr int N = decltype(width)::value;
        LaunchConfig config = make_launch_config(shape, get_z_columns(shape) / N, 4);
        const int64_t tile_count = config.grid.x * shape.group_count;
        config.grid.y = std::clamp<int64_t>(gradient_block_count / tile_count, 1, config.grid.y);
        unsigned *arrival_counters = (unsigned *)workspace;
        compute_gradient<T, N><<<config.grid, config.block, 0, stream>>>(
            shape, (const T *)grad_y, (const T *)z, (T *)grad_z, (T *)grad_bias, arrival_counters,
            (Fragment<T, N> *)(arrival_counters + gradient_block_count));
    });
}

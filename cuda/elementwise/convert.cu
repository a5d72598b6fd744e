/* A converting copy between strided matrices.
 *
 * Bound   Memory bandwidth.
 * Tiling  A thread copies 8 consecutive elements of a row, as vectors if they are aligned. */
#include "cuda/elementwise/launch.cuh"
#include "cuda/kernel_table.h"

namespace affine
{
namespace
{

constexpr int threads = elementwise_threads, vector_length = 8;

struct KernelParams {
    affine_batch destination, source;
    int64_t row_vectors, vector_count;
};

template <typename T>
__device__ __forceinline__ T *get_address(const affine_batch &batch, int64_t row, int64_t column)
{
    const int64_t index = batch.count > 1 ? row / batch.matrix.rows : 0;
    return static_cast<T *>(batch.matrix.data) + index * batch.stride +
           (row - index * batch.matrix.rows) * batch.matrix.row_stride + column;
}

/* Values pass through Exact, which holds every Source. */
template <typename Destination, typename Source, typename Exact>
__global__ void __launch_bounds__(threads) convert_kernel(const __grid_constant__ KernelParams params)
{
    grid_dependency_wait();
    for (int64_t vector = int64_t(blockIdx.x) * threads + threadIdx.x; vector < params.vector_count;
         vector += int64_t(gridDim.x) * threads) {
        const int64_t row = vector / params.row_vectors, column = (vector - row * params.row_vectors) * vector_length;
        const int count = int(affine_min(params.source.matrix.columns - column, vector_length));
        Exact values[vector_length];
        load_vector(get_address<const Source>(params.source, row, column), count, values);
        store_vector(get_address<Destination>(params.destination, row, column), count, values);
    }
}

/* Within one dtype the bits are copied, which preserves integers and NaN payloads. */
template <typename Bits>
const void *get_copy_kernel()
{
    return (const void *)convert_kernel<Bits, Bits, Bits>;
}

const void *select_kernel(affine_dtype destination, affine_dtype source)
{
    if (destination == source) {
        const int64_t size = affine_get_size_bytes(source, 1);
        return size == 2   ? get_copy_kernel<uint16_t>()
               : size == 4 ? get_copy_kernel<uint32_t>()
                           : get_copy_kernel<uint64_t>();
    }
    return dispatch_dtype(destination, [&](auto destination_type) {
        return dispatch_dtype(source, [&](auto source_type) -> const void * {
            using Destination = decltype(destination_type);
            using Source = decltype(source_type);
            if constexpr (std::is_same_v<Destination, Source>)
                return nullptr;
            else
                return (const void *)convert_kernel<Destination, Source, Accumulator<Source>>;
        });
    });
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_load_conversion(affine_dtype destination, affine_dtype source)
{
    return affine_cuda_load_kernel(select_kernel(destination, source));
}

affine_status affine_cuda_convert(affine_device_state *device, const affine_batch *destination,
                                  const affine_batch *source)
{
    KernelParams params = {*destination, *source};
    affine_matrix &output = params.destination.matrix, &input = params.source.matrix;
    if (output.row_stride == output.columns && input.row_stride == input.columns) { /* Short rows then vectorize too. */
        output.columns = input.columns = input.rows * input.columns;
        output.rows = input.rows = 1;
    }
    params.row_vectors = affine_ceil_div(input.columns, vector_length);
    params.vector_count = source->count * input.rows * params.row_vectors;
    return launch_elementwise(device, select_kernel(output.dtype, input.dtype),
                              affine_min(affine_ceil_div(params.vector_count, threads), INT32_MAX), &params);
}

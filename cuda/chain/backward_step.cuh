/* The backward kernel's parameters, its sequence of steps, and what it loads for a step and for a new tile. */
#pragma once

#include "core/gradient_scale.h"
#include "cuda/chain/backward_tile.cuh"
#include "cuda/common/activation.cuh"
#include "cuda/common/predicated_access.cuh"

namespace affine::chain
{
namespace
{

constexpr int threads = backward_threads;
constexpr int max_tile_rows = 256, max_grad_y_vectors = 4; /* the latter per thread, in registers */

struct BackwardLayer : Layer {
    float *grad_weight, *grad_bias; /* each may be NULL */
    int first_item;                 /* items are numbered by layer, then output chunk, then input chunk */
};

/* Each of two stages holds a step's grad_z, x and weight, and the previous layer's z if any layer needs it. */
struct SmemLayout {
    int pitch, tile_bytes, weight_bytes, stage_bytes;
};

struct KernelParams {
    affine_matrix x, grad_y, grad_x;
    bool x_is_aligned, grad_y_is_aligned; /* grad_y's rows must also be whole vectors */
    bool accumulate;
    int count, item_count, tile_rows;
    SmemLayout smem;
    float4 *partials; /* [blocks][item_count][lane_vectors][warp_size] */
    unsigned *counter;
    BackwardLayer layers[max_layers];
};

/* Indexed by stage where they are written in every step. */
struct Maxima {
    BlockMaximum grad_y, grad_z[2], weight[2];
};

#if __CUDA_ARCH__ >= 800

template <typename T>
constexpr bool is_scaled = std::is_same_v<T, f16>;

struct Stage {
    SmemTile grad_z, x, weight, z;
};

__device__ __forceinline__ Stage get_stage(const SmemLayout &layout, int index)
{
    extern __shared__ __align__(16) char smem[];
    char *const grad_z = smem + index * layout.stage_bytes, *const x = grad_z + layout.tile_bytes;
    char *const weight = x + layout.tile_bytes, *const z = weight + layout.weight_bytes;
    return {{grad_z, layout.pitch}, {x, layout.pitch}, {weight, layout.pitch}, {z, layout.pitch}};
}

struct Step {
    int64_t first_row;
    int layer;
};

__device__ __forceinline__ Step get_next_step(const KernelParams &params, Step step)
{
    return step.layer > 0 ? Step{step.first_row, step.layer - 1}
                          : Step{step.first_row + gridDim.x * params.tile_rows, params.count - 1};
}

/* Returns 0 after the block's last step. */
__device__ __forceinline__ int count_rows(const KernelParams &params, Step step)
{
    return int(affine_max(affine_min(params.x.rows - step.first_row, params.tile_rows), 0));
}

/* Calls visit(tile, first element, row stride, is aligned) for the activations that the step reads. */
template <typename Visit>
__device__ __forceinline__ void for_each_activation(const KernelParams &params, Step step, const Stage &stage,
                                                    Visit visit)
{
    const BackwardLayer &layer = params.layers[step.layer];
    const bool is_first = step.layer == 0;
    const int64_t stride = is_first ? params.x.row_stride : get_saved_stride(layer.in),
                  offset = step.first_row * stride;
    visit(stage.x, (is_first ? static_cast<const uint16_t *>(params.x.data) : layer.saved_x) + offset, stride,
          !is_first || params.x_is_aligned);
    if (!is_first && params.layers[step.layer - 1].saved_z)
        visit(stage.z, params.layers[step.layer - 1].saved_z + offset, stride, true);
}

__device__ __forceinline__ bool needs_input_gradient(const KernelParams &params, Step step)
{
    return step.layer > 0 || params.grad_x.data;
}

/* `loader` is a thread's index counted from the first loader thread. */
__device__ __forceinline__ bool is_loader(int loader)
{
    return unsigned(loader) < loader_threads;
}

__device__ __forceinline__ void stage_step(const KernelParams &params, Step step, const Stage &stage, int loader)
{
    if (!is_loader(loader))
        return;
    const BackwardLayer &layer = params.layers[step.layer];
    const int rows = count_rows(params, step);
    for_each_activation(params, step, stage,
                        [&](SmemTile tile, const uint16_t *source, int64_t stride, bool is_aligned) {
                            tile.stage(loader, source, stride, rows, layer.in, is_aligned);
                        });
    if (rows > 0 && needs_input_gradient(params, step))
        stage.weight.stage(loader, layer.weight, layer.in, layer.out, layer.in, layer.in % 8 == 0);
    cp_async_commit_group();
}

/* One step's copies alone keep too few bytes in flight, so those of the step after it are prefetched to L2. */
__device__ __forceinline__ void prefetch_step(const KernelParams &params, Step step, int loader)
{
    const int rows = count_rows(params, step);
    const auto prefetch_rows = [&](const void *data, int64_t row_stride_bytes, int row_bytes) {
#pragma unroll 1
        for (int row = loader; row < rows; row += loader_threads)
#pragma unroll 1
            for (int offset = 0; offset < row_bytes; offset += 128)
                prefetch_l2(static_cast<const char *>(data) + row * row_stride_bytes + offset);
    };
    for_each_activation(params, step, {}, [&](SmemTile, const uint16_t *source, int64_t stride, bool) {
        prefetch_rows(source, 2 * stride, 2 * params.layers[step.layer].in);
    });
    const affine_matrix &grad_y = params.grad_y;
    if (step.layer == params.count - 1)
        prefetch_rows(affine_get_element_address(grad_y.data, grad_y.dtype, step.first_row * grad_y.row_stride),
                      affine_get_size_bytes(grad_y.dtype, grad_y.row_stride),
                      int(affine_get_size_bytes(grad_y.dtype, grad_y.columns)));
}

using Vector = AlignedArray<float, 8>;

/* Not inlined, or every unrolled use would contain a copy of each derivative. */
template <typename T>
__device__ __noinline__ Vector apply_any_derivative(affine_activation activation, AlignedArray<uint32_t, 4> z,
                                                    Vector gradient)
{
#pragma unroll
    for (int i = 0; i < 8; i++)
        gradient.data[i] = activation_backward(activation, upconvert<T>(z.data, i), gradient.data[i]);
    return gradient;
}

template <typename T, bool IsSmooth>
__device__ __forceinline__ Vector apply_derivative(const Layer &layer, AlignedArray<uint32_t, 4> z, Vector gradient)
{
    if constexpr (IsSmooth) {
        return apply_any_derivative<T>(affine_activation(layer.activation), z, gradient);
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++)
            gradient.data[i] = activation_backward(AFFINE_ACTIVATION_RELU, upconvert<T>(z.data, i), gradient.data[i]);
        return gradient;
    }
}

/* Loads this thread's vectors of the tile's grad_y, and zeros beyond its edges. */
template <typename T>
__device__ __forceinline__ void load_grad_y(const KernelParams &params, Step step, const VectorPartition &partition,
                                            Vector (&vectors)[max_grad_y_vectors])
{
    const affine_matrix &grad_y = params.grad_y;
    const int rows = count_rows(params, step), count = min(int(grad_y.columns) - partition.column, 8);
    const bool is_f32 = grad_y.dtype == AFFINE_F32;
    uint32_t words[max_grad_y_vectors][8] = {};
#pragma unroll
    for (int i = 0; i < max_grad_y_vectors; i++) {
        const int row = partition.first_row + i * partition.row_step;
        const int64_t offset = (step.first_row + row) * grad_y.row_stride + partition.column;
        const bool is_valid = row < rows && count > 0;
        if (params.grad_y_is_aligned) { /* No conversion here: it would wait for each load before the next is issued. */
            const uintptr_t address = reinterpret_cast<uintptr_t>(grad_y.data) + offset * (is_f32 ? 4 : 2);
            load_predicated<16>(words[i], address, is_valid);
            load_predicated<16>(words[i] + 4, address + 16, is_valid && is_f32);
        } else {
            load_output<T>(grad_y.data, grad_y.dtype, offset, is_valid ? count : 0,
                           reinterpret_cast<float(&)[8]>(words[i]));
        }
    }
    const bool is_packed = params.grad_y_is_aligned && !is_f32;
#pragma unroll
    for (int i = 0; i < 8 * max_grad_y_vectors; i++)
        vectors[i / 8].data[i % 8] =
            is_packed ? upconvert<T>(words[i / 8], i % 8) : upconvert<float>(words[i / 8], i % 8);
}

/* Turns the vectors of grad_y into the last layer's grad_z. */
template <typename T, bool IsSmooth>
__device__ __forceinline__ void apply_last_derivative(const KernelParams &params, Step step,
                                                      const VectorPartition &partition,
                                                      Vector (&vectors)[max_grad_y_vectors])
{
    const BackwardLayer &layer = params.layers[step.layer];
    const int count = layer.out - partition.column;
    AlignedArray<uint32_t, 4> z[max_grad_y_vectors] = {};
#pragma unroll
    for (int i = 0; i < max_grad_y_vectors; i++) {
        const int row = partition.first_row + i * partition.row_step;
        const uint16_t *const source =
            layer.saved_z + (step.first_row + row) * get_saved_stride(layer.out) + partition.column;
        load_predicated<16>(z[i].data, reinterpret_cast<uintptr_t>(source),
                            row < count_rows(params, step) && count > 0);
    }
#pragma unroll
    for (int i = 0; i < max_grad_y_vectors; i++) {
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            z[i].data[pair] &= get_pair_mask(count - 2 * pair);
        vectors[i] = apply_derivative<T, IsSmooth>(layer, z[i], vectors[i]);
    }
}

__device__ __forceinline__ float find_finite_maximum(const Vector (&vectors)[max_grad_y_vectors])
{
    const auto reduce = [&](auto update) {
        float maximum = 0;
#pragma unroll
        for (int i = 0; i < 8 * max_grad_y_vectors; i++)
            maximum = update(maximum, vectors[i / 8].data[i % 8]);
        return maximum;
    };
    const float maximum = reduce([](float a, float b) { return fmaxf(a, fabsf(b)); }); /* a third of the instructions */
    return maximum < INFINITY ? maximum : reduce([](float a, float b) { return affine_update_finite_maximum(a, b); });
}

/* Stores the last layer's grad_z for a new tile, and returns the exponent of its scale. */
template <typename T, bool IsSmooth>
__device__ __forceinline__ int begin_tile(const KernelParams &params, Step step, int stage_index, Maxima &maxima)
{
    const BackwardLayer &layer = params.layers[step.layer];
    const VectorPartition partition(layer.out, threadIdx.x, threads);
    const bool has_rows = partition.first_row < params.tile_rows; /* warp-uniform */
    Vector vectors[max_grad_y_vectors] = {};
    if (has_rows)
        load_grad_y<T>(params, step, partition, vectors);
    if (has_rows && layer.saved_z)
        apply_last_derivative<T, IsSmooth>(params, step, partition, vectors);
    int exponent = 0;
    if constexpr (is_scaled<T>) {
        float maximum = has_rows ? find_finite_maximum(vectors) : 0;
        maxima.grad_y.write(maximum);
        __syncthreads();
        maximum = maxima.grad_y.read();
        exponent = affine_select_scale_exponent(maximum, 0);
        maxima.grad_z[stage_index].write(maximum * affine_get_power_of_two(exponent));
    }
    if (!has_rows)
        return exponent;
    const SmemTile grad_z = get_stage(params.smem, stage_index).grad_z;
#pragma unroll
    for (int i = 0; i < max_grad_y_vectors; i++) {
        transform(vectors[i].data, [&](float value) { return value * affine_get_power_of_two(exponent); });
        if (const int row = partition.first_row + i * partition.row_step; partition.is_active && row < params.tile_rows)
            *reinterpret_cast<uint4 *>(grad_z.get_address(row, partition.column)) = pack_vector8<T>(vectors[i].data);
    }
    return exponent;
}

#endif

} // namespace
} // namespace affine::chain

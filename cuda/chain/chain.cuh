/* What the fused forward and backward kernels of a chain share. */
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/runtime.h"

namespace affine::chain
{

/* Widths are zero-padded to chunks of 32 features. */
constexpr int chunk = 32, max_chunks = 4, max_layers = 24;

__host__ __device__ constexpr int count_chunks(int features)
{
    return (features + chunk - 1) / chunk;
}

/* One layer, as a kernel parameter. */
struct Layer {
    const uint16_t *weight;
    uint16_t *saved_x, *saved_z; /* as in affine_training_buffers; saved_x is NULL in the first layer */
    uint8_t in, out, activation;
    bool is_frozen;
};

inline Layer make_layer(const affine_chain_params &params, int index)
{
    const affine_linear *layer = params.layers[index];
    const affine_training_buffers *buffers = params.buffers ? &params.buffers[index] : nullptr;
    return {static_cast<const uint16_t *>(affine_get_weight_matrix(layer).data),
            static_cast<uint16_t *>(buffers && index > 0 ? buffers->x.data : nullptr),
            static_cast<uint16_t *>(buffers ? buffers->preactivation.data : nullptr),
            uint8_t(layer->in_features),
            uint8_t(layer->out_features),
            uint8_t(layer->activation),
            affine_is_frozen(layer)};
}

inline bool has_aligned_rows(const affine_matrix &matrix)
{
    const affine_layout layout = affine_make_layout(matrix, 1);
    return affine_has_aligned_rows(&layout, 16);
}

/* The row stride of a saved activation. */
__device__ __forceinline__ int get_saved_stride(int features)
{
    return (features + 7) & ~7;
}

/* Loads up to 8 elements at any alignment, and zero-fills the rest. */
__device__ __forceinline__ uint4 load_vector8(const uint16_t *source, int count)
{
    AlignedArray<uint16_t, 8> vector;
    load_vector(source, min(count, 8), vector.data);
    return reinterpret_cast<const uint4 &>(vector);
}

template <typename T, bool FusesRelu = false>
__device__ __forceinline__ uint4 pack_vector8(const float (&values)[8])
{
    const auto pack_pair = [&](int i) {
        if constexpr (FusesRelu)
            return pack_relu<T>(values[i], values[i + 1]);
        else
            return pack<T>(values[i], values[i + 1]);
    };
    return {pack_pair(0), pack_pair(2), pack_pair(4), pack_pair(6)};
}

/* Keeps the first `count` elements of a packed pair. Padding must be cleared after each layer: an infinite input times
 * a zero padding weight is NaN, which would spread to the next layer's outputs. */
__device__ __forceinline__ uint32_t get_pair_mask(int count)
{
    return count > 1 ? ~0U : count > 0 ? 0xFFFFU : 0U;
}

/* Copies the elements of `matrix` from `offset`, at most 8 and possibly none, to shared memory, and zero-fills up to 8.
 * An aligned copy is asynchronous, so that a block's loads are all in flight together. */
__device__ __forceinline__ void stage_vector8(void *destination, const uint16_t *matrix, int64_t offset, int count,
                                              bool is_aligned)
{
    const uint16_t *const source = matrix + (count > 0 ? offset : 0);
    if (is_aligned)
        cp_async(cvta_to_shared(destination), source, 2 * min(max(count, 0), 8));
    else
        *static_cast<uint4 *>(destination) = load_vector8(source, count);
}

/* Has the block prefetch a contiguous range to L2. */
__device__ __forceinline__ void prefetch_range(const void *data, int bytes)
{
#pragma unroll 1
    for (int offset = threadIdx.x * 128; offset < bytes; offset += blockDim.x * 128)
        prefetch_l2(static_cast<const char *>(data) + offset);
}

/* A kernel instantiation, and its bit in affine_cuda_device.chain_kernels_ready. */
struct Instance {
    const void *function;
    int index;
};

/* Launches with programmatic dependent launch where the code has it. */
affine_status launch_instance(affine_device_state *device, Instance instance, affine_launch_config launch,
                              const void *argument);

/* Each requires layers that are ungated and at most max_chunks wide, and at most max_layers of them. */
bool supports_forward(const affine_chain_params &params, const affine_device_properties &properties);
affine_status run_forward(affine_device_state *device, const affine_chain_params &params);
bool supports_backward(const affine_chain_params &params, const affine_device_properties &properties);
affine_status run_backward(affine_device_state *device, const affine_chain_params &params);

constexpr int forward_instance_count = 8;

} // namespace affine::chain

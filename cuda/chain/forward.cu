/* Fused forward pass of a chain of f16 or bf16 layers up to 128 wide, in one launch.
 *
 * Bound   For large M, reading x and writing y: hidden activations stay in registers, and only a training pass also
 *         stores them. For small M, latency: x, the biases and all weights are loaded together, and frozen weights
 *         before the previous kernel ends.
 * Tiling  Each block copies all weights to shared memory once. Each warp then runs 32 rows at a time, or 16 for small
 *         M, through every layer, with no barrier.
 * Layout  Features are permuted so that one layer's accumulator layout is the next one's A operand layout. With g =
 *         lane / 4 and t = lane % 4, a lane holds features 8t to 8t + 7 of each chunk, for rows g, g + 8, g + 16 and
 *         g + 24: one 16-byte load of x, the A fragments of the chunk's two MMAs, and one 16-byte store of y. For that,
 *         column c of a chunk's 8-wide tile j is feature 8 (c / 2) + 2j + c % 2.
 * Order   Accumulates in f32, starting from the bias, and rounds to the layers' dtype after each activation.
 * Needs   sm_80; weights that fit in shared memory. */
#include "cuda/chain/chain.cuh"
#include "cuda/common/activation.cuh"

namespace affine::chain
{
namespace
{

constexpr int threads = 256;

/* The weights from one chunk of inputs to one of outputs: for each of 4 tiles, each lane's B fragments. */
using WeightChunk = uint4[4][32];

struct ForwardLayer : Layer {
    const void *bias;
    uint32_t smem_offset; /* of WeightChunk[output chunks][input chunks], followed by the f32 bias */
};

struct KernelParams {
    affine_matrix x, y;
    bool x_is_aligned; /* its rows allow 16-byte loads */
    int count;
    ForwardLayer layers[max_layers];
};

__host__ __device__ constexpr int get_weight_bytes(int in, int out)
{
    return count_chunks(out) * count_chunks(in) * int(sizeof(WeightChunk));
}

#if __CUDA_ARCH__ >= 800

constexpr int warps = threads / warp_size;

/* Each half of the block loads alternate output chunks. */
__device__ __forceinline__ void stage_weight(const ForwardLayer &layer, char *smem)
{
    const int in = layer.in, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, tile = threadIdx.x / 32 % 4;
#pragma unroll 1
    for (int c = threadIdx.x / 128; c < count_chunks(layer.out); c += threads / 128) {
        uint4 *const staged =
            reinterpret_cast<uint4 *>(smem + layer.smem_offset) + c * count_chunks(in) * 128 + threadIdx.x % 128;
        const int feature = c * chunk + g / 2 * 8 + 2 * tile + g % 2;
#pragma unroll 1
        for (int i = 0; i < count_chunks(in); i++) {
            const int k = i * chunk + 8 * t;
            stage_vector8(staged + 128 * i, layer.weight, feature * in + k, feature < layer.out ? in - k : 0,
                          in % 8 == 0);
        }
    }
}

/* Before the dependency wait, only a frozen weight may be read. Everything else is prefetched to L2. */
__device__ __forceinline__ void stage_frozen_weights(const KernelParams &params, char *smem)
{
#pragma unroll 1
    for (int i = 0; i < params.count; i++) {
        const ForwardLayer &layer = params.layers[i];
        if (layer.is_frozen)
            stage_weight(layer, smem);
        else
            prefetch_range(layer.weight, 2 * layer.in * layer.out);
        prefetch_range(layer.bias, layer.bias ? 2 * layer.out : 0);
    }
}

template <typename T>
__device__ __forceinline__ void stage_writable_parameters(const KernelParams &params, char *smem)
{
#pragma unroll 1
    for (int i = 0; i < params.count; i++)
        if (!params.layers[i].is_frozen)
            stage_weight(params.layers[i], smem);
    cp_async_commit_group();
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < params.count; i += warps) {
        const ForwardLayer &layer = params.layers[i];
        const int first = threadIdx.x % 32 * 4;
        float bias[4];
        load_vector(static_cast<const T *>(layer.bias) + first, layer.bias ? min(layer.out - first, 4) : 0, bias);
        if (first < count_chunks(layer.out) * chunk)
            store_vector(reinterpret_cast<float *>(smem + layer.smem_offset + get_weight_bytes(layer.in, layer.out)) +
                             first,
                         4, bias);
    }
    cp_async_wait_group<0>();
    __syncthreads();
}

/* A lane's part of one chunk: 8 features of each of its Rows rows, which are 8 apart. */
template <int Rows>
using Values = AlignedArray<float, 8>[Rows];
template <int Rows>
using Packed = uint4[Rows];

/* Not inlined, or each chunk of the unrolled layer would contain a copy of every activation. */
__device__ __noinline__ AlignedArray<float, 8> activate_noinline(affine_activation activation,
                                                                 AlignedArray<float, 8> values)
{
    activate(activation, values.data);
    return values;
}

template <typename T, int Chunks, int Rows>
__device__ __forceinline__ void multiply_chunk(const ForwardLayer &layer, const char *smem, int out_chunk,
                                               const Packed<Rows> (&inputs)[Chunks], Values<Rows> &values)
{
    const int lane = threadIdx.x % 32, in_chunks = count_chunks(layer.in);
    const char *const staged = smem + layer.smem_offset;
    const WeightChunk *const weights = reinterpret_cast<const WeightChunk *>(staged) + out_chunk * in_chunks;
    const AlignedArray<float, 8> bias = reinterpret_cast<const AlignedArray<float, 8> *>(
        staged + get_weight_bytes(layer.in, layer.out))[4 * out_chunk + lane % 4];
    float accumulators[Rows / 2][4][4];
#pragma unroll
    for (int i = 0; i < 8 * Rows; i++)
        accumulators[i / 16][i / 4 % 4][i % 4] = bias.data[i / 4 % 4 * 2 + i % 2];
#pragma unroll
    for (int c = 0; c < Chunks; c++) {
        if (c > 0 && c >= in_chunks)
            break;
#pragma unroll
        for (int tile = 0; tile < 4; tile++) {
            const uint4 b = weights[c][tile][lane];
#pragma unroll
            for (int half = 0; half < Rows / 2; half++) {
                const uint4 low = inputs[c][2 * half], high = inputs[c][2 * half + 1];
                mma_m16n8k16<T>(accumulators[half][tile], {low.x, high.x, low.y, high.y}, b.x, b.y);
                mma_m16n8k16<T>(accumulators[half][tile], {low.z, high.z, low.w, high.w}, b.z, b.w);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 8 * Rows; i++)
        values[i / 8].data[i % 8] = accumulators[i / 16][i % 8 / 2][i / 8 % 2 * 2 + i % 2];
}

template <int Rows>
__device__ __forceinline__ void activate_chunk(affine_activation activation, Values<Rows> &values)
{
    if (activation == AFFINE_ACTIVATION_RELU) {
#pragma unroll
        for (AlignedArray<float, 8> &row : values)
            activate(AFFINE_ACTIVATION_RELU, row.data);
    } else if (activation != AFFINE_ACTIVATION_NONE) {
#pragma unroll
        for (AlignedArray<float, 8> &row : values)
            row = activate_noinline(activation, row);
    }
}

template <typename T, bool FusesRelu, int Rows>
__device__ __forceinline__ void pack_chunk(const Values<Rows> &values, Packed<Rows> &packed)
{
#pragma unroll
    for (int r = 0; r < Rows; r++)
        packed[r] = pack_vector8<T, FusesRelu>(values[r].data);
}

/* A lane's first row, and its first feature in the current chunk. */
struct Position {
    int64_t row;
    int feature;
};

/* Stores a chunk of a saved activation, whose rows are padded to whole vectors. */
template <int Rows>
__device__ __forceinline__ void save_chunk(uint16_t *saved, int64_t row_count, int features, Position position,
                                           const Packed<Rows> &packed)
{
    const int stride = get_saved_stride(features);
    uint16_t *const destination = saved + position.row * stride + position.feature;
#pragma unroll
    for (int r = 0; r < Rows; r++)
        if (position.row + 8 * r < row_count && position.feature < features)
            *reinterpret_cast<uint4 *>(destination + 8 * r * stride) = packed[r];
}

template <typename T, int Rows>
__device__ __forceinline__ void save_and_activate(const Layer &layer, int64_t row_count, Position position,
                                                  Values<Rows> &values)
{
    if (layer.saved_z) {
        Packed<Rows> packed;
        pack_chunk<T, false>(values, packed);
        save_chunk(layer.saved_z, row_count, layer.out, position, packed);
    }
    activate_chunk(affine_activation(layer.activation), values);
}

/* Activates and rounds a hidden layer's chunk. cvt.relu fuses a ReLU into the rounding, which halves a layer's work. */
template <typename T, int Rows>
__device__ __forceinline__ void run_hidden_epilogue(const Layer &layer, int64_t row_count, Position position,
                                                    Values<Rows> &values, Packed<Rows> &packed)
{
    if (layer.activation == AFFINE_ACTIVATION_RELU) {
        pack_chunk<T, true>(values, packed);
    } else {
        save_and_activate<T>(layer, row_count, position, values);
        pack_chunk<T, false>(values, packed);
    }
    if (layer.out % chunk == 0)
        return;
    const int count = layer.out - position.feature;
#pragma unroll
    for (uint4 &row : packed)
        row = {row.x & get_pair_mask(count), row.y & get_pair_mask(count - 2), row.z & get_pair_mask(count - 4),
               row.w & get_pair_mask(count - 6)};
}

template <int Chunks, int Rows, typename Load>
__device__ __forceinline__ void load_rows(const affine_matrix &x, int64_t first_row, Packed<Rows> (&inputs)[Chunks],
                                          Load load)
{
    const int first_column = threadIdx.x % 4 * 8;
#pragma unroll
    for (int r = 0; r < Rows; r++) {
        const int64_t row = first_row + 8 * r;
        const int count = row < x.rows ? int(x.columns) - first_column : 0;
#pragma unroll
        for (int c = 0; c < Chunks; c++)
            inputs[c][r] = load(static_cast<const uint16_t *>(x.data) + row * x.row_stride + first_column + c * chunk,
                                count - c * chunk);
    }
}

template <int Chunks, int Rows>
__device__ __forceinline__ void load_inputs(const KernelParams &params, int64_t first_row,
                                            Packed<Rows> (&inputs)[Chunks])
{
    if (params.x_is_aligned)
        load_rows(params.x, first_row, inputs,
                  [](const uint16_t *source, int count) { return load_no_allocate(source, count > 0); });
    else
        load_rows(params.x, first_row, inputs,
                  [](const uint16_t *source, int count) { return load_vector8(source, count); });
}

template <typename T, int Chunks, int Rows>
__device__ __forceinline__ void run_layers(const KernelParams &params, const char *smem, int64_t first_row,
                                           Packed<Rows> (&inputs)[Chunks])
{
    const int first_feature = threadIdx.x % 4 * 8;
    const affine_matrix &y = params.y;
    Values<Rows> values;
#pragma unroll 1
    for (int i = 0; i < params.count - 1; i++) {
        const ForwardLayer &layer = params.layers[i];
        Packed<Rows> outputs[Chunks] = {};
#pragma unroll
        for (int c = 0; c < Chunks; c++) {
            if (c >= count_chunks(layer.out))
                break;
            const Position position = {first_row, c * chunk + first_feature};
            multiply_chunk<T>(layer, smem, c, inputs, values);
            run_hidden_epilogue<T>(layer, y.rows, position, values, outputs[c]);
            if (uint16_t *const saved = params.layers[i + 1].saved_x)
                save_chunk(saved, y.rows, layer.out, position, outputs[c]);
        }
        memcpy(inputs, outputs, sizeof outputs);
    }

    const ForwardLayer &last = params.layers[params.count - 1];
#pragma unroll 1
    for (int c = 0; c < count_chunks(last.out); c++) {
        const int column = c * chunk + first_feature;
        multiply_chunk<T>(last, smem, c, inputs, values);
        save_and_activate<T>(last, y.rows, {first_row, column}, values);
#pragma unroll
        for (int r = 0; r < Rows; r++)
            if (const int64_t row = first_row + 8 * r; row < y.rows)
                store_output<T>(y.data, y.dtype, row * y.row_stride + column, min(last.out - column, 8),
                                values[r].data);
    }
}

#endif

constexpr int get_blocks_per_sm(int chunks, int lane_rows)
{
    return chunks * lane_rows <= 8 ? 2 : 1;
}

template <typename T, int Chunks, int Rows, int BlocksPerSm = get_blocks_per_sm(Chunks, Rows)>
__global__ void __launch_bounds__(threads, BlocksPerSm) forward_kernel(const __grid_constant__ KernelParams params)
{
#if __CUDA_ARCH__ >= 800
    extern __shared__ __align__(16) char smem[];
    constexpr int warp_rows = 8 * Rows;
    const affine_matrix &x = params.x;
    const int lane = threadIdx.x % 32;
    /* Adjacent tiles go to different blocks, so that a small batch uses many SMs. first_row is per lane, but the loop
     * condition is warp-uniform. */
    const unsigned stride = gridDim.x * warps * warp_rows;
    int64_t first_row = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * warp_rows + lane / 4;
    const auto prefetch = [&](int64_t tile_row) {
        const int64_t row = tile_row + lane % Rows * 8;
        for (int column = 0; column < x.columns && row < x.rows; column += 64)
            prefetch_l2(static_cast<const T *>(x.data) + row * x.row_stride + column);
    };
    stage_frozen_weights(params, smem);
    prefetch(first_row);
    grid_dependency_wait();
    Packed<Rows> inputs[Chunks];
    load_inputs(params, first_row, inputs);
    stage_writable_parameters<T>(params, smem);
    if ((first_row & -warp_rows) >= x.rows)
        return;
    for (;;) {
        prefetch(first_row + stride);
        run_layers<T>(params, smem, first_row, inputs);
        first_row += stride;
        if ((first_row & -warp_rows) >= x.rows)
            return;
        load_inputs(params, first_row, inputs);
    }
#endif
}

int get_smem_bytes(const affine_linear &layer)
{
    const int in = int(layer.in_features), out = int(layer.out_features);
    return get_weight_bytes(in, out) + count_chunks(out) * chunk * int(sizeof(float));
}

template <typename T>
const void *select_function(bool is_wide, bool is_small_m)
{
    if (is_small_m)
        return is_wide ? (const void *)forward_kernel<T, max_chunks, 2> : (const void *)forward_kernel<T, 2, 2>;
    return is_wide ? (const void *)forward_kernel<T, max_chunks, 4> : (const void *)forward_kernel<T, 2, 4>;
}

} // namespace

bool supports_forward(const affine_chain_params &chain, const affine_device_properties &properties)
{
    int64_t smem_bytes = 0;
    for (int i = 0; i < chain.count; i++)
        smem_bytes += get_smem_bytes(*chain.layers[i]);
    return smem_bytes <= properties.shared_memory_bytes;
}

affine_status run_forward(affine_device_state *device, const affine_chain_params &chain)
{
    const affine_device_properties &properties = device->properties;
    KernelParams params = {
        chain.x, chain.y, has_aligned_rows(chain.x) && chain.x.columns % 8 == 0, int(chain.count), {}};
    affine_launch_config launch = {};
    int chunks = 0; /* of the widest input: the last layer's outputs are stored a chunk at a time */
    for (int i = 0; i < params.count; i++) {
        params.layers[i] = {make_layer(chain, i), affine_get_bias_matrix(chain.layers[i]).data, launch.smem_bytes};
        launch.smem_bytes += get_smem_bytes(*chain.layers[i]);
        chunks = max(chunks, count_chunks(params.layers[i].in));
    }
    /* While each of an SM's 4 schedulers has at most one busy warp, 16 rows per warp halve the latency of a layer. */
    const bool is_small_m = chain.x.rows <= 4 * 16 * properties.processor_count;
    const bool is_wide = chunks > 2, is_bf16 = chain.x.dtype == AFFINE_BF16;
    const int lane_rows = is_small_m ? 2 : 4;
    const bool has_room_for_two = !is_small_m && 2 * (launch.smem_bytes + 1024) <= properties.shared_memory_bytes;
    const int64_t resident = has_room_for_two ? get_blocks_per_sm(chunks, lane_rows) : 1;
    launch.blocks = affine_min(affine_ceil_div(chain.x.rows, 8 * lane_rows), resident * properties.processor_count);
    launch.threads = threads;
    const Instance instance = {(is_bf16 ? select_function<bf16> : select_function<f16>)(is_wide, is_small_m),
                               4 * is_bf16 + 2 * is_wide + is_small_m};
    return launch_instance(device, instance, launch, &params);
}

} // namespace affine::chain

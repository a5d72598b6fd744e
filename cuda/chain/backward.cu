/* Fused backward pass of a chain of f16 or bf16 layers up to 128 wide, in one launch.
 *
 * Bound   For large M, shared memory bandwidth, then reading the saved activations: the gradient stays on chip.
 * Tiling  Each block takes tiles of up to 256 rows through the layers, last to first. One layer of one tile is a step.
 *         A step has one barrier, and overlaps the copy of the next step's weight and activations. Its two products,
 *         grad_z^T x and grad_z weight, are cut into 32 x 32 items, which go to different warps where possible.
 * Order   A parameter gradient's item belongs to one warp, which sums it over the block's tiles: in registers if
 *         they suffice, and otherwise in the block's partials. The blocks then share the sum of the partials.
 * Range   An f16 gradient is stored times a power of two, chosen per step from a bound on its largest element, so it
 *         cannot overflow and does not underflow where the f32 parameter gradients would not.
 * Needs   sm_80. */
#include "cuda/chain/backward_step.cuh"
#include "cuda/common/reduce.cuh"

namespace affine::chain
{
namespace
{

/* A lane's part of an item: one vector for each MMA tile of grad_weight, then grad_bias at rows g, g + 8, ... */
constexpr int bias_vector = 8, lane_vectors = bias_vector + 1, item_vectors = lane_vectors * warp_size;
using ItemSums = float4[lane_vectors];

#if __CUDA_ARCH__ >= 800

constexpr int warps = backward_warps;

/* Returns an item's first column in x and its first row in y, without the cost of a division. */
__device__ __forceinline__ int2 get_item_origin(int item, int column_chunks)
{
    static_assert(max_chunks == 4 && max_tile_rows / chunk * max_chunks <= 128, "item * 86 / 256 is then item / 3");
    const int row = column_chunks == 3 ? item * 86 >> 8 : item >> column_chunks / 2;
    return {(item - row * column_chunks) * chunk, row * chunk};
}

/* Returns the largest magnitude among the vectors that this thread staged, so it needs no barrier. */
__device__ __forceinline__ float find_weight_maximum(const BackwardLayer &layer, SmemTile weight, int loader)
{
    const VectorPartition partition(layer.in, loader, loader_threads);
    PackedMaximum maximum;
    partition.for_each_row(layer.out, [&](int row) {
        const uint4 words = *reinterpret_cast<const uint4 *>(weight.get_address(row, partition.column));
        for (const uint32_t word : {words.x, words.y, words.z, words.w})
            maximum.update(word);
    });
    return maximum.get_value();
}

/* If this warp has an item of the step's parameter gradients, adds `scale` times the tile's product to its sums. */
template <typename T, bool IsSmooth>
__device__ __forceinline__ void accumulate_parameter_gradients(const KernelParams &params, Step step,
                                                               const Stage &stage, int item, float scale,
                                                               ItemSums &sums)
{
    const BackwardLayer &layer = params.layers[step.layer];
    const int in_chunks = count_chunks(layer.in);
    if (item >= in_chunks * count_chunks(layer.out))
        return;
    float4 *const partials = params.partials +
                             (blockIdx.x * params.item_count + layer.first_item + item) * item_vectors +
                             threadIdx.x % warp_size;
    const int stride = gridDim.x * params.tile_rows;
    const bool is_resident = !IsSmooth && params.item_count <= warps;
    if (!is_resident) {
#pragma unroll
        for (int i = 0; i < lane_vectors; i++)
            sums[i] = step.first_row < stride ? float4{} : __ldcg(partials + i * warp_size);
    }
    /* Each tile starts from zero, because tensor cores truncate their accumulators. */
    const int2 origin = get_item_origin(item, in_chunks);
    WarpProduct product;
    product.multiply<T, true>(stage.grad_z, origin.y, stage.x, origin.x, count_chunks(count_rows(params, step)) * chunk,
                              origin.x == 0);
    const float row_sums[] = {product.row_sums[0][0], product.row_sums[0][2], product.row_sums[1][0],
                              product.row_sums[1][2]};
#pragma unroll
    for (int i = 0; i < lane_vectors; i++) {
        const float *const terms = i == bias_vector ? row_sums : product.tiles[i / 4 % 2][i % 4];
        sums[i] = {fmaf(terms[0], scale, sums[i].x), fmaf(terms[1], scale, sums[i].y), fmaf(terms[2], scale, sums[i].z),
                   fmaf(terms[3], scale, sums[i].w)};
    }
    if (!is_resident || step.first_row + stride >= params.x.rows) {
#pragma unroll
        for (int i = 0; i < lane_vectors; i++)
            __stcg(partials + i * warp_size, sums[i]);
    }
}

/* A lane's part of a 16 x 16 block at (row, column) of a tile: 4 pairs, in the order of ldmatrix_x4. */
struct Fragment {
    Vector values;
    int row, column;

    __device__ int get_pair_row(int pair) const
    {
        return row + pair % 2 * 8 + threadIdx.x % warp_size / 4;
    }

    __device__ int get_pair_column(int pair) const
    {
        return column + pair / 2 * 8 + threadIdx.x % 4 * 2;
    }
};

template <typename T>
__device__ __forceinline__ void store_grad_x(const KernelParams &params, Step step, const Fragment &fragment)
{
    const affine_matrix &grad_x = params.grad_x;
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        const int64_t row = step.first_row + fragment.get_pair_row(pair);
        const int column = fragment.get_pair_column(pair);
        const float values[] = {fragment.values.data[2 * pair], fragment.values.data[2 * pair + 1]};
        if (row < grad_x.rows)
            store_vector(static_cast<T *>(grad_x.data) + row * grad_x.row_stride + column,
                         min(int(grad_x.columns) - column, 2), values);
    }
}

/* Multiplies by the previous layer's derivative, and stores that layer's grad_z with zeros in the padding. */
template <typename T, bool IsSmooth>
__device__ __forceinline__ void store_grad_z(const KernelParams &params, Step step, const Stage &stage, SmemTile grad_z,
                                             Fragment fragment, PackedMaximum &maximum)
{
    using Pair = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>;
    const BackwardLayer &previous = params.layers[step.layer - 1];
    AlignedArray<uint32_t, 4> z;
    uint32_t masks[4];
    if (previous.activation == AFFINE_ACTIVATION_RELU) { /* x is zero in the padding. */
        ldmatrix_x4<false>(z.data, stage.x.get_fragment_address(fragment.row, fragment.column));
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            masks[pair] = __hgtu2_mask(reinterpret_cast<const Pair &>(z.data[pair]), Pair(T(0.0F), T(0.0F)));
    } else {
        if (IsSmooth && previous.saved_z) {
            ldmatrix_x4<false>(z.data, stage.z.get_fragment_address(fragment.row, fragment.column));
            fragment.values = apply_derivative<T, IsSmooth>(previous, z, fragment.values);
        }
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            masks[pair] = fragment.get_pair_row(pair) < count_rows(params, step)
                              ? get_pair_mask(previous.out - fragment.get_pair_column(pair))
                              : 0;
    }
#pragma unroll
    for (int pair = 0; pair < 4; pair++) {
        const uint32_t word = pack<T>(fragment.values.data[2 * pair], fragment.values.data[2 * pair + 1]) & masks[pair];
        *reinterpret_cast<uint32_t *>(grad_z.get_address(fragment.get_pair_row(pair), fragment.get_pair_column(pair))) =
            word;
        if constexpr (is_scaled<T>)
            maximum.update(word);
    }
}

/* Computes `scale` times grad_z weight, and returns the largest magnitude that this thread stored in `next_grad_z`.
 * `slot` is this warp's index, counted from the one with the step's first item of the parameter gradients. */
template <typename T, bool IsSmooth>
__device__ __forceinline__ float propagate_gradient(const KernelParams &params, Step step, const Stage &stage,
                                                    SmemTile next_grad_z, int slot, float scale)
{
    const BackwardLayer &layer = params.layers[step.layer];
    const int in_chunks = count_chunks(layer.in), out_chunks = count_chunks(layer.out);
    const int busy_warps = in_chunks * out_chunks, idle_warps = busy_warps <= warps / 2 ? warps - busy_warps : warps;
    const int rank = (slot - busy_warps) & (warps - 1);
    const int item_count = rank < idle_warps ? count_chunks(count_rows(params, step)) * in_chunks : 0;
    PackedMaximum maximum;
#pragma unroll 1
    for (int item = rank; item < item_count; item += idle_warps) {
        const auto [column, row] = get_item_origin(item, in_chunks);
        WarpProduct product;
        product.multiply<T, false>(stage.grad_z, row, stage.weight, column, out_chunks * chunk, false);
        Fragment fragments[4];
#pragma unroll
        for (int f = 0; f < 4; f++) {
            fragments[f] = {{}, row + f / 2 * 16, column + f % 2 * 16};
#pragma unroll
            for (int i = 0; i < 8; i++)
                fragments[f].values.data[i] = scale * product.tiles[f / 2][f % 2 * 2 + i / 4][i % 4];
        }
        if (step.layer == 0) {
#pragma unroll
            for (const Fragment &fragment : fragments)
                store_grad_x<T>(params, step, fragment);
        } else {
#pragma unroll
            for (const Fragment &fragment : fragments)
                store_grad_z<T, IsSmooth>(params, step, stage, next_grad_z, fragment, maximum);
        }
    }
    return maximum.get_value();
}

/* Writes the sum of the partials' vectors at `index` to the gradients. */
__device__ __forceinline__ void store_parameter_gradients(const KernelParams &params, int index, const float (&sums)[4])
{
    const int item = index / item_vectors, vector = index % item_vectors / warp_size, lane = index % warp_size;
    const BackwardLayer *layer = &params.layers[params.count - 1];
    while (layer->first_item > item)
        layer--;
    const int in_chunks = count_chunks(layer->in),
              first_row = (item - layer->first_item) / in_chunks * chunk + lane / 4;
    const int first_column = (item - layer->first_item) % in_chunks * chunk + lane % 4 * 2;
    const auto store = [&](float &gradient, float sum) { gradient = params.accumulate ? gradient + sum : sum; };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int row = first_row + vector / 4 * 16 + i / 2 * 8, column = first_column + vector % 4 * 8 + i % 2;
        if (vector < bias_vector && layer->grad_weight && row < layer->out && column < layer->in)
            store(layer->grad_weight[row * layer->in + column], sums[i]);
        if (vector == bias_vector && layer->grad_bias && first_column == 0 && first_row + 8 * i < layer->out)
            store(layer->grad_bias[first_row + 8 * i], sums[i]);
    }
}

#endif

/* IsSmooth: some activation is neither ReLU nor none. Its derivative needs the registers of the resident sums. */
template <typename T, bool IsSmooth>
__global__ void __launch_bounds__(threads) backward_kernel(const __grid_constant__ KernelParams params)
{
#if __CUDA_ARCH__ >= 800
    __shared__ Maxima maxima;
    __shared__ GridRendezvous rendezvous;
    grid_dependency_wait();
    rendezvous.start(params.counter);
    Step step = {int64_t(blockIdx.x) * params.tile_rows, params.count - 1};
    int loader = threadIdx.x - threads / 2;
    stage_step(params, step, get_stage(params.smem, 0), loader);
    ItemSums sums = {};
    int exponent = 0; /* the stage's grad_z is the gradient times 2^exponent */
    for (int index = 0; step.first_row < params.x.rows; index ^= 1) {
        const BackwardLayer &layer = params.layers[step.layer];
        const Stage stage = get_stage(params.smem, index), next_stage = get_stage(params.smem, index ^ 1);
        const Step next_step = get_next_step(params, step);
        if (step.layer == params.count - 1)
            exponent = begin_tile<T, IsSmooth>(params, step, index, maxima);
        cp_async_wait_group<0>();
        const bool rescales = is_scaled<T> && step.layer > 0;
        if (rescales)
            maxima.weight[index].write(is_loader(loader) ? find_weight_maximum(layer, stage.weight, loader) : 0);
        __syncthreads();

        /* The last slots have the fewest items, so they load and prefetch. */
        const int slot = (threadIdx.x / warp_size - layer.first_item) % warps;
        loader = slot * warp_size + threadIdx.x % warp_size - (threads - loader_threads);
        stage_step(params, next_step, next_stage, loader);
        if (is_loader(loader + loader_threads))
            prefetch_step(params, get_next_step(params, next_step), loader + loader_threads);
        accumulate_parameter_gradients<T, IsSmooth>(params, step, stage, slot, affine_get_power_of_two(-exponent),
                                                    sums);
        /* The bound leaves a factor of 2 for the derivative, which is at most 1.13. */
        const int next_exponent =
            rescales ? affine_select_scale_exponent(
                           maxima.grad_z[index].read() * maxima.weight[index].read() * layer.out, exponent)
                     : 0;
        if (needs_input_gradient(params, step)) {
            const float maximum = propagate_gradient<T, IsSmooth>(params, step, stage, next_stage.grad_z, slot,
                                                                  affine_get_power_of_two(next_exponent - exponent));
            if (rescales)
                maxima.grad_z[index ^ 1].write(maximum);
        }
        exponent = next_exponent;
        step = next_step;
    }
    reduce_partials<threads>(
        rendezvous.join(params.counter), params.partials, params.item_count * item_vectors,
        [&](int index, const float(&total)[4]) { store_parameter_gradients(params, index, total); });
#endif
}

SmemLayout make_smem_layout(const affine_chain_params &chain, int tile_rows)
{
    int in_chunks = 0, out_chunks = 0, tile_count = 2;
    for (int i = 0; i < chain.count; i++) {
        in_chunks = max(in_chunks, count_chunks(int(chain.layers[i]->in_features)));
        out_chunks = max(out_chunks, count_chunks(int(chain.layers[i]->out_features)));
        if (i + 1 < chain.count && chain.buffers[i].preactivation.data)
            tile_count = 3;
    }
    const int pitch = 2 * chunk * max(in_chunks, out_chunks) + 16;
    const int tile_bytes = tile_rows * pitch, weight_bytes = out_chunks * chunk * pitch;
    return {pitch, tile_bytes, weight_bytes, tile_count * tile_bytes + weight_bytes};
}

/* Returns a multiple of 32, which is 0 if no tile fits in shared memory. */
int get_max_tile_rows(const affine_chain_params &chain, const affine_device_properties &properties)
{
    constexpr int static_bytes = 1024; /* an upper bound */
    int rows = min(max_tile_rows,
                   max_grad_y_vectors * threads >> VectorPartition::get_log2_threads_per_row(int(chain.y.columns)));
    while (rows > 0 && 2 * make_smem_layout(chain, rows).stage_bytes + static_bytes > properties.shared_memory_bytes)
        rows -= chunk;
    return rows;
}

/* Divides the rows evenly among the fewest waves of tiles. For small M, a tile's time grows with its rows, and the
 * reduction's with the block count. The two balance near sqrt(M) rows. */
int select_tile_rows(int64_t rows, int max_rows, int64_t max_blocks)
{
    const int64_t waves = affine_ceil_div(rows, max_blocks * max_rows);
    const int64_t tile_rows = affine_max(affine_ceil_div(rows, waves * max_blocks), int64_t(sqrt(double(rows))));
    return int(affine_min(affine_round_up(tile_rows, chunk), max_rows));
}

template <typename T>
const void *select_function(bool is_smooth)
{
    return is_smooth ? (const void *)backward_kernel<T, true> : (const void *)backward_kernel<T, false>;
}

} // namespace

bool supports_backward(const affine_chain_params &chain, const affine_device_properties &properties)
{
    return get_max_tile_rows(chain, properties) > 0;
}

affine_status run_backward(affine_device_state *device, const affine_chain_params &chain)
{
    const int64_t max_blocks = min(device->properties.processor_count, GridRendezvous::max_blocks);
    KernelParams params = {chain.x,
                           chain.y,
                           chain.grad_x,
                           has_aligned_rows(chain.x),
                           has_aligned_rows(chain.y) && chain.y.columns % 8 == 0,
                           chain.accumulate,
                           int(chain.count)};
    params.tile_rows = select_tile_rows(chain.x.rows, get_max_tile_rows(chain, device->properties), max_blocks);
    params.smem = make_smem_layout(chain, params.tile_rows);
    bool is_smooth = false;
    for (int i = 0; i < params.count; i++) {
        const affine_activation activation = chain.layers[i]->activation;
        is_smooth |= activation != AFFINE_ACTIVATION_NONE && activation != AFFINE_ACTIVATION_RELU;
        params.layers[i] = {make_layer(chain, i), static_cast<float *>(chain.buffers[i].grad_weight.data),
                            static_cast<float *>(chain.buffers[i].grad_bias.data), params.item_count};
        params.item_count += count_chunks(params.layers[i].in) * count_chunks(params.layers[i].out);
    }
    affine_launch_config launch = {};
    launch.blocks = affine_min(affine_ceil_div(chain.x.rows, params.tile_rows), max_blocks);
    launch.threads = threads;
    launch.smem_bytes = 2 * params.smem.stage_bytes;
    AFFINE_TRY(affine_workspace_reserve(device, &device->workspace,
                                        launch.blocks * params.item_count * item_vectors * sizeof(float4)));
    params.partials = static_cast<float4 *>(device->workspace.memory);
    params.counter = affine_get_cuda_device(device)->arrival_counters;
    const bool is_bf16 = chain.x.dtype == AFFINE_BF16;
    const Instance instance = {(is_bf16 ? select_function<bf16> : select_function<f16>)(is_smooth),
                               forward_instance_count + 2 * is_bf16 + is_smooth};
    return launch_instance(device, instance, launch, &params);
}

} // namespace affine::chain

/* The first kernel of 3xFP16 emulation: splits each f32 row of x and w into f16 hi and lo parts, 23 bits in total.
 *
 * Scale   Each row is multiplied by the even power of two that puts its maximum magnitude in [2^13, 2^15).
 * Layout  hi = f16(v) and lo = f16(2^11 (v - hi)), interleaved in blocks of 16 elements and always K-major. Each 32
 *         elements of K are permuted into load order, identically for x and w.
 * Guard   A scaled element below 2^-13 loses bits, and adds up to about 2^-20 to an accumulator's error. A row with n
 *         of them has min_magnitude = 16 sqrt(n), which limits the relative error to about sqrt(K) 2^-24. It is -Inf
 *         for a zero row, which always passes, and NaN for a row with Inf or NaN, which never does.
 * Bound   Memory bandwidth. A block reads its rows twice, the second time from cache. If that gives too few blocks, as
 *         is usual for a transposed operand, several blocks share a row and the two reads are separate launches. */
#include "cuda/common/predicated_access.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/gemm/f32/guard.cuh"

#if __CUDA_ARCH__ < 800
#pragma nv_diag_suppress declared_but_not_referenced /* The kernel is empty here. */
#endif

namespace affine
{
namespace
{

constexpr int threads = 256, per_thread = 8, lanes_per_k_block = AFFINE_HI_LO_BLOCK_K / per_thread,
              max_rows = threads / lanes_per_k_block;
/* Per input, when blocks share rows. Each block has one partial per row, and may need an arrival counter. */
constexpr int max_blocks = AFFINE_CUDA_COUNTER_COUNT / AFFINE_INPUT_COUNT;
static_assert(AFFINE_INPUT_COUNT * max_blocks * max_rows * sizeof(unsigned) <= AFFINE_HI_LO_PARTIAL_BYTES);
static_assert(AFFINE_GUARD_ROWS % max_rows == 0 && AFFINE_FRAGMENT_N % max_rows == 0, "a block stays in one group");

/* The partition of one input. A block processes threads / lanes rows, over one of `segments` ranges of K. */
struct SplitPartition {
    int lanes, segments, segment_length;
    unsigned blocks;
};

struct KernelParams : GemmParams {
    SplitPartition partitions[AFFINE_INPUT_COUNT];
    bool has_scales; /* true in the second launch */
};

/* One thread's part of the hi/lo split of a row. */
class RowSplitter
{
    const KernelParams &params;
    const affine_input_id input_id;
    const SplitPartition &partition;
    const int row_in_block, lane; /* lane is the thread's index within the row */
    int block, segment, first, end;
    const float *source = nullptr; /* null for a padding row, which has only a scale */
    int64_t k_stride;
    bool is_vectorized;
    f16 *hi_lo;

    /* Four adjacent lanes read 32 elements of K, in two vector loads that each cover full sectors. */
    __device__ void read(int k, float (&values)[per_thread]) const
    {
#pragma unroll
        for (int offset = 0; offset < per_thread; offset += 4) {
            const int first_k = k + offset * lanes_per_k_block + lane % lanes_per_k_block * 4;
            AlignedArray<float, 4> vector;
            if (is_vectorized && first_k + 4 <= end) {
                vector = reinterpret_cast<const AlignedArray<float, 4> &>(source[first_k]);
            } else {
#pragma unroll
                for (int i = 0; i < 4; i++)
                    vector.data[i] = first_k + i < end ? source[(first_k + i) * k_stride] : 0;
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[offset + i] = vector.data[i];
        }
    }

    template <typename Visit>
    __device__ void for_each_step(Visit visit) const
    {
        for (int k = first + lane / lanes_per_k_block * AFFINE_HI_LO_BLOCK_K; source && k < end;
             k += partition.lanes * per_thread) {
            float values[per_thread];
            read(k, values);
            visit(k, values);
        }
    }

    template <typename Combine>
    __device__ unsigned reduce_lanes(unsigned value, Combine combine) const
    {
        __shared__ unsigned warp_values[threads / warp_size];
        for (int distance = 1; distance < min(partition.lanes, warp_size); distance *= 2)
            value = combine(value, __shfl_xor_sync(full_mask, value, distance));
        if (partition.lanes <= warp_size)
            return value;
        __syncthreads();
        if (get_lane_index() == 0)
            warp_values[threadIdx.x / warp_size] = value;
        __syncthreads();
        value = 0;
        for (const unsigned other : warp_values)
            value = combine(value, other);
        return value;
    }

  public:
    affine_scale *scale;

    __device__ RowSplitter(const KernelParams &gemm_params, affine_input_id id, unsigned index)
        : params(gemm_params), input_id(id), partition(params.partitions[input_id]),
          row_in_block(int(threadIdx.x / partition.lanes)), lane(int(threadIdx.x % partition.lanes))
    {
        const affine_problem &problem = params.problem;
        const bool is_x = input_id == AFFINE_INPUT_X, transposed = is_x ? problem.x_transposed : problem.w_transposed;
        const affine_layout &layout = is_x ? problem.x : problem.w;
        const unsigned rows = threads / partition.lanes,
                       blocks_per_group = affine_get_scale_count(&params.gemm, input_id) / rows;
        const unsigned blocks_per_segment = partition.blocks / partition.segments;
        block = int(index % blocks_per_segment);
        segment = int(index / blocks_per_segment);
        first = segment * partition.segment_length;
        end = min(first + partition.segment_length, int(problem.k));

        const int group = int(block / blocks_per_group), slot = int(block % blocks_per_group * rows) + row_in_block;
        const int row = !is_x ? affine_get_fragment_weight_row(&problem, slot) : slot < int(problem.m) ? slot : -1;
        scale = get_scales(params, input_id, group) + slot;
        k_stride = transposed ? layout.row_stride : 1;
        is_vectorized = !transposed && affine_has_aligned_rows(&layout, 16);
        if (row >= 0)
            source = static_cast<const float *>(affine_get_source_operand(&params.operands, input_id)) +
                     affine_get_offset(&layout, group, transposed ? 0 : row, transposed ? row : 0);
        const affine_input &input = params.gemm.inputs[input_id];
        hi_lo =
            static_cast<f16 *>(const_cast<void *>(affine_get_input_data(&params.gemm, &params.operands, input_id))) +
            affine_get_offset(&input.layout, group, row, 0);
    }

    __device__ bool is_leader() const
    {
        return lane == 0;
    }

    /* Reduces `value` over the row. If several blocks share the row, returns true only in the last to arrive. */
    template <typename Combine>
    __device__ bool reduce(unsigned &value, Combine combine) const
    {
        value = reduce_lanes(value, combine);
        if (partition.segments == 1)
            return true;
        const int rows = threads / partition.lanes;
        unsigned *partial = params.get_workspace<unsigned>(params.gemm.row_partials_offset) +
                            input_id * max_blocks * max_rows + block * partition.segments * rows + row_in_block;
        if (is_leader())
            partial[segment * rows] = value;
        if (!arrive_and_test_last(params.arrival_counters + input_id * max_blocks + block, partition.segments))
            return false;
        value = 0;
#pragma unroll 8
        for (int other = lane; other < partition.segments; other += partition.lanes)
            value = combine(value, __ldcg(partial + other * rows));
        value = reduce_lanes(value, combine);
        return true;
    }

    /* The maximum magnitude as bits: an integer comparison ranks NaN highest, while fmaxf would drop it. */
    __device__ unsigned compute_amax() const
    {
        unsigned bits = 0;
        for_each_step([&](int, const float(&values)[per_thread]) {
            for (const float value : values)
                bits = max(bits, __float_as_uint(value) & INT32_MAX);
        });
        return bits;
    }

    /* Writes the hi and lo parts, and returns the number of elements that lose bits. */
    __device__ unsigned split(float sqrt_scale) const
    {
        const float inverse = __frcp_rn(sqrt_scale);
        unsigned underflow_count = 0;
        for_each_step([&](int k, float(&values)[per_thread]) {
#pragma unroll
            for (float &value : values) {
                const float scaled = value * inverse * inverse;
                underflow_count += value != 0 && fabsf(scaled) < 0x1p-13F;
                value = scaled;
            }
            uint32_t high[per_thread / 2], low[per_thread / 2];
#pragma unroll
            for (int i = 0; i < per_thread; i += 2) {
                high[i / 2] = pack<f16>(values[i], values[i + 1]);
                low[i / 2] = pack<f16>((values[i] - upconvert<f16>(high, i)) * lo_scale,
                                       (values[i + 1] - upconvert<f16>(high, i + 1)) * lo_scale);
            }
            uint4 *destination = reinterpret_cast<uint4 *>(hi_lo + 2 * k) + lane % lanes_per_k_block / 2 * 4 + lane % 2;
            destination[0] = {high[0], high[1], high[2], high[3]};
            destination[2] = {low[0], low[1], low[2], low[3]};
        });
        return underflow_count;
    }
};

/* min_magnitude does not yet include the underflow term. */
__device__ affine_scale compute_scale(unsigned amax_bits)
{
    const float amax = __uint_as_float(amax_bits);
    if (amax == 0 || !isfinite(amax))
        return {1, amax == 0 ? -INFINITY : NAN};
    return {ldexpf(1, (ilogbf(amax) - 13) >> 1), 0};
}

__global__ void __launch_bounds__(threads) split_hi_lo_kernel(const __grid_constant__ KernelParams params)
{
#if __CUDA_ARCH__ >= 800
    const unsigned x_blocks = params.partitions[AFFINE_INPUT_X].blocks;
    const affine_input_id input_id = blockIdx.x < x_blocks ? AFFINE_INPUT_X : AFFINE_INPUT_W;
    const RowSplitter row(params, input_id, blockIdx.x < x_blocks ? blockIdx.x : blockIdx.x - x_blocks);
    grid_dependency_wait();
    affine_scale scale;
    if (params.has_scales) {
        scale = *row.scale;
    } else {
        unsigned amax = row.compute_amax();
        if (!row.reduce(amax, [](unsigned a, unsigned b) { return max(a, b); }))
            return;
        scale = compute_scale(amax);
    }
    if (params.has_scales || params.partitions[input_id].segments == 1) {
        unsigned underflow_count = row.split(scale.sqrt_scale);
        if (!row.reduce(underflow_count, [](unsigned a, unsigned b) { return a + b; }))
            return;
        scale.min_magnitude += 16 * sqrtf(float(underflow_count));
    }
    if (row.is_leader())
        *row.scale = scale;
#endif
}

/* Rows are divided into segments until there are about `requested_blocks`. */
SplitPartition make_partition(const affine_problem &problem, const affine_gemm &gemm, affine_input_id input_id,
                              int requested_blocks)
{
    const int64_t rows = affine_get_scale_count(&gemm, input_id);
    const bool transposed = input_id == AFFINE_INPUT_X ? problem.x_transposed : problem.w_transposed;
    /* Minimum iterations per thread in a segment, and maximum partials that the last block reduces. */
    constexpr int64_t min_steps = 8, max_segments = 512;
    SplitPartition partition;
    partition.lanes = transposed ? lanes_per_k_block : problem.k <= 4 * warp_size * per_thread ? warp_size : threads;
    const int64_t blocks = problem.groups * rows / (threads / partition.lanes), step = partition.lanes * per_thread;
    const int64_t requested = affine_min(affine_min(requested_blocks, max_blocks) / blocks, max_segments);
    partition.segment_length =
        int(step * affine_max(affine_ceil_div(affine_ceil_div(problem.k, step), affine_max(requested, 1)), min_steps));
    partition.segments = int(affine_ceil_div(problem.k, partition.segment_length));
    partition.blocks = unsigned(blocks * partition.segments);
    return partition;
}

affine_status launch_split(affine_device_state *device, const KernelParams &params)
{
    affine_launch_config launch = {};
    launch.function = (const void *)split_hi_lo_kernel;
    launch.blocks = int64_t(params.partitions[AFFINE_INPUT_X].blocks) + params.partitions[AFFINE_INPUT_W].blocks;
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return launch.blocks > 0 ? affine_cuda_launch(device, &launch, &params) : AFFINE_OK;
}

} // namespace
} // namespace affine

using namespace affine;

const void *affine_get_split_hi_lo_kernel(void)
{
    return (const void *)split_hi_lo_kernel;
}

affine_status affine_gemm_split_hi_lo(affine_device_state *device, const affine_problem *problem,
                                      const affine_operands *operands, const affine_gemm *gemm)
{
    KernelParams params = {{{*problem, *operands}, *gemm, affine_get_cuda_device(device)->arrival_counters}};
    for (const affine_input_id input_id : {AFFINE_INPUT_X, AFFINE_INPUT_W})
        if (!gemm->inputs[input_id].is_packed)
            params.partitions[input_id] =
                make_partition(*problem, *gemm, input_id, 12 * device->properties.processor_count);
    AFFINE_TRY(launch_split(device, params));
    params.has_scales = true;
    for (SplitPartition &partition : params.partitions)
        partition.blocks = partition.segments > 1 ? partition.blocks : 0;
    return launch_split(device, params);
}

/* With one segment per row, which needs no workspace. */
affine_status affine_gemm_pack_hi_lo(affine_device_state *device, const affine_plan *plan,
                                     const affine_operands *operands)
{
    KernelParams params = {{{plan->problem, *operands}, AFFINE_STATE(const affine_gemm_state, plan)->gemm}};
    params.partitions[AFFINE_INPUT_W] = make_partition(plan->problem, params.gemm, AFFINE_INPUT_W, 1);
    return launch_split(device, params);
}

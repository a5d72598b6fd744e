/* One step of SGD or AdamW on a group of parameters, in one launch.
 *
 * Bound  Memory bandwidth. A thread updates four adjacent elements of the optimizer state at a time, and finds their
 *        parameter by binary search in the segment table.
 * Count  Every block reads the step count before it increments the arrival counter; the last block increments the
 *        count. */
#include "cuda/common/ptx.cuh"
#include "cuda/common/split_k.cuh"
#include "cuda/common/vector_access.cuh"
#include "cuda/kernel_table.h"
#include "cuda/runtime.h"

namespace affine
{
namespace
{

constexpr int threads = 256, vector_length = 4;
static_assert(AFFINE_SEGMENT_ALIGNMENT % vector_length == 0, "a vector lies within one segment");

struct KernelParams {
    affine_step_params step;
    unsigned *arrival_counter;
};

/* The step's scalars, computed in f64 as in PyTorch. */
template <typename S>
struct StepScalars {
    S step_size, weight_decay, decay_factor; /* weight_decay is for SGD, decay_factor for AdamW */
    S momentum, one_minus_beta1, beta2, one_minus_beta2, epsilon, sqrt_bias_correction2, clip_factor;
};

/* By squaring: a few multiplications, where the latency of pow would be most of a small step. */
__device__ double raise_to_power(double base, int64_t exponent)
{
    double power = 1;
    for (; exponent > 0; exponent /= 2, base *= base)
        power *= exponent % 2 ? base : 1;
    return power;
}

template <typename S>
__device__ StepScalars<S> compute_scalars(const affine_step_params &step)
{
    const affine_trainer_options &options = step.options;
    const affine_step_state step_state = *step.step_state;
    const bool adamw = options.optimizer == AFFINE_OPTIMIZER_ADAMW;
    const int64_t steps = step_state.steps + 1;
    const double step_size = step_state.learning_rate;
    return {S(adamw ? step_size / (1 - raise_to_power(options.beta1, steps)) : step_size),
            S(options.weight_decay),
            S(1 - step_size * options.weight_decay),
            S(options.momentum),
            S(1 - options.beta1),
            S(options.beta2),
            S(1 - options.beta2),
            S(options.epsilon),
            S(adamw ? sqrt(1 - raise_to_power(options.beta2, steps)) : 1),
            S(affine_get_clip_factor(&step))};
}

__device__ affine_segment find_segment(const affine_step_params &step, int64_t position)
{
    int64_t low = 0, high = step.segment_count;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (step.segments[middle].start <= position)
            low = middle;
        else
            high = middle;
    }
    return step.segments[low];
}

template <typename T, typename S = Accumulator<T>>
__device__ __forceinline__ void update_parameter(const affine_step_params &step, const StepScalars<S> &scalars,
                                                 T *parameter, int64_t position, int count)
{
    S *const momentum_address = static_cast<S *>(step.momentum) + position, *const variance_address =
                                                                                static_cast<S *>(step.variance) +
                                                                                position;
    S weight[vector_length], master[vector_length], gradient[vector_length], momentum[vector_length],
        variance[vector_length];
    load_vector(parameter, count, weight);
    load_vector(step.master + position, step.master ? count : 0, master);
    load_vector(static_cast<const S *>(step.gradient) + position, count, gradient);
    load_vector(momentum_address, step.momentum ? count : 0, momentum);
    load_vector(variance_address, step.variance ? count : 0, variance);
#pragma unroll
    for (int i = 0; i < vector_length; i++) {
        if (sizeof(T) == 2 && S(T(master[i])) == weight[i])
            weight[i] = master[i];
        gradient[i] *= scalars.clip_factor;
        if (step.variance) {
            momentum[i] += (gradient[i] - momentum[i]) * scalars.one_minus_beta1;
            variance[i] = variance[i] * scalars.beta2 + scalars.one_minus_beta2 * gradient[i] * gradient[i];
            weight[i] = weight[i] * scalars.decay_factor -
                        scalars.step_size *
                            (momentum[i] / (sqrt(variance[i]) / scalars.sqrt_bias_correction2 + scalars.epsilon));
        } else {
            momentum[i] = momentum[i] * scalars.momentum + (gradient[i] + scalars.weight_decay * weight[i]);
            weight[i] -= scalars.step_size * momentum[i];
        }
    }
    store_vector(parameter, count, weight);
    store_vector(step.master + position, step.master ? count : 0, weight);
    store_vector(momentum_address, step.momentum ? count : 0, momentum);
    store_vector(variance_address, step.variance ? count : 0, variance);
}

template <typename T>
__global__ void __launch_bounds__(threads) step_kernel(const __grid_constant__ KernelParams params)
{
    const affine_step_params &step = params.step;
    __shared__ StepScalars<Accumulator<T>> scalars;
    const int64_t first = (int64_t(blockIdx.x) * threads + threadIdx.x) * vector_length;
    affine_segment segment = find_segment(step, first); /* No kernel writes the segment table. */
    grid_dependency_wait();
    if (threadIdx.x == 0)
        scalars = compute_scalars<Accumulator<T>>(step);
    /* Before the update, so that the arrival's release has no stores to wait for. It also publishes `scalars`. */
    if (arrive_and_test_last(params.arrival_counter, gridDim.x) && threadIdx.x == 0)
        step.step_state->steps++;
    for (int64_t position = first; position < step.length; position += int64_t(gridDim.x) * threads * vector_length) {
        if (position >= segment.start + segment.count)
            segment = find_segment(step, position);
        const int64_t index = position - segment.start;
        if (index < segment.count)
            update_parameter(step, scalars, static_cast<T *>(segment.data) + index, position,
                             int(affine_min(vector_length, segment.count - index)));
    }
}

} // namespace
} // namespace affine

using namespace affine;

affine_status affine_cuda_step(affine_device_state *device, const affine_step_params *step)
{
    const KernelParams params = {*step, affine_get_cuda_device(device)->arrival_counters};
    affine_launch_config launch = {};
    launch.function = dispatch_dtype(step->dtype, [](auto type) { return (const void *)step_kernel<decltype(type)>; });
    launch.blocks =
        affine_min(affine_ceil_div(step->length, threads * vector_length), 8 * device->properties.processor_count);
    launch.threads = threads;
    launch.use_pdl = device->properties.architecture >= 90;
    return affine_cuda_launch(device, &launch, &params);
}

/* Multithreaded drivers for the losses, the scaled gradient, the gradient norm and the optimizer step. */
#include "core/gradient_scale.h"
#include "cpu/grid.h"
#include "cpu/kernel_table.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "reference/backend.h"

#include <math.h>

/* A full region has at least 1 / PARTITION_COUNT of the elements. Partial regions at most double the region count. */
enum { PARTITION_COUNT = 128, MAX_REGIONS = 2 * PARTITION_COUNT + 1 };

typedef struct {
    const affine_elementwise_kernels *kernels;
    affine_loss_params params;
    affine_grid grid;
    double scale, *partials;
} loss_args;

static void run_loss_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    const loss_args *args = argument;
    args->partials[index] = args->kernels->loss(&args->params, affine_get_grid_region(&args->grid, index), args->scale);
}

affine_status affine_cpu_compute_loss(affine_device_state *device, const affine_loss_params *params)
{
    if (device->backend == AFFINE_BACKEND_REFERENCE) {
        affine_reference_loss(params);
        return AFFINE_OK;
    }
    const bool mse = params->kind == AFFINE_LOSS_MSE;
    const int64_t rows = params->y.rows, elements = rows * params->y.columns;
    const int64_t divisor = mse                                  ? elements
                            : params->target.dtype == AFFINE_F32 ? rows
                                                                 : affine_count_targets(&params->target, 0, 1);
    double partials[MAX_REGIONS], total = 0;
    loss_args args = {affine_get_elementwise_kernels(affine_get_isa(device), params->y.dtype), *params,
                      .partials = partials};
    if (rows > 0) {
        const affine_matrix *y = &args.params.y;
        if (mse)
            affine_flatten_contiguous((affine_matrix *[]){&args.params.y, &args.params.target, &args.params.grad_y}, 3);
        const int64_t size = affine_max(affine_ceil_div(elements, PARTITION_COUNT), mse ? AFFINE_GRID_ELEMENTS : 512);
        args.grid = affine_make_row_grid(y->rows, y->columns, mse ? size : affine_max(size, y->columns));
        args.scale = params->scale / (double)affine_max(divisor, 1);
        const double cycles = mse ? (double)elements / 4 : (double)elements + 100 * (double)rows;
        affine_parallel_for_workers(&device->executor,
                                    affine_select_thread_count(cycles, device->properties.processor_count),
                                    args.grid.count, run_loss_task, &args);
    }
    for (int64_t i = 0; i < args.grid.count; i++)
        total += partials[i];
    if (params->loss.data)
        affine_store(params->loss.data, params->loss.dtype, 0,
                     divisor > 0 ? params->scale * total / (double)divisor : NAN);
    return AFFINE_OK;
}

typedef struct {
    const affine_elementwise_kernels *kernels;
    const affine_gradient_params *params;
    affine_grid grid;
    float scale, maxima[MAX_REGIONS];
} scaling_args;

static void run_scaling_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    scaling_args *args = argument;
    args->maxima[index] =
        args->kernels->scale_gradient(args->params, affine_get_grid_region(&args->grid, index), args->scale);
}

/* Writes grad_z times 2^shift unless its data is NULL, and returns its largest finite magnitude without that factor. */
static float scale_gradient(affine_device_state *device, const affine_gradient_params *params, int shift)
{
    const int64_t rows = params->grad_y.rows, columns = params->grad_y.columns;
    const int64_t size = affine_max(affine_ceil_div(rows * columns, PARTITION_COUNT), AFFINE_GRID_ELEMENTS);
    scaling_args args = {affine_get_isa(device)->f32, params, affine_make_row_grid(rows, columns, size),
                         .scale = affine_get_power_of_two(shift)};
    affine_parallel_for_workers(
        &device->executor, affine_select_thread_count((double)(rows * columns) / 2, device->properties.processor_count),
        args.grid.count, run_scaling_task, &args);
    float maximum = 0;
    for (int64_t i = 0; i < args.grid.count; i++)
        maximum = fmaxf(maximum, args.maxima[i]);
    return maximum;
}

affine_status affine_cpu_compute_scaled_gradient(affine_device_state *device, const affine_gradient_params *params)
{
    const int grad_y_exponent = affine_load_scale_exponent(params->grad_y_exponent);
    if (params->grad_z_exponent) {
        affine_gradient_params search = *params;
        search.grad_z.data = NULL;
        *params->grad_z_exponent = affine_update_scale_exponent(scale_gradient(device, &search, 0), grad_y_exponent);
    }
    const int grad_z_exponent = affine_load_scale_exponent(params->grad_z_exponent);
    scale_gradient(device, params, grad_z_exponent - grad_y_exponent);
    const affine_matrix grad_bias = params->grad_bias;
    if (!grad_bias.data)
        return AFFINE_OK;
    AFFINE_TRY(affine_cpu_compute_gradient(
        device, &(affine_gradient_params){.groups = 1, .grad_y = params->grad_z, .grad_bias = grad_bias}));
    scale_gradient(device, &(affine_gradient_params){.groups = 1, .grad_y = grad_bias, .grad_z = grad_bias},
                   -grad_z_exponent);
    return AFFINE_OK;
}

typedef struct {
    float *sums;
    const float *values;
    int64_t count;
    float scale;
} addition_args;

/* The fixed trip count lets the compiler vectorize the loop at -O2. */
static void add_values(float *restrict sums, const float *restrict values, int64_t count, float scale)
{
    int64_t i = 0;
    for (; i + 16 <= count; i += 16)
        for (int lane = 0; lane < 16; lane++)
            sums[i + lane] += values[i + lane] * scale;
    for (; i < count; i++)
        sums[i] += values[i] * scale;
}

static void run_addition_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    const addition_args *args = argument;
    const int64_t begin = index * AFFINE_GRID_ELEMENTS;
    add_values(args->sums + begin, args->values + begin, affine_min(args->count - begin, AFFINE_GRID_ELEMENTS),
               args->scale);
}

affine_status affine_cpu_add_gradient(affine_device_state *device, float *sums, const float *values, int64_t count,
                                      const int *exponent)
{
    addition_args args = {sums, values, count, affine_get_power_of_two(-affine_load_scale_exponent(exponent))};
    affine_parallel_for_workers(&device->executor,
                                affine_select_thread_count((double)count / 4, device->properties.processor_count),
                                affine_ceil_div(count, AFFINE_GRID_ELEMENTS), run_addition_task, &args);
    return AFFINE_OK;
}

enum { NORM_LANES = 8 }; /* independent sums, which the compiler vectorizes */

typedef struct {
    affine_matrix vector;
    int64_t task_elements; /* a multiple of NORM_LANES */
    double partials[PARTITION_COUNT];
} norm_args;

static inline double sum_squares(const void *data, affine_dtype dtype, int64_t begin, int64_t end)
{
    double sums[NORM_LANES] = {0}, total = 0;
    for (int64_t i = begin; i < end; i += NORM_LANES)
        for (int lane = 0; lane < NORM_LANES; lane++) {
            const double value =
                dtype == AFFINE_F64 ? ((const double *)data)[i + lane] : ((const float *)data)[i + lane];
            sums[lane] += value * value;
        }
    for (int lane = 0; lane < NORM_LANES; lane++)
        total += sums[lane];
    return total;
}

static void run_norm_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    norm_args *args = argument;
    const int64_t begin = index * args->task_elements,
                  end = affine_min(begin + args->task_elements, args->vector.columns);
    args->partials[index] = args->vector.dtype == AFFINE_F64 ? sum_squares(args->vector.data, AFFINE_F64, begin, end)
                                                             : sum_squares(args->vector.data, AFFINE_F32, begin, end);
}

affine_status affine_cpu_compute_norm(affine_device_state *device, affine_matrix vector, double *norm)
{
    if (device->backend == AFFINE_BACKEND_REFERENCE) {
        *norm = affine_reference_norm(vector);
        return AFFINE_OK;
    }
    norm_args args = {.vector = vector,
                      .task_elements =
                          affine_round_up(affine_ceil_div(vector.columns, PARTITION_COUNT), AFFINE_GRID_ELEMENTS)};
    const int64_t task_count = affine_ceil_div(vector.columns, args.task_elements);
    affine_parallel_for_workers(
        &device->executor, affine_select_thread_count((double)vector.columns / 2, device->properties.processor_count),
        task_count, run_norm_task, &args);
    double total = 0;
    for (int64_t i = 0; i < task_count; i++)
        total += args.partials[i];
    *norm = sqrt(total);
    return AFFINE_OK;
}

enum { STEP_TASK_ELEMENTS = 32 * AFFINE_SEGMENT_ALIGNMENT };

typedef struct {
    const affine_elementwise_kernels *kernels;
    affine_step_factors factors;
} step_args;

/* Returns the last segment that starts at or before `position`. */
static const affine_segment *find_segment(const affine_step_params *params, int64_t position)
{
    int64_t low = 0, high = params->segment_count;
    while (high - low > 1) {
        const int64_t middle = low + (high - low) / 2;
        *(params->segments[middle].start <= position ? &low : &high) = middle;
    }
    return &params->segments[low];
}

static void run_step_task(void *argument, int64_t index, int thread)
{
    (void)thread;
    const step_args *args = argument;
    const affine_step_params *params = args->factors.params;
    const int64_t begin = index * STEP_TASK_ELEMENTS, end = begin + STEP_TASK_ELEMENTS;
    const affine_segment *const last = params->segments + params->segment_count;
    for (const affine_segment *segment = find_segment(params, begin); segment < last && segment->start < end;
         segment++) {
        const int64_t first = affine_max(begin - segment->start, 0);
        const int64_t count = affine_min(end - segment->start, segment->count) - first;
        if (count > 0)
            args->kernels->step(&args->factors, segment, first, count);
    }
}

/* The thread's floating-point control register, and its bits that flush subnormal operands and results to zero. */
#if defined(__x86_64__)
enum { FLUSH_TO_ZERO = 0x8040 }; /* MXCSR.FTZ and MXCSR.DAZ */

static uint64_t read_float_mode(void)
{
    return __builtin_ia32_stmxcsr();
}

static void write_float_mode(uint64_t mode)
{
    __builtin_ia32_ldmxcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { FLUSH_TO_ZERO = 1 << 24 }; /* FPCR.FZ */

static uint64_t read_float_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static void write_float_mode(uint64_t mode)
{
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
enum { FLUSH_TO_ZERO = 0 };
#define read_float_mode() 0
#define write_float_mode(mode) (void)(mode)
#endif

affine_status affine_cpu_step_optimizer(affine_device_state *device, const affine_step_params *params)
{
    if (device->backend == AFFINE_BACKEND_REFERENCE) {
        affine_reference_step(params);
        return AFFINE_OK;
    }
    const affine_trainer_options *options = &params->options;
    const double learning_rate = params->step_state->learning_rate, steps = (double)++params->step_state->steps;
    step_args args = {affine_get_elementwise_kernels(affine_get_isa(device), params->dtype),
                      {.params = params, .step_size = learning_rate}};
    if (options->optimizer == AFFINE_OPTIMIZER_ADAMW)
        args.factors =
            (affine_step_factors){params, learning_rate / (1 - pow(options->beta1, steps)),
                                  1 - learning_rate * options->weight_decay, 1 / sqrt(1 - pow(options->beta2, steps))};
    const int thread_count = device->properties.processor_count;
    /* The state of a parameter whose gradient stays zero decays to subnormal numbers, which are many times slower. */
    const uint64_t caller_mode = read_float_mode();
    write_float_mode(caller_mode | FLUSH_TO_ZERO);
    affine_parallel_for_workers(&device->executor, affine_select_thread_count((double)params->length / 2, thread_count),
                                affine_ceil_div(params->length, STEP_TASK_ELEMENTS), run_step_task, &args);
    write_float_mode(caller_mode);
    return AFFINE_OK;
}

/* Multithreaded drivers for activations and their gradients. */
#include "cpu/gemm.h"
#include "cpu/grid.h"
#include "cpu/kernel_table.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "reference/backend.h"

static int select_worker_count(const affine_device_state *device, affine_activation activation, affine_matrix matrix)
{
    const double cycles_per_element = activation > AFFINE_ACTIVATION_RELU ? 1 : 0.25;
    return affine_select_thread_count(cycles_per_element * (double)matrix.rows * (double)matrix.columns,
                                      device->properties.processor_count);
}

typedef struct {
    const affine_elementwise_kernels *kernels;
    affine_activation activation;
    affine_matrix x, y;
    affine_grid grid;
} activate_args;

static void activate_region(void *argument, int64_t index, int thread)
{
    (void)thread;
    const activate_args *args = argument;
    const affine_region region = affine_get_grid_region(&args->grid, index);
    args->kernels->activate(args->activation, affine_get_region_view(args->x, region),
                            affine_get_region_view(args->y, region));
}

affine_status affine_cpu_activate(affine_device_state *device, affine_activation activation, affine_matrix x,
                                  affine_matrix y)
{
    if (device->backend == AFFINE_BACKEND_REFERENCE) {
        affine_reference_activate(activation, x, y);
        return AFFINE_OK;
    }
    affine_flatten_contiguous((affine_matrix *[]){&x, &y}, 2);
    activate_args args = {affine_get_elementwise_kernels(affine_get_isa(device), x.dtype), activation, x, y,
                          affine_make_row_grid(x.rows, x.columns, AFFINE_GRID_ELEMENTS)};
    affine_parallel_for_workers(&device->executor, select_worker_count(device, activation, x), args.grid.count,
                                activate_region, &args);
    return AFFINE_OK;
}

/* Each group is partitioned into row blocks. Each block computes partial column sums, which are reduced in order. */
enum { MAX_ROW_BLOCKS = 64, MAX_ACCUMULATORS = 1 << 20 };

typedef struct {
    const affine_isa *isa;
    const affine_gradient_params *params;
    affine_grid grid; /* of one group */
    int64_t row_block_count;
    bool is_single_block;             /* one row block: column sums are final, and use the thread's accumulator row */
    affine_accumulators accumulators; /* otherwise one row per group and row block; NULL data without grad_bias */
} gradient_args;

static affine_accumulators get_accumulators(const gradient_args *args, int64_t row, int64_t column)
{
    affine_accumulators accumulators = args->accumulators;
    if (args->params->gate_layout == AFFINE_GATE_INTERLEAVED)
        column *= 2;
    if (accumulators.data)
        accumulators.data =
            affine_get_element_address(accumulators.data, affine_get_accumulator_dtype(args->params->grad_y.dtype),
                                       row * accumulators.row_stride + column);
    return accumulators;
}

/* Writes grad_bias through the epilogue of a one-row GEMM. To accumulate, the old grad_bias is the residual. */
static void write_bias_gradient(const gradient_args *args, int64_t group, affine_region region,
                                affine_accumulators accumulators)
{
    const affine_gradient_params *params = args->params;
    const affine_layout layout = affine_make_layout(params->grad_bias, params->groups);
    const affine_problem problem = {
        .x = layout, .y = layout, .residual = params->accumulate ? layout : (affine_layout){0}};
    const affine_operands operands = {.y = params->grad_bias.data, .residual = params->grad_bias.data};
    const bool is_interleaved = params->gate_layout == AFFINE_GATE_INTERLEAVED;
    for (int half = 0; half <= (params->gated && !is_interleaved); half++) {
        const affine_region outputs = {group, 0, 1, affine_get_gradient_feature(params, region.column, half),
                                       region.columns << is_interleaved};
        args->isa->gemm[layout.dtype]->reduce_and_store(&problem, &operands, outputs, accumulators,
                                                        args->row_block_count, accumulators.row_stride);
        accumulators.data = affine_get_element_address(accumulators.data, affine_get_accumulator_dtype(layout.dtype),
                                                       accumulators.gate_offset);
    }
}

static void run_gradient_task(void *argument, int64_t index, int thread)
{
    const gradient_args *args = argument;
    const int64_t group = index / args->grid.count;
    affine_region region = affine_get_grid_region(&args->grid, index % args->grid.count);
    const affine_accumulators accumulators =
        args->is_single_block ? get_accumulators(args, thread, 0)
                              : get_accumulators(args, index / args->grid.grid_columns, region.column);
    region.row += group * args->grid.rows;
    affine_get_elementwise_kernels(args->isa, args->params->grad_y.dtype)->gradient(args->params, region, accumulators);
    if (args->is_single_block && accumulators.data)
        write_bias_gradient(args, group, region, accumulators);
}

affine_status affine_cpu_compute_gradient(affine_device_state *device, const affine_gradient_params *params)
{
    if (device->backend == AFFINE_BACKEND_REFERENCE) {
        affine_reference_gradient(params);
        return AFFINE_OK;
    }
    if (params->is_scaled)
        return affine_cpu_compute_scaled_gradient(device, params);
    const int64_t rows = params->grad_y.rows / params->groups, n = params->grad_y.columns,
                  half_count = params->gated ? 2 : 1;
    const int64_t width = affine_min(n, AFFINE_GRADIENT_WIDTH);
    const int64_t max_row_blocks =
        affine_min(MAX_ROW_BLOCKS, MAX_ACCUMULATORS / half_count / affine_get_accumulator_width(n) / params->groups);
    const int64_t height =
        affine_max(affine_ceil_div(rows, affine_max(max_row_blocks, 1)), 2 * AFFINE_GRID_ELEMENTS / width);
    gradient_args args = {affine_get_isa(device), params, affine_make_grid(rows, n, height, width),
                          .row_block_count = 1};
    args.grid.count =
        affine_max(args.grid.count, args.grid.grid_columns); /* With zero rows, grad_bias must still be written. */
    args.row_block_count = args.grid.count / args.grid.grid_columns;
    args.is_single_block = args.row_block_count == 1;

    const int worker_count = select_worker_count(device, params->activation, params->grad_y);
    if (params->grad_bias.data) {
        const int64_t half = affine_get_accumulator_width(args.is_single_block ? width : n);
        const int64_t count =
            (args.is_single_block ? worker_count : params->groups * args.row_block_count) * half_count * half;
        AFFINE_TRY(affine_workspace_reserve(
            device, &device->workspace,
            (size_t)affine_get_size_bytes(affine_get_accumulator_dtype(params->grad_y.dtype), count)));
        args.accumulators =
            (affine_accumulators){device->workspace.memory, half_count * half,
                                  params->gate_layout == AFFINE_GATE_INTERLEAVED ? AFFINE_INTERLEAVED_OFFSET : half};
    }
    affine_parallel_for_workers(&device->executor, worker_count, params->groups * args.grid.count, run_gradient_task,
                                &args);
    for (int64_t group = 0; group < params->groups && args.accumulators.data && !args.is_single_block; group++)
        write_bias_gradient(&args, group, (affine_region){.columns = n},
                            get_accumulators(&args, group * args.row_block_count, 0));
    return AFFINE_OK;
}

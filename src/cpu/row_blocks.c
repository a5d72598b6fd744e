#include "cpu/row_blocks.h"

#include "cpu/parallel.h"
#include "cpu/ragged.h"

enum {
    MAX_BLOCK_ROWS = 64 * AFFINE_MR, /* amortizes packing w */
    MAX_NORMALIZED_BYTES = 4 << 20,  /* per worker, unless one row is larger */
    WEIGHT_COST = 6                  /* a GEMM with fewer rows is bound by reading w */
};

typedef struct {
    const affine_problem *problem;
    const affine_operands *operands;
    const affine_row_block_plan *plan;
} row_block_args;

/* An odd number of cache lines per row avoids cache set conflicts. */
static affine_layout get_normalized_layout(const affine_problem *problem)
{
    const int64_t line_elements = AFFINE_CACHE_LINE / affine_get_packed_element_bytes(problem);
    return (affine_layout){(affine_ceil_div(problem->k, line_elements) | 1) * line_elements, 0, AFFINE_CACHE_LINE,
                           affine_get_accumulator_dtype(problem->x.dtype)};
}

static affine_problem make_block_problem(const affine_problem *problem, int64_t rows, bool is_prepacked)
{
    affine_problem block = *problem;
    block.m = rows;
    block.is_ragged = false;
    block.w_frozen = is_prepacked;
    block.norm_weight = (affine_layout){0};
    if (affine_has_operand(&problem->norm_weight))
        block.x = get_normalized_layout(problem);
    return block;
}

static affine_blocking plan_block(const affine_problem *block, const affine_gemm_microkernels *microkernels,
                                  int64_t l2_bytes)
{
    affine_cpu_config config = affine_select_cpu_config(block, microkernels);
    config.forbids_split_k = true;
    return affine_plan_blocking(block, microkernels, config,
                                &(affine_device_properties){.processor_count = 1, .l2_bytes = l2_bytes});
}

/* Returns the problem with its rows divided evenly among the groups. */
static affine_problem make_even_problem(const affine_problem *problem)
{
    affine_problem even = make_block_problem(problem, problem->m, problem->w_frozen);
    if (problem->is_ragged) {
        even.groups = affine_min(problem->groups, problem->m);
        even.m = problem->m / even.groups;
    }
    return even;
}

affine_row_block_plan affine_plan_row_blocks(const affine_problem *problem,
                                             const affine_gemm_microkernels *microkernels,
                                             const affine_device_properties *properties)
{
    const affine_layout normalized = get_normalized_layout(problem);
    const int64_t row_bytes =
        affine_has_operand(&problem->norm_weight) ? affine_get_size_bytes(normalized.dtype, normalized.row_stride) : 0;
    const affine_problem even = make_even_problem(problem);
    affine_row_block_plan plan = {
        .max_rows = affine_min(affine_min(problem->m, MAX_BLOCK_ROWS),
                               affine_max(MAX_NORMALIZED_BYTES / affine_max(row_bytes, 1), 1)),
        .l2_bytes = properties->l2_bytes,
        .worker_count =
            affine_select_thread_count(affine_estimate_cycles(&even, microkernels), properties->processor_count),
        .is_prepacked = affine_select_cpu_config(&even, microkernels).algorithm == AFFINE_PREPACKED_GEMM,
    };
    plan.normalized_bytes = plan.max_rows * row_bytes;
    /* The algorithm changes with the row count, so the largest block need not have the largest workspace. */
    for (int64_t rows = 1; rows <= plan.max_rows; rows++) {
        const affine_problem block = make_block_problem(problem, rows, plan.is_prepacked);
        plan.blocking = plan_block(&block, microkernels, plan.l2_bytes);
        plan.worker_bytes =
            affine_max(plan.worker_bytes, plan.normalized_bytes + affine_get_worker_bytes(&plan.blocking));
    }
    return plan;
}

/* Returns the operands from `row` on. */
static affine_operands skip_rows(const affine_problem *problem, affine_operands operands, int64_t row)
{
    for (affine_operand operand = 0; operand < AFFINE_NORM_WEIGHT; operand++) {
        const affine_layout *layout = &problem->layouts[operand];
        const bool has_m_rows = operand == AFFINE_BIAS ? problem->has_matrix_bias : operand != AFFINE_W;
        if (has_m_rows && operands.pointers[operand])
            operands.pointers[operand] =
                affine_get_element_address(operands.pointers[operand], layout->dtype, row * layout->row_stride);
    }
    return operands;
}

static void run_row_block(void *argument, affine_region region, int thread)
{
    const row_block_args *args = argument;
    const affine_row_block_plan *plan = args->plan;
    const affine_gemm_microkernels *microkernels = plan->blocking.microkernels;
    const affine_problem block = make_block_problem(args->problem, region.rows, plan->is_prepacked);
    const affine_blocking blocking =
        region.rows == plan->max_rows ? plan->blocking : plan_block(&block, microkernels, plan->l2_bytes);
    char *workspace = (char *)args->operands->workspace + thread * plan->worker_bytes;
    affine_operands operands = skip_rows(args->problem, *args->operands, region.row);
    operands.workspace = workspace + plan->normalized_bytes;
    if (affine_has_operand(&args->problem->norm_weight) && block.k > 0) {
        microkernels->normalize(args->problem, args->operands, region, workspace, block.x.row_stride);
        operands.x = workspace;
    }
    region.row = 0;
    affine_run_gemm_region(&block, &operands, &blocking, region);
}

void affine_run_row_blocks(const affine_problem *problem, const affine_operands *operands,
                           const affine_row_block_plan *plan, const affine_executor *executor)
{
    row_block_args args = {problem, operands, plan};
    const affine_ragged_loop loop = {
        .problem = problem,
        .group_offsets = problem->is_ragged ? operands->group_offsets : NULL,
        .max_rows = plan->max_rows,
        .column_unit = affine_max(plan->blocking.microkernels->nr, AFFINE_CACHE_LINE / sizeof(float)),
        .weight_cost = WEIGHT_COST,
        .body = run_row_block,
        .argument = &args,
    };
    affine_run_ragged_loop(&loop, executor, plan->worker_count);
}

#include "dispatch/blocked_plan.h"

#include <stdlib.h>
#include <string.h>

/* The operands that have a gate half and an up half if the problem is gated. */
static const affine_operand halved_operands[] = {AFFINE_W, AFFINE_BIAS, AFFINE_PREACTIVATION};

/* Partial sums are stored in y, which must then have the accumulator dtype and no activation. A norm needs the row. */
static bool can_divide_k(const affine_problem *problem)
{
    return problem->y.dtype == affine_get_accumulator_dtype(problem->x.dtype) && !problem->gated &&
           problem->activation == AFFINE_ACTIVATION_NONE && !affine_has_operand(&problem->preactivation) &&
           !affine_has_operand(&problem->norm_weight);
}

static bool has_separate_halves(const affine_problem *problem)
{
    return problem->gated && problem->gate_layout != AFFINE_GATE_INTERLEAVED;
}

affine_sizes affine_get_min_block_sizes(const affine_problem *problem)
{
    affine_sizes sizes = affine_get_sizes(problem);
    /* The host does not know a ragged group's rows. A kernel's order of summation may depend on every size but m, and
     * blocks of several groups span m. */
    if (problem->is_ragged || (problem->is_batch_invariant && problem->groups > 1))
        return sizes;
    sizes.groups = 1;
    sizes.m = affine_min(problem->m, AFFINE_BLOCK_MULTIPLE);
    if (problem->is_batch_invariant || affine_has_quantized_weight(problem))
        return sizes;
    if (!(has_separate_halves(problem) && problem->has_matrix_bias)) /* One copy of the bias serves all rows. */
        sizes.n = affine_min(problem->n, AFFINE_BLOCK_MULTIPLE);
    if (can_divide_k(problem))
        sizes.k = affine_min(problem->k, AFFINE_BLOCK_MULTIPLE);
    return sizes;
}

static affine_sizes count_blocks_per_dimension(const affine_problem *problem, affine_sizes block_sizes)
{
    return (affine_sizes){affine_ceil_div(problem->m, block_sizes.m), affine_ceil_div(problem->n, block_sizes.n),
                          problem->k > 0 ? affine_ceil_div(problem->k, block_sizes.k) : 1,
                          affine_ceil_div(problem->groups, block_sizes.groups)};
}

int64_t affine_count_blocks(const affine_problem *problem, affine_sizes block_sizes)
{
    const affine_sizes counts = count_blocks_per_dimension(problem, block_sizes);
    return counts.m * counts.n * counts.k * counts.groups;
}

/* Blocks are ordered by groups, N, M and K, so that a copy of w serves consecutive blocks. */
static affine_sizes get_block_start(affine_sizes counts, affine_sizes block_sizes, int64_t index)
{
    return (affine_sizes){.k = index % counts.k * block_sizes.k,
                          .m = index / counts.k % counts.m * block_sizes.m,
                          .n = index / counts.k / counts.m % counts.n * block_sizes.n,
                          .groups = index / counts.k / counts.m / counts.n * block_sizes.groups};
}

static bool needs_copies(const affine_blocked_plan *plan)
{
    return has_separate_halves(&plan->problem) && plan->block_sizes.n < plan->problem.n;
}

static bool is_quantized(const affine_problem *problem, affine_operand operand)
{
    return operand == AFFINE_W && affine_has_quantized_weight(problem);
}

static void set_copy_layouts(affine_problem *block)
{
    block->w_frozen = false; /* The previous kernel writes the copy. */
    for (size_t i = 0; i < AFFINE_COUNT(halved_operands); i++) {
        affine_layout *layout = &block->layouts[halved_operands[i]];
        const int64_t row_stride = affine_round_up(affine_get_extent(block, halved_operands[i]).columns, 8);
        if (affine_has_operand(layout))
            *layout = (affine_layout){row_stride, 0, AFFINE_MAX_ALIGNMENT, layout->dtype};
    }
}

static affine_problem make_block_problem(const affine_blocked_plan *plan, affine_sizes start)
{
    const affine_problem *problem = &plan->problem;
    const affine_sizes sizes = plan->block_sizes;
    affine_problem block = affine_replace_sizes(
        problem, (affine_sizes){affine_min(sizes.m, problem->m - start.m), affine_min(sizes.n, problem->n - start.n),
                                affine_min(sizes.k, problem->k - start.k),
                                affine_min(sizes.groups, problem->groups - start.groups)});
    if (start.k > 0) {
        block.bias = (affine_layout){0};
        block.has_matrix_bias = false;
        block.residual = block.y;
    }
    if (needs_copies(plan))
        set_copy_layouts(&block);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++) {
        affine_layout *layout = &block.layouts[operand];
        const affine_extent extent = affine_get_extent(&block, operand);
        if (!affine_has_operand(layout))
            continue;
        if (sizes.groups < problem->groups && !is_quantized(problem, operand)) {
            const int64_t bits =
                layout->alignment | affine_get_size_bytes(layout->dtype, sizes.groups * layout->group_stride);
            layout->alignment = (int32_t)(bits & -bits);
        }
        if (block.groups == 1)
            layout->group_stride = 0;
        if (extent.rows == 1)
            layout->row_stride = extent.columns;
    }
    return block;
}

static const affine_plan *find_block_plan(const affine_blocked_plan *plan, const affine_problem *block)
{
    for (int i = 0; i < plan->plan_count; i++)
        if (memcmp(&plan->plans[i].problem, block, sizeof *block) == 0)
            return &plan->plans[i];
    return NULL;
}

static affine_status add_block_plan(affine_device_state *device, const affine_kernel *kernel, int variant,
                                    affine_sizes start, affine_blocked_plan **plan)
{
    const affine_problem block = make_block_problem(*plan, start);
    if (find_block_plan(*plan, &block))
        return AFFINE_OK;
    affine_blocked_plan *grown =
        realloc(*plan, sizeof *grown + ((size_t)(*plan)->plan_count + 1) * sizeof(affine_plan));
    if (!grown)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a plan");
    *plan = grown;
    affine_plan *added = &grown->plans[grown->plan_count];
    AFFINE_TRY(affine_plan_create(device, kernel, variant, &block, added));
    grown->plan_count++;
    if (added->workspace_bytes > grown->workspace_bytes)
        grown->workspace_bytes = added->workspace_bytes;
    if (added->pack_weight != grown->plans[0].pack_weight)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the blocks of kernel %s pack w differently", kernel->name);
    return AFFINE_OK;
}

/* Along each dimension, only the first, the second and the last block can differ. */
static affine_status add_block_plans(affine_device_state *device, const affine_kernel *kernel, int variant,
                                     affine_blocked_plan **plan)
{
    const affine_sizes sizes = (*plan)->block_sizes, counts = count_blocks_per_dimension(&(*plan)->problem, sizes);
    const affine_sizes kinds = {affine_min(counts.m, 3), affine_min(counts.n, 3), affine_min(counts.k, 3),
                                affine_min(counts.groups, 3)};
    for (int64_t i = 0; i < kinds.m * kinds.n * kinds.k * kinds.groups; i++) {
        const affine_sizes kind = get_block_start(kinds, (affine_sizes){1, 1, 1, 1}, i);
        const affine_sizes start = {(kind.m < 2 ? kind.m : counts.m - 1) * sizes.m,
                                    (kind.n < 2 ? kind.n : counts.n - 1) * sizes.n,
                                    (kind.k < 2 ? kind.k : counts.k - 1) * sizes.k,
                                    (kind.groups < 2 ? kind.groups : counts.groups - 1) * sizes.groups};
        AFFINE_TRY(add_block_plan(device, kernel, variant, start, plan));
    }
    return AFFINE_OK;
}

/* The copies follow the kernel's own workspace, and are sized for the first block, which is the largest. */
static void reserve_copies(affine_blocked_plan *plan)
{
    for (size_t i = 0; i < AFFINE_COUNT(halved_operands); i++) {
        const affine_extent extent = affine_get_extent(&plan->plans[0].problem, halved_operands[i]);
        const int64_t offset = affine_round_up((int64_t)plan->workspace_bytes, AFFINE_MAX_ALIGNMENT);
        plan->copy_offsets[halved_operands[i]] = (size_t)offset;
        plan->workspace_bytes =
            (size_t)(offset + affine_get_size_bytes(extent.layout->dtype, extent.rows * extent.layout->row_stride));
    }
}

affine_status affine_blocked_plan_create(affine_device_state *device, const affine_kernel *kernel, int variant,
                                         const affine_problem *problem, affine_sizes block_sizes,
                                         affine_blocked_plan **plan)
{
    if (!(*plan = calloc(1, sizeof **plan)))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a plan");
    (*plan)->problem = *problem;
    (*plan)->block_sizes = block_sizes;
    (*plan)->block_count = affine_count_blocks(problem, block_sizes);
    const affine_status status = add_block_plans(device, kernel, variant, plan);
    if (status != AFFINE_OK) {
        affine_blocked_plan_destroy(*plan);
        *plan = NULL;
    } else if (needs_copies(*plan)) {
        reserve_copies(*plan);
    }
    return status;
}

void affine_blocked_plan_destroy(affine_blocked_plan *plan)
{
    for (int i = 0; plan && i < plan->plan_count; i++)
        affine_plan_release(&plan->plans[i]);
    free(plan);
}

/* Returns the part of an operand that a block uses. If it has separate halves, start.n indexes all 2n features, and the
 * part is one half. */
static affine_matrix get_operand_block(const affine_problem *problem, affine_operand operand, const void *data,
                                       affine_sizes start, affine_sizes sizes)
{
    affine_problem before = affine_replace_sizes(problem, start), block = affine_replace_sizes(problem, sizes);
    before.gated = block.gated = problem->gated && !has_separate_halves(problem);
    const affine_extent origin = affine_get_extent(&before, operand), extent = affine_get_extent(&block, operand);
    const affine_layout *layout = &problem->layouts[operand];
    const bool is_vector = operand == AFFINE_NORM_WEIGHT || (operand == AFFINE_BIAS && !problem->has_matrix_bias);
    const int64_t offset = affine_get_offset(layout, start.groups, is_vector ? 0 : origin.rows, origin.columns);
    return (affine_matrix){affine_get_element_address(data, layout->dtype, offset), layout->dtype, extent.rows,
                           extent.columns, layout->row_stride};
}

typedef struct {
    const affine_blocked_plan *plan;
    const affine_operands *whole_operands;
    affine_sizes start;
    affine_problem problem;
    affine_operands operands;
} block_call;

/* Copies both halves of each input to the workspace, or of each output from it. */
static affine_status copy_halves(affine_device_state *device, const block_call *block, bool is_output)
{
    const affine_problem *problem = &block->plan->problem;
    const affine_sizes sizes = affine_get_sizes(&block->problem);
    for (size_t i = 0; i < 2 * AFFINE_COUNT(halved_operands); i++) {
        const affine_operand operand = halved_operands[i / 2];
        const int64_t half = (int64_t)i % 2;
        if (!block->operands.pointers[operand] || affine_get_extent(problem, operand).is_output != is_output)
            continue;
        affine_sizes start = block->start;
        start.n += half * problem->n;
        const affine_matrix original =
            get_operand_block(problem, operand, block->whole_operands->pointers[operand], start, sizes);
        const affine_matrix copy = get_operand_block(&block->problem, operand, block->operands.pointers[operand],
                                                     (affine_sizes){.n = half * sizes.n}, sizes);
        AFFINE_TRY(device->ops->activate(device, AFFINE_ACTIVATION_NONE, is_output ? copy : original,
                                         is_output ? original : copy));
    }
    return AFFINE_OK;
}

static affine_status run_block(affine_device_state *device, const affine_blocked_plan *plan,
                               const affine_operands *operands, affine_sizes start)
{
    block_call block = {plan, operands, start, make_block_problem(plan, start), *operands};
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        if (operands->pointers[operand])
            block.operands.pointers[operand] =
                get_operand_block(&plan->problem, operand, operands->pointers[operand], start, plan->block_sizes).data;
    if (affine_has_quantized_weight(&plan->problem))
        block.operands.w = (const char *)operands->w +
                           start.groups * affine_get_quantized_weight(&plan->problem, NULL).layout.matrix_bytes;
    if (start.k > 0) {
        block.operands.bias = NULL;
        block.operands.residual = block.operands.y;
    }
    for (size_t i = 0; needs_copies(plan) && i < AFFINE_COUNT(halved_operands); i++)
        if (operands->pointers[halved_operands[i]])
            block.operands.pointers[halved_operands[i]] =
                (char *)operands->workspace + plan->copy_offsets[halved_operands[i]];
    if (needs_copies(plan) && start.m == 0)
        AFFINE_TRY(copy_halves(device, &block, false));
    AFFINE_TRY(affine_plan_run(device, find_block_plan(plan, &block.problem), block.operands));
    return needs_copies(plan) ? copy_halves(device, &block, true) : AFFINE_OK;
}

affine_status affine_blocked_plan_run(affine_device_state *device, const affine_blocked_plan *plan,
                                      affine_operands operands)
{
    if (plan->block_count == 1)
        return affine_plan_run(device, &plan->plans[0], operands);
    AFFINE_TRY(affine_workspace_reserve(device, &device->workspace, plan->workspace_bytes));
    operands.workspace = device->workspace.memory;
    const affine_sizes counts = count_blocks_per_dimension(&plan->problem, plan->block_sizes);
    for (int64_t i = 0; i < plan->block_count; i++) {
        const affine_status status = run_block(device, plan, &operands, get_block_start(counts, plan->block_sizes, i));
        if (status == AFFINE_ERROR_UNSUPPORTED && i > 0 && operands.residual == operands.y)
            return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "block %" PRId64 " failed after the residual was overwritten: %s",
                               i, affine_last_error());
        AFFINE_TRY(status);
    }
    return AFFINE_OK;
}

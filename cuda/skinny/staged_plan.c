#include "cuda/skinny/staged_plan.h"

#include <math.h>

/* 0 leaves a field to the cost model. */
typedef struct {
    int warps_n, split_k, warp_count, stage_count;
    bool launch_early;
} variant;

static const variant variants[AFFINE_STAGED_VARIANT_COUNT] = {
    {0},
    {.warps_n = 1, .split_k = 1},
    {.warps_n = 1, .split_k = 2},
    {.warps_n = 2, .split_k = 1},
    {.warps_n = 2, .split_k = 2},
    {.warps_n = 2, .split_k = 4},
    {.warps_n = 4, .split_k = 1},
    {.warps_n = 4, .split_k = 2},
    {.warps_n = 4, .split_k = 4},
    {.warps_n = 4, .split_k = 8},
    {.warps_n = 8, .split_k = 1},
    {.warps_n = 8, .split_k = 2},
    {.warps_n = 8, .split_k = 4},
    {.warps_n = 8, .split_k = 8},
    {.warps_n = 2, .split_k = 12, .warp_count = 2},
    {.warp_count = 4},
    {.stage_count = 2},
    {.stage_count = 3},
    {.stage_count = 4},
    {.launch_early = true},
};

/* A configuration, and what it is computed from. */
typedef struct {
    const affine_problem *problem;
    const affine_device_properties *properties;
    const affine_staged_kernel *kernel;
    affine_skinny_config config;
    affine_staged_x_layout x;
} candidate;

static int get_significand_bits(const affine_layout *layout)
{
    return !affine_has_operand(layout) ? 0 : layout->dtype == AFFINE_BF16 ? 8 : layout->dtype == AFFINE_F16 ? 11 : 24;
}

/* Enough bf16 terms for the product of x and the norm weight, which is computed in f32. */
static int count_terms(const affine_problem *problem, affine_dtype mma_dtype)
{
    const int bits = get_significand_bits(&problem->x) + get_significand_bits(&problem->norm_weight);
    return mma_dtype == AFFINE_F16 || bits <= 8 ? 1 : bits <= 16 ? 2 : 3;
}

/* The instance with the fewest MMA columns that hold every term of the expected rows. */
static affine_skinny_instance select_instance(const affine_problem *problem, const affine_staged_kernel *kernel,
                                              int term_count)
{
    static const int column_counts[] = {8, 16, 32, 48};
    const int64_t max_rows = affine_min(problem->m, AFFINE_SKINNY_STAGED_MAX_ROWS);
    int index = 0;
    while (column_counts[index] < affine_min(affine_skinny_estimate_rows(problem), max_rows) * term_count)
        index++;
    return (affine_skinny_instance){kernel->functions[index],
                                    (int)affine_min(max_rows, column_counts[index] / term_count), AFFINE_STAGED_TILE_N,
                                    kernel->step_k, AFFINE_STAGED_BLOCKS_PER_SM(column_counts[index])};
}

static candidate make_base_candidate(const affine_problem *problem, const affine_device_properties *properties,
                                     const affine_staged_kernel *kernel)
{
    const int term_count = count_terms(problem, kernel->mma_dtype);
    const affine_skinny_instance instance = select_instance(problem, kernel, term_count);
    const bool is_vectorizable = !problem->w_quantization.has_order && affine_has_aligned_rows(&problem->x, 16) &&
                                 problem->norm_weight.alignment % 16 == 0;
    return (candidate){
        problem, properties, kernel,
        .config = {.instance = instance, .stage_bytes = kernel->stage_bytes, .term_count = term_count},
        .x = {.slot_bytes = (unsigned)(instance.tile_m * term_count * (2 * kernel->step_k + AFFINE_STAGED_ROW_PADDING)),
              .is_copied = is_vectorizable && term_count == 1,
              .is_gathered = !is_vectorizable || problem->k % 8 != 0}};
}

/* The columns of the longest split. */
static int64_t count_columns(const candidate *choice)
{
    const int64_t line_count = affine_skinny_count_lines(choice->problem, &choice->config);
    return affine_ceil_div(line_count, choice->config.split_k) * AFFINE_SKINNY_STAGED_SPLIT_COLUMNS;
}

/* The iterations of the longest main loop. */
static int64_t count_steps(const candidate *choice)
{
    return affine_max(affine_ceil_div(count_columns(choice), (int64_t)choice->kernel->step_k * choice->config.warps_k),
                      1);
}

/* Returns the shared memory that the block then needs. */
static int64_t set_pipeline(candidate *choice, int stage_count, int64_t slot_count)
{
    affine_skinny_config *config = &choice->config;
    config->stage_count = stage_count;
    choice->x.slot_count = (int)affine_min(slot_count, count_steps(choice));
    config->extra_smem_bytes = config->warps_k * (choice->x.slot_count * (int)choice->x.slot_bytes +
                                                  config->warps_n * choice->kernel->scratch_bytes);
    return affine_skinny_get_smem_bytes(choice->problem, choice->properties, config);
}

/* Sets the deepest pipeline from `max_stages` to `min_stages` that fits, and returns whether one does. */
static bool fit_pipeline(candidate *choice, int min_stages, int max_stages, int64_t budget_bytes)
{
    const int64_t team_slot_bytes = (int64_t)choice->config.warps_k * choice->x.slot_bytes;
    for (int stage_count = max_stages; stage_count >= min_stages; stage_count--) {
        /* A copy must not overwrite the slot that the team's other warps may still be reading. A conversion waits for
         * its loads, so it should cover many steps, which matters more than further stages. */
        const int64_t slot_count = choice->x.is_copied        ? stage_count + (choice->config.warps_n > 1)
                                   : stage_count > min_stages ? affine_ceil_div(24 << 10, team_slot_bytes)
                                                              : min_stages;
        const int64_t spare_bytes = budget_bytes - set_pipeline(choice, stage_count, slot_count);
        if (spare_bytes < 0)
            continue;
        if (!choice->x.is_copied)
            set_pipeline(choice, stage_count, slot_count + spare_bytes / team_slot_bytes);
        return true;
    }
    return false;
}

/* Sizes the pipeline, and returns how many blocks fit on an SM, or 0. Half an SM leaves room for a second block: this
 * kernel's or, with PDL, the next one's. */
static int plan_pipeline(candidate *choice, int stage_count)
{
    const affine_skinny_config *config = &choice->config;
    const int64_t step_count = count_steps(choice);
    const int max_stages = (int)affine_min(stage_count ? stage_count : AFFINE_SKINNY_MAX_STAGES, step_count);
    const int min_stages = stage_count ? max_stages : (int)affine_min(2, step_count);
    const int max_blocks =
        config->instance.blocks_per_sm * AFFINE_SKINNY_MAX_WARPS / (config->warps_n * config->warps_k);
    for (int block_count = max_blocks; block_count > 0; block_count /= 2) {
        /* CUDA reserves 1 KB per block, which shared_memory_bytes excludes once. */
        if (fit_pipeline(choice, min_stages, max_stages,
                         (choice->properties->shared_memory_bytes + 1024) / block_count - 1024))
            return block_count;
    }
    return 0;
}

/* The cost model measures time in the bytes that one SM streams from DRAM meanwhile. Its constants are estimates for an
 * H100, on which a microsecond is 24 KB. This is one block's main loop. */
static double estimate_loop_cost(const candidate *choice)
{
    const affine_skinny_config *config = &choice->config;
    /* x comes from L2, at four times the rate. A conversion is bound by its instructions. */
    const double x_cost = choice->x.is_copied ? 0.5 : choice->x.is_gathered ? 8 : 0.5 * (1 + config->term_count);
    const double w_cost = AFFINE_STAGED_TILE_N * choice->kernel->weight_bits / 8.0;
    return (double)count_columns(choice) * (config->warps_n * w_cost + config->instance.tile_m * x_cost);
}

/* What one block takes besides: the first loads' latency, the reduction and the epilogue. */
static double estimate_fixed_cost(const candidate *choice)
{
    const affine_skinny_config *config = &choice->config;
    const double epilogue_cost = 16.0 * config->instance.tile_m * config->warps_n * AFFINE_STAGED_TILE_N;
    if (affine_skinny_uses_cluster(choice->properties, config))
        return 40e3 + 2e3 * config->split_k + epilogue_cost / config->split_k;
    return (config->split_k > 1 ? 72e3 + 2e3 * config->split_k : 32e3) + epilogue_cost;
}

static double estimate_cost(const candidate *choice, int resident_blocks)
{
    const affine_skinny_config *config = &choice->config;
    /* A cluster lies within a GPC, which has any even number of SMs. Some SMs are left over if it spans more than two.
     */
    const bool leaves_sms_idle =
        affine_skinny_uses_cluster(choice->properties, config) && 2 * resident_blocks % config->split_k != 0;
    const double mean_blocks = (double)affine_skinny_count_tiles(choice->problem, config) * config->split_k *
                               (leaves_sms_idle ? 1.1 : 1) / choice->properties->processor_count;
    /* An idle SM leaves its bandwidth to the others, which can use only part of it. */
    const double max_blocks = ceil(mean_blocks), blocks = fmax(0.85 * max_blocks, (mean_blocks + max_blocks) / 2);
    /* One block's warps are too few to hide the latency of a long loop's instructions. */
    const bool is_latency_bound = fmin(max_blocks, resident_blocks) == 1 && count_steps(choice) > config->stage_count;
    /* With PDL, the next layer starts early only if there is room for it. */
    const bool delays_next_layer = choice->properties->architecture >= 90 && max_blocks >= resident_blocks;
    return blocks * estimate_loop_cost(choice) * (is_latency_bound ? 1.15 : 1) +
           ceil(max_blocks / resident_blocks) * estimate_fixed_cost(choice) + (delays_next_layer ? 16e3 : 0);
}

static void set_partition(candidate *choice, int warp_count, int warps_n, int split_k)
{
    affine_skinny_config *config = &choice->config;
    config->warps_n = warps_n;
    config->split_k = split_k;
    config->warps_k = 1;
    for (const int64_t step_count = count_steps(choice);
         config->warps_k < affine_min(step_count, warp_count / warps_n);)
        config->warps_k *= 2;
    choice->x.log2_row_lanes = 5;
    while (config->instance.tile_m << choice->x.log2_row_lanes > 32 * warps_n)
        choice->x.log2_row_lanes--;
}

static bool can_split(const candidate *choice)
{
    const int split_k = choice->config.split_k;
    return split_k == 1 || (split_k <= affine_skinny_count_lines(choice->problem, &choice->config) &&
                            affine_skinny_count_tiles(choice->problem, &choice->config) <= AFFINE_CUDA_COUNTER_COUNT);
}

/* Replaces `choice` by the cheapest configuration that `fixed` allows. Returns false if there is none. */
static bool select_candidate(candidate *choice, variant fixed)
{
    static const int split_counts[] = {1, 2, 3, 4, 6, 8, 12, 16, 32, 64};
    const int warp_count = fixed.warp_count ? fixed.warp_count : AFFINE_SKINNY_MAX_WARPS;
    double best_cost = INFINITY;
    for (int warps_n = 1; warps_n <= warp_count; warps_n *= 2) {
        for (size_t i = 0; i < AFFINE_COUNT(split_counts); i++) {
            if (fixed.warps_n && (warps_n != fixed.warps_n || split_counts[i] != fixed.split_k))
                continue;
            candidate trial = *choice;
            set_partition(&trial, warp_count, warps_n, split_counts[i]);
            const int resident_blocks = can_split(&trial) ? plan_pipeline(&trial, fixed.stage_count) : 0;
            const double cost = resident_blocks > 0 ? estimate_cost(&trial, resident_blocks) : INFINITY;
            if (cost < best_cost) {
                best_cost = cost;
                *choice = trial;
            }
        }
    }
    choice->config.launch_early = fixed.launch_early;
    return best_cost < INFINITY;
}

affine_status affine_staged_plan(affine_device_state *device, const affine_staged_kernel *kernel, affine_plan *plan)
{
    candidate choice = make_base_candidate(&plan->problem, &device->properties, kernel);
    if (!select_candidate(&choice, variants[plan->variant]))
        return affine_fail_unknown_variant(plan);
    const affine_skinny_config *config = &choice.config;
    affine_staged_state *state = AFFINE_STATE(affine_staged_state, plan);
    state->x = choice.x;
    state->x.smem_offset = (unsigned)(config->warps_n * config->warps_k * config->stage_count * config->stage_bytes);
    state->x.ring_bytes = (unsigned)choice.x.slot_count * choice.x.slot_bytes;
    state->x.copy_stride = 16U << choice.x.log2_row_lanes;
    state->x.team_size = 32 * (unsigned)config->warps_n;
    state->scratch_offset = state->x.smem_offset + (unsigned)config->warps_k * state->x.ring_bytes;
    return affine_skinny_plan(device, config, plan);
}

affine_staged_params affine_staged_make_params(affine_device_state *device, const affine_plan *plan,
                                               const affine_operands *operands)
{
    const affine_staged_state *state = AFFINE_STATE(const affine_staged_state, plan);
    return (affine_staged_params){affine_skinny_make_params(device, plan, operands), state->x, state->scratch_offset};
}

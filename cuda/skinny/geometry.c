#include "cuda/skinny/geometry.h"

#include <stdio.h>

bool affine_skinny_supports(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    const int64_t max_size = INT32_MAX / 16; /* The kernels index rows, bytes of K and blocks in 32 bits. */
    const int64_t row_count = problem->groups * problem->m;
    return problem->k <= max_size && row_count <= 4 * max_size &&
           (problem->is_ragged ? problem->m : row_count) * problem->n <= 4 * max_size;
}

bool affine_skinny_is_aligned(const affine_problem *problem)
{
    return affine_has_aligned_rows(&problem->x, 16) && affine_has_aligned_rows(&problem->w, 16) &&
           affine_get_size_bytes(problem->w.dtype, problem->k) % 16 == 0;
}

bool affine_skinny_converts_x(const affine_problem *problem)
{
    return problem->x.dtype != problem->w.dtype || affine_has_operand(&problem->norm_weight);
}

int64_t affine_skinny_count_lines(const affine_problem *problem, const affine_skinny_config *config)
{
    if (config->term_count > 0)
        return affine_ceil_div(problem->k, AFFINE_SKINNY_STAGED_SPLIT_COLUMNS);
    return affine_ceil_div(affine_get_size_bytes(problem->w.dtype, problem->k), AFFINE_SKINNY_LINE_BYTES);
}

affine_fast_divmod affine_make_fast_divmod(int64_t value)
{
    unsigned shift = 31;
    while (INT64_C(1) << (shift - 31) < value)
        shift++;
    return (affine_fast_divmod){(unsigned)value, (unsigned)affine_ceil_div(INT64_C(1) << shift, value), shift};
}

static int get_block_n(const affine_skinny_config *config)
{
    return config->warps_n * config->instance.tile_n;
}

int64_t affine_skinny_estimate_rows(const affine_problem *problem)
{
    return problem->is_ragged ? affine_min(problem->m, affine_ceil_div(2 * problem->m, problem->groups)) : problem->m;
}

int64_t affine_skinny_count_tiles(const affine_problem *problem, const affine_skinny_config *config)
{
    return affine_count_row_tiles(problem, config->instance.tile_m) *
           affine_ceil_div(affine_get_weight_rows(problem), get_block_n(config));
}

/* Returns the row of a dense w that the kernels number `index`: gate and up rows alternate. */
static int64_t get_weight_row(const affine_problem *problem, int index)
{
    return problem->gated ? affine_get_gated_feature(problem, index / 2, index % 2) : index;
}

static affine_skinny_grid make_grid(const affine_problem *problem, const affine_skinny_config *config,
                                    int64_t line_count)
{
    return (affine_skinny_grid){
        .split_k = affine_make_fast_divmod(config->split_k),
        .tiles_m =
            affine_make_fast_divmod(problem->is_ragged ? 1 : affine_ceil_div(problem->m, config->instance.tile_m)),
        .tiles_n = affine_make_fast_divmod(affine_ceil_div(affine_get_weight_rows(problem), get_block_n(config))),
        .line_count = (unsigned)(line_count / config->split_k),
        .longer_splits = (unsigned)(line_count % config->split_k),
        .warps_k = config->warps_k,
        .log2_warps_k = __builtin_ctz((unsigned)config->warps_k),
        .log2_block_n = __builtin_ctz((unsigned)get_block_n(config)),
        .weight_rows = (int)affine_get_weight_rows(problem),
        .stage_count = config->stage_count,
        .stage_bytes = config->stage_bytes,
        .launch_early = config->launch_early,
        .odd_row_offset = (get_weight_row(problem, 1) - get_weight_row(problem, 0)) * problem->w.row_stride,
        .pair_stride = (get_weight_row(problem, 2) - get_weight_row(problem, 0)) * problem->w.row_stride,
        .tile_m = config->instance.tile_m,
        .term_count = config->term_count,
    };
}

/* Only the first wave of blocks starts while the previous kernel runs, so it gets the whole budget: a quarter of
 * L2, which leaves the rest to the running kernel. */
static void plan_prefetch(const affine_device_properties *properties, const affine_skinny_config *config,
                          affine_skinny_state *state)
{
    const int64_t blocks_per_sm =
        affine_min(properties->shared_memory_bytes / state->launch.smem_bytes, config->instance.blocks_per_sm);
    const int64_t block_count = affine_min(state->launch.blocks, blocks_per_sm * properties->processor_count);
    state->grid.prefetch_blocks = (unsigned)block_count;
    state->grid.prefetch_row_bytes = (unsigned)affine_round_up(
        properties->l2_bytes / 4 / (block_count * get_block_n(config)), AFFINE_SKINNY_LINE_BYTES);
}

bool affine_skinny_uses_cluster(const affine_device_properties *properties, const affine_skinny_config *config)
{
    return properties->architecture >= 90 && config->split_k > 1 && config->split_k <= AFFINE_SKINNY_MAX_CLUSTER;
}

/* A staged kernel's tile is large, so as many of a cluster's blocks as possible share its epilogue. */
static int count_owners(const affine_device_properties *properties, const affine_skinny_config *config)
{
    int count = 1;
    while (config->term_count > 0 && affine_skinny_uses_cluster(properties, config) && 2 * count <= config->split_k &&
           2 * count * AFFINE_SKINNY_STAGED_MAX_ROWS <= get_block_n(config))
        count *= 2;
    return count;
}

/* With a norm, a partial has one more row, for the sums of squares. */
static int64_t count_partial_rows(const affine_problem *problem, int64_t rows)
{
    return rows + affine_has_operand(&problem->norm_weight);
}

static int64_t get_accumulator_bytes(const affine_problem *problem)
{
    return affine_get_size_bytes(affine_get_accumulator_dtype(problem->x.dtype), 1);
}

static int64_t get_partial_bytes(const affine_problem *problem, const affine_skinny_config *config, int columns)
{
    return count_partial_rows(problem, config->instance.tile_m) * (columns + AFFINE_SKINNY_PARTIAL_PADDING) *
           get_accumulator_bytes(problem);
}

/* The accumulators that one split of a tile sends through global memory. */
static int64_t get_split_size(const affine_problem *problem, const affine_skinny_config *config)
{
    return count_partial_rows(problem, affine_min(problem->m, config->instance.tile_m)) * get_block_n(config);
}

/* The warps' partials reuse the pipeline's memory. A cluster's arrive at any time, so they have their own after it. */
static int64_t get_exchange_offset(const affine_problem *problem, const affine_skinny_config *config)
{
    const int64_t warp_count = config->warps_n * config->warps_k, vector_width = config->term_count > 0 ? 4 : 1;
    const int64_t reducer_count =
        config->split_k > 1 ? 32 * warp_count * vector_width / get_split_size(problem, config) : 1;
    const int64_t partial_count = affine_max(config->warps_k * affine_max(config->term_count, 1), reducer_count);
    return affine_round_up(
        affine_max(partial_count * get_partial_bytes(problem, config, get_block_n(config)),
                   warp_count * config->stage_count * config->stage_bytes + config->extra_smem_bytes),
        16);
}

int64_t affine_skinny_get_smem_bytes(const affine_problem *problem, const affine_device_properties *properties,
                                     const affine_skinny_config *config)
{
    const int owned_columns = get_block_n(config) / count_owners(properties, config);
    const int64_t exchange_bytes = 16 + config->split_k * get_partial_bytes(problem, config, owned_columns);
    return get_exchange_offset(problem, config) + (affine_skinny_uses_cluster(properties, config) ? exchange_bytes : 0);
}

affine_status affine_skinny_plan(affine_device_state *device, const affine_skinny_config *config, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const affine_device_properties *properties = &device->properties;
    const int64_t line_count = affine_skinny_count_lines(problem, config);
    const int64_t tile_count = affine_skinny_count_tiles(problem, config);
    const int64_t smem_bytes = affine_skinny_get_smem_bytes(problem, properties, config);
    const int split_k = config->split_k;
    const bool use_cluster = affine_skinny_uses_cluster(properties, config);
    if (smem_bytes > properties->shared_memory_bytes ||
        (split_k > 1 && (split_k > line_count || tile_count > AFFINE_CUDA_COUNTER_COUNT)))
        return affine_fail_unknown_variant(plan);

    affine_skinny_state *state = AFFINE_STATE(affine_skinny_state, plan);
    state->launch = (affine_launch_config){.function = config->instance.function,
                                           .blocks = tile_count * split_k,
                                           .threads = 32 * (unsigned)(config->warps_n * config->warps_k),
                                           .smem_bytes = (unsigned)smem_bytes,
                                           .cluster_size = use_cluster ? (unsigned)split_k : 0,
                                           .use_pdl = properties->architecture >= 90};
    state->grid = make_grid(problem, config, line_count);
    state->grid.log2_owners = __builtin_ctz((unsigned)count_owners(properties, config));
    if (!affine_has_quantized_weight(problem))
        state->first_gate_row_bytes =
            affine_get_size_bytes(problem->w.dtype, get_weight_row(problem, 0) * problem->w.row_stride);
    if (!problem->is_ragged) /* which finds its weights only after the previous kernel */
        plan_prefetch(properties, config, state);
    if (use_cluster)
        state->grid.exchange_offset = (unsigned)get_exchange_offset(problem, config);
    else if (split_k > 1)
        plan->workspace_bytes =
            (size_t)(tile_count * split_k * get_split_size(problem, config) * get_accumulator_bytes(problem));
    snprintf(plan->detail, sizeof plan->detail, "tile %dx%d, warps_k %d, %d stages, split_k %d%s",
             config->instance.tile_m, get_block_n(config), config->warps_k, (int)affine_max(config->stage_count, 1),
             split_k, config->launch_early ? ", early launch" : "");
    return affine_cuda_set_max_dynamic_smem(device, config->instance.function);
}

affine_skinny_params affine_skinny_make_params(affine_device_state *device, const affine_plan *plan,
                                               const affine_operands *operands)
{
    const affine_skinny_state *state = AFFINE_STATE(const affine_skinny_state, plan);
    affine_skinny_params params = {plan->problem, *operands, state->grid,
                                   affine_get_cuda_device(device)->arrival_counters};
    if (state->first_gate_row_bytes > 0)
        params.operands.w = (const char *)operands->w + state->first_gate_row_bytes;
    return params;
}

affine_status affine_skinny_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_skinny_params params = affine_skinny_make_params(device, plan, operands);
    return affine_cuda_launch(device, &AFFINE_STATE(const affine_skinny_state, plan)->launch, &params);
}

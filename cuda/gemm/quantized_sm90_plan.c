/* The kernel table entry of the wgmma kernel for quantized weights, and the selection of its tile and split-K. */
#include "cuda/gemm/quantized_sm90.h"
#include "cuda/kernel_table.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    int tile_rows; /* 0 is 64 up to that many rows per group, and otherwise 128 */
    int warpgroups, split_k;
    bool fills_sm; /* Two warpgroups take more stages of x, rather than leave room for a second block. */
} launch_choice;

enum { MAX_SPLIT_K = 8, MAX_BATCH_INVARIANT_SPLIT_K = 4, WARPGROUP_THREADS = 128, WARPGROUP_TILES = 4 };

/* The first is select_config's choice. */
static const launch_choice variants[] = {
    {0, 0, 0, false},  {0, 2, 1, false},  {0, 2, 2, false}, {0, 2, 3, false}, {0, 2, 4, false}, {0, 2, 6, false},
    {0, 2, 8, false},  {0, 2, 1, true},   {0, 2, 2, true},  {0, 2, 4, true},  {0, 3, 1, true},  {0, 3, 2, true},
    {0, 3, 4, true},   {0, 4, 1, true},   {0, 4, 2, true},  {0, 4, 3, true},  {0, 4, 4, true},  {0, 4, 8, true},
    {64, 2, 1, false}, {64, 2, 2, false}, {64, 4, 1, true}, {64, 4, 2, true},
};

enum {
    CAPABILITIES = AFFINE_GEMM_CAPABILITIES_16_BIT & ~AFFINE_CAPABILITY_TRANSPOSES,
    FUSED_CAPABILITIES = CAPABILITIES | AFFINE_CAPABILITY_QUANTIZED | AFFINE_CAPABILITY_GATE_LAYOUTS |
                         AFFINE_CAPABILITY_MATRIX_BIAS | AFFINE_CAPABILITY_MIXED_DTYPES,
};
static const affine_fused_features fused_features = {.capabilities = FUSED_CAPABILITIES};

static bool is_power_of_two(int32_t value)
{
    return (value & (value - 1)) == 0;
}

static affine_quantized_matrix make_stage_tile(const affine_problem *problem)
{
    affine_quantization quantization = problem->w_quantization;
    if (quantization.group_size > AFFINE_STAGE_COLUMNS || !is_power_of_two(quantization.group_size))
        quantization.group_size = AFFINE_STAGE_COLUMNS;
    return affine_make_quantized_matrix(NULL, quantization, AFFINE_TILE_ROWS, AFFINE_STAGE_COLUMNS);
}

/* `unit_columns` share a unit of the plane, which has `row_bytes` for each row. */
static affine_parameter_plane make_plane(int64_t start, int64_t k, int64_t unit_columns, int64_t row_bytes)
{
    if (start == 0)
        return (affine_parameter_plane){0};
    const int64_t unit_bytes = AFFINE_TILE_ROWS * row_bytes;
    const int64_t stage_units =
        is_power_of_two((int32_t)unit_columns) ? affine_ceil_div(AFFINE_STAGE_COLUMNS, unit_columns) : 1;
    uint32_t shift = 0;
    while ((int64_t)AFFINE_STAGE_COLUMNS << shift < unit_columns)
        shift++;
    return (affine_parameter_plane){(uint32_t)start, (uint32_t)(start + affine_ceil_div(k, unit_columns) * unit_bytes),
                                    (uint32_t)(stage_units * unit_bytes), shift};
}

/* Describes w, with no tiling. */
static affine_quantized_gemm make_gemm(const affine_problem *problem)
{
    const affine_quantized_layout layout = affine_get_quantized_weight(problem, NULL).layout;
    const int64_t k = problem->k, group_size = problem->w_quantization.group_size;
    const int64_t scale_bytes = affine_get_scale_bytes(problem->w_quantization.scale_type);
    return (affine_quantized_gemm){
        .stage_count = (unsigned)affine_ceil_div(k, AFFINE_STAGE_COLUMNS),
        .last_tile = (unsigned)((affine_get_weight_rows(problem) - 1) / AFFINE_TILE_ROWS),
        .tile_bytes = (unsigned)layout.tile_bytes,
        .code_bytes = (unsigned)layout.scales,
        .matrix_bytes = layout.matrix_bytes,
        .stage_tile = make_stage_tile(problem),
        .planes = {make_plane(layout.scales, k, group_size, scale_bytes),
                   make_plane(layout.zero_points, k, group_size, 1),
                   make_plane(layout.offsets, k, group_size, scale_bytes),
                   make_plane(layout.super_scales, k, AFFINE_SUPER_GROUP_SIZE, sizeof(uint16_t)),
                   make_plane(layout.super_offsets, k, AFFINE_SUPER_GROUP_SIZE, sizeof(uint16_t)),
                   make_plane(layout.row_scales, k, affine_round_up(k, AFFINE_STAGE_COLUMNS), sizeof(float))},
    };
}

static affine_tiling make_tiling(const affine_problem *problem, launch_choice choice)
{
    return affine_make_tiling(problem, choice.tile_rows, choice.warpgroups);
}

/* The time of the busiest SM, in clocks of an H100. */
static double estimate_cost(const affine_problem *problem, int sm_count, launch_choice choice)
{
    const double bits = affine_get_code_bits(problem->w_quantization.format);
    const double rows = choice.tile_rows, features = choice.warpgroups * AFFINE_FRAGMENT_N;
    const int64_t block_count = affine_estimate_tile_count(problem, make_tiling(problem, choice)) * choice.split_k;
    /* A cluster's SMs are in one GPC of 16 or 18, so large clusters leave some idle. */
    const int usable_sm_count = sm_count - (choice.split_k > 4 ? sm_count / 8 : choice.split_k > 2 ? sm_count / 32 : 0);
    const double sm_blocks = (double)affine_ceil_div(block_count, usable_sm_count);
    const bool shares_sm = choice.warpgroups == 2 && sm_blocks > 1;

    /* For 16 columns of K: the tensor cores, dequantization with few or many warps to hide its latency, and L2. */
    const double dequantize_clocks = (choice.warpgroups == 2 && !shares_sm ? 40 : 32) + 2 * bits;
    const double l2_bytes = 32 * fmin(rows, (double)problem->m) + 2 * bits * features;
    const double step_clocks = fmax(choice.warpgroups * fmax(rows / 2, dequantize_clocks), l2_bytes / 36);
    const double step_count = 8 * (double)affine_ceil_div(problem->k, (int64_t)AFFINE_STAGE_COLUMNS * choice.split_k);
    /* Filling the pipeline, the epilogue, and reading the other blocks' sums. A second block hides half of this. */
    const double overhead_clocks =
        2500 + rows * features / 6 / choice.split_k + (choice.split_k > 1 ? 1500 + rows * features / 8 : 0);
    return sm_blocks * (step_count * step_clocks + overhead_clocks * (shares_sm ? 0.5 : 1));
}

/* Tries each split-K from `min_split_k` to `max_split_k`. */
static launch_choice find_cheapest_config(const affine_problem *problem, int sm_count, int min_split_k, int max_split_k)
{
    launch_choice best = {64, 2, min_split_k, false};
    double min_cost = INFINITY;
    for (int split_k = min_split_k; split_k <= max_split_k; split_k++) {
        for (int tile_rows = 64; tile_rows <= 128; tile_rows *= 2) {
            for (int warpgroups = 2; warpgroups <= AFFINE_MAX_WARPGROUPS; warpgroups++) {
                const launch_choice choice = {tile_rows, warpgroups, split_k, warpgroups > 2};
                const double cost = estimate_cost(problem, sm_count, choice);
                if (cost < min_cost) {
                    min_cost = cost;
                    best = choice;
                }
            }
        }
    }
    /* With 128 rows, half of an SM has room for only two stages of x. */
    best.fills_sm |= best.tile_rows == 128 && (int64_t)make_tiling(problem, best).count * best.split_k <= sm_count;
    return best;
}

static launch_choice select_config(const affine_problem *problem, int sm_count)
{
    const int max_split_k =
        (int)affine_min(affine_min(MAX_SPLIT_K, sm_count), affine_ceil_div(problem->k, AFFINE_STAGE_COLUMNS));
    if (!problem->is_batch_invariant)
        return find_cheapest_config(problem, sm_count, 1, max_split_k);
    /* Only split-K changes the order of summation, so every m gets the one that suits a single tile of rows. */
    affine_problem one_tile = *problem;
    one_tile.m = 64;
    const int split_k =
        find_cheapest_config(&one_tile, sm_count, 1, (int)affine_min(max_split_k, MAX_BATCH_INVARIANT_SPLIT_K)).split_k;
    return find_cheapest_config(problem, sm_count, split_k, split_k);
}

/* Sets the number of stages of x, and returns the block's shared memory. */
static unsigned allocate_shared_memory(affine_quantized_gemm *gemm, launch_choice choice, int64_t max_block_bytes)
{
    enum { RESERVED_BYTES = 1024 /* by CUDA, per block */, BARRIER_BYTES = 2 * AFFINE_MAX_X_STAGES * sizeof(uint64_t) };
    const int code_bits = affine_get_code_bits(gemm->stage_tile.quantization.format);
    const int64_t ring_bytes =
        AFFINE_WEIGHT_STAGE_COUNT(code_bits) * gemm->stage_tile.layout.tile_bytes * choice.warpgroups * WARPGROUP_TILES;
    const int64_t x_stage_bytes = affine_get_size_bytes(AFFINE_F16, (int64_t)choice.tile_rows * AFFINE_STAGE_COLUMNS);
    const int64_t sums_bytes = affine_get_size_bytes(
        AFFINE_F32, (int64_t)choice.tile_rows * (choice.warpgroups * AFFINE_FRAGMENT_N + AFFINE_SUMS_PADDING));
    const int64_t limit_bytes = choice.fills_sm ? max_block_bytes : (max_block_bytes - RESERVED_BYTES) / 2;
    gemm->x_stage_count = (unsigned)affine_min(
        affine_max((limit_bytes - BARRIER_BYTES - ring_bytes) / x_stage_bytes, 2), AFFINE_MAX_X_STAGES);
    gemm->barriers_offset = (unsigned)affine_max(gemm->x_stage_count * x_stage_bytes + ring_bytes, sums_bytes);
    return gemm->barriers_offset + BARRIER_BYTES;
}

static affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const affine_unfused unfused = affine_unfuse_features(problem, fused_features);
    if (affine_has_passes(&unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    affine_quantized_sm90_state *state = AFFINE_STATE(affine_quantized_sm90_state, plan);
    affine_quantized_gemm *gemm = &state->gemm;
    *gemm = make_gemm(problem);
    const launch_choice default_choice = select_config(problem, device->properties.processor_count);
    launch_choice choice = plan->variant ? variants[plan->variant] : default_choice;
    if (choice.split_k > (int)gemm->stage_count ||
        (problem->is_batch_invariant && choice.split_k != default_choice.split_k))
        return affine_fail_unknown_variant(plan);
    if (choice.tile_rows == 0)
        choice.tile_rows = problem->m <= 64 * (problem->is_ragged ? problem->groups : 1) ? 64 : 128;
    gemm->tiling = make_tiling(problem, choice);
    gemm->split_k = (unsigned)choice.split_k;
    /* A box that overhangs x loads slowly. The rows that it omits only have sums that are never stored. */
    gemm->x_box_rows = (unsigned)affine_min(choice.tile_rows, problem->m);
    state->launch = (affine_launch_config){
        .function = affine_quantized_sm90_get_function(problem->x.dtype, choice.tile_rows),
        .blocks = (int64_t)gemm->tiling.count * choice.split_k,
        .threads = (unsigned)choice.warpgroups * WARPGROUP_THREADS,
        .smem_bytes = allocate_shared_memory(gemm, choice, device->properties.shared_memory_bytes),
        .cluster_size = gemm->split_k,
        .use_pdl = true};
    int cluster_count = 0;
    AFFINE_TRY(affine_cuda_set_max_dynamic_smem(device, state->launch.function));
    AFFINE_TRY(affine_count_clusters(device, &state->launch, &cluster_count));
    if (cluster_count == 0)
        return affine_fail_unknown_variant(plan);
    const affine_weight_format format = problem->w_quantization.format;
    plan->input_rounding.w_rounding_count = format == AFFINE_WEIGHT_NF4 || format == AFFINE_WEIGHT_BNB_FP4 ? 3 : 2;
    snprintf(plan->detail, sizeof plan->detail, "tile %dx%d, %u stages, split_k %d", choice.tile_rows,
             choice.warpgroups * AFFINE_FRAGMENT_N, gemm->x_stage_count, choice.split_k);
    return affine_find_tensor_map_encoder(&state->encoder);
}

static affine_status run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return (plan->inner ? affine_unfused_run : affine_quantized_sm90_run)(device, plan, operands);
}

/* A stage must have whole groups, or lie in one. */
static bool has_supported_groups(const affine_problem *problem)
{
    const affine_quantization *quantization = &problem->w_quantization;
    const bool allows_half_blocks =
        (quantization->format == AFFINE_WEIGHT_INT6 || quantization->format == AFFINE_WEIGHT_FP4) &&
        !quantization->has_zero_points && !quantization->has_offsets;
    if (!is_power_of_two(quantization->group_size))
        return quantization->group_size >= problem->k;
    return quantization->group_size >= (allows_half_blocks ? AFFINE_BLOCK_COLUMNS / 2 : AFFINE_BLOCK_COLUMNS);
}

static bool supports_fused(const affine_problem *problem, const affine_device_properties *properties)
{
    enum { MAX_K = 1 << 26 }; /* Offsets within a tile have 32 bits. */
    if (!(properties->features & AFFINE_CUDA_SM90A) || !affine_has_quantized_weight(problem) ||
        problem->w_quantization.has_order || !has_supported_groups(problem) || problem->k > MAX_K ||
        !affine_gemm_supports(problem) || !affine_x_tensor_map_supports(problem))
        return false;
    const affine_quantized_layout stage = make_stage_tile(problem).layout;
    return stage.tile_bytes - stage.scales <= AFFINE_MAX_STAGE_PARAMETER_BYTES;
}

static bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, fused_features, supports_fused);
}

const affine_kernel affine_cuda_quantized_sm90 = {
    .name = "cuda.quantized_sm90",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = FUSED_CAPABILITIES | AFFINE_CAPABILITY_NORM,
    .variant_count = AFFINE_COUNT(variants),
    .tile = {.m = 128, .n = AFFINE_MAX_WARPGROUPS * AFFINE_FRAGMENT_N, .k = AFFINE_STAGE_COLUMNS},
    .supports = supports,
    .plan = create_plan,
    .run = run,
};

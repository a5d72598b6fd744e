/* The kernel table entries of the mma.sync kernel, and the selection of its tile and split-K. */
#include "cuda/gemm/sm80.h"
#include "cuda/kernel_table.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    int tile_m, split_k;
    unsigned stage_count; /* 0 is the most that keep the instance's blocks_per_sm */
} launch_choice;

enum { VARIANTS_16_BIT_ONLY = 4, TILE_N = AFFINE_SM80_FRAGMENTS_N * AFFINE_FRAGMENT_N };

/* The first is select_config's choice. */
static const launch_choice variants[] = {
    {0, 0, 0},  {128, 1, 3}, {64, 1, 3}, {128, 1, 4}, {64, 1, 4},  {128, 2, 0}, {64, 2, 0},  {128, 4, 0},
    {64, 4, 0}, {128, 8, 0}, {64, 8, 0}, {64, 16, 0}, {256, 1, 3}, {256, 1, 4}, {256, 2, 0}, {256, 4, 0},
};

/* Estimated time, in units of one tile row times one element of K. Loading w costs 16 rows. A block's prologue and
 * epilogue cost 160 elements of K, or 64 if overlapped with a second block; a block sized for two per SM that runs
 * alone stalls 20% of the time. Each split-K partial written or read costs 96. */
static double estimate_cost(launch_choice choice, int blocks_per_sm, int sm_count, int64_t tile_count, int extent_k)
{
    const int64_t waves = affine_ceil_div(tile_count * choice.split_k, sm_count);
    const bool shares_sm = blocks_per_sm > 1, is_only_block = !shares_sm || waves == 1;
    const double length =
        (double)extent_k / choice.split_k * (shares_sm && is_only_block ? 1.25 : 1) + (is_only_block ? 160 : 64);
    return (double)waves * (choice.tile_m + 16) * length +
           96.0 * choice.tile_m * affine_count_split_k_steps(choice.split_k);
}

static launch_choice select_config(const affine_problem *problem, const affine_device_properties *properties,
                                   const affine_gemm *gemm)
{
    static const int tile_heights[] = {128, 64, 256};
    launch_choice best = {0};
    double min_cost = INFINITY;
    for (size_t i = 0; i < AFFINE_COUNT(tile_heights); i++) {
        const affine_gemm_instance instance = affine_sm80_get_instance(problem->x.dtype, tile_heights[i]);
        if (!instance.function)
            continue;
        const int64_t tile_count =
            affine_estimate_tile_count(problem, affine_make_tiling(problem, tile_heights[i], AFFINE_SM80_FRAGMENTS_N));
        const int max_split_k = affine_get_max_split_k(properties, gemm, tile_count, instance.threads / 32);
        for (launch_choice choice = {tile_heights[i], 1, 0}; choice.split_k <= max_split_k; choice.split_k++) {
            const double cost =
                estimate_cost(choice, instance.blocks_per_sm, properties->processor_count, tile_count, gemm->extent_k);
            if (cost < min_cost) {
                min_cost = cost;
                best = choice;
            }
        }
    }
    return best;
}

static unsigned select_stage_count(const affine_device_properties *properties, const affine_gemm_instance *instance)
{
    const int64_t reserved_bytes = 1024; /* shared memory that CUDA reserves per block */
    const int64_t bytes_per_block =
        (properties->shared_memory_bytes + reserved_bytes) / instance->blocks_per_sm - reserved_bytes;
    return AFFINE_SM80_MIN_STAGES + ((AFFINE_SM80_MIN_STAGES + 1) * instance->stage_bytes <= bytes_per_block);
}

static affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const affine_device_properties *properties = &device->properties;
    affine_unfused unfused;
    if (affine_gemm_unfuse(problem, &unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    affine_sm80_state *state = AFFINE_STATE(affine_sm80_state, plan);
    affine_gemm *gemm = &state->base.gemm;
    *gemm = affine_make_gemm(plan);
    const launch_choice choice = plan->variant ? variants[plan->variant] : select_config(problem, properties, gemm);
    const affine_gemm_instance instance = affine_sm80_get_instance(problem->x.dtype, choice.tile_m);
    gemm->tiling = affine_make_tiling(problem, choice.tile_m, AFFINE_SM80_FRAGMENTS_N);
    if (choice.split_k > affine_get_max_split_k(properties, gemm, gemm->tiling.count, instance.threads / 32))
        return affine_fail_unknown_variant(plan);
    affine_set_split_k(gemm, choice.split_k, plan);
    state->stage_count = choice.stage_count ? choice.stage_count : select_stage_count(properties, &instance);
    state->base.launch = (affine_launch_config){.function = instance.function,
                                                .blocks = (int64_t)gemm->tiling.count * gemm->split_k,
                                                .threads = (unsigned)instance.threads,
                                                .smem_bytes = state->stage_count * instance.stage_bytes,
                                                .use_pdl = properties->architecture >= 90};
    snprintf(plan->detail, sizeof plan->detail, "tile %dx%d, %u stages, split_k %d", choice.tile_m, TILE_N,
             state->stage_count, gemm->split_k);
    return affine_gemm_load(device, &state->base);
}

static affine_status run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return (plan->inner ? affine_unfused_run : affine_sm80_run)(device, plan, operands);
}

static bool supports_fused(const affine_problem *problem, const affine_device_properties *properties)
{
    return properties->architecture >= 80 && affine_gemm_supports(problem);
}

static bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, affine_gemm_get_fused_features(problem), supports_fused);
}

const affine_kernel affine_cuda_gemm_sm80 = {
    .name = "cuda.gemm_sm80",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_GEMM_CAPABILITIES_16_BIT | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = AFFINE_COUNT(variants),
    .tile = {.m = 128, .n = TILE_N, .k = 32},
    .supports = supports,
    .plan = create_plan,
    .run = run,
};

const affine_kernel affine_cuda_f32_sm80 = {
    .name = "cuda.f32_sm80",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_CAPABILITY_F32 | AFFINE_GEMM_CAPABILITIES | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = AFFINE_COUNT(variants) - VARIANTS_16_BIT_ONLY,
    .tile = {.m = 128, .n = TILE_N, .k = 2 * AFFINE_HI_LO_BLOCK_K},
    .supports = supports,
    .plan = create_plan,
    .run = run,
};

/* The kernel table entries of the wgmma kernel, and the selection of its tile, cluster size and split-K. */
#include "cuda/gemm/sm90.h"
#include "cuda/kernel_table.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    int fragments_n, cluster_size, split_k;
} launch_choice;

enum { VARIANTS_16_BIT_ONLY = 2, CONSUMER_WARPS = 8 };

/* The first is select_config's choice. */
static const launch_choice variants[] = {
    {0, 0, 0}, {2, 1, 1}, {2, 2, 1}, {2, 1, 2}, {2, 2, 2}, {2, 1, 4}, {2, 1, 8}, {2, 1, 16}, {3, 1, 1}, {3, 2, 1},
};

/* One tile covers a cluster. */
static affine_tiling make_tiling(const affine_problem *problem, launch_choice choice)
{
    return affine_make_tiling(problem, choice.cluster_size * AFFINE_SM90_TILE_M, choice.fragments_n);
}

static int get_max_split_k(const affine_problem *problem, const affine_device_properties *properties,
                           const affine_gemm *gemm, launch_choice choice)
{
    const int64_t block_tiles = (int64_t)make_tiling(problem, choice).count * choice.cluster_size;
    return choice.fragments_n == 2 ? affine_get_max_split_k(properties, gemm, block_tiles, CONSUMER_WARPS) : 1;
}

/* The time of the busiest SM, in nanoseconds on an H100. A K tile costs its shared memory traffic, and less in a
 * cluster, which has less L2 traffic. */
static double estimate_cost(const affine_problem *problem, const affine_device_properties *properties,
                            const affine_gemm *gemm, launch_choice choice)
{
    const double k_tile_ns =
        (gemm->emulates_f32 ? 500 : 140 + 105 * choice.fragments_n) * (choice.cluster_size > 1 ? 1 : 1.1);
    const double unit_ns = 600, partial_ns = gemm->emulates_f32 ? 700 : 1100;
    const int64_t waves =
        affine_ceil_div(affine_estimate_tile_count(problem, make_tiling(problem, choice)) * choice.split_k,
                        properties->processor_count / choice.cluster_size);
    const int64_t k_tile_count = affine_ceil_div(gemm->extent_k, (int64_t)AFFINE_TMA_BOX * choice.split_k);
    return (double)waves *
           ((double)k_tile_count * k_tile_ns + unit_ns + partial_ns * affine_count_split_k_steps(choice.split_k));
}

static launch_choice select_config(const affine_problem *problem, const affine_device_properties *properties,
                                   const affine_gemm *gemm)
{
    launch_choice best = {0};
    double min_cost = INFINITY;
    for (int cluster_size = (int)affine_min(properties->processor_count, 2); cluster_size >= 1; cluster_size--) {
        for (int fragments_n = 2; affine_sm90_get_instance(problem->x.dtype, fragments_n).function && fragments_n <= 3;
             fragments_n++) {
            launch_choice choice = {fragments_n, cluster_size, 1};
            for (const int max_split_k = get_max_split_k(problem, properties, gemm, choice);
                 choice.split_k <= max_split_k; choice.split_k++) {
                const double cost = estimate_cost(problem, properties, gemm, choice);
                if (cost < min_cost) {
                    min_cost = cost;
                    best = choice;
                }
            }
        }
    }
    return best;
}

static affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    affine_unfused unfused;
    if (affine_gemm_unfuse(problem, &unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    affine_sm90_state *state = AFFINE_STATE(affine_sm90_state, plan);
    affine_gemm *gemm = &state->base.gemm;
    *gemm = affine_make_gemm(plan);
    const launch_choice choice =
        plan->variant ? variants[plan->variant] : select_config(problem, &device->properties, gemm);
    if (choice.split_k > get_max_split_k(problem, &device->properties, gemm, choice))
        return affine_fail_unknown_variant(plan);
    gemm->tiling = make_tiling(problem, choice);
    affine_set_split_k(gemm, choice.split_k, plan);

    const affine_gemm_instance instance = affine_sm90_get_instance(problem->x.dtype, choice.fragments_n);
    affine_launch_config *launch = &state->base.launch;
    *launch = (affine_launch_config){.function = instance.function,
                                     .threads = (unsigned)instance.threads,
                                     .smem_bytes = instance.smem_bytes,
                                     .cluster_size = (unsigned)choice.cluster_size,
                                     .use_pdl = true};
    int cluster_count = 0;
    AFFINE_TRY(affine_gemm_load(device, &state->base));
    AFFINE_TRY(affine_count_clusters(device, launch, &cluster_count));
    if (cluster_count == 0)
        return affine_fail_unknown_variant(plan);
    launch->blocks = affine_min(cluster_count, (int64_t)gemm->tiling.count * gemm->split_k) * choice.cluster_size;
    snprintf(plan->detail, sizeof plan->detail, "tile %dx%d, cluster %d, split_k %d", AFFINE_SM90_TILE_M,
             choice.fragments_n * AFFINE_FRAGMENT_N, choice.cluster_size, gemm->split_k);
    return affine_find_tensor_map_encoder(&state->encoder);
}

static affine_status run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return (plan->inner ? affine_unfused_run : affine_sm90_run)(device, plan, operands);
}

static bool supports_fused(const affine_problem *problem, const affine_device_properties *properties)
{
    if (!(properties->features & AFFINE_CUDA_SM90A) || !affine_gemm_supports(problem))
        return false;
    affine_plan plan = {.problem = *problem};
    const affine_gemm gemm = affine_make_gemm(&plan);
    return affine_tensor_map_supports(problem, &gemm, AFFINE_INPUT_X) &&
           affine_tensor_map_supports(problem, &gemm, AFFINE_INPUT_W);
}

static bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, affine_gemm_get_fused_features(problem), supports_fused);
}

const affine_kernel affine_cuda_gemm_sm90 = {
    .name = "cuda.gemm_sm90",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_GEMM_CAPABILITIES_16_BIT | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = AFFINE_COUNT(variants),
    .tile = {.m = AFFINE_SM90_TILE_M, .n = 3 * AFFINE_FRAGMENT_N, .k = AFFINE_TMA_BOX},
    .supports = supports,
    .plan = create_plan,
    .run = run,
};

const affine_kernel affine_cuda_f32_sm90 = {
    .name = "cuda.f32_sm90",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_CAPABILITY_F32 | AFFINE_GEMM_CAPABILITIES | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = AFFINE_COUNT(variants) - VARIANTS_16_BIT_ONLY,
    .tile = {.m = AFFINE_SM90_TILE_M, .n = 2 * AFFINE_FRAGMENT_N, .k = 2 * AFFINE_HI_LO_BLOCK_K},
    .supports = supports,
    .plan = create_plan,
    .run = run,
};

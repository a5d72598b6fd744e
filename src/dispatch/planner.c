#include "dispatch/planner.h"

#include "dispatch/block_search.h"

#include <stdio.h>

/* The CPU has no limit: its workspace is a cache-sized buffer per thread, and blocks that depended on the thread count
 * would change the results. */
static size_t get_workspace_limit_bytes(const affine_planner *planner)
{
    return planner->device->ops->device == AFFINE_DEVICE_CPU ? SIZE_MAX : AFFINE_GPU_WORKSPACE_LIMIT_BYTES;
}

/* A forced kernel has no alternative, and row counts that differ must not select different kernels for a
 * batch-invariant problem. The kernels of ragged and quantized problems bound their own workspace. */
static bool may_exceed_limit(const affine_planner *planner, const affine_kernel *kernel, const affine_problem *problem)
{
    return kernel == planner->forced_kernel || problem->is_batch_invariant || problem->is_ragged ||
           affine_has_quantized_weight(problem);
}

static affine_status plan_within_limit(const affine_planner *planner, const affine_kernel *kernel, int variant,
                                       const affine_problem *problem, affine_blocked_plan **plan)
{
    const affine_status status =
        affine_plan_within_limit(planner->device, kernel, variant, problem, get_workspace_limit_bytes(planner), plan);
    if (status == AFFINE_ERROR_UNSUPPORTED && may_exceed_limit(planner, kernel, problem))
        return affine_plan_within_limit(planner->device, kernel, variant, problem, SIZE_MAX, plan);
    return status;
}

affine_status affine_planner_plan_variant(const affine_planner *planner, const affine_kernel *kernel, int variant,
                                          const affine_problem *problem, affine_blocked_plan **plan)
{
    const affine_device_state *device = planner->device;
    const affine_heuristic only_heuristic[] = {{kernel, NULL, "candidate"}, {0}};
    *plan = NULL;
    if (planner->forced_kernel ? kernel != planner->forced_kernel
                               : !affine_match_heuristic(only_heuristic, problem, &device->properties, device->backend))
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the context does not allow kernel %s for this problem",
                           kernel->name);
    return plan_within_limit(planner, kernel, variant, problem, plan);
}

/* Logs the selection of *plan, or the last error. Returns `status`. */
static affine_status log_selection(const affine_planner *planner, affine_status status, const affine_kernel *kernel,
                                   affine_blocked_plan *const *plan, const char *reason)
{
    if (planner->log && status != AFFINE_OK)
        fprintf(stderr, "affine: skipping %s: %s\n", kernel->name, affine_last_error());
    if (!planner->log || status != AFFINE_OK)
        return status;
    const affine_sizes sizes = (*plan)->block_sizes;
    const char *detail = (*plan)->plans[0].detail;
    char blocks[128] = "";
    if ((*plan)->block_count > 1)
        snprintf(blocks, sizeof blocks, ", in %" PRId64 " blocks of %" PRId64 " x %" PRId64 " -> %" PRId64,
                 (*plan)->block_count, sizes.m, sizes.k, sizes.n);
    fprintf(stderr, "affine: %s: %s%s%s%s: %s\n", affine_format_problem(&(*plan)->problem).text, kernel->name,
            detail[0] ? ", " : "", detail, blocks, reason);
    return status;
}

static affine_status plan_heuristic(affine_planner *planner, const affine_heuristic *heuristic,
                                    const affine_problem *problem, affine_blocked_plan **plan)
{
    AFFINE_TRY(plan_within_limit(planner, heuristic->kernel, 0, problem, plan));
    const affine_problem *block = &(*plan)->plans[0].problem;
    const affine_status status =
        !affine_is_applicable(heuristic, block, &planner->device->properties)
            ? AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the blocks that fit in the workspace limit are too small for it")
            : affine_verify_kernel(planner->device, heuristic->kernel, block, planner->log, &planner->verifier_memory);
    if (status != AFFINE_OK) {
        affine_blocked_plan_destroy(*plan);
        *plan = NULL;
    }
    return status;
}

/* If `failed_kernel` is not NULL, skips every kernel of its backend. */
static affine_status select_by_heuristics(affine_planner *planner, affine_backend backend,
                                          const affine_kernel *failed_kernel, const affine_problem *problem,
                                          affine_blocked_plan **plan)
{
    const affine_device_state *device = planner->device;
    for (const affine_heuristic *heuristic = device->ops->heuristics;
         (heuristic = affine_match_heuristic(heuristic, problem, &device->properties, backend)); heuristic++) {
        if (failed_kernel && heuristic->kernel->backend == failed_kernel->backend)
            continue;
        const affine_status status = plan_heuristic(planner, heuristic, problem, plan);
        if (log_selection(planner, status, heuristic->kernel, plan, heuristic->reason) != AFFINE_ERROR_UNSUPPORTED)
            return status;
    }
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "no kernel can run %s", affine_format_problem(problem).text);
}

affine_status affine_planner_select_plan(affine_planner *planner, const affine_problem *problem,
                                         affine_blocked_plan **plan)
{
    affine_status status = AFFINE_ERROR_UNSUPPORTED;
    int variant = 0;
    const affine_kernel *kernel =
        affine_is_tunable(problem) ? affine_tuning_cache_find(planner->tuning_cache, problem, &variant) : NULL;
    if (kernel)
        status = log_selection(planner, affine_planner_plan_variant(planner, kernel, variant, problem, plan), kernel,
                               plan, "autotuned");
    if (status != AFFINE_ERROR_UNSUPPORTED)
        return status;
    if ((kernel = planner->forced_kernel))
        return log_selection(planner, plan_within_limit(planner, kernel, 0, problem, plan), kernel, plan, "forced");
    status = select_by_heuristics(planner, planner->device->backend, NULL, problem, plan);
    if (status == AFFINE_ERROR_UNSUPPORTED && planner->device->backend == AFFINE_BACKEND_CUBLAS)
        status = select_by_heuristics(planner, AFFINE_BACKEND_AUTO, NULL, problem, plan);
    return status;
}

/* cuBLASLt may reject at launch an algorithm that its heuristic returned: try the next, then a custom kernel. */
static affine_status select_fallback_plan(affine_planner *planner, affine_plan_slot *slot)
{
    const affine_problem problem = slot->plan->problem;
    const affine_kernel *kernel = slot->plan->plans[0].kernel;
    int variant = slot->plan->plans[0].variant;
    affine_plan_cache_evict(slot);
    affine_status status = AFFINE_ERROR_UNSUPPORTED;
    while (status == AFFINE_ERROR_UNSUPPORTED && ++variant < kernel->variant_count)
        status = plan_within_limit(planner, kernel, variant, &problem, &slot->plan);
    log_selection(planner, status, kernel, &slot->plan, "fallback after a variant was rejected at launch");
    if (status == AFFINE_ERROR_UNSUPPORTED && !planner->forced_kernel && kernel->backend != AFFINE_BACKEND_CUSTOM)
        return select_by_heuristics(planner, AFFINE_BACKEND_AUTO, kernel, &problem, &slot->plan);
    return status;
}

static affine_status get_or_create_plan(affine_planner *planner, const affine_problem *problem, affine_plan_slot **slot)
{
    *slot = affine_plan_cache_get_slot(&planner->plan_cache, problem);
    if ((*slot)->plan)
        return AFFINE_OK;
    AFFINE_TRY(affine_planner_select_plan(planner, problem, &(*slot)->plan));
    if (!affine_is_tunable(problem))
        return AFFINE_OK;
    const affine_status status = affine_tuning_key_set_add(&planner->used_keys, planner->device->ops, problem);
    if (status != AFFINE_OK)
        affine_plan_cache_evict(*slot);
    return status;
}

/* Finds the plan and its packed weight. Without a packed weight, the problem runs as an unfrozen one. */
static affine_status get_runnable_plan(affine_planner *planner, const affine_problem *problem,
                                       affine_packed_weight_cache *packed_weights, affine_plan_slot **slot,
                                       const void **packed_w)
{
    *packed_w = NULL;
    AFFINE_TRY(get_or_create_plan(planner, problem, slot));
    const affine_plan *plan = &(*slot)->plan->plans[0];
    if (!plan->pack_weight)
        return AFFINE_OK;
    if (packed_weights)
        AFFINE_TRY(affine_get_packed_weight(planner->device, packed_weights, plan, packed_w));
    if (*packed_w)
        return AFFINE_OK;
    affine_problem unfrozen_problem = *problem;
    unfrozen_problem.w_frozen = false;
    return get_or_create_plan(planner, &unfrozen_problem, slot);
}

static affine_status reserve_workspace(const affine_planner *planner, const affine_blocked_plan *plan)
{
    return affine_workspace_reserve(planner->device, &planner->device->workspace, plan->workspace_bytes);
}

affine_status affine_planner_prepare(affine_planner *planner, const affine_problem *problem,
                                     affine_packed_weight_cache *packed_weights)
{
    affine_plan_slot *slot;
    const void *packed_w;
    AFFINE_TRY(get_runnable_plan(planner, problem, packed_weights, &slot, &packed_w));
    return reserve_workspace(planner, slot->plan);
}

affine_status affine_planner_run(affine_planner *planner, const affine_problem *problem,
                                 const affine_operands *operands, affine_packed_weight_cache *packed_weights,
                                 const char **kernel_name)
{
    affine_operands plan_operands = *operands;
    if (problem->is_ragged && planner->device->ops->get_offsets_error_word)
        AFFINE_TRY(planner->device->ops->get_offsets_error_word(planner->device, &plan_operands.offsets_error_word));
    for (;;) {
        affine_plan_slot *slot;
        AFFINE_TRY(get_runnable_plan(planner, problem, packed_weights, &slot, &plan_operands.packed_w));
        const affine_status status = affine_blocked_plan_run(planner->device, slot->plan, plan_operands);
        if (status == AFFINE_OK)
            *kernel_name = slot->plan->plans[0].kernel->name;
        if (status != AFFINE_ERROR_UNSUPPORTED)
            return status;
        AFFINE_TRY(select_fallback_plan(planner, slot));
    }
}

bool affine_planner_is_tuned(const affine_planner *planner, const affine_blocked_plan *plan)
{
    int variant = 0;
    return affine_tuning_cache_find(planner->tuning_cache, &plan->problem, &variant) == plan->plans[0].kernel &&
           variant == plan->plans[0].variant;
}

affine_status affine_planner_apply_tuning(affine_planner *planner)
{
    affine_status status = AFFINE_OK;
    for (size_t i = 0; i < AFFINE_PLAN_SLOTS; i++) {
        affine_plan_slot *slot = &planner->plan_cache.slots[i];
        if (!slot->plan || !affine_is_tunable(&slot->plan->problem) || affine_planner_is_tuned(planner, slot->plan))
            continue;
        const affine_problem problem = slot->plan->problem;
        affine_plan_cache_evict(slot); /* after a failure too, so that no outdated plan remains */
        if (status == AFFINE_OK && (status = affine_planner_select_plan(planner, &problem, &slot->plan)) == AFFINE_OK)
            status = reserve_workspace(planner, slot->plan);
    }
    return status;
}

void affine_planner_clear(affine_planner *planner)
{
    affine_plan_cache_clear(&planner->plan_cache);
    affine_tuning_key_set_clear(&planner->used_keys);
    affine_verifier_memory_clear(&planner->verifier_memory);
}

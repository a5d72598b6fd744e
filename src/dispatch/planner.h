/* Maps a problem to a plan: from the plan cache, a tuned result, the forced kernel or the device's heuristics. */
#ifndef AFFINE_DISPATCH_PLANNER_H
#define AFFINE_DISPATCH_PLANNER_H

#include "core/packed_weight.h"
#include "dispatch/plan_cache.h"
#include "dispatch/tuning_file.h"
#include "dispatch/tuning_keys.h"
#include "dispatch/verifier.h"

/* Every member but `device` may be zero. */
typedef struct {
    affine_device_state *device;
    const affine_kernel *forced_kernel; /* or NULL */
    affine_tuning_cache *tuning_cache;  /* autotuning results, or NULL */
    bool log;
    affine_tuning_key_set used_keys; /* of every problem planned so far, which the plan cache may have evicted */
    affine_verifier_memory *verifier_memory;
    affine_plan_cache plan_cache;
} affine_planner;

/* Gets or creates the problem's plan, reserves its workspace and packs its weight. `packed_weights` belongs to the
 * problem's w, and is NULL unless problem->w_frozen. */
affine_status affine_planner_prepare(affine_planner *planner, const affine_problem *problem,
                                     affine_packed_weight_cache *packed_weights);
/* Prepares and runs the problem. Sets *kernel_name on success. */
affine_status affine_planner_run(affine_planner *planner, const affine_problem *problem,
                                 const affine_operands *operands, affine_packed_weight_cache *packed_weights,
                                 const char **kernel_name);
/* Frees everything that the planner has created. */
void affine_planner_clear(affine_planner *planner);

/* The autotuner's interface. The caller destroys the plans. */

/* Selects the problem's plan, bypassing the plan cache. */
affine_status affine_planner_select_plan(affine_planner *planner, const affine_problem *problem,
                                         affine_blocked_plan **plan);
/* Plans one variant within the workspace limit. AFFINE_ERROR_UNSUPPORTED if the context's options exclude it too. */
affine_status affine_planner_plan_variant(const affine_planner *planner, const affine_kernel *kernel, int variant,
                                          const affine_problem *problem, affine_blocked_plan **plan);
/* Whether the plan has the kernel and variant of its problem's tuning result. */
bool affine_planner_is_tuned(const affine_planner *planner, const affine_blocked_plan *plan);
/* Prepares again each cached plan that differs from its tuning result. */
affine_status affine_planner_apply_tuning(affine_planner *planner);

#endif

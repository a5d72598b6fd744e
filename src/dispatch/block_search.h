/* Chooses the blocks in which a problem runs, so that its workspace stays under a limit. */
#ifndef AFFINE_DISPATCH_BLOCK_SEARCH_H
#define AFFINE_DISPATCH_BLOCK_SEARCH_H

#include "dispatch/blocked_plan.h"

/* Plans the problem as one block if that needs less than `limit_bytes` of workspace, or else in the blocks that fit and
 * repeat the least work. AFFINE_ERROR_UNSUPPORTED if none fit. *plan is NULL after a failure. */
affine_status affine_plan_within_limit(affine_device_state *device, const affine_kernel *kernel, int variant,
                                       const affine_problem *problem, size_t limit_bytes, affine_blocked_plan **plan);

#endif

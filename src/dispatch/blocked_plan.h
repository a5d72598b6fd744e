/* Runs a problem as a sequence of blocks, all with one kernel variant, so that they can share a bounded workspace.
 * Nearly every problem is a single block.
 *
 * Along K, each block after the first takes y as its residual. Along N, a block of a gated problem needs two separate
 * ranges of w, the bias and the preactivation, so it uses contiguous copies of them in the workspace,
 * unless they are interleaved. */
#ifndef AFFINE_DISPATCH_BLOCKED_PLAN_H
#define AFFINE_DISPATCH_BLOCKED_PLAN_H

#include "core/device.h"
#include "dispatch/problem_sizes.h"

/* Blocks start at multiples of this along M, N and K, which preserves the operands' alignment and whole tiles. */
enum { AFFINE_BLOCK_MULTIPLE = AFFINE_MAX_ALIGNMENT };

typedef struct {
    affine_problem problem;
    affine_sizes block_sizes; /* the last block along each dimension may be smaller */
    int64_t block_count;
    size_t workspace_bytes;
    size_t copy_offsets[AFFINE_OPERAND_COUNT]; /* of the contiguous copies, in the workspace */
    int plan_count;
    affine_plan plans[]; /* one per distinct block; all have the kernel, variant and pack_weight of the first */
} affine_blocked_plan;

/* Returns the smallest blocks that the problem allows. A larger block's sizes are multiples of these. */
affine_sizes affine_get_min_block_sizes(const affine_problem *problem);
int64_t affine_count_blocks(const affine_problem *problem, affine_sizes block_sizes);

/* AFFINE_ERROR_UNSUPPORTED if the variant cannot run every block. A block that spans several groups must span M, N and
 * K entirely. *plan is NULL after a failure. */
affine_status affine_blocked_plan_create(affine_device_state *device, const affine_kernel *kernel, int variant,
                                         const affine_problem *problem, affine_sizes block_sizes,
                                         affine_blocked_plan **plan);
/* `plan` may be NULL. */
void affine_blocked_plan_destroy(affine_blocked_plan *plan);
/* After AFFINE_ERROR_UNSUPPORTED the inputs are intact, so another plan may run the problem. */
affine_status affine_blocked_plan_run(affine_device_state *device, const affine_blocked_plan *plan,
                                      affine_operands operands);

#endif

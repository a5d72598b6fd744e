/* Driver for problems that are ragged or have a norm. A thread takes one block of a group's rows at a time, normalizes
 * it into its own workspace if there is a norm, and runs its columns as a GEMM that is planned for that many rows. */
#ifndef AFFINE_CPU_ROW_BLOCKS_H
#define AFFINE_CPU_ROW_BLOCKS_H

#include "cpu/gemm.h"

typedef struct {
    affine_blocking blocking; /* for a block of `max_rows` rows */
    int64_t max_rows, l2_bytes;
    int64_t normalized_bytes, worker_bytes; /* a worker's workspace: the normalized rows, then the GEMM's */
    int worker_count;
    bool is_prepacked; /* blocks may read operands->packed_w */
} affine_row_block_plan;

static inline bool affine_needs_row_blocks(const affine_problem *problem)
{
    return problem->is_ragged || affine_has_operand(&problem->norm_weight);
}

/* A pure function of its arguments. */
affine_row_block_plan affine_plan_row_blocks(const affine_problem *problem,
                                             const affine_gemm_microkernels *microkernels,
                                             const affine_device_properties *properties);

void affine_run_row_blocks(const affine_problem *problem, const affine_operands *operands,
                           const affine_row_block_plan *plan, const affine_executor *executor);

#endif

/* Runs all groups of a ragged problem in one parallel loop. */
#ifndef AFFINE_CPU_RAGGED_H
#define AFFINE_CPU_RAGGED_H

#include "core/device.h"
#include "cpu/simd.h"

typedef struct {
    const affine_problem *problem;
    const int32_t *group_offsets; /* NULL gives every group the rows from 0 to m */
    int64_t max_rows;             /* of a region */
    int64_t column_unit;          /* a region starts at a multiple of this */
    int64_t weight_cost; /* the time to read a weight from memory, in rows that could be multiplied by it meanwhile */
    /* `region.row` indexes all m rows. No two concurrent calls have the same `thread`. */
    void (*body)(void *argument, affine_region region, int thread);
    void *argument;
} affine_ragged_loop;

/* Calls loop->body on regions that cover each group's outputs once, giving each of `worker_count` threads an equal
 * cost. Offsets are clamped to [0, m], and a group that is then empty or descending gets no call. The rows of a region
 * depend only on its group's rows and on max_rows; its columns also depend on the other groups and on worker_count. */
void affine_run_ragged_loop(const affine_ragged_loop *loop, const affine_executor *executor, int worker_count);

#endif

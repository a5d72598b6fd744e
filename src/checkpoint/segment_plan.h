/* Chooses the segments of a layer that has quantized projections: as few as possible, each with the smallest
 * quantization that holds its weights exactly. */
#ifndef AFFINE_CHECKPOINT_SEGMENT_PLAN_H
#define AFFINE_CHECKPOINT_SEGMENT_PLAN_H

#include "checkpoint/column_map.h"
#include "checkpoint/projection.h"
#include "linear.h"

typedef struct {
    const affine_projection *projections;
    int64_t projection_count, matrix_count; /* at least 1 */
    affine_column_map *maps;                /* see affine_get_column_map */
    affine_segment_shape *segments;         /* Each holds whole projections. */
    int64_t segment_count;                  /* 0 if every projection is dense */
} affine_segment_plan;

/* Fills a zero-initialized plan, which borrows the projections. Call affine_segment_plan_clear also on failure. */
affine_status affine_plan_segments(const affine_executor *executor, const affine_projection *projections,
                                   int64_t projection_count, affine_segment_plan *plan);
void affine_segment_plan_clear(affine_segment_plan *plan);

static inline affine_column_map *affine_get_column_map(const affine_segment_plan *plan, int64_t projection_index,
                                                       int64_t group)
{
    return &plan->maps[projection_index * plan->matrix_count + group];
}

/* Reads the quantized segments of a layer that was allocated with the plan's. Requires the device guard. */
affine_status affine_read_segments(affine_context *context, const affine_segment_plan *plan,
                                   const affine_linear *layer);

#endif

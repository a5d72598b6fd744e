/* The plan of a staged kernel. staged_kernel.cuh describes the kernel. */
#ifndef AFFINE_CUDA_SKINNY_STAGED_PLAN_H
#define AFFINE_CUDA_SKINNY_STAGED_PLAN_H

#include "cuda/skinny/geometry.h"

AFFINE_BEGIN_C

enum {
    AFFINE_STAGED_TILE_N = 32,      /* rows of w per warp */
    AFFINE_STAGED_ROW_PADDING = 16, /* bytes after each row of x in shared memory, for ldmatrix's banks */
    AFFINE_STAGED_VARIANT_COUNT = 20,
    AFFINE_STAGED_CAPABILITIES =
        AFFINE_SKINNY_CAPABILITIES | AFFINE_CAPABILITIES_16_BIT | AFFINE_CAPABILITY_F32 | AFFINE_CAPABILITY_NORM
};

/* Where the terms of x are in shared memory. */
typedef struct {
    unsigned smem_offset, slot_bytes, ring_bytes;
    unsigned team_size;   /* in threads */
    unsigned copy_stride; /* bytes between a thread's copies in one step */
    int slot_count;       /* per team; a slot holds one step */
    int log2_row_lanes;   /* threads of a team that stage one row */
    bool is_copied;       /* cp.async copies x as it is. Otherwise threads convert it */
    bool is_gathered;     /* converted from single elements, and not from 16-byte vectors */
} affine_staged_x_layout;

typedef struct {
    affine_skinny_params skinny;
    affine_staged_x_layout x;
    unsigned scratch_offset; /* in shared memory, of the first warp's */
} affine_staged_params;

/* What the plan needs to know of a kernel's instances and its weights. */
typedef struct {
    const void *functions[4]; /* for 8, 16, 32 and 48 MMA columns; NULL if the problem's terms need none so wide */
    affine_dtype mma_dtype;
    int step_k, weight_bits;
    int stage_bytes, scratch_bytes; /* per warp */
} affine_staged_kernel;

/* The start of a staged kernel's affine_plan.state. */
typedef struct {
    affine_skinny_state skinny;
    affine_staged_x_layout x;
    unsigned scratch_offset;
} affine_staged_state;

/* The blocks per SM that the registers allow. Two blocks leave a thread 128, which spills above 16 MMA columns. */
#define AFFINE_STAGED_BLOCKS_PER_SM(mma_columns) ((mma_columns) > 16 ? 1 : 2)

affine_status affine_staged_plan(affine_device_state *device, const affine_staged_kernel *kernel, affine_plan *plan);
affine_staged_params affine_staged_make_params(affine_device_state *device, const affine_plan *plan,
                                               const affine_operands *operands);

AFFINE_END_C
#endif

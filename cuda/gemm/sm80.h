/* The interface between the mma.sync kernel (sm80.cu) and its planning (sm80_plan.c). */
#ifndef AFFINE_CUDA_GEMM_SM80_H
#define AFFINE_CUDA_GEMM_SM80_H

#include "cuda/gemm/gemm.h"

AFFINE_BEGIN_C

enum { AFFINE_SM80_FRAGMENTS_N = 2, AFFINE_SM80_MIN_STAGES = 3 };

typedef struct {
    affine_gemm_state base;
    unsigned stage_count; /* AFFINE_SM80_MIN_STAGES, or one more */
} affine_sm80_state;

/* `tile_m` is 64, 128 or 256. */
affine_gemm_instance affine_sm80_get_instance(affine_dtype dtype, int tile_m);
affine_status affine_sm80_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);

AFFINE_END_C
#endif

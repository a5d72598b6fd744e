/* The interface between the wgmma kernel (sm90.cu) and its planning (sm90_plan.c). */
#ifndef AFFINE_CUDA_GEMM_SM90_H
#define AFFINE_CUDA_GEMM_SM90_H

#include "cuda/gemm/tensor_map.h"

AFFINE_BEGIN_C

enum { AFFINE_SM90_TILE_M = 128 };

typedef struct {
    affine_gemm_state base;
    affine_map_encoder encoder;
} affine_sm90_state;

/* `fragments_n` is 2 or 3. Only 2 allows split-K. */
affine_gemm_instance affine_sm90_get_instance(affine_dtype dtype, int fragments_n);
affine_status affine_sm90_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);

AFFINE_END_C
#endif

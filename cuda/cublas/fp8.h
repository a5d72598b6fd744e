/* FP8 x FP8 through cuBLASLt, for an FP8 w whose problem has quantize_activations. */
#ifndef AFFINE_CUDA_CUBLAS_FP8_H
#define AFFINE_CUDA_CUBLAS_FP8_H

#include "cuda/runtime.h"

/* Pure. The installed cuBLASLt may still lack the problem's scaling mode. */
bool affine_can_multiply_in_fp8(const affine_problem *problem, const affine_device_properties *properties);
/* Completes a plan that affine_unfused_run runs, with the heuristic's result at index `candidate`. */
affine_status affine_plan_fp8(affine_device_state *device, int candidate, affine_plan *plan);

#endif

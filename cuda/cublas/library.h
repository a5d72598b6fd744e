/* cuBLASLt, loaded with dlopen on first use: it is 540 MB, and optional. */
#ifndef AFFINE_CUDA_CUBLAS_LIBRARY_H
#define AFFINE_CUDA_CUBLAS_LIBRARY_H

#include "cuda/runtime.h"

#include <cublasLt.h>

/* clang-format off */
#define AFFINE_LT_FUNCTIONS(X)                                                           \
    X(Create) X(Destroy) X(GetStatusString) X(GetVersion)                                \
    X(Matmul) X(MatmulAlgoConfigGetAttribute) X(MatmulAlgoGetHeuristic)                  \
    X(MatmulDescCreate) X(MatmulDescDestroy) X(MatmulDescSetAttribute)                   \
    X(MatmulPreferenceCreate) X(MatmulPreferenceDestroy) X(MatmulPreferenceSetAttribute) \
    X(MatrixLayoutCreate) X(MatrixLayoutDestroy) X(MatrixLayoutSetAttribute)
/* clang-format on */

/* affine_lt.Matmul is cublasLtMatmul, and so on, once affine_lt_load has succeeded. */
extern struct affine_lt_functions {
#define AFFINE_LT_MEMBER(name) __typeof__(cublasLt##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    AFFINE_LT_FUNCTIONS(AFFINE_LT_MEMBER)
#undef AFFINE_LT_MEMBER
} affine_lt;

/* Returns AFFINE_ERROR_UNSUPPORTED, with dlerror's message, if cuBLASLt is not installed. */
affine_status affine_lt_load(void);
/* Sets cuda->lt to the GPU's shared handle. The device must be current and the capture mode relaxed. */
affine_status affine_lt_open(affine_cuda_device *cuda);
void affine_lt_close(affine_cuda_device *cuda);

/* Maps the statuses for an unsupported problem to AFFINE_ERROR_UNSUPPORTED, so that the planner tries another
 * kernel. */
affine_status affine_lt_check(cublasStatus_t status, const char *action);

#endif

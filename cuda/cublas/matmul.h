/* One cublasLtMatmul call, with precomputed descriptors and algorithm. */
#ifndef AFFINE_CUDA_CUBLAS_MATMUL_H
#define AFFINE_CUDA_CUBLAS_MATMUL_H

#include "cuda/cublas/library.h"

enum { AFFINE_LT_CANDIDATES = 16 };

enum { AFFINE_FP8_BLOCK_SIZE = 128 };

/* With any but the first, x and w are E4M3, whatever dtype their layouts name. */
typedef enum {
    AFFINE_NOT_FP8,
    AFFINE_FP8_UNSCALED,
    AFFINE_FP8_ROW_SCALES,  /* operands.row_scales and feature_scales have one for each row of x and w */
    AFFINE_FP8_BLOCK_SCALES /* they are [k / AFFINE_FP8_BLOCK_SIZE][rows] */
} affine_input_scaling;

typedef struct {
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t a, b, c, d;
    cublasLtMatmulAlgo_t algorithm;
    size_t workspace_bytes;
    affine_input_scaling scaling;
    bool is_f64, is_scaled;
} affine_matmul;

/* Whether the sizes are within the range where cuBLASLt is known to be correct. */
bool affine_matmul_fits(const affine_problem *problem);

/* Whether cuBLASLt `version` has a known wrong-result bug for `algorithm` on this compute capability. No side
 * effects. */
bool affine_matmul_is_faulty(size_t version, int compute_major, int algorithm, int split_k, int64_t k);

/* The functions of an inner kernel that is one call. The first selects the heuristic's usable result at index
 * `candidate`. The epilogue must be one that cuBLASLt supports: a scale, a bias of y's dtype, and either a residual or
 * the tanh GELU. */
affine_status affine_plan_matmul(affine_device_state *device, affine_input_scaling scaling, int candidate,
                                 affine_plan *plan);
/* Operands that the problem does not have must be NULL. */
affine_status affine_run_matmul(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);
void affine_release_matmul(affine_plan *plan);

#endif

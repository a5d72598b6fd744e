/* One row-major GEMM as cuBLASLt descriptors, with the algorithms that its heuristic offers. */
#ifndef AFFINE_BENCH_CUBLASLT_MATMUL_H
#define AFFINE_BENCH_CUBLASLT_MATMUL_H

#include "core/dtype.h"

#include <cublasLt.h>

enum { BENCH_MAX_MATMUL_ALGORITHMS = 16 };

/* y[m, n] = epilogue(x[m, k] w[n, k]^T + addend[m, n]) for each group. Every matrix is dense. */
typedef struct {
    affine_dtype dtype;
    int64_t m, n, k, group_count;
    bool x_transposed, w_transposed;
    cublasLtEpilogue_t epilogue;
} bench_matmul_shape;

/* Each pointer is aligned to 256 bytes. `bias` is set if the epilogue has one, and `addend` is optional. */
typedef struct {
    const void *x, *w, *bias, *addend;
    void *y;
} bench_matmul_operands;

typedef struct {
    affine_dtype dtype;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t x, w, y;
    cublasLtMatmulHeuristicResult_t algorithms[BENCH_MAX_MATMUL_ALGORITHMS];
    int algorithm_count;
} bench_matmul;

/* Creates the process's cuBLASLt handle and workspace. Every matmul runs on `stream`. */
affine_status bench_open_cublaslt(cudaStream_t stream);
void bench_close_cublaslt(void);
/* A shape that cuBLASLt does not support gets algorithm_count 0. Destroy the matmul whatever the status. */
affine_status bench_create_matmul(const bench_matmul_shape *shape, bench_matmul *matmul);
/* Returns AFFINE_ERROR_UNSUPPORTED if cuBLASLt rejects an algorithm that it offered. */
affine_status bench_run_matmul(const bench_matmul *matmul, int algorithm, const bench_matmul_operands *operands);
/* Accepts a zeroed matmul. */
void bench_destroy_matmul(bench_matmul *matmul);

#endif

/* The elementwise kernels that a program needs around cuBLASLt. They share no code with the library's. */
#ifndef AFFINE_BENCH_CUBLASLT_ELEMENTWISE_H
#define AFFINE_BENCH_CUBLASLT_ELEMENTWISE_H

#include "core/dtype.h"

#include <cuda_runtime_api.h>

AFFINE_BEGIN_C

/* y is [groups, rows, columns]. If gated, z and the bias have twice as many columns. Every tensor is dense. */
typedef struct {
    affine_dtype dtype;
    affine_activation activation;
    bool gated;
    int64_t group_count, rows, columns;
} bench_elementwise_shape;

/* y = activation(z + bias) [* up] + residual. `bias` and `residual` are optional. Without a gate, y may be z. */
cudaError_t bench_launch_epilogue(cudaStream_t stream, bench_elementwise_shape shape, const void *z, const void *bias,
                                  const void *residual, void *y);

/* Bytes of workspace for bench_launch_gradient, which must be zeroed before its first use. */
size_t bench_get_gradient_workspace_bytes(void);
/* Computes grad_z from grad_y and z, and its column sums as grad_bias. `z` and `grad_z` are NULL for a linear layer,
 * and `grad_bias` is optional. */
cudaError_t bench_launch_gradient(cudaStream_t stream, bench_elementwise_shape shape, const void *grad_y, const void *z,
                                  void *grad_z, void *grad_bias, void *workspace);

AFFINE_END_C
#endif

/* The kernels and operations of the CUDA device. */
#ifndef AFFINE_CUDA_KERNEL_TABLE_H
#define AFFINE_CUDA_KERNEL_TABLE_H

#include "core/device.h"

AFFINE_BEGIN_C

/* clang-format off */
/* The kernel table. X(name) stands for the affine_kernel `affine_cuda_name`, defined in any source file in cuda/. */
#define AFFINE_CUDA_KERNELS(X) \
    X(skinny)                  \
    X(skinny_mma)              \
    X(skinny_mixed)            \
    X(skinny_quantized)        \
    X(gemm_sm80)               \
    X(gemm_sm90)               \
    X(quantized_sm90)          \
    X(f32_sm80)                \
    X(f32_sm90)                \
    X(f32_tf32x3)              \
    X(simt)                    \
    X(cublaslt)                \
    X(cublaslt_padded)
/* clang-format on */

#define AFFINE_DECLARE_KERNEL(name) extern const affine_kernel affine_cuda_##name;
AFFINE_CUDA_KERNELS(AFFINE_DECLARE_KERNEL)
#undef AFFINE_DECLARE_KERNEL

extern const affine_chain_kernel affine_cuda_chain;

/* Whether x, w, y and the residual all have the 16-byte aligned rows that cuBLASLt's fast kernels need. */
bool affine_has_all_rows_aligned(const affine_problem *problem);
/* Bytes written and read per accumulator by the cuBLASLt kernels' unfused epilogue, or 0 if they need none. */
int64_t affine_get_cublaslt_pass_bytes(const affine_problem *problem);

extern const affine_kernel *const affine_cuda_kernels[];
extern const affine_heuristic affine_cuda_heuristics[];

affine_status affine_cuda_convert(affine_device_state *device, const affine_batch *destination,
                                  const affine_batch *source);
affine_status affine_cuda_normalize(affine_device_state *device, const affine_norm_params *params);
affine_status affine_cuda_compute_norm_gradient(affine_device_state *device, const affine_norm_params *params);
affine_status affine_cuda_apply_adapters(affine_device_state *device, const affine_adapter_params *params);
affine_status affine_cuda_activate(affine_device_state *device, affine_activation activation, affine_matrix x,
                                   affine_matrix y);
affine_status affine_cuda_gradient(affine_device_state *device, const affine_gradient_params *params);
affine_status affine_cuda_loss(affine_device_state *device, const affine_loss_params *params);
affine_status affine_cuda_step(affine_device_state *device, const affine_step_params *params);
affine_status affine_cuda_compute_norm(affine_device_state *device, affine_matrix vector, double *norm);
affine_status affine_cuda_add_gradient(affine_device_state *device, float *sums, const float *values, int64_t count,
                                       const int *exponent);

/* A kernel for probing the runtime: if it loads on a GPU, every kernel does. */
const void *affine_cuda_get_probe_kernel(void);

AFFINE_END_C
#endif

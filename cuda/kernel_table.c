#include "cuda/kernel_table.h"

#define KERNEL_ENTRY(name) &affine_cuda_##name,

const affine_kernel *const affine_cuda_kernels[] = {AFFINE_CUDA_KERNELS(KERNEL_ENTRY) NULL};

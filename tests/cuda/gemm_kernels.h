/* Helpers for tests whose cmocka state is an affine_kernel. */
#ifndef AFFINE_TESTS_CUDA_GEMM_KERNELS_H
#define AFFINE_TESTS_CUDA_GEMM_KERNELS_H

#include "cuda/kernel_table.h"
#include "cuda/runtime.h"
#include "support/gemm_case.h"

#define FOR_KERNEL(kernel, test)                                                                                       \
    {                                                                                                                  \
#kernel "/" #test, test, NULL, NULL, (void *)&affine_cuda_##kernel                                             \
    }
#define FOR_F32_KERNELS(test) FOR_KERNEL(f32_sm80, test), FOR_KERNEL(f32_sm90, test)
#define FOR_EACH_KERNEL(test) FOR_KERNEL(gemm_sm80, test), FOR_KERNEL(gemm_sm90, test), FOR_F32_KERNELS(test)

static inline bool is_f32_kernel(const affine_kernel *kernel)
{
    return kernel == &affine_cuda_f32_sm80 || kernel == &affine_cuda_f32_sm90;
}

/* Returns the test's kernel, or skips the test if the GPU does not support it. */
static inline const affine_kernel *get_kernel_or_skip(void **state)
{
    const affine_kernel *kernel = *state;
    const affine_device_properties *properties = &test_context->device->properties;
    if (kernel == &affine_cuda_gemm_sm90 || kernel == &affine_cuda_f32_sm90 || kernel == &affine_cuda_quantized_sm90
            ? !(properties->features & AFFINE_CUDA_SM90A)
            : properties->architecture < 80)
        skip();
    return kernel;
}

/* The same, for tests that cuda.skinny shares: it runs on every GPU. */
static inline const affine_kernel *get_skinny_kernel(void **state)
{
    return *state == &affine_cuda_skinny ? *state : get_kernel_or_skip(state);
}

static inline const affine_kernel *select_default_kernel(const test_gemm_case *gemm)
{
    const affine_problem problem = test_make_problem(gemm);
    const affine_heuristic *heuristic = affine_match_heuristic(affine_cuda_heuristics, &problem,
                                                               &test_context->device->properties, AFFINE_BACKEND_AUTO);
    assert_non_null(heuristic);
    return heuristic->kernel;
}

#endif

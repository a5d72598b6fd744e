/* Which kernels must run a small forward problem, stated independently of the kernels' own `supports`. A kernel that is
 * not listed must run what it declares. */
#ifndef AFFINE_TESTS_API_EXPECTED_KERNELS_H
#define AFFINE_TESTS_API_EXPECTED_KERNELS_H

#include "cpu/kernel_table.h"
#include "support/gemm_case.h"

#include <string.h>

enum {
    TEST_F32 = 1 << AFFINE_F32,
    TEST_16_BIT = 1 << AFFINE_F16 | 1 << AFFINE_BF16,
    TEST_EVERY_DTYPE = TEST_F32 | TEST_16_BIT | 1 << AFFINE_F64,
    TEST_SM90A = 1, /* AFFINE_CUDA_SM90A, which a build without CUDA lacks */
};

static const struct test_kernel_domain {
    const char *name;
    unsigned dtypes, features;
    int min_architecture, min_k;
    bool needs_unaligned_problem;
} test_kernel_domains[] = {
    {"reference", .dtypes = TEST_EVERY_DTYPE},
    {"cpu.portable", .dtypes = TEST_EVERY_DTYPE},
    {"cpu.neon", .dtypes = TEST_EVERY_DTYPE},
    {"cpu.avx2", TEST_EVERY_DTYPE, .features = AFFINE_CPU_AVX2},
    {"cpu.avx512", TEST_EVERY_DTYPE, .features = AFFINE_CPU_AVX512},
    {"cpu.avx512_bf16", TEST_EVERY_DTYPE, .features = AFFINE_CPU_AVX512 | AFFINE_CPU_AVX512_BF16},
    {"cuda.general", .dtypes = TEST_EVERY_DTYPE},
    {"cuda.skinny", .dtypes = TEST_EVERY_DTYPE},
    {"cuda.skinny_mma", TEST_16_BIT, .min_architecture = 80},
    {"cuda.gemm_sm80", TEST_16_BIT, .min_architecture = 80},
    {"cuda.gemm_sm90", TEST_16_BIT, .features = TEST_SM90A},
    {"cuda.f32_sm80", TEST_F32, .min_architecture = 80, .min_k = 32},
    {"cuda.f32_sm90", TEST_F32, .features = TEST_SM90A, .min_k = 32},
    {"cuda.f32_tf32x3", TEST_F32, .min_architecture = 80, .min_k = 32},
    {"cublaslt", .dtypes = TEST_EVERY_DTYPE},
    {"cublaslt.padded", TEST_16_BIT, .needs_unaligned_problem = true},
};

static inline bool test_is_unaligned(const test_gemm_case *gemm)
{
    return gemm->n % 8 || gemm->k % 8 || gemm->misalignment[AFFINE_X] || gemm->misalignment[AFFINE_W] ||
           gemm->misalignment[AFFINE_RESIDUAL] || gemm->misalignment[AFFINE_Y];
}

static inline bool test_is_kernel_expected(const char *name, const test_gemm_case *gemm)
{
    const affine_device_properties *properties = &test_context->device->properties;
    for (size_t i = 0; i < AFFINE_COUNT(test_kernel_domains); i++) {
        const struct test_kernel_domain *domain = &test_kernel_domains[i];
        if (strcmp(domain->name, name) == 0)
            return domain->dtypes >> gemm->dtype & 1 && (domain->features & ~properties->features) == 0 &&
                   properties->architecture >= domain->min_architecture && gemm->k >= domain->min_k &&
                   (!domain->needs_unaligned_problem || test_is_unaligned(gemm));
    }
    const affine_problem problem = test_make_problem(gemm);
    return affine_kernel_supports(affine_find_kernel(test_context->device->ops, name), &problem, properties);
}

/* Asserts that the kernel ran if and only if it is expected to. */
static inline void test_check_kernel_ran(const char *name, const test_gemm_case *gemm, bool has_run)
{
    if (has_run != test_is_kernel_expected(name, gemm))
        test_fail("%s %s %" PRId64 " x %" PRId64 " -> %" PRId64 " %s", name,
                  has_run ? "unexpectedly ran" : "did not run", gemm->m, gemm->k, gemm->n,
                  affine_dtype_name(gemm->dtype));
}

#endif

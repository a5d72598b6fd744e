/* Which problems the heuristics assign to the tensor-core GEMM kernels, on mock device properties. */
#include "cuda/kernel_table.h"
#include "cuda/mock_gpus.h"
#include "support/gemm_case.h"

/* Mirrors the planner: the first matching heuristic whose kernel can be planned, which may exclude cuBLASLt. */
static const char *select_kernel(const affine_device_properties *properties, affine_backend backend, bool has_cublas,
                                 test_gemm_case gemm_case)
{
    const affine_problem problem = test_make_problem(&gemm_case);
    const affine_heuristic *heuristic = affine_match_heuristic(affine_cuda_heuristics, &problem, properties, backend);
    while (heuristic && !has_cublas && heuristic->kernel->backend == AFFINE_BACKEND_CUBLAS)
        heuristic = affine_match_heuristic(heuristic + 1, &problem, properties, backend);
    return heuristic ? heuristic->kernel->name : "none";
}

#define GEMM_CASE(rows, in, out, type, ...)                                                                            \
    (test_gemm_case)                                                                                                   \
    {                                                                                                                  \
        .m = (rows), .k = (in), .n = (out), .dtype = AFFINE_##type, __VA_ARGS__                                        \
    }
#define assert_default(gpu, gemm_case, name)                                                                           \
    assert_string_equal(select_kernel(&(gpu), AFFINE_BACKEND_AUTO, true, gemm_case), name)
#define assert_custom(gpu, gemm_case, name)                                                                            \
    assert_string_equal(select_kernel(&(gpu), AFFINE_BACKEND_CUSTOM, true, gemm_case), name)
#define assert_without_cublas(gpu, gemm_case, name)                                                                    \
    assert_string_equal(select_kernel(&(gpu), AFFINE_BACKEND_AUTO, false, gemm_case), name)

static void test_plain_gemm_selects_cublaslt(void **state)
{
    assert_default(h100, GEMM_CASE(4096, 768, 3072, BF16, .bias = true), "cublaslt");
    assert_default(h100, GEMM_CASE(4096, 768, 3072, BF16, .residual = true), "cublaslt");
    assert_default(a100, GEMM_CASE(4096, 768, 3072, F16, .activation = AFFINE_ACTIVATION_GELU_TANH), "cublaslt");
    assert_default(a100, GEMM_CASE(4096, 512, 4096, F16, .transpose_mode = TEST_GRAD_WEIGHT, .f32_output = true),
                   "cublaslt");
    assert_default(h100, GEMM_CASE(4096, 588, 1024, BF16, .bias = true), "cublaslt.padded");
}

static void test_epilogue_fused_for_small_k(void **state)
{
    const test_gemm_case small_k = GEMM_CASE(4096, 1024, 4096, BF16, .activation = AFFINE_ACTIVATION_GELU);
    const test_gemm_case large_k =
        GEMM_CASE(4096, 4096, 4096, BF16, .activation = AFFINE_ACTIVATION_SILU, .gated = true);
    assert_default(h100, small_k, "cuda.gemm_sm90");
    assert_default(b200, small_k, "cublaslt");
    assert_default(t4, small_k, "cublaslt");
    assert_default(h100, large_k, "cuda.gemm_sm90");
    assert_default(a100, large_k, "cuda.gemm_sm80");
    assert_default(rtx4090, large_k, "cuda.gemm_sm80");
    assert_default(h100, GEMM_CASE(4096, 768, 4096, F16, .activation = AFFINE_ACTIVATION_RELU), "cuda.gemm_sm90");
    assert_default(h100, GEMM_CASE(4096, 1024, 4096, F16, .activation = AFFINE_ACTIVATION_RELU), "cuda.gemm_sm90");
    assert_default(h100, GEMM_CASE(1024, 64, 16, F16, .activation = AFFINE_ACTIVATION_RELU), "cuda.gemm_sm80");
    assert_default(h100, GEMM_CASE(1 << 20, 64, 16, F16, .activation = AFFINE_ACTIVATION_RELU), "cublaslt");
    assert_default(h100, GEMM_CASE(1024, 768, 50257, BF16, .bias = false), "cuda.gemm_sm90");
    assert_default(h100, GEMM_CASE(1024, 4096, 50257, BF16, .bias = false), "cublaslt.padded");
}

static void test_f32_selects_tensor_core_emulation(void **state)
{
    const test_gemm_case large = GEMM_CASE(4096, 4096, 4096, F32, .bias = true);
    assert_default(h100, large, "cuda.f32_sm90");
    assert_default(a100, large, "cuda.f32_sm80");
    assert_default(rtx4090, large, "cublaslt");
    assert_default(h100, GEMM_CASE(2048, 8192, 2048, F32, .transpose_mode = TEST_GRAD_WEIGHT), "cuda.f32_sm90");
    assert_default(h100, GEMM_CASE(4096, 4096, 4096, F32, .allow_tf32 = true), "cublaslt");
    assert_default(h100, GEMM_CASE(512, 512, 512, F32, .bias = true), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(8192, 64, 8192, F32, .bias = true), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(64, 8192, 8192, F32, .bias = true), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(64, 1 << 20, 64, F32, .transpose_mode = TEST_GRAD_WEIGHT), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(128, 4096, 4096, F32, .bias = true), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(128, 4096, 4096, F32, .frozen = true), "cuda.f32_sm90");
    assert_default(h100, GEMM_CASE(128, 784, 128, F32, .activation = AFFINE_ACTIVATION_RELU), "cuda.f32_tf32x3");
    assert_default(h100, GEMM_CASE(128, 784, 128, F32, .bias = true), "cublaslt");
    assert_default(rtx4090, GEMM_CASE(512, 512, 512, F32, .bias = true), "cublaslt");
}

static void test_custom_backend_selects_sm90_with_enough_work(void **state)
{
    assert_custom(h100, GEMM_CASE(4096, 4096, 4096, BF16, .bias = true), "cuda.gemm_sm90");
    assert_custom(h100, GEMM_CASE(4096, 768, 3072, F16, .gated = true), "cuda.gemm_sm90");
    assert_custom(h100, GEMM_CASE(4096, 4096, 4096, F32, .bias = true), "cuda.f32_sm90");
    assert_custom(h100, GEMM_CASE(4096, 4096, 4096, F32, .allow_tf32 = true), "cuda.f32_sm90");
    assert_custom(h100, GEMM_CASE(128, 4096, 4096, BF16, .bias = true), "cuda.gemm_sm90");
    assert_custom(h100, GEMM_CASE(256, 512, 512, BF16, .bias = true), "cuda.gemm_sm80");
    assert_custom(h100, GEMM_CASE(512, 1 << 16, 512, F32, .transpose_mode = TEST_GRAD_WEIGHT), "cuda.f32_tf32x3");
    assert_custom(a100, GEMM_CASE(4096, 4096, 4096, BF16, .bias = true), "cuda.gemm_sm80");
}

static void test_cublaslt_missing_selects_custom_kernels(void **state)
{
    assert_without_cublas(h100, GEMM_CASE(4096, 4096, 4096, BF16, .bias = true), "cuda.gemm_sm90");
    assert_without_cublas(rtx4090, GEMM_CASE(4096, 588, 1024, F16, .bias = true), "cuda.gemm_sm80");
    assert_without_cublas(a100, GEMM_CASE(64, 1 << 20, 64, F16, .transpose_mode = TEST_GRAD_WEIGHT), "cuda.gemm_sm80");
    assert_without_cublas(a100, GEMM_CASE(4096, 4096, 4096, F32, .allow_tf32 = true), "cuda.f32_sm80");
    assert_without_cublas(a100, GEMM_CASE(64, 1 << 20, 64, F32, .transpose_mode = TEST_GRAD_WEIGHT), "cuda.f32_tf32x3");
    assert_without_cublas(t4, GEMM_CASE(4096, 4096, 4096, F16, .bias = true), "cuda.general");
}

static void test_unsupported_size_selects_next_kernel(void **state)
{
    assert_custom(h100, GEMM_CASE(4096, 64, 4096, F16, .padding[AFFINE_X] = INT64_C(1) << 30), "cuda.gemm_sm80");
    assert_custom(h100, GEMM_CASE(INT64_C(1) << 31, 64, 256, F16, .bias = true), "cuda.general");
    assert_custom(h100, GEMM_CASE(4096, 0, 4096, F16, .bias = true), "cuda.general");
}

TEST_MAIN(cmocka_unit_test(test_plain_gemm_selects_cublaslt), cmocka_unit_test(test_epilogue_fused_for_small_k),
          cmocka_unit_test(test_f32_selects_tensor_core_emulation),
          cmocka_unit_test(test_custom_backend_selects_sm90_with_enough_work),
          cmocka_unit_test(test_cublaslt_missing_selects_custom_kernels),
          cmocka_unit_test(test_unsupported_size_selects_next_kernel))

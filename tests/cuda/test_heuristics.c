/* The CUDA device's default kernel selection, on mock device properties. Needs no GPU. */
#include "cuda/cublas/matmul.h"
#include "cuda/kernel_table.h"
#include "cuda/mock_gpus.h"
#include "support/gemm_case.h"

static const affine_kernel *select_kernel(const affine_device_properties *properties, affine_backend backend,
                                          test_gemm_case gemm_case)
{
    const affine_problem problem = test_make_problem(&gemm_case);
    const affine_heuristic *heuristic = affine_match_heuristic(affine_cuda_heuristics, &problem, properties, backend);
    assert_non_null(heuristic);
    return heuristic->kernel;
}

#define assert_selected(properties, expected, ...)                                                                     \
    assert_string_equal(select_kernel(&(properties), AFFINE_BACKEND_AUTO, (test_gemm_case){__VA_ARGS__})->name,        \
                        expected)

static void test_heuristics_kernel_per_regime(void **state)
{
    assert_selected(h100, "cuda.skinny", .m = 1, .n = 10, .k = 196608);
    assert_selected(h100, "cuda.skinny", .m = 2, .n = 3, .k = 9);
    assert_selected(h100, "cuda.skinny_mma", .m = 1, .n = 4096, .k = 4096, .dtype = AFFINE_BF16);
    assert_selected(h100, "cuda.skinny", .m = 16, .n = 4096, .k = 4096);
    assert_selected(h100, "cuda.skinny_mma", .m = 16, .n = 512, .k = 588, .dtype = AFFINE_F16);
    assert_selected(h100, "cuda.skinny", .m = 16, .n = 512, .k = 512, .dtype = AFFINE_F64);
    assert_selected(h100, "cuda.skinny_mma", .m = 2, .n = 4096, .k = 4096, .dtype = AFFINE_BF16);
    assert_selected(h100, "cuda.skinny_mma", .m = 16, .n = 14336, .k = 4096, .dtype = AFFINE_F16, .gated = true);
    assert_selected(h100, "cuda.skinny_mma", .m = 64, .n = 10, .k = 3072, .dtype = AFFINE_F16);
    assert_selected(t4, "cuda.skinny", .m = 2, .n = 4096, .k = 4096, .dtype = AFFINE_F16);
    assert_selected(h100, "cublaslt", .m = 8192, .n = 8192, .k = 8192, .dtype = AFFINE_BF16, .bias = true);
    assert_selected(h100, "cublaslt", .m = 4096, .n = 4096, .k = 4096, .dtype = AFFINE_F64);
    assert_selected(h100, "cublaslt", .m = 4096, .n = 50257, .k = 768, .dtype = AFFINE_BF16, .padding[AFFINE_Y] = 7);
    assert_selected(h100, "cublaslt.padded", .m = 4096, .n = 1024, .k = 588, .dtype = AFFINE_BF16);
    assert_selected(h100, "cuda.general", .m = 65537, .n = 65536, .k = 16, .dtype = AFFINE_F64);
}

static void test_heuristics_decoding_features(void **state)
{
    const affine_quantization symmetric_int4 = {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 128, .zero_point = 8};
#define LAYER .n = 4096, .k = 4096
    assert_selected(h100, "cuda.skinny_quantized", LAYER, .m = 16, .dtype = AFFINE_BF16,
                    .quantization = symmetric_int4);
    assert_selected(h100, "cuda.skinny_quantized", LAYER, .m = 1, .norm = true, .quantization = symmetric_int4);
    assert_selected(a100, "cuda.skinny_quantized", LAYER, .m = 128, .dtype = AFFINE_F16,
                    .quantization = symmetric_int4);
    assert_selected(h100, "cuda.skinny_quantized", LAYER, .m = 512, .groups = 128, .ragged = true, .dtype = AFFINE_BF16,
                    .quantization = symmetric_int4);
    assert_selected(h100, "cuda.skinny_mma", LAYER, .m = 128, .groups = 8, .ragged = true, .dtype = AFFINE_BF16);
    assert_selected(h100, "cuda.skinny_mixed", LAYER, .m = 16, .dtype = AFFINE_F16, .norm = true);
    assert_selected(h100, "cuda.skinny_mixed", LAYER, .m = 16, .mixed_dtypes = true, .dtypes[AFFINE_W] = AFFINE_BF16);
    assert_selected(t4, "cuda.skinny", LAYER, .m = 16, .mixed_dtypes = true, .dtypes[AFFINE_W] = AFFINE_F16);
    assert_selected(h100, "cuda.skinny", LAYER, .m = 16, .norm = true);
#undef LAYER
}

static void test_heuristics_cover_every_problem(void **state)
{
    static const int64_t sizes[] = {1, 9, 64, 4096, 70000};
    for (int code = 0; code < 2 * 3 * 4 * 125; code++) {
        const test_gemm_case gemm_case = {sizes[code % 5], sizes[code / 5 % 5], sizes[code / 25 % 5],
                                          .dtype = (affine_dtype)(code / 125 % 4),
                                          .transpose_mode = (test_transpose_mode)(code / 500 % 3)};
        const affine_device_properties *properties = code / 1500 ? &t4 : &h100;
        select_kernel(properties, AFFINE_BACKEND_AUTO, gemm_case);
        assert_int_equal(select_kernel(properties, AFFINE_BACKEND_CUSTOM, gemm_case)->backend, AFFINE_BACKEND_CUSTOM);
    }
}

static void test_cublaslt_faulty_algorithms_detected(void **state)
{
    assert_true(affine_matmul_is_faulty(130100, 9, 66, 3, 1537));
    assert_true(affine_matmul_is_faulty(120800, 10, 66, 1, 1536));
    assert_false(affine_matmul_is_faulty(130100, 9, 66, 3, 1536));
    assert_false(affine_matmul_is_faulty(130800, 9, 66, 3, 1537));
    assert_false(affine_matmul_is_faulty(120602, 9, 66, 3, 1537));
    assert_false(affine_matmul_is_faulty(130100, 8, 66, 3, 1537));
    assert_false(affine_matmul_is_faulty(130100, 9, 65, 3, 1537));
}

TEST_MAIN(cmocka_unit_test(test_heuristics_kernel_per_regime), cmocka_unit_test(test_heuristics_decoding_features),
          cmocka_unit_test(test_heuristics_cover_every_problem),
          cmocka_unit_test(test_cublaslt_faulty_algorithms_detected))

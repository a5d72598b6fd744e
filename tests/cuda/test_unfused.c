/* The passes that give every GEMM kernel every feature: quantized weights, RMSNorm, mixed dtypes, and the epilogues
 * that it cannot fuse. */
#include "cuda/gemm/gemm.h"
#include "cuda/gemm_kernels.h"
#include "cuda/quantizations.h"
#include "cuda/unfused.h"

static const affine_kernel *const dense_kernels[] = {
    &affine_cuda_gemm_sm90,  &affine_cuda_gemm_sm80, &affine_cuda_f32_sm90, &affine_cuda_f32_sm80,
    &affine_cuda_f32_tf32x3, &affine_cuda_simt,      &affine_cuda_cublaslt, &affine_cuda_cublaslt_padded,
};

/* cuda.general must run the case, and so may any other kernel. */
static void run_on_all_kernels(test_gemm_case gemm)
{
    for (size_t i = 0; i < AFFINE_COUNT(dense_kernels); i++)
        assert_true(test_run_gemm_case(test_context, dense_kernels[i], 0, &gemm) ||
                    dense_kernels[i] != &affine_cuda_simt);
}

static void run_on_default_kernel(test_gemm_case gemm)
{
    assert_true(test_run_gemm_case(test_context, select_default_kernel(&gemm), 0, &gemm));
}

static void test_dequantizes_every_format(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(test_quantizations); i++) {
        for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_BF16; dtype++) {
            test_gemm_case gemm = {19, 21, 300, .dtype = dtype, .quantization = test_quantizations[i], .seed = i};
            gemm.f32_output = true;
            gemm.integer_inputs = (i + dtype) % 2;
            assert_true(test_run_gemm_case(test_context, &affine_cuda_simt, 0, &gemm));
            gemm.n = 300;
            gemm.k = 38;
            gemm.transpose_mode = TEST_GRAD_X;
            gemm.interleaved_k = i % 2;
            gemm.gate_layout = i % 4 == 1 ? AFFINE_GATE_SECOND : AFFINE_GATE_FIRST;
            assert_true(test_run_gemm_case(test_context, &affine_cuda_simt, 0, &gemm));
        }
    }
}

static void test_quantized_weight_with_each_epilogue(void **state)
{
    for (int i = 0; i < 9; i++) {
        const bool has_bias = i / 3 != 1;
        run_on_all_kernels((test_gemm_case){
            20, 35, 72, .groups = 1 + i % 2, .dtype = (affine_dtype)(i % 3), .quantization = test_quantizations[i],
            .activation = AFFINE_ACTIVATION_SILU, .gated = i >= 3, .gate_layout = (affine_gate_layout)((i + 1) % 3),
            .bias = has_bias, .preactivation = i == 2 || i == 8, .residual = true, .in_place = i % 2, .scale = 0.75,
            .shared_x = i == 5, .norm = i % 4 == 0, .seed = (uint64_t)i});
    }
}

static void test_dense_features(void **state)
{
    static const test_gemm_case cases[] = {
        {.norm = true},
        {.scale = -1.5, .bias = true},
        {.scale = 3, .bias = true, .activation = AFFINE_ACTIVATION_RELU, .residual = true},
        {.groups = 3, .shared_x = true, .bias = true},
        {.groups = 2, .shared_x = true, .padding[AFFINE_X] = 1},
        {.groups = 2, .bias = true, .matrix_bias = true, .gated = true, .residual = true, .in_place = true},
        {.gated = true, .gate_layout = AFFINE_GATE_SECOND, .bias = true, .preactivation = true},
        {.gated = true, .gate_layout = AFFINE_GATE_INTERLEAVED, .bias = true, .preactivation = true},
        {.transpose_mode = TEST_GRAD_X, .bias = true, .activation = AFFINE_ACTIVATION_SILU, .preactivation = true},
        {.transpose_mode = TEST_GRAD_X, .gated = true, .bias = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
            test_gemm_case gemm = cases[i];
            gemm.m = 18;
            gemm.n = 24 + (int64_t)i % 2;
            gemm.k = 40;
            gemm.dtype = dtype;
            gemm.activation = gemm.gated ? AFFINE_ACTIVATION_SIGMOID : gemm.activation;
            if (dtype != (i % 2 ? AFFINE_F16 : AFFINE_BF16))
                run_on_all_kernels(gemm);
        }
    }
}

static void test_mixed_dtypes(void **state)
{
    for (int i = 0; i < 9; i++) {
        test_gemm_case gemm = {18, 20, 44, .groups = 1 + i % 2, .dtype = (affine_dtype)(i % 3), .mixed_dtypes = true};
        gemm.bias = gemm.residual = gemm.preactivation = true;
        gemm.norm = i % 4 == 1;
        gemm.gated = i % 2 == 0;
        gemm.gate_layout = (affine_gate_layout)(i / 2 % 3);
        gemm.transpose_mode = i % 4 == 2 ? TEST_GRAD_X : TEST_FORWARD;
        gemm.activation = AFFINE_ACTIVATION_TANH;
        for (int operand = AFFINE_W; operand < AFFINE_OPERAND_COUNT; operand++)
            gemm.dtypes[operand] = (affine_dtype)((i / 3 + operand) % 3);
        run_on_all_kernels(gemm);
    }
}

static void test_empty_k_runs_only_the_epilogue(void **state)
{
    for (int i = 0; i < 3; i++)
        run_on_default_kernel((test_gemm_case){
            33, 21, 0, .groups = 1 + i, .dtype = AFFINE_BF16, .bias = true, .matrix_bias = true, .gated = true,
            .gate_layout = (affine_gate_layout)i, .activation = AFFINE_ACTIVATION_SILU, .residual = true,
            .ragged = i == 2, .mixed_dtypes = true, .dtypes = {[AFFINE_W] = AFFINE_BF16, [AFFINE_Y] = AFFINE_F16}});
}

/* Exact inputs have no allowance for the rounding of w, so a weight that left f16's range would fail. */
static void test_scales_beyond_f16_range(void **state)
{
    for (int i = 0; i < 6; i++) {
        const bool is_transposed = i >= 3;
        run_on_all_kernels((test_gemm_case){
            17, is_transposed ? 200 : 40, is_transposed ? 40 : 200, .dtype = AFFINE_F16, .f32_output = true,
            .transpose_mode = is_transposed ? TEST_GRAD_X : TEST_FORWARD,
            .quantization = test_wide_quantizations[i % 3],
            .modify_weight = is_transposed ? spread_group_scales : spread_row_scales, .integer_inputs = true});
    }
}

static const affine_kernel *block_kernel;
static int64_t block_bytes;

static affine_status plan_small_blocks(affine_device_state *device, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const affine_unfused unfused =
        affine_unfuse_features_in_blocks(problem, affine_gemm_get_fused_features(problem), block_bytes);
    assert_true(unfused.block_columns < problem->n || unfused.block_groups < problem->groups ||
                unfused.block_rows < problem->m);
    return affine_unfused_plan(device, &unfused, block_kernel, 0, plan);
}

static void run_in_small_blocks(int64_t bytes, test_gemm_case gemm)
{
    static const affine_kernel kernel = {
        "small blocks", AFFINE_BACKEND_CUSTOM, ~0U, 1, .plan = plan_small_blocks, .run = affine_unfused_run};
    const affine_problem problem = test_make_problem(&gemm);
    const bool has_tensor_cores =
        affine_kernel_supports(&affine_cuda_gemm_sm80, &problem, &test_context->device->properties);
    if (!has_tensor_cores && gemm.dtype == AFFINE_F16)
        gemm.dtype = AFFINE_BF16; /* cuda.general does not apply feature scales */
    block_kernel = has_tensor_cores ? &affine_cuda_gemm_sm80 : &affine_cuda_simt;
    block_bytes = bytes;
    assert_true(test_run_gemm_case(test_context, &kernel, 0, &gemm));
}

static void test_blocks_of_columns(void **state)
{
    for (int i = 0; i < 18; i++)
        run_in_small_blocks(
            8000, (test_gemm_case){9, 75, 70, .groups = 1 + i % 2, .dtype = i < 12 ? (affine_dtype)(i % 3) : AFFINE_F32,
                                   .quantization = i < 12 ? test_quantizations[i] : (affine_quantization){0},
                                   .mixed_dtypes = i >= 12, .dtypes[AFFINE_W] = AFFINE_BF16,
                                   .transpose_mode = i % 5 == 1 || i == 17 ? TEST_GRAD_X : TEST_FORWARD,
                                   .gated = i % 4 != 0, .gate_layout = (affine_gate_layout)(i % 3), .bias = i % 4 < 2,
                                   .preactivation = i % 8 < 2, .residual = true, .in_place = true,
                                   .activation = AFFINE_ACTIVATION_RELU, .seed = (uint64_t)i});
}

static void test_blocks_of_groups(void **state)
{
    for (int i = 0; i < 6; i++)
        run_in_small_blocks(24000,
                            (test_gemm_case){i < 3 ? 5 : 40, 24, 64, .groups = 9, .dtype = (affine_dtype)(i % 3),
                                             .quantization = test_quantizations[i], .ragged = i >= 3, .norm = i % 2,
                                             .shared_x = i == 1, .bias = true, .residual = true, .gated = i % 3 == 1});
}

static void test_blocks_of_ragged_rows(void **state)
{
    static const int32_t offsets[] = {3, 100, 100, 260, 290};
    for (int i = 0; i < 3; i++)
        run_in_small_blocks(
            8000, (test_gemm_case){300, 20, 24, .groups = 4, .dtype = (affine_dtype)i, .ragged = true,
                                   .group_offsets = offsets, .norm = i != 1,
                                   .quantization = i == 2 ? test_quantizations[1] : (affine_quantization){0},
                                   .bias = true, .matrix_bias = i == 1, .residual = true, .preactivation = true});
}

/* Without a GPU of that size, only the division can be checked. */
static void test_large_layers_fit_workspace_limit(void **state)
{
    static const test_gemm_case cases[] = {
        {2048, 28672, 8192, .dtype = AFFINE_F16, .gated = true, .norm = true},
        {1, 262144, 8192, .dtype = AFFINE_F32},
        {128, 8192, 262144, .dtype = AFFINE_BF16, .transpose_mode = TEST_GRAD_X},
        {1 << 20, 2048, 7168, .groups = 256, .dtype = AFFINE_F16, .ragged = true, .norm = true, .gated = true,
         .bias = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        test_gemm_case gemm = cases[i];
        gemm.quantization = test_quantizations[0];
        const affine_problem problem = test_make_problem(&gemm);
        const affine_unfused unfused = affine_unfuse_features(&problem, (affine_fused_features){0});
        assert_true(unfused.workspace_bytes < AFFINE_GPU_WORKSPACE_LIMIT_BYTES);
    }
}

TEST_MAIN(cmocka_unit_test(test_scales_beyond_f16_range), cmocka_unit_test(test_blocks_of_columns),
          cmocka_unit_test(test_blocks_of_groups), cmocka_unit_test(test_blocks_of_ragged_rows),
          cmocka_unit_test(test_large_layers_fit_workspace_limit), cmocka_unit_test(test_dequantizes_every_format),
          cmocka_unit_test(test_quantized_weight_with_each_epilogue), cmocka_unit_test(test_dense_features),
          cmocka_unit_test(test_mixed_dtypes), cmocka_unit_test(test_empty_k_runs_only_the_epilogue))

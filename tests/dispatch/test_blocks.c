/* Problems that run in blocks to keep the workspace under its limit. */
#include "dispatch/block_search.h"
#include "support/gemm_case.h"

enum { BLOCK = AFFINE_BLOCK_MULTIPLE, LIMIT_BYTES = 256 << 20 };

static const affine_kernel *get_default_custom_kernel(const test_gemm_case *gemm)
{
    const affine_problem problem = test_make_problem(gemm);
    const affine_device_state *device = test_context->device;
    return affine_match_heuristic(device->ops->heuristics, &problem, &device->properties, AFFINE_BACKEND_CUSTOM)
        ->kernel;
}

/* The kernels that have large workspaces, where the device has them. */
static void run_on_each_kernel(const test_gemm_case *gemm)
{
    static const char *const names[] = {"cuda.f32_sm80", "cuda.f32_sm90", "cublaslt"};
    assert_true(test_run_gemm_case(test_context, get_default_custom_kernel(gemm), 0, gemm));
    const affine_problem problem = test_make_problem(gemm);
    for (size_t i = 0; i < AFFINE_COUNT(names); i++) {
        const affine_kernel *kernel = affine_find_kernel(test_context->device->ops, names[i]);
        if (kernel && affine_kernel_supports(kernel, &problem, &test_context->device->properties) &&
            !test_run_gemm_case(test_context, kernel, 0, gemm))
            test_fail("%s", affine_last_error());
    }
}

static void test_blocks_along_m_and_n(void **state)
{
    const test_gemm_case cases[] = {
        {2 * BLOCK + 1, 9, 40, .bias = true, .residual = true, .in_place = true, .frozen = true},
        {9, 2 * BLOCK + 1, 40, .activation = AFFINE_ACTIVATION_GELU, .bias = true, .preactivation = true},
        {BLOCK + 3, BLOCK + 5, 33, .residual = true, .transpose_mode = TEST_GRAD_WEIGHT, .misalignment = {1, 1}},
        {5, BLOCK + 8, 32, 2, AFFINE_BF16, TEST_GRAD_X, .padding = {8, 8, 0, 0, 3}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        test_gemm_case gemm = cases[i];
        gemm.block_sizes = (affine_sizes){BLOCK, BLOCK, gemm.k, 1};
        run_on_each_kernel(&gemm);
    }
}

static void test_gated_blocks_along_n(void **state)
{
    const test_gemm_case cases[] = {
        {BLOCK + 1, BLOCK + 3, 33, .bias = true, .preactivation = true, .padding = {0, 1, 0, 0, 2, 3}},
        {3, 2 * BLOCK + 1, 40, 2, AFFINE_F16, .residual = true, .in_place = true, .bias = true},
        {3, BLOCK + 8, 8, .dtype = AFFINE_F64, .frozen = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        test_gemm_case gemm = cases[i];
        gemm.gated = true;
        gemm.activation = AFFINE_ACTIVATION_SILU;
        gemm.block_sizes = (affine_sizes){BLOCK, BLOCK, gemm.k, 1};
        run_on_each_kernel(&gemm);
    }
}

static void test_blocks_along_k(void **state)
{
    const test_gemm_case cases[] = {
        {9, BLOCK + 1, 3 * BLOCK + 40, .bias = true, .residual = true},
        {20, 12, 2 * BLOCK + 33, .transpose_mode = TEST_GRAD_WEIGHT, .residual = true, .in_place = true},
        {20, 12, 2 * BLOCK + 1, .dtype = AFFINE_BF16, .f32_output = true, .bias = true, .integer_inputs = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        test_gemm_case gemm = cases[i];
        gemm.block_sizes = (affine_sizes){BLOCK, BLOCK, BLOCK, 1};
        run_on_each_kernel(&gemm);
    }
}

static void test_blocks_along_groups_with_odd_strides(void **state)
{
    run_on_each_kernel(&(test_gemm_case){3, 5, 33, 5, .bias = true, .gated = true, .block_sizes = {3, 5, 33, 2}});
}

static void test_blocks_with_every_feature(void **state)
{
    const affine_quantization int4 = {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 16, .zero_point = 8};
    const test_gemm_case cases[] = {
        {3, BLOCK + 3, 33, .gated = true, .gate_layout = AFFINE_GATE_SECOND, .bias = true, .preactivation = true},
        {3, BLOCK + 3, 33, .gated = true, .gate_layout = AFFINE_GATE_INTERLEAVED, .bias = true, .preactivation = true},
        {3, BLOCK + 3, 33, .gated = true, .transpose_mode = TEST_GRAD_X, .bias = true, .norm = true},
        {BLOCK + 1, 5, 8, .gated = true, .bias = true, .matrix_bias = true},
        {BLOCK + 1, 5, BLOCK + 40, .bias = true, .matrix_bias = true, .scale = 0.3},
        {3, BLOCK + 1, 8, 2, .shared_x = true, .bias = true, .matrix_bias = true},
        {BLOCK + 1, 5, BLOCK + 40, .norm = true},
        {BLOCK + 1, 19, 48, 3, .quantization = int4, .gated = true, .bias = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        test_gemm_case gemm = cases[i];
        const affine_problem problem = test_make_problem(&gemm);
        gemm.block_sizes = affine_get_min_block_sizes(&problem);
        assert_true(affine_count_blocks(&problem, gemm.block_sizes) > 1);
        run_on_each_kernel(&gemm);
    }
}

/* Like 3xFP16, the mock kernel needs 4 bytes per element of x, and of w unless that is frozen. */
static affine_status pack_nothing(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return AFFINE_OK;
}

static affine_status plan_mock(affine_device_state *device, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const int64_t rows = problem->m + (problem->w_frozen ? 0 : affine_get_weight_rows(problem));
    plan->workspace_bytes = (size_t)(4 * problem->groups * rows * problem->k);
    plan->pack_weight = problem->w_frozen ? pack_nothing : NULL;
    return AFFINE_OK;
}

static const affine_kernel mock_kernel = {"mock", AFFINE_BACKEND_CUSTOM, ~0U, .variant_count = 1, .plan = plan_mock};

static void test_search_repeats_least_work(void **state)
{
    const affine_activation relu = AFFINE_ACTIVATION_RELU;
    const struct {
        test_gemm_case gemm;
        affine_sizes expected;
    } cases[] = {
        {{4096, 4096, 4096, .groups = 1}, {4096, 4096, 4096, 1}},
        {{2048, 32000, 4096, .groups = 1}, {2048, 10752, 4096, 1}},
        {{32000, 2048, 4096, .groups = 1}, {10752, 2048, 4096, 1}},
        {{2048, 14336, 4096, .gated = true}, {2048, 3072, 4096, 1}},
        {{8192, 8192, 8192, .groups = 1}, {8192, 8192, 2816, 1}},
        {{8192, 8192, 8192, .activation = relu}, {4096, 2816, 8192, 1}},
        {{1024, 1024, 100000, .transpose_mode = TEST_GRAD_WEIGHT}, {1024, 1024, 25088, 1}},
        {{2048, 2048, 2048, .groups = 20}, {2048, 2048, 2048, 7}},
        {{2048, 32000, 4096, .groups = 3}, {2048, 10752, 4096, 1}},
        {{2048, 32000, 4096, .frozen = true}, {2048, 32000, 4096, 1}},
        {{20000, 32000, 4096, .frozen = true}, {10240, 32000, 4096, 1}},
        {{20000, 32000, 4096, .quantization.format = AFFINE_WEIGHT_INT4}, {10240, 32000, 4096, 1}},
        {{8192, 4096, 8192, .batch_invariant = true}, {2816, 4096, 8192, 1}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_problem problem = test_make_problem(&cases[i].gemm);
        affine_blocked_plan *plan;
        assert_ok(affine_plan_within_limit(test_context->device, &mock_kernel, 0, &problem, LIMIT_BYTES, &plan));
        const affine_sizes sizes = plan->block_sizes, expected = cases[i].expected;
        if (sizes.m != expected.m || sizes.n != expected.n || sizes.k != expected.k || sizes.groups != expected.groups)
            test_fail("%s has blocks of %" PRId64 " groups of %" PRId64 " x %" PRId64 " -> %" PRId64,
                      affine_format_problem(&problem).text, sizes.groups, sizes.m, sizes.k, sizes.n);
        assert_true(plan->workspace_bytes < LIMIT_BYTES);
        affine_blocked_plan_destroy(plan);
    }
}

static void test_search_makes_no_invalid_division(void **state)
{
    const test_gemm_case cases[] = {
        {256, 256, 1 << 20, .activation = AFFINE_ACTIVATION_RELU},
        {256, 256, 1 << 20, .dtype = AFFINE_F16},
        {256, 256, 1 << 20, .preactivation = true},
        {256, 256, 1 << 20, .gated = true},
        {256, 256, 1 << 20, .frozen = true},
        {256, 256, 1 << 20, .norm = true},
        {256, 256, 1 << 20, .batch_invariant = true},
        {256, 1 << 20, 256, .batch_invariant = true},
        {1 << 20, 256, 256, 2, .ragged = true},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_problem problem = test_make_problem(&cases[i]);
        affine_blocked_plan *plan;
        assert_error(affine_plan_within_limit(test_context->device, &mock_kernel, 0, &problem, LIMIT_BYTES, &plan),
                     AFFINE_ERROR_UNSUPPORTED, "no blocks fit");
    }
}

/* The limit must not cost a large problem its kernel. The last problem has no blocks that fit. */
static void test_default_gpu_plans_stay_under_limit(void **state)
{
    if (test_device != AFFINE_DEVICE_CUDA)
        skip();
    const test_gemm_case cases[] = {
        {2176, 32000, 4096, .bias = true},
        {4096, 14336, 4096, .gated = true, .activation = AFFINE_ACTIVATION_SILU},
        {4096, 4096, 65536, .transpose_mode = TEST_GRAD_WEIGHT, .residual = true},
        {65536, 32000, 8192, .dtype = AFFINE_BF16, .activation = AFFINE_ACTIVATION_GELU},
        {16384, 50257, 4099, .dtype = AFFINE_F16},
        {256, 256, 1 << 20, .activation = AFFINE_ACTIVATION_RELU},
    };
    affine_planner *planner = &test_context->planner;
    const affine_device_state *device = test_context->device;
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_problem problem = test_make_problem(&cases[i]);
        affine_blocked_plan *plan;
        assert_ok(affine_planner_select_plan(planner, &problem, &plan));
        assert_true(plan->workspace_bytes < LIMIT_BYTES);
        if (i + 1 < AFFINE_COUNT(cases))
            assert_string_equal(
                plan->plans[0].kernel->name,
                affine_match_heuristic(device->ops->heuristics, &problem, &device->properties, AFFINE_BACKEND_AUTO)
                    ->kernel->name);
        affine_blocked_plan_destroy(plan);
    }
}

static void test_forced_kernel_runs_undivided_if_no_blocks_fit(void **state)
{
    const affine_problem problem =
        test_make_problem(&(test_gemm_case){256, 256, 1 << 20, .activation = AFFINE_ACTIVATION_RELU});
    affine_planner planner = {.device = test_context->device, .forced_kernel = &mock_kernel};
    affine_blocked_plan *plan;
    assert_ok(affine_planner_select_plan(&planner, &problem, &plan));
    assert_int_equal(plan->block_count, 1);
    affine_blocked_plan_destroy(plan);
    affine_planner_clear(&planner);
}

/* Headroom leaves part of the documented limit to a context's other memory. */
static void test_grown_workspace_stays_under_limit(void **state)
{
    affine_workspace workspace = {0};
    assert_ok(affine_workspace_reserve(test_context->device, &workspace, 203 << 20));
    assert_ok(affine_workspace_reserve(test_context->device, &workspace, 207 << 20));
    assert_in_range(workspace.size, 207 << 20, LIMIT_BYTES - (8 << 20));
    affine_workspace_release(&workspace);
}

TEST_MAIN(cmocka_unit_test(test_blocks_along_m_and_n), cmocka_unit_test(test_gated_blocks_along_n),
          cmocka_unit_test(test_blocks_along_k), cmocka_unit_test(test_blocks_along_groups_with_odd_strides),
          cmocka_unit_test(test_blocks_with_every_feature), cmocka_unit_test(test_search_repeats_least_work),
          cmocka_unit_test(test_search_makes_no_invalid_division),
          cmocka_unit_test(test_default_gpu_plans_stay_under_limit),
          cmocka_unit_test(test_forced_kernel_runs_undivided_if_no_blocks_fit),
          cmocka_unit_test(test_grown_workspace_stays_under_limit))

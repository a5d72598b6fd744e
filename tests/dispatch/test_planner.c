/* The planner, on a mock device whose vendor kernel can reject a plan or a launch, as cuBLASLt can. */
#include "dispatch/planner.h"
#include "support/test.h"

static struct {
    int variant_count, first_runnable_variant; /* of the vendor's kernel */
    int plan_count, release_count, last_variant;
} vendor;

static affine_status plan_vendor(affine_device_state *device, affine_plan *plan)
{
    if (plan->variant >= vendor.variant_count)
        return affine_fail_unknown_variant(plan);
    vendor.plan_count++;
    return AFFINE_OK;
}

static affine_status run_vendor(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    vendor.last_variant = plan->variant;
    return plan->variant < vendor.first_runnable_variant ? AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "not supported")
                                                         : AFFINE_OK;
}

static void release_vendor(affine_plan *plan)
{
    vendor.release_count++;
}

static affine_status run_custom(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return AFFINE_OK;
}

static const affine_kernel vendor_kernel = {
    "vendor",          AFFINE_BACKEND_CUBLAS,    AFFINE_CAPABILITY_F32, .variant_count = 32, .plan = plan_vendor,
    .run = run_vendor, .release = release_vendor};
static const affine_kernel custom_kernel = {"custom", AFFINE_BACKEND_CUSTOM, AFFINE_CAPABILITY_F32, .variant_count = 1,
                                            .run = run_custom};
static const affine_heuristic heuristics[] = {{&vendor_kernel, NULL, "first"}, {&custom_kernel, NULL, "second"}, {0}};
static const affine_device_ops ops = {.heuristics = heuristics};

static affine_device_state mock_device = {.ops = &ops};
static affine_planner planner = {.device = &mock_device};

static void reset_mocks(affine_backend backend, int variant_count, int first_runnable_variant)
{
    affine_planner_clear(&planner);
    assert_int_equal(vendor.plan_count, vendor.release_count);
    vendor.plan_count = vendor.release_count = 0;
    vendor.variant_count = variant_count;
    vendor.first_runnable_variant = first_runnable_variant;
    mock_device.backend = backend;
}

static const char *run_planner(int64_t rows)
{
    const char *name = NULL;
    assert_ok(affine_planner_run(&planner, &(affine_problem){.m = rows, .n = 1, .groups = 1}, &(affine_operands){0},
                                 NULL, &name));
    return name;
}

static void test_backend_filters_heuristics(void **state)
{
    reset_mocks(AFFINE_BACKEND_AUTO, 1, 0);
    assert_string_equal(run_planner(1), "vendor");
    reset_mocks(AFFINE_BACKEND_CUSTOM, 1, 0);
    assert_string_equal(run_planner(1), "custom");
}

/* Each feature is offered to a kernel that declares every capability but that one, and then to one that has it too. */
static void test_undeclared_capability_is_rejected(void **state)
{
    const affine_layout f32 = {.alignment = 4}, f16 = {.alignment = 2, .dtype = AFFINE_F16},
                        bf16 = {.alignment = 2, .dtype = AFFINE_BF16}, f64 = {.alignment = 8, .dtype = AFFINE_F64};
    const struct {
        unsigned capability;
        affine_problem problem;
    } cases[] = {
        {AFFINE_CAPABILITY_F32, {.x = f32}},
        {AFFINE_CAPABILITY_F16, {.x = f16}},
        {AFFINE_CAPABILITY_BF16, {.x = bf16}},
        {AFFINE_CAPABILITY_F64, {.x = f64}},
        {AFFINE_CAPABILITY_F32_OUTPUT, {.x = f16, .w = f16, .y = f32}},
        {AFFINE_CAPABILITY_MIXED_DTYPES, {.x = f32, .w = bf16, .y = f32}},
        {AFFINE_CAPABILITY_MIXED_DTYPES, {.x = f16, .w = f16, .bias = f32, .y = f32}},
        {AFFINE_CAPABILITY_MIXED_DTYPES, {.x = f16, .w = f16, .residual = f16, .y = f32}},
        {AFFINE_CAPABILITY_MIXED_DTYPES, {.x = f32, .w = f32, .y = f16}},
        {AFFINE_CAPABILITY_GROUPS, {.groups = 2}},
        {AFFINE_CAPABILITY_TRANSPOSES, {.w_transposed = true}},
        {AFFINE_CAPABILITY_BIAS, {.bias = f32}},
        {AFFINE_CAPABILITY_ACTIVATION, {.activation = AFFINE_ACTIVATION_RELU}},
        {AFFINE_CAPABILITY_GATE, {.gated = true}},
        {AFFINE_CAPABILITY_RESIDUAL, {.residual = f32}},
        {AFFINE_CAPABILITY_PREACTIVATION, {.preactivation = f32}},
        {AFFINE_CAPABILITY_QUANTIZED, {.w_quantization.format = AFFINE_WEIGHT_INT4}},
        {AFFINE_CAPABILITY_SCALE, {.is_scaled = true}},
        {AFFINE_CAPABILITY_GATE_LAYOUTS, {.gated = true, .gate_layout = AFFINE_GATE_SECOND}},
        {AFFINE_CAPABILITY_NORM, {.norm_weight = f32}},
        {AFFINE_CAPABILITY_MATRIX_BIAS, {.bias = f32, .has_matrix_bias = true}},
        {AFFINE_CAPABILITY_RAGGED, {.is_ragged = true}},
        {AFFINE_CAPABILITY_BATCH_INVARIANT, {.is_batch_invariant = true}},
        {AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE, {.bias = f32, .w_transposed = true}},
        {AFFINE_CAPABILITY_SHARED_X, {.k = 1, .groups = 2}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        affine_kernel kernel = custom_kernel;
        const affine_heuristic only_heuristic[] = {{&kernel, NULL, "only"}, {0}};
        affine_plan plan;
        kernel.capabilities = ~cases[i].capability;
        assert_int_equal(affine_plan_create(&mock_device, &kernel, 0, &cases[i].problem, &plan),
                         AFFINE_ERROR_UNSUPPORTED);
        assert_null(
            affine_match_heuristic(only_heuristic, &cases[i].problem, &mock_device.properties, AFFINE_BACKEND_AUTO));
        kernel.capabilities = ~0U;
        assert_ok(affine_plan_create(&mock_device, &kernel, 0, &cases[i].problem, &plan));
    }
}

static bool has_few_rows(const affine_problem *problem, const affine_device_properties *properties)
{
    return problem->m <= 16;
}

static void test_row_count_does_not_select_batch_invariant_kernel(void **state)
{
    const affine_kernel general = {"general", AFFINE_BACKEND_CUSTOM, ~0U, .variant_count = 1};
    const affine_kernel limited = {"limited", AFFINE_BACKEND_CUSTOM, ~0U, .variant_count = 1, .supports = has_few_rows};
    const affine_heuristic list[] = {{&limited, NULL, "0"}, {&general, has_few_rows, "1"}, {&general, NULL, "2"}, {0}};
    affine_problem problem = {.m = 1};
    assert_ptr_equal(affine_match_heuristic(list, &problem, NULL, AFFINE_BACKEND_AUTO), &list[0]);
    problem.is_batch_invariant = true;
    for (; problem.m < 100000; problem.m *= 4)
        assert_ptr_equal(affine_match_heuristic(list, &problem, NULL, AFFINE_BACKEND_AUTO), &list[2]);
}

static void test_planner_falls_back_on_unsupported(void **state)
{
    for (affine_backend backend = AFFINE_BACKEND_AUTO; backend <= AFFINE_BACKEND_CUBLAS; backend += 2) {
        reset_mocks(backend, 0, 0);
        assert_string_equal(run_planner(1), "custom");
        reset_mocks(backend, 3, 2);
        assert_string_equal(run_planner(1), "vendor");
        assert_string_equal(run_planner(1), "vendor");
        assert_int_equal(vendor.last_variant, 2);
        assert_int_equal(vendor.plan_count, 3);
        reset_mocks(backend, 3, 3);
        assert_string_equal(run_planner(1), "custom");
    }
}

static void test_plan_cache_reuses_and_bounds_plans(void **state)
{
    reset_mocks(AFFINE_BACKEND_AUTO, 1, 0);
    for (int64_t i = 0; i < 1000; i++)
        run_planner(1 + i % 200);
    assert_int_equal(vendor.plan_count, 200);
    for (int64_t i = 0; i < 100000; i++)
        run_planner(i % 2 ? 1 : 1000 + i);
    assert_int_equal(vendor.plan_count, 200 + 50000);
    assert_true(vendor.plan_count - vendor.release_count <= AFFINE_PLAN_SLOTS);
    reset_mocks(AFFINE_BACKEND_AUTO, 1, 0);
}

TEST_MAIN(cmocka_unit_test(test_backend_filters_heuristics), cmocka_unit_test(test_undeclared_capability_is_rejected),
          cmocka_unit_test(test_row_count_does_not_select_batch_invariant_kernel),
          cmocka_unit_test(test_planner_falls_back_on_unsupported),
          cmocka_unit_test(test_plan_cache_reuses_and_bounds_plans))

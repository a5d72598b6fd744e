/* Each feature of a problem has its own tuning key, and can be tuned and verified on synthetic operands. */
#include "dispatch/tuning_operands.h"
#include "support/gemm_case.h"

#include <string.h>

#define SIZES 5, 40, 96, 2, .activation = AFFINE_ACTIVATION_SILU
#define INT4 .quantization.format = AFFINE_WEIGHT_INT4

static const test_gemm_case cases[] = {
    {SIZES},
    {SIZES, .scale = 2},
    {SIZES, .norm = true},
    {SIZES, .norm = true, .mixed_dtypes = true, .dtypes[AFFINE_NORM_WEIGHT] = AFFINE_F16},
    {SIZES, .mixed_dtypes = true, .dtypes[AFFINE_W] = AFFINE_BF16},
    {SIZES, .bias = true},
    {SIZES, .bias = true, .mixed_dtypes = true, .dtypes[AFFINE_BIAS] = AFFINE_F16},
    {SIZES, .bias = true, .matrix_bias = true},
    {SIZES, .bias = true, .matrix_bias = true, .ragged = true},
    {SIZES, .residual = true},
    {SIZES, .residual = true, .mixed_dtypes = true, .dtypes[AFFINE_RESIDUAL] = AFFINE_F16},
    {SIZES, .gated = true, .preactivation = true},
    {SIZES, .gated = true, .preactivation = true, .gate_layout = AFFINE_GATE_SECOND},
    {SIZES, .gated = true, .preactivation = true, .gate_layout = AFFINE_GATE_INTERLEAVED},
    {SIZES, .shared_x = true},
    {SIZES, .ragged = true},
    {SIZES, .transpose_mode = TEST_GRAD_X},
    {SIZES, .frozen = true},
    {SIZES, INT4},
    {SIZES, INT4, .dtype = AFFINE_BF16, .gated = true, .norm = true, .ragged = true},
    {SIZES, INT4, .quantize_activations = true},
    {SIZES, INT4, .quantization.group_size = 32},
    {SIZES, INT4, .quantization.scale_type = AFFINE_SCALE_E4M3},
    {SIZES, INT4, .quantization.zero_point = 8},
    {SIZES, INT4, .quantization.has_zero_points = true},
    {SIZES, INT4, .quantization.has_offsets = true},
    {SIZES, INT4, .quantization.has_order = true},
    {SIZES, .quantization.format = AFFINE_WEIGHT_FP8},
    {5, 40, 96, INT4, .transpose_mode = TEST_GRAD_X},
    {5, 40, 96, INT4, .transpose_mode = TEST_GRAD_X, .interleaved_k = true},
    {5, 40, 96, INT4, .transpose_mode = TEST_GRAD_X, .interleaved_k = true, .gate_layout = AFFINE_GATE_SECOND},
};

static affine_problem_text format_key(const test_gemm_case *gemm)
{
    const affine_problem problem = test_make_problem(gemm);
    const affine_problem key = affine_make_tuning_key(test_context->device->ops, &problem);
    return affine_format_problem(&key);
}

static void test_distinct_problems_have_distinct_keys(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_problem problem = test_make_problem(&cases[i]);
        const affine_problem key = affine_make_tuning_key(test_context->device->ops, &problem);
        assert_memory_equal(&key, &problem, sizeof key);
        for (size_t j = 0; j < i; j++)
            assert_string_not_equal(format_key(&cases[i]).text, format_key(&cases[j]).text);
    }
}

static void test_stored_keys_keep_their_text(void **state)
{
    const test_gemm_case gemm = {SIZES,        .dtype = AFFINE_F16, .f32_output = true,    .gated = true,
                                 .bias = true, .residual = true,    .preactivation = true, .padding = {8, 0, 8}};
    const affine_problem problem = test_make_problem(&gemm);
    assert_string_equal(
        affine_format_problem(&problem).text,
        "2 groups of 5 x 96 -> 40 f16 to f32, silu, gated, bias, residual, preactivation, x stride 104, "
        "bias stride 88");
}

/* A plan for the returned problem stands for a faulty kernel. */
static affine_problem make_faulty_problem(affine_problem problem)
{
    if (problem.activation == AFFINE_ACTIVATION_NONE)
        problem.w_quantization.zero_point++;
    else
        problem.activation = AFFINE_ACTIVATION_TANH;
    return problem;
}

static void test_synthetic_operands_detect_faulty_plan(void **state)
{
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_problem problem = test_make_problem(&cases[i]);
        const affine_problem faulty_problem = make_faulty_problem(problem);
        affine_tuning_operands *operands;
        affine_blocked_plan *plan, *faulty_plan;
        assert_ok(affine_begin_call(test_context, __func__));
        assert_ok(affine_planner_select_plan(&test_context->planner, &problem, &plan));
        assert_ok(affine_planner_select_plan(&test_context->planner, &faulty_problem, &faulty_plan));
        assert_ok(affine_tuning_operands_create(test_context->device, &problem, false, &operands));
        assert_ok(affine_verify_plan(operands, plan, 1));
        assert_error(affine_verify_plan(operands, faulty_plan, 1), AFFINE_ERROR_DEVICE, "expected");
        affine_tuning_operands_destroy(operands);
        affine_blocked_plan_destroy(plan);
        affine_blocked_plan_destroy(faulty_plan);
        assert_ok(affine_end_call(test_context, AFFINE_OK));
    }
}

static void count_trial(const affine_trial *trial, void *user)
{
    assert_true(trial->correct);
    assert_null(strstr(trial->problem, "batch invariant"));
    ++*(int *)user;
}

static int count_trials(const test_gemm_case *gemm)
{
    affine_context *context = test_create_context((affine_context_options){.threads = 1});
    const affine_problem problem = test_make_problem(gemm);
    int trial_count = 0;
    assert_ok(affine_begin_call(context, __func__));
    assert_ok(affine_end_call(context, affine_planner_prepare(&context->planner, &problem, NULL)));
    assert_ok(affine_context_tune(context, &(affine_tune_options){count_trial, &trial_count}));
    affine_context_destroy(context);
    return trial_count;
}

static void test_batch_invariant_problem_is_not_tuned(void **state)
{
    assert_int_equal(count_trials(&(test_gemm_case){SIZES, .batch_invariant = true}), 0);
}

static void test_every_quantized_candidate_is_correct(void **state)
{
    if (test_device == AFFINE_DEVICE_CUDA) /* A timed batch would take minutes on a simulated GPU. */
        skip();
    assert_true(count_trials(&(test_gemm_case){SIZES, INT4, .quantize_activations = true, .ragged = true}) > 1);
}

TEST_MAIN(cmocka_unit_test(test_distinct_problems_have_distinct_keys),
          cmocka_unit_test(test_stored_keys_keep_their_text),
          cmocka_unit_test(test_synthetic_operands_detect_faulty_plan),
          cmocka_unit_test(test_batch_invariant_problem_is_not_tuned),
          cmocka_unit_test(test_every_quantized_candidate_is_correct))

/* The benchmark's verification accepts correct results and rejects slightly wrong ones. */
#include "driver/verify.h"
#include "gemm.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static bench_case spec;
static char *tensor_buffer;
static bench_expected expected;

static const affine_tensor *get_view(int index)
{
    static affine_tensor views[BENCH_TENSOR_COUNT];
    views[index] = (affine_tensor){bench_get_data(&spec, tensor_buffer, index), .dtype = spec.dtype};
    views[index].rank = bench_get_shape(&spec, index, views[index].shape);
    return views[index].data ? &views[index] : NULL;
}

static void prepare_case(const char *text)
{
    assert_ok(bench_parse_case(text, &spec));
    tensor_buffer = aligned_alloc(BENCH_ALIGNMENT, spec.buffer_bytes);
    assert_non_null(tensor_buffer);
    bench_fill_inputs(&spec, tensor_buffer);
    bench_poison_outputs(&spec, tensor_buffer);
    assert_ok(bench_compute_expected(&spec, tensor_buffer, &expected));
}

static affine_status copy_bytes(void *destination, const void *source, size_t size)
{
    memcpy(destination, source, size);
    return AFFINE_OK;
}

static bool is_within_tolerance(void)
{
    double error;
    assert_ok(bench_compute_error(&spec, tensor_buffer, &expected, copy_bytes, &error));
    return error <= bench_get_tolerance(&spec);
}

static bool is_forward_accepted(affine_activation activation)
{
    assert_ok(affine_forward(test_context,
                             &(affine_forward_args){get_view(BENCH_X), get_view(BENCH_WEIGHT), get_view(BENCH_BIAS),
                                                    .y = get_view(BENCH_Y), .activation = activation}));
    return is_within_tolerance();
}

static void test_verify_rejects_tf32_and_tanh_gelu(void **state)
{
    prepare_case("40x4096x50,gelu");
    assert_false(is_within_tolerance());
    assert_true(is_forward_accepted(AFFINE_ACTIVATION_GELU));
    assert_false(is_forward_accepted(AFFINE_ACTIVATION_GELU_TANH));
    uint32_t *x = bench_get_data(&spec, tensor_buffer, BENCH_X);
    for (int i = 0; i < 40 * 4096; i++)
        x[i] = (x[i] + 0x1000) & ~UINT32_C(0x1FFF); /* as TF32 rounds it */
    assert_false(is_forward_accepted(AFFINE_ACTIVATION_GELU));
    free(tensor_buffer);
}

static void test_verify_checks_last_gradient_element(void **state)
{
    prepare_case("30x40x50,f16,silu,gated,groups=2,backward");
    const affine_backward_args args = {
        get_view(BENCH_X),         get_view(BENCH_WEIGHT),        get_view(BENCH_PREACTIVATION),
        get_view(BENCH_GRAD_Y),    get_view(BENCH_GRAD_X),        get_view(BENCH_GRAD_WEIGHT),
        get_view(BENCH_GRAD_BIAS), .activation = spec.activation, .gated = true};
    for (int output = BENCH_GRAD_X; output <= BENCH_GRAD_BIAS; output++) {
        assert_ok(affine_backward(test_context, &args));
        assert_true(is_within_tolerance());
        affine_store(get_view(output)->data, spec.dtype, test_count_elements(get_view(output)) - 1, NAN);
        assert_false(is_within_tolerance());
    }
    free(tensor_buffer);
}

/* `user` is a bit mask of the outputs whose problems the autotuner has reported. */
static void match_trial(const affine_trial *trial, void *user)
{
    for (int output = BENCH_Y; output <= BENCH_GRAD_WEIGHT; output++) {
        const affine_problem problem = bench_make_problem(&spec, 0, output);
        if (strcmp(affine_format_problem(&problem).text, trial->problem) == 0)
            *(int *)user |= 1 << (output - BENCH_Y);
    }
}

static void assert_tuned_outputs(int expected_mask)
{
    int actual_mask = 0;
    assert_ok(affine_context_tune(test_context, &(affine_tune_options){match_trial, &actual_mask}));
    assert_int_equal(actual_mask, expected_mask);
    free(tensor_buffer);
}

static void test_problems_match_public_calls(void **state)
{
    prepare_case("5x7x3,f16,silu,gated,residual,groups=2");
    assert_ok(affine_forward(test_context,
                             &(affine_forward_args){get_view(BENCH_X), get_view(BENCH_WEIGHT), get_view(BENCH_BIAS),
                                                    get_view(BENCH_RESIDUAL), get_view(BENCH_Y),
                                                    .activation = spec.activation, .gated = true}));
    assert_tuned_outputs(0x1);
    prepare_case("5x7x3,groups=2,backward");
    assert_ok(affine_backward(test_context, &(affine_backward_args){get_view(BENCH_X), get_view(BENCH_WEIGHT), NULL,
                                                                    get_view(BENCH_GRAD_Y), get_view(BENCH_GRAD_X),
                                                                    .grad_weight = get_view(BENCH_GRAD_WEIGHT)}));
    assert_tuned_outputs(0x6);
}

static void test_case_flop_and_byte_counts(void **state)
{
    assert_ok(bench_parse_case("2x9x3,f16,gated,groups=5", &spec));
    assert_near(spec.flops, 5 * 2 * (2 * 9 * 6), 0);
    assert_near(spec.bytes, 5 * 2 * (2 * 9 + 9 * 6 + 6 + 2 * 3), 0);
    assert_ok(bench_parse_case("2x9x3,relu,backward", &spec));
    assert_near(spec.flops, 2 * 2 * (2 * 9 * 3), 0);
    assert_near(spec.bytes, 4 * (2 * (2 * 9 + 9 * 3 + 2 * 3) + 3), 0);
}

TEST_MAIN(cmocka_unit_test(test_problems_match_public_calls), cmocka_unit_test(test_verify_rejects_tf32_and_tanh_gelu),
          cmocka_unit_test(test_verify_checks_last_gradient_element), cmocka_unit_test(test_case_flop_and_byte_counts))

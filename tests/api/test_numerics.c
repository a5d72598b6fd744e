/* Known numerical failure modes, tested on every kernel that supports the problem. Expected values are computed
 * independently of the reference implementation. */
#include "api/expected_kernels.h"

#include <math.h>
#include <stdlib.h>

/* Checks each kernel that supports `gemm` against the reference implementation, and against `expected` if not NULL. */
static void check_every_kernel(test_gemm_case gemm, const double *expected, double tolerance)
{
    for (const affine_kernel *const *kernel = test_context->device->ops->kernels; *kernel; kernel++) {
        double *outputs = test_compute_gemm_outputs(test_context, *kernel, 0, &gemm);
        for (int64_t i = 0; outputs && expected && i < gemm.m * gemm.n; i++)
            assert_near(outputs[i], expected[i % gemm.n], tolerance);
        test_check_kernel_ran((*kernel)->name, &gemm, outputs != NULL);
        free(outputs);
    }
}

/* Each row of x is (1, 0, ..., 0), so that output column j accumulates current_preactivations[j]. */
static const double *current_preactivations;

static double generate_preactivation_input(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                           int64_t k_index)
{
    return k_index != 0 ? 0 : operand == AFFINE_X ? 1 : current_preactivations[row];
}

static void check_activation(affine_dtype dtype, affine_activation activation, int64_t count,
                             const double *preactivations, const double *expected, double tolerance)
{
    current_preactivations = preactivations;
    check_every_kernel((test_gemm_case){.m = 3,
                                        .n = count,
                                        .k = 8,
                                        .dtype = dtype,
                                        .activation = activation,
                                        .get_value = generate_preactivation_input},
                       expected, tolerance);
}

/* One operand is 1 + 2^-14 everywhere, which TF32 and f16 round to 1, and the other is 1. */
static affine_operand inexact_operand;

static double generate_tf32_inexact_input(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                          int64_t k_index)
{
    return operand == inexact_operand ? 1 + 0x1p-14 : 1;
}

/* The f32 tensor-core kernels need K >= 32. */
static void test_f32_is_not_tf32(void **state)
{
    const double sum = 64 + 0x1p-8;
    for (inexact_operand = AFFINE_X; inexact_operand <= AFFINE_W; inexact_operand++)
        check_every_kernel(
            (test_gemm_case){.m = 3, .n = 4, .k = 64, .dtype = AFFINE_F32, .get_value = generate_tf32_inexact_input},
            (double[]){sum, sum, sum, sum}, 0);
}

static void test_relu_propagates_nan(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++)
        check_activation(dtype, AFFINE_ACTIVATION_RELU, 8, (double[]){NAN, -1, 2, -INFINITY, INFINITY, 0, -NAN, 3},
                         (double[]){NAN, 0, 2, 0, INFINITY, 0, NAN, 3}, 0);
}

static void test_gelu_erf_and_tanh_differ(void **state)
{
    check_activation(AFFINE_F32, AFFINE_ACTIVATION_GELU, 1, (double[]){-2.7}, (double[]){-0.0093608}, 5e-7);
    check_activation(AFFINE_F32, AFFINE_ACTIVATION_GELU_TANH, 1, (double[]){-2.7}, (double[]){-0.0088876}, 5e-7);
}

static void test_activations_large_magnitude_inputs(void **state)
{
    const double preactivations[] = {11, -14, 256, -256, 60000, -60000, INFINITY, -INFINITY};
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F16; dtype++) {
        for (affine_activation activation = AFFINE_ACTIVATION_GELU; activation <= AFFINE_ACTIVATION_SILU; activation++)
            check_activation(dtype, activation, 8, preactivations, (double[]){11, 0, 256, 0, 60000, 0, INFINITY, NAN},
                             2e-4);
        check_activation(dtype, AFFINE_ACTIVATION_SIGMOID, 8, preactivations, (double[]){1, 0, 1, 0, 1, 0, 1, 0}, 2e-5);
        check_activation(dtype, AFFINE_ACTIVATION_TANH, 8, preactivations, (double[]){1, -1, 1, -1, 1, -1, 1, -1},
                         1e-6);
    }
}

static double generate_cancelling_input(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                        int64_t k_index)
{
    return operand == AFFINE_X ? 32768 : k_index < gemm->k / 2 ? 1 : -1;
}

static void test_f16_partials_do_not_overflow(void **state)
{
    static const double zeros[8];
    for (int64_t size = 4; size <= 8; size += 4)
        check_every_kernel(
            (test_gemm_case){
                .m = size, .n = size, .k = 32768, .dtype = AFFINE_F16, .get_value = generate_cancelling_input},
            zeros, 0);
}

/* The accumulator is 2049. Rounding it to f16 before adding the bias or residual, each 0.5, gives 2048, not 2050. */
static double generate_double_rounding_input(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                             int64_t k_index)
{
    return operand == AFFINE_X ? k_index < 2 : operand != AFFINE_W ? 0.5 : k_index == 0 ? 2048 : 1;
}

static void test_output_is_rounded_once(void **state)
{
    const double expected[] = {2050, 2050, 2050, 2050, 2050, 2050, 2050, 2050};
    for (int mask = 1; mask < 8; mask++)
        check_every_kernel((test_gemm_case){.m = 8,
                                            .n = 8,
                                            .k = 8,
                                            .dtype = AFFINE_F16,
                                            .bias = mask & 1,
                                            .residual = mask & 2,
                                            .activation = mask & 4 ? AFFINE_ACTIVATION_RELU : AFFINE_ACTIVATION_NONE,
                                            .get_value = generate_double_rounding_input},
                           mask == 4 ? NULL : expected, 0);
}

static void test_allow_tf32_ignored_for_16_bit(void **state)
{
    affine_context *context = test_create_context((affine_context_options){.allow_tf32 = true});
    affine_tensor x = test_create_tensor(context, AFFINE_F16, ((double[]){2047, 1}), 1, 2),
                  y = test_create_tensor(context, AFFINE_F32, NULL, 1, 1);
    assert_ok(affine_forward(context, &(affine_forward_args){.x = &x, .weight = &x, .y = &y}));
    assert_values(context, &y, (double[]){2047.0 * 2047 + 1}, 0);
    test_free_tensors(context, &x, &y);
    affine_context_destroy(context);
}

static void test_gemm_irregular_sizes(void **state)
{
    static const int64_t sizes[][3] = {{1, 1, 1}, {7, 1, 129}, {129, 7, 1}, {63, 24, 40}, {64, 24, 40}, {65, 24, 40}};
    for (size_t i = 0; i < AFFINE_COUNT(sizes); i++)
        for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F16; dtype++)
            check_every_kernel(
                (test_gemm_case){.m = sizes[i][0], .n = sizes[i][1], .k = sizes[i][2], .dtype = dtype, .bias = true},
                NULL, 0);
}

static void test_gemm_each_operand_misaligned(void **state)
{
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++) {
        for (int offset = 1; offset <= 2; offset++) {
            test_gemm_case gemm = {.m = 26,
                                   .n = 40,
                                   .k = 64,
                                   .dtype = AFFINE_F16,
                                   .bias = true,
                                   .residual = true,
                                   .preactivation = operand == AFFINE_PREACTIVATION};
            gemm.misalignment[operand] = offset;
            check_every_kernel(gemm, NULL, 0);
        }
    }
}

static void test_gemm_large_k_is_exact(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_BF16; dtype += 2)
        check_every_kernel((test_gemm_case){.m = 1,
                                            .n = 10,
                                            .k = test_device == AFFINE_DEVICE_CPU ? 196608 : 24576,
                                            .dtype = dtype,
                                            .f32_output = true,
                                            .bias = true,
                                            .integer_inputs = true},
                           NULL, 0);
}

TEST_MAIN(cmocka_unit_test(test_f32_is_not_tf32), cmocka_unit_test(test_relu_propagates_nan),
          cmocka_unit_test(test_gelu_erf_and_tanh_differ), cmocka_unit_test(test_activations_large_magnitude_inputs),
          cmocka_unit_test(test_f16_partials_do_not_overflow), cmocka_unit_test(test_output_is_rounded_once),
          cmocka_unit_test(test_allow_tf32_ignored_for_16_bit), cmocka_unit_test(test_gemm_irregular_sizes),
          cmocka_unit_test(test_gemm_each_operand_misaligned), cmocka_unit_test(test_gemm_large_k_is_exact))

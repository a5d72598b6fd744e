/* Activations and their gradients against the reference implementation. */
#include "isas.h"
#include "reference/backend.h"
#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>

static double get_unit_roundoff(affine_dtype dtype)
{
    return dtype == AFFINE_F64 ? 0x1p-53 : 0x1p-24;
}

static void check_within(affine_matrix actual, int64_t i, int64_t j, double expected, double bound, const char *label,
                         double z)
{
    const affine_expected reference = {
        expected, isfinite(expected) ? bound + affine_get_rounding_error(actual.dtype, expected) : 0};
    if (affine_compute_error_ratio(test_get_element(actual, i, j), actual.dtype, reference) > 1)
        test_fail("%s at %.17g in %s is %.17g, expected %.17g +/- %.3g", label, z, affine_dtype_name(actual.dtype),
                  test_get_element(actual, i, j), expected, reference.bound);
}

/* Row 0 samples [-15, 15] uniformly. Row 1 samples the exponent range, with both signs. */
static affine_matrix make_sweep(affine_dtype dtype)
{
    const int64_t count = 12001;
    const affine_matrix z = test_make_matrix(dtype, 2, count, 1, 0);
    for (int64_t j = 0; j < count; j++) {
        const double position = 2 * (double)j / (double)(count - 1) - 1;
        test_set_element(z, 0, j, 15 * position);
        test_set_element(z, 1, j, exp2(127 * position * fabs(position)) * (j % 2 ? 1 : -1));
    }
    const double special[] = {0, -0.0, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < AFFINE_COUNT(special); i++)
        test_set_element(z, 0, (int64_t)i, special[i]);
    return z;
}

static void test_activations_within_error_bound(void **state)
{
    affine_context *context = test_open_isa(2);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        const affine_matrix z = make_sweep(dtype), y = test_make_matrix(dtype, z.rows, z.columns, 0, 0);
        for (affine_activation activation = 0; activation <= AFFINE_ACTIVATION_SILU; activation++) {
            assert_ok(context->device->ops->activate(context->device, activation, z, y));
            for (int64_t index = 0; index < z.rows * z.columns; index++) {
                const double x = test_get_element(z, index % 2, index / 2),
                             expected = affine_reference_activation(activation, x);
                /* In GELU's negative tail, the relative error grows with the magnitude of the argument of exp. */
                const bool gelu = activation == AFFINE_ACTIVATION_GELU || activation == AFFINE_ACTIVATION_GELU_TANH;
                const double exponent = gelu && x < 0 && expected != 0 ? -log(expected / x) : 0;
                const double flushed = ldexp(fmax(fabs(x), 1), dtype == AFFINE_F64 ? -1022 : -126);
                const double bound = (8 + 5 * exponent) * get_unit_roundoff(dtype) * fabs(expected) + flushed;
                check_within(y, index % 2, index / 2, expected, activation <= AFFINE_ACTIVATION_RELU ? 0 : bound,
                             affine_activation_name(activation), x);
            }
        }
        free(z.data);
        free(y.data);
    }
    affine_context_destroy(context);
}

static void test_derivatives_within_error_bound(void **state)
{
    affine_context *context = test_open_isa(2);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_gradient_params params = {.groups = 1, .z = make_sweep(dtype)};
        params.grad_y = test_make_matrix(dtype, 2, params.z.columns, 0, 2);
        params.grad_z = test_make_matrix(dtype, 2, params.z.columns, 0, 0);
        for (params.activation = 0; params.activation <= AFFINE_ACTIVATION_SILU; params.activation++) {
            assert_ok(context->device->ops->compute_gradient(context->device, &params));
            for (int64_t index = 0; index < 2 * params.z.columns; index++) {
                const double z = test_get_element(params.z, index % 2, index / 2),
                             grad_y = test_get_element(params.grad_y, index % 2, index / 2);
                check_within(params.grad_z, index % 2, index / 2,
                             affine_reference_activation_backward(params.activation, z, grad_y),
                             8 * get_unit_roundoff(dtype) * fabs(grad_y), affine_activation_name(params.activation), z);
            }
        }
        free(params.z.data);
        free(params.grad_y.data);
        free(params.grad_z.data);
    }
    affine_context_destroy(context);
}

static affine_gradient_params allocate_outputs(affine_gradient_params params, affine_dtype bias_dtype)
{
    params.grad_z = test_make_matrix(params.z.dtype, params.z.rows, params.z.columns, 2, 0);
    params.grad_bias = test_make_matrix(bias_dtype, params.groups, params.z.columns, 1, 5);
    return params;
}

static void check_close(affine_matrix actual, affine_matrix expected, double bound, const char *label)
{
    for (int64_t i = 0; i < actual.rows; i++)
        for (int64_t j = 0; j < actual.columns; j++)
            check_within(actual, i, j, test_get_element(expected, i, j),
                         bound + 2 * affine_get_rounding_error(actual.dtype, test_get_element(expected, i, j)), label,
                         (double)j);
}

static void test_gradients_match_reference_across_thread_counts(void **state)
{
    static const int64_t shapes[][3] = {{1, 0, 5}, {3, 7, 33}, {1, 9000, 10}, {2, 40, 1100}, {1, 3, 9001}};
    affine_context *contexts[] = {test_open_isa(1), test_open_isa(3)};
    for (int trial = 0; trial < 4 * (int)AFFINE_COUNT(shapes); trial++) {
        const int64_t groups = shapes[trial / 4][0], rows = shapes[trial / 4][1], n = shapes[trial / 4][2];
        const affine_dtype dtype = (affine_dtype)(trial % 4),
                           bias = trial % 3 ? affine_get_accumulator_dtype(dtype) : dtype;
        affine_gradient_params params = {.groups = groups,
                                         .activation = (affine_activation)(trial % 7),
                                         .gated = trial % 3 == 1,
                                         .accumulate = trial % 5 < 2};
        params.grad_y = test_make_matrix(dtype, groups * rows, n, 3, 1);
        params.z = test_make_matrix(dtype, groups * rows, params.gated ? 2 * n : n, 0, 2);
        const affine_gradient_params runs[] = {allocate_outputs(params, bias), allocate_outputs(params, bias),
                                               allocate_outputs(params, bias)};
        for (int i = 0; i < 2; i++)
            assert_ok(contexts[i]->device->ops->compute_gradient(contexts[i]->device, &runs[i]));
        affine_reference_gradient(&runs[2]);
        test_assert_bitwise_equal(runs[0].grad_z, runs[1].grad_z);
        test_assert_bitwise_equal(runs[0].grad_bias, runs[1].grad_bias);
        check_close(runs[0].grad_z, runs[2].grad_z, 16 * get_unit_roundoff(dtype), "grad_z");
        check_close(runs[0].grad_bias, runs[2].grad_bias, 16 * (double)rows * get_unit_roundoff(dtype), "grad_bias");
        for (int i = 0; i < 3; i++) {
            free(runs[i].grad_z.data);
            free(runs[i].grad_bias.data);
        }
        free(params.grad_y.data);
        free(params.z.data);
    }
    affine_context_destroy(contexts[0]);
    affine_context_destroy(contexts[1]);
}

ISA_TEST_MAIN(cmocka_unit_test(test_activations_within_error_bound),
              cmocka_unit_test(test_derivatives_within_error_bound),
              cmocka_unit_test(test_gradients_match_reference_across_thread_counts))

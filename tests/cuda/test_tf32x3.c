/* 3xTF32 meets the f32 error bound on both sides of its guard, and recomputes only what it must. Every output is
 * checked against the reference implementation. */
#include "core/random.h"
#include "cuda/gemm_kernels.h"

#include <math.h>
#include <stdlib.h>

enum { MIN_K = 32 };

/* Its lo part is the largest possible, and has one bit more than TF32 holds. */
static const double worst_value = 1 + 0x1p-11 - 0x1p-23;

/* In [1, 2), rounded to f32 by the caller. */
static double get_mantissa(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t index)
{
    return 1.5 + affine_uniform(gemm->seed * AFFINE_OPERAND_COUNT + operand, (uint64_t)(row << 24 | index)) / 2;
}

static double get_worst_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t index)
{
    (void)gemm, (void)operand;
    return index < MIN_K - row ? worst_value : 0;
}

/* The errors of all products have the same sign and their largest size, at the K with the tightest bound. */
static void test_worst_split_error_at_minimum_k(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    test_gemm_case gemm = {.m = MIN_K, .n = 4, .k = MIN_K, .dtype = AFFINE_F32, .get_value = get_worst_value};
    assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm));
    gemm.k = MIN_K - 1;
    assert_false(test_run_gemm_case(test_context, kernel, 0, &gemm));
}

static int operand_exponents[AFFINE_W + 1];

/* Output (0, 0) is worst_value times 1, which only plain f32 computes exactly. The other rows are scaled. */
static double get_scaled_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t index)
{
    if (row > 0)
        return ldexp(fmin(get_mantissa(gemm, operand, row, index), 1.99), operand_exponents[operand]);
    return index > 0 ? 0 : operand == AFFINE_X ? worst_value : 1;
}

/* Checks a problem whose elements have these exponents, and returns whether the guard had it recomputed. */
static bool is_recomputed(const affine_kernel *kernel, int x_exponent, int w_exponent)
{
    const test_gemm_case gemm = {
        .m = 8, .n = 8, .k = MIN_K, .dtype = AFFINE_F32, .seed = test_seed, .get_value = get_scaled_value};
    operand_exponents[AFFINE_X] = x_exponent;
    operand_exponents[AFFINE_W] = w_exponent;
    double *outputs = test_compute_gemm_outputs(test_context, kernel, 0, &gemm);
    assert_non_null(outputs);
    const bool is_exact = outputs[0] == worst_value;
    free(outputs);
    return is_exact;
}

static void test_tiny_elements_need_no_recomputation(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    for (int exponent = -149; exponent <= -100; exponent++) {
        assert_false(is_recomputed(kernel, exponent, 80));
        assert_false(is_recomputed(kernel, 80, exponent));
        assert_false(is_recomputed(kernel, exponent, -10)); /* The sums underflow too. */
    }
}

/* Output (1, 0) is one element of x and (0, 1) one of w, so here the limit of 2^82 on sums applies to elements too. */
static void test_guard_threshold_for_huge_elements(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    for (int exponent = 78; exponent <= 127; exponent++) {
        assert_int_equal(is_recomputed(kernel, exponent, -140), exponent >= 82);
        assert_int_equal(is_recomputed(kernel, -exponent, exponent), exponent >= 82);
    }
}

/* A sum is about 2^6.2 times the product of the scales. The last sums overflow f32. */
static void test_guard_threshold_for_huge_sums(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    for (int exponent = 34; exponent <= 66; exponent++) {
        const bool was_recomputed = is_recomputed(kernel, exponent, exponent);
        assert_true(exponent == 38 || was_recomputed == (exponent > 38));
    }
}

/* A few elements are Inf, NaN or too large for the split, so only some of a tile's blocks recompute their partials. */
static double get_sparse_special(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t index)
{
    static const double specials[] = {INFINITY, 1e30, NAN, -INFINITY, -0x1p92};
    if (operand <= AFFINE_W && row % 9 == 4 && index == (row + operand) % 50)
        return specials[(row / 9 + operand) % AFFINE_COUNT(specials)] * (operand == AFFINE_W ? 0x1p-70 : 1);
    return index % 7 == row % 7 ? 0 : get_mantissa(gemm, operand, row, index) - 1.5;
}

static void test_recomputation_in_every_variant(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    int run_count = 0;
    for (int variant = 0; variant < kernel->variant_count; variant++) {
        for (test_transpose_mode mode = TEST_FORWARD; mode <= TEST_GRAD_WEIGHT; mode++) {
            const bool is_forward = mode == TEST_FORWARD, is_aligned = (variant + test_seed) % 2;
            const test_gemm_case gemm = {
                .m = is_aligned ? 44 : 43,
                .n = 36,
                .k = is_aligned ? 260 : 259,
                .groups = 2,
                .dtype = AFFINE_F32,
                .transpose_mode = mode,
                .activation = is_forward ? AFFINE_ACTIVATION_RELU : AFFINE_ACTIVATION_NONE,
                .bias = is_forward,
                .gated = is_forward && variant % 3 == 0,
                .residual = true,
                .in_place = true,
                .preactivation = is_forward,
                .seed = test_seed,
                .get_value = get_sparse_special,
            };
            run_count += test_run_gemm_case(test_context, kernel, variant, &gemm);
        }
    }
    assert_true(run_count >= 2 * kernel->variant_count); /* K is too small for the largest splits. */
}

TEST_MAIN(FOR_KERNEL(f32_tf32x3, test_worst_split_error_at_minimum_k),
          FOR_KERNEL(f32_tf32x3, test_tiny_elements_need_no_recomputation),
          FOR_KERNEL(f32_tf32x3, test_guard_threshold_for_huge_elements),
          FOR_KERNEL(f32_tf32x3, test_guard_threshold_for_huge_sums),
          FOR_KERNEL(f32_tf32x3, test_recomputation_in_every_variant))

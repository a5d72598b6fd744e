/* bf16 GEMMs keep the subnormals that vdpbf16ps would flush. On cpu.avx2, the tests run the microkernels of
 * cpu.avx512_bf16 with that instruction in software, so that they need no AVX-512. */
#include "core/random.h"
#include "isas.h"
#include "software_bf16_dot.h"
#include "support/gemm_case.h"

#include <math.h>
#include <stdlib.h>

/* The variants. */
enum { PACKED = 1, X_STATIONARY, W_STATIONARY };

/* These reach each packing routine and k_unroll, multiple passes, multiple K blocks and split-K. */
static const struct {
    int variant;
    test_gemm_case gemm;
} cases[] = {
    {PACKED, {.m = 61, .n = 70, .k = 75}},
    {PACKED, {.m = 13, .n = 20, .k = 1900, .gated = true}},
    {PACKED, {.m = 13, .n = 70, .k = 75, .transpose_mode = TEST_GRAD_X}},
    {PACKED, {.m = 55, .n = 35, .k = 75, .transpose_mode = TEST_GRAD_WEIGHT, .residual = true, .in_place = true}},
    {PACKED, {.m = 9, .n = 20, .k = 2101, .transpose_mode = TEST_GRAD_WEIGHT}},
    {X_STATIONARY, {.m = 1, .n = 200, .k = 203}},
    {X_STATIONARY, {.m = 3, .n = 70, .k = 203, .residual = true, .in_place = true}},
    {X_STATIONARY, {.m = 8, .n = 70, .k = 75}},
    {X_STATIONARY, {.m = 6, .n = 40, .k = 2101}},
    {X_STATIONARY, {.m = 47, .n = 40, .k = 139}},
    {X_STATIONARY, {.m = 2, .n = 10, .k = 9001}},
    {W_STATIONARY, {.m = 130, .n = 5, .k = 130, .gated = true}},
    {W_STATIONARY, {.m = 70, .n = 20, .k = 41}},
};

enum { SEED_COUNT = 6 };

typedef double value_function(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index);

static bool is_software_isa(void)
{
    return test_isa->required_features == AFFINE_CPU_AVX2;
}

static double *compute_outputs(affine_context *context, int variant, const test_gemm_case *gemm)
{
    affine_isa isa = *test_isa;
    if (is_software_isa())
        isa.gemm[AFFINE_BF16] = &test_software_bf16_gemm;
    double *outputs = test_compute_gemm_outputs(context, &isa.kernel, variant, gemm);
    assert_non_null(outputs);
    return outputs;
}

/* Checks each case against the error bound, and that its bits do not depend on the partition into tasks. */
static void check_cases(value_function *get_value, bool expects_fma)
{
    affine_context *single_threaded = test_open_isa(1), *multithreaded = test_open_isa(7);
    multithreaded->device->properties.l2_bytes = 16 << 10;
    for (size_t i = 0; i < SEED_COUNT * AFFINE_COUNT(cases); i++) {
        const int variant = cases[i / SEED_COUNT].variant;
        test_gemm_case gemm = cases[i / SEED_COUNT].gemm;
        gemm.dtype = AFFINE_BF16;
        gemm.f32_output = true;
        gemm.seed = test_seed * SEED_COUNT + i;
        gemm.get_value = get_value;
        test_has_used_fma = false;
        double *first = compute_outputs(single_threaded, variant, &gemm);
        double *second = compute_outputs(multithreaded, variant, &gemm);
        assert_memory_equal(first, second, (size_t)(gemm.m * gemm.n) * sizeof(double));
        if (is_software_isa())
            assert_int_equal(test_has_used_fma, expects_fma);
        free(first);
        free(second);
    }
    affine_context_destroy(single_threaded);
    affine_context_destroy(multithreaded);
}

/* Returns the last index for two seeds in SEED_COUNT, to reach partial vectors and tiles, and otherwise a random one.
 */
static int64_t select_index(const test_gemm_case *gemm, int64_t count)
{
    return gemm->seed % SEED_COUNT < 2
               ? count - 1
               : (int64_t)((affine_uniform(gemm->seed, (uint64_t)count) + 1) / 2 * (double)count);
}

static bool is_selected_row(const test_gemm_case *gemm, affine_operand operand, int64_t row)
{
    return row == select_index(gemm, operand == AFFINE_X ? gemm->m : gemm->n);
}

static double get_random_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    return affine_uniform(gemm->seed * AFFINE_OPERAND_COUNT + operand, (uint64_t)(row * gemm->k + k_index));
}

/* One subnormal, in x or w, is the only nonzero value at its K index, where the other operand is large. */
static double get_value_with_subnormal(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    if (operand == AFFINE_RESIDUAL || k_index != select_index(gemm, gemm->k))
        return get_random_value(gemm, operand, row, k_index);
    if (operand != (gemm->seed % 2 ? AFFINE_X : AFFINE_W))
        return 0x1p127;
    return is_selected_row(gemm, operand, row) ? -0x1.fcp-127 : 0;
}

/* One row each of x and w has two nonzero values, whose products cancel to 2^(exponent_sum - 14). */
static double get_cancelling_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index,
                                   int exponent_sum)
{
    if (operand == AFFINE_RESIDUAL)
        return 0;
    if (!is_selected_row(gemm, operand, row))
        return 2 + get_random_value(gemm, operand, row, k_index);
    const int x_exponent = -20 - 15 * (int)(gemm->seed % SEED_COUNT);
    const int64_t first_index = select_index(gemm, gemm->k / 2) * 2;
    const double significand = k_index == first_index       ? 0x1.02p0
                               : k_index != first_index + 1 ? 0
                               : operand == AFFINE_X        ? -0x1.04p0
                                                            : 1;
    return ldexp(significand, operand == AFFINE_X ? x_exponent : exponent_sum - x_exponent);
}

static double get_value_with_subnormal_sum(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                           int64_t k_index)
{
    return get_cancelling_value(gemm, operand, row, k_index, -113);
}

static double get_value_with_smallest_normal_sum(const test_gemm_case *gemm, affine_operand operand, int64_t row,
                                                 int64_t k_index)
{
    return get_cancelling_value(gemm, operand, row, k_index, -112);
}

static double get_sparse_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    const double value = get_random_value(gemm, operand, row, k_index);
    return row % 3 == 1 || fabs(value) < 0.5 ? copysign(0, value) : value;
}

static void test_subnormal_input_is_kept(void **state)
{
    check_cases(get_value_with_subnormal, true);
}

static void test_subnormal_sum_is_kept(void **state)
{
    check_cases(get_value_with_subnormal_sum, true);
}

static void test_smallest_normal_sum_uses_dot_instruction(void **state)
{
    check_cases(get_value_with_smallest_normal_sum, false);
}

static void test_zeros_and_zero_rows_use_dot_instruction(void **state)
{
    check_cases(get_sparse_value, false);
}

ISA_TEST_MAIN(cmocka_unit_test(test_subnormal_input_is_kept), cmocka_unit_test(test_subnormal_sum_is_kept),
              cmocka_unit_test(test_smallest_normal_sum_uses_dot_instruction),
              cmocka_unit_test(test_zeros_and_zero_rows_use_dot_instruction))

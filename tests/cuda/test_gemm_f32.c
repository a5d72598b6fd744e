/* 3xFP16 emulation meets the f32 error bound on all data. Every output is checked against the reference implementation,
 * and the errors are compared with a naive f32 loop's. These tests print the error table in docs/gemm.md. */
#include "core/random.h"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm_kernels.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

typedef double (*generator)(const test_gemm_case *gemm_case, affine_operand operand, int64_t row, int64_t index);

/* Defines a `generator` for x and w. `expression` may use the parameters, `is_x`, and `normal`, a seeded Gaussian. */
#define DATA(name, expression)                                                                                         \
    static double name(const test_gemm_case *gemm_case, affine_operand operand, int64_t row, int64_t index)            \
    {                                                                                                                  \
        const bool is_x = operand == AFFINE_X;                                                                         \
        const double normal = gaussian_at(gemm_case, operand, row, index);                                             \
        return operand != AFFINE_W && !is_x ? normal : (expression);                                                   \
    }

static double gaussian_at(const test_gemm_case *gemm_case, affine_operand operand, int64_t row, int64_t index)
{
    const uint64_t seed = gemm_case->seed * AFFINE_OPERAND_COUNT + operand,
                   position = 2 * (uint64_t)(row << 24 | index);
    return sqrt(-2 * log((1 - affine_uniform(seed, position)) / 2)) * cos(M_PI * affine_uniform(seed, position + 1));
}

/* From 10^-decades to 10^decades. */
static double spread(int64_t position, double decades)
{
    return pow(10, decades * affine_uniform(1, (uint64_t)position));
}

DATA(gaussian, normal)
DATA(after_relu, is_x ? fmax(normal, 0) : normal)
DATA(same_sign, fabs(normal))
/* The second half of K cancels the first. */
DATA(cancelling, fabs(gaussian_at(gemm_case, operand, row, index % (gemm_case->k / 2))) *
                     (is_x && index >= gemm_case->k / 2 ? -1 : 1) * (1 + 1e-4 * normal))
DATA(outlier_channels, index % 29 == 0 && is_x ? 3000 * normal : normal)
DATA(log_normal, copysign(exp(2 * gaussian_at(gemm_case, operand, row + 1000, index)), normal))
DATA(softmax, is_x ? exp(10 * normal - 40) : normal)
DATA(scaled_rows, spread(row, is_x ? 30 : 5) * normal)
DATA(tiny_by_huge, is_x ? 1e-30 * normal : 1e30 * normal)
DATA(subnormal_by_huge, is_x ? 1e-41 * normal : 1e37 * normal)
DATA(near_flt_max, is_x ? FLT_MAX *tanh(normal) : 1e-4 * normal)
/* The weights invert the scales of x's columns, so every product is significant. */
DATA(columns_over_1e6, pow(spread(index, 3), is_x ? 1 : -1) * normal)
DATA(columns_over_1e60, pow(spread(index, 30), is_x ? 1 : -1) * normal)

DATA(one_hot, !is_x ? normal : index == row % gemm_case->k)
DATA(overflowing,
     is_x ? 1e36 * fabs(normal) : pow(10, (double)(row % 5) - 2) * (row % 2 ? fabs(normal) : -fabs(normal)))
DATA(underflowing, is_x ? 1e-30 * normal : pow(10, -(double)(row % 20)) * normal)
DATA(zero_rows, row % 3 == 0 ? 0 : is_x && row == 1 && index == 5 ? INFINITY : normal)

static double not_finite(const test_gemm_case *gemm_case, affine_operand operand, int64_t row, int64_t index)
{
    static const double specials[] = {INFINITY, -INFINITY, NAN};
    const bool special = operand <= AFFINE_W && row % 9 == 4 && index == row * 37 % gemm_case->k;
    return special ? specials[row / 9 % 3] : gaussian(gemm_case, operand, row, index);
}

/* Counts the guard flags that the last run left in the workspace. M and N must be multiples of 64. */
static int count_flags(const test_gemm_case *gemm_case)
{
    const affine_problem problem = test_make_problem(gemm_case);
    affine_device_state *device = test_context->device;
    const affine_gemm gemm = affine_make_gemm(&(affine_plan){.problem = problem});
    const int64_t words = gemm_case->m * affine_get_weight_rows(&problem) / 32;
    uint32_t *flags = test_allocate_array((size_t)words, sizeof *flags);
    const affine_matrix on_device = {(char *)device->workspace.memory + gemm.flags_offset, AFFINE_F32, 1, words, words};
    assert_ok(device->ops->copy(device, (affine_matrix){flags, AFFINE_F32, 1, words, words}, on_device));
    int count = 0;
    for (int64_t i = 0; i < words; i++)
        count += __builtin_popcount(flags[i]);
    free(flags);
    return count;
}

/* Errors are in units of 2^-24 of an output's sum of |x||w|. */
typedef struct {
    double rms_over_naive, peak, naive_peak, flagged;
} error_stats;

static float *generate_rows(const test_gemm_case *gemm_case, affine_operand operand, int64_t rows)
{
    float *values = test_allocate_array((size_t)(rows * gemm_case->k), sizeof *values);
    for (int64_t i = 0; i < rows * gemm_case->k; i++)
        values[i] = (float)gemm_case->get_value(gemm_case, operand, i / gemm_case->k, i % gemm_case->k);
    return values;
}

/* These variants have no split-K, which would make the result more accurate than that of a large GEMM. */
static error_stats measure_errors(const affine_kernel *kernel, generator value, int64_t k, uint64_t seed)
{
    enum { M = AFFINE_GUARD_ROWS, N = AFFINE_FRAGMENT_N };
    const test_gemm_case gemm_case = {.m = M, .n = N, .k = k, .dtype = AFFINE_F32, .seed = seed, .get_value = value};
    const bool is_3xtf32 = kernel == &affine_cuda_f32_tf32x3;
    double *outputs = test_compute_gemm_outputs(test_context, kernel, is_3xtf32 ? 16 : 1, &gemm_case);
    assert_non_null(outputs);
    float *x = generate_rows(&gemm_case, AFFINE_X, M), *w = generate_rows(&gemm_case, AFFINE_W, N);
    error_stats result = {.flagged = is_3xtf32 ? 0 : (double)count_flags(&gemm_case) / (M * N)};
    double squares = 0, naive_squares = 0;
    for (int i = 0; i < M * N; i++) {
        double exact = 0, unit = 0;
        float naive = 0;
        for (const float *a = x + i / N * k, *b = w + i % N * k, *end = a + k; a < end; a++, b++) {
            naive = fmaf(*a, *b, naive);
            exact += (double)*a * *b;
            unit += 0x1p-24 * fabs((double)*a * *b);
        }
        const double error = fabs(outputs[i] - exact) / unit, naive_error = fabs(naive - exact) / unit;
        squares += error * error;
        naive_squares += naive_error * naive_error;
        result.peak = fmax(result.peak, error);
        result.naive_peak = fmax(result.naive_peak, naive_error);
    }
    result.rms_over_naive = sqrt(squares / naive_squares);
    free(outputs);
    free(x);
    free(w);
    return result;
}

static void test_f32_error_matches_naive_loop(void **state)
{
    static const struct {
        const char *name;
        generator value;
        double max_flagged; /* Recomputing is correct but slow. */
    } distributions[] = {
        {"Gaussian", gaussian, 0},
        {"After ReLU", after_relu, 0},
        {"All positive", same_sign, 0},
        {"Halves that cancel", cancelling, 0.002},
        {"Some channels 3000 times the rest", outlier_channels, 0},
        {"Log-normal, sigma 2", log_normal, 0.002},
        {"Softmax of logits with sigma 10", softmax, 0.002},
        {"Rows scaled from 1e-30 to 1e30", scaled_rows, 0},
        {"x near 1e-30, W near 1e30", tiny_by_huge, 0},
        {"x subnormal, W near 1e37", subnormal_by_huge, 0},
        {"x near FLT_MAX", near_flt_max, 0},
        {"Columns scaled over 1e6, undone by W", columns_over_1e6, 0.1},
        {"Columns scaled from 1e-30 to 1e30, undone by W", columns_over_1e60, 1},
    };
    const affine_kernel *kernel = get_kernel_or_skip(state);
    print_message("rms error over a naive loop's at K = 32, 256, 4096 | at 4096: peak, the loop's, recomputed\n");
    for (size_t i = 0; i < AFFINE_COUNT(distributions); i++) {
        const error_stats stats[] = {measure_errors(kernel, distributions[i].value, 32, test_seed),
                                     measure_errors(kernel, distributions[i].value, 256, test_seed),
                                     measure_errors(kernel, distributions[i].value, 4096, test_seed)};
        print_message("| %s | %.2f, %.2f, %.2f | %.1f | %.1f | %.1f%% |\n", distributions[i].name,
                      stats[0].rms_over_naive, stats[1].rms_over_naive, stats[2].rms_over_naive, stats[2].peak,
                      stats[2].naive_peak, 100 * stats[2].flagged);
        assert_true(stats[0].rms_over_naive <= 2 && stats[1].rms_over_naive <= 1.5 && stats[2].rms_over_naive <= 1.1);
        assert_true(stats[2].flagged <= distributions[i].max_flagged);
    }
}

/* The seed is the exponent of x's first column, whose weights are zero. The rest of each row loses bits, and is
 * constant, so that the errors accumulate instead of cancelling. */
DATA(one_huge_entry, index == 0 ? is_x * ldexp(1.5, (int)gemm_case->seed)
                     : is_x     ? 1 + spread(row, 1) / 10
                                : 1 + fabs(normal))

/* The guard must trigger before the hi/lo split's error is significant, at every exponent in this range. */
static void test_f32_guard_near_threshold(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    double worst = 0;
    for (uint64_t exponent = 20; exponent <= 56; exponent++) {
        const error_stats result = measure_errors(kernel, one_huge_entry, 256, exponent);
        worst = fmax(worst, result.rms_over_naive);
        assert_true(result.rms_over_naive <= 1.25);
        assert_true(exponent > 24 || result.flagged == 0);
        assert_true(exponent < 40 || result.flagged == 1);
    }
    print_message("near the guard's threshold, the rms error is at most %.2f times a naive loop's\n", worst);
}

/* A transposed operand is scaled per column, and at this K several blocks share each column. */
static void test_f32_extreme_values_every_transpose(void **state)
{
    static const generator distributions[] = {scaled_rows, subnormal_by_huge, near_flt_max, columns_over_1e60,
                                              softmax,     one_hot,           overflowing,  underflowing,
                                              zero_rows,   not_finite};
    const affine_kernel *kernel = get_kernel_or_skip(state);
    test_gemm_case gemm_case = {.m = 37, .n = 70, .k = 531, .dtype = AFFINE_F32, .seed = test_seed};
    for (size_t i = 0; i < AFFINE_COUNT(distributions); i++) {
        gemm_case.get_value = distributions[i];
        for (gemm_case.transpose_mode = TEST_FORWARD; gemm_case.transpose_mode <= TEST_GRAD_WEIGHT;
             gemm_case.transpose_mode++)
            assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm_case));
    }
}

/* Rows of x with a huge first element, which only some rows of w ignore: those accumulators fail the guard. */
DATA(few_flags, index > 0 ? normal : is_x ? (row % 21 == 3) * 1e15 : row % 23 != 5)
DATA(many_flags, index > 0 ? normal : is_x ? (row % 2) * 1e15 : row % 3 != 0)

/* The GEMM must preserve a flagged output's residual for the recompute kernel, which must write no other output. */
static void test_f32_recompute_in_place_residual(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    for (unsigned option_bits = 0; option_bits < 8; option_bits++) {
        test_gemm_case gemm_case = {.m = 64, .n = 64, .k = 96, .dtype = AFFINE_F32, .seed = test_seed};
        gemm_case.bias = gemm_case.residual = gemm_case.in_place = gemm_case.preactivation = true;
        gemm_case.activation = AFFINE_ACTIVATION_RELU;
        gemm_case.get_value = option_bits & 1 ? many_flags : few_flags;
        gemm_case.gated = option_bits & 2;
        gemm_case.misalignment[AFFINE_Y] = option_bits & 4 ? 1 : 0;
        assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm_case));
        if (option_bits & 1)
            assert_in_range(count_flags(&gemm_case), 500, 2000);
        else
            assert_in_range(count_flags(&gemm_case), 1, 20);
        gemm_case.m = 83;
        gemm_case.n = 45;
        gemm_case.groups = 2;
        assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm_case));
    }
}

TEST_MAIN(FOR_F32_KERNELS(test_f32_error_matches_naive_loop), FOR_KERNEL(f32_tf32x3, test_f32_error_matches_naive_loop),
          FOR_F32_KERNELS(test_f32_guard_near_threshold), FOR_F32_KERNELS(test_f32_extreme_values_every_transpose),
          FOR_F32_KERNELS(test_f32_recompute_in_place_residual))

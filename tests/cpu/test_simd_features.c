/* Mixed dtypes, gate layouts, norms, ragged groups and batch invariance, across cache blocks and threads. */
#include "cpu/ragged.h"
#include "isas.h"
#include "support/gemm_case.h"

#include <math.h>
#include <stdlib.h>

static const int32_t unordered_offsets[] = {-5, 3, 3, 20, 1000, 7};

static const test_gemm_case cases[] = {
    {.m = 1, .n = 101, .k = 1100, .norm = true, .gated = true, .activation = AFFINE_ACTIVATION_SILU},
    {.m = 400, .n = 37, .k = 45, .norm = true, .bias = true, .residual = true},
    {.m = 5, .n = 70, .k = 130, .groups = 3, .norm = true, .shared_x = true, .bias = true},
    {.m = 3, .n = 21, .k = 0, .norm = true, .bias = true},
    {.m = 13, .n = 21, .k = 1030, .gated = true, .bias = true, .preactivation = true, .scale = -0.375},
    {.m = 9, .n = 1, .k = 33, .gated = true, .bias = true, .preactivation = true},
    {.m = 2, .n = 5, .k = 9001, .gated = true, .matrix_bias = true, .bias = true, .scale = 3},
    {.m = 3, .n = 300, .k = 101, .transpose_mode = TEST_GRAD_X, .gated = true, .bias = true, .preactivation = true},
    {.m = 14, .n = 45, .k = 67, .transpose_mode = TEST_GRAD_X, .gated = true, .norm = true},
    {.m = 9, .n = 41, .k = 1030, .matrix_bias = true, .bias = true, .activation = AFFINE_ACTIVATION_RELU},
    {.m = 15, .n = 41, .k = 50, .residual = true},
    {.m = 8, .n = 1100, .k = 0, .matrix_bias = true, .bias = true, .gated = true, .residual = true},
    {.m = 60, .n = 125, .k = 70, .groups = 7, .ragged = true, .gated = true, .bias = true, .preactivation = true},
    {.m = 900, .n = 20, .k = 19, .groups = 2, .ragged = true, .norm = true, .matrix_bias = true, .bias = true},
    {.m = 30, .n = 90, .k = 200, .groups = 5, .ragged = true, .group_offsets = unordered_offsets, .residual = true},
    {.m = 40, .n = 50, .k = 60, .groups = 4, .ragged = true, .transpose_mode = TEST_GRAD_X},
};

/* Nine consecutive values of `rotation` cover every pair of x and w dtypes, and the tenth is f64. */
static void set_dtypes(test_gemm_case *gemm, uint64_t rotation)
{
    rotation %= 10;
    gemm->mixed_dtypes = rotation < 9;
    gemm->dtype = rotation < 9 ? (affine_dtype)(rotation % 3) : AFFINE_F64;
    for (affine_operand operand = AFFINE_W; operand < AFFINE_OPERAND_COUNT; operand++)
        gemm->dtypes[operand] = (affine_dtype)((rotation / 3 + rotation * (operand - AFFINE_W)) % 3);
}

static test_gemm_case make_gemm_case(size_t index, uint64_t rotation)
{
    test_gemm_case gemm = cases[index];
    gemm.seed = test_seed + index;
    gemm.frozen = rotation % 4 != 0;
    gemm.gate_layout = gemm.gated ? (affine_gate_layout)((rotation + rotation / 3) % 3) : AFFINE_GATE_FIRST;
    set_dtypes(&gemm, rotation);
    return gemm;
}

static void test_features_match_reference_in_every_variant(void **state)
{
    affine_context *context = test_open_isa(3);
    for (size_t i = 0; i < 10 * AFFINE_COUNT(cases); i++) {
        const test_gemm_case gemm = make_gemm_case(i / 10, i % 10);
        assert_true(test_run_gemm_case(context, &test_isa->kernel, 0, &gemm));
        for (int variant = 1; variant < test_isa->kernel.variant_count; variant++)
            test_run_gemm_case(context, &test_isa->kernel, variant, &gemm);
    }
    affine_context_destroy(context);
}

static void test_features_deterministic_across_threads_and_cache(void **state)
{
    affine_context *single_threaded = test_open_isa(1), *multithreaded = test_open_isa(7);
    multithreaded->device->properties.l2_bytes = 64 << 10;
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const test_gemm_case gemm = make_gemm_case(i, test_seed + i);
        double *first = test_compute_gemm_outputs(single_threaded, &test_isa->kernel, 0, &gemm);
        double *second = test_compute_gemm_outputs(multithreaded, &test_isa->kernel, 0, &gemm);
        assert_memory_equal(first, second, (size_t)(gemm.m * gemm.n) * sizeof(double));
        free(first);
        free(second);
    }
    affine_context_destroy(single_threaded);
    affine_context_destroy(multithreaded);
}

/* The rows of x count down, so that every m has the same last rows at different indices. */
static double get_reversed_row_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    const int64_t row_id = operand == AFFINE_X ? gemm->m - 1 - row : row;
    return sin((double)(operand + 1 + 7919 * row_id + k_index * (k_index + row_id)));
}

static void test_batch_invariant_rows_keep_their_bits(void **state)
{
    static const int64_t row_counts[] = {1, 2, 3, 5, 7, 16, 33};
    static const test_gemm_case shapes[] = {
        {.n = 4, .k = 8300},
        {.n = 70, .k = 45},
        {.n = 19, .k = 1100, .norm = true, .gated = true, .activation = AFFINE_ACTIVATION_SILU},
        {.n = 260, .k = 150, .transpose_mode = TEST_GRAD_X},
    };
    affine_context *context = test_open_isa(2);
    for (size_t i = 0; i < 3 * AFFINE_COUNT(shapes); i++) {
        test_gemm_case gemm = shapes[i / 3];
        gemm.batch_invariant = gemm.frozen = true;
        gemm.get_value = get_reversed_row_value;
        gemm.dtype = (affine_dtype[]){AFFINE_F32, AFFINE_BF16, AFFINE_F64}[i % 3];
        gemm.f32_output = gemm.dtype == AFFINE_BF16;
        const int64_t max_rows = gemm.m = 110;
        double *expected = test_compute_gemm_outputs(context, &test_isa->kernel, 0, &gemm);
        for (size_t j = 0; j < AFFINE_COUNT(row_counts); j++) {
            gemm.m = row_counts[j];
            double *actual = test_compute_gemm_outputs(context, &test_isa->kernel, 0, &gemm);
            assert_memory_equal(actual, expected + (max_rows - gemm.m) * gemm.n,
                                (size_t)(gemm.m * gemm.n) * sizeof(double));
            free(actual);
        }
        free(expected);
    }
    affine_context_destroy(context);
}

enum { RAGGED_ROWS = 30, RAGGED_COLUMNS = 50, RAGGED_GROUPS = AFFINE_COUNT(unordered_offsets) - 1 };

static void count_outputs(void *argument, affine_region region, int thread)
{
    (void)thread;
    int(*counts)[RAGGED_ROWS][RAGGED_COLUMNS] = argument;
    assert_true(region.rows > 0 && region.rows <= 8 && region.columns > 0 && region.column % 16 == 0);
    for (int64_t i = 0; i < region.rows * region.columns; i++)
        counts[region.group][region.row + i / region.columns][region.column + i % region.columns]++;
}

static void run_tasks_in_order(void *user, int task_count, void (*task)(void *argument, int index), void *argument)
{
    (void)user;
    for (int index = 0; index < task_count; index++)
        task(argument, index);
}

static void test_ragged_loop_visits_each_output_once(void **state)
{
    const affine_problem problem = {.m = RAGGED_ROWS, .n = RAGGED_COLUMNS, .groups = RAGGED_GROUPS};
    for (int worker_count = 1; worker_count <= 40; worker_count++) {
        static int counts[RAGGED_GROUPS][RAGGED_ROWS][RAGGED_COLUMNS];
        const affine_ragged_loop loop = {&problem, unordered_offsets, 8, 16, 6, count_outputs, counts};
        affine_run_ragged_loop(&loop, &(affine_executor){.parallel_for = run_tasks_in_order}, worker_count);
        for (int i = 0; i < RAGGED_GROUPS * RAGGED_ROWS * RAGGED_COLUMNS; i++) {
            const int group = i / RAGGED_COLUMNS / RAGGED_ROWS, row = i / RAGGED_COLUMNS % RAGGED_ROWS;
            int *count = &counts[group][row][i % RAGGED_COLUMNS];
            assert_int_equal(*count, group == (row < 3 ? 0 : row < 20 ? 2 : 3));
            *count = 0;
        }
    }
}

ISA_TEST_MAIN(cmocka_unit_test(test_features_match_reference_in_every_variant),
              cmocka_unit_test(test_features_deterministic_across_threads_and_cache),
              cmocka_unit_test(test_batch_invariant_rows_keep_their_bits),
              cmocka_unit_test(test_ragged_loop_visits_each_output_once))

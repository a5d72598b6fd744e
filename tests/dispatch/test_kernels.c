/* Tests every kernel of the device against the reference implementation. The tests are named KERNEL/CASE,
 * and use only its tile, its capabilities and its `supports` function.
 * `test_kernels DEVICE --list` prints the kernels that the device can run. */
#include "dispatch/random_case.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_runnable(const affine_kernel *kernel)
{
    struct rng rng = {0};
    test_gemm_case gemm;
    return test_generate_supported_case(&rng, kernel, kernel->tile.m, 8, kernel->tile.k, &gemm) ||
           test_generate_supported_case(&rng, kernel, 8, kernel->tile.n, kernel->tile.k + 1, &gemm);
}

static const affine_kernel *get_kernel_or_skip(void **state)
{
    if (is_runnable(*state))
        return *state;
    /* Only a missing hardware feature may exclude a kernel. */
    affine_device_properties *properties = &test_context->device->properties;
    const affine_device_properties actual = *properties;
    properties->features = ~0U;
    properties->architecture = properties->compute_capability = 90;
    properties->shared_memory_bytes = 227 << 10;
    const bool is_runnable_with_all_features = is_runnable(*state);
    *properties = actual;
    assert_true(is_runnable_with_all_features);
    skip();
    return NULL;
}

/* Sets each of M, N and K to each tile edge, while the other two dimensions are small and random.
 * test_kernel_all_variants fails if a kernel supports no problem at these edges. */
static void test_kernel_at_tile_edges(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    static const struct {
        int tile_count, offset;
    } edges[] = {{0, 0}, {0, 1}, {1, -8}, {1, -1}, {1, 0}, {1, 1}, {1, 8}, {2, 3}, {5, 8}};
    const int64_t tile[] = {kernel->tile.m, kernel->tile.n, kernel->tile.k};
    struct rng rng = {.seed = test_seed};
    for (int axis = 0; axis < 3; axis++) {
        for (size_t i = 0; i < AFFINE_COUNT(edges); i++) {
            int64_t sizes[3];
            for (int other_axis = 0; other_axis < 3; other_axis++)
                sizes[other_axis] = other_axis == 2 ? 8 * (1 + random_below(&rng, 12))
                                                    : 1 + random_below(&rng, affine_min(tile[other_axis] + 8, 48));
            sizes[axis] = edges[i].tile_count * tile[axis] + edges[i].offset;
            test_gemm_case gemm;
            if (sizes[axis] >= (axis < 2) &&
                test_generate_supported_case(&rng, kernel, sizes[0], sizes[1], sizes[2], &gemm))
                assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm));
        }
    }
}

/* Returns a roughly log-uniform size up to `max_size`, rounded up to a multiple of 8 with probability 1/2. */
static int64_t generate_size(struct rng *rng, int64_t max_size)
{
    const int64_t size = 1 + random_below(rng, affine_max(max_size >> random_below(rng, 5), 1));
    return random_below(rng, 2) ? affine_round_up(size, 8) : size;
}

static bool generate_random_case(struct rng *rng, const affine_kernel *kernel, test_gemm_case *gemm)
{
    const int64_t m = generate_size(rng, 3 * kernel->tile.m), n = generate_size(rng, 3 * kernel->tile.n + 64);
    const int64_t k = generate_size(rng, affine_max(8 * kernel->tile.k, 2048));
    return test_generate_supported_case(rng, kernel, m, n, k, gemm);
}

static void test_kernel_on_random_problems(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    struct rng rng = {.seed = test_seed + 1000};
    const int expected_count = test_device == AFFINE_DEVICE_CPU ? 150 : 30;
    int run_count = 0;
    for (int attempt = 0; attempt < 100 * expected_count && run_count < expected_count; attempt++) {
        test_gemm_case gemm;
        if (generate_random_case(&rng, kernel, &gemm))
            run_count += test_run_gemm_case(test_context, kernel, 0, &gemm);
    }
    assert_int_equal(run_count, expected_count);
}

/* Returns a size that is `offset` elements, or on a retry perhaps 8 times that, from a tile edge. */
static int64_t generate_edge_size(struct rng *rng, int64_t edge, int offset, int attempt)
{
    return affine_max(edge + (attempt > 0 && random_below(rng, 2) ? 8 * offset : offset), 1);
}

/* Retries use the edges of ever smaller tiles in M and N and of more tiles in K, which split-K variants need. */
static bool run_variant_at_edge(struct rng *rng, const affine_kernel *kernel, int variant, int offset,
                                int attempt_count)
{
    for (int attempt = 0; attempt < attempt_count; attempt++) {
        const int64_t shift_count = affine_min(1 + attempt / 4, 12);
        const int64_t m = generate_edge_size(rng, kernel->tile.m >> random_below(rng, shift_count), offset, attempt);
        const int64_t n = generate_edge_size(rng, kernel->tile.n >> random_below(rng, shift_count), offset, attempt);
        const int64_t k = generate_edge_size(rng, kernel->tile.k << random_below(rng, shift_count), offset, attempt);
        test_gemm_case gemm;
        if (m * n * k <= TEST_MAX_MULTIPLY_ADDS && test_generate_supported_case(rng, kernel, m, n, k, &gemm) &&
            test_run_gemm_case(test_context, kernel, variant, &gemm))
            return true;
    }
    return false;
}

/* The autotuner may select any variant, so each runs with M, N and K all below, at and above a tile edge. Which
 * variants cuBLASLt has beyond the first depends on the library, and a GPU other than Hopper lacks those that need
 * clusters or more shared memory. */
static void test_kernel_all_variants(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    struct rng rng = {.seed = test_seed + 2000};
    const bool has_all_variants =
        kernel->backend != AFFINE_BACKEND_CUBLAS &&
        (test_device == AFFINE_DEVICE_CPU || test_context->device->properties.architecture == 90);
    const int attempt_count = kernel->backend == AFFINE_BACKEND_CUBLAS ? 8 : 5000;
    for (int variant = 0; variant < kernel->variant_count; variant++) {
        const bool is_required = variant == 0 || has_all_variants;
        for (int offset = -1; offset <= 1; offset++)
            if (!run_variant_at_edge(&rng, kernel, variant, offset, variant == 0 ? 5000 : attempt_count) && is_required)
                test_fail("%s has no variant %d at offset %d from any tile edge", kernel->name, variant, offset);
    }
}

/* Random values, except for one NaN, one +inf and one -inf, each in a different row, and one zero row of w. */
static double generate_special_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    if (operand == AFFINE_X && k_index == gemm->k - 1 && row < 2)
        return row == 0 ? INFINITY : NAN;
    if (operand == AFFINE_W && k_index == 0 && row == 2)
        return -INFINITY;
    if (operand == AFFINE_W && row == 3)
        return 0;
    return affine_uniform(gemm->seed + operand, (uint64_t)(row * 1000003 + k_index));
}

static void test_kernel_propagates_inf_nan(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    struct rng rng = {.seed = test_seed + 3000};
    int run_count = 0;
    for (int attempt = 0; attempt < 1000 && run_count < 2 * (AFFINE_ACTIVATION_SILU + 1); attempt++) {
        test_gemm_case gemm;
        const int64_t m = 3 + random_below(&rng, 8), n = 5 + random_below(&rng, 20), k = generate_size(&rng, 200) + 8;
        if (!test_generate_supported_case(&rng, kernel, m, n, k, &gemm))
            continue;
        gemm.activation =
            gemm.transpose_mode == TEST_FORWARD ? (affine_activation)(run_count / 2) : AFFINE_ACTIVATION_NONE;
        gemm.integer_inputs = false;
        gemm.get_value = generate_special_value;
        run_count += test_run_gemm_case(test_context, kernel, 0, &gemm);
    }
    assert_int_equal(run_count, 2 * (AFFINE_ACTIVATION_SILU + 1));
}

/* Runs small random cases for which `is_selected` holds. Returns false if the kernel supports none. */
static bool run_selected_cases(struct rng *rng, const affine_kernel *kernel,
                               bool (*is_selected)(const affine_problem *problem, unsigned value), unsigned value)
{
    const int expected_count = test_device == AFFINE_DEVICE_CPU ? 4 : 1;
    int run_count = 0;
    for (int attempt = 0; attempt < 2000 && run_count < expected_count; attempt++) {
        const int64_t m = generate_size(rng, 24), n = generate_size(rng, 40), k = 8 * generate_size(rng, 40);
        test_gemm_case gemm;
        if (!test_generate_supported_case(rng, kernel, m, n, k, &gemm))
            continue;
        const affine_problem problem = test_make_problem(&gemm);
        run_count += is_selected(&problem, value) && test_run_gemm_case(test_context, kernel, 0, &gemm);
    }
    return run_count > 0;
}

static bool requires_capability(const affine_problem *problem, unsigned capability)
{
    return affine_get_required_capabilities(problem) & capability;
}

/* The device may lack a dtype. */
static void test_kernel_declared_capabilities(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    struct rng rng = {.seed = test_seed + 4000};
    for (unsigned capability = 1; capability <= AFFINE_CAPABILITY_SHARED_X; capability *= 2) {
        const bool is_dtype = capability <= AFFINE_CAPABILITY_F64;
        if ((kernel->capabilities & capability) && (is_dtype || capability >= AFFINE_CAPABILITY_QUANTIZED) &&
            !run_selected_cases(&rng, kernel, requires_capability, capability) && !is_dtype)
            test_fail("%s declares capability %#x, but supports no problem that requires it", kernel->name, capability);
    }
}

static bool has_format(const affine_problem *problem, unsigned format)
{
    return problem->w_quantization.format == (affine_weight_format)format;
}

static bool has_scale_type(const affine_problem *problem, unsigned type)
{
    return affine_has_quantized_weight(problem) && problem->w_quantization.scale_type == (affine_scale_type)type;
}

static bool has_group_size(const affine_problem *problem, unsigned group_size)
{
    return (unsigned)problem->w_quantization.group_size == group_size;
}

static bool has_quantization_feature(const affine_problem *problem, unsigned index)
{
    const affine_quantization quantization = problem->w_quantization;
    const bool features[] = {quantization.has_zero_points, quantization.has_offsets, quantization.has_order,
                             problem->quantize_activations, problem->has_interleaved_k};
    return features[index];
}

/* A kernel need not support each of these, but must be right on those that it does. */
static void test_kernel_on_quantizations(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    if (!(kernel->capabilities & AFFINE_CAPABILITY_QUANTIZED))
        skip();
    static const unsigned group_sizes[] = {1, 7, 16, 24, 48, 80, 100, 256};
    struct rng rng = {.seed = test_seed + 5000};
    int format_count = 0;
    for (unsigned format = AFFINE_WEIGHT_INT8; format <= AFFINE_WEIGHT_IQ4_NL; format++)
        format_count += run_selected_cases(&rng, kernel, has_format, format);
    assert_true(format_count > 0);
    for (unsigned type = AFFINE_SCALE_F32; type <= AFFINE_SCALE_I8; type++)
        run_selected_cases(&rng, kernel, has_scale_type, type);
    for (size_t i = 0; i < AFFINE_COUNT(group_sizes); i++)
        run_selected_cases(&rng, kernel, has_group_size, group_sizes[i]);
    for (unsigned index = 0; index < 5; index++)
        run_selected_cases(&rng, kernel, has_quantization_feature, index);
}

/* The batch's first row, among the rows that generate_batch_value defines. */
static int64_t first_batch_row;

static double generate_batch_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    const bool has_batch_rows =
        operand == AFFINE_X || operand == AFFINE_RESIDUAL || (operand == AFFINE_BIAS && gemm->matrix_bias);
    const double value = affine_uniform(gemm->seed + operand,
                                        (uint64_t)((row + (has_batch_rows ? first_batch_row : 0)) * 1000003 + k_index));
    return operand == AFFINE_W ? value / sqrt((double)gemm->k) : value;
}

/* Returns the last group's outputs for `row_count` rows from `first_row` on, or NULL if the kernel rejects them. */
static double *compute_batch(const affine_kernel *kernel, test_gemm_case gemm, int64_t first_row, int64_t row_count)
{
    int32_t offsets[8] = {0};
    offsets[gemm.groups] = (int32_t)row_count;
    gemm.group_offsets = offsets;
    gemm.m = row_count;
    first_batch_row = first_row;
    double *outputs = test_compute_gemm_outputs(test_context, kernel, 0, &gemm);
    if (outputs && !gemm.ragged)
        memmove(outputs, outputs + (gemm.groups - 1) * gemm.m * gemm.n, (size_t)(gemm.m * gemm.n) * sizeof *outputs);
    return outputs;
}

static void check_batch_invariance(const affine_kernel *kernel, const test_gemm_case *gemm)
{
    static const int64_t batches[][2] = {{0, 1}, {5, 1}, {1, 3}, {2, 9}, {3, 17}};
    double *expected = compute_batch(kernel, *gemm, 0, gemm->m);
    assert_non_null(expected);
    for (size_t i = 0; i < AFFINE_COUNT(batches); i++) {
        const int64_t first_row = batches[i][0], row_count = batches[i][1];
        double *actual = compute_batch(kernel, *gemm, first_row, row_count);
        const affine_problem problem = test_make_problem(gemm);
        if (!actual && row_count == 1) /* The padding of a single row does not count towards its alignment. */
            continue;
        if (!actual ||
            memcmp(actual, expected + first_row * gemm->n, (size_t)(row_count * gemm->n) * sizeof *actual) != 0)
            test_fail("%s %s %" PRId64 " rows from row %" PRId64 " of %s", kernel->name,
                      actual ? "gives other bits for" : "rejects", row_count, first_row,
                      affine_format_problem(&problem).text);
        free(actual);
    }
    free(expected);
}

/* K is long enough for a kernel to split it when there are few rows. An f32 y keeps every bit of the sums. */
static void test_kernel_is_batch_invariant(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    if (!(kernel->capabilities & AFFINE_CAPABILITY_BATCH_INVARIANT))
        skip();
    struct rng rng = {.seed = test_seed + 6000};
    const int expected_count = test_device == AFFINE_DEVICE_CPU ? 12 : 3;
    int run_count = 0;
    for (int attempt = 0; attempt < 10000 && run_count < expected_count; attempt++) {
        const int64_t m = 20 + random_below(&rng, kernel->tile.m + 8), n = generate_size(&rng, 24);
        test_gemm_case gemm;
        if (!test_generate_supported_case(&rng, kernel, m, n, 512 + generate_size(&rng, 2048), &gemm) ||
            !gemm.batch_invariant || gemm.integer_inputs || affine_is_16_bit(test_make_problem(&gemm).y.dtype))
            continue;
        gemm.get_value = generate_batch_value;
        check_batch_invariance(kernel, &gemm);
        run_count++;
    }
    assert_int_equal(run_count, expected_count);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        CMUnitTestFunction function;
    } cases[] = {
        {"edges", test_kernel_at_tile_edges},
        {"random", test_kernel_on_random_problems},
        {"variants", test_kernel_all_variants},
        {"special", test_kernel_propagates_inf_nan},
        {"capabilities", test_kernel_declared_capabilities},
        {"quantizations", test_kernel_on_quantizations},
        {"invariance", test_kernel_is_batch_invariant},
    };
    enum { MAX_TESTS = 32 * AFFINE_COUNT(cases) };
    static struct CMUnitTest tests[MAX_TESTS];
    static char names[MAX_TESTS][64];
    size_t count = 0;

    test_initialize(argc, argv);
    const bool should_list = argc > 2 && strcmp(argv[2], "--list") == 0;
    for (const affine_kernel *const *kernel = test_context->device->ops->kernels; *kernel && count < MAX_TESTS;
         kernel++) {
        if (should_list && is_runnable(*kernel))
            puts((*kernel)->name);
        for (size_t i = 0; i < AFFINE_COUNT(cases); i++, count++) {
            snprintf(names[count], sizeof names[count], "%s/%s", (*kernel)->name, cases[i].name);
            tests[count] = (struct CMUnitTest){
                .name = names[count], .test_func = cases[i].function, .initial_state = (void *)*kernel};
        }
    }
    return !should_list && _cmocka_run_group_tests("kernels", tests, count, NULL, NULL) != 0;
}

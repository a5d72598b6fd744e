/* The tensor-core GEMM kernels, on cases that the small problems of test_kernels do not cover. */
#include "core/random.h"
#include "cuda/gemm_kernels.h"

#include <math.h>
#include <string.h>

/* Returns the test's kernel, and sets the case's dtype to one that it supports. */
static const affine_kernel *prepare_case(void **state, test_gemm_case *gemm_case)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    gemm_case->seed += test_seed;
    gemm_case->dtype = is_f32_kernel(kernel) ? AFFINE_F32 : gemm_case->seed % 2 ? AFFINE_F16 : AFFINE_BF16;
    return kernel;
}

static void run_case(void **state, int variant, test_gemm_case gemm_case)
{
    const affine_kernel *kernel = prepare_case(state, &gemm_case);
    assert_true(test_run_gemm_case(test_context, kernel, variant, &gemm_case));
}

/* With few SMs a block has several tiles, and its pipeline wraps within a tile. An odd tile count along M leaves half a
 * cluster out of bounds. These are the variants without split-K. */
static void test_gemm_multiple_tiles_per_variant(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const bool is_sm90 = strstr(kernel->name, "sm90");
    const int sm80_variants[] = {1, 4, 12}, sm90_variants[] = {1, 2, 8, 9};
    const int variant_count = is_f32_kernel(kernel) ? 2 : is_sm90 ? 4 : 3;
    for (int i = 0; i < variant_count; i++) {
        const int variant = is_sm90 ? sm90_variants[i] : sm80_variants[i];
        run_case(state, variant,
                 (test_gemm_case){
                     .m = 130, .n = 101, .k = 72, .groups = 5, .gated = true, .bias = true, .integer_inputs = true});
        for (test_transpose_mode mode = TEST_FORWARD; mode <= TEST_GRAD_WEIGHT; mode++)
            run_case(state, variant,
                     (test_gemm_case){.m = 264,
                                      .n = 392,
                                      .k = 200,
                                      .transpose_mode = mode,
                                      .integer_inputs = true,
                                      .seed = variant + mode});
    }
}

static void test_gemm_partial_raster_group(void **state)
{
    run_case(state, 0, (test_gemm_case){.m = 2048 + 300, .n = 200, .k = 32, .integer_inputs = true});
}

/* More tiles than any GPU has SMs, each with one K tile. */
static void test_batched_gemm_420_groups(void **state)
{
    run_case(state, 0, (test_gemm_case){.m = 3, .n = 8, .k = 32, .groups = 420, .bias = true, .integer_inputs = true});
}

/* A small layer's weight gradient. Each split_k gives a different reduction tree. */
static void test_split_k_weight_gradient(void **state)
{
    test_gemm_case gemm_case = {.m = 24,
                                .n = 72,
                                .k = 9001,
                                .transpose_mode = TEST_GRAD_WEIGHT,
                                .residual = true,
                                .in_place = true,
                                .integer_inputs = true};
    gemm_case.f32_output = true;
    run_case(state, 0, gemm_case);
    /* Split-K 2, 4 and 16, the last of which has two levels. */
    const bool is_sm90 = strstr(get_kernel_or_skip(state)->name, "sm90");
    const int sm80_variants[] = {5, 8, 11}, sm90_variants[] = {4, 5, 7};
    for (int i = 0; i < 3; i++)
        run_case(state, is_sm90 ? sm90_variants[i] : sm80_variants[i], gemm_case);
}

/* More units than a small GPU has SMs, so that both consumers of a block reduce, and a last split that is short. */
static void test_split_k_multiple_units_per_block(void **state)
{
    const bool is_sm90 = strstr(get_kernel_or_skip(state)->name, "sm90");
    run_case(state, is_sm90 ? 5 : 7,
             (test_gemm_case){.m = 140, .n = 136, .k = 650, .bias = true, .integer_inputs = true});
}

static void test_split_k_gated(void **state)
{
    run_case(state, 0,
             (test_gemm_case){
                 .m = 20, .n = 36, .k = 20000, .activation = AFFINE_ACTIVATION_SILU, .gated = true, .bias = true});
}

/* Each bit of `option_bits` enables one epilogue option. The widths select the vectorized epilogue, the scalar one and,
 * with padded rows, both. */
static void test_epilogue_every_option_and_alignment(void **state)
{
    static const struct {
        int n, padding;
    } widths[] = {{132, 0}, {133, 0}, {197, 3}};
    for (unsigned option_bits = 0; option_bits < 32; option_bits++) {
        const unsigned random_bits = (unsigned)affine_random(test_seed, option_bits) >> 1;
        for (size_t i = 0; i < AFFINE_COUNT(widths); i++) {
            const int64_t padding = widths[i].padding;
            run_case(
                state, 0,
                (test_gemm_case){
                    .m = 21,
                    .n = widths[i].n,
                    .k = 32,
                    .activation = (affine_activation)(random_bits % (AFFINE_ACTIVATION_SILU + 1)),
                    .bias = option_bits & 1,
                    .gated = option_bits & 2,
                    .residual = option_bits & 4,
                    .preactivation = option_bits & 8,
                    .f32_output = option_bits & 16,
                    .in_place = random_bits & 8,
                    .padding = {[AFFINE_RESIDUAL] = padding, [AFFINE_Y] = padding, [AFFINE_PREACTIVATION] = padding},
                    .seed = random_bits + i});
        }
    }
}

enum { SIDE = 72, AREA = SIDE * SIDE };

/* Runs on square x, w, residual and y, interleaved in rows of `stride` elements. Returns false if allocation fails. */
static bool run_with_stride(const affine_kernel *kernel, const test_gemm_case *gemm_case, int64_t stride, float *y)
{
    affine_device_state *device = test_context->device;
    const affine_dtype dtype = gemm_case->dtype;
    void *memory;
    if (device->ops->allocate(device, (size_t)affine_get_size_bytes(dtype, (SIDE - 1) * stride + 4 * SIDE), false,
                              &memory))
        return false;
    const affine_matrix host = {y, dtype, SIDE, SIDE, SIDE};
    affine_matrix matrices[4];
    for (int i = 0; i < 4; i++) {
        matrices[i] = (affine_matrix){affine_get_element_address(memory, dtype, i * SIDE), dtype, SIDE, SIDE, stride};
        for (int j = 0; j < AREA; j++)
            affine_store(y, dtype, j, affine_uniform((uint64_t)i, (uint64_t)j));
        affine_store(y, dtype, AREA - 1, i == 0 ? INFINITY : 1); /* makes f32 recompute its last row */
        assert_ok(device->ops->copy(device, matrices[i], host));
    }
    affine_problem problem = test_make_problem(gemm_case);
    problem.x = affine_make_layout(matrices[0], 1);
    problem.w = affine_make_layout(matrices[1], 1);
    problem.residual = affine_make_layout(matrices[2], 1);
    problem.y = affine_make_layout(matrices[3], 1);
    affine_plan plan;
    assert_ok(affine_plan_create(device, kernel, 0, &problem, &plan));
    assert_ok(affine_plan_run(
        device, &plan,
        (affine_operands){
            .x = matrices[0].data, .w = matrices[1].data, .residual = matrices[2].data, .y = matrices[3].data}));
    assert_ok(device->ops->copy(device, host, matrices[3]));
    affine_plan_release(&plan);
    affine_release(affine_get_deallocator(device), memory);
    return true;
}

static void test_gemm_offsets_above_4_gib(void **state)
{
    static float small_stride_y[AREA], large_stride_y[AREA];
    for (test_transpose_mode mode = TEST_FORWARD; mode <= TEST_GRAD_WEIGHT; mode++) {
        test_gemm_case gemm_case = {.m = SIDE, .n = SIDE, .k = SIDE, .transpose_mode = mode, .residual = true};
        const affine_kernel *kernel = prepare_case(state, &gemm_case);
        assert_true(run_with_stride(kernel, &gemm_case, 4 * SIDE, small_stride_y));
        if (!run_with_stride(kernel, &gemm_case, (INT64_C(1) << 27) / affine_get_size_bytes(gemm_case.dtype, 1),
                             large_stride_y))
            skip();
        assert_memory_equal(small_stride_y, large_stride_y, (size_t)affine_get_size_bytes(gemm_case.dtype, AREA));
    }
}

enum { SWEEP = 1 << 14 };

/* x covers [-8, 8] densely, and then every f32 exponent. */
static double swept_value(const test_gemm_case *gemm_case, affine_operand operand, int64_t row, int64_t index)
{
    (void)index;
    const double uniform = affine_uniform(gemm_case->seed, (uint64_t)row);
    if (operand == AFFINE_W)
        return 1;
    return row < SWEEP - 1024 ? 8 * uniform : ldexp(uniform, (int)(row % 256) - 127);
}

/* The accumulators are exact, so the error bound is the activation's alone. */
static void test_activation_accuracy_full_f32_range(void **state)
{
    test_gemm_case gemm_case = {.m = SWEEP,
                                .n = 1,
                                .k = 1,
                                .dtype = AFFINE_F32,
                                .integer_inputs = true,
                                .seed = test_seed,
                                .get_value = swept_value};
    for (gemm_case.activation = AFFINE_ACTIVATION_SIGMOID; gemm_case.activation <= AFFINE_ACTIVATION_SILU;
         gemm_case.activation++)
        assert_true(test_run_gemm_case(test_context, &affine_cuda_simt, 0, &gemm_case));
}

TEST_MAIN(FOR_EACH_KERNEL(test_gemm_multiple_tiles_per_variant), FOR_EACH_KERNEL(test_gemm_partial_raster_group),
          FOR_EACH_KERNEL(test_batched_gemm_420_groups), FOR_EACH_KERNEL(test_split_k_weight_gradient),
          FOR_EACH_KERNEL(test_split_k_multiple_units_per_block), FOR_EACH_KERNEL(test_split_k_gated),
          FOR_EACH_KERNEL(test_epilogue_every_option_and_alignment), FOR_EACH_KERNEL(test_gemm_offsets_above_4_gib),
          cmocka_unit_test(test_activation_accuracy_full_f32_range))

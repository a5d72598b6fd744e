/* How the skinny kernels use memory with quantized weights, a norm and ragged groups. Skipped without a simulator that
 * counts it. */
#include "cuda/gemm_kernels.h"
#include "cuda/mock_gpus.h"
#include "cuda/profile.h"
#include "cuda/skinny/geometry.h"

static const affine_quantization symmetric_int4 = {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 128, .zero_point = 8};

static affine_quantization get_quantization(const affine_kernel *kernel)
{
    return kernel == &affine_cuda_skinny_quantized ? symmetric_int4 : (affine_quantization){0};
}

static double get_matrix_bytes(const test_gemm_case *gemm_case)
{
    const affine_problem problem = test_make_problem(gemm_case);
    return (double)(affine_has_quantized_weight(&problem)
                        ? affine_get_quantized_weight(&problem, NULL).layout.matrix_bytes
                        : affine_get_size_bytes(problem.w.dtype, problem.n * problem.k));
}

/* One block with 256 rows of w reads each operand once. */
static void test_quantized_minimum_traffic_without_bank_conflicts(void **state)
{
    enum { VARIANT_N8 = 10 };
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const affine_quantization quantizations[] = {
        symmetric_int4,
        {AFFINE_WEIGHT_INT4, AFFINE_SCALE_I8, 32, .has_offsets = true},
        {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F16, 32, .zero_point = 16},
        {AFFINE_WEIGHT_INT6, AFFINE_SCALE_I8, 16, .zero_point = 32},
        {AFFINE_WEIGHT_FP8, AFFINE_SCALE_F32, .group_size = 128},
    };
    for (size_t i = 0; i < AFFINE_COUNT(quantizations); i++) {
        const test_gemm_case gemm_case = {
            .m = 16, .n = 256, .k = 768, .dtype = AFFINE_BF16, .quantization = quantizations[i]};
        const call_profile profile = profile_call(kernel, VARIANT_N8, &gemm_case);
        assert_int_equal(profile.launches, 1);
        /* A super scale spans two steps, and each reads it. */
        assert_near(profile.read_sector_bytes / (get_matrix_bytes(&gemm_case) + 2 * 16 * 768), 1, 0.03);
        assert_near(profile.max_bank_conflict_ratio, 1, 0.03);
    }
}

static void test_norm_and_f32_x_take_one_launch(void **state)
{
    const affine_kernel *kernel = get_skinny_kernel(state);
    const test_gemm_case gemm_case = {.m = 16,
                                      .n = 64,
                                      .k = 1024,
                                      .activation = AFFINE_ACTIVATION_SILU,
                                      .bias = true,
                                      .gated = true,
                                      .residual = true,
                                      .norm = true,
                                      .quantization = get_quantization(kernel),
                                      .mixed_dtypes = true,
                                      .dtypes = {[AFFINE_W] = AFFINE_BF16, [AFFINE_NORM_WEIGHT] = AFFINE_BF16}};
    assert_int_equal(profile_call(kernel, 0, &gemm_case).launches, 1);
}

/* Returns the bytes that one call reads, in weight matrices, with eight rows in `used_count` of 128 groups. */
static double count_matrices_read(const affine_kernel *kernel, int used_count)
{
    int32_t offsets[129];
    for (int i = 0; i <= 128; i++)
        offsets[i] = i * used_count / 128 * (8 / used_count);
    const test_gemm_case gemm_case = {.m = 8,
                                      .n = 64,
                                      .k = 1024,
                                      .groups = 128,
                                      .dtype = AFFINE_BF16,
                                      .quantization = get_quantization(kernel),
                                      .ragged = true,
                                      .group_offsets = offsets};
    const call_profile profile = profile_call(kernel, 0, &gemm_case);
    assert_int_equal(profile.launches, 1);
    return profile.read_sector_bytes / get_matrix_bytes(&gemm_case);
}

static void test_empty_groups_read_no_weights(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const double two_groups = count_matrices_read(kernel, 2);
    assert_true(two_groups < 16); /* x and the offsets included */
    assert_near(count_matrices_read(kernel, 8) - two_groups, 6, 0.1);
}

/* The default plans on an H100, for 4-bit layers of 7B to 70B models. */
static void test_quantized_plans_fill_an_h100(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    static const int64_t shapes[][2] = {{4096, 4096}, {28672, 4096}, {4096, 14336}, {8192, 8192}, {16384, 16384}};
    affine_device_state *device = test_context->device;
    const affine_device_properties actual = device->properties;
    if (actual.shared_memory_bytes < h100.shared_memory_bytes)
        skip();
    for (size_t i = 0; i < 2 * AFFINE_COUNT(shapes); i++) {
        const affine_problem problem = test_make_problem(&(test_gemm_case){
            i % 2 ? 16 : 1, shapes[i / 2][0], shapes[i / 2][1], .dtype = AFFINE_BF16, .quantization = symmetric_int4});
        affine_plan plan;
        device->properties = h100;
        const affine_status status = affine_plan_create(device, kernel, 0, &problem, &plan);
        device->properties = actual;
        assert_ok(status);
        const affine_skinny_state *geometry = AFFINE_STATE(const affine_skinny_state, &plan);
        const int64_t pipeline_bytes =
            geometry->launch.threads / 32 * geometry->grid.stage_count * geometry->grid.stage_bytes;
        assert_in_range(geometry->launch.blocks, 0.95 * h100.processor_count, 2 * h100.processor_count);
        assert_true(geometry->launch.smem_bytes <= 113 << 10); /* two blocks fit on an SM */
        assert_true(pipeline_bytes >= 32 << 10);
        assert_true(2 * 2 * problem.m <= (1 << geometry->grid.log2_block_n) / 2); /* x has at most half of w's bytes */
        affine_plan_release(&plan);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        FOR_KERNEL(skinny_quantized, test_quantized_minimum_traffic_without_bank_conflicts),
        FOR_KERNEL(skinny, test_norm_and_f32_x_take_one_launch),
        FOR_KERNEL(skinny_mixed, test_norm_and_f32_x_take_one_launch),
        FOR_KERNEL(skinny_quantized, test_norm_and_f32_x_take_one_launch),
        FOR_KERNEL(skinny_mma, test_empty_groups_read_no_weights),
        FOR_KERNEL(skinny_quantized, test_empty_groups_read_no_weights),
        FOR_KERNEL(skinny_quantized, test_quantized_plans_fill_an_h100),
    };
    if (!get_profile_path())
        return 77;
    test_initialize(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

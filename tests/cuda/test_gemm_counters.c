/* How the large tensor-core kernels use memory, as counted by a simulator that appends a line of JSON for each launch
 * to the file named by GPUSIM_PROFILE_JSON. Without one, these tests are skipped. */
#include "cuda/gemm_kernels.h"
#include "cuda/profile.h"

static void test_gemm_aligned_coalesced_and_conflict_free(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const bool f32 = is_f32_kernel(kernel);
    const bool is_sm90 = kernel == &affine_cuda_gemm_sm90 || kernel == &affine_cuda_f32_sm90;
    const int variants[] = {1, 2, is_sm90 ? 8 : 12}; /* one for each tile; f32 lacks the last */
    for (int i = 0; i < (f32 ? 2 : 3); i++) {
        for (test_transpose_mode mode = TEST_FORWARD; mode <= TEST_GRAD_WEIGHT; mode++) {
            test_gemm_case gemm_case = {
                .m = 128, .n = 192, .k = 256, .dtype = f32 ? AFFINE_F32 : AFFINE_BF16, .transpose_mode = mode};
            gemm_case.residual = true;
            gemm_case.bias = gemm_case.preactivation = mode == TEST_FORWARD;
            gemm_case.gated = mode == TEST_FORWARD && i == 1;
            gemm_case.f32_output = mode == TEST_GRAD_WEIGHT;
            const call_profile result = profile_call(kernel, variants[i], &gemm_case);
            assert_int_equal(result.launches, f32 ? 3 : 1);
            assert_near(result.min_sector_efficiency, 1, f32 ? 0.02 : 0); /* A row's scale is a quarter of a sector. */
            assert_near(result.max_bank_conflict_ratio, 1, 0);
        }
    }
}

static double count_warm_written_bytes(affine_context *context, const affine_linear *layer, const affine_tensor *x,
                                       const affine_tensor *y)
{
    assert_ok(affine_linear_forward(context, layer, x, y));
    assert_ok(affine_context_synchronize(context));
    FILE *records = begin_profile();
    assert_ok(affine_linear_forward(context, layer, x, y));
    assert_ok(affine_context_synchronize(context));
    return end_profile(records).total_written_bytes;
}

/* Each call writes the padded copy or the hi/lo split of the weight, until the layer is frozen. */
static void test_frozen_weight_is_converted_once(void **state)
{
    enum { IN = 511, PADDED_IN = 512, OUT = 256 };
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const affine_dtype dtype = is_f32_kernel(kernel) ? AFFINE_F32 : AFFINE_F16;
    affine_context *context = test_create_context((affine_context_options){.kernel = kernel->name});
    affine_linear *layer;
    assert_ok(affine_linear_create(context, &(affine_linear_options){IN, OUT, .dtype = dtype}, &layer));
    affine_tensor x = test_create_tensor(context, dtype, NULL, 2, IN),
                  y = test_create_tensor(context, dtype, NULL, 2, OUT);
    const double writable_bytes = count_warm_written_bytes(context, layer, &x, &y);
    double *expected = test_read_tensor(context, &y);
    assert_ok(affine_linear_freeze(context, layer));
    const double weight_bytes = (double)affine_get_size_bytes(dtype, PADDED_IN * OUT);
    assert_near(writable_bytes - count_warm_written_bytes(context, layer, &x, &y), weight_bytes, 0.01 * weight_bytes);
    assert_values(context, &y, expected, 0);
    free(expected);
    test_free_tensors(context, &x, &y);
    affine_linear_destroy(layer);
    affine_context_destroy(context);
}

/* At best a warp tile's row touches one extra sector: 4/5 for 64 columns, and 8/9 for 128. */
static void test_gemm_unaligned_write_efficiency(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    const call_profile result =
        profile_call(kernel, 1, &(test_gemm_case){.m = 64, .n = 1023, .k = 64, .dtype = AFFINE_F16});
    assert_int_equal(result.launches, 1);
    assert_near(result.write_efficiency, kernel == &affine_cuda_gemm_sm80 ? 4.0 / 5 : 8.0 / 9, 0.015);
    assert_near(result.max_bank_conflict_ratio, 1, 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {FOR_EACH_KERNEL(test_gemm_aligned_coalesced_and_conflict_free),
                                       FOR_EACH_KERNEL(test_frozen_weight_is_converted_once),
                                       FOR_KERNEL(gemm_sm80, test_gemm_unaligned_write_efficiency),
                                       FOR_KERNEL(gemm_sm90, test_gemm_unaligned_write_efficiency)};
    if (!get_profile_path())
        return 77;
    test_initialize(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

/* The skinny kernels' quantized weights, terms of x, norm and ragged groups. */
#include "cuda/gemm_kernels.h"

#include <math.h>

static void run_case(const affine_kernel *kernel, int variant, const test_gemm_case *gemm_case)
{
    if (test_run_gemm_case(test_context, kernel, variant, gemm_case))
        return;
    /* The variant must exist, unless the GPU has too little shared memory for it. */
    assert_true(test_context->device->properties.shared_memory_bytes < 128 << 10);
    assert_true(test_run_gemm_case(test_context, kernel, 0, gemm_case));
}

/* Variants by their warps along N and splits of K. */
enum { VARIANT_N1 = 1, VARIANT_N2_SPLIT2 = 4, VARIANT_N4_SPLIT4 = 8, VARIANT_N8 = 10, VARIANT_N2_SPLIT12 = 14 };

/* The published formats, then combinations that reach the remaining loops and more than 16 vectors of parameters. */
static const affine_quantization quantizations[] = {
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, .group_size = 128, .zero_point = 8},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_BF16, .group_size = 256, .has_zero_points = true},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, .group_size = 64, .has_zero_points = true, .has_order = true},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, .group_size = 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_I8, .group_size = 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F16, .group_size = 32, .zero_point = 16},
    {AFFINE_WEIGHT_INT6, AFFINE_SCALE_I8, .group_size = 16, .zero_point = 32},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F32, .group_size = 0, .zero_point = 128},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F16, .group_size = 32, .has_zero_points = true},
    {AFFINE_WEIGHT_FP8, AFFINE_SCALE_F32, .group_size = 128},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_BF16, .group_size = 32},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_E4M3, .group_size = 16},
    {AFFINE_WEIGHT_NF4, AFFINE_SCALE_F32, .group_size = 64},
    {AFFINE_WEIGHT_IQ4_NL, AFFINE_SCALE_I8, .group_size = 32},
    {AFFINE_WEIGHT_BNB_FP4, AFFINE_SCALE_F32, .group_size = 48},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F32, .group_size = 16, .has_offsets = true},
    {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F32, .group_size = 80, .has_zero_points = true},
    {AFFINE_WEIGHT_INT6, AFFINE_SCALE_F16, .group_size = 0, .has_offsets = true},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F16, .group_size = 16, .has_zero_points = true},
    {AFFINE_WEIGHT_FP8, AFFINE_SCALE_BF16, .group_size = 96},
    {AFFINE_WEIGHT_FP8, AFFINE_SCALE_F16, .group_size = 48},
};

/* Each instance, with whole and partial steps. An f32 y shows any rounding of w or x. */
static void test_quantized_formats_in_every_instance(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    static const struct {
        affine_dtype dtype;
        int m;
    } instances[] = {{AFFINE_F16, 1},   {AFFINE_F16, 13}, {AFFINE_BF16, 8},
                     {AFFINE_BF16, 16}, {AFFINE_F32, 10}, {AFFINE_F32, 16}};
    for (size_t i = 0; i < AFFINE_COUNT(quantizations); i++)
        for (size_t j = 0; j < AFFINE_COUNT(instances); j++)
            run_case(kernel, 0,
                     &(test_gemm_case){.m = instances[j].m,
                                       .n = 35,
                                       .k = 288 + 37 * (int64_t)((i + j) % 3),
                                       .dtype = instances[j].dtype,
                                       .f32_output = true,
                                       .quantization = quantizations[i],
                                       .seed = i});
}

static affine_quantization get_quantization(const affine_kernel *kernel, size_t index)
{
    return kernel == &affine_cuda_skinny_quantized ? quantizations[index % AFFINE_COUNT(quantizations)]
                                                   : (affine_quantization){0};
}

/* Long enough to reuse every stage and slot, whether x is copied, converted or gathered. */
static void test_staged_pipeline_wraps(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    static const int variants[] = {VARIANT_N1, VARIANT_N2_SPLIT2, VARIANT_N8};
    for (int i = 0; i < 9; i++) {
        const int64_t k = i % 3 == 2 ? 2563 : 6405;
        test_gemm_case gemm_case = {.m = 2 + i,
                                    .n = i % 3 == 2 ? 130 : 20,
                                    .k = i / 3 == 1 ? k + 3 : k,
                                    .dtype = i / 3 == 1 ? AFFINE_F32 : AFFINE_BF16,
                                    .frozen = i % 2,
                                    .quantization = get_quantization(kernel, (size_t)i % 2),
                                    .mixed_dtypes = true,
                                    .dtypes[AFFINE_W] = AFFINE_BF16,
                                    .integer_inputs = true};
        gemm_case.padding[AFFINE_X] = gemm_case.padding[AFFINE_W] = -gemm_case.k & 7;
        gemm_case.misalignment[AFFINE_X] = i / 3 == 2;
        run_case(kernel, variants[i % 3], &gemm_case);
    }
}

/* Every pair of dtypes for x and the norm weight, through each kind of reduction. */
static void test_staged_norm_with_whole_epilogue(void **state)
{
    const affine_kernel *kernel = get_skinny_kernel(state);
    static const int variants[] = {0, VARIANT_N2_SPLIT2, VARIANT_N4_SPLIT4, VARIANT_N2_SPLIT12};
    static const int cuda_core_variants[] = {0, 5, 9, 11}; /* with 2, 4 and 16 splits */
    for (int i = 0; i < 18; i++)
        run_case(
            kernel, (kernel == &affine_cuda_skinny ? cuda_core_variants : variants)[i % 4],
            &(test_gemm_case){.m = 1 + 5 * i % 19,
                              .n = 37,
                              .k = i % 4 == 3 ? 2056 : 520,
                              .groups = 1 + (i % 5 == 0),
                              .dtype = kernel == &affine_cuda_skinny && i % 4 == 0 ? AFFINE_F32 : (affine_dtype)(i % 3),
                              .activation = AFFINE_ACTIVATION_SILU,
                              .bias = true,
                              .gated = i % 7 > 1,
                              .residual = true,
                              .in_place = true,
                              .preactivation = i % 2,
                              .norm = true,
                              .matrix_bias = i % 5 == 1,
                              .shared_x = i == 10,
                              .scale = 0.75,
                              .gate_layout = i % 7 > 1 ? (affine_gate_layout)(i % 7 % 3) : AFFINE_GATE_FIRST,
                              .quantization = get_quantization(kernel, (size_t)i),
                              .mixed_dtypes = true,
                              .dtypes = {[AFFINE_W] = kernel == &affine_cuda_skinny && i % 4 == 0 ? AFFINE_F32
                                                      : i / 9                                     ? AFFINE_F16
                                                                                                  : AFFINE_BF16,
                                         [AFFINE_BIAS] = AFFINE_F16,
                                         [AFFINE_NORM_WEIGHT] = (affine_dtype)(i / 3 % 3)}});
}

static double generate_extreme_value(const test_gemm_case *gemm, affine_operand operand, int64_t row, int64_t k_index)
{
    (void)gemm;
    static const double x_scales[] = {1e30, 1e-25, 1, 1, 1};
    if (operand == AFFINE_X && k_index == 5 && row >= 3)
        return row == 3 ? -INFINITY : NAN;
    if (operand == AFFINE_W && k_index == 7 && row == 1)
        return INFINITY;
    return (operand == AFFINE_X ? x_scales[row] : 1) * (row == 2 ? 1 : sin((double)(1 + 31 * row + k_index)));
}

/* Terms that are 0 must not turn an infinity into NaN, and x keeps f32's range with f16 weights. */
static void test_staged_f32_range_and_infinities(void **state)
{
    const affine_kernel *kernel = get_kernel_or_skip(state);
    for (size_t i = 0; i < 2; i++)
        run_case(kernel, 0,
                 &(test_gemm_case){.m = 5,
                                   .n = 48,
                                   .k = 128,
                                   .quantization = get_quantization(kernel, 12 * i),
                                   .mixed_dtypes = true,
                                   .dtypes[AFFINE_W] = i ? AFFINE_F16 : AFFINE_BF16,
                                   .get_value = generate_extreme_value});
}

static void test_skinny_ragged_groups(void **state)
{
    const affine_kernel *kernel = get_skinny_kernel(state);
    static const int32_t one_row_per_tile[] = {0, 1, 18, 19}, one_group[] = {0, 0, 40, 40}, invalid[] = {-7, 9, 99, 3};
    static const struct {
        int m, groups, k, variant;
        const int32_t *offsets;
    } cases[] = {{8, 128, 64, 0, NULL},
                 {70, 300, 40, 0, NULL},
                 {5, 1, 64, 0, NULL},
                 {150, 3, 72, 0, NULL},
                 {19, 3, 64, 0, one_row_per_tile},
                 {40, 3, 64, 0, one_group},
                 {12, 3, 64, 0, invalid},
                 {11, 4, 2048, VARIANT_N4_SPLIT4, NULL}};
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++)
        run_case(kernel, cases[i].variant,
                 &(test_gemm_case){.m = cases[i].m,
                                   .n = 19,
                                   .k = cases[i].k,
                                   .groups = cases[i].groups,
                                   .dtype = AFFINE_BF16,
                                   .bias = true,
                                   .gated = i % 2,
                                   .residual = true,
                                   .frozen = true,
                                   .norm = i % 2 && kernel->capabilities & AFFINE_CAPABILITY_NORM,
                                   .quantization = get_quantization(kernel, i + 1),
                                   .ragged = true,
                                   .group_offsets = cases[i].offsets});
}

#define FOR_STAGED_KERNELS(test) FOR_KERNEL(skinny_mixed, test), FOR_KERNEL(skinny_quantized, test)

TEST_MAIN(FOR_KERNEL(skinny_quantized, test_quantized_formats_in_every_instance),
          FOR_STAGED_KERNELS(test_staged_pipeline_wraps), FOR_STAGED_KERNELS(test_staged_norm_with_whole_epilogue),
          FOR_STAGED_KERNELS(test_staged_f32_range_and_infinities), FOR_STAGED_KERNELS(test_skinny_ragged_groups),
          FOR_KERNEL(skinny, test_staged_norm_with_whole_epilogue), FOR_KERNEL(skinny, test_skinny_ragged_groups),
          FOR_KERNEL(skinny_mma, test_skinny_ragged_groups))

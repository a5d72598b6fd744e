#include "dispatch/random_case.h"

static bool is_supported(const affine_kernel *kernel, const test_gemm_case *gemm)
{
    const affine_problem problem = test_make_problem(gemm);
    return affine_kernel_supports(kernel, &problem, &test_context->device->properties);
}

/* The reference takes several times as long for a quantized weight or a norm. */
static int64_t estimate_multiply_adds(const test_gemm_case *gemm)
{
    const int64_t cost = gemm->quantization.format != AFFINE_WEIGHT_DENSE || gemm->norm ? 3 : 1;
    return cost * (gemm->ragged ? 1 : gemm->groups) * gemm->m * gemm->n * (gemm->gated ? 2 : 1) * (gemm->k + 16);
}

/* Rows are dense, padded to a multiple of 8 elements, or misaligned. */
static void randomize_layouts(struct rng *rng, test_gemm_case *gemm)
{
    const int64_t kind = random_below(rng, 4);
    const affine_problem dense = test_make_problem(gemm);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT && kind > 0; operand++) {
        gemm->padding[operand] = (-affine_get_extent(&dense, operand).columns & 7) + 8 * random_below(rng, 2);
        if (kind == 3 && random_below(rng, 3) == 0) {
            gemm->padding[operand] = random_below(rng, 4);
            gemm->misalignment[operand] = (int)random_below(rng, 3);
        }
    }
}

/* Returns true once in `period` calls on average, if the kernel declares the capability. */
static bool select_feature(struct rng *rng, const affine_kernel *kernel, unsigned capability, int period)
{
    return (kernel->capabilities & capability) && random_below(rng, period) == 0;
}

static affine_quantization generate_quantization(struct rng *rng)
{
    static const int32_t group_sizes[] = {0, 0, 16, 32, 32, 64, 128, 128, 256, 1, 7, 24, 48, 80, 100};
    static const affine_scale_type scale_types[] = {AFFINE_SCALE_F32, AFFINE_SCALE_F16, AFFINE_SCALE_BF16,
                                                    AFFINE_SCALE_E4M3, AFFINE_SCALE_I8};
    affine_quantization quantization = {0};
    quantization.format = (affine_weight_format)(1 + random_below(rng, AFFINE_WEIGHT_IQ4_NL));
    quantization.scale_type = scale_types[random_below(rng, AFFINE_COUNT(scale_types))];
    quantization.group_size = quantization.scale_type == AFFINE_SCALE_I8
                                  ? 16 << random_below(rng, 2)
                                  : group_sizes[random_below(rng, AFFINE_COUNT(group_sizes))];
    quantization.has_order = random_below(rng, 5) == 0;
    if (!affine_is_integer_format(quantization.format))
        return quantization;
    const int64_t kind = random_below(rng, 3);
    quantization.zero_point = kind == 0 ? (uint8_t)(1 << (affine_get_code_bits(quantization.format) - 1)) : 0;
    quantization.has_zero_points = kind == 1;
    quantization.has_offsets = kind == 2;
    return quantization;
}

static void randomize_dtypes(struct rng *rng, const affine_kernel *kernel, test_gemm_case *gemm)
{
    gemm->dtype = (affine_dtype)random_below(rng, 4);
    gemm->f32_output = random_below(rng, 4) == 0;
    gemm->allow_tf32 = random_below(rng, 8) == 0;
    if (gemm->dtype == AFFINE_F64)
        return;
    gemm->mixed_dtypes = select_feature(rng, kernel, AFFINE_CAPABILITY_MIXED_DTYPES, 3);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        gemm->dtypes[operand] = (affine_dtype)random_below(rng, 3);
    if (gemm->dtype != AFFINE_F32)
        gemm->dtypes[AFFINE_W] = gemm->dtype;
    if (gemm->transpose_mode != TEST_GRAD_WEIGHT && select_feature(rng, kernel, AFFINE_CAPABILITY_QUANTIZED, 3)) {
        gemm->quantization = generate_quantization(rng);
        gemm->quantize_activations = gemm->transpose_mode == TEST_FORWARD && random_below(rng, 3) == 0;
    }
}

static void randomize_groups(struct rng *rng, const affine_kernel *kernel, test_gemm_case *gemm)
{
    gemm->groups = random_below(rng, 5) == 0 ? 2 + random_below(rng, 2) : 1;
    if (gemm->transpose_mode == TEST_GRAD_WEIGHT)
        return;
    gemm->batch_invariant = select_feature(rng, kernel, AFFINE_CAPABILITY_BATCH_INVARIANT, 8);
    gemm->ragged = select_feature(rng, kernel, AFFINE_CAPABILITY_RAGGED, 6);
    if (gemm->ragged)
        gemm->groups = 1 + random_below(rng, 7);
    else
        gemm->shared_x = gemm->groups > 1 && select_feature(rng, kernel, AFFINE_CAPABILITY_SHARED_X, 2);
}

static void randomize_forward_features(struct rng *rng, const affine_kernel *kernel, test_gemm_case *gemm)
{
    gemm->activation = random_below(rng, 4) ? (affine_activation)random_below(rng, AFFINE_ACTIVATION_SILU + 1)
                                            : AFFINE_ACTIVATION_NONE;
    gemm->bias = random_below(rng, 4) > 0;
    gemm->matrix_bias = select_feature(rng, kernel, AFFINE_CAPABILITY_MATRIX_BIAS, 6);
    gemm->gated = random_below(rng, 4) == 0;
    if (kernel->capabilities & AFFINE_CAPABILITY_GATE_LAYOUTS)
        gemm->gate_layout = (affine_gate_layout)random_below(rng, 3);
    gemm->preactivation = random_below(rng, 5) == 0;
    gemm->frozen = random_below(rng, 3) == 0;
    gemm->norm = gemm->k > 0 && select_feature(rng, kernel, AFFINE_CAPABILITY_NORM, 5);
}

static test_gemm_case generate_gemm_case(struct rng *rng, const affine_kernel *kernel, int64_t m, int64_t n, int64_t k)
{
    test_gemm_case gemm = {.m = m, .n = n, .k = k, .seed = (uint64_t)random_below(rng, INT32_MAX)};
    gemm.transpose_mode = random_below(rng, 3) > 0 ? TEST_FORWARD
                          : random_below(rng, 2)   ? TEST_GRAD_X
                                                   : TEST_GRAD_WEIGHT;
    randomize_dtypes(rng, kernel, &gemm);
    randomize_groups(rng, kernel, &gemm);
    gemm.residual = random_below(rng, 3) == 0;
    gemm.in_place = random_below(rng, 2);
    gemm.integer_inputs = random_below(rng, 3) == 0;
    gemm.scale = select_feature(rng, kernel, AFFINE_CAPABILITY_SCALE, 5) ? -0.7 : 0;
    if (gemm.transpose_mode == TEST_GRAD_X && gemm.quantization.format != AFFINE_WEIGHT_DENSE) {
        gemm.interleaved_k = k % 2 == 0 && random_below(rng, 2);
        gemm.gate_layout = (affine_gate_layout)random_below(rng, 2);
    } else if (gemm.transpose_mode == TEST_FORWARD ||
               (gemm.transpose_mode == TEST_GRAD_X &&
                select_feature(rng, kernel, AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE, 2))) {
        randomize_forward_features(rng, kernel, &gemm);
    }
    randomize_layouts(rng, &gemm);
    return gemm;
}

bool test_generate_supported_case(struct rng *rng, const affine_kernel *kernel, int64_t m, int64_t n, int64_t k,
                                  test_gemm_case *gemm)
{
    for (int attempt = 0; attempt < 400; attempt++) {
        *gemm = generate_gemm_case(rng, kernel, m, n, k);
        if (estimate_multiply_adds(gemm) <= TEST_MAX_MULTIPLY_ADDS && is_supported(kernel, gemm))
            return true;
    }
    return false;
}

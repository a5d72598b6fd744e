/* The two cuBLASLt kernels: cublasLtMatmul between the passes of cuda/unfused.h.
 *
 * cuBLASLt's epilogue is used where it computes the same function. That excludes its ReLU, which may turn NaN into 0,
 * and its GELU for f32 outputs, which has no f32 accuracy guarantee.
 *
 * cublaslt.padded exists because cuBLASLt is several times slower on rows that are not a multiple of 16 bytes. */
#include "cuda/cublas/fp8.h"
#include "cuda/cublas/matmul.h"
#include "cuda/kernel_table.h"
#include "cuda/unfused.h"

enum { VECTOR_LENGTH = 8 /* 16-bit elements in 16 bytes */ };

/* What divide_problem takes. */
enum {
    CAPABILITIES = AFFINE_CAPABILITIES_FLOAT | AFFINE_CAPABILITIES_FORWARD_BACKWARD | AFFINE_CAPABILITY_SCALE |
                   AFFINE_CAPABILITY_SHARED_X | AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE
};
static const affine_fused_features fused_features = {.capabilities = CAPABILITIES};

/* Variants are the heuristic's results in order. */
static affine_status plan_matmul(affine_device_state *device, affine_plan *plan)
{
    return affine_plan_matmul(device, AFFINE_NOT_FP8, plan->variant, plan);
}

/* The inner kernel: one call of cublasLtMatmul. */
static const affine_kernel matmul_kernel = {
    .name = "cublasLtMatmul",
    .backend = AFFINE_BACKEND_CUBLAS,
    .capabilities = AFFINE_CAPABILITIES_FLOAT | AFFINE_CAPABILITY_GROUPS | AFFINE_CAPABILITY_TRANSPOSES |
                    AFFINE_CAPABILITY_BIAS | AFFINE_CAPABILITY_ACTIVATION | AFFINE_CAPABILITY_RESIDUAL |
                    AFFINE_CAPABILITY_SCALE | AFFINE_CAPABILITY_SHARED_X | AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE,
    .variant_count = AFFINE_LT_CANDIDATES,
    .plan = plan_matmul,
    .run = affine_run_matmul,
    .release = affine_release_matmul,
};

/* `fuse` allows cuBLASLt's own bias and activation. */
static affine_unfused divide_problem(const affine_problem *problem, bool padded, bool fuse)
{
    const affine_activation activation = problem->activation;
    const bool has_residual = affine_has_operand(&problem->residual),
               is_16_bit_output = affine_is_16_bit(problem->y.dtype);
    const bool can_fuse_bias =
        !affine_has_operand(&problem->bias) ||
        (fuse && problem->bias.dtype == problem->y.dtype &&
         (padded ||
          ((problem->bias.alignment | affine_get_size_bytes(problem->y.dtype, problem->bias.group_stride)) & 15) == 0));
    const bool can_write_y =
        !problem->gated &&
        (!padded || (affine_has_aligned_rows(&problem->y, 16) && affine_has_aligned_rows(&problem->residual, 16) &&
                     problem->n % VECTOR_LENGTH == 0 && (!problem->x_transposed || problem->m % VECTOR_LENGTH == 0)));
    const bool can_fuse_all =
        can_write_y && can_fuse_bias && !affine_has_operand(&problem->preactivation) &&
        (activation == AFFINE_ACTIVATION_NONE ||
         (fuse && activation == AFFINE_ACTIVATION_GELU_TANH && is_16_bit_output && !has_residual));
    /* ReLU commutes with rounding, so its input may be stored in y's dtype without double rounding. */
    const bool can_round_early = !is_16_bit_output || (can_fuse_bias && !problem->gated && !has_residual &&
                                                       activation <= AFFINE_ACTIVATION_RELU);

    affine_unfused unfused = affine_make_unfused(problem);
    if (!can_fuse_all)
        affine_unfuse_epilogue(&unfused, can_fuse_bias && can_round_early);
    if (padded)
        affine_pad_inputs(&unfused, true);
    if (!can_fuse_all && (!can_write_y || !can_round_early || has_residual))
        affine_stage_output(&unfused, can_round_early ? problem->y.dtype : AFFINE_F32);
    return unfused;
}

bool affine_has_all_rows_aligned(const affine_problem *problem)
{
    return affine_has_aligned_rows(&problem->x, 16) && affine_has_aligned_rows(&problem->w, 16) &&
           affine_has_aligned_rows(&problem->y, 16) && affine_has_aligned_rows(&problem->residual, 16);
}

int64_t affine_get_cublaslt_pass_bytes(const affine_problem *problem)
{
    affine_unfused unfused = affine_unfuse_features(problem, fused_features);
    if (!unfused.has_epilogue_pass)
        unfused = divide_problem(&unfused.inner, !affine_has_all_rows_aligned(&unfused.inner), true);
    return unfused.has_epilogue_pass ? affine_get_size_bytes(unfused.inner.y.dtype, 2) : 0;
}

static bool supports_fused(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    if (!affine_matmul_fits(problem))
        return false;
    const affine_unfused unfused = divide_problem(problem, false, false);
    return affine_matmul_fits(&unfused.inner);
}

static bool supports_fused_padded(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    if (!affine_is_16_bit(problem->x.dtype) || !affine_matmul_fits(problem))
        return false;
    const affine_unfused unfused = divide_problem(problem, true, false);
    const bool pads = !affine_has_all_rows_aligned(problem) || unfused.offsets[AFFINE_X] >= 0 ||
                      unfused.offsets[AFFINE_W] >= 0 || unfused.packed_weight_bytes > 0;
    return pads && affine_matmul_fits(&unfused.inner);
}

static bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, fused_features, supports_fused);
}

static bool supports_padded(const affine_problem *problem, const affine_device_properties *properties)
{
    return affine_unfused_supports(problem, properties, fused_features, supports_fused_padded);
}

/* Variants below AFFINE_LT_CANDIDATES are the heuristic's results in order. The rest are the same without cuBLASLt's
 * epilogue, which is also the fallback when no algorithm supports the epilogue. Only the former multiply in FP8. */
static affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    const bool padded = plan->kernel == &affine_cuda_cublaslt_padded, fuse = plan->variant < AFFINE_LT_CANDIDATES;
    const int candidate = plan->variant % AFFINE_LT_CANDIDATES;
    if (!padded && fuse && affine_can_multiply_in_fp8(&plan->problem, &device->properties)) {
        const affine_status status = affine_plan_fp8(device, candidate, plan);
        if (status != AFFINE_ERROR_UNSUPPORTED || candidate > 0)
            return status;
    }
    affine_unfused unfused = affine_unfuse_features(&plan->problem, fused_features);
    if (affine_has_passes(&unfused))
        return affine_unfused_plan(device, &unfused, plan->kernel, plan->variant, plan);
    unfused = divide_problem(&plan->problem, padded, true);
    const bool uses_epilogue =
        affine_has_operand(&unfused.inner.bias) || unfused.inner.activation != AFFINE_ACTIVATION_NONE;
    const affine_status status = fuse ? affine_unfused_plan(device, &unfused, &matmul_kernel, candidate, plan)
                                      : affine_fail_unknown_variant(plan);
    if (status != AFFINE_ERROR_UNSUPPORTED || !uses_epilogue || (fuse && candidate > 0))
        return status;
    unfused = divide_problem(&plan->problem, padded, false);
    return affine_unfused_plan(device, &unfused, &matmul_kernel, candidate, plan);
}

const affine_kernel affine_cuda_cublaslt = {
    .name = "cublaslt",
    .backend = AFFINE_BACKEND_CUBLAS,
    .capabilities = CAPABILITIES | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = 2 * AFFINE_LT_CANDIDATES,
    .tile = {.m = 64, .n = 64, .k = 64},
    .supports = supports,
    .plan = create_plan,
    .run = affine_unfused_run,
};

const affine_kernel affine_cuda_cublaslt_padded = {
    .name = "cublaslt.padded",
    .backend = AFFINE_BACKEND_CUBLAS,
    .capabilities = CAPABILITIES | AFFINE_CAPABILITIES_UNFUSED,
    .variant_count = 2 * AFFINE_LT_CANDIDATES,
    .tile = {.m = 64, .n = 64, .k = 64},
    .supports = supports_padded,
    .plan = create_plan,
    .run = affine_unfused_run,
};

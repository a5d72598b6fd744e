/* The input pass quantizes x to E4M3, and the weight pass copies w's codes out of their tiles.
 *
 * From version 12.9, and on Hopper only, cuBLASLt applies a scale per row of each input, or one per 128 columns of each
 * row. Elsewhere it multiplies the bare codes, and the epilogue pass applies scales per row. */
#include "cuda/cublas/fp8.h"

#include "cuda/cublas/matmul.h"
#include "cuda/unfused.h"

enum { FP8_ALIGNMENT = 16 /* of cuBLASLt's sizes and strides, in bytes */ };

static affine_status plan_matmul(affine_device_state *device, affine_plan *plan)
{
    return affine_plan_matmul(device, (affine_input_scaling)(plan->variant / AFFINE_LT_CANDIDATES),
                              plan->variant % AFFINE_LT_CANDIDATES, plan);
}

/* The inner kernel. A variant is an affine_input_scaling and a candidate. */
static const affine_kernel matmul_kernel = {
    .name = "cublasLtMatmul in FP8",
    .backend = AFFINE_BACKEND_CUBLAS,
    .capabilities =
        AFFINE_CAPABILITIES_FLOAT | AFFINE_CAPABILITY_SCALE | AFFINE_CAPABILITY_BIAS | AFFINE_CAPABILITY_RESIDUAL,
    .variant_count = (AFFINE_FP8_BLOCK_SCALES + 1) * AFFINE_LT_CANDIDATES,
    .plan = plan_matmul,
    .run = affine_run_matmul,
    .release = affine_release_matmul,
};

static bool has_row_scales(const affine_problem *problem)
{
    return problem->w_quantization.group_size >= problem->k;
}

bool affine_can_multiply_in_fp8(const affine_problem *problem, const affine_device_properties *properties)
{
    const affine_quantization *quantization = &problem->w_quantization;
    const bool has_block_scales =
        quantization->group_size == AFFINE_FP8_BLOCK_SIZE && properties->compute_capability == 90;
    return problem->quantize_activations && quantization->format == AFFINE_WEIGHT_FP8 && !quantization->has_order &&
           properties->compute_capability >= 89 && (has_row_scales(problem) || has_block_scales) &&
           problem->groups == 1 && !problem->is_ragged && !problem->w_transposed && problem->k > 0 &&
           problem->k % FP8_ALIGNMENT == 0 && problem->n % FP8_ALIGNMENT == 0;
}

/* With FP8 inputs, cuBLASLt takes only a 16-bit bias. */
static bool can_fuse_epilogue(const affine_problem *problem)
{
    const affine_dtype dtype = problem->y.dtype;
    const bool can_fuse_bias =
        !affine_has_operand(&problem->bias) || (affine_is_16_bit(dtype) && problem->bias.alignment >= FP8_ALIGNMENT);
    const unsigned handled = matmul_kernel.capabilities | AFFINE_CAPABILITY_QUANTIZED | AFFINE_CAPABILITY_NORM;
    return (affine_get_required_capabilities(problem) & ~handled) == 0 && can_fuse_bias &&
           affine_has_aligned_rows(&problem->y, FP8_ALIGNMENT) &&
           affine_has_aligned_rows(&problem->residual, FP8_ALIGNMENT);
}

static affine_status plan_with_scaling(affine_device_state *device, affine_input_scaling scaling, int candidate,
                                       affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const bool has_blocks = scaling == AFFINE_FP8_BLOCK_SCALES;
    const affine_fp8_division division = {
        .scale_group_size = has_blocks ? AFFINE_FP8_BLOCK_SIZE : 0,
        .row_multiple = has_blocks ? 4 : 1, /* The scales of each 128 columns must start on 16 bytes. */
        .inner_applies_scales = scaling != AFFINE_FP8_UNSCALED,
        .inner_applies_epilogue = can_fuse_epilogue(problem)};
    const affine_unfused unfused = affine_unfuse_fp8(problem, division);
    if (!affine_matmul_fits(&unfused.inner))
        return affine_fail_unknown_variant(plan);
    return affine_unfused_plan(device, &unfused, &matmul_kernel, (int)scaling * AFFINE_LT_CANDIDATES + candidate, plan);
}

affine_status affine_plan_fp8(affine_device_state *device, int candidate, affine_plan *plan)
{
    if (!has_row_scales(&plan->problem))
        return plan_with_scaling(device, AFFINE_FP8_BLOCK_SCALES, candidate, plan);
    const affine_status status = device->properties.compute_capability == 90
                                     ? plan_with_scaling(device, AFFINE_FP8_ROW_SCALES, candidate, plan)
                                     : AFFINE_ERROR_UNSUPPORTED;
    return status == AFFINE_ERROR_UNSUPPORTED ? plan_with_scaling(device, AFFINE_FP8_UNSCALED, candidate, plan)
                                              : status;
}

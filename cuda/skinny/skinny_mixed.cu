/* Dense f16 or bf16 weights for small M, with an x of another dtype or a norm. See staged_kernel.cuh for the main loop.
 *
 * Requirements  sm_80. Rows of w aligned to 16 bytes. */
#include "cuda/kernel_table.h"
#include "cuda/skinny/dense_weights.cuh"

namespace affine
{
namespace
{

affine_status create_plan(affine_device_state *device, affine_plan *plan)
{
    affine_staged_kernel kernel = describe_staged_kernel<DenseWeights>();
    kernel.weight_bits = 16;
    kernel.stage_bytes = AFFINE_STAGED_TILE_N * stream_row_stride_bytes;
    return affine_staged_plan(device, &kernel, plan);
}

affine_status run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_staged_params params = affine_staged_make_params(device, plan, operands);
    return affine_cuda_launch(device, &AFFINE_STATE(const affine_skinny_state, plan)->launch, &params);
}

bool supports(const affine_problem *problem, const affine_device_properties *properties)
{
    return properties->architecture >= 80 && affine_is_16_bit(problem->w.dtype) &&
           affine_has_aligned_rows(&problem->w, 16) && affine_skinny_supports(problem, properties);
}

} // namespace
} // namespace affine

const affine_kernel affine_cuda_skinny_mixed = {
    .name = "cuda.skinny_mixed",
    .backend = AFFINE_BACKEND_CUSTOM,
    .capabilities = AFFINE_STAGED_CAPABILITIES,
    .variant_count = AFFINE_STAGED_VARIANT_COUNT,
    .tile = {.m = 16, .n = 64, .k = 1024},
    .supports = affine::supports,
    .plan = affine::create_plan,
    .run = affine::run,
};

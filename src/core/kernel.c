#include "core/device.h"

#include <stdlib.h>

static unsigned get_dtype_capabilities(const affine_problem *problem)
{
    const affine_dtype x_dtype = problem->x.dtype;
    const bool has_f32_output = affine_is_16_bit(x_dtype) && problem->y.dtype == AFFINE_F32;
    unsigned capabilities = 1U << x_dtype | (has_f32_output ? AFFINE_CAPABILITY_F32_OUTPUT : 0);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++) {
        const affine_layout *layout = &problem->layouts[operand];
        const bool is_f32 = has_f32_output && (operand == AFFINE_Y || operand == AFFINE_RESIDUAL);
        if (affine_has_operand(layout) && layout->dtype != (is_f32 ? AFFINE_F32 : x_dtype))
            capabilities |= AFFINE_CAPABILITY_MIXED_DTYPES;
    }
    return capabilities;
}

static unsigned get_epilogue_capabilities(const affine_problem *problem)
{
    const unsigned capabilities =
        (problem->is_scaled ? AFFINE_CAPABILITY_SCALE : 0) |
        (affine_has_operand(&problem->bias) ? AFFINE_CAPABILITY_BIAS : 0) |
        (problem->has_matrix_bias ? AFFINE_CAPABILITY_MATRIX_BIAS : 0) |
        (problem->activation != AFFINE_ACTIVATION_NONE ? AFFINE_CAPABILITY_ACTIVATION : 0) |
        (problem->gated ? AFFINE_CAPABILITY_GATE : 0) |
        (problem->gated && problem->gate_layout != AFFINE_GATE_FIRST ? AFFINE_CAPABILITY_GATE_LAYOUTS : 0) |
        (affine_has_operand(&problem->preactivation) ? AFFINE_CAPABILITY_PREACTIVATION : 0);
    return capabilities | (capabilities && problem->w_transposed ? AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE : 0) |
           (affine_has_operand(&problem->residual) ? AFFINE_CAPABILITY_RESIDUAL : 0);
}

static unsigned get_group_capabilities(const affine_problem *problem)
{
    if (problem->is_ragged)
        return AFFINE_CAPABILITY_RAGGED;
    const bool shares_x = problem->x.group_stride == 0 && problem->k > 0;
    return problem->groups > 1 ? AFFINE_CAPABILITY_GROUPS | (shares_x ? AFFINE_CAPABILITY_SHARED_X : 0) : 0;
}

unsigned affine_get_required_capabilities(const affine_problem *problem)
{
    return get_dtype_capabilities(problem) | get_epilogue_capabilities(problem) | get_group_capabilities(problem) |
           (problem->x_transposed || problem->w_transposed ? AFFINE_CAPABILITY_TRANSPOSES : 0) |
           (affine_has_quantized_weight(problem) ? AFFINE_CAPABILITY_QUANTIZED : 0) |
           (affine_has_operand(&problem->norm_weight) ? AFFINE_CAPABILITY_NORM : 0) |
           (problem->is_batch_invariant ? AFFINE_CAPABILITY_BATCH_INVARIANT : 0);
}

bool affine_kernel_supports(const affine_kernel *kernel, const affine_problem *problem,
                            const affine_device_properties *properties)
{
    return (affine_get_required_capabilities(problem) & ~kernel->capabilities) == 0 &&
           (!kernel->supports || kernel->supports(problem, properties));
}

static bool is_enabled_for_backend(const affine_kernel *kernel, affine_backend backend)
{
    if (backend == AFFINE_BACKEND_AUTO)
        return kernel->backend != AFFINE_BACKEND_REFERENCE;
    return kernel->backend == backend;
}

bool affine_is_applicable(const affine_heuristic *heuristic, const affine_problem *problem,
                          const affine_device_properties *properties)
{
    enum { INVARIANT_ROW_COUNT = 1024 };
    affine_problem judged = *problem;
    if (problem->is_batch_invariant)
        judged.m = INVARIANT_ROW_COUNT;
    return affine_kernel_supports(heuristic->kernel, problem, properties) &&
           (judged.m == problem->m || affine_kernel_supports(heuristic->kernel, &judged, properties)) &&
           (!heuristic->is_applicable || heuristic->is_applicable(&judged, properties));
}

const affine_heuristic *affine_match_heuristic(const affine_heuristic *heuristics, const affine_problem *problem,
                                               const affine_device_properties *properties, affine_backend backend)
{
    for (const affine_heuristic *heuristic = heuristics; heuristic->reason; heuristic++)
        if (is_enabled_for_backend(heuristic->kernel, backend) && affine_is_applicable(heuristic, problem, properties))
            return heuristic;
    return NULL;
}

affine_status affine_plan_create(affine_device_state *device, const affine_kernel *kernel, int variant,
                                 const affine_problem *problem, affine_plan *plan)
{
    *plan = (affine_plan){.problem = *problem, .kernel = kernel, .variant = variant};
    affine_status status = AFFINE_OK;
    if (!affine_kernel_supports(kernel, problem, &device->properties))
        status = AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "kernel %s cannot run %s on this device", kernel->name,
                             affine_format_problem(problem).text);
    else if (variant < 0 || variant >= kernel->variant_count)
        status = affine_fail_unknown_variant(plan);
    else if (kernel->plan)
        status = kernel->plan(device, plan);
    if (status != AFFINE_OK)
        plan->kernel = NULL;
    return status;
}

affine_status affine_fail_unknown_variant(const affine_plan *plan)
{
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "kernel %s has no variant %d for %s", plan->kernel->name,
                       plan->variant, affine_format_problem(&plan->problem).text);
}

affine_status affine_plan_run(affine_device_state *device, const affine_plan *plan, affine_operands operands)
{
    AFFINE_TRY(affine_workspace_reserve(device, &device->workspace, plan->workspace_bytes));
    operands.workspace = device->workspace.memory;
    return plan->kernel->run(device, plan, &operands);
}

/* NOLINTNEXTLINE(misc-no-recursion): plans nest only as deep as kernels wrap one another. */
void affine_plan_release(affine_plan *plan)
{
    if (plan->kernel && plan->kernel->release)
        plan->kernel->release(plan);
    if (plan->kernel && plan->inner) {
        for (int i = 0; i < plan->inner_count; i++)
            affine_plan_release(&plan->inner[i]);
        free(plan->inner);
    }
    plan->kernel = NULL;
}

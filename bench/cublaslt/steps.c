#include "cublaslt/steps.h"

#include "worker/gpu.h"

/* Operands beyond the case's tensors. Z is the input of a gate in a forward case, and grad_z in a backward one. A
 * chain's layers alternate between the two HIDDEN buffers. */
enum { Z = BENCH_TENSOR_COUNT, HIDDEN, ABSENT = HIDDEN + 2 };

static void *get_address(const bench_worker *worker, const bench_steps *steps, int64_t copy, int operand)
{
    if (operand == ABSENT)
        return NULL;
    return operand >= Z ? steps->intermediates[operand - Z] : bench_get_operand(worker, copy, operand);
}

static bench_elementwise_shape get_layer_shape(const bench_case *spec, int layer)
{
    const bool is_activated = bench_is_activated(spec, layer);
    return (bench_elementwise_shape){spec->dtype,
                                     is_activated ? spec->activation : AFFINE_ACTIVATION_NONE,
                                     is_activated && spec->gated,
                                     spec->group_count,
                                     spec->rows,
                                     spec->widths[layer + 1]};
}

/* cuBLASLt adds C before its activation, so it can add the residual only to a linear layer. */
static affine_status create_fusion(const bench_case *spec, int layer, bool should_fuse, bench_fusion *fusion)
{
    bench_elementwise_shape shape = get_layer_shape(spec, layer);
    const int64_t n = spec->tensors[BENCH_WEIGHT + layer].rows;
    const bool is_bias_aligned = spec->group_count == 1 || affine_get_size_bytes(spec->dtype, n) % 16 == 0;
    fusion->has_fused_bias = should_fuse && spec->bias && is_bias_aligned;
    should_fuse = should_fuse && fusion->has_fused_bias == spec->bias && !shape.gated;
    fusion->has_fused_residual = should_fuse && spec->residual && shape.activation == AFFINE_ACTIVATION_NONE;

    unsigned epilogue = fusion->has_fused_bias ? CUBLASLT_EPILOGUE_BIAS : 0;
    if (should_fuse && !spec->residual &&
        (shape.activation == AFFINE_ACTIVATION_RELU || shape.activation == AFFINE_ACTIVATION_GELU_TANH)) {
        epilogue |= shape.activation == AFFINE_ACTIVATION_RELU ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_GELU;
        shape.activation = AFFINE_ACTIVATION_NONE;
    }
    fusion->kernel_shape = shape;
    fusion->needs_kernel = shape.gated || shape.activation != AFFINE_ACTIVATION_NONE ||
                           fusion->has_fused_bias != spec->bias || fusion->has_fused_residual != spec->residual;
    const bench_matmul_shape gemm = {spec->dtype,
                                     spec->rows,
                                     n,
                                     spec->widths[layer],
                                     spec->group_count,
                                     .epilogue = epilogue ? (cublasLtEpilogue_t)epilogue : CUBLASLT_EPILOGUE_DEFAULT};
    return bench_create_matmul(&gemm, &fusion->matmul);
}

static affine_status create_forward_steps(const bench_case *spec, bench_steps *steps)
{
    for (int layer = 0; layer < spec->layer_count; layer++) {
        bench_step *step = &steps->steps[steps->step_count++];
        *step = (bench_step){.x = layer == 0 ? BENCH_X : step[-1].y,
                             .w = BENCH_WEIGHT + layer,
                             .bias = BENCH_BIAS + layer,
                             .residual = BENCH_RESIDUAL,
                             .y = layer == spec->layer_count - 1 ? BENCH_Y : HIDDEN + layer % 2};
        const bench_fusion *fused = &step->fusions[0];
        AFFINE_TRY(create_fusion(spec, layer, true, &step->fusions[0]));
        if (fused->has_fused_bias || fused->has_fused_residual ||
            fused->kernel_shape.activation != get_layer_shape(spec, layer).activation)
            AFFINE_TRY(create_fusion(spec, layer, false, &step->fusions[1]));
    }
    return AFFINE_OK;
}

static bool has_preactivation(const bench_case *spec)
{
    return spec->tensors[BENCH_PREACTIVATION].rows > 0;
}

static affine_status create_backward_steps(const bench_case *spec, bench_steps *steps)
{
    const int grad_z = has_preactivation(spec) ? Z : BENCH_GRAD_Y;
    const int64_t in = spec->widths[0], out = spec->tensors[BENCH_WEIGHT].rows;
    const bench_matmul_shape shapes[] = {
        {spec->dtype, spec->rows, in, out, spec->group_count, false, true, CUBLASLT_EPILOGUE_DEFAULT},
        {spec->dtype, out, in, spec->rows, spec->group_count, true, true, CUBLASLT_EPILOGUE_DEFAULT},
    };
    steps->steps[0] = (bench_step){grad_z, BENCH_WEIGHT, ABSENT, ABSENT, .y = BENCH_GRAD_X};
    steps->steps[1] = (bench_step){grad_z, BENCH_X, ABSENT, ABSENT, .y = BENCH_GRAD_WEIGHT};
    steps->step_count = AFFINE_COUNT(shapes);
    for (int i = 0; i < steps->step_count; i++)
        AFFINE_TRY(bench_create_matmul(&shapes[i], &steps->steps[i].fusions[0].matmul));
    return AFFINE_OK;
}

static affine_status allocate_intermediates(const bench_worker *worker, bench_steps *steps)
{
    const bench_case *spec = &worker->spec;
    int64_t max_columns = 0;
    for (int layer = 0; layer < spec->layer_count; layer++)
        max_columns = affine_max(max_columns, spec->tensors[BENCH_WEIGHT + layer].rows);
    const size_t bytes = (size_t)affine_get_size_bytes(spec->dtype, spec->group_count * spec->rows * max_columns);
    if (spec->gated || has_preactivation(spec))
        AFFINE_TRY(bench_gpu.allocate(bytes, &steps->intermediates[0]));
    for (int i = 0; i < 2 && spec->layer_count > 1; i++)
        AFFINE_TRY(bench_gpu.allocate(bytes, &steps->intermediates[HIDDEN - Z + i]));
    if (spec->kind != BENCH_BACKWARD)
        return AFFINE_OK;
    AFFINE_TRY(bench_gpu.allocate(bench_get_gradient_workspace_bytes(), &steps->gradient_workspace));
    BENCH_CUDA(cudaMemsetAsync(steps->gradient_workspace, 0, bench_get_gradient_workspace_bytes(), worker->stream));
    return AFFINE_OK;
}

affine_status bench_create_steps(const bench_worker *worker, bench_steps *steps)
{
    const bench_case *spec = &worker->spec;
    if (spec->kind == BENCH_TRAIN)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has no loss or optimizer: compare training with pytorch");
    if (spec->group_count > UINT16_MAX)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it supports at most %d groups", UINT16_MAX);
    AFFINE_TRY(allocate_intermediates(worker, steps));
    return (spec->kind == BENCH_BACKWARD ? create_backward_steps : create_forward_steps)(spec, steps);
}

void bench_destroy_steps(bench_steps *steps)
{
    for (int i = 0; i < steps->step_count; i++)
        for (int fusion = 0; fusion < BENCH_MAX_FUSIONS; fusion++)
            bench_destroy_matmul(&steps->steps[i].fusions[fusion].matmul);
    for (size_t i = 0; i < AFFINE_COUNT(steps->intermediates); i++)
        bench_gpu.release(steps->intermediates[i]);
    bench_gpu.release(steps->gradient_workspace);
    *steps = (bench_steps){0};
}

affine_status bench_run_prologue(const bench_worker *worker, const bench_steps *steps, int64_t copy)
{
    const bench_case *spec = &worker->spec;
    if (spec->kind == BENCH_BACKWARD && (spec->bias || has_preactivation(spec)))
        BENCH_CUDA(bench_launch_gradient(
            worker->stream, get_layer_shape(spec, 0), bench_get_operand(worker, copy, BENCH_GRAD_Y),
            bench_get_operand(worker, copy, BENCH_PREACTIVATION), get_address(worker, steps, copy, Z),
            bench_get_operand(worker, copy, BENCH_GRAD_BIAS), steps->gradient_workspace));
    return AFFINE_OK;
}

affine_status bench_run_step(const bench_worker *worker, const bench_steps *steps, int index, int64_t copy)
{
    const bench_step *step = &steps->steps[index];
    const bench_fusion *fusion = &step->fusions[step->selected.fusion];
    const void *bias = get_address(worker, steps, copy, step->bias);
    const void *residual = get_address(worker, steps, copy, step->residual);
    const bench_matmul_operands operands = {
        .x = get_address(worker, steps, copy, step->x),
        .w = get_address(worker, steps, copy, step->w),
        .bias = fusion->has_fused_bias ? bias : NULL,
        .addend = fusion->has_fused_residual ? residual : NULL,
        .y = get_address(worker, steps, copy, fusion->kernel_shape.gated ? Z : step->y),
    };
    AFFINE_TRY(bench_run_matmul(&fusion->matmul, step->selected.algorithm, &operands));
    if (fusion->needs_kernel)
        BENCH_CUDA(bench_launch_epilogue(worker->stream, fusion->kernel_shape, operands.y, operands.bias ? NULL : bias,
                                         operands.addend ? NULL : residual, get_address(worker, steps, copy, step->y)));
    return AFFINE_OK;
}

#include "gemm.h"

/* Of a dense, fully aligned tensor with `rows` rows in each group. */
static affine_layout make_layout(const bench_case *spec, int64_t rows, int64_t columns)
{
    const affine_matrix matrix = {NULL, spec->dtype, spec->group_count * rows, columns, columns};
    return rows > 0 ? affine_make_layout(matrix, spec->group_count) : (affine_layout){0};
}

static affine_quantization get_quantization(const bench_case *spec)
{
    affine_quantization quantization = spec->weight_type ? spec->weight_type->quantization : (affine_quantization){0};
    if (spec->weight_type && quantization.group_size == 0)
        quantization.group_size = (int32_t)affine_round_up(spec->widths[0], AFFINE_BLOCK_COLUMNS);
    return quantization;
}

affine_problem bench_make_problem(const bench_case *spec, int layer, int output)
{
    const int64_t rows = spec->rows, in = spec->widths[layer], out = spec->widths[layer + 1];
    const int64_t weight_rows = spec->tensors[BENCH_WEIGHT + layer].rows / affine_max(spec->expert_count, 1);
    const affine_layout x = make_layout(spec, rows, in), weight = make_layout(spec, weight_rows, in);
    const affine_layout grad_z = make_layout(spec, rows, weight_rows);
    if (output == BENCH_GRAD_X)
        return (affine_problem){.m = rows,
                                .n = in,
                                .k = weight_rows,
                                .groups = spec->group_count,
                                .x = grad_z,
                                .w = weight,
                                .y = x,
                                .w_transposed = true};
    if (output == BENCH_GRAD_WEIGHT)
        return (affine_problem){.m = weight_rows,
                                .n = in,
                                .k = rows,
                                .groups = spec->group_count,
                                .x = grad_z,
                                .w = x,
                                .y = weight,
                                .x_transposed = true,
                                .w_transposed = true};
    const bool is_activated = bench_is_activated(spec, layer);
    return (affine_problem){.m = rows,
                            .n = out,
                            .k = in,
                            .groups = spec->group_count,
                            .x = x,
                            .w = weight,
                            .bias = make_layout(spec, spec->bias, weight_rows),
                            .residual = make_layout(spec, spec->residual ? rows : 0, out),
                            .y = make_layout(spec, rows, out),
                            .activation = is_activated ? spec->activation : AFFINE_ACTIVATION_NONE,
                            .gated = is_activated && spec->gated,
                            .w_quantization = get_quantization(spec),
                            .w_frozen = spec->frozen || spec->weight_type,
                            .is_batch_invariant = spec->batch_invariant,
                            .quantize_activations = spec->quantize_activations && spec->weight_type};
}

#include "dispatch/problem_sizes.h"

affine_problem affine_replace_sizes(const affine_problem *problem, affine_sizes sizes)
{
    affine_problem replaced = *problem;
    replaced.m = sizes.m;
    replaced.n = sizes.n;
    replaced.k = sizes.k;
    replaced.groups = sizes.groups;
    return replaced;
}

static affine_layout resize_layout(const affine_problem *problem, const affine_problem *resized, affine_operand operand,
                                   int stride_modulus_bytes)
{
    affine_layout layout = problem->layouts[operand];
    const affine_extent original = affine_get_extent(problem, operand), extent = affine_get_extent(resized, operand);
    const bool is_shared =
        affine_is_per_group(problem, operand) && layout.group_stride == 0 && original.rows * original.columns > 0;
    const bool has_row_per_group = original.rows == 1 && affine_is_per_group(problem, operand) && !is_shared;
    const int64_t original_stride = has_row_per_group ? layout.group_stride : layout.row_stride;
    const int64_t modulus = operand == AFFINE_W && affine_has_quantized_weight(problem)
                                ? 1
                                : affine_ceil_div(stride_modulus_bytes, affine_get_size_bytes(layout.dtype, 1));
    const int64_t stride = extent.columns + ((original_stride - extent.columns) & (modulus - 1));
    layout.row_stride = extent.rows > 1 ? stride : extent.columns;
    layout.group_stride = affine_is_per_group(resized, operand) && !is_shared ? extent.rows * stride : 0;
    return layout;
}

/* A row that is one group stays one, and no group exceeds the row. */
static void resize_quantization_groups(const affine_problem *problem, affine_problem *resized)
{
    affine_quantization *quantization = &resized->w_quantization;
    const int64_t original_columns = affine_get_extent(problem, AFFINE_W).columns,
                  columns = affine_get_extent(resized, AFFINE_W).columns;
    if (columns != original_columns && quantization->scale_type != AFFINE_SCALE_I8 &&
        quantization->group_size >= affine_min(original_columns, columns))
        quantization->group_size = (int32_t)affine_round_up(columns, AFFINE_BLOCK_COLUMNS);
}

affine_problem affine_resize_problem(const affine_problem *problem, affine_sizes sizes, int stride_modulus_bytes)
{
    affine_problem resized = affine_replace_sizes(problem, sizes);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        if (affine_has_operand(&problem->layouts[operand]))
            resized.layouts[operand] = resize_layout(problem, &resized, operand, stride_modulus_bytes);
    if (affine_has_quantized_weight(problem))
        resize_quantization_groups(problem, &resized);
    return resized;
}

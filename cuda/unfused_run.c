/* Plans and runs the division of a problem that cuda/unfused.c makes. */
#include "cuda/elementwise/elementwise.h"
#include "cuda/kernel_table.h"
#include "cuda/unfused.h"

#include <stdio.h>
#include <stdlib.h>

/* One block of the output, with the plan and the operands of the whole problem. */
typedef struct {
    const affine_plan *plan;
    const affine_unfused *unfused;
    const affine_operands *operands;
    int64_t row, column, group;
    int64_t row_count, column_count, group_count;
} output_block;

static affine_padding make_padding(const affine_plan *plan, affine_operand operand, const void *source,
                                   const void *destination)
{
    const affine_problem *inner = &plan->inner->problem;
    const affine_extent extent = affine_get_extent(&plan->problem, operand);
    const affine_layout layout = inner->layouts[operand];
    return (affine_padding){{source, (void *)destination, *extent.layout, layout,
                             layout.group_stride ? inner->groups : 1, extent.rows, extent.columns},
                            affine_count_buffer_rows(inner, operand)};
}

static affine_status pack_weight(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_padding padding = make_padding(plan, AFFINE_W, operands->w, operands->packed_w);
    return affine_cuda_pad(device, &padding, 1);
}

static affine_status load_passes(const affine_unfused *unfused, const affine_problem *problem)
{
    if (unfused->has_input_pass)
        AFFINE_TRY(affine_cuda_load_input_pass(problem->x.dtype, unfused->is_fp8));
    if (unfused->has_weight_pass && affine_has_quantized_weight(problem))
        AFFINE_TRY(affine_cuda_load_dequantization());
    else if (unfused->has_weight_pass)
        AFFINE_TRY(affine_cuda_load_conversion(unfused->inner.w.dtype, problem->w.dtype));
    return affine_cuda_load_elementwise(problem);
}

/* Returns the inner problem of the last block of columns or of groups. */
static affine_problem make_last_problem(const affine_unfused *unfused, const affine_problem *problem)
{
    affine_problem last = unfused->inner;
    if (problem->n % unfused->block_columns != 0)
        last.n = last.n / unfused->block_columns * (problem->n % unfused->block_columns);
    if (problem->groups % unfused->block_groups != 0)
        last.groups = problem->groups % unfused->block_groups;
    return last;
}

/* Creates plan->inner, and the plan of the last block after it if that differs. */
static affine_status create_inner_plans(affine_device_state *device, const affine_unfused *unfused,
                                        const affine_kernel *kernel, int variant, affine_plan *plan)
{
    const affine_problem last = make_last_problem(unfused, &plan->problem);
    const int count = last.n != unfused->inner.n || last.groups != unfused->inner.groups ? 2 : 1;
    affine_plan *plans = calloc((size_t)count, sizeof *plans);
    if (!plans)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a plan");
    affine_status status = affine_plan_create(device, kernel, variant, &unfused->inner, &plans[0]);
    if (status == AFFINE_OK && count == 2)
        status = affine_plan_create(device, kernel, variant, &last, &plans[1]);
    if (status != AFFINE_OK) {
        affine_plan_release(&plans[0]);
        free(plans);
        return status;
    }
    plan->inner = plans;
    plan->inner_count = count;
    return AFFINE_OK;
}

affine_status affine_unfused_plan(affine_device_state *device, const affine_unfused *unfused,
                                  const affine_kernel *inner_kernel, int inner_variant, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    AFFINE_TRY(load_passes(unfused, problem));
    AFFINE_TRY(create_inner_plans(device, unfused, inner_kernel, inner_variant, plan));
    *AFFINE_STATE(affine_unfused, plan) = *unfused;
    const affine_plan *first = plan->inner, *last = first + plan->inner_count - 1;
    plan->workspace_bytes =
        unfused->workspace_bytes + (size_t)affine_max((int64_t)first->workspace_bytes, (int64_t)last->workspace_bytes);
    plan->packed_weight_bytes = unfused->packed_weight_bytes;
    plan->pack_weight = unfused->packed_weight_bytes > 0 ? pack_weight : NULL;
    const bool dequantizes = unfused->has_weight_pass && affine_has_quantized_weight(problem);
    plan->input_rounding = first->input_rounding;
    if (unfused->is_fp8) {
        plan->input_rounding =
            (affine_input_rounding){.x_quantization = AFFINE_X_E4M3, .x_group_size = unfused->scale_group_size};
    } else if (affine_is_16_bit(unfused->inner.x.dtype)) {
        plan->input_rounding.w_rounding_count += dequantizes;
        plan->input_rounding.x_rounding_count += affine_has_operand(&problem->norm_weight);
    }
    snprintf(plan->detail, sizeof plan->detail, "%.45s%s", first->detail,
             unfused->is_fp8              ? ", FP8"
             : dequantizes                ? ", dequantized w"
             : unfused->has_epilogue_pass ? ", unfused epilogue"
                                          : "");
    return AFFINE_OK;
}

/* Returns the region at `offset` in the workspace, or `alternative` if the offset is -1. */
static void *get_buffer(const output_block *block, int64_t offset, const void *alternative)
{
    return offset >= 0 ? (char *)block->operands->workspace + offset : (void *)alternative;
}

static affine_status pad_inputs(affine_device_state *device, const output_block *block)
{
    const affine_unfused *unfused = block->unfused;
    affine_padding paddings[AFFINE_OPERAND_COUNT];
    int count = 0;
    for (affine_operand operand = AFFINE_X; operand <= AFFINE_BIAS; operand++)
        if (unfused->offsets[operand] >= 0)
            paddings[count++] = make_padding(block->plan, operand, block->operands->pointers[operand],
                                             get_buffer(block, unfused->offsets[operand], NULL));
    return count > 0 ? affine_cuda_pad(device, paddings, count) : AFFINE_OK;
}

static affine_status run_input_pass(affine_device_state *device, const output_block *block)
{
    const affine_problem *problem = &block->plan->problem;
    const affine_unfused *unfused = block->unfused;
    const affine_operands *operands = block->operands;
    const affine_extent extent = affine_get_extent(problem, AFFINE_X);
    affine_input_pass pass = {
        {affine_get_element_address(operands->x, problem->x.dtype, block->row * problem->x.row_stride),
         get_buffer(block, unfused->offsets[AFFINE_X], NULL), problem->x, unfused->inner.x,
         unfused->inner.x.group_stride ? problem->groups : 1, problem->is_ragged ? block->row_count : extent.rows,
         extent.columns},
        .norm_weight = operands->norm_weight,
        .norm_dtype = problem->norm_weight.dtype,
        .norm_epsilon = operands->norm_epsilon,
        .fp8_scales = get_buffer(block, unfused->row_scales_offset, NULL),
        .fp8_group_size = unfused->scale_group_size,
        .fp8_scales_stride = unfused->inner.m};
    if (unfused->gathers_x) {
        const affine_quantized_matrix matrix = affine_get_quantized_weight(problem, operands->w);
        pass.column_order = affine_get_column_order(&matrix);
    }
    return affine_cuda_run_input_pass(device, &pass);
}

/* The order in which w has the features of a gated problem. */
static affine_gate_layout get_weight_gate_layout(const affine_problem *problem)
{
    if (!problem->gated)
        return AFFINE_GATE_FIRST;
    return affine_has_quantized_weight(problem) && !problem->w_transposed ? AFFINE_GATE_INTERLEAVED
                                                                          : problem->gate_layout;
}

/* Consecutive features of w, and the index of the first among the features of a block. */
typedef struct {
    int64_t start, count, destination;
} feature_range;

static affine_status convert_features(affine_device_state *device, const output_block *block, feature_range range,
                                      void *destination)
{
    const affine_problem *problem = &block->plan->problem;
    const bool transposed = problem->w_transposed;
    const int64_t offset =
        affine_get_offset(&problem->w, block->group, transposed ? 0 : range.start, transposed ? range.start : 0);
    const affine_layout *layout = &block->unfused->inner.w;
    const int64_t rows = transposed ? problem->k : range.count, columns = transposed ? range.count : problem->k;
    void *source = affine_get_element_address(block->operands->w, problem->w.dtype, offset);
    const affine_batch input = {.matrix = {source, problem->w.dtype, rows, columns, problem->w.row_stride},
                                .count = block->group_count,
                                .stride = problem->w.group_stride};
    const affine_batch output = {.matrix = {destination, layout->dtype, rows, columns, layout->row_stride},
                                 .count = block->group_count,
                                 .stride = layout->group_stride};
    return affine_cuda_convert(device, &output, &input);
}

static affine_status dequantize_features(affine_device_state *device, const output_block *block, feature_range range,
                                         void *destination, const affine_operands *block_operands)
{
    const affine_problem *problem = &block->plan->problem;
    const bool transposed = problem->w_transposed;
    affine_quantized_matrix matrix = affine_get_quantized_weight(problem, block->operands->w);
    matrix.data = (char *)matrix.data + block->group * matrix.layout.matrix_bytes;
    float *feature_scales = (float *)block_operands->feature_scales;
    const affine_dequantization dequantization = {
        .matrix = matrix,
        .groups = block->group_count,
        .first_row = transposed ? 0 : range.start,
        .row_count = transposed ? problem->k : range.count,
        .first_column = transposed ? range.start : 0,
        .column_count = transposed ? range.count : problem->k,
        .deinterleaves_rows = transposed ? problem->has_interleaved_k : problem->gated,
        .has_odd_rows_first = problem->has_interleaved_k && problem->gate_layout == AFFINE_GATE_SECOND,
        .applies_order = matrix.quantization.has_order && !block->unfused->gathers_x,
        .is_transposed = transposed,
        .keeps_codes = block->unfused->is_fp8,
        .data = destination,
        .layout = block->unfused->inner.w,
        .feature_scales = feature_scales ? feature_scales + range.destination : NULL,
        .feature_scales_stride = (problem->gated ? 2 : 1) * block->column_count,
        .group_offsets = block_operands->group_offsets,
        .ragged_row_count = block->row_count,
    };
    return affine_cuda_dequantize(device, &dequantization);
}

static affine_status run_weight_pass(affine_device_state *device, const output_block *block,
                                     const affine_operands *block_operands)
{
    const affine_problem *problem = &block->plan->problem;
    const affine_layout *layout = &block->unfused->inner.w;
    const int64_t stride = get_weight_gate_layout(problem) == AFFINE_GATE_INTERLEAVED ? 2 : 1;
    for (int half = 0; half < (problem->gated && stride == 1 ? 2 : 1); half++) {
        const feature_range range = {half * problem->n + stride * block->column, stride * block->column_count,
                                     half * block->column_count};
        void *destination =
            affine_get_element_address(get_buffer(block, block->unfused->offsets[AFFINE_W], NULL), layout->dtype,
                                       range.destination * (problem->w_transposed ? 1 : layout->row_stride));
        AFFINE_TRY(affine_has_quantized_weight(problem)
                       ? dequantize_features(device, block, range, destination, block_operands)
                       : convert_features(device, block, range, destination));
    }
    return AFFINE_OK;
}

/* Returns the operands from the block's first group and row, and from `column`. w is not offset. */
static affine_operands offset_operands(const output_block *block, int64_t column)
{
    const affine_problem *problem = &block->plan->problem;
    const affine_unfused *unfused = block->unfused;
    affine_operands operands = *block->operands;
    for (affine_operand operand = AFFINE_BIAS; operand <= AFFINE_PREACTIVATION; operand++) {
        const affine_layout *layout = &problem->layouts[operand];
        const int64_t row = operand != AFFINE_BIAS || problem->has_matrix_bias ? block->row : 0;
        if (affine_has_operand(layout))
            operands.pointers[operand] = affine_get_element_address(
                operands.pointers[operand], layout->dtype, affine_get_offset(layout, block->group, row, column));
    }
    operands.x = affine_get_element_address(get_buffer(block, unfused->offsets[AFFINE_X], operands.x),
                                            unfused->inner.x.dtype, block->group * unfused->inner.x.group_stride);
    operands.feature_scales = get_buffer(block, unfused->feature_scales_offset, operands.feature_scales);
    operands.row_scales = get_buffer(block, unfused->row_scales_offset, NULL);
    if (problem->is_ragged)
        operands.group_offsets =
            (const int32_t *)get_buffer(block, unfused->group_offsets_offset, operands.group_offsets) + block->group;
    return operands;
}

static affine_status run_inner_plan(affine_device_state *device, const output_block *block, affine_operands operands)
{
    const affine_unfused *unfused = block->unfused;
    const bool is_whole = block->column_count == unfused->block_columns && block->group_count == unfused->block_groups;
    const affine_plan *inner = &block->plan->inner[is_whole ? 0 : 1];
    for (affine_operand operand = AFFINE_W; operand < AFFINE_OPERAND_COUNT; operand++)
        operands.pointers[operand] = affine_has_operand(&inner->problem.layouts[operand])
                                         ? get_buffer(block, unfused->offsets[operand], operands.pointers[operand])
                                         : NULL;
    if (block->plan->pack_weight)
        operands.w = operands.packed_w;
    if (unfused->defers_scales)
        operands.feature_scales = operands.row_scales = NULL;
    operands.workspace = inner->workspace_bytes > 0 ? (char *)operands.workspace + unfused->workspace_bytes : NULL;
    return inner->kernel->run(device, inner, &operands);
}

static affine_status run_epilogue_pass(affine_device_state *device, const output_block *block)
{
    const affine_unfused *unfused = block->unfused;
    affine_operands operands = offset_operands(block, 0);
    if (!unfused->defers_scales)
        operands.feature_scales = operands.row_scales = NULL;
    affine_problem epilogue = block->plan->problem;
    epilogue.m = block->row_count;
    epilogue.groups = block->group_count;
    epilogue.is_scaled &= !unfused->inner.is_scaled;
    if (affine_has_operand(&unfused->inner.bias))
        epilogue.bias = (affine_layout){0};
    const bool is_deinterleaved = affine_has_quantized_weight(&epilogue) && !epilogue.w_transposed;
    const affine_accumulators accumulators = {
        get_buffer(block, unfused->offsets[AFFINE_Y], operands.y), unfused->inner.y,
        is_deinterleaved ? AFFINE_GATE_FIRST : epilogue.gate_layout, block->column, block->column_count};
    return affine_cuda_apply_epilogue(device, &epilogue, &operands, accumulators);
}

static affine_status run_block(affine_device_state *device, const output_block *block)
{
    const affine_operands operands = offset_operands(block, block->column);
    if (block->unfused->has_weight_pass)
        AFFINE_TRY(run_weight_pass(device, block, &operands));
    const affine_status status = run_inner_plan(device, block, operands);
    if (status == AFFINE_ERROR_UNSUPPORTED && block->row + block->column + block->group > 0 &&
        block->operands->residual == block->operands->y)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "a block of w failed after the residual was overwritten: %s",
                           affine_last_error());
    AFFINE_TRY(status);
    return block->unfused->has_epilogue_pass ? run_epilogue_pass(device, block) : AFFINE_OK;
}

/* Runs every block of the rows of `block`. */
static affine_status run_rows(affine_device_state *device, output_block block)
{
    const affine_problem *problem = &block.plan->problem;
    const affine_unfused *unfused = block.unfused;
    if (unfused->group_offsets_offset >= 0)
        AFFINE_TRY(affine_cuda_rebase_offsets(device, problem, block.operands,
                                              get_buffer(&block, unfused->group_offsets_offset, NULL),
                                              (affine_row_range){block.row, block.row + block.row_count}));
    if (unfused->has_input_pass)
        AFFINE_TRY(run_input_pass(device, &block));
    else if (!unfused->has_weight_pass)
        AFFINE_TRY(pad_inputs(device, &block));
    for (block.group = 0; block.group < problem->groups; block.group += unfused->block_groups) {
        block.group_count = affine_min(unfused->block_groups, problem->groups - block.group);
        for (block.column = 0; block.column < problem->n; block.column += unfused->block_columns) {
            block.column_count = affine_min(unfused->block_columns, problem->n - block.column);
            AFFINE_TRY(run_block(device, &block));
        }
    }
    return AFFINE_OK;
}

affine_status affine_unfused_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    output_block block = {plan, AFFINE_STATE(const affine_unfused, plan), .operands = operands};
    for (; block.row < plan->problem.m; block.row += block.unfused->block_rows) {
        block.row_count = affine_min(block.unfused->block_rows, plan->problem.m - block.row);
        AFFINE_TRY(run_rows(device, block));
    }
    return AFFINE_OK;
}

/* The division of a problem between the passes and the inner kernel. */
#include "cuda/unfused.h"

enum { VECTOR_LENGTH = 8, SECTOR_LENGTH = 16 }; /* in 16-bit elements */

/* About half of the workspace limit. A block is as large as this allows, because each ends in a partial wave. */
enum { DEFAULT_BLOCK_BYTES = 128 << 20 };
/* Blocks of columns start at a multiple of a GEMM's tile, or for a very large K at a multiple of a quantized block. */
enum { PREFERRED_COLUMN_MULTIPLE = 256, MIN_COLUMN_MULTIPLE = AFFINE_BLOCK_COLUMNS };

affine_unfused affine_make_unfused(const affine_problem *problem)
{
    affine_unfused unfused = {.inner = *problem,
                              .block_rows = problem->m,
                              .block_columns = problem->n,
                              .block_groups = problem->groups,
                              .feature_scales_offset = -1,
                              .row_scales_offset = -1,
                              .group_offsets_offset = -1};
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        unfused.offsets[operand] = -1;
    return unfused;
}

void affine_unfuse_epilogue(affine_unfused *unfused, bool keep_bias)
{
    affine_problem *inner = &unfused->inner;
    inner->n = affine_get_weight_rows(inner);
    inner->gated = false;
    inner->gate_layout = AFFINE_GATE_FIRST;
    inner->activation = AFFINE_ACTIVATION_NONE;
    inner->residual = inner->preactivation = (affine_layout){0};
    if (!keep_bias) {
        inner->bias = (affine_layout){0};
        inner->is_scaled = inner->has_matrix_bias = false;
    }
    unfused->has_epilogue_pass = true;
}

/* Those of w are rounded up even if the inner kernel does not need it, so that every kernel can share a frozen layer's
 * copy. */
int64_t affine_count_buffer_rows(const affine_problem *inner, affine_operand operand)
{
    const int64_t rows = affine_get_extent(inner, operand).rows;
    return operand == AFFINE_W && !inner->w_transposed ? affine_round_up(rows, VECTOR_LENGTH) : rows;
}

/* Returns the offset of a new region of the workspace. */
static int64_t reserve_bytes(affine_unfused *unfused, int64_t bytes)
{
    const int64_t offset = (int64_t)unfused->workspace_bytes;
    unfused->workspace_bytes += (size_t)affine_round_up(bytes, AFFINE_MAX_ALIGNMENT);
    return offset;
}

/* Gives the inner problem's operand a buffer of its own, with rows that start on whole sectors. */
static void reserve_buffer(affine_unfused *unfused, affine_operand operand, affine_dtype dtype, int64_t group_count)
{
    affine_problem *inner = &unfused->inner;
    const int64_t row_stride = affine_round_up(affine_get_extent(inner, operand).columns, SECTOR_LENGTH);
    const int64_t group_stride = affine_count_buffer_rows(inner, operand) * row_stride;
    const int64_t bytes = affine_get_size_bytes(dtype, group_count * group_stride);
    inner->layouts[operand] =
        (affine_layout){row_stride, group_count > 1 ? group_stride : 0, AFFINE_MAX_ALIGNMENT, dtype};
    if (operand == AFFINE_W && inner->w_frozen)
        unfused->packed_weight_bytes = (size_t)bytes;
    else
        unfused->offsets[operand] = reserve_bytes(unfused, bytes);
}

/* The number of matrices that an input has. */
static int64_t count_matrices(const affine_problem *problem, affine_operand operand)
{
    return operand == AFFINE_X && problem->x.group_stride == 0 ? 1 : problem->groups;
}

void affine_pad_inputs(affine_unfused *unfused, bool pad_sizes)
{
    const affine_problem unpadded = unfused->inner;
    affine_problem *inner = &unfused->inner;
    if (pad_sizes) {
        int64_t *contiguous_in_x = inner->x_transposed ? &inner->m : &inner->k;
        *contiguous_in_x = affine_round_up(*contiguous_in_x, VECTOR_LENGTH);
        inner->n = affine_round_up(inner->n, VECTOR_LENGTH);
    }
    for (affine_operand operand = AFFINE_X; operand <= (pad_sizes ? AFFINE_BIAS : AFFINE_W); operand++) {
        const affine_extent original = affine_get_extent(&unpadded, operand),
                            padded = affine_get_extent(inner, operand);
        if (affine_has_operand(original.layout) && (!affine_has_aligned_rows(original.layout, 16) ||
                                                    original.rows != padded.rows || original.columns != padded.columns))
            reserve_buffer(unfused, operand, original.layout->dtype, count_matrices(&unpadded, operand));
    }
}

void affine_stage_output(affine_unfused *unfused, affine_dtype dtype)
{
    reserve_buffer(unfused, AFFINE_Y, dtype, unfused->inner.is_ragged ? 1 : unfused->inner.groups);
}

/* Returns the size of near-equal blocks of `length`: a multiple of `multiple`, and at most `max_size` if that is one.
 */
static int64_t select_block_size(int64_t length, int64_t max_size, int64_t multiple)
{
    if (length <= max_size)
        return length;
    const int64_t block_count = affine_ceil_div(length, affine_max(max_size / multiple, 1) * multiple);
    return affine_min(affine_round_up(affine_ceil_div(length, block_count), multiple), length);
}

/* Sizes the blocks of a weight pass. The sums are counted in any case, because the inner kernel may stage them. */
static void select_weight_blocks(affine_unfused *unfused, int64_t block_bytes)
{
    /* More rows are divided by the planner. The division of a batch-invariant problem must not depend on m. */
    enum { MAX_ROWS = 8192, BATCH_INVARIANT_ROWS = 2048 };
    affine_problem *inner = &unfused->inner;
    const int64_t rows = inner->is_batch_invariant ? BATCH_INVARIANT_ROWS : affine_min(inner->m, MAX_ROWS);
    const int64_t halves = inner->gated ? 2 : 1, copies = inner->x.dtype == AFFINE_F32 ? 2 : 1; /* 3xFP16 splits w */
    const int64_t weight_bytes = halves * copies * affine_get_size_bytes(inner->x.dtype, inner->k + SECTOR_LENGTH);
    const int64_t column_bytes = weight_bytes + halves * affine_get_size_bytes(AFFINE_F32, rows);
    const int64_t max_columns = block_bytes / column_bytes;
    const int64_t max_groups =
        block_bytes / (inner->is_ragged ? weight_bytes : column_bytes) / affine_round_up(inner->n, SECTOR_LENGTH);
    unfused->block_columns =
        select_block_size(inner->n, max_columns,
                          max_columns < PREFERRED_COLUMN_MULTIPLE ? MIN_COLUMN_MULTIPLE : PREFERRED_COLUMN_MULTIPLE);
    unfused->block_groups = unfused->block_columns < inner->n ? 1 : select_block_size(inner->groups, max_groups, 1);
    for (affine_operand operand = AFFINE_BIAS; operand <= AFFINE_PREACTIVATION; operand++)
        if (unfused->block_columns < inner->n)
            inner->layouts[operand].alignment =
                (int32_t)affine_min(inner->layouts[operand].alignment, MIN_COLUMN_MULTIPLE);
    inner->n = unfused->block_columns;
    inner->groups = unfused->block_groups;
}

/* The planner cannot divide the rows of a ragged problem. Every block has block_rows rows of x in the workspace, so
 * that the last needs no plan of its own. */
static void select_ragged_row_blocks(affine_unfused *unfused, int64_t max_bytes)
{
    affine_problem *inner = &unfused->inner;
    const int64_t row_bytes =
        affine_get_size_bytes(inner->x.dtype, inner->k + SECTOR_LENGTH) +
        affine_get_size_bytes(affine_get_accumulator_dtype(inner->x.dtype), inner->n + SECTOR_LENGTH) *
            unfused->has_epilogue_pass;
    unfused->block_rows = select_block_size(inner->m, max_bytes / row_bytes, 128);
    unfused->has_input_pass |= unfused->block_rows < inner->m;
    inner->m = unfused->block_rows;
}

/* Decides the passes over x and w, and gives the inner problem their dtype. */
static void unfuse_inputs(affine_unfused *unfused, const affine_problem *problem, bool keeps_quantized_weight)
{
    affine_problem *inner = &unfused->inner;
    const bool is_quantized = affine_has_quantized_weight(problem);
    const affine_dtype dtype =
        problem->x.dtype == problem->w.dtype ? problem->x.dtype : affine_get_accumulator_dtype(problem->x.dtype);
    const bool must_align = affine_is_16_bit(dtype) && (problem->is_ragged || keeps_quantized_weight);
    unfused->gathers_x = problem->w_quantization.has_order && !problem->w_transposed && problem->groups == 1;
    unfused->has_input_pass = affine_has_operand(&problem->norm_weight) || unfused->gathers_x ||
                              problem->x.dtype != dtype || (must_align && !affine_has_aligned_rows(&problem->x, 16));
    unfused->has_weight_pass =
        is_quantized ? !keeps_quantized_weight
                     : problem->w.dtype != dtype || (must_align && !affine_has_aligned_rows(&problem->w, 16));
    inner->x.dtype = inner->w.dtype = dtype;
    inner->norm_weight = (affine_layout){0};
    inner->w_quantization.has_order &= !unfused->gathers_x;
    if (is_quantized && unfused->has_weight_pass) {
        inner->w_quantization = (affine_quantization){0};
        inner->has_interleaved_k = inner->quantize_activations = false;
        if (!problem->w_transposed || !problem->gated)
            inner->gate_layout = AFFINE_GATE_FIRST;
    }
}

static bool needs_epilogue_pass(const affine_unfused *unfused, const affine_problem *problem, unsigned capabilities)
{
    const affine_problem *inner = &unfused->inner;
    /* The two halves of a block's bias and preactivation are not adjacent, or not in the order of its weights. */
    const bool reorders_features = inner->gated &&
                                   (affine_has_operand(&inner->bias) || affine_has_operand(&inner->preactivation)) &&
                                   (inner->n != problem->n || inner->gate_layout != problem->gate_layout);
    return (affine_get_required_capabilities(inner) & AFFINE_CAPABILITIES_UNFUSED & ~capabilities) != 0 ||
           (inner->gated && inner->w_transposed) || reorders_features;
}

static void reserve_pass_buffers(affine_unfused *unfused, const affine_problem *problem)
{
    affine_problem *inner = &unfused->inner;
    if (affine_has_passes(unfused) && !affine_has_quantized_weight(inner))
        inner->w_frozen = false; /* Only the outermost plan can have a packed copy. */
    if (unfused->has_input_pass)
        reserve_buffer(unfused, AFFINE_X, inner->x.dtype, count_matrices(problem, AFFINE_X));
    if (unfused->has_weight_pass)
        reserve_buffer(unfused, AFFINE_W, inner->x.dtype, inner->groups);
    if (unfused->has_epilogue_pass)
        affine_stage_output(unfused, affine_get_accumulator_dtype(inner->x.dtype));
}

static int64_t reserve_scales(affine_unfused *unfused, int64_t count)
{
    return reserve_bytes(unfused, affine_get_size_bytes(AFFINE_F32, count));
}

affine_unfused affine_unfuse_features_in_blocks(const affine_problem *problem, affine_fused_features fused,
                                                int64_t block_bytes)
{
    affine_unfused unfused = affine_make_unfused(problem);
    affine_problem *inner = &unfused.inner;
    if (problem->k == 0)
        return unfused;
    unfuse_inputs(&unfused, problem, fused.capabilities & AFFINE_CAPABILITY_QUANTIZED);
    if (unfused.has_weight_pass)
        select_weight_blocks(&unfused, block_bytes);
    const bool has_feature_scales =
        unfused.has_weight_pass && affine_has_quantized_weight(problem) && inner->x.dtype == AFFINE_F16;
    if (needs_epilogue_pass(&unfused, problem, fused.capabilities) ||
        (has_feature_scales && !fused.applies_feature_scales))
        affine_unfuse_epilogue(&unfused, false);
    if (problem->is_ragged && (unfused.has_input_pass || unfused.has_epilogue_pass))
        select_ragged_row_blocks(&unfused, block_bytes / 4 * 3);
    reserve_pass_buffers(&unfused, problem);
    if (has_feature_scales)
        unfused.feature_scales_offset = reserve_scales(&unfused, inner->groups * affine_get_weight_rows(inner));
    unfused.defers_scales = unfused.has_epilogue_pass;
    if (unfused.block_rows < problem->m)
        unfused.group_offsets_offset = reserve_bytes(&unfused, (problem->groups + 1) * (int64_t)sizeof(int32_t));
    return unfused;
}

affine_unfused affine_unfuse_features(const affine_problem *problem, affine_fused_features fused)
{
    return affine_unfuse_features_in_blocks(problem, fused, DEFAULT_BLOCK_BYTES);
}

affine_unfused affine_unfuse_fp8(const affine_problem *problem, affine_fp8_division division)
{
    affine_unfused unfused = affine_make_unfused(problem);
    affine_problem *inner = &unfused.inner;
    unfuse_inputs(&unfused, problem, false);
    select_weight_blocks(&unfused, DEFAULT_BLOCK_BYTES);
    unfused.is_fp8 = unfused.has_input_pass = true;
    unfused.scale_group_size = division.scale_group_size;
    unfused.defers_scales = !division.inner_applies_scales;
    inner->m = affine_round_up(problem->m, division.row_multiple);
    inner->allow_tf32 = false;
    if (unfused.defers_scales || !division.inner_applies_epilogue || inner->m != problem->m)
        affine_unfuse_epilogue(&unfused, false);
    reserve_pass_buffers(&unfused, problem);
    const int64_t scale_count = division.scale_group_size ? affine_ceil_div(problem->k, division.scale_group_size) : 1;
    unfused.feature_scales_offset = reserve_scales(&unfused, scale_count * affine_get_weight_rows(inner));
    unfused.row_scales_offset = reserve_scales(&unfused, scale_count * inner->m);
    return unfused;
}

bool affine_unfused_supports(const affine_problem *problem, const affine_device_properties *properties,
                             affine_fused_features fused,
                             bool (*supports_fused)(const affine_problem *, const affine_device_properties *))
{
    const affine_unfused unfused = affine_unfuse_features(problem, fused);
    return (affine_get_required_capabilities(&unfused.inner) & ~fused.capabilities) == 0 &&
           supports_fused(&unfused.inner, properties);
}

#include "core/problem.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef enum { DIMENSION_ONE, DIMENSION_M, DIMENSION_N, DIMENSION_K, DIMENSION_WEIGHT_ROWS } dimension;

static const struct {
    const char *name;
    dimension rows, columns; /* unless transposed */
    bool is_output;
} operand_descriptors[AFFINE_OPERAND_COUNT] = {
    [AFFINE_X] = {"x", DIMENSION_M, DIMENSION_K, false},
    [AFFINE_W] = {"w", DIMENSION_WEIGHT_ROWS, DIMENSION_K, false},
    [AFFINE_BIAS] = {"bias", DIMENSION_ONE, DIMENSION_WEIGHT_ROWS, false},
    [AFFINE_RESIDUAL] = {"residual", DIMENSION_M, DIMENSION_N, false},
    [AFFINE_Y] = {"y", DIMENSION_M, DIMENSION_N, true},
    [AFFINE_PREACTIVATION] = {"preactivation", DIMENSION_M, DIMENSION_WEIGHT_ROWS, true},
    [AFFINE_NORM_WEIGHT] = {"norm weight", DIMENSION_ONE, DIMENSION_K, false},
};

affine_extent affine_get_extent(const affine_problem *problem, affine_operand operand)
{
    const int64_t sizes[] = {1, problem->m, problem->n, problem->k, affine_get_weight_rows(problem)};
    const bool is_matrix_bias = operand == AFFINE_BIAS && problem->has_matrix_bias;
    const int64_t rows = is_matrix_bias ? problem->m : sizes[operand_descriptors[operand].rows],
                  columns = sizes[operand_descriptors[operand].columns];
    const bool transposed = operand == AFFINE_X ? problem->x_transposed : operand == AFFINE_W && problem->w_transposed;
    return (affine_extent){operand_descriptors[operand].name, &problem->layouts[operand], transposed ? columns : rows,
                           transposed ? rows : columns, operand_descriptors[operand].is_output};
}

bool affine_is_per_group(const affine_problem *problem, affine_operand operand)
{
    const bool is_parameter = operand == AFFINE_W || (operand == AFFINE_BIAS && !problem->has_matrix_bias);
    return problem->groups > 1 && operand != AFFINE_NORM_WEIGHT && (is_parameter || !problem->is_ragged);
}

__attribute__((format(printf, 2, 3))) static void append_text(affine_problem_text *description, const char *format, ...)
{
    const size_t length = strlen(description->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(description->text + length, sizeof description->text - length, format, arguments);
    va_end(arguments);
}

/* Appends nothing for a contiguous, fully aligned operand of the usual dtype. */
static void append_layout(affine_problem_text *description, const affine_problem *problem, affine_operand operand)
{
    const affine_extent extent = affine_get_extent(problem, operand);
    const affine_layout *layout = extent.layout;
    if (!affine_has_operand(layout))
        return;
    if (operand != AFFINE_Y && layout->dtype != (operand == AFFINE_RESIDUAL ? problem->y : problem->x).dtype)
        append_text(description, ", %s %s", extent.name, affine_dtype_name(layout->dtype));
    if (layout->row_stride != extent.columns)
        append_text(description, ", %s stride %" PRId64, extent.name, layout->row_stride);
    if (affine_is_per_group(problem, operand) && layout->group_stride != extent.rows * layout->row_stride)
        append_text(description, ", %s%s stride %" PRId64, extent.name, extent.rows > 1 ? " group" : "",
                    layout->group_stride);
    if (layout->alignment != AFFINE_MAX_ALIGNMENT)
        append_text(description, ", %s aligned to %d", extent.name, layout->alignment);
}

static void append_quantization(affine_problem_text *description, affine_quantization quantization)
{
    static const char *const format_names[] = {
        [AFFINE_WEIGHT_INT8] = "int8", [AFFINE_WEIGHT_INT4] = "int4",       [AFFINE_WEIGHT_INT5] = "int5",
        [AFFINE_WEIGHT_INT6] = "int6", [AFFINE_WEIGHT_FP8] = "fp8",         [AFFINE_WEIGHT_FP4] = "fp4",
        [AFFINE_WEIGHT_NF4] = "nf4",   [AFFINE_WEIGHT_BNB_FP4] = "bnb_fp4", [AFFINE_WEIGHT_IQ4_NL] = "iq4_nl"};
    static const char *const scale_names[] = {[AFFINE_SCALE_F32] = "f32",
                                              [AFFINE_SCALE_F16] = "f16",
                                              [AFFINE_SCALE_BF16] = "bf16",
                                              [AFFINE_SCALE_E4M3] = "e4m3",
                                              [AFFINE_SCALE_I8] = "i8"};
    append_text(description, ", w %s with one %s scale per %" PRId32, format_names[quantization.format],
                scale_names[quantization.scale_type], quantization.group_size);
    if (quantization.zero_point != 0)
        append_text(description, ", zero point %d", quantization.zero_point);
    append_text(description, "%s%s%s", quantization.has_zero_points ? ", zero points" : "",
                quantization.has_offsets ? ", offsets" : "", quantization.has_order ? ", column order" : "");
}

static void append_features(affine_problem_text *description, const affine_problem *problem)
{
    const struct {
        bool is_present;
        const char *name;
    } features[] = {
        {problem->activation != AFFINE_ACTIVATION_NONE, affine_activation_name(problem->activation)},
        {problem->gated, "gated"},
        {problem->has_interleaved_k, "k interleaved"},
        {problem->gate_layout == AFFINE_GATE_SECOND, "gate second"},
        {problem->gate_layout == AFFINE_GATE_INTERLEAVED, "gate interleaved"},
        {affine_has_operand(&problem->norm_weight), "norm"},
        {problem->is_scaled, "scaled"},
        {affine_has_operand(&problem->bias), problem->has_matrix_bias ? "matrix bias" : "bias"},
        {affine_has_operand(&problem->residual), "residual"},
        {affine_has_operand(&problem->preactivation), "preactivation"},
        {problem->x_transposed, "x transposed"},
        {problem->w_transposed, "w transposed"},
        {problem->allow_tf32, "tf32"},
        {problem->w_frozen, "frozen"},
        {problem->is_ragged, "ragged"},
        {problem->is_batch_invariant, "batch invariant"},
        {problem->quantize_activations, "quantized activations"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(features); i++)
        if (features[i].is_present)
            append_text(description, ", %s", features[i].name);
}

/* Tuning files store these strings, so a new feature must leave those of the problems without it unchanged. */
affine_problem_text affine_format_problem(const affine_problem *problem)
{
    affine_problem_text description = {""};
    if (problem->groups > 1)
        append_text(&description, "%" PRId64 " groups of ", problem->groups);
    append_text(&description, "%" PRId64 " x %" PRId64 " -> %" PRId64 " %s", problem->m, problem->k, problem->n,
                affine_dtype_name(problem->x.dtype));
    if (problem->y.dtype != problem->x.dtype)
        append_text(&description, " to %s", affine_dtype_name(problem->y.dtype));
    if (affine_has_quantized_weight(problem))
        append_quantization(&description, problem->w_quantization);
    append_features(&description, problem);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        append_layout(&description, problem, operand);
    return description;
}

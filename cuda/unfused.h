/* Runs a problem on a kernel that cannot take it as it is, as
 *
 *     [input pass] -> for each block of w: [weight pass] -> the inner plan -> [epilogue pass]
 *
 * Every feature works this way on every GEMM kernel. Fusing it into a kernel is an optimization. */
#ifndef AFFINE_CUDA_UNFUSED_H
#define AFFINE_CUDA_UNFUSED_H

#include "cuda/runtime.h"

AFFINE_BEGIN_C

enum {
    /* What the passes add to the capabilities of a kernel. */
    AFFINE_CAPABILITIES_UNFUSED = AFFINE_CAPABILITY_QUANTIZED | AFFINE_CAPABILITY_SCALE |
                                  AFFINE_CAPABILITY_GATE_LAYOUTS | AFFINE_CAPABILITY_NORM |
                                  AFFINE_CAPABILITY_MATRIX_BIAS | AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE |
                                  AFFINE_CAPABILITY_MIXED_DTYPES,
};

/* What a kernel computes without the passes. */
typedef struct {
    unsigned capabilities;
    bool applies_feature_scales; /* of affine_operands */
} affine_fused_features;

/* The division of a problem between the passes and the inner kernel. The functions that make one are pure. */
typedef struct {
    affine_problem inner;                            /* of a whole block */
    int64_t block_rows, block_columns, block_groups; /* of y; only a ragged problem has several blocks of rows */
    /* In the workspace, of the inner problem's operands; -1 for one that is not there. */
    int64_t offsets[AFFINE_OPERAND_COUNT], feature_scales_offset, row_scales_offset, group_offsets_offset;
    size_t workspace_bytes;     /* of those operands */
    size_t packed_weight_bytes; /* above 0 if w is frozen and needs padding, which is then done once */
    bool has_input_pass, has_weight_pass, has_epilogue_pass; /* any other input in the workspace is padded */
    bool gathers_x;     /* the input pass puts the columns of x in w's stored order */
    bool defers_scales; /* the epilogue pass applies the feature scales and the row scales */
    /* x and w are E4M3 codes in the workspace, where their layouts count bytes. */
    bool is_fp8;
    int scale_group_size; /* the columns of x and w that then share a scale; 0 is a row */
} affine_unfused;

/* Leaves the inner kernel only the `fused` features. */
affine_unfused affine_unfuse_features(const affine_problem *problem, affine_fused_features fused);
/* The same, with at most about `block_bytes` of workspace for a block of w and its sums. */
affine_unfused affine_unfuse_features_in_blocks(const affine_problem *problem, affine_fused_features fused,
                                                int64_t block_bytes);

typedef struct {
    int scale_group_size;
    int row_multiple; /* of the inner problem's m */
    bool inner_applies_scales, inner_applies_epilogue;
} affine_fp8_division;

/* Quantizes x, for an inner kernel that multiplies it by the codes of one FP8 matrix. */
affine_unfused affine_unfuse_fp8(const affine_problem *problem, affine_fp8_division division);

/* For other divisions, start with affine_make_unfused, whose inner problem is the problem itself, and apply the next
 * three functions in order. */
affine_unfused affine_make_unfused(const affine_problem *problem);
/* Moves the epilogue to a pass of its own, except the scale and the bias if `keep_bias`. */
void affine_unfuse_epilogue(affine_unfused *unfused, bool keep_bias);
/* Gives the 16-bit x and w 16-byte aligned rows. `pad_sizes` also rounds up each contiguous dimension to 16 bytes with
 * zeros, and aligns the bias. */
void affine_pad_inputs(affine_unfused *unfused, bool pad_sizes);
/* Has the inner kernel write to the workspace in `dtype`, rather than to y. Requires an epilogue pass. */
void affine_stage_output(affine_unfused *unfused, affine_dtype dtype);

static inline bool affine_has_passes(const affine_unfused *unfused)
{
    return unfused->has_input_pass || unfused->has_weight_pass || unfused->has_epilogue_pass;
}

/* Returns the rows that a buffer in the workspace has for each group of the inner problem's operand. */
int64_t affine_count_buffer_rows(const affine_problem *inner, affine_operand operand);

/* affine_kernel.supports, for a kernel that has the `fused` features within the limits of `supports_fused`. */
bool affine_unfused_supports(const affine_problem *problem, const affine_device_properties *properties,
                             affine_fused_features fused,
                             bool (*supports_fused)(const affine_problem *, const affine_device_properties *));
/* Completes `plan` with inner plans of this kernel and variant. */
affine_status affine_unfused_plan(affine_device_state *device, const affine_unfused *unfused,
                                  const affine_kernel *inner_kernel, int inner_variant, affine_plan *plan);
/* affine_kernel.run for such a plan. */
affine_status affine_unfused_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);

AFFINE_END_C
#endif

/* The memory-bound kernels that run before or after a GEMM. */
#ifndef AFFINE_CUDA_ELEMENTWISE_ELEMENTWISE_H
#define AFFINE_CUDA_ELEMENTWISE_ELEMENTWISE_H

#include "cuda/runtime.h"

AFFINE_BEGIN_C

/* The sums of `column_count` of a problem's output columns: m rows per group, of twice that many features if gated. */
typedef struct {
    const void *data; /* NULL if they are all zero */
    affine_layout layout;
    affine_gate_layout gate_layout;
    int64_t first_column, column_count;
} affine_accumulators;

/* Applies the problem's epilogue to `accumulators`, after any feature scales and row scales of `operands`, which are
 * indexed like them. They may alias y if the problem is not gated and they have y's layout. */
affine_status affine_cuda_apply_epilogue(affine_device_state *device, const affine_problem *problem,
                                         const affine_operands *operands, affine_accumulators accumulators);

/* A copy of each group of a matrix. */
typedef struct {
    const void *source;
    void *destination;
    affine_layout source_layout, destination_layout;
    int64_t groups, rows, columns;
} affine_matrix_copy;

/* A copy to rows whose stride is a multiple of 16 bytes. It zero-fills the rest of each row, and the rows from
 * `copy.rows` to `padded_rows`. */
typedef struct {
    affine_matrix_copy copy;
    int64_t padded_rows;
} affine_padding;

/* Runs up to three padding copies in one launch. Their dtypes have 16 bits. */
affine_status affine_cuda_pad(affine_device_state *device, const affine_padding *paddings, int count);

/* Clamps the problem's group offsets to `rows`, and subtracts rows.start. */
affine_status affine_cuda_rebase_offsets(affine_device_state *device, const affine_problem *problem,
                                         const affine_operands *operands, int32_t *destination, affine_row_range rows);

/* A converting copy of x with optional steps. */
typedef struct {
    affine_matrix_copy copy;
    const void *norm_weight; /* RMSNorm */
    affine_dtype norm_dtype;
    double norm_epsilon;
    const int32_t *column_order; /* the source column of each destination column */
    /* If there are scales, the destination is E4M3, and its layout counts bytes. There is one group. */
    float *fp8_scales;  /* [column / fp8_group_size][row] */
    int fp8_group_size; /* 0 for a scale per row, or 128 */
    int64_t fp8_scales_stride;
} affine_input_pass;

affine_status affine_cuda_run_input_pass(affine_device_state *device, const affine_input_pass *pass);

/* Dequantizes a block of each of `groups` consecutive matrices, to `data`. */
typedef struct {
    affine_quantized_matrix matrix;
    int64_t groups;
    int64_t first_row, row_count; /* first_row is a multiple of AFFINE_TILE_ROWS */
    int64_t first_column, column_count;
    bool deinterleaves_rows; /* the result has the even rows in one half, and the odd rows in the other */
    bool has_odd_rows_first;
    bool applies_order; /* otherwise, columns stay in their stored order */
    bool is_transposed; /* the GEMM's features are the columns */
    /* Copies the codes of one FP8 matrix, for a layout that counts bytes. feature_scales gets the scales, as
     * [column / group_size][row]. The column count is a multiple of 8, and so is a smaller group size. */
    bool keeps_codes;
    void *data;
    affine_layout layout;
    /* Optional. Receives a power of two for each feature of the result, by which its weights are divided. */
    float *feature_scales;
    int64_t feature_scales_stride; /* between the rows of that array, or between groups */
    /* Optional. The weights of a group that owns none of `ragged_row_count` rows are not read. */
    const int32_t *group_offsets;
    int64_t ragged_row_count;
} affine_dequantization;

affine_status affine_cuda_dequantize(affine_device_state *device, const affine_dequantization *dequantization);

/* These load the kernels of the functions above, and of affine_cuda_convert. Call them when planning. */
affine_status affine_cuda_load_elementwise(const affine_problem *problem);
affine_status affine_cuda_load_conversion(affine_dtype destination, affine_dtype source);
affine_status affine_cuda_load_input_pass(affine_dtype dtype, bool is_fp8);
affine_status affine_cuda_load_dequantization(void);

AFFINE_END_C
#endif

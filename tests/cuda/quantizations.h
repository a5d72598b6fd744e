/* Quantized weights for the tests of the GEMM kernels. */
#ifndef AFFINE_TESTS_CUDA_QUANTIZATIONS_H
#define AFFINE_TESTS_CUDA_QUANTIZATIONS_H

#include "support/test.h"

#include <math.h>

/* Every code type and scale type, and each way in which groups can lie in blocks and pipeline stages. */
static const affine_quantization test_quantizations[] = {
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 128, .zero_point = 8},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_BF16, 64, .has_zero_points = true, .has_order = true},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_I8, 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F16, 32, .has_offsets = true},
    {AFFINE_WEIGHT_INT6, AFFINE_SCALE_I8, 16, .zero_point = 32},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F32, 0, .has_zero_points = true},
    {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F16, 7, .has_zero_points = true, .has_order = true},
    {AFFINE_WEIGHT_FP8, AFFINE_SCALE_F32, .group_size = 256},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_E4M3, .group_size = 16},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_BF16, .group_size = 32},
    {AFFINE_WEIGHT_NF4, AFFINE_SCALE_F32, .group_size = 64},
    {AFFINE_WEIGHT_BNB_FP4, AFFINE_SCALE_F32, .group_size = 96},
    {AFFINE_WEIGHT_IQ4_NL, AFFINE_SCALE_I8, .group_size = 32},
};

/* Those whose weights can be far outside f16's range: MXFP4, NVFP4, and integers with f32 scales. */
static const affine_quantization test_wide_quantizations[] = {
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_BF16, .group_size = 32},
    {AFFINE_WEIGHT_FP4, AFFINE_SCALE_E4M3, .group_size = 16},
    {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F32, 64, .zero_point = 8, .has_order = true},
};

/* Multiplies the weights of each row, or of each group, by a power of two from 2^-60 to 2^60. */
static inline void spread_scales(const affine_quantized_matrix *matrix, bool is_per_group)
{
    affine_quantized_row row;
    assert_ok(affine_quantized_row_create(matrix, &row));
    for (int64_t index = 0; index < matrix->rows; index++) {
        affine_unpack_row(matrix, index, &row);
        if (matrix->quantization.scale_type == AFFINE_SCALE_E4M3)
            row.row_scale = ldexpf(row.row_scale, is_per_group ? -60 : (int)(index % 5 - 2) * 30);
        else
            for (int64_t group = 0; group < matrix->layout.group_count; group++)
                row.scales[group] = ldexpf(row.scales[group], (int)((is_per_group ? group : index) % 5 - 2) * 30);
        affine_pack_row(matrix, index, &row);
    }
    affine_quantized_row_destroy(&row);
}

static inline void spread_row_scales(const affine_quantized_matrix *matrix)
{
    spread_scales(matrix, false);
}

static inline void spread_group_scales(const affine_quantized_matrix *matrix)
{
    spread_scales(matrix, true);
}

#endif

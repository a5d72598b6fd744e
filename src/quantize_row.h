/* Chooses the scales, zero points and codes of one row of weights. */
#ifndef AFFINE_QUANTIZE_ROW_H
#define AFFINE_QUANTIZE_ROW_H

#include "core/quantized.h"

/* Returns how affine_quantize_row quantizes to INT8, INT4 or FP8. */
affine_quantization affine_make_quantization(affine_weight_format format, affine_dtype scale_dtype, int32_t group_size);

/* `weights` must be finite. Every scale is a normal number of its type, and every dequantized weight is finite in
 * `dtype`. Returns false if a scale had to be raised to the smallest normal number. */
bool affine_quantize_row(const affine_quantized_matrix *matrix, affine_dtype dtype, const float *weights,
                         affine_quantized_row *row);

#endif

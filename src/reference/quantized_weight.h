/* The reference implementation's decoder of quantized weights. */
#ifndef AFFINE_REFERENCE_QUANTIZED_WEIGHT_H
#define AFFINE_REFERENCE_QUANTIZED_WEIGHT_H

#include "core/quantized.h"

typedef struct {
    double value;
    double rounded_magnitude;  /* |scale (code - zero)| + |offset|: bounds each intermediate of the dequantization */
    double expanded_magnitude; /* |scale| (|code| + zero) + |offset|: the terms that a kernel may sum separately */
} affine_reference_weight;

/* Decodes one weight in f64 from host memory, sharing no code with affine_unpack_row. `index` is in stored order. */
affine_reference_weight affine_load_quantized_weight(const affine_quantized_matrix *matrix, int64_t row, int64_t index);

#endif

/* Layers of every structure, and a check of their passes against the functional API in f64. */
#ifndef AFFINE_TESTS_API_LAYER_CASES_H
#define AFFINE_TESTS_API_LAYER_CASES_H

#include "linear.h"
#include "support/test.h"

enum { CASE_IN_FEATURES = 72, CASE_SEGMENT_ROWS = 20 };

typedef struct {
    int segment_count; /* 0 for a dense weight of two segments' rows */
    affine_weight_format formats[3];
    bool gated;
    affine_gate_layout gate_layout;
    int64_t group_count;
} layer_case;

/* Each segment is a module, named "a", "b" and "c". The layer has a bias and SiLU. */
affine_linear *create_case_layer(layer_case description, affine_dtype dtype);

/* Returns the effective weight in f64, on `context`. */
affine_tensor dequantize_to_f64(affine_context *context, const affine_linear *layer);

/* Runs the layer with a norm and an in-place residual, then without the norm, and then backward. A layer with groups
 * gets ragged ones, which leave out the first and the last row. */
void check_layer_passes(const affine_linear *layer, affine_dtype x_dtype, int64_t rows);

#endif

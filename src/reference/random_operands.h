/* Random operands that are more than an array of floats, for the autotuner, the verifier and the tests. */
#ifndef AFFINE_REFERENCE_RANDOM_OPERANDS_H
#define AFFINE_REFERENCE_RANDOM_OPERANDS_H

#include "core/quantized.h"

typedef struct {
    uint64_t seed;
    double magnitude; /* roughly that of the largest weight */
    /* Scales are powers of two, and offsets multiples of them. Every weight of a format other than NF4 and BNB_FP4 is
     * then exact in f16 and bf16, if `magnitude` is near 1. */
    bool is_exact;
} affine_random_weight_options;

/* Fills `matrix_count` consecutive matrices in host memory with random codes, scales, zero points and column orders. */
affine_status affine_generate_quantized_weight(affine_quantized_matrix matrix, int64_t matrix_count,
                                               affine_random_weight_options options);

/* Writes group_count + 1 ascending offsets from 0 to `row_count`. About a third of the groups are empty. */
void affine_generate_group_offsets(int32_t *offsets, int64_t group_count, int64_t row_count, uint64_t seed);

#endif

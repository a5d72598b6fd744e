/* The device operation that applies a layer's LoRA adapters to a few rows in one launch:
 *
 *     output = bias + scale (norm(x) A^T) B^T
 *
 * with each range's A, B and scale for its columns of the output. It accumulates in f32, in a fixed order. */
#ifndef AFFINE_CORE_ADAPTER_KERNEL_H
#define AFFINE_CORE_ADAPTER_KERNEL_H

#include "core/dtype.h"

enum {
    AFFINE_ADAPTER_MAX_ROWS = 8,
    AFFINE_ADAPTER_MAX_RANGES = 8,
    AFFINE_ADAPTER_MAX_RANK = 1024, /* summed over the ranges */
};

/* Consecutive weight rows. Those without an adapter have the rank 0. */
typedef struct {
    const void *a, *b; /* contiguous: [rank, in_features] and [rows, rank] */
    int64_t first_row, rows, rank;
    double scale;
} affine_adapter_range;

/* A, B, the output and the temporaries are f32. The other matrices are f32, f16 or bf16. */
typedef struct {
    affine_matrix x;
    affine_matrix norm_weight, bias; /* one row each; optional */
    affine_matrix output;            /* not empty */
    affine_matrix x_copy, hidden;    /* temporaries, with x's shape and with a column for each row of every A */
    double norm_epsilon;
    int range_count;
    affine_adapter_range ranges[AFFINE_ADAPTER_MAX_RANGES]; /* cover the output's columns, in order */
} affine_adapter_params;

#endif

/* Aliasing checks. They are exact, so disjoint column slices of one buffer may be a call's input and output. */
#ifndef AFFINE_OVERLAP_H
#define AFFINE_OVERLAP_H

#include "core/batch.h"

typedef struct {
    const char *name;
    const affine_matrix *matrix; /* data is NULL if the operand is absent */
} affine_named_matrix;

/* Fails if any of the first `output_count` matrices overlaps any other matrix in the list. */
affine_status affine_check_disjoint(const affine_named_matrix *matrices, int output_count, int matrix_count);

/* Fails if the batches overlap. One that is zero-initialized overlaps nothing. */
affine_status affine_check_batches_disjoint(const char *a_name, const affine_batch *a, const char *b_name,
                                            const affine_batch *b);
/* Whether two batches of one shape have each element at the same address. */
bool affine_are_batches_equal(const affine_batch *a, const affine_batch *b);

/* Permits in-place operation but no partial overlap: returns an absent matrix if `input` is exactly `output`, otherwise
 * `input`. Both must have the same shape. */
const affine_matrix *affine_exclude_in_place(const affine_matrix *input, const affine_matrix *output);

#endif

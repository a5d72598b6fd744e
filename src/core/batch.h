/* A sequence of evenly spaced matrices: the internal form of a tensor that may have a group_stride. */
#ifndef AFFINE_CORE_BATCH_H
#define AFFINE_CORE_BATCH_H

#include "core/dtype.h"

typedef struct {
    affine_matrix matrix; /* the first */
    int64_t count;        /* 1 if the matrix is empty */
    int64_t stride;       /* in elements: 0, or at least the span of one matrix */
} affine_batch;

AFFINE_INLINE affine_matrix affine_get_batch_matrix(const affine_batch *batch, int64_t index)
{
    affine_matrix matrix = batch->matrix;
    matrix.data = affine_get_element_address(matrix.data, matrix.dtype, index * batch->stride);
    return matrix;
}

/* Divides the rows of a batch of one matrix among `count` matrices. Returns any other batch unchanged. */
static inline affine_batch affine_split_batch(affine_batch batch, int64_t count)
{
    if (batch.count == 1) {
        batch.matrix.rows /= count;
        batch.count = count;
        batch.stride = batch.matrix.rows * batch.matrix.row_stride;
    }
    return batch;
}

/* Returns a contiguous batch at `data` with the shape of `reference`. */
static inline affine_batch affine_make_contiguous_batch(void *data, affine_dtype dtype, const affine_batch *reference)
{
    const int64_t rows = reference->matrix.rows, columns = reference->matrix.columns;
    const affine_batch batch = {{data, dtype, rows, columns, columns}, reference->count, rows * columns};
    return batch;
}

#endif

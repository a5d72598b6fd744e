/* Partitions a matrix into regions for elementwise operations, independently of the thread count. */
#ifndef AFFINE_CPU_GRID_H
#define AFFINE_CPU_GRID_H

#include "cpu/simd.h"

/* Elements per region: enough to amortize task dispatch, and few enough to balance the load. */
enum { AFFINE_GRID_ELEMENTS = 8192 };

typedef struct {
    int64_t rows, columns;       /* of the matrix */
    int64_t height, width;       /* of a region */
    int64_t grid_columns, count; /* regions per grid row, and in total */
} affine_grid;

static inline affine_grid affine_make_grid(int64_t rows, int64_t columns, int64_t height, int64_t width)
{
    const int64_t grid_columns = affine_ceil_div(columns, width);
    return (affine_grid){rows, columns, height, width, grid_columns, affine_ceil_div(rows, height) * grid_columns};
}

/* Makes regions of about `elements` elements: full rows, unless a row is longer than that. Requires columns > 0. */
static inline affine_grid affine_make_row_grid(int64_t rows, int64_t columns, int64_t elements)
{
    return affine_make_grid(rows, columns, affine_max(elements / columns, 1), affine_min(columns, elements));
}

static inline affine_region affine_get_grid_region(const affine_grid *grid, int64_t index)
{
    const int64_t row = index / grid->grid_columns * grid->height, column = index % grid->grid_columns * grid->width;
    return (affine_region){0, row, affine_min(grid->height, grid->rows - row), column,
                           affine_min(grid->width, grid->columns - column)};
}

static inline affine_matrix affine_get_region_view(affine_matrix matrix, affine_region region)
{
    return affine_get_submatrix(matrix, region.row, region.column, region.rows, region.columns);
}

/* Flattens every matrix to one row if none has row padding, so that narrow matrices still use full vectors. */
static inline void affine_flatten_contiguous(affine_matrix *const *matrices, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (matrices[i]->data && matrices[i]->row_stride != matrices[i]->columns)
            return;
    for (size_t i = 0; i < count; i++) {
        matrices[i]->row_stride = matrices[i]->columns *= matrices[i]->rows;
        matrices[i]->rows = 1;
    }
}

#endif

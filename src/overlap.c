#include "overlap.h"

/* Returns the number of bytes from the first element to the end of the last, including row padding. */
static int64_t get_span_bytes(const affine_matrix *matrix)
{
    return affine_get_size_bytes(matrix->dtype, (matrix->rows - 1) * matrix->row_stride + matrix->columns);
}

/* `upper` starts `offset` bytes after `lower`, within its span. */
static bool has_overlapping_rows(const affine_matrix *lower, const affine_matrix *upper, int64_t offset)
{
    const int64_t lower_stride_bytes = affine_get_size_bytes(lower->dtype, lower->row_stride),
                  upper_stride_bytes = affine_get_size_bytes(upper->dtype, upper->row_stride);
    const int64_t lower_row_bytes = affine_get_size_bytes(lower->dtype, lower->columns),
                  upper_row_bytes = affine_get_size_bytes(upper->dtype, upper->columns);
    /* With equal strides every row has the same offset modulo the stride, so the first row decides. */
    const int64_t rows = lower_stride_bytes == upper_stride_bytes ? 1 : upper->rows;
    for (int64_t row = 0; row < rows && offset < get_span_bytes(lower); row++, offset += upper_stride_bytes)
        if (offset % lower_stride_bytes < lower_row_bytes ||
            offset % lower_stride_bytes + upper_row_bytes > lower_stride_bytes)
            return true;
    return false;
}

static uintptr_t get_end_address(const affine_matrix *matrix)
{
    return (uintptr_t)matrix->data + (uintptr_t)get_span_bytes(matrix);
}

/* The spans of the two intersect. Not inlined, so that the usual path saves no registers for it. */
__attribute__((noinline)) static affine_status check_rows_disjoint(const affine_named_matrix *a,
                                                                   const affine_named_matrix *b)
{
    const bool is_a_lower = (uintptr_t)a->matrix->data <= (uintptr_t)b->matrix->data;
    const affine_matrix *lower = (is_a_lower ? a : b)->matrix, *upper = (is_a_lower ? b : a)->matrix;
    if (affine_is_empty(*lower) || affine_is_empty(*upper) ||
        !has_overlapping_rows(lower, upper, (int64_t)((uintptr_t)upper->data - (uintptr_t)lower->data)))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s (%" PRId64 " bytes at %p) overlaps %s (%" PRId64 " bytes at %p)",
                       a->name, get_span_bytes(a->matrix), a->matrix->data, b->name, get_span_bytes(b->matrix),
                       b->matrix->data);
}

affine_status affine_check_disjoint(const affine_named_matrix *matrices, int output_count, int matrix_count)
{
    for (const affine_named_matrix *a = matrices; a < matrices + output_count; a++) {
        if (!a->matrix->data)
            continue;
        const uintptr_t start = (uintptr_t)a->matrix->data, end = get_end_address(a->matrix);
        for (const affine_named_matrix *b = a + 1; b < matrices + matrix_count; b++)
            if (b->matrix->data && (uintptr_t)b->matrix->data < end && get_end_address(b->matrix) > start)
                AFFINE_TRY(check_rows_disjoint(a, b));
    }
    return AFFINE_OK;
}

affine_status affine_check_batches_disjoint(const char *a_name, const affine_batch *a, const char *b_name,
                                            const affine_batch *b)
{
    const int64_t a_count = a->stride > 0 ? a->count : 1, b_count = b->stride > 0 ? b->count : 1;
    /* Each batch's matrices ascend in memory, so the one that ends first overlaps no later matrix of the other. */
    for (int64_t i = 0, j = 0; i < a_count && j < b_count && a->matrix.data && b->matrix.data;) {
        const affine_matrix a_matrix = affine_get_batch_matrix(a, i), b_matrix = affine_get_batch_matrix(b, j);
        AFFINE_TRY(affine_check_disjoint((affine_named_matrix[]){{a_name, &a_matrix}, {b_name, &b_matrix}}, 1, 2));
        *(get_end_address(&a_matrix) < get_end_address(&b_matrix) ? &i : &j) += 1;
    }
    return AFFINE_OK;
}

bool affine_are_batches_equal(const affine_batch *a, const affine_batch *b)
{
    return affine_exclude_in_place(&a->matrix, &b->matrix) != &a->matrix && a->count == b->count &&
           a->stride == b->stride;
}

const affine_matrix *affine_exclude_in_place(const affine_matrix *input, const affine_matrix *output)
{
    static const affine_matrix absent;
    return input->data == output->data && input->row_stride == output->row_stride && input->dtype == output->dtype
               ? &absent
               : input;
}

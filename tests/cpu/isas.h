/* Runs each test once per instruction set that this CPU supports. */
#ifndef AFFINE_TESTS_CPU_ISAS_H
#define AFFINE_TESTS_CPU_ISAS_H

#include "context.h"
#include "cpu/kernel_table.h"
#include "support/test.h"

/* Registers each cmocka test as KERNEL/function. A test reads its instruction set from `test_isa`. */
#define ISA_TEST_MAIN(...)                                                                                             \
    int main(int argc, char **argv)                                                                                    \
    {                                                                                                                  \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                                               \
        test_initialize(argc, argv);                                                                                   \
        return test_run_for_each_isa(tests, AFFINE_COUNT(tests));                                                      \
    }

extern const affine_isa *test_isa;

int test_run_for_each_isa(const struct CMUnitTest *tests, size_t count);

/* Creates a context that forces test_isa for every operation. */
affine_context *test_open_isa(int thread_count);

/* Allocates a matrix of seeded values in [-scale, scale), with `padding` NaN elements between rows. The caller frees
 * its data. */
affine_matrix test_make_matrix(affine_dtype dtype, int64_t rows, int64_t columns, int64_t padding, double scale);

static inline double test_get_element(affine_matrix matrix, int64_t row, int64_t column)
{
    return affine_load(matrix.data, matrix.dtype, row * matrix.row_stride + column);
}

static inline void test_set_element(affine_matrix matrix, int64_t row, int64_t column, double value)
{
    affine_store(matrix.data, matrix.dtype, row * matrix.row_stride + column, value);
}

/* Asserts that two matrices from test_make_matrix are bitwise identical, including their padding. */
void test_assert_bitwise_equal(affine_matrix a, affine_matrix b);

#endif

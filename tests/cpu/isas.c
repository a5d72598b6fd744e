#include "isas.h"

#include "core/random.h"
#include "reference/backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const affine_isa *test_isa;

int test_run_for_each_isa(const struct CMUnitTest *tests, size_t count)
{
    struct CMUnitTest *named = test_allocate_array(count, sizeof *named);
    char(*names)[128] = test_allocate_array(count, sizeof *names);
    int failures = 0;
    for (const affine_kernel *const *entry = affine_cpu_kernels; *entry != &affine_cpu_reference; entry++) {
        test_isa = affine_select_isa((*entry)->name);
        if (&test_isa->kernel != *entry) {
            printf("%s skipped: unsupported by this CPU\n", (*entry)->name);
            continue;
        }
        for (size_t i = 0; i < count; i++) {
            snprintf(names[i], sizeof names[i], "%s/%s", (*entry)->name, tests[i].name);
            named[i] = (struct CMUnitTest){.name = names[i], .test_func = tests[i].test_func};
        }
        failures += _cmocka_run_group_tests((*entry)->name, named, count, NULL, NULL);
    }
    free(names);
    free(named);
    return failures != 0;
}

affine_context *test_open_isa(int thread_count)
{
    return test_create_context((affine_context_options){.kernel = test_isa->kernel.name, .threads = thread_count});
}

static size_t get_extent_bytes(affine_matrix matrix)
{
    return matrix.rows
               ? (size_t)affine_get_size_bytes(matrix.dtype, (matrix.rows - 1) * matrix.row_stride + matrix.columns)
               : 0;
}

affine_matrix test_make_matrix(affine_dtype dtype, int64_t rows, int64_t columns, int64_t padding, double scale)
{
    affine_matrix matrix = {NULL, dtype, rows, columns, columns + padding};
    matrix.data = memset(test_allocate_array(rows ? get_extent_bytes(matrix) : 1, 1), 0xFF, get_extent_bytes(matrix));
    uint64_t seed;
    memcpy(&seed, &scale, sizeof seed);
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            test_set_element(matrix, i, j, scale * affine_uniform(test_seed + seed, (uint64_t)(i * columns + j)));
    return matrix;
}

void test_assert_bitwise_equal(affine_matrix a, affine_matrix b)
{
    assert_int_equal(get_extent_bytes(a), get_extent_bytes(b));
    assert_int_equal(memcmp(a.data, b.data, get_extent_bytes(a)), 0);
}

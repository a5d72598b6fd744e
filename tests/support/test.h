/* Fixtures and assertions for all test programs. Usage:
 *
 *     test_NAME cpu|cuda [PATTERN]
 *
 * where PATTERN, with * and ?, selects tests by name. The exit status is 77 if the device is unavailable.
 * AFFINE_TEST_SEED changes the random problems and data. */
#ifndef AFFINE_TESTS_SUPPORT_TEST_H
#define AFFINE_TESTS_SUPPORT_TEST_H

#include "tensor.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* The device selected on the command line, and a context on it with the default options. */
extern affine_device test_device;
extern affine_context *test_context;
extern uint64_t test_seed;

/* Parses the command line and creates test_context, which is destroyed at exit. */
void test_initialize(int argc, char **argv);

#define TEST_MAIN(...)                                                                                                 \
    int main(int argc, char **argv)                                                                                    \
    {                                                                                                                  \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                                               \
        test_initialize(argc, argv);                                                                                   \
        return cmocka_run_group_tests(tests, NULL, NULL) != 0;                                                         \
    }

/* Runs the tests once for each of the device's backends, with test_context and test_backend set to it. */
#define TEST_MAIN_ON_EVERY_BACKEND(...)                                                                                \
    int main(int argc, char **argv)                                                                                    \
    {                                                                                                                  \
        const struct CMUnitTest tests[] = {__VA_ARGS__};                                                               \
        test_initialize(argc, argv);                                                                                   \
        return test_run_on_every_backend(tests, AFFINE_COUNT(tests)) != 0;                                             \
    }
int test_run_on_every_backend(const struct CMUnitTest *tests, size_t count);
extern affine_backend test_backend;

/* Creates a context on test_device. */
affine_context *test_create_context(affine_context_options options);

/* Fails the test, as fail_msg does, but is declared noreturn. */
#define test_fail(...) test_fail_at(__FILE__, __LINE__, __VA_ARGS__)
__attribute__((noreturn, format(printf, 3, 4))) void test_fail_at(const char *file, int line, const char *format, ...);

#define assert_ok(call)                                                                                                \
    do {                                                                                                               \
        if ((call) != AFFINE_OK)                                                                                       \
            test_fail("%s: %s", #call, affine_last_error());                                                           \
    } while (0)

/* Asserts that `call` returns `status` with an error message that contains `substring`. */
#define assert_error(call, status, substring) test_check_error(call, status, substring, __FILE__, __LINE__)
void test_check_error(affine_status actual, affine_status expected, const char *substring, const char *file, int line);

/* Unlike cmocka's float assertions, fails on NaN unless `expected` is NaN. */
#define assert_near(actual, expected, tolerance) test_check_near(actual, expected, tolerance, __FILE__, __LINE__)
void test_check_near(double actual, double expected, double tolerance, const char *file, int line);

/* Creates a tensor from `values`, or from seeded random values on [-1, 1) if `values` is NULL.
 * The trailing arguments are the shape. */
#define test_create_tensor(context, dtype, values, ...)                                                                \
    test_create_tensor_from_shape(context, dtype, values, AFFINE_SHAPE(__VA_ARGS__))
affine_tensor test_create_tensor_from_shape(affine_context *context, affine_dtype dtype, const double *values, int rank,
                                            const int64_t *shape);
int64_t test_count_elements(const affine_tensor *tensor);
/* `values` must have one entry per element of `tensor`. */
void test_write_tensor(affine_context *context, const affine_tensor *tensor, const double *values);
/* Returns the elements of `tensor`. The caller frees them. */
double *test_read_tensor(affine_context *context, const affine_tensor *tensor);

#define assert_values(context, tensor, expected, tolerance)                                                            \
    test_check_values(context, tensor, expected, tolerance, __FILE__, __LINE__)
void test_check_values(affine_context *context, const affine_tensor *tensor, const double *expected, double tolerance,
                       const char *file, int line);

/* Copies `tensor` from `source_context` to a new tensor of `dtype` on `destination_context`. */
affine_tensor test_copy_tensor(affine_context *source_context, const affine_tensor *tensor,
                               affine_context *destination_context, affine_dtype dtype);
/* Returns a view of columns [first, first + count). */
affine_tensor test_slice_columns(const affine_tensor *tensor, int64_t first, int64_t count);
/* Returns half the ULP of `dtype` at 1. */
double test_get_unit_roundoff(affine_dtype dtype);

/* Frees each tensor: test_free_tensors(context, &x, &y). */
#define test_free_tensors(context, ...) test_free_tensor_list(context, (affine_tensor *[]){__VA_ARGS__, NULL})
void test_free_tensor_list(affine_context *context, affine_tensor *const *tensors);

/* calloc that fails the test rather than return NULL. */
void *test_allocate_array(size_t count, size_t size);

#endif

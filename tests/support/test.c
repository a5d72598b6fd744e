#include "support/test.h"

#include "core/random.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

affine_device test_device;
affine_context *test_context;
affine_backend test_backend;
uint64_t test_seed;

static void destroy_test_context(void)
{
    affine_context_destroy(test_context);
}

void test_initialize(int argc, char **argv)
{
    if (argc < 2 || (strcmp(argv[1], "cpu") != 0 && strcmp(argv[1], "cuda") != 0)) {
        fprintf(stderr, "usage: %s cpu|cuda [PATTERN]\n", argv[0]);
        exit(2);
    }
    test_device = strcmp(argv[1], "cpu") == 0 ? AFFINE_DEVICE_CPU : AFFINE_DEVICE_CUDA;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    const char *seed = getenv("AFFINE_TEST_SEED");
    test_seed = seed ? strtoull(seed, NULL, 10) : 0;
    if (affine_context_create(&(affine_context_options){.device = test_device}, &test_context) != AFFINE_OK) {
        printf("skipped: %s\n", affine_last_error());
        exit(77);
    }
    atexit(destroy_test_context);
}

affine_context *test_create_context(affine_context_options options)
{
    affine_context *context = NULL;
    options.device = test_device;
    assert_ok(affine_context_create(&options, &context));
    return context;
}

int test_run_on_every_backend(const struct CMUnitTest *tests, size_t count)
{
    static const char *const names[] = {"auto", "custom", "cublas", "reference"};
    int failure_count = 0;
    for (test_backend = AFFINE_BACKEND_AUTO; test_backend <= AFFINE_BACKEND_REFERENCE; test_backend++) {
        affine_context *context;
        if (affine_context_create(&(affine_context_options){.device = test_device, .backend = test_backend},
                                  &context)) {
            printf("no %s backend: %s\n", names[test_backend], affine_last_error());
            continue;
        }
        affine_context_destroy(test_context);
        test_context = context;
        printf("%s backend\n", names[test_backend]);
        failure_count += _cmocka_run_group_tests(names[test_backend], tests, count, NULL, NULL);
    }
    return failure_count;
}

void test_fail_at(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _assert_true(0, "see the message above", file, line);
    abort();
}

void test_check_error(affine_status actual, affine_status expected, const char *substring, const char *file, int line)
{
    if (actual != expected || !strstr(affine_last_error(), substring))
        test_fail_at(file, line, "expected status %d with \"%s\" but got %d with \"%s\"", (int)expected, substring,
                     (int)actual, actual == AFFINE_OK ? "" : affine_last_error());
}

static bool is_near(double actual, double expected, double tolerance)
{
    return actual == expected || (isnan(actual) && isnan(expected)) || fabs(actual - expected) <= tolerance;
}

void test_check_near(double actual, double expected, double tolerance, const char *file, int line)
{
    if (!is_near(actual, expected, tolerance))
        test_fail_at(file, line, "%.17g is not within %g of %.17g", actual, tolerance, expected);
}

void *test_allocate_array(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory)
        test_fail("out of memory for %zu elements", count);
    return memory;
}

int64_t test_count_elements(const affine_tensor *tensor)
{
    int64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count *= tensor->shape[i];
    return count;
}

affine_tensor test_create_tensor_from_shape(affine_context *context, affine_dtype dtype, const double *values, int rank,
                                            const int64_t *shape)
{
    static uint64_t random_counter;
    affine_tensor tensor;
    assert_ok(affine_tensor_alloc(context, dtype, rank, shape, &tensor));
    const int64_t count = test_count_elements(&tensor);
    double *random = values ? NULL : test_allocate_array((size_t)count, sizeof *random);
    const uint64_t first = random_counter += (uint64_t)count;
    for (int64_t i = 0; random && i < count; i++)
        random[i] = affine_uniform(test_seed, first - (uint64_t)i);
    test_write_tensor(context, &tensor, values ? values : random);
    free(random);
    return tensor;
}

static affine_dtype get_host_dtype(const affine_tensor *tensor)
{
    return affine_is_integer_dtype(tensor->dtype) ? tensor->dtype : AFFINE_F64;
}

void test_write_tensor(affine_context *context, const affine_tensor *tensor, const double *values)
{
    const int64_t count = test_count_elements(tensor);
    const affine_dtype dtype = get_host_dtype(tensor);
    void *host = test_allocate_array((size_t)count, sizeof(double));
    for (int64_t i = 0; i < count; i++)
        affine_store(host, dtype, i, values[i]);
    assert_ok(affine_tensor_write(context, tensor, host, dtype, count));
    free(host);
}

double *test_read_tensor(affine_context *context, const affine_tensor *tensor)
{
    double *values = test_allocate_array((size_t)test_count_elements(tensor), sizeof *values);
    const affine_dtype dtype = get_host_dtype(tensor);
    assert_ok(affine_tensor_read(context, tensor, values, dtype, test_count_elements(tensor)));
    for (int64_t i = test_count_elements(tensor) - 1; dtype != AFFINE_F64 && i >= 0; i--)
        values[i] = affine_load(values, dtype, i); /* Backwards, because the elements grow in place. */
    return values;
}

void test_check_values(affine_context *context, const affine_tensor *tensor, const double *expected, double tolerance,
                       const char *file, int line)
{
    double *actual = test_read_tensor(context, tensor);
    for (int64_t i = 0; i < test_count_elements(tensor); i++)
        if (!is_near(actual[i], expected[i], tolerance))
            test_fail_at(file, line, "element %" PRId64 " of %s is %.17g, not within %g of %.17g (kernel %s)", i,
                         AFFINE_FORMAT_SHAPE(tensor), actual[i], tolerance, expected[i],
                         affine_context_last_kernel(context));
    free(actual);
}

affine_tensor test_copy_tensor(affine_context *source_context, const affine_tensor *tensor,
                               affine_context *destination_context, affine_dtype dtype)
{
    double *values = test_read_tensor(source_context, tensor);
    const affine_tensor copy =
        test_create_tensor_from_shape(destination_context, dtype, values, tensor->rank, tensor->shape);
    free(values);
    return copy;
}

affine_tensor test_slice_columns(const affine_tensor *tensor, int64_t first, int64_t count)
{
    affine_tensor view = *tensor;
    view.data = affine_get_element_address(tensor->data, tensor->dtype, first);
    view.row_stride = tensor->shape[tensor->rank - 1];
    view.shape[view.rank - 1] = count;
    return view;
}

double test_get_unit_roundoff(affine_dtype dtype)
{
    return affine_get_rounding_error(dtype, 1);
}

void test_free_tensor_list(affine_context *context, affine_tensor *const *tensors)
{
    for (; *tensors; tensors++)
        affine_tensor_free(context, *tensors);
}

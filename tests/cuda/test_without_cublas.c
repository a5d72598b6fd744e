/* A machine with a GPU but no cuBLASLt. The linker redirects the library's dlopen calls here. */
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

static int dlopen_count;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
void *__real_dlopen(const char *name, int flags);
void *__wrap_dlopen(const char *name, int flags);

void *__wrap_dlopen(const char *name, int flags)
{
    if (!name || !strstr(name, "cublasLt"))
        return __real_dlopen(name, flags);
    dlopen_count++;
    return __real_dlopen("libcublasLt.so.absent", flags);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* x W^T for an identity W. */
static void run_identity(affine_dtype dtype, int64_t rows, int64_t width)
{
    double *identity = test_allocate_array((size_t)(width * width), sizeof *identity);
    for (int64_t i = 0; i < width; i++)
        identity[i * width + i] = 1;
    affine_tensor x = test_create_tensor(test_context, dtype, NULL, rows, width),
                  y = test_create_tensor(test_context, dtype, NULL, rows, width);
    affine_tensor weight = test_create_tensor(test_context, dtype, identity, width, width);
    assert_ok(affine_forward(test_context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y}));
    assert_memory_equal(affine_context_last_kernel(test_context), "cuda.", 5);
    double *expected = test_read_tensor(test_context, &x);
    assert_values(test_context, &y, expected, 0);
    free(expected);
    free(identity);
    test_free_tensors(test_context, &x, &y, &weight);
}

static void test_cublaslt_missing_falls_back(void **state)
{
    run_identity(AFFINE_F32, 1, 64);
    assert_int_equal(dlopen_count, 0);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++)
        run_identity(dtype, 100, 72);
    run_identity(AFFINE_BF16, 256, 257);
    assert_int_equal(dlopen_count, 1);
}

static void test_cublaslt_missing_fails_cublas_backend(void **state)
{
    affine_context *context;
    assert_error(affine_context_create(&(affine_context_options){.backend = AFFINE_BACKEND_CUBLAS}, &context),
                 AFFINE_ERROR_UNSUPPORTED, "cuBLASLt cannot be loaded: libcublasLt.so");
}

TEST_MAIN(cmocka_unit_test(test_cublaslt_missing_falls_back),
          cmocka_unit_test(test_cublaslt_missing_fails_cublas_backend))

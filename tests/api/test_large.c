/* Sizes and offsets that exceed 16 and 31 bits. Needs about 5 GB of host memory, or 10 GB on a GPU. */
#include "api/expected_kernels.h"

#include <stdlib.h>

static affine_tensor alloc_or_skip(affine_dtype dtype, int64_t rows, int64_t columns)
{
    affine_tensor tensor;
    const affine_status status = affine_tensor_alloc(test_context, dtype, AFFINE_SHAPE(rows, columns), &tensor);
    if (status == AFFINE_ERROR_MEMORY)
        skip();
    assert_ok(status);
    return tensor;
}

static void test_forward_output_exceeds_31_bit_count(void **state)
{
    if (test_device != AFFINE_DEVICE_CPU)
        skip();
    enum { M = 32769, N = 65536, K = 16 };
    affine_tensor y = alloc_or_skip(AFFINE_BF16, M, N);
    affine_tensor x = test_create_tensor(test_context, AFFINE_BF16, NULL, M, K),
                  weight = test_create_tensor(test_context, AFFINE_BF16, NULL, N, K);
    assert_ok(affine_forward(test_context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y}));
    for (int64_t i = 0; i < M; i += (M - 1) / 4) {
        for (int64_t j = 0; j < N; j++) {
            double sum = 0;
            for (int l = 0; l < K; l++)
                sum += affine_load(x.data, AFFINE_BF16, i * K + l) * affine_load(weight.data, AFFINE_BF16, j * K + l);
            assert_near(affine_load(y.data, AFFINE_BF16, i * N + j), sum,
                        affine_get_rounding_error(AFFINE_BF16, sum) + 1e-5);
        }
    }
    test_free_tensors(test_context, &x, &weight, &y);
}

enum { MATRIX_SIZE = 16, X = 0, WEIGHT, RESIDUAL, Y, Z, GRAD_X, GRAD_WEIGHT, TENSOR_COUNT };

/* Runs forward and backward on 16 x 16 column slices of `buffer`. Returns NULL if forward is unsupported. */
static double *run_on_column_slices(const char *kernel, const affine_tensor *buffer)
{
    affine_context *context = test_create_context((affine_context_options){.kernel = kernel});
    affine_tensor tensors[TENSOR_COUNT], all_columns = test_slice_columns(buffer, 0, MATRIX_SIZE * TENSOR_COUNT);
    static double values[MATRIX_SIZE * MATRIX_SIZE * TENSOR_COUNT];
    for (int i = 0; i < MATRIX_SIZE * MATRIX_SIZE * TENSOR_COUNT; i++)
        values[i] = i * 7 % 5 + i / 11 % 3 - 3;
    test_write_tensor(context, &all_columns, values);
    for (int i = 0; i < TENSOR_COUNT; i++)
        tensors[i] = test_slice_columns(buffer, MATRIX_SIZE * i, MATRIX_SIZE);
    const affine_status forward_status =
        affine_forward(context, &(affine_forward_args){&tensors[X], &tensors[WEIGHT], NULL, &tensors[RESIDUAL],
                                                       &tensors[Y], &tensors[Z], .activation = AFFINE_ACTIVATION_RELU});
    const affine_status backward_status =
        affine_backward(context, &(affine_backward_args){&tensors[X], &tensors[WEIGHT], &tensors[Z], &tensors[RESIDUAL],
                                                         &tensors[GRAD_X], &tensors[GRAD_WEIGHT],
                                                         .activation = AFFINE_ACTIVATION_RELU});
    assert_true(backward_status == AFFINE_OK || backward_status == AFFINE_ERROR_UNSUPPORTED);
    assert_true(forward_status == AFFINE_OK || forward_status == AFFINE_ERROR_UNSUPPORTED);
    double *results = forward_status == AFFINE_OK ? test_read_tensor(context, &all_columns) : NULL;
    affine_context_destroy(context);
    return results;
}

/* Integer inputs accumulate exactly, so large and small row strides must give identical results. */
static void test_all_kernels_64_bit_offsets(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F16; dtype++) {
        affine_tensor large_stride = alloc_or_skip(dtype, MATRIX_SIZE, (INT64_C(1) << 27) + (INT64_C(1) << 24));
        affine_tensor small_stride = alloc_or_skip(dtype, MATRIX_SIZE, MATRIX_SIZE * TENSOR_COUNT);
        const char *kernel;
        for (size_t i = 0; (kernel = affine_context_kernel(test_context, i)); i++) {
            double *actual = run_on_column_slices(kernel, &large_stride),
                   *expected = actual ? run_on_column_slices(kernel, &small_stride) : NULL;
            for (int j = 0; actual && expected && j < MATRIX_SIZE * MATRIX_SIZE * TENSOR_COUNT; j++)
                assert_near(actual[j], expected[j], 0);
            const test_gemm_case gemm = {.m = MATRIX_SIZE, .n = MATRIX_SIZE, .k = MATRIX_SIZE, .dtype = dtype};
            /* cuBLASLt is not given operands that span more than 2^31 elements. */
            if (strncmp(kernel, "cublaslt", strlen("cublaslt")) == 0)
                assert_null(actual);
            else
                test_check_kernel_ran(kernel, &gemm, expected != NULL);
            free(actual);
            free(expected);
        }
        test_free_tensors(test_context, &large_stride, &small_stride);
    }
}

static void test_all_kernels_over_65535_rows_and_tiles(void **state)
{
    const affine_device_ops *ops = test_context->device->ops;
    for (const affine_kernel *const *kernel = ops->kernels; *kernel; kernel++) {
        const int64_t rows = (*kernel)->tile.m <= 4 ? 65536 * (*kernel)->tile.m + 1 : 70001;
        const test_gemm_case gemm = {.m = rows, .n = 2, .k = 8, .dtype = AFFINE_F16, .integer_inputs = true};
        test_check_kernel_ran((*kernel)->name, &gemm, test_run_gemm_case(test_context, *kernel, 0, &gemm));
    }
}

TEST_MAIN(cmocka_unit_test(test_forward_output_exceeds_31_bit_count), cmocka_unit_test(test_all_kernels_64_bit_offsets),
          cmocka_unit_test(test_all_kernels_over_65535_rows_and_tiles))

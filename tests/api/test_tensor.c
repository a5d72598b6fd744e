/* Tensors: memory, copies, conversions and views. */
#include "overlap.h"
#include "support/test.h"

#include <math.h>
#include <stdlib.h>

static void assert_shape(const affine_tensor *tensor, const char *shape)
{
    assert_string_equal(AFFINE_FORMAT_SHAPE(tensor), shape);
}

static void test_tensor_alloc_zeroes_and_free_clears(void **state)
{
    static const double zeros[6];
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_tensor tensor;
        assert_ok(affine_tensor_alloc(test_context, dtype, AFFINE_SHAPE(2, 3), &tensor));
        assert_int_equal(tensor.device, test_device);
        assert_values(test_context, &tensor, zeros, 0);
        affine_tensor_free(test_context, &tensor);
        assert_null(tensor.data);
        affine_tensor_free(test_context, &tensor);
    }
}

static void test_tensor_alloc_invalid_arguments(void **state)
{
    affine_tensor tensor = {.rank = -5};
    affine_context *context = test_context;
    assert_error(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(2, -3), &tensor), AFFINE_ERROR_SHAPE, "[2, -3]");
    assert_error(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(INT64_MAX, 4), &tensor), AFFINE_ERROR_SHAPE,
                 "overflows");
    assert_error(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(0, INT64_C(1) << 40, INT64_C(1) << 40), &tensor),
                 AFFINE_ERROR_SHAPE, "overflows");
    assert_error(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(1, 1, 1, 1, 1, 1, 1, 1, 1), &tensor),
                 AFFINE_ERROR_SHAPE, "rank is 9");
    assert_error(affine_tensor_alloc(context, (affine_dtype)9, AFFINE_SHAPE(1), &tensor), AFFINE_ERROR_ARGUMENT,
                 "dtype 9");
    assert_error(affine_tensor_alloc(context, AFFINE_F32, 1, NULL, &tensor), AFFINE_ERROR_ARGUMENT, "shape is NULL");
    assert_error(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(INT64_C(1) << 50), &tensor), AFFINE_ERROR_MEMORY,
                 "4503599627370496 bytes");
    assert_int_equal(tensor.rank, -5);
    tensor = test_create_tensor(context, AFFINE_F32, NULL, 4);
    affine_tensor_free(context, &tensor);
}

static double round_through_tensor(affine_dtype dtype, const void *value, affine_dtype host_dtype)
{
    affine_tensor tensor;
    double result;
    assert_ok(affine_tensor_alloc(test_context, dtype, 0, NULL, &tensor));
    assert_ok(affine_tensor_write(test_context, &tensor, value, host_dtype, 1));
    assert_ok(affine_tensor_read(test_context, &tensor, &result, AFFINE_F64, 1));
    affine_tensor_free(test_context, &tensor);
    return result;
}

static void test_tensor_write_rounds_to_nearest_even(void **state)
{
    static const struct {
        affine_dtype dtype;
        double value, rounded;
    } cases[] = {
        {AFFINE_BF16, 0.26914088, 0.26953125},
        {AFFINE_BF16, 257, 256},
        {AFFINE_BF16, 259, 260},
        {AFFINE_BF16, 257 + 0x1p-40, 258},
        {AFFINE_F16, 2049, 2048},
        {AFFINE_F16, 2049 + 0x1p-40, 2050},
        {AFFINE_F16, 65519, 65504},
        {AFFINE_F16, -65520, -INFINITY},
        {AFFINE_F16, 0x1p-25, 0},
        {AFFINE_F16, 0x3p-25, 0x1p-23},
        {AFFINE_F32, 1e300, INFINITY},
        {AFFINE_BF16, 0x1p-133, 0x1p-133},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        double stored;
        affine_store(&stored, cases[i].dtype, 0, cases[i].value);
        assert_near(affine_load(&stored, cases[i].dtype, 0), cases[i].rounded, 0);
        assert_near(round_through_tensor(cases[i].dtype, &cases[i].value, AFFINE_F64), cases[i].rounded, 0);
    }
    const uint32_t low_payload_nan = 0x7F800001;
    assert_near(round_through_tensor(AFFINE_BF16, &low_payload_nan, AFFINE_F32), NAN, 0);
    assert_near(round_through_tensor(AFFINE_F16, &low_payload_nan, AFFINE_F32), NAN, 0);
}

static void test_tensor_write_preserves_row_padding(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_tensor buffer = test_create_tensor(test_context, dtype, ((double[]){1, 2, 3, 4, 5, 6, 7, 8}), 2, 4);
        const affine_tensor slice = test_slice_columns(&buffer, 1, 2);
        assert_values(test_context, &slice, ((double[]){2, 3, 6, 7}), 0);
        assert_ok(affine_tensor_write(test_context, &slice, (float[]){-1, -2, -3, -4}, AFFINE_F32, 4));
        assert_values(test_context, &buffer, ((double[]){1, -1, -2, 4, 5, -3, -4, 8}), 0);
        affine_tensor_free(test_context, &buffer);
    }
}

static void test_tensor_conversion_exceeds_staging_buffer(void **state)
{
    static const int64_t shapes[][2] = {{2, 1100000}, {2100, 1001}};
    for (size_t i = 0; i < AFFINE_COUNT(shapes); i++) {
        const int64_t count = shapes[i][0] * shapes[i][1];
        double *values = test_allocate_array((size_t)count, sizeof *values);
        for (int64_t j = 0; j < count; j++)
            values[j] = (double)j;
        affine_tensor tensor = test_create_tensor_from_shape(test_context, AFFINE_F32, values, 2, shapes[i]);
        assert_values(test_context, &tensor, values, 0);
        affine_tensor_free(test_context, &tensor);
        free(values);
    }
}

static void test_tensor_transfer_invalid_arguments(void **state)
{
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, ((double[]){1, 2}), 2), invalid = tensor;
    float host[3] = {7, 7, 7};
    assert_error(affine_tensor_write(test_context, &tensor, host, AFFINE_F32, 3), AFFINE_ERROR_SHAPE, "count is 3");
    assert_error(affine_tensor_read(test_context, &tensor, host, AFFINE_F32, 1), AFFINE_ERROR_SHAPE, "has 2 elements");
    assert_error(affine_tensor_write(test_context, &tensor, NULL, AFFINE_F32, 2), AFFINE_ERROR_ARGUMENT,
                 "host is NULL");
    assert_error(affine_tensor_read(test_context, &tensor, tensor.data, AFFINE_F16, 2), AFFINE_ERROR_ARGUMENT,
                 "overlaps");
    invalid.data = (char *)tensor.data + 1;
    assert_error(affine_tensor_read(test_context, &invalid, host, AFFINE_F32, 2), AFFINE_ERROR_ARGUMENT, "not aligned");
    invalid = tensor;
    invalid.device = AFFINE_DEVICE_CUDA;
    invalid.device_index = 5;
    assert_error(affine_tensor_read(test_context, &invalid, host, AFFINE_F32, 2), AFFINE_ERROR_ARGUMENT, "is on GPU 5");
    assert_near(host[0], 7, 0);
    assert_values(test_context, &tensor, ((double[]){1, 2}), 0);
    affine_tensor_free(test_context, &tensor);
}

static void test_tensor_wrap_validates_pointer(void **state)
{
    float host[6] = {0};
    affine_tensor view;
    const affine_status status = affine_tensor_wrap(test_context, host, AFFINE_F32, AFFINE_SHAPE(2, 3), &view);
    if (test_device == AFFINE_DEVICE_CUDA)
        assert_error(status, AFFINE_ERROR_ARGUMENT, "is host memory");
    else
        assert_true(status == AFFINE_OK && view.data == host);
    assert_error(affine_tensor_wrap(test_context, NULL, AFFINE_F32, AFFINE_SHAPE(2, 3), &view), AFFINE_ERROR_ARGUMENT,
                 "data is NULL");
    assert_ok(affine_tensor_wrap(test_context, NULL, AFFINE_F32, AFFINE_SHAPE(0, 3), &view));
}

static void test_tensor_wrap_strided_requires_uniform_rows(void **state)
{
    static const struct {
        int64_t shape[3], strides[3], row_stride; /* row_stride -1: expect an error */
    } cases[] = {
        {{2, 3, 4}, {12, 4, 1}, 0},  {{2, 3, 4}, {24, 8, 1}, 8}, {{2, 1, 4}, {12, 99, 1}, 12},
        {{2, 3, 1}, {6, 2, 7}, 2},   {{1, 1, 4}, {0, 0, 1}, 0},  {{2, 3, 4}, {11, 4, 1}, -1},
        {{2, 3, 4}, {12, 1, 3}, -1}, {{2, 3, 4}, {0, 0, 1}, -1}, {{2, 3, 4}, {-12, -4, 1}, -1},
        {{2, 0, 4}, {5, 5, 5}, 0},
    };
    affine_tensor memory = test_create_tensor(test_context, AFFINE_F32, NULL, 64), view;
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_status status = affine_tensor_wrap_strided(test_context, memory.data, AFFINE_F32, 3,
                                                                cases[i].shape, cases[i].strides, &view);
        if (cases[i].row_stride < 0)
            assert_error(status, AFFINE_ERROR_UNSUPPORTED, "contiguous copy");
        else
            assert_true(status == AFFINE_OK && view.row_stride == cases[i].row_stride);
    }
    affine_tensor_free(test_context, &memory);
}

static void test_reshape_and_flatten_match_pytorch(void **state)
{
    float memory;
    const affine_tensor images = {.data = &memory, .rank = 4, .shape = {64, 3, 32, 32}};
    affine_tensor view;
    assert_ok(affine_tensor_reshape(&images, AFFINE_SHAPE(1, 1, 1, -1), &view));
    assert_shape(&view, "[1, 1, 1, 196608]");
    assert_ok(affine_tensor_flatten(&view, 0, -1, &view));
    assert_shape(&view, "[196608]");
    assert_ok(affine_tensor_flatten(&images, 1, -1, &view));
    assert_shape(&view, "[64, 3072]");
    assert_ok(affine_tensor_flatten(&images, -3, 2, &view));
    assert_shape(&view, "[64, 96, 32]");
    assert_ok(affine_tensor_flatten(&(affine_tensor){.data = &memory}, 0, -1, &view));
    assert_shape(&view, "[1]");
    assert_ptr_equal(view.data, &memory);

    assert_error(affine_tensor_reshape(&images, AFFINE_SHAPE(5, -1), &view), AFFINE_ERROR_SHAPE,
                 "196608 elements, to [5, -1]");
    assert_error(affine_tensor_reshape(&images, AFFINE_SHAPE(-1, -1), &view), AFFINE_ERROR_SHAPE, "[-1, -1]");
    assert_error(affine_tensor_reshape(&images, AFFINE_SHAPE(INT64_MAX, 3, -1), &view), AFFINE_ERROR_SHAPE,
                 "cannot reshape");
    assert_error(affine_tensor_reshape(&(affine_tensor){.rank = 1}, AFFINE_SHAPE(0, -1), &view), AFFINE_ERROR_SHAPE,
                 "[0, -1]");
    assert_error(affine_tensor_flatten(&images, 2, 1, &view), AFFINE_ERROR_SHAPE, "dimensions 2 to 1");
    assert_error(affine_tensor_flatten(&images, 0, 4, &view), AFFINE_ERROR_SHAPE, "dimensions 0 to 4");
    assert_shape(&view, "[1]");

    const affine_tensor slice = test_slice_columns(&images, 0, 8);
    assert_ok(affine_tensor_flatten(&slice, 0, 2, &view));
    assert_int_equal(view.row_stride, 32);
    assert_error(affine_tensor_flatten(&slice, 1, -1, &view), AFFINE_ERROR_SHAPE, "without a copy");
}

static bool contains_byte(const affine_matrix *matrix, const char *byte)
{
    const int64_t offset = byte - (const char *)matrix->data,
                  row_stride_bytes = affine_get_size_bytes(matrix->dtype, matrix->row_stride);
    return offset >= 0 && offset / row_stride_bytes < matrix->rows &&
           offset % row_stride_bytes < affine_get_size_bytes(matrix->dtype, matrix->columns);
}

static void test_overlap_check_matches_brute_force(void **state)
{
    static char memory[256];
    for (int case_index = 0; case_index < 2 * 12 * 36 * 36; case_index++) {
        int digits = case_index;
        affine_matrix pair[2];
        for (int i = 0; i < 2; i++, digits /= 36)
            pair[i] = (affine_matrix){memory + 24, AFFINE_F16, 1 + digits % 3, 1 + digits / 3 % 3,
                                      1 + digits / 3 % 3 + digits / 9 % 4};
        pair[1].data = memory + 4 * (digits % 12);
        pair[1].dtype = digits / 12 ? AFFINE_F32 : AFFINE_F16;
        bool overlaps = false;
        for (const char *byte = memory; byte < memory + 128; byte += 2)
            overlaps |= contains_byte(&pair[0], byte) && contains_byte(&pair[1], byte);
        assert_int_equal(affine_check_disjoint((affine_named_matrix[]){{"a", &pair[0]}, {"b", &pair[1]}}, 1, 2) !=
                             AFFINE_OK,
                         overlaps);
    }
}

TEST_MAIN(cmocka_unit_test(test_tensor_alloc_zeroes_and_free_clears),
          cmocka_unit_test(test_tensor_alloc_invalid_arguments),
          cmocka_unit_test(test_tensor_write_rounds_to_nearest_even),
          cmocka_unit_test(test_tensor_write_preserves_row_padding),
          cmocka_unit_test(test_tensor_conversion_exceeds_staging_buffer),
          cmocka_unit_test(test_tensor_transfer_invalid_arguments),
          cmocka_unit_test(test_tensor_wrap_validates_pointer),
          cmocka_unit_test(test_tensor_wrap_strided_requires_uniform_rows),
          cmocka_unit_test(test_reshape_and_flatten_match_pytorch),
          cmocka_unit_test(test_overlap_check_matches_brute_force))

/* A conversion must not turn a finite parameter into infinity. */
#include "checkpoint/files.h"

#include <math.h>

/* Writes a [rows, columns] weight and a bias. All elements are 0, except that element `index` of the file is `value`.
 */
static void write_layer(affine_dtype dtype, int rows, int columns, int64_t index, double value)
{
    const char *type = affine_get_safetensors_name(dtype);
    const int64_t weight_bytes = affine_get_size_bytes(dtype, (int64_t)rows * columns);
    const int64_t total_bytes = weight_bytes + affine_get_size_bytes(dtype, rows);
    char header[256];
    snprintf(header, sizeof header,
             "{'fc.weight':{'dtype':'%s','shape':[%d,%d],'data_offsets':[0,%" PRId64 "]},"
             "'fc.bias':{'dtype':'%s','shape':[%d],'data_offsets':[%" PRId64 ",%" PRId64 "]}}",
             type, rows, columns, weight_bytes, type, rows, weight_bytes, total_bytes);
    void *data = test_allocate_array((size_t)total_bytes, 1);
    affine_store(data, dtype, index, value);
    write_safetensors("file", header, data, total_bytes);
    free(data);
}

static void assert_converts(affine_dtype stored_dtype, affine_dtype dtype, double value, double expected)
{
    write_layer(stored_dtype, 1, 3, 1, value);
    affine_linear *layer = load_layer("file", "fc", OPTIONS(.convert = true, .dtype = dtype));
    double *actual = test_read_tensor(test_context, affine_linear_weight(layer));
    if (actual[1] != expected && !(isnan(actual[1]) && isnan(expected)))
        test_fail("%a as %s is %a, expected %a", value, affine_dtype_name(dtype), actual[1], expected);
    free(actual);
    affine_linear_destroy(layer);
}

static void test_every_narrowing_conversion_at_its_threshold(void **state)
{
    static const struct {
        affine_dtype stored_dtype, dtype;
        double largest_accepted, rounded, smallest_rejected;
    } cases[] = {
        {AFFINE_F32, AFFINE_F16, 0x1.ffdffep15, 65504, 65520},
        {AFFINE_BF16, AFFINE_F16, 65280, 65280, 65536},
        {AFFINE_F64, AFFINE_F16, 0x1.ffdffffffffffp15, 65504, 65520},
        {AFFINE_F32, AFFINE_BF16, 0x1.fefffep127, 0x1.fep127, 0x1.ffp127},
        {AFFINE_F64, AFFINE_BF16, 0x1.fefffffffffffp127, 0x1.fep127, 0x1.ffp127},
        {AFFINE_F64, AFFINE_F32, 0x1.fffffefffffffp127, 0x1.fffffep127, 0x1.ffffffp127},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++)
        for (int sign = -1; sign <= 1; sign += 2) {
            const affine_dtype stored_dtype = cases[i].stored_dtype, dtype = cases[i].dtype;
            assert_converts(stored_dtype, dtype, sign * cases[i].largest_accepted, sign * cases[i].rounded);
            assert_converts(stored_dtype, dtype, sign * (double)INFINITY, sign * (double)INFINITY);
            assert_converts(stored_dtype, dtype, NAN, NAN);
            for (int index = 0; index < 4; index++) {
                char message[64];
                snprintf(message, sizeof message, "\"fc.%s\" contains %.9g,", index < 3 ? "weight" : "bias",
                         sign * cases[i].smallest_rejected);
                write_layer(stored_dtype, 1, 3, index, sign * cases[i].smallest_rejected);
                assert_error(load_expecting_failure("file", "fc", OPTIONS(.convert = true, .dtype = dtype)),
                             AFFINE_ERROR_ARGUMENT, message);
            }
        }
}

static void test_overflow_in_any_block_and_layout(void **state)
{
    enum { SIZE = 701 };
    static const int64_t indices[] = {0, 1023, 1024, 250001, SIZE * SIZE - 1};
    for (size_t i = 0; i < AFFINE_COUNT(indices); i++) {
        write_layer(AFFINE_F32, SIZE, SIZE, indices[i], -70000);
        for (int transposed = 0; transposed < 2; transposed++)
            assert_error(load_expecting_failure(
                             "file", "fc", OPTIONS(.convert = true, .dtype = AFFINE_F16, .transposed = transposed)),
                         AFFINE_ERROR_ARGUMENT, "\"fc.weight\" contains -70000, which overflows f16");
    }
}

/* The bias and the up weight take the dtype of the gate's weight even without `convert`. */
static void test_overflow_in_implicit_conversion_and_read(void **state)
{
    const float values[] = {3e5F, INFINITY, 0};
    write_safetensors("file",
                      "{'up.weight':{'dtype':'F32','shape':[2,1],'data_offsets':[0,8]},"
                      "'gate.weight':{'dtype':'F16','shape':[2,1],'data_offsets':[8,12]}}",
                      values, sizeof values);
    assert_error(load_expecting_failure("file", "gate", OPTIONS(.up = "up")), AFFINE_ERROR_ARGUMENT,
                 "\"up.weight\" contains 300000");
    affine_checkpoint *checkpoint = open_checkpoint("file");
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F16, ((double[]){1, 2}), 2, 1);
    assert_error(affine_checkpoint_read(test_context, checkpoint, "up.weight", &tensor), AFFINE_ERROR_ARGUMENT,
                 "\"up.weight\" contains 300000");
    assert_values(test_context, &tensor, ((double[]){1, 2}), 0);
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

static void test_read_writes_nothing_if_last_block_overflows(void **state)
{
    enum { SIZE = 1500 }; /* more than one block on every device */
    write_layer(AFFINE_F32, SIZE, SIZE, SIZE * SIZE - 1, 70000);
    affine_checkpoint *checkpoint = open_checkpoint("file");
    affine_tensor tensor;
    assert_ok(affine_tensor_alloc(test_context, AFFINE_F16, AFFINE_SHAPE(SIZE, SIZE), &tensor));
    affine_tensor first_element = tensor;
    first_element.shape[0] = first_element.shape[1] = 1;
    assert_ok(affine_tensor_write(test_context, &first_element, (double[]){3}, AFFINE_F64, 1));
    assert_error(affine_checkpoint_read(test_context, checkpoint, "fc.weight", &tensor), AFFINE_ERROR_ARGUMENT,
                 "contains 70000");
    assert_values(test_context, &first_element, ((double[]){3}), 0);
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

TEST_MAIN(temp_directory_test(test_every_narrowing_conversion_at_its_threshold),
          temp_directory_test(test_overflow_in_any_block_and_layout),
          temp_directory_test(test_overflow_in_implicit_conversion_and_read),
          temp_directory_test(test_read_writes_nothing_if_last_block_overflows))

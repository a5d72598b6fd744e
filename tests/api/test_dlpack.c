/* <affine/dlpack.h>: export and import. */
#include "support/test.h"

#include <affine/dlpack.h>

static void test_dlpack_slice_round_trip(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        affine_tensor buffer = test_create_tensor(test_context, dtype, NULL, 2, 3, 8), imported;
        const affine_tensor slice = test_slice_columns(&buffer, 2, 4);
        affine_dlpack exported;
        assert_ok(affine_tensor_to_dlpack(&slice, &exported));
        assert_memory_equal(exported.tensor.strides, ((int64_t[]){24, 8, 1}), 3 * sizeof(int64_t));
        assert_int_equal(exported.tensor.device.device_type, test_device == AFFINE_DEVICE_CPU ? kDLCPU : kDLCUDA);
        exported.tensor.data = buffer.data;
        exported.tensor.byte_offset = 2 * affine_dtype_size(dtype);
        assert_ok(affine_tensor_from_dlpack(test_context, &exported.tensor, &imported));
        assert_true(imported.data == slice.data && imported.dtype == dtype && imported.row_stride == 8);
        assert_string_equal(AFFINE_FORMAT_SHAPE(&imported), "[2, 3, 4]");
        affine_tensor_free(test_context, &buffer);
    }
}

static void test_dlpack_unsupported_tensors_rejected(void **state)
{
    affine_tensor square = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 2), view;
    affine_dlpack exported;
    assert_ok(affine_tensor_to_dlpack(&square, &exported));
    DLTensor transposed = exported.tensor, integers = exported.tensor, other_device = exported.tensor;
    transposed.strides = (int64_t[]){1, 2};
    integers.dtype.code = kDLUInt;
    other_device.device.device_type = test_device == AFFINE_DEVICE_CPU ? kDLCUDA : kDLCPU;
    assert_error(affine_tensor_from_dlpack(test_context, &transposed, &view), AFFINE_ERROR_UNSUPPORTED,
                 "strides [1, 2]");
    assert_error(affine_tensor_from_dlpack(test_context, &integers, &view), AFFINE_ERROR_UNSUPPORTED,
                 "code 1, 32 bits");
    assert_error(affine_tensor_from_dlpack(test_context, &other_device, &view), AFFINE_ERROR_ARGUMENT, "device type");
    view = (affine_tensor){.data = square.data};
    assert_error(affine_tensor_to_dlpack(&view, &exported), AFFINE_ERROR_ARGUMENT, "does not name its device");
    affine_tensor_free(test_context, &square);
}

TEST_MAIN(cmocka_unit_test(test_dlpack_slice_round_trip), cmocka_unit_test(test_dlpack_unsupported_tensors_rejected))

/* Tensors from and to DLPack, without a copy. Needs <dlpack/dlpack.h>, version 0.6 or later, unless a copy of it has
 * been included already; the library itself does not.
 *
 * Both directions borrow: the memory's owner must keep it alive, and order its own stream's work with the context's. */
#ifndef AFFINE_DLPACK_H
#define AFFINE_DLPACK_H

#include <affine/affine.h>

#ifndef DLPACK_DLPACK_H_
#include <dlpack/dlpack.h>
#endif

static inline DLDataType affine_dlpack_type_(affine_dtype dtype)
{
    const DLDataType type = {(uint8_t)(dtype >= AFFINE_I32    ? kDLInt
                                       : dtype == AFFINE_BF16 ? kDLBfloat
                                                              : kDLFloat),
                             (uint8_t)(8 * affine_dtype_size(dtype)), 1};
    return type;
}

/** Creates a view of `source`, which must be on the context's device, have an affine_dtype, and have strides
 * that affine_tensor_wrap_strided accepts. Slices up to rank 3 qualify; a transpose does not. */
static inline affine_status affine_tensor_from_dlpack(affine_context *context, const DLTensor *source,
                                                      affine_tensor *view)
{
    if (!context || !source)
        return affine_fail(AFFINE_ERROR_ARGUMENT, "%s is NULL", context ? "source" : "context");
    const int device = (int)source->device.device_type;
    const bool on_gpu = affine_context_device(context) == AFFINE_DEVICE_CUDA;
    if (device != kDLCUDAManaged && device != kDLCUDAHost && device != (on_gpu ? kDLCUDA : kDLCPU))
        return affine_fail(AFFINE_ERROR_ARGUMENT,
                           "the DLTensor's device type is %d (1 is the CPU, 2 is CUDA) but the context is on %s",
                           device, on_gpu ? "a GPU" : "the CPU");
    for (int dtype = AFFINE_F32; dtype <= AFFINE_I64; dtype++) {
        const DLDataType type = affine_dlpack_type_((affine_dtype)dtype);
        if (source->dtype.code == type.code && source->dtype.bits == type.bits && source->dtype.lanes == type.lanes)
            return affine_tensor_wrap_strided(context, source->data ? (char *)source->data + source->byte_offset : NULL,
                                              (affine_dtype)dtype, source->ndim, source->shape, source->strides, view);
    }
    return affine_fail(AFFINE_ERROR_UNSUPPORTED,
                       "the DLTensor's type (code %d, %d bits, %d lanes) is not f32, f16, bf16, f64, i32 or i64",
                       source->dtype.code, source->dtype.bits, source->dtype.lanes);
}

/** A DLTensor with the arrays that it points to, so it must not be moved while in use. */
typedef struct {
    DLTensor tensor;
    int64_t shape[AFFINE_MAX_RANK], strides[AFFINE_MAX_RANK];
} affine_dlpack;

/** Exports `tensor`, whose device must not be AUTO. affine_tensor_alloc and affine_tensor_wrap set the device. */
static inline affine_status affine_tensor_to_dlpack(const affine_tensor *tensor, affine_dlpack *result)
{
    affine_tensor checked;
    if (!tensor || !result)
        return affine_fail(AFFINE_ERROR_ARGUMENT, "%s is NULL", tensor ? "result" : "tensor");
    const affine_status status = affine_tensor_reshape(tensor, tensor->rank, tensor->shape, &checked);
    if (status != AFFINE_OK)
        return status;
    if (checked.device != AFFINE_DEVICE_CPU && checked.device != AFFINE_DEVICE_CUDA)
        return affine_fail(AFFINE_ERROR_ARGUMENT, "tensor does not name its device, which DLPack needs");
    int64_t stride = 1;
    for (int i = checked.rank - 1; i >= 0; i--) {
        result->shape[i] = checked.shape[i];
        result->strides[i] = stride;
        stride = i == checked.rank - 1 && checked.row_stride ? checked.row_stride : stride * checked.shape[i];
    }
    if (checked.group_stride != 0)
        result->strides[0] = checked.group_stride == AFFINE_BROADCAST ? 0 : checked.group_stride;
    const DLDevice device = {checked.device == AFFINE_DEVICE_CUDA ? kDLCUDA : kDLCPU, checked.device_index};
    const DLTensor described = {
        checked.data, device, checked.rank, affine_dlpack_type_(checked.dtype), result->shape, result->strides, 0};
    result->tensor = described;
    return AFFINE_OK;
}

#endif

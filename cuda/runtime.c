#include "cuda/runtime.h"

affine_status affine_cuda_fail(cudaError_t error, const char *action)
{
    cudaGetLastError(); /* Clears the error, so that the caller's own next check does not report it again. */
    const char *hint = error == cudaErrorInitializationError
                           ? "; CUDA does not work in a child that was forked after its parent used it"
                       : error == cudaErrorInsufficientDriver ? "; the NVIDIA driver is missing or too old"
                                                              : "";
    return affine_fail(error == cudaErrorMemoryAllocation ? AFFINE_ERROR_MEMORY : AFFINE_ERROR_DEVICE,
                       "CUDA failed while %s: %s (%s)%s", action, cudaGetErrorString(error), cudaGetErrorName(error),
                       hint);
}

enum cudaStreamCaptureMode affine_cuda_relax_capture(void)
{
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    return mode;
}

void affine_cuda_restore_capture(enum cudaStreamCaptureMode mode)
{
    cudaThreadExchangeStreamCaptureMode(&mode);
}

affine_status affine_cuda_load_kernel(const void *function)
{
    struct cudaFuncAttributes attributes;
    return affine_cuda_check(cudaFuncGetAttributes(&attributes, function), "loading a kernel");
}

affine_status affine_cuda_set_max_dynamic_smem(affine_device_state *device, const void *function)
{
    /* Always the maximum, so that no plan lowers the limit that another plan or context needs. */
    struct cudaFuncAttributes attributes;
    AFFINE_TRY(affine_cuda_check(cudaFuncGetAttributes(&attributes, function), "loading a kernel"));
    const int max_bytes = (int)(device->properties.shared_memory_bytes - (int64_t)attributes.sharedSizeBytes);
    return affine_cuda_check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, max_bytes),
                             "raising a kernel's shared memory");
}

affine_status affine_cuda_launch(affine_device_state *device, const affine_launch_config *launch, const void *argument)
{
    if (launch->blocks > INT32_MAX)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "the call needs %" PRId64 " blocks, and a launch has at most 2^31 - 1",
                           launch->blocks);
    cudaLaunchAttribute attributes[2];
    cudaLaunchConfig_t config = {
        .gridDim = {(unsigned)launch->blocks, 1, 1},
        .blockDim = {launch->threads, 1, 1},
        .dynamicSmemBytes = launch->smem_bytes,
        .stream = affine_get_cuda_device(device)->stream,
        .attrs = attributes,
    };
    if (launch->cluster_size)
        attributes[config.numAttrs++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                                              .val.clusterDim = {launch->cluster_size, 1, 1}};
    if (launch->use_pdl)
        attributes[config.numAttrs++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                                              .val.programmaticStreamSerializationAllowed = 1};
    void *arguments[] = {(void *)argument};
    return affine_cuda_check(cudaLaunchKernelExC(&config, launch->function, arguments), "launching a kernel");
}

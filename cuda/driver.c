#include "cuda/driver.h"

#include "cuda/cuda_ops.h"
#include "cuda/shared_library.h"

#include <cuda.h>

/* clang-format off */
#define DRIVER_FUNCTIONS(X)                                                                     \
    X(Init) X(CtxGetCurrent) X(CtxSetCurrent) X(DeviceGet) X(DeviceGetAttribute)                \
    X(DevicePrimaryCtxGetState) X(DevicePrimaryCtxRetain) X(PointerGetAttribute) X(StreamGetCtx)
/* clang-format on */

static struct {
#define MEMBER(name) __typeof__(cu##name) *name; /* NOLINT(bugprone-macro-parentheses) */
    DRIVER_FUNCTIONS(MEMBER)
    bool is_loaded;
} driver;

static void load_symbols(void)
{
#define SYMBOL(name) {"cu" #name, &driver.name},
    static const affine_symbol symbols[] = {DRIVER_FUNCTIONS(SYMBOL)};
    driver.is_loaded = affine_load_symbols("libcuda.so.1", symbols, AFFINE_COUNT(symbols));
}

static bool load_driver(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_symbols);
    return driver.is_loaded;
}

/* The runtime's error codes have the driver's values. */
static affine_status check_result(CUresult result, const char *action)
{
    return affine_cuda_check((cudaError_t)result, action);
}

/* Asks the driver, because the runtime describes no GPU if the driver is older than it. */
bool affine_cuda_is_present(void)
{
    if (!load_driver())
        return false;
    const CUresult result = driver.Init(0);
    if (result != CUDA_SUCCESS)
        return result != CUDA_ERROR_NO_DEVICE && result != CUDA_ERROR_STUB_LIBRARY;
    CUdevice device;
    int major, minor;
    return driver.DeviceGet(&device, 0) == CUDA_SUCCESS &&
           (driver.DeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device) != CUDA_SUCCESS ||
            driver.DeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device) != CUDA_SUCCESS ||
            10 * major + minor >= 75);
}

int affine_cuda_find_pointer_device(const void *memory)
{
    int device_index;
    const bool is_found =
        load_driver() && driver.PointerGetAttribute(&device_index, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                                                    (CUdeviceptr)memory) == CUDA_SUCCESS;
    return is_found ? device_index : -1;
}

/* Never released: layers outlive their context, and the runtime keeps a primary context until exit too. */
static CUresult retain_primary_context(int device_index, CUcontext *context)
{
    CUdevice device;
    const CUresult result = driver.DeviceGet(&device, device_index);
    return result == CUDA_SUCCESS ? driver.DevicePrimaryCtxRetain(context, device) : result;
}

affine_status affine_cuda_select_context(int device_index, void **context)
{
    if (!load_driver())
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "the NVIDIA driver, libcuda.so.1, cannot be loaded");
    CUcontext selected;
    int current_index = -1;
    AFFINE_TRY(check_result(driver.CtxGetCurrent(&selected), "finding the current context"));
    if (selected)
        AFFINE_TRY(affine_cuda_check(cudaGetDevice(&current_index), "finding the current device"));
    if (current_index != device_index)
        AFFINE_TRY(check_result(retain_primary_context(device_index, &selected), "creating a CUDA context"));
    *context = selected;
    return AFFINE_OK;
}

void *affine_cuda_find_primary_context(int device_index)
{
    CUdevice device;
    CUcontext context;
    unsigned flags;
    int is_active;
    if (driver.DeviceGet(&device, device_index) != CUDA_SUCCESS ||
        driver.DevicePrimaryCtxGetState(device, &flags, &is_active) != CUDA_SUCCESS || !is_active)
        return NULL;
    return retain_primary_context(device_index, &context) == CUDA_SUCCESS ? context : NULL;
}

/* These calls fail only in a forked child or at exit, where the next CUDA call reports the cause. */
void *affine_cuda_exchange_context(void *context)
{
    CUcontext previous = context;
    if (driver.CtxGetCurrent(&previous) == CUDA_SUCCESS && previous != context)
        driver.CtxSetCurrent(context);
    return previous;
}

static cudaError_t get_stream_device(cudaStream_t stream, int *device_index)
{
#if CUDART_VERSION >= 12080
    const cudaError_t stream_error = cudaStreamGetDevice(stream, device_index);
    if (stream_error != cudaErrorCallRequiresNewerDriver)
        return stream_error;
    cudaGetLastError();
#endif
    CUcontext context;
    const CUresult result = driver.StreamGetCtx(stream, &context);
    if (result != CUDA_SUCCESS)
        return (cudaError_t)result;
    void *previous_context = affine_cuda_exchange_context(context);
    const cudaError_t error = cudaGetDevice(device_index);
    affine_cuda_exchange_context(previous_context);
    return error;
}

affine_status affine_cuda_check_stream_device(const affine_device_state *device, cudaStream_t stream)
{
    int device_index = 0;
    AFFINE_TRY(affine_cuda_check(get_stream_device(stream, &device_index), "finding the stream's device"));
    if (device_index != device->device_index)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the stream is on GPU %d but the context is on GPU %d (device_index)",
                           device_index, device->device_index);
    return AFFINE_OK;
}

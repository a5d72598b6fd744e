#include "cuda/cublas/library.h"

#include "cuda/driver.h"
#include "cuda/shared_library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define QUOTE(text) #text
#define SONAME(major) "libcublasLt.so." QUOTE(major)

struct affine_lt_functions affine_lt;
static char load_failure[256];

static void load(void)
{
#define SYMBOL(name) {"cublasLt" #name, &affine_lt.name},
    static const affine_symbol symbols[] = {AFFINE_LT_FUNCTIONS(SYMBOL)};
    if (!affine_load_symbols(SONAME(CUBLAS_VER_MAJOR), symbols, AFFINE_COUNT(symbols)))
        snprintf(load_failure, sizeof load_failure, "cuBLASLt cannot be loaded: %s", dlerror());
}

affine_status affine_lt_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return load_failure[0] ? AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s", load_failure) : AFFINE_OK;
}

/* cublasLtDestroy synchronizes the device, which invalidates any thread's graph capture. So a GPU's contexts share one
 * handle, which lives until the process is exiting and the GPU's last context is destroyed. */
enum { MAX_GPU_COUNT = 64 };
static struct {
    pthread_mutex_t mutex;
    pid_t process_id; /* that created the handles, or 0 */
    bool is_exiting;
    cublasLtHandle_t handles[MAX_GPU_COUNT];
    int context_counts[MAX_GPU_COUNT];
} shared = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static void destroy_handle_if_unused(int device_index)
{
    if (!shared.is_exiting || !shared.handles[device_index] || shared.context_counts[device_index] > 0)
        return;
    void *context = affine_cuda_find_primary_context(device_index);
    if (context) { /* Otherwise cudaDeviceReset has already freed the handle's device resources. */
        void *previous_context = affine_cuda_exchange_context(context);
        affine_lt.Destroy(shared.handles[device_index]);
        affine_cuda_exchange_context(previous_context);
    }
    shared.handles[device_index] = NULL;
}

static void destroy_unused_handles(void)
{
    if (shared.process_id != getpid()) /* A forked child cannot use CUDA, and may inherit a locked mutex. */
        return;
    pthread_mutex_lock(&shared.mutex);
    shared.is_exiting = true;
    for (int i = 0; i < MAX_GPU_COUNT; i++)
        destroy_handle_if_unused(i);
    pthread_mutex_unlock(&shared.mutex);
}

static affine_status acquire_handle(affine_cuda_device *cuda)
{
    const int device_index = cuda->device.device_index;
    cublasLtHandle_t handle = shared.handles[device_index];
    if (!handle)
        AFFINE_TRY(affine_lt_check(affine_lt.Create(&handle), "creating a handle"));
    if (!shared.process_id) {
        shared.process_id = getpid();
        (void)atexit(destroy_unused_handles); /* Runs before the handlers that CUDA registered earlier. */
    }
    cuda->lt = shared.handles[device_index] = handle;
    shared.context_counts[device_index]++;
    return AFFINE_OK;
}

affine_status affine_lt_open(affine_cuda_device *cuda)
{
    if (cuda->lt)
        return AFFINE_OK;
    AFFINE_TRY(affine_lt_load());
    if (cuda->device.device_index >= MAX_GPU_COUNT)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "device_index is %d, but cuBLASLt is used only below %d",
                           cuda->device.device_index, MAX_GPU_COUNT);
    pthread_mutex_lock(&shared.mutex);
    const affine_status status = acquire_handle(cuda);
    pthread_mutex_unlock(&shared.mutex);
    return status;
}

void affine_lt_close(affine_cuda_device *cuda)
{
    if (!cuda->lt || shared.process_id != getpid())
        return;
    pthread_mutex_lock(&shared.mutex);
    shared.context_counts[cuda->device.device_index]--;
    destroy_handle_if_unused(cuda->device.device_index);
    pthread_mutex_unlock(&shared.mutex);
}

affine_status affine_lt_check(cublasStatus_t status, const char *action)
{
    if (status == CUBLAS_STATUS_SUCCESS)
        return AFFINE_OK;
    const bool is_unsupported = status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE ||
                                status == CUBLAS_STATUS_ARCH_MISMATCH;
    return affine_fail(is_unsupported                         ? AFFINE_ERROR_UNSUPPORTED
                       : status == CUBLAS_STATUS_ALLOC_FAILED ? AFFINE_ERROR_MEMORY
                                                              : AFFINE_ERROR_DEVICE,
                       "cuBLASLt failed while %s: %s", action, affine_lt.GetStatusString(status));
}

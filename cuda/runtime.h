/* Host-side support for the CUDA kernels: device state, error reporting and launches. */
#ifndef AFFINE_CUDA_RUNTIME_H
#define AFFINE_CUDA_RUNTIME_H

#include "core/device.h"

#include <cuda_runtime_api.h>
#include <pthread.h>

AFFINE_BEGIN_C

/* Bits of affine_device_properties.features. */
enum { AFFINE_CUDA_SM90A = 1 /* the GPU is Hopper, and the build has sm_90a code */ };

enum { AFFINE_CUDA_COUNTER_COUNT = 4096 };

typedef struct {
    affine_device_state device;
    cudaStream_t stream;
    unsigned *arrival_counters;                /* AFFINE_CUDA_COUNTER_COUNT, in device memory; zero between kernels */
    struct cublasLtContext *lt;                /* the cuBLASLt handle, set on first use */
    unsigned chain_kernels_ready;              /* a bit per instance whose shared memory limit is set */
    struct affine_stream_resources *resources; /* a list, whose first entry is in use */
    uint64_t *error_word;                      /* see affine_cuda_get_error_word */
    uint64_t *offsets_error_word;              /* likewise, for group offsets */
    void *previous_context;                    /* the thread's CUcontext, between enter and leave */
    pthread_t stream_thread;                   /* the thread that set `stream` */
    bool is_stream_new;                        /* `stream` has not been identified since it was set */
    unsigned long long stream_id;              /* from cudaStreamGetId, unless is_stream_new */
    struct affine_cuda_isolated_stream *isolated; /* set on first use */
    bool is_isolated;                             /* inside run_isolated */
} affine_cuda_device;

static inline affine_cuda_device *affine_get_cuda_device(affine_device_state *device)
{
    return (affine_cuda_device *)device;
}

/* Reports that `action`, such as "copying", failed. */
affine_status affine_cuda_fail(cudaError_t error, const char *action);

static inline affine_status affine_cuda_check(cudaError_t error, const char *action)
{
    return error == cudaSuccess ? AFFINE_OK : affine_cuda_fail(error, action);
}

/* During a global-mode graph capture on any thread, calls such as cudaMalloc fail and invalidate the capture. Between
 * these two functions, the calling thread may make them. */
enum cudaStreamCaptureMode affine_cuda_relax_capture(void);
void affine_cuda_restore_capture(enum cudaStreamCaptureMode mode);

/* Returns the word in which a kernel reports invalid input, with one plain store. The next call that waits for the
 * stream returns the error and clears the word. May be called during graph capture. */
affine_status affine_cuda_get_error_word(affine_device_state *device, uint64_t **word);

/* The error word for a class target, given as the bits of an f32, that is not an index below class_count. */
AFFINE_INLINE uint64_t affine_cuda_encode_target_error(uint32_t target_bits, int64_t class_count)
{
    return (uint64_t)affine_min(class_count, UINT32_MAX) << 32 | target_bits;
}

/* The error word for a group offset that is out of order or beyond row_count, which is positive. */
AFFINE_INLINE uint64_t affine_cuda_encode_offset_error(int32_t offset, int64_t row_count)
{
    return (uint64_t)affine_min(row_count, UINT32_MAX) << 32 | (uint32_t)offset;
}

typedef struct {
    const void *function;
    int64_t blocks; /* gridDim.x, whose limit is 2^31 - 1 rather than 65,535 */
    unsigned threads;
    unsigned smem_bytes;   /* dynamic; above 48 KB, call affine_cuda_set_max_dynamic_smem first */
    unsigned cluster_size; /* in blocks; 0 = no clusters */
    bool use_pdl;          /* programmatic dependent launch: the kernel must call grid_dependency_wait */
} affine_launch_config;

/* CUDA loads a kernel at its first use, which takes milliseconds and may wait for the device. A plan calls this, or
 * affine_cuda_set_max_dynamic_smem, for every kernel that it launches. */
affine_status affine_cuda_load_kernel(const void *function);
/* Loads the kernel, and raises its dynamic shared memory limit to the device maximum. Call it when planning. */
affine_status affine_cuda_set_max_dynamic_smem(affine_device_state *device, const void *function);
/* Enqueues the kernel on the device's stream. Every kernel has one parameter, which `argument` points to. */
affine_status affine_cuda_launch(affine_device_state *device, const affine_launch_config *launch, const void *argument);

AFFINE_END_C
#endif

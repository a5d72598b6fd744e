/* A GPU's ceilings: a kernel that only reads, cuBLASLt on a large GEMM, and the launch of an empty kernel. */
#include "worker/ceilings.h"
#include "worker/gpu.h"

#include <cublas_api.h>
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { TIMING_COUNT = 3, LAUNCH_COUNT = 64 };

static struct {
    cudaStream_t stream;
    struct cudaDeviceProp properties;
    char *memory;
    size_t size, working_set; /* both are powers of two */
    affine_context *context;
    affine_tensor x, weight, y;
    double flops[AFFINE_F64 + 1]; /* each is measured once */
} probe;

static size_t get_cublas_version(void)
{
    char soname[32];
    snprintf(soname, sizeof soname, "libcublasLt.so.%d", CUBLAS_VER_MAJOR);
    void *library = dlopen(soname, RTLD_LAZY), *symbol = library ? dlsym(library, "cublasLtGetVersion") : NULL;
    size_t (*get_version)(void);
    memcpy((void *)&get_version, (void *)&symbol, sizeof symbol);
    return symbol ? get_version() : 0;
}

static affine_status identify(bench_worker *worker, int64_t *cache_bytes)
{
    int driver, runtime;
    BENCH_CUDA(cudaGetDeviceProperties(&probe.properties, 0));
    BENCH_CUDA(cudaDriverGetVersion(&driver));
    BENCH_CUDA(cudaRuntimeGetVersion(&runtime));
    snprintf(worker->version, sizeof worker->version, "%.128s, %d SMs, driver %d, runtime %d, cuBLASLt %zu",
             probe.properties.name, probe.properties.multiProcessorCount, driver, runtime, get_cublas_version());
    *cache_bytes = probe.properties.l2CacheSize;
    probe.stream = worker->stream;
    probe.size = (size_t)1 << (worker->quick ? 18 : 30);
    AFFINE_TRY(bench_gpu.allocate(probe.size, &probe.memory));
    BENCH_CUDA(bench_launch_fill(probe.stream, probe.properties.multiProcessorCount, probe.memory, probe.size));
    const affine_context_options options = {.backend = AFFINE_BACKEND_CUBLAS, .stream = probe.stream};
    return affine_context_create(&options, &probe.context);
}

static affine_status read_memory(int64_t count)
{
    const int block_count = probe.properties.multiProcessorCount * 16;
    while (count-- > 0)
        BENCH_CUDA(bench_launch_read(probe.stream, block_count, probe.memory, probe.working_set, probe.size));
    return AFFINE_OK;
}

static affine_status run_gemm(int64_t count)
{
    while (count-- > 0)
        AFFINE_TRY(affine_forward(probe.context, &(affine_forward_args){&probe.x, &probe.weight, .y = &probe.y}));
    return AFFINE_OK;
}

static affine_status launch_empty(int64_t count)
{
    while (count-- > 0)
        BENCH_CUDA(bench_launch_empty(probe.stream));
    return AFFINE_OK;
}

/* Raises *rate to the best of a few timings, for calls that each do `amount`. */
static affine_status measure_peak_rate(bench_mode mode, bench_call_function *calls, int64_t count, double amount,
                                       double *rate)
{
    for (int i = 0; i < TIMING_COUNT; i++) {
        double seconds;
        AFFINE_TRY(bench_gpu.time(mode, calls, count, &seconds));
        *rate = fmax(*rate, amount * (double)count / seconds);
    }
    return AFFINE_OK;
}

static affine_status measure_gemm(const bench_worker *worker, affine_dtype dtype)
{
    if (probe.flops[dtype] > 0)
        return AFFINE_OK;
    const int64_t side = worker->quick ? 32 : affine_is_16_bit(dtype) ? 8192 : 4096;
    char *y;
    AFFINE_TRY(bench_gpu.allocate((size_t)affine_get_size_bytes(dtype, side * side), &y));
    probe.x = probe.weight = probe.y = (affine_tensor){probe.memory, dtype, .rank = 2, .shape = {side, side}};
    probe.weight.data = probe.memory + probe.size / 2;
    probe.y.data = y;
    const affine_status status =
        measure_peak_rate(BENCH_PLAIN, run_gemm, 2, 2 * pow((double)side, 3), &probe.flops[dtype]);
    bench_gpu.release(y);
    return status;
}

static affine_status measure(const bench_worker *worker, affine_dtype dtype, size_t working_set,
                             bench_ceilings *ceilings)
{
    AFFINE_TRY(measure_gemm(worker, dtype));
    ceilings->flops = probe.flops[dtype];
    if (dtype == AFFINE_F32) { /* 3xFP16 emulation is faster than the f32 units on most GPUs. */
        AFFINE_TRY(measure_gemm(worker, AFFINE_F16));
        ceilings->flops = fmax(ceilings->flops, probe.flops[AFFINE_F16] / 3);
    }
    probe.working_set = probe.size;
    while (working_set <= (size_t)probe.properties.l2CacheSize && probe.working_set > working_set &&
           probe.working_set > 1 << 20)
        probe.working_set /= 2;
    AFFINE_TRY(measure_peak_rate(BENCH_PLAIN, read_memory, 2, (double)probe.size, &ceilings->bandwidth));
    double launches = 0;
    AFFINE_TRY(measure_peak_rate(BENCH_HOST, launch_empty, worker->quick ? 1 : LAUNCH_COUNT, 1, &launches));
    ceilings->launch = 1 / launches;
    return AFFINE_OK;
}

const bench_peak_probe bench_gpu_probe = {identify, measure};

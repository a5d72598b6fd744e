/* The CPU's ceilings: multiply-adds on registers alone, and loads whose values are discarded. */
#include "worker/ceilings.h"

#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __x86_64__
#include <immintrin.h>
enum { ACCUMULATOR_COUNT = 12 }; /* enough to fill two FMA pipelines, within AVX2's 16 registers */
#else
enum { ACCUMULATOR_COUNT = 20 };
#endif

enum { STEP_COUNT = 400000, STREAM_COUNT = 4 };
static const double min_read_bytes = 2e8; /* bytes that each thread reads for a timing */

/* Each function returns a value that depends on all its work, so that the compiler cannot eliminate any. */
typedef struct {
    const char *name;
    int width; /* in bytes */
    float (*multiply_add)(float factor);
    int (*read)(const char *memory, size_t size, bool multi_stream);
} instruction_set;

/* NOLINTBEGIN(bugprone-macro-parentheses): attributes cannot stand in parentheses. */
#define DEFINE_MULTIPLY_ADD(name, attributes, width, step)                                                             \
    attributes static float name(float factor)                                                                         \
    {                                                                                                                  \
        typedef float vector __attribute__((vector_size(width)));                                                      \
        const vector operand = (vector){0} + factor;                                                                   \
        vector accumulators[ACCUMULATOR_COUNT], total = {0};                                                           \
        for (int j = 0; j < ACCUMULATOR_COUNT; j++)                                                                    \
            accumulators[j] = operand + (float)j;                                                                      \
        for (int i = 0; i < STEP_COUNT; i++)                                                                           \
            _Pragma("GCC unroll 20") for (int j = 0; j < ACCUMULATOR_COUNT; j++) accumulators[j] = (step);             \
        for (int j = 0; j < ACCUMULATOR_COUNT; j++)                                                                    \
            total += accumulators[j];                                                                                  \
        volatile vector sink = total;                                                                                  \
        return sink[0];                                                                                                \
    }

/* Reads sequentially or as several streams (`multi_stream`). Which is faster depends on the cache level. */
#define DEFINE_SET(name, attributes, width)                                                                            \
    DEFINE_MULTIPLY_ADD(name##_multiply_add, attributes, width, accumulators[j] * operand + operand)                   \
    attributes static int name##_read(const char *memory, size_t size, bool multi_stream)                              \
    {                                                                                                                  \
        typedef int vector __attribute__((vector_size(width)));                                                        \
        const size_t count = size / (width) / STREAM_COUNT, stream_stride = multi_stream ? count : 1,                  \
                     step = multi_stream ? 1 : STREAM_COUNT;                                                           \
        const volatile vector *next = (const volatile vector *)memory;                                                 \
        vector last = {0};                                                                                             \
        for (size_t i = 0; i < count; i++, next += step)                                                               \
            _Pragma("GCC unroll 4") for (size_t j = 0; j < STREAM_COUNT; j++) last = next[j * stream_stride];          \
        return last[0];                                                                                                \
    }                                                                                                                  \
    static const instruction_set name = {#name, width, name##_multiply_add, name##_read};
/* NOLINTEND(bugprone-macro-parentheses) */

DEFINE_SET(baseline, , 16)
#ifdef __x86_64__
DEFINE_SET(avx2, __attribute__((target("avx2,fma"))), 32)
DEFINE_SET(avx512, __attribute__((target("avx512f"))), 64)
DEFINE_MULTIPLY_ADD(bf16_dot, __attribute__((target("avx512f,avx512bf16"))), 64,
                    _mm512_dpbf16_ps(accumulators[j], (__m512bh)operand, (__m512bh)operand))
#endif

/* The widest that the CPU supports, unless a forced kernel is named for a narrower one. */
static const instruction_set *select_instruction_set(const bench_worker *worker)
{
    (void)worker;
#ifdef __x86_64__
    const bool any = !worker->kernel[0] || strstr(worker->kernel, "avx512");
    if (any && __builtin_cpu_supports("avx512f"))
        return &avx512;
    if ((any || strstr(worker->kernel, "avx2")) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2;
#endif
    return &baseline;
}

static void read_model(char model[128])
{
    char line[256];
    FILE *file = fopen("/proc/cpuinfo", "r");
    while (file && fgets(line, sizeof line, file) && sscanf(line, "model name : %127[^\n]", model) != 1)
        continue;
    if (file)
        fclose(file);
}

/* The most L3 that the threads could use: each may have a slice to itself, where sysconf gives the whole chip's. */
static int64_t get_usable_l3_bytes(int threads)
{
    char kilobytes[32];
    FILE *file = fopen("/sys/devices/system/cpu/cpu0/cache/index3/size", "r");
    const int64_t slice =
        strtoll(file && fgets(kilobytes, sizeof kilobytes, file) ? kilobytes : "32768", NULL, 10) * 1024;
    if (file)
        fclose(file);
    return affine_max(slice, affine_min(slice * threads, sysconf(_SC_LEVEL3_CACHE_SIZE)));
}

static affine_status identify(bench_worker *worker, int64_t *cache_bytes)
{
    char model[128] = "CPU";
    read_model(model);
    snprintf(worker->version, sizeof worker->version, "%s, %s, %d threads", model, select_instruction_set(worker)->name,
             worker->threads);
    *cache_bytes = get_usable_l3_bytes(worker->threads);
    return AFFINE_OK;
}

static double measure_flops(float (*multiply_add)(float), int lanes, int threads)
{
    static volatile float factor = 0.5F;
    double seconds = 0;
    for (int pass = 0; pass < 2; pass++) {
        const double start = bench_get_seconds();
#pragma omp parallel num_threads(threads)
        multiply_add(factor);
        seconds = bench_get_seconds() - start;
    }
    return 2.0 * lanes * ACCUMULATOR_COUNT * STEP_COUNT * threads / seconds;
}

static double measure_peak_flops(const bench_worker *worker, affine_dtype dtype)
{
    const instruction_set *set = select_instruction_set(worker);
    const int lanes = set->width / (int)affine_dtype_size(affine_get_accumulator_dtype(dtype));
    const double flops = measure_flops(set->multiply_add, lanes, worker->threads);
#ifdef __x86_64__
    if (dtype == AFFINE_BF16 && (!worker->kernel[0] || strstr(worker->kernel, "bf16")) &&
        __builtin_cpu_supports("avx512bf16"))
        return fmax(flops, measure_flops(bf16_dot, 2 * lanes, worker->threads));
#endif
    return flops;
}

/* Each thread reads its own partition repeatedly, as it would its partition of a layer's weights. */
static double measure_bandwidth(const bench_worker *worker, const char *memory, size_t partition_bytes,
                                bool multi_stream)
{
    const instruction_set *set = select_instruction_set(worker);
    const int64_t passes = worker->quick ? 1 : (int64_t)ceil(min_read_bytes / (double)partition_bytes);
    const double start = bench_get_seconds();
#pragma omp parallel num_threads(worker->threads)
    for (int64_t pass = 0; pass < passes; pass++)
        set->read(memory + (size_t)omp_get_thread_num() * partition_bytes, partition_bytes, multi_stream);
    return (double)passes * (double)partition_bytes * worker->threads / (bench_get_seconds() - start);
}

static affine_status measure(const bench_worker *worker, affine_dtype dtype, size_t working_set,
                             bench_ceilings *ceilings)
{
    static char *memory;
    static size_t size;
    const size_t partition_bytes =
        (size_t)affine_round_up(affine_max((int64_t)working_set / worker->threads, 8192), BENCH_ALIGNMENT);
    if (size < partition_bytes * (size_t)worker->threads) {
        free(memory);
        size = 0;
        AFFINE_TRY(bench_host.allocate(partition_bytes * (size_t)worker->threads, &memory));
        size = partition_bytes * (size_t)worker->threads;
#pragma omp parallel num_threads(worker->threads)
        memset(memory + (size_t)omp_get_thread_num() * partition_bytes, 1, partition_bytes);
    }
    ceilings->flops = measure_peak_flops(worker, dtype);
    for (int pass = 0; pass < 4; pass++)
        ceilings->bandwidth = fmax(ceilings->bandwidth, measure_bandwidth(worker, memory, partition_bytes, pass % 2));
    return AFFINE_OK;
}

const bench_peak_probe bench_cpu_probe = {identify, measure};

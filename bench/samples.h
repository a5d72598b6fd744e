/* Sampled expected values of a case's outputs, and the comparison of a contender's results with them. */
#ifndef AFFINE_BENCH_SAMPLES_H
#define AFFINE_BENCH_SAMPLES_H

#include "case.h"

enum { BENCH_OUTPUT_COUNT = BENCH_TENSOR_COUNT - BENCH_Y, BENCH_MAX_SAMPLES = 512 };

typedef struct {
    int count;
    int64_t indices[BENCH_MAX_SAMPLES];
    double values[BENCH_MAX_SAMPLES];
} bench_samples;

typedef struct {
    bench_samples outputs[BENCH_OUTPUT_COUNT];
} bench_expected;

/* The shared memory file holds the tensor buffer and then the expected values. */
static inline size_t bench_get_shared_bytes(const bench_case *spec)
{
    return spec->buffer_bytes + sizeof(bench_expected);
}

static inline bench_expected *bench_get_expected(const bench_case *spec, const char *shared_memory)
{
    return (bench_expected *)(shared_memory + spec->buffer_bytes);
}

typedef affine_status bench_copy_function(void *destination, const void *source, size_t size);

/* Sets *error to the largest |actual - expected| / |expected| of any output, with norms over its samples, or to Inf if
 * a result is NaN. `copy` reads the memory of tensor_buffer. */
affine_status bench_compute_error(const bench_case *spec, const char *tensor_buffer, const bench_expected *expected,
                                  bench_copy_function *copy, double *error);
/* The largest error that counts as correct. */
double bench_get_tolerance(const bench_case *spec);
/* What to add to it for a contender that quantizes x: to E4M3 on a GPU, and to int8 on the CPU. */
static inline double bench_get_quantization_tolerance(bool is_gpu)
{
    return is_gpu ? 0x1p-4 : 0x1p-6;
}

#endif

#include "worker/worker.h"

#include <stdlib.h>
#include <string.h>

static affine_status allocate(size_t size, char **memory)
{
    if (!(*memory = aligned_alloc(BENCH_ALIGNMENT, size)))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %zu bytes", size);
    return AFFINE_OK;
}

static affine_status copy(void *destination, const void *source, size_t size)
{
    memcpy(destination, source, size);
    return AFFINE_OK;
}

static affine_status time_calls(bench_mode mode, bench_call_function *calls, int64_t count, double *seconds)
{
    (void)mode;
    AFFINE_TRY(calls(count));
    const double start = bench_get_seconds();
    AFFINE_TRY(calls(count));
    *seconds = bench_get_seconds() - start;
    return AFFINE_OK;
}

const bench_device bench_host = {.allocate = allocate, .release = free, .copy = copy, .time = time_calls};

/* Peak arithmetic rate and bandwidth, measured by a worker that is scheduled among the contenders.
 *
 *     {"machine": {}}                    {"cache"}: bytes of the last-level cache
 *     {"ceilings": {"dtype", "bytes"}}   {"flops", "bandwidth", "launch"} for a working set of that size */
#ifndef AFFINE_BENCH_WORKER_CEILINGS_H
#define AFFINE_BENCH_WORKER_CEILINGS_H

#include "worker/worker.h"

typedef struct {
    double flops, bandwidth; /* per second */
    double launch;           /* seconds that the host takes to queue an empty kernel; 0 on the CPU */
} bench_ceilings;

typedef struct {
    /* Sets worker->version to the name of the hardware. */
    affine_status (*identify)(bench_worker *worker, int64_t *cache_bytes);
    affine_status (*measure)(const bench_worker *worker, affine_dtype dtype, size_t working_set,
                             bench_ceilings *ceilings);
} bench_peak_probe;

extern const bench_peak_probe bench_cpu_probe, bench_gpu_probe;

#endif

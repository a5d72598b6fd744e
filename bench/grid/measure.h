/* Verifies and times every kernel on one problem, with the autotuner's operands and timer. */
#ifndef AFFINE_BENCH_GRID_MEASURE_H
#define AFFINE_BENCH_GRID_MEASURE_H

#include "core/device.h"
#include "protocol.h"

enum { BENCH_MAX_KERNELS = 32, BENCH_NO_KERNEL = -1 };

/* Shared with the parent process, which reads it after a crash. Kernels are indices into the device's table. */
typedef struct {
    int kernel, variant; /* what is running; BENCH_NO_KERNEL between problems */
    bool is_excluded[BENCH_MAX_KERNELS];
    unsigned timeout_seconds; /* after which a candidate counts as hung */
} bench_kernel_progress;

/* Adds "kernels", "trials" and "failures" to `record`, as docs/gpu-check.md describes them. A wrong result is one of
 * the failures; any status but AFFINE_OK means that the device is unusable. */
affine_status bench_measure_problem(affine_device_state *device, const affine_problem *problem,
                                    bool should_time_variants, bench_kernel_progress *progress, json_t *record);

#endif

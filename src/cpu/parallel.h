/* Parallel loops, on the host's parallel_for or else on the library's thread pool. */
#ifndef AFFINE_CPU_PARALLEL_H
#define AFFINE_CPU_PARALLEL_H

#include "core/device.h"
#include "cpu/loop.h"

/* Returns the minimum of the CPUs in the calling thread's affinity mask, the cgroup quota and OMP_NUM_THREADS. */
int affine_get_default_thread_count(void);

/* Calls `body` for each index in [0, count) on the executor's threads, numbered from 0, in the caller's floating-point
 * mode, and joins them. Calls may run in any order or all on one thread, so none may wait for another. */
void affine_parallel_for(const affine_executor *executor, int64_t count, affine_loop_body *body, void *argument);

/* Like affine_parallel_for, on at most `worker_count` threads. With one worker, `executor` may be NULL. */
void affine_parallel_for_workers(const affine_executor *executor, int worker_count, int64_t count,
                                 affine_loop_body *body, void *argument);

/* Returns how many threads, up to `thread_count`, to use for a workload of `cycles` single-core cycles. */
int affine_select_thread_count(double cycles, int thread_count);

#endif

/* A parallel loop, as the thread pool and the host's parallel_for run it. */
#ifndef AFFINE_CPU_LOOP_H
#define AFFINE_CPU_LOOP_H

#include "core/base.h"

#include <fenv.h>

#ifndef FE_DFL_MODE /* A C library without these C23 names, such as musl: the whole environment includes the modes. */
#define femode_t fenv_t
#define fegetmode fegetenv
#define fesetmode fesetenv
#endif

/* No two concurrent calls of one loop's body have the same `thread`, so it may index per-thread buffers. */
typedef void affine_loop_body(void *argument, int64_t index, int thread);

typedef struct {
    affine_loop_body *body;
    void *argument;
    int64_t begin, end;
    int partition_count;
    femode_t mode; /* the caller's rounding, flush-to-zero and trap modes: MXCSR on x86, FPCR on AArch64 */
} affine_loop;

/* Runs one of the loop's contiguous, near-equal index ranges. */
static inline void affine_run_partition(const affine_loop *loop, int partition, int thread)
{
    const int64_t count = loop->end - loop->begin;
    const int64_t quotient = count / loop->partition_count, remainder = count % loop->partition_count;
    const int64_t begin = loop->begin + partition * quotient + affine_min(partition, remainder);
    const int64_t end = begin + quotient + (partition < remainder);
    for (int64_t index = begin; index < end; index++)
        loop->body(loop->argument, index, thread);
}

#endif

#include "cpu/parallel.h"

#include "cpu/cgroup.h"
#include "cpu/thread_pool.h"

#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

/* OMP_NUM_THREADS is a comma-separated list with one count per nesting level. An invalid value sets no limit. */
static int64_t get_environment_thread_limit(void)
{
    const char *text = getenv("OMP_NUM_THREADS");
    if (!text)
        return INT_MAX;
    char *end;
    const long count = strtol(text, &end, 10);
    return count > 0 && (*end == '\0' || *end == ',' || *end == ' ') ? count : INT_MAX;
}

static int64_t count_allowed_cpus(void)
{
    cpu_set_t allowed[8]; /* The call fails on a mask that is shorter than the kernel's, which has up to 8,192 bits. */
    return sched_getaffinity(0, sizeof allowed, allowed) == 0 ? CPU_COUNT_S(sizeof allowed, allowed)
                                                              : affine_max(sysconf(_SC_NPROCESSORS_ONLN), 1);
}

int affine_get_default_thread_count(void)
{
    return (int)affine_min(affine_min(count_allowed_cpus(), affine_get_cgroup_cpu_limit("")),
                           get_environment_thread_limit());
}

int affine_select_thread_count(double cycles, int thread_count)
{
    /* A fork and join costs a few thousand cycles, mostly in cache line transfers between cores. */
    const double cycles_per_thread = 8000;
    return cycles >= thread_count * cycles_per_thread ? thread_count
                                                      : (int)affine_max((int64_t)(cycles / cycles_per_thread), 1);
}

/* The thread belongs to the host, so it gets its own floating-point mode back. */
static void run_host_task(void *argument, int partition)
{
    const affine_loop *loop = argument;
    femode_t host_mode;
    fegetmode(&host_mode);
    fesetmode(&loop->mode);
    affine_run_partition(loop, partition, partition);
    fesetmode(&host_mode);
}

void affine_parallel_for_workers(const affine_executor *executor, int worker_count, int64_t count,
                                 affine_loop_body *body, void *argument)
{
    if (worker_count <= 1 || count <= 1) {
        for (int64_t index = 0; index < count; index++)
            body(argument, index, 0);
        return;
    }
    affine_loop loop = {body, argument, .end = count, .partition_count = (int)affine_min(worker_count, count)};
    fegetmode(&loop.mode);
    if (executor->parallel_for)
        executor->parallel_for(executor->user, loop.partition_count, run_host_task, &loop);
    else
        affine_run_on_thread_pool(loop);
}

void affine_parallel_for(const affine_executor *executor, int64_t count, affine_loop_body *body, void *argument)
{
    affine_parallel_for_workers(executor, executor->thread_count, count, body, argument);
}

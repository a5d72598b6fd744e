/* The process's thread pool. No other file of the library creates threads. */
#ifndef AFFINE_CPU_THREAD_POOL_H
#define AFFINE_CPU_THREAD_POOL_H

#include "cpu/loop.h"

/* Runs `loop` on the calling thread and up to loop.partition_count - 1 workers. It cannot fail: with fewer workers it
 * uses fewer partitions. Thread-safe and reentrant. */
void affine_run_on_thread_pool(affine_loop loop);

#endif

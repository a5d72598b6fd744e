/* This library as a contender, through its public API alone. */
#ifndef AFFINE_BENCH_WORKER_LIBRARY_H
#define AFFINE_BENCH_WORKER_LIBRARY_H

#include "worker/worker.h"

/* `kernel`, unless NULL, is forced in place of worker->kernel. */
const bench_contender *bench_get_library_contender(affine_backend backend, const char *kernel, bool tuned);

#endif

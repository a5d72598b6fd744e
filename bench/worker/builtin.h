/* The contenders that affine-bench implements itself, each in a process of its own. */
#ifndef AFFINE_BENCH_WORKER_BUILTIN_H
#define AFFINE_BENCH_WORKER_BUILTIN_H

#include <stdbool.h>

bool bench_is_builtin(const char *name);
/* `kernel` may be NULL. Returns the exit status. */
int bench_serve_builtin(const char *name, const char *kernel);

#endif

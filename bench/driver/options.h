/* The command line. */
#ifndef AFFINE_BENCH_DRIVER_OPTIONS_H
#define AFFINE_BENCH_DRIVER_OPTIONS_H

#include "core/base.h"

/* NULL or 0 marks an omitted option whose default depends on the machine. */
typedef struct {
    const char *device, *cache, *kernel, *modifiers, *json, *checkpoint, *rows;
    char *contenders;
    int threads, rounds, timeout, time_limit;
    bool pytorch, transposed, quick;
    char **names; /* of suites and cases; ends with NULL */
} bench_options;

/* Exits after --help and --list, and with status 2 after a usage error. */
bench_options bench_read_options(int argc, char **argv);

#endif

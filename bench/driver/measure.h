/* Measurement of one case: each contender's output is verified, then the contenders are timed in alternation. */
#ifndef AFFINE_BENCH_DRIVER_MEASURE_H
#define AFFINE_BENCH_DRIVER_MEASURE_H

#include "driver/process.h"
#include "driver/suites.h"

enum { BENCH_MAX_CONTENDERS = 32, BENCH_MAX_ROUNDS = 1000 };

typedef struct {
    bench_setup setup;
    bench_process contenders[BENCH_MAX_CONTENDERS], ceilings;
    int contender_count, rounds;
    bool cold;
    int64_t cache_bytes; /* of the last-level cache */
    bench_model model;
    bool failed; /* whether any contender has failed or produced a wrong result */
} bench_run;

/* Adds the measurements to `entry`. A contender's failure is recorded there; the status covers the whole case. */
affine_status bench_measure_case(bench_run *run, json_t *entry);

#endif

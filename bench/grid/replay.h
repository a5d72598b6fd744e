/* Checks today's heuristics against the timings in a results file. Needs no GPU. */
#ifndef AFFINE_BENCH_GRID_REPLAY_H
#define AFFINE_BENCH_GRID_REPLAY_H

#include "core/base.h"

/* Prints each problem on which the heuristics choose badly, and adds their number to *failure_count. */
affine_status bench_replay_file(const char *path, int *failure_count);

#endif

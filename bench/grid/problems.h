/* The problems that affine-grid times. */
#ifndef AFFINE_BENCH_GRID_PROBLEMS_H
#define AFFINE_BENCH_GRID_PROBLEMS_H

#include "case.h"

enum { BENCH_MAX_GRID_PROBLEMS = 1000 };

/* Each problem is one GEMM of a single-layer case, named by its output. */
typedef struct {
    struct bench_grid_problem {
        bench_case_text case_text;
        int output;
    } problems[BENCH_MAX_GRID_PROBLEMS];
    int count;
} bench_grid;

/* Adds a forward case's GEMM, or both of a backward case's. */
affine_status bench_add_grid_case(bench_grid *grid, const char *text);
affine_status bench_add_default_grid(bench_grid *grid);

#endif

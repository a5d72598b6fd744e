/* The GEMMs of a case, as the library's problems. */
#ifndef AFFINE_BENCH_GEMM_H
#define AFFINE_BENCH_GEMM_H

#include "case.h"
#include "core/problem.h"

/* The problem that computes `output` of `layer`. `output` is BENCH_Y, BENCH_GRAD_X or BENCH_GRAD_WEIGHT. */
affine_problem bench_make_problem(const bench_case *spec, int layer, int output);

#endif

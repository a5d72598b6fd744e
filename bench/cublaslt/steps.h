/* A case as a sequence of steps, each one cuBLASLt call and at most one elementwise kernel. */
#ifndef AFFINE_BENCH_CUBLASLT_STEPS_H
#define AFFINE_BENCH_CUBLASLT_STEPS_H

#include "cublaslt/elementwise.h"
#include "cublaslt/matmul.h"
#include "worker/worker.h"

/* One division of a step between cuBLASLt's epilogue and the elementwise kernel. */
typedef struct {
    bench_matmul matmul;
    bool has_fused_bias, has_fused_residual, needs_kernel;
    bench_elementwise_shape kernel_shape;
} bench_fusion;

/* A step has the fullest fusion that cuBLASLt can express, and also none if that differs. */
enum { BENCH_MAX_FUSIONS = 2 };

typedef struct {
    int fusion, algorithm;
    double seconds;
} bench_candidate;

typedef struct {
    int x, w, bias, residual, y; /* a tensor of the case, or an intermediate of steps.c */
    bench_fusion fusions[BENCH_MAX_FUSIONS];
    bench_candidate selected;
} bench_step;

typedef struct {
    bench_step steps[BENCH_MAX_LAYERS];
    int step_count;
    char *intermediates[3], *gradient_workspace;
} bench_steps;

/* Plans the worker's case. Destroy `steps` whatever the status. */
affine_status bench_create_steps(const bench_worker *worker, bench_steps *steps);
void bench_destroy_steps(bench_steps *steps);

/* Enqueues the elementwise kernel that precedes the steps of a backward case, if it has one. */
affine_status bench_run_prologue(const bench_worker *worker, const bench_steps *steps, int64_t copy);
/* Enqueues the selected candidate of step `index`. */
affine_status bench_run_step(const bench_worker *worker, const bench_steps *steps, int index, int64_t copy);

#endif

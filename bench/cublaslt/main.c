/* cuBLASLt as a contender, used as a well-tuned program would use it: cached descriptors, its own epilogues, and for
 * each GEMM the fastest of its heuristic's algorithms that gives the right result. It does not link affine. */
#include "cublaslt/relu_nan.h"
#include "cublaslt/steps.h"
#include "samples.h"
#include "worker/gpu.h"

#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CANDIDATES = BENCH_MAX_FUSIONS * BENCH_MAX_MATMUL_ALGORITHMS, RETIME_ROUNDS = 2, MAX_BATCH_CALLS = 256 };

static const double min_batch_seconds = 500e-6;
/* A candidate is timed again if it is this close to the fastest. The first timing may be of one call. */
static const double retime_ratio = 1.3, retime_margin_seconds = 3e-6;

typedef struct {
    bench_candidate candidates[MAX_CANDIDATES]; /* fastest first */
    int count;
} ranking;

static bench_steps steps;
static const bench_worker *loaded_worker;
static int timed_step;

static affine_status open_library(bench_worker *worker)
{
    if (worker->device != &bench_gpu)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it runs only on a GPU");
    snprintf(worker->version, sizeof worker->version, "cuBLASLt %zu", cublasLtGetVersion());
    return bench_open_cublaslt(worker->stream);
}

static affine_status run(const bench_worker *worker, int algorithm, int64_t copy)
{
    (void)algorithm;
    AFFINE_TRY(bench_run_prologue(worker, &steps, copy));
    for (int i = 0; i < steps.step_count; i++)
        AFFINE_TRY(bench_run_step(worker, &steps, i, copy));
    return AFFINE_OK;
}

static affine_status run_timed_step(int64_t call_count)
{
    for (int64_t i = 0; i < call_count; i++)
        AFFINE_TRY(bench_run_step(loaded_worker, &steps, timed_step, i % loaded_worker->copy_count));
    return AFFINE_OK;
}

/* Times the candidate from a graph, with the buffer rotation of the final measurement, and keeps its best time. */
static affine_status time_candidate(bench_candidate *candidate)
{
    const double batch_calls = fmin(ceil(min_batch_seconds / candidate->seconds), MAX_BATCH_CALLS);
    const int64_t call_count = affine_round_up(affine_max((int64_t)batch_calls, 1), loaded_worker->copy_count);
    double seconds;
    steps.steps[timed_step].selected = *candidate;
    AFFINE_TRY(bench_gpu.time(BENCH_GRAPH, run_timed_step, call_count, &seconds));
    candidate->seconds = fmin(candidate->seconds, seconds / (double)call_count);
    return AFFINE_OK;
}

static int compare_seconds(const void *left, const void *right)
{
    const double difference = ((const bench_candidate *)left)->seconds - ((const bench_candidate *)right)->seconds;
    return (difference > 0) - (difference < 0);
}

/* The first call is outside a capture, since it may load a module or reject the algorithm. */
static affine_status screen_candidates(bench_step *step, ranking *ranked)
{
    for (int fusion = 0; fusion < BENCH_MAX_FUSIONS; fusion++) {
        for (int algorithm = 0; algorithm < step->fusions[fusion].matmul.algorithm_count; algorithm++) {
            step->selected = ranked->candidates[ranked->count] = (bench_candidate){fusion, algorithm, INFINITY};
            const affine_status status = run_timed_step(1);
            if (status == AFFINE_ERROR_UNSUPPORTED)
                continue;
            AFFINE_TRY(status);
            AFFINE_TRY(time_candidate(&ranked->candidates[ranked->count++]));
        }
    }
    return ranked->count > 0 ? AFFINE_OK : AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has no algorithm for this case");
}

static affine_status rank_candidates(bench_step *step, ranking *ranked)
{
    AFFINE_TRY(screen_candidates(step, ranked));
    qsort(ranked->candidates, (size_t)ranked->count, sizeof(bench_candidate), compare_seconds);
    for (int round = 0; round < RETIME_ROUNDS && !loaded_worker->quick; round++) {
        const double max_seconds = retime_ratio * ranked->candidates[0].seconds + retime_margin_seconds;
        for (int i = 0; i < ranked->count && ranked->candidates[i].seconds < max_seconds; i++)
            AFFINE_TRY(time_candidate(&ranked->candidates[i]));
        qsort(ranked->candidates, (size_t)ranked->count, sizeof(bench_candidate), compare_seconds);
    }
    step->selected = ranked->candidates[0];
    return AFFINE_OK;
}

/* Runs the selected candidates on outputs that start as NaN, and compares the results with the driver's samples. */
static affine_status measure_error(const bench_worker *worker, double *error)
{
    const bench_case *spec = &worker->spec;
    BENCH_CUDA(cudaMemsetAsync(worker->device_buffers + spec->outputs_offset, 0xFF,
                               spec->buffer_bytes - spec->outputs_offset, worker->stream));
    AFFINE_TRY(run(worker, 0, 0));
    return bench_compute_error(spec, worker->device_buffers, bench_get_expected(spec, worker->host_buffer),
                               bench_gpu.copy, error);
}

/* While the result is wrong, gives each step in turn its next candidates, and keeps the most accurate. If no
 * combination is right, the driver reports the error. */
static affine_status replace_wrong_candidates(const bench_worker *worker, const ranking *rankings)
{
    const double tolerance = bench_get_tolerance(&worker->spec);
    double min_error;
    AFFINE_TRY(measure_error(worker, &min_error));
    for (int i = 0; i < steps.step_count; i++) {
        bench_candidate best = steps.steps[i].selected;
        for (int rank = 1; rank < rankings[i].count && min_error > tolerance; rank++) {
            double error;
            steps.steps[i].selected = rankings[i].candidates[rank];
            AFFINE_TRY(measure_error(worker, &error));
            if (error <= tolerance || error < min_error / 2) { /* A smaller gain is rounding noise. */
                min_error = error;
                best = rankings[i].candidates[rank];
            }
        }
        steps.steps[i].selected = best;
    }
    return AFFINE_OK;
}

/* Such as "0, 2 + kernel": each step's algorithm in the heuristic's order, and whether a kernel follows it. */
static const char *format_selection(void)
{
    static char text[16 * (BENCH_MAX_LAYERS + 1)];
    char *end = text + sprintf(text, "algorithm");
    for (int i = 0; i < steps.step_count; i++) {
        const bench_step *step = &steps.steps[i];
        end += sprintf(end, "%s %d%s", i > 0 ? "," : "", step->selected.algorithm,
                       step->fusions[step->selected.fusion].needs_kernel ? " + kernel" : "");
    }
    return text;
}

static affine_status load(bench_worker *worker)
{
    ranking rankings[BENCH_MAX_LAYERS] = {0};
    loaded_worker = worker;
    AFFINE_TRY(bench_create_steps(worker, &steps));
    AFFINE_TRY(bench_run_prologue(worker, &steps, 0));
    for (timed_step = 0; timed_step < steps.step_count; timed_step++) /* in order, so that each has real inputs */
        AFFINE_TRY(rank_candidates(&steps.steps[timed_step], &rankings[timed_step]));
    AFFINE_TRY(replace_wrong_candidates(worker, rankings));
    worker->algorithms[0] = format_selection();
    return AFFINE_OK;
}

static void unload(void)
{
    bench_destroy_steps(&steps);
}

int main(int argc, char **argv)
{
    if (argc == 1)
        return bench_serve(&(bench_contender){.open = open_library, .load = load, .run = run, .unload = unload},
                           &bench_gpu);
    if (argc > 2 || strcmp(argv[1], "--relu-nan") != 0)
        errx(2, "the only option is --relu-nan, which reports whether the ReLU epilogue propagates NaN");
    if (bench_print_relu_nan_report() != AFFINE_OK)
        errx(1, "%s", affine_last_error());
    return 0;
}

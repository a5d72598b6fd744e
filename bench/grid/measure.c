#include "grid/measure.h"

#include "dispatch/block_search.h"
#include "dispatch/tuning_operands.h"

#include <math.h>
#include <unistd.h>

enum { DEFAULT_ROUNDS = 3, BATCH_MULTIPLE = 4 };

/* A kernel that is slower than the fastest by this factor gets no further rounds, and its other variants no timing. */
static const double prune_ratio = 2;
/* A call this long is timed well enough alone. */
static const double long_call_seconds = 1e-3;

typedef struct {
    affine_blocked_plan *plan; /* NULL if the candidate does not exist or has failed */
    int kernel;
    double estimate, seconds; /* of a single call, and the minimum over batches */
} candidate;

typedef struct {
    affine_device_state *device;
    const affine_problem *problem;
    affine_tuning_operands *operands;
    bench_kernel_progress *progress;
    json_t *kernels, *trials, *failures;
    candidate defaults[BENCH_MAX_KERNELS];
    int kernel_count;
} measurement;

/* If the kernel hangs, SIGALRM ends the process. */
static void mark_running(const measurement *state, int kernel, int variant)
{
    state->progress->kernel = kernel;
    state->progress->variant = variant;
    alarm(kernel == BENCH_NO_KERNEL ? 0 : state->progress->timeout_seconds);
}

static affine_status create_candidate(const measurement *state, int index, int variant, candidate *created)
{
    const affine_kernel *kernel = state->device->ops->kernels[index];
    mark_running(state, index, variant);
    *created = (candidate){.kernel = index, .seconds = INFINITY};
    affine_status status = affine_plan_within_limit(state->device, kernel, variant, state->problem,
                                                    AFFINE_GPU_WORKSPACE_LIMIT_BYTES, &created->plan);
    if (status == AFFINE_OK)
        status = affine_verify_plan(state->operands, created->plan, 1);
    if (status == AFFINE_OK)
        return AFFINE_OK;
    affine_blocked_plan_destroy(created->plan);
    created->plan = NULL;
    if (status != AFFINE_ERROR_UNSUPPORTED)
        json_array_append_new(state->failures,
                              json_sprintf("%s, variant %d: %s", kernel->name, variant, affine_last_error()));
    else if (variant == 0 && affine_kernel_supports(kernel, state->problem, &state->device->properties))
        json_object_set_new(state->kernels, kernel->name, json_null());
    return status == AFFINE_ERROR_UNSUPPORTED ? AFFINE_OK : state->device->ops->synchronize(state->device);
}

/* The estimate sets the call count, so dividing it makes the batch up to `multiple` times the autotuner's. */
static affine_status time_batch(const measurement *state, candidate *timed, int multiple)
{
    double seconds = fmin(timed->estimate, timed->seconds) / multiple;
    mark_running(state, timed->kernel, timed->plan->plans->variant);
    AFFINE_TRY(affine_time_plan(state->operands, timed->plan, &seconds));
    timed->seconds = fmin(timed->seconds, seconds);
    return AFFINE_OK;
}

static bool is_competitive(const measurement *state, const candidate *tested)
{
    for (int i = 0; i < state->kernel_count; i++)
        if (tested->seconds > prune_ratio * state->defaults[i].seconds)
            return false;
    return tested->plan != NULL;
}

static affine_status screen_default(const measurement *state, int index, candidate *screened)
{
    *screened = (candidate){.seconds = INFINITY};
    if (!state->progress->is_excluded[index])
        AFFINE_TRY(create_candidate(state, index, 0, screened));
    if (!screened->plan)
        return AFFINE_OK;
    AFFINE_TRY(affine_time_plan(state->operands, screened->plan, &screened->estimate));
    if (screened->estimate < long_call_seconds)
        return time_batch(state, screened, 1);
    screened->seconds = screened->estimate;
    return AFFINE_OK;
}

/* The kernels alternate, so that a drifting clock affects all of them. The replay resolves 3%, which needs long
 * batches. */
static affine_status time_defaults(measurement *state)
{
    while (state->kernel_count < BENCH_MAX_KERNELS && state->device->ops->kernels[state->kernel_count]) {
        const int index = state->kernel_count++;
        AFFINE_TRY(screen_default(state, index, &state->defaults[index]));
    }
    for (int round = 1; round < DEFAULT_ROUNDS; round++)
        for (int i = 0; i < state->kernel_count; i++)
            if (is_competitive(state, &state->defaults[i]))
                AFFINE_TRY(time_batch(state, &state->defaults[i], BATCH_MULTIPLE));
    return AFFINE_OK;
}

static void record_trial(const measurement *state, const candidate *timed)
{
    json_array_append_new(state->trials,
                          json_pack("[sifs]", timed->plan->plans->kernel->name, timed->plan->plans->variant,
                                    timed->seconds * 1e6, timed->plan->plans->detail));
}

/* Appends the best time, and the variant that has it, to `times`. */
static affine_status time_variants(const measurement *state, const candidate *default_candidate, json_t *times)
{
    double best_seconds = default_candidate->seconds;
    int best_variant = 0;
    for (int variant = 1; variant < default_candidate->plan->plans->kernel->variant_count; variant++) {
        candidate other;
        AFFINE_TRY(create_candidate(state, default_candidate->kernel, variant, &other));
        if (!other.plan)
            continue;
        other.estimate = default_candidate->seconds;
        const affine_status status = time_batch(state, &other, 1);
        if (status == AFFINE_OK)
            record_trial(state, &other);
        affine_blocked_plan_destroy(other.plan);
        AFFINE_TRY(status);
        if (other.seconds < best_seconds) {
            best_seconds = other.seconds;
            best_variant = variant;
        }
    }
    json_array_append_new(times, json_real(best_seconds * 1e6));
    json_array_append_new(times, json_integer(best_variant));
    return AFFINE_OK;
}

static affine_status measure_kernels(measurement *state, bool should_time_variants)
{
    AFFINE_TRY(affine_tuning_operands_create(state->device, state->problem, true, &state->operands));
    AFFINE_TRY(time_defaults(state));
    for (const candidate *timed = state->defaults; timed < state->defaults + state->kernel_count; timed++) {
        if (!timed->plan)
            continue;
        json_t *times = json_pack("[f]", timed->seconds * 1e6);
        json_object_set_new(state->kernels, timed->plan->plans->kernel->name, times);
        record_trial(state, timed);
        if (should_time_variants && is_competitive(state, timed))
            AFFINE_TRY(time_variants(state, timed, times));
    }
    mark_running(state, BENCH_NO_KERNEL, 0);
    return AFFINE_OK;
}

affine_status bench_measure_problem(affine_device_state *device, const affine_problem *problem,
                                    bool should_time_variants, bench_kernel_progress *progress, json_t *record)
{
    measurement state = {device,
                         problem,
                         .progress = progress,
                         .kernels = json_object(),
                         .trials = json_array(),
                         .failures = json_array()};
    json_object_update_new(
        record, json_pack("{sososo}", "kernels", state.kernels, "trials", state.trials, "failures", state.failures));
    const affine_status status = measure_kernels(&state, should_time_variants);
    for (int i = 0; i < state.kernel_count; i++)
        affine_blocked_plan_destroy(state.defaults[i].plan);
    affine_tuning_operands_destroy(state.operands);
    return status;
}

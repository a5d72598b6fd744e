/* The autotuner has two phases per problem. Screening verifies and times every candidate. Confirmation times the
 * fastest candidate against the default plan again, because the minimum of many noisy timings is biased low. */
#include "dispatch/autotune.h"

#include "dispatch/tuning_operands.h"

#include <math.h>
#include <stdio.h>

enum { SCREENING_TIMING_COUNT = 3, CONFIRMATION_ROUND_COUNT = 7, MIN_CONFIRMATION_WINS = 6 };

static const double min_speedup = 1.02;   /* required to win a confirmation round */
static const double retime_ratio = 1.25;  /* a candidate this much slower than the fastest is not timed again */
static const double prune_seconds = 1e-3; /* beyond retime_ratio by this much, one call is enough to prune */

typedef struct {
    affine_blocked_plan *plan; /* NULL if there is no candidate */
    double seconds;
} tuning_candidate;

typedef struct {
    affine_planner *planner;
    const affine_tune_options *options;
    const affine_problem *problem;
    const affine_plan *default_plan; /* gives the baseline's kernel and variant */
    affine_tuning_operands *operands;
    tuning_candidate baseline, best; /* the default plan if it is correct; the fastest other candidate */
} tuning_state;

static affine_status verify_and_time(tuning_state *state, tuning_candidate *candidate)
{
    const double fastest_seconds = fmin(state->baseline.seconds, state->best.seconds);
    AFFINE_TRY(affine_verify_plan(state->operands, candidate->plan, 1));
    AFFINE_TRY(affine_time_plan(state->operands, candidate->plan, &candidate->seconds));
    if (candidate->seconds > retime_ratio * fastest_seconds + prune_seconds)
        return AFFINE_OK;
    for (int i = 0; i < SCREENING_TIMING_COUNT && (i == 0 || candidate->seconds < retime_ratio * fastest_seconds);
         i++) {
        double seconds = candidate->seconds;
        AFFINE_TRY(affine_time_plan(state->operands, candidate->plan, &seconds));
        candidate->seconds = i == 0 ? seconds : fmin(seconds, candidate->seconds);
    }
    return AFFINE_OK;
}

static void report_trial(const tuning_state *state, const affine_kernel *kernel, int variant,
                         const tuning_candidate *candidate, bool correct)
{
    const affine_problem_text problem = affine_format_problem(state->problem);
    const affine_trial trial = {.problem = problem.text,
                                .kernel = kernel->name,
                                .variant = variant,
                                .detail = candidate->plan ? candidate->plan->plans[0].detail : "",
                                .correct = correct,
                                .microseconds = correct ? candidate->seconds * 1e6 : 0};
    if (state->planner->log && !correct)
        fprintf(stderr, "affine: %s: rejecting %s, variant %d: %s\n", problem.text, kernel->name, trial.variant,
                affine_last_error());
    if (state->options && state->options->on_trial)
        state->options->on_trial(&trial, state->options->user);
}

/* Replaces *incumbent if the candidate is correct and faster. A failing candidate is skipped, unless the error is out
 * of memory (which does not indicate a bad candidate) or the device is left unusable. */
static affine_status try_candidate(tuning_state *state, const affine_kernel *kernel, int variant,
                                   tuning_candidate *incumbent)
{
    affine_device_state *device = state->planner->device;
    tuning_candidate candidate = {.seconds = 0};
    affine_status status =
        affine_planner_plan_variant(state->planner, kernel, variant, state->problem, &candidate.plan);
    if (status == AFFINE_ERROR_UNSUPPORTED)
        return AFFINE_OK;
    if (status == AFFINE_OK)
        status = verify_and_time(state, &candidate);
    if (status != AFFINE_ERROR_MEMORY)
        report_trial(state, kernel, variant, &candidate, status == AFFINE_OK);
    if (status == AFFINE_OK && candidate.seconds < incumbent->seconds) {
        affine_blocked_plan_destroy(incumbent->plan);
        *incumbent = candidate;
        return AFFINE_OK;
    }
    affine_blocked_plan_destroy(candidate.plan);
    if (status != AFFINE_ERROR_MEMORY)
        status = affine_synchronize(device);
    if (status != AFFINE_OK)
        return AFFINE_FAIL(status, "testing kernel %s, variant %d: %s", kernel->name, variant, affine_last_error());
    return AFFINE_OK;
}

static affine_status screen_candidates(tuning_state *state)
{
    const affine_plan *default_plan = state->default_plan;
    AFFINE_TRY(try_candidate(state, default_plan->kernel, default_plan->variant, &state->baseline));
    for (const affine_kernel *const *entry = state->planner->device->ops->kernels; *entry; entry++)
        for (int variant = 0; variant < (*entry)->variant_count; variant++)
            if (*entry != default_plan->kernel || variant != default_plan->variant)
                AFFINE_TRY(try_candidate(state, *entry, variant, &state->best));
    return AFFINE_OK;
}

static affine_status confirm_best(tuning_state *state, const affine_blocked_plan **selected_plan)
{
    tuning_candidate *baseline = &state->baseline, *best = &state->best;
    *selected_plan = baseline->plan ? baseline->plan : best->plan;
    if (!*selected_plan)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "no candidate matched the reference");
    if (!baseline->plan || best->seconds >= baseline->seconds)
        return AFFINE_OK;
    int win_count = 0;
    for (int round = 0; round < CONFIRMATION_ROUND_COUNT; round++) {
        tuning_candidate *first = round % 2 ? baseline : best, *second = round % 2 ? best : baseline;
        AFFINE_TRY(affine_time_plan(state->operands, first->plan, &first->seconds));
        AFFINE_TRY(affine_time_plan(state->operands, second->plan, &second->seconds));
        win_count += best->seconds * min_speedup < baseline->seconds;
    }
    if (win_count >= MIN_CONFIRMATION_WINS)
        *selected_plan = best->plan;
    return AFFINE_OK;
}

static affine_status select_fastest_plan(tuning_state *state)
{
    affine_planner *planner = state->planner;
    const affine_blocked_plan *selected_plan;
    AFFINE_TRY(affine_tuning_operands_create(planner->device, state->problem, true, &state->operands));
    AFFINE_TRY(screen_candidates(state));
    AFFINE_TRY(confirm_best(state, &selected_plan));
    return affine_tuning_cache_add(planner->device, &planner->tuning_cache, state->problem, &selected_plan->plans[0]);
}

/* Candidates use a temporary workspace, so that the context does not retain the largest candidate's allocation. */
static affine_status select_in_temporary_workspace(void *argument)
{
    tuning_state *state = argument;
    affine_device_state *device = state->planner->device;
    const affine_workspace workspace = device->workspace;
    device->workspace = (affine_workspace){0};
    const affine_status status = select_fastest_plan(state);
    affine_blocked_plan_destroy(state->baseline.plan);
    affine_blocked_plan_destroy(state->best.plan);
    affine_tuning_operands_destroy(state->operands);
    affine_workspace_release(&device->workspace);
    device->workspace = workspace;
    return status;
}

/* A result that the planner cannot apply counts as missing. */
static affine_status tune_problem(affine_planner *planner, const affine_tune_options *options,
                                  const affine_problem *problem)
{
    affine_blocked_plan *plan = NULL;
    affine_status status = affine_planner_select_plan(planner, problem, &plan);
    if (status == AFFINE_OK && !affine_planner_is_tuned(planner, plan)) {
        tuning_state state = {
            planner, options, problem, &plan->plans[0], .baseline.seconds = INFINITY, .best.seconds = INFINITY};
        status = affine_run_isolated(planner->device, select_in_temporary_workspace, &state);
    }
    affine_blocked_plan_destroy(plan);
    if (status != AFFINE_OK)
        return AFFINE_FAIL(status, "tuning %s: %s", affine_format_problem(problem).text, affine_last_error());
    return AFFINE_OK;
}

static affine_status tune_used_problems(affine_planner *planner, const affine_tune_options *options)
{
    for (const affine_tuning_key_entry *entry = planner->used_keys.first; entry; entry = entry->next)
        AFFINE_TRY(tune_problem(planner, options, &entry->problem));
    if (planner->used_keys.has_overflowed)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "a context tunes at most %d layer shapes: tune the later ones in a new context",
                           AFFINE_MAX_TUNING_KEYS);
    return AFFINE_OK;
}

affine_status affine_autotune(affine_planner *planner, const affine_tune_options *options)
{
    AFFINE_TRY(affine_synchronize(planner->device));
    AFFINE_TRY(affine_tuning_cache_check_file(planner->tuning_cache));
    /* Partial results are applied and saved after a failure too. Those steps may replace the first error's message. */
    affine_status status = tune_used_problems(planner, options);
    char message[1024];
    snprintf(message, sizeof message, "%s", affine_last_error());
    const affine_status apply_status = affine_planner_apply_tuning(planner);
    if (status == AFFINE_OK && (status = apply_status) != AFFINE_OK)
        snprintf(message, sizeof message, "%s", affine_last_error());
    AFFINE_TRY(affine_tuning_cache_save(planner->tuning_cache));
    return status == AFFINE_OK ? AFFINE_OK : AFFINE_FAIL(status, "%s", message);
}

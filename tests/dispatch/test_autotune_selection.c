/* The autotuner's selection and its tuning file, on a mock device whose kernels have configurable durations and faults.
 */
#include "context.h"
#include "reference/reference.h"
#include "support/test.h"

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef enum {
    NO_FAULT,
    WRONG_OUTPUT,
    WRONG_PREACTIVATION,
    SKIPPED_COLUMN,
    NO_OUTPUT,
    DEVICE_ERROR,
    UNSUPPORTED_ERROR,
    FAST_OUTLIER
} fault;

enum { ROWS = 3, IN = 8, OUT = 40, VARIANT_COUNT = 8, MOCK_WORKSPACE_BYTES = 1 << 20 };

/* mock_kernel's variants; microseconds = 0 marks an absent one. default_kernel runs for 10 microseconds. */
static struct variant {
    double microseconds;
    fault fault;
} variants[VARIANT_COUNT];
static const char *device_id;
static double device_clock;
static bool is_timing; /* timed runs skip the computation, because their outputs are not checked */
static int timings_since_plan, trial_count, rejected_count, last_variant, weight_change_count;
static char directory[] = "/tmp/affine-tuner-XXXXXX", path[64];

static void compute_outputs(const affine_problem *problem, const affine_operands *operands, fault injected_fault)
{
    for (int64_t i = 0; i < problem->m && !is_timing; i++) {
        for (int64_t j = 0; j < problem->n; j++) {
            const affine_reference_output reference =
                affine_compute_reference(problem, operands, 0, i, j, (affine_tolerance){0});
            const double error = i == problem->m - 1 && j == problem->n - 1 ? 1e-3 : 0;
            if (injected_fault == SKIPPED_COLUMN && j == 17)
                continue;
            affine_store(operands->y, AFFINE_F32, i * OUT + j,
                         reference.y.value + error * (injected_fault == WRONG_OUTPUT));
            affine_store(operands->preactivation, AFFINE_F32, i * OUT + j,
                         reference.z[0].value + error * (injected_fault == WRONG_PREACTIVATION));
        }
    }
}

static affine_status run_default(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    static const void *weight;
    const affine_matrix x = {(void *)operands->x, AFFINE_F32, ROWS, IN, IN};
    assert_int_equal(affine_make_layout(x, 1).alignment, plan->problem.x.alignment);
    weight_change_count += operands->w != weight;
    weight = operands->w;
    compute_outputs(&plan->problem, operands, NO_FAULT);
    device_clock += 10e-6;
    last_variant = -1;
    return AFFINE_OK;
}

static affine_status plan_mock(affine_device_state *device, affine_plan *plan)
{
    timings_since_plan = 0;
    plan->workspace_bytes = MOCK_WORKSPACE_BYTES;
    return plan->variant < VARIANT_COUNT && variants[plan->variant].microseconds > 0
               ? AFFINE_OK
               : affine_fail_unknown_variant(plan);
}

static affine_status run_mock(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const struct variant *variant = &variants[plan->variant];
    if (variant->fault == DEVICE_ERROR || variant->fault == UNSUPPORTED_ERROR)
        return affine_fail(variant->fault == DEVICE_ERROR ? AFFINE_ERROR_DEVICE : AFFINE_ERROR_UNSUPPORTED,
                           "injected failure");
    if (variant->fault != NO_OUTPUT)
        compute_outputs(&plan->problem, operands, variant->fault);
    device_clock += variant->fault == FAST_OUTLIER && timings_since_plan == 2 ? 1e-6 : variant->microseconds * 1e-6;
    last_variant = plan->variant;
    return AFFINE_OK;
}

static affine_status time_body(affine_device_state *device, affine_status (*body)(void *), void *argument,
                               double *seconds)
{
    device_clock = 0;
    timings_since_plan++;
    is_timing = true;
    const affine_status status = body(argument);
    is_timing = false;
    *seconds = device_clock;
    return status;
}

static void format_device_id(affine_device_state *device, char *text, size_t size)
{
    snprintf(text, size, "%s", device_id);
}

static const affine_kernel default_kernel = {"default", AFFINE_BACKEND_CUSTOM, ~0U, .variant_count = 1,
                                             .run = run_default};
static const affine_kernel mock_kernel = {
    "mock", AFFINE_BACKEND_CUBLAS, ~0U, .variant_count = 32, .plan = plan_mock, .run = run_mock};

static affine_status try_create_mock_context(affine_backend backend, const affine_kernel *forced_kernel,
                                             affine_context **context)
{
    static const affine_kernel *const kernels[] = {&default_kernel, &mock_kernel, NULL};
    static const affine_heuristic heuristics[] = {{&default_kernel, NULL, "it is the default"}, {0}};
    static affine_device_ops ops;
    *context = test_create_context((affine_context_options){.threads = 1});
    affine_device_state *device = (*context)->device;
    ops = *device->ops;
    ops.kernels = kernels;
    ops.heuristics = heuristics;
    ops.measure_time = time_body;
    ops.format_device_id = format_device_id;
    device->ops = &ops;
    device->backend = backend;
    device->properties.l2_bytes = 4096;
    (*context)->planner.forced_kernel = forced_kernel;
    return affine_tuning_cache_open(device, forced_kernel, path, &(*context)->planner.tuning_cache);
}

static affine_context *create_mock_context(affine_backend backend, const affine_kernel *forced_kernel)
{
    affine_context *context;
    assert_ok(try_create_mock_context(backend, forced_kernel, &context));
    return context;
}

/* Runs the layer. Returns the variant of mock_kernel that ran, or -1 for default_kernel. */
static int run_and_get_variant(affine_context *context)
{
    static _Alignas(AFFINE_MAX_ALIGNMENT) float data[4][OUT * IN];
    const affine_tensor x = {data[0] + 2, .rank = 2, .shape = {ROWS, IN}},
                        weight = {data[1], .rank = 2, .shape = {OUT, IN}};
    const affine_tensor y = {data[2], .rank = 2, .shape = {ROWS, OUT}}, z = {data[3], .rank = 2, .shape = {ROWS, OUT}};
    assert_ok(
        affine_forward(context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y, .preactivation = &z}));
    return last_variant;
}

static void count_trial(const affine_trial *trial, void *user)
{
    trial_count++;
    rejected_count += !trial->correct;
    assert_true(trial->correct == (trial->microseconds > 0));
}

static affine_status run_tuner(affine_context *context)
{
    run_and_get_variant(context);
    trial_count = rejected_count = 0;
    return affine_context_tune(context, &(affine_tune_options){.on_trial = count_trial});
}

/* Returns the variant that a new context selects. */
static int select_variant(affine_backend backend, const affine_kernel *forced_kernel, bool should_tune)
{
    affine_context *context = create_mock_context(backend, forced_kernel);
    if (should_tune)
        assert_ok(run_tuner(context));
    const int selected = run_and_get_variant(context);
    affine_context_destroy(context);
    return selected;
}

static int get_tuned_variant(void)
{
    return select_variant(AFFINE_BACKEND_AUTO, NULL, true);
}

static int get_saved_variant(void)
{
    return select_variant(AFFINE_BACKEND_AUTO, NULL, false);
}

static void write_file(const char *text)
{
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static char *read_file(void)
{
    static char text[4096];
    FILE *file = fopen(path, "r");
    assert_non_null(file);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

static int reset_mocks(void **state)
{
    memset(variants, 0, sizeof variants);
    variants[0].microseconds = 20;
    variants[3].microseconds = 5;
    device_id = "GPU A";
    remove(path);
    return 0;
}

static void test_autotune_selects_and_saves_fastest(void **state)
{
    assert_int_equal(get_saved_variant(), -1);
    weight_change_count = 0;
    assert_int_equal(get_tuned_variant(), 3);
    assert_int_equal(trial_count, 3);
    assert_true(weight_change_count > 20);
    assert_int_equal(get_saved_variant(), 3);
    assert_int_equal(get_tuned_variant(), 3);
    assert_int_equal(trial_count, 0);
}

static void test_autotune_rejects_faulty_candidates(void **state)
{
    for (fault injected_fault = WRONG_OUTPUT; injected_fault <= UNSUPPORTED_ERROR; injected_fault++) {
        reset_mocks(state);
        variants[4] = (struct variant){1, injected_fault};
        assert_int_equal(get_tuned_variant(), 3);
        assert_int_equal(rejected_count, 1);
    }
}

static void test_autotune_replaces_incorrect_default(void **state)
{
    variants[0] = (struct variant){1, WRONG_OUTPUT};
    assert_int_equal(select_variant(AFFINE_BACKEND_AUTO, &mock_kernel, true), 3);
    remove(path);
    variants[3].fault = NO_OUTPUT;
    affine_context *context = create_mock_context(AFFINE_BACKEND_AUTO, &mock_kernel);
    assert_error(run_tuner(context), AFFINE_ERROR_DEVICE, "no candidate matched the reference");
    assert_int_not_equal(access(path, F_OK), 0);
    affine_context_destroy(context);
}

static void test_autotune_keeps_default_within_noise(void **state)
{
    const struct variant near_ties[] = {{9.9, NO_FAULT}, {10.5, FAST_OUTLIER}};
    for (size_t i = 0; i < AFFINE_COUNT(near_ties); i++) {
        reset_mocks(state);
        variants[3] = near_ties[i];
        affine_context *context = create_mock_context(AFFINE_BACKEND_AUTO, NULL);
        assert_ok(run_tuner(context));
        assert_int_equal(run_and_get_variant(context), -1);
        assert_true(context->device->workspace.size < MOCK_WORKSPACE_BYTES);
        affine_context_destroy(context);
    }
}

static void test_tuning_file_keyed_by_device_backend_kernel(void **state)
{
    variants[3].microseconds = 15;
    assert_int_equal(select_variant(AFFINE_BACKEND_AUTO, &mock_kernel, true), 3);
    assert_int_equal(get_saved_variant(), -1);
    variants[5].microseconds = 2;
    assert_int_equal(select_variant(AFFINE_BACKEND_CUSTOM, NULL, true), -1);
    assert_int_equal(trial_count, 1);
    assert_int_equal(get_tuned_variant(), 5);
    device_id = "GPU B";
    assert_int_equal(get_saved_variant(), -1);
    variants[6].microseconds = 1;
    assert_int_equal(get_tuned_variant(), 6);
    device_id = "GPU A";
    assert_int_equal(get_saved_variant(), 5);
    assert_int_equal(select_variant(AFFINE_BACKEND_AUTO, &mock_kernel, false), 3);
}

static void test_tuning_file_merges_concurrent_results(void **state)
{
    affine_context *earlier_context = create_mock_context(AFFINE_BACKEND_CUSTOM, NULL);
    assert_int_equal(get_tuned_variant(), 3);
    assert_ok(run_tuner(earlier_context));
    affine_context_destroy(earlier_context);
    assert_int_equal(get_saved_variant(), 3);
}

/* Tunes into a new file, and replaces the first `old_text` in it. */
static void write_edited_file(const char *old_text, const char *new_text)
{
    remove(path);
    assert_int_equal(get_tuned_variant(), 3);
    const char *text = read_file(), *match = strstr(text, old_text);
    assert_non_null(match);
    char edited[4096];
    snprintf(edited, sizeof edited, "%.*s%s%s", (int)(match - text), text, new_text, match + strlen(old_text));
    write_file(edited);
}

static void test_tuning_file_stale_result_is_replaced(void **state)
{
    const char *const edits[][2] = {
        {"\"affine 0", "\"affine 9"}, {"mock", "none"}, {": 3", ": 4"}, {": 3", ": -3"}, {": 3", ": []"}};
    for (size_t i = 0; i < AFFINE_COUNT(edits); i++) {
        write_edited_file(edits[i][0], edits[i][1]);
        assert_int_equal(get_saved_variant(), -1);
        assert_int_equal(get_tuned_variant(), 3);
        assert_int_equal(get_saved_variant(), 3);
    }
    write_file("");
    assert_int_equal(get_tuned_variant(), 3);
    assert_int_equal(get_saved_variant(), 3);
}

static void test_tuning_file_keeps_unknown_members(void **state)
{
    const char *const successors[] = {"\"affine_tuning", "\"results", "\"affine 0", "\"3 x 8", "\"kernel"};
    const char *const members[] = {
        "\"note\": \"a\\\"\\u0000\"",
        "\"quote\\\"\": -1.50e+400",
        "\"big\": 123456789012345678901234567890",
        "\"list\": [\"\\u00e9\\n\", {\"a\": null}, true]",
        "\"empty\": {}",
    };
    for (size_t i = 0; i < AFFINE_COUNT(successors) * AFFINE_COUNT(members); i++) {
        const char *successor = successors[i / AFFINE_COUNT(members)], *member = members[i % AFFINE_COUNT(members)];
        char inserted[128];
        snprintf(inserted, sizeof inserted, "%s, %s", member, successor);
        reset_mocks(state);
        write_edited_file(successor, inserted);
        assert_int_equal(get_saved_variant(), 3);
        variants[3].microseconds = 0; /* The result no longer applies, so its own entry is rewritten. */
        assert_int_equal(get_tuned_variant(), -1);
        assert_non_null(strstr(read_file(), "\"default\""));
        assert_non_null(strstr(read_file(), member));
    }
}

static void assert_tuning_file_error(const char *substring)
{
    affine_context *context = create_mock_context(AFFINE_BACKEND_AUTO, NULL);
    assert_error(run_tuner(context), AFFINE_ERROR_FILE, substring);
    assert_int_equal(trial_count, 0);
    affine_context_destroy(context);
}

static void test_tuning_file_unreadable_is_preserved(void **state)
{
    const char *const edits[][3] = {
        {"tuning\": 1", "tuning\": 2", "format 2"},
        {"\"\n   }", "\",\n   }", "expected a string"},
        {"results", "resultz", "no \"results\""},
        {"kernel", "kernel\xff", "UTF-8"},
        {"\"kernel", "\"variant\": 1, \"kernel", "duplicate"},
        {"\"kernel", "\"a\\u0000b\": 1, \"kernel", "NUL"},
        {"auto\": {", "auto\": 1, \"other\": {", "not an object"},
        {"\n}", "", "end of input"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(edits); i++) {
        write_edited_file(edits[i][0], edits[i][1]);
        char *text = strdup(read_file());
        assert_int_equal(get_saved_variant(), -1);
        assert_tuning_file_error(edits[i][2]);
        assert_string_equal(read_file(), text);
        free(text);
    }
}

static void test_tuning_file_wrong_format_is_preserved(void **state)
{
    write_file("{\"hidden_size\": 768}");
    assert_tuning_file_error("is not a tuning file");
    assert_string_equal(read_file(), "{\"hidden_size\": 768}");
    assert_int_equal(truncate(path, (16 << 20) + 1), 0);
    assert_tuning_file_error("at most 16777216");
    remove(path);
    assert_int_equal(mkfifo(path, 0600), 0);
    assert_tuning_file_error("not a regular file");
}

static void test_autotune_uses_results_when_save_fails(void **state)
{
    affine_context *context = create_mock_context(AFFINE_BACKEND_AUTO, NULL);
    assert_int_equal(rmdir(directory), 0);
    assert_error(run_tuner(context), AFFINE_ERROR_FILE, path);
    assert_int_equal(mkdir(directory, 0700), 0);
    assert_int_equal(run_and_get_variant(context), 3);
    assert_ok(run_tuner(context));
    assert_int_equal(get_saved_variant(), 3);
    affine_context_destroy(context);
}

static int remaining_allocations;

static void *failing_malloc(size_t size)
{
    if (remaining_allocations-- > 0)
        return malloc(size);
    errno = ENOMEM;
    return NULL;
}

static void test_tuning_file_jansson_allocation_failure(void **state)
{
    for (int failing_index = 0; remaining_allocations < 0 || failing_index == 0; failing_index++) {
        reset_mocks(state);
        assert_int_equal(select_variant(AFFINE_BACKEND_AUTO, &mock_kernel, true), 3);
        remaining_allocations = failing_index;
        json_set_alloc_funcs(failing_malloc, free);
        affine_context *context;
        affine_status status = try_create_mock_context(AFFINE_BACKEND_AUTO, NULL, &context);
        if (status == AFFINE_OK)
            status = run_tuner(context);
        json_set_alloc_funcs(malloc, free);
        affine_context_destroy(context);
        assert_int_equal(status, remaining_allocations < 0 ? AFFINE_ERROR_MEMORY : AFFINE_OK);
        assert_int_equal(select_variant(AFFINE_BACKEND_AUTO, &mock_kernel, false), 3);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_autotune_selects_and_saves_fastest, reset_mocks),
        cmocka_unit_test_setup(test_autotune_rejects_faulty_candidates, reset_mocks),
        cmocka_unit_test_setup(test_autotune_replaces_incorrect_default, reset_mocks),
        cmocka_unit_test_setup(test_autotune_keeps_default_within_noise, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_keyed_by_device_backend_kernel, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_merges_concurrent_results, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_stale_result_is_replaced, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_keeps_unknown_members, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_unreadable_is_preserved, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_wrong_format_is_preserved, reset_mocks),
        cmocka_unit_test_setup(test_autotune_uses_results_when_save_fails, reset_mocks),
        cmocka_unit_test_setup(test_tuning_file_jansson_allocation_failure, reset_mocks),
    };
    test_initialize(argc, argv);
    if (!mkdtemp(directory))
        return 1;
    snprintf(path, sizeof path, "%s/tuning.json", directory);
    const int failure_count = cmocka_run_group_tests(tests, NULL, NULL);
    remove(path);
    rmdir(directory);
    return failure_count != 0;
}

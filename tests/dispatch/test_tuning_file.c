/* Tuning files and tuning keys, through the public API on the CPU's real kernels. */
#include "support/test.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PROCESS_COUNT = 8, MAX_ELEMENTS = 1 << 16 };

static char directory[] = "/tmp/affine-tuning-XXXXXX", path[64];
static _Alignas(AFFINE_MAX_ALIGNMENT) float x_data[MAX_ELEMENTS], weight_data[MAX_ELEMENTS], y_data[MAX_ELEMENTS];

typedef struct {
    int64_t rows, in_features, out_features;
    int64_t y_offset, y_padding; /* in elements */
} layer_shape;

static affine_context *create_context(int thread_count)
{
    return test_create_context((affine_context_options){.threads = thread_count, .tuning_file = path});
}

/* `call` is affine_forward or affine_forward_prepare. */
static affine_status call_layer(affine_status (*call)(affine_context *, const affine_forward_args *),
                                affine_context *context, layer_shape shape)
{
    const affine_tensor x = {x_data, .rank = 2, .shape = {shape.rows, shape.in_features}};
    const affine_tensor weight = {weight_data, .rank = 2, .shape = {shape.out_features, shape.in_features}};
    const affine_tensor y = {y_data + shape.y_offset, .rank = 2, .shape = {shape.rows, shape.out_features},
                             .row_stride = shape.out_features + shape.y_padding};
    return call(context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y});
}

static void tune_layer(layer_shape shape)
{
    affine_context *context = create_context(1);
    assert_ok(call_layer(affine_forward_prepare, context, shape));
    assert_ok(affine_context_tune(context, NULL));
    affine_context_destroy(context);
}

static json_t *load_document(const char *document_path)
{
    json_t *document = json_load_file(document_path, JSON_REJECT_DUPLICATES, NULL);
    assert_non_null(document);
    return document;
}

static json_t *get_only_section(const json_t *document)
{
    json_t *results = json_object_get(document, "results");
    assert_int_equal(json_object_size(results), 1);
    return json_object_iter_value(json_object_iter(results));
}

static void assert_result_count(size_t expected_count)
{
    json_t *document = load_document(path);
    assert_int_equal(json_object_size(get_only_section(document)), expected_count);
    json_decref(document);
}

/* Makes measure_time instant, for the tests that need many results but no timings. */
static affine_status report_constant_time(affine_device_state *device, affine_status (*body)(void *), void *argument,
                                          double *seconds)
{
    *seconds = 1;
    return AFFINE_OK;
}

static affine_context *create_untimed_context(void)
{
    static affine_device_ops ops;
    affine_context *context = create_context(1);
    ops = *context->device->ops;
    ops.measure_time = report_constant_time;
    context->device->ops = &ops;
    return context;
}

static int remove_file(void **state)
{
    remove(path);
    return 0;
}

static void test_released_file_survives_save(void **state)
{
    static const char released_path[] = RELEASED_DIRECTORY "/0.1.0/tuning.json";
    char text[4096];
    FILE *source = fopen(released_path, "r"), *copy = fopen(path, "w");
    assert_true(source && copy);
    const size_t size = fread(text, 1, sizeof text, source);
    assert_int_equal(size, 1091);
    assert_true(fwrite(text, 1, size, copy) == size && fclose(copy) == 0 && fclose(source) == 0);
    tune_layer((layer_shape){2, 8, 4, 0, 0});

    json_t *released = load_document(released_path), *saved = load_document(path);
    json_t *old_sections = json_object_get(released, "results"), *sections = json_object_get(saved, "results");
    assert_int_equal(json_object_size(sections), 3);
    for (void *old = json_object_iter(old_sections); old; old = json_object_iter_next(old_sections, old))
        assert_true(json_equal(json_object_iter_value(old), json_object_get(sections, json_object_iter_key(old))));
    json_decref(released);
    json_decref(saved);
}

static void test_concurrent_processes_keep_every_result(void **state)
{
    enum { SAVE_COUNT = 4 };
    int barrier[2];
    assert_int_equal(pipe(barrier), 0);
    fflush(NULL);
    for (int process = 0; process < PROCESS_COUNT; process++) {
        const pid_t child = fork();
        assert_true(child >= 0);
        if (child > 0)
            continue;
        affine_context *context = create_untimed_context();
        close(barrier[1]);
        bool has_failed = read(barrier[0], &(char){0}, 1) != 0;
        for (int i = 0; i < SAVE_COUNT; i++)
            has_failed |= call_layer(affine_forward_prepare, context, (layer_shape){1 + process, 4, 1 + i, 0, 0}) ||
                          affine_context_tune(context, NULL);
        _exit(has_failed);
    }
    close(barrier[0]);
    close(barrier[1]);
    for (int process = 0; process < PROCESS_COUNT; process++) {
        int exit_status;
        assert_true(wait(&exit_status) > 0);
        assert_int_equal(exit_status, 0);
    }
    assert_result_count(PROCESS_COUNT * SAVE_COUNT);
}

static void test_shapes_evicted_from_plan_cache_are_tuned(void **state)
{
    enum { SIDE = 40 };
    static_assert(SIDE * SIDE > AFFINE_PLAN_SLOTS, "some plans are evicted");
    affine_context *context = create_untimed_context();
    for (int i = 0; i < SIDE * SIDE; i++)
        assert_ok(call_layer(affine_forward_prepare, context, (layer_shape){1, 1 + i / SIDE, 1 + i % SIDE, 0, 0}));
    assert_ok(affine_context_tune(context, NULL));
    affine_context_destroy(context);
    assert_result_count(SIDE * SIDE);
}

static void test_row_counts_above_16_share_results(void **state)
{
    affine_context *context = create_untimed_context();
    for (int rows = 1; rows <= 768; rows++)
        assert_ok(call_layer(affine_forward_prepare, context, (layer_shape){rows, 4, 4, 0, 0}));
    assert_ok(affine_context_tune(context, NULL));
    assert_result_count(16 + 6); /* 32 to 1024 */
    for (size_t i = 0; i < AFFINE_PLAN_SLOTS; i++) {
        const affine_blocked_plan *plan = context->planner.plan_cache.slots[i].plan;
        assert_true(!plan || affine_planner_is_tuned(&context->planner, plan));
    }
    affine_context_destroy(context);
}

/* The result names the baseline kernel, which the heuristics do not select if the CPU has another. */
static void test_bits_ignore_address_stride_and_thread_count(void **state)
{
    enum { ROWS = 48, IN = 512, OUT = 96 };
    static float expected[ROWS * OUT];
    const affine_kernel *const *kernel = test_context->device->ops->kernels;
    while (kernel[1]->backend == AFFINE_BACKEND_CUSTOM)
        kernel++;
    tune_layer((layer_shape){ROWS, IN, OUT, 0, 0});
    json_t *document = load_document(path),
           *entry = json_object_iter_value(json_object_iter(get_only_section(document)));
    assert_int_equal(json_object_set_new(entry, "kernel", json_string((*kernel)->name)), 0);
    assert_int_equal(json_dump_file(document, path, 0), 0);
    json_decref(document);

    for (int i = 0; i < MAX_ELEMENTS; i++) {
        x_data[i] = 1 / (float)(1 + i % 37);
        weight_data[i] = 1 / (float)(1 + i % 41) - 0.1F;
    }
    for (int i = 0; i < 12; i++) {
        const layer_shape shape = {ROWS, IN, OUT, i % 3 * (i % 3), i / 3 % 2 * 5};
        affine_context *context = create_context(i < 6 ? 1 : 3);
        assert_ok(call_layer(affine_forward, context, shape));
        assert_string_equal(affine_context_last_kernel(context), (*kernel)->name);
        for (int64_t row = 0; row < ROWS; row++) {
            const float *actual = y_data + shape.y_offset + row * (OUT + shape.y_padding);
            if (i == 0)
                memcpy(expected + row * OUT, actual, OUT * sizeof *actual);
            assert_memory_equal(actual, expected + row * OUT, OUT * sizeof *actual);
        }
        affine_context_destroy(context);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_concurrent_processes_keep_every_result, remove_file),
        cmocka_unit_test_teardown(test_released_file_survives_save, remove_file),
        cmocka_unit_test_teardown(test_shapes_evicted_from_plan_cache_are_tuned, remove_file),
        cmocka_unit_test_teardown(test_row_counts_above_16_share_results, remove_file),
        cmocka_unit_test_teardown(test_bits_ignore_address_stride_and_thread_count, remove_file),
    };
    test_initialize(argc, argv);
    if (!mkdtemp(directory))
        return 1;
    snprintf(path, sizeof path, "%s/tuning.json", directory);
    const int failure_count = cmocka_run_group_tests(tests, NULL, NULL);
    rmdir(directory);
    return failure_count != 0;
}

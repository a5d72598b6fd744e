/* The heuristics choose a kernel, which then chooses its own variant, so kernels are compared by their default
 * variants. */
#include "grid/replay.h"

#include "cuda/kernel_table.h"
#include "gemm.h"
#include "grid/properties.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum { FORMAT_VERSION = 1 };

static const double max_slowdown = 1.10; /* relative to the fastest recorded kernel */
static const double min_speedup_over_cublaslt = 0.97;

/* Returns 0 if the kernel has no recorded time. */
static double get_default_microseconds(const json_t *kernels, const char *name)
{
    return json_number_value(json_array_get(json_object_get(kernels, name), 0));
}

static const char *find_fastest_kernel(json_t *kernels)
{
    const char *fastest = NULL;
    double min_microseconds = INFINITY;
    for (void *item = json_object_iter(kernels); item; item = json_object_iter_next(kernels, item)) {
        const double microseconds = get_default_microseconds(kernels, json_object_iter_key(item));
        if (microseconds > 0 && microseconds < min_microseconds) {
            min_microseconds = microseconds;
            fastest = json_object_iter_key(item);
        }
    }
    return fastest;
}

/* As the planner does, skips a kernel that could not plan the problem, which is recorded as null. */
static const char *select_kernel(const affine_problem *problem, const affine_device_properties *properties,
                                 const json_t *kernels)
{
    for (const affine_heuristic *heuristic = affine_cuda_heuristics;
         (heuristic = affine_match_heuristic(heuristic, problem, properties, AFFINE_BACKEND_AUTO)); heuristic++)
        if (!json_is_null(json_object_get(kernels, heuristic->kernel->name)))
            return heuristic->kernel->name;
    return "no kernel";
}

static affine_status parse_problem(const json_t *record, affine_problem *problem)
{
    const char *text = bench_get_string(record, "case"), *output_name = bench_get_string(record, "output");
    if (!text || !output_name)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "an entry of \"grid\" lacks \"case\" or \"output\"");
    bench_case spec;
    AFFINE_TRY(bench_parse_case(text, &spec));
    for (int output = BENCH_Y; output <= BENCH_GRAD_WEIGHT; output++) {
        if (spec.tensors[output].rows > 0 && strcmp(output_name, bench_tensor_names[output]) == 0) {
            *problem = bench_make_problem(&spec, 0, output);
            return AFFINE_OK;
        }
    }
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s has no GEMM with the output \"%s\"", text, output_name);
}

/* Prints the problem if `selected` is too slow. */
static bool is_selection_acceptable(const json_t *record, const char *selected)
{
    json_t *kernels = json_object_get(record, "kernels");
    const double microseconds = get_default_microseconds(kernels, selected);
    const double cublaslt_microseconds = get_default_microseconds(kernels, "cublaslt");
    const char *fastest = find_fastest_kernel(kernels);
    const bool is_near_fastest =
        microseconds > 0 && microseconds <= max_slowdown * get_default_microseconds(kernels, fastest);
    const bool is_near_cublaslt =
        cublaslt_microseconds == 0 || cublaslt_microseconds >= min_speedup_over_cublaslt * microseconds;
    if (is_near_fastest && is_near_cublaslt)
        return true;
    printf("%s %s: %s ", bench_get_string(record, "case"), bench_get_string(record, "output"), selected);
    if (microseconds > 0) {
        const char *faster = is_near_fastest ? "cublaslt" : fastest;
        printf("takes %.2f us, and %s %.2f us (%.2fx)\n", microseconds, faster,
               get_default_microseconds(kernels, faster), get_default_microseconds(kernels, faster) / microseconds);
    } else {
        puts("is selected, but has no recorded time");
    }
    return false;
}

static affine_status replay_results(const json_t *results, const char *path, int *failure_count)
{
    if (bench_get_number(results, "affine_gpu_results") != FORMAT_VERSION)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "\"affine_gpu_results\" is not %d", FORMAT_VERSION);
    const json_t *grid = json_object_get(results, "grid");
    if (json_array_size(grid) == 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "\"grid\" is missing or empty");
    affine_device_properties properties;
    AFFINE_TRY(bench_unpack_properties(json_object_get(results, "properties"), &properties));
    int rejected_count = 0;
    for (size_t i = 0; i < json_array_size(grid); i++) {
        const json_t *record = json_array_get(grid, i);
        affine_problem problem;
        AFFINE_TRY(parse_problem(record, &problem));
        rejected_count +=
            !is_selection_acceptable(record, select_kernel(&problem, &properties, json_object_get(record, "kernels")));
    }
    printf("%s: the heuristics fail on %d of %zu problems\n", path, rejected_count, json_array_size(grid));
    *failure_count += rejected_count;
    return AFFINE_OK;
}

affine_status bench_replay_file(const char *path, int *failure_count)
{
    json_error_t error;
    json_t *results = json_load_file(path, 0, &error);
    if (!results)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s", error.text);
    const affine_status status = replay_results(results, path, failure_count);
    json_decref(results);
    return status;
}

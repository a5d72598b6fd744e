#include "driver/report.h"

#include "driver/suites.h"
#include "io/atomic_file.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bench_mode bench_get_primary_mode(const json_t *document)
{
    return strcmp(bench_get_string(document, "device"), "cuda") == 0 ? BENCH_GRAPH : BENCH_PLAIN;
}

double bench_get_microseconds(const json_t *result, bench_mode mode)
{
    return bench_get_number(json_object_get(result, bench_mode_names[mode]), "microseconds");
}

/* Quoted and escaped, since it may hold a tensor's name, and that may hold anything. */
static void print_text(const json_t *text)
{
    json_dumpf(text, stdout, JSON_ENCODE_ANY | JSON_ENSURE_ASCII);
}

void bench_print_heading(json_t *document)
{
    const char *name;
    json_t *version;
    printf("%s\n", bench_get_string(document, "machine"));
    json_object_foreach(json_object_get(document, "contenders"), name, version)
        printf("  %-21s %s\n", name, json_string_value(version));
    printf(
        "\nTimes are medians of %.0f rounds, in microseconds a call. Ratio is the time over the first contender's.\n",
        bench_get_number(document, "rounds"));
    if (json_is_true(json_object_get(document, "quick")))
        puts("This is a quick run: its results are verified, but its times are not measurements.");
    const bool gpu = bench_get_primary_mode(document) == BENCH_GRAPH;
    printf("\n  %-21s %10s %6s %6s", "contender", gpu ? "graph" : "time", "spread", "ratio");
    if (gpu)
        printf(" %10s %7s", "plain", "host");
    printf(" %8s %8s %8s %7s  %s\n", "GB/s", "TFLOP/s", "roofline", "error", "kernel");
    fflush(stdout);
}

static void add_rates(const json_t *entry, json_t *result, double seconds)
{
    const json_t *ceilings = json_object_get(entry, "ceilings");
    const double flops = bench_get_number(entry, "flops") / seconds,
                 bandwidth = bench_get_number(entry, "bytes") / seconds;
    json_object_update_new(result, json_pack("{sfsf}", "flops", flops, "bandwidth", bandwidth));
    if (json_object_size(ceilings) > 0)
        json_object_set_new(result, "roofline",
                            json_real(fmax(flops / bench_get_number(ceilings, "flops"),
                                           bandwidth / bench_get_number(ceilings, "bandwidth"))));
}

static void print_timings(const json_t *result, bench_mode mode, double first)
{
    const double time = bench_get_microseconds(result, mode);
    printf("%10.*f %5.0f%% ", time < 100 ? 2 + (time < 1) : 1, time,
           100 * bench_get_number(json_object_get(result, bench_mode_names[mode]), "spread"));
    if (first > 0)
        printf("%5.2fx", time / first);
    else
        printf("%6s", "-");
    if (mode == BENCH_GRAPH)
        printf(" %10.2f %7.2f", bench_get_microseconds(result, BENCH_PLAIN),
               bench_get_microseconds(result, BENCH_HOST));
    printf(" %8.1f %8.3f %7.0f%% %7.0e  %s", bench_get_number(result, "bandwidth") / 1e9,
           bench_get_number(result, "flops") / 1e12, 100 * bench_get_number(result, "roofline"),
           bench_get_number(result, "error"), bench_get_string(result, "kernel"));
}

static void print_rejections(const json_t *trials)
{
    for (size_t i = 0; i < json_array_size(trials); i++) {
        const json_t *trial = json_array_get(trials, i);
        if (!json_is_true(json_object_get(trial, "correct")))
            printf("  %-21s FAILED in the tuner: %s, variant %.0f (%s)\n", "", bench_get_string(trial, "kernel"),
                   bench_get_number(trial, "variant"), bench_get_string(trial, "detail"));
    }
}

static void print_case_heading(const json_t *entry, size_t number, size_t count)
{
    const json_t *ceilings = json_object_get(entry, "ceilings"), *layers = json_object_get(entry, "layers");
    printf("[%zu/%zu] %s: %s; %s", number, count, bench_get_string(entry, "suite"), bench_get_string(entry, "case"),
           json_is_true(json_object_get(entry, "cold")) ? "cold" : "warm");
    if (json_object_size(ceilings) > 0)
        printf("; ceilings %.0f GB/s, %.3f TFLOP/s", bench_get_number(ceilings, "bandwidth") / 1e9,
               bench_get_number(ceilings, "flops") / 1e12);
    if (bench_get_number(ceilings, "launch") > 0)
        printf(", bare launch %.2f us", bench_get_number(ceilings, "launch") * 1e6);
    if (layers) {
        printf("; %zu like ", json_array_size(layers));
        print_text(json_array_get(layers, 0));
    }
    if (json_object_get(entry, "failed")) {
        printf("\n  FAILED: ");
        print_text(json_object_get(entry, "failed"));
    }
    putchar('\n');
}

void bench_report_case(json_t *document, json_t *entry)
{
    const bench_mode mode = bench_get_primary_mode(document);
    json_t *results = json_object_get(entry, "results"), *result;
    const double first = bench_get_microseconds(json_object_iter_value(json_object_iter(results)), mode);
    const char *name;
    print_case_heading(entry, json_array_size(json_object_get(document, "cases")),
                       (size_t)bench_get_number(document, "planned"));
    json_object_foreach(results, name, result)
    {
        const json_t *skipped = json_object_get(result, "skipped");
        printf("  %-21s ", name);
        if (bench_get_microseconds(result, mode) > 0) {
            add_rates(entry, result, bench_get_microseconds(result, mode) * 1e-6);
            print_timings(result, mode, first);
        } else {
            printf("%s: ", skipped ? "skipped" : "FAILED");
            print_text(skipped ? skipped : json_object_get(result, "failed"));
        }
        putchar('\n');
        print_rejections(json_object_get(result, "trials"));
    }
    fflush(stdout);
}

static void print_suite_heading(const char *name)
{
    printf("\n%s", name);
    for (const bench_suite *suite = bench_suites; suite->name; suite++)
        if (strcmp(suite->name, name) == 0)
            printf(": %s. Target: %s", suite->description, suite->target);
    putchar('\n');
}

void bench_print_summary(json_t *document)
{
    const json_t *summary = json_object_get(document, "summary");
    if (json_array_size(summary) > 0)
        puts("\nSpeedup, as the geometric mean and the worst case:");
    for (size_t i = 0; i < json_array_size(summary); i++) {
        const json_t *line = json_array_get(summary, i);
        if (i == 0 ||
            strcmp(bench_get_string(line, "suite"), bench_get_string(json_array_get(summary, i - 1), "suite")) != 0)
            print_suite_heading(bench_get_string(line, "suite"));
        printf("  %-8s against %-21s", bench_get_string(line, "contender"), bench_get_string(line, "rival"));
        for (int mode = 0; mode < BENCH_MODE_COUNT; mode++) {
            const json_t *ratios = json_object_get(line, bench_mode_names[mode]);
            if (ratios)
                printf(" %s %6.2fx (%5.2fx)",
                       bench_get_primary_mode(document) == BENCH_GRAPH ? bench_mode_names[mode] : "",
                       bench_get_number(ratios, "mean"), bench_get_number(ratios, "worst"));
        }
        printf("  over %.0f", bench_get_number(line, "cases"));
        if (json_object_get(line, "total"))
            printf("; in all %.0f us against %.0f", bench_get_number(line, "total"),
                   bench_get_number(line, "rival_total"));
        putchar('\n');
    }
}

static affine_status write_line(affine_file *file, void *text)
{
    AFFINE_TRY(affine_file_write(file, text, strlen(text)));
    return affine_file_write(file, "\n", 1);
}

affine_status bench_save_document(json_t *document, const char *path)
{
    char *text = json_dumps(document, JSON_COMPACT | JSON_REAL_PRECISION(6));
    const affine_status status = affine_file_replace(path, write_line, text);
    free(text);
    return status;
}

/* Each suite's ratios: affine against every other contender, the best library, its own f32 and the roofline. */
#include "case.h"
#include "driver/report.h"

#include <math.h>
#include <string.h>

static const char *const best_library = "best library", *const own_f32 = "its own f32",
                         *const roofline = "the roofline";

/* The roofline is a target only for calls long enough that waking threads and launching do not count. */
static const double min_roofline_microseconds = 100;

typedef struct {
    const json_t *cases;
    const char *suite, *contender, *baseline;
    bench_mode primary_mode;
} comparison;

static const json_t *get_result(const json_t *entry, const char *contender)
{
    return json_object_get(json_object_get(entry, "results"), contender);
}

static double get_best_library_time(const json_t *entry, bench_mode mode)
{
    static const char *const libraries[] = {"onednn", "openblas", "mkl"};
    double best = 0;
    for (size_t i = 0; i < AFFINE_COUNT(libraries); i++) {
        const double time = bench_get_microseconds(get_result(entry, libraries[i]), mode);
        best = time > 0 && (best == 0 || time < best) ? time : best;
    }
    return best;
}

/* Of the same case in f32, if this one has 16 bits and the suite has both. */
static double get_f32_time(const comparison *pair, const json_t *entry, bench_mode mode)
{
    bench_case spec;
    if (bench_parse_case(bench_get_string(entry, "case"), &spec) != AFFINE_OK || !affine_is_16_bit(spec.dtype))
        return 0;
    spec.dtype = AFFINE_F32;
    const bench_case_text f32_case = bench_format_case(&spec);
    for (size_t i = 0; i < json_array_size(pair->cases); i++) {
        const json_t *other = json_array_get(pair->cases, i);
        if (strcmp(bench_get_string(other, "case"), f32_case.text) == 0 &&
            strcmp(bench_get_string(other, "suite"), pair->suite) == 0)
            return bench_get_microseconds(get_result(other, pair->contender), mode);
    }
    return 0;
}

/* 0 if the baseline has no time for this case. */
static double get_baseline_time(const comparison *pair, const json_t *entry, bench_mode mode)
{
    const json_t *own = get_result(entry, pair->contender);
    const double own_time = bench_get_microseconds(own, mode);
    if (pair->baseline == roofline)
        return mode == pair->primary_mode && own_time > min_roofline_microseconds
                   ? own_time * bench_get_number(own, "roofline")
                   : 0;
    return pair->baseline == best_library ? get_best_library_time(entry, mode)
           : pair->baseline == own_f32    ? get_f32_time(pair, entry, mode)
                                          : bench_get_microseconds(get_result(entry, pair->baseline), mode);
}

/* The number of such layers in a model, or 0. */
static double get_repeat_count(const json_t *entry)
{
    bench_case spec;
    return bench_parse_case(bench_get_string(entry, "case"), &spec) == AFFINE_OK ? (double)spec.repeat_count : 0;
}

static void add_comparison(const comparison *pair, json_t *summary)
{
    json_t *line = json_pack("{ssssss}", "suite", pair->suite, "contender", pair->contender, "rival", pair->baseline);
    for (bench_mode mode = 0; mode < BENCH_MODE_COUNT; mode++) {
        int count = 0;
        double log_sum = 0, worst = INFINITY, total = 0, baseline_total = 0;
        for (size_t i = 0; i < json_array_size(pair->cases); i++) {
            const json_t *entry = json_array_get(pair->cases, i);
            const double own = bench_get_microseconds(get_result(entry, pair->contender), mode);
            const double baseline = own > 0 && strcmp(bench_get_string(entry, "suite"), pair->suite) == 0
                                        ? get_baseline_time(pair, entry, mode)
                                        : 0;
            if (baseline > 0) {
                count++;
                log_sum += log(baseline / own);
                worst = fmin(worst, baseline / own);
                total += get_repeat_count(entry) * own;
                baseline_total += get_repeat_count(entry) * baseline;
            }
        }
        if (count > 0)
            json_object_update_new(line, json_pack("{sis{sfsf}}", "cases", count, bench_mode_names[mode], "mean",
                                                   exp(log_sum / count), "worst", worst));
        if (total > 0 && mode == pair->primary_mode)
            json_object_update_new(line, json_pack("{sfsf}", "total", total, "rival_total", baseline_total));
    }
    if (json_object_get(line, "cases"))
        json_array_append(summary, line);
    json_decref(line);
}

/* The first contender and the tuned one are compared with each of the others. */
static void summarize_suite(json_t *document, const char *suite, json_t *summary)
{
    json_t *contenders = json_object_get(document, "contenders"), *ignored;
    const char *const subjects[] = {json_object_iter_key(json_object_iter(contenders)), "tuned"};
    const char *const measures[] = {best_library, own_f32, roofline};
    for (int i = 0; i < (strcmp(subjects[0], subjects[1]) == 0 ? 1 : 2); i++) {
        comparison pair = {json_object_get(document, "cases"), suite, subjects[i], NULL,
                           bench_get_primary_mode(document)};
        json_object_foreach(contenders, pair.baseline, ignored) if (strcmp(pair.baseline, pair.contender) != 0 &&
                                                                    strcmp(pair.baseline, "tuned") != 0)
            add_comparison(&pair, summary);
        for (size_t j = 0; j < AFFINE_COUNT(measures); j++) {
            pair.baseline = measures[j];
            add_comparison(&pair, summary);
        }
    }
}

void bench_update_summary(json_t *document)
{
    const json_t *cases = json_object_get(document, "cases");
    json_t *summary = json_array(), *seen = json_object();
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const char *suite = bench_get_string(json_array_get(cases, i), "suite");
        if (!json_object_get(seen, suite))
            summarize_suite(document, suite, summary);
        json_object_set_new(seen, suite, json_true());
    }
    json_decref(seen);
    json_object_set_new(document, "summary", summary);
}

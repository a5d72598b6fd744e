/* Reads the counters of a simulator that appends a line of JSON for each launch to the file named by
 * GPUSIM_PROFILE_JSON. */
#ifndef AFFINE_TESTS_CUDA_PROFILE_H
#define AFFINE_TESTS_CUDA_PROFILE_H

#include "support/gemm_case.h"

#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* NULL without such a simulator. */
static inline const char *get_profile_path(void)
{
    return getenv("GPUSIM_PROFILE_JSON");
}

typedef struct {
    int launches;
    double min_sector_efficiency, max_bank_conflict_ratio; /* over all launches */
    double total_written_bytes;
    double read_sector_bytes; /* of the last launch */
    double write_efficiency;  /* of the last launch's sectors */
} call_profile;

static inline double get_counter(const json_t *launch, const char *name)
{
    assert_true(json_is_number(json_object_get(launch, name)));
    return json_number_value(json_object_get(launch, name));
}

static inline FILE *begin_profile(void)
{
    FILE *records = fopen(get_profile_path(), "a+");
    assert_true(records && fseek(records, 0, SEEK_END) == 0);
    return records;
}

/* The counters of the launches since begin_profile. */
static inline call_profile end_profile(FILE *records)
{
    call_profile result = {.min_sector_efficiency = 1, .max_bank_conflict_ratio = 1};
    for (json_t *record; (record = json_loadf(records, JSON_DISABLE_EOF_CHECK, NULL)); json_decref(record)) {
        if (!json_object_get(record, "kernel"))
            continue;
        result.launches++;
        result.total_written_bytes += get_counter(record, "global_write_bytes");
        result.min_sector_efficiency = fmin(result.min_sector_efficiency, get_counter(record, "sector_efficiency"));
        result.max_bank_conflict_ratio =
            fmax(result.max_bank_conflict_ratio, get_counter(record, "bank_conflict_ratio"));
        result.read_sector_bytes = 32 * get_counter(record, "global_read_sectors");
        result.write_efficiency =
            get_counter(record, "global_write_bytes") / (32 * get_counter(record, "global_write_sectors"));
        assert_near(get_counter(record, "local_bytes"), 0, 0);
    }
    fclose(records);
    return result;
}

static inline call_profile profile_call(const affine_kernel *kernel, int variant, const test_gemm_case *gemm_case)
{
    FILE *records = begin_profile();
    assert_true(test_run_gemm_case(test_context, kernel, variant, gemm_case));
    call_profile result = end_profile(records);
    result.launches /= 2; /* The case is run twice. */
    return result;
}

#endif

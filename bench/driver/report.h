/* Text output of a run, generated from the JSON document, which docs/benchmarking.md describes. */
#ifndef AFFINE_BENCH_DRIVER_REPORT_H
#define AFFINE_BENCH_DRIVER_REPORT_H

#include "protocol.h"

void bench_print_heading(json_t *document);
/* Adds each result's rates and share of the roofline to the case's entry, and prints it. */
void bench_report_case(json_t *document, json_t *entry);
/* Sets the document's "summary" from the cases measured so far. */
void bench_update_summary(json_t *document);
void bench_print_summary(json_t *document);
/* Replaces the file atomically. */
affine_status bench_save_document(json_t *document, const char *path);

/* The mode used for ratios: graph replay on a GPU, which excludes host overhead. */
bench_mode bench_get_primary_mode(const json_t *document);
/* The median time of a call; 0 if it was not timed. */
double bench_get_microseconds(const json_t *result, bench_mode mode);

#endif

/* The inputs that every contender gets, and the outputs expected of it. */
#ifndef AFFINE_BENCH_DRIVER_VERIFY_H
#define AFFINE_BENCH_DRIVER_VERIFY_H

#include "samples.h"

/* Fills the inputs with seeded random values, scaled so that the outputs are of order 1. */
void bench_fill_inputs(const bench_case *spec, char *tensor_buffer);
/* Sets the outputs to NaN. */
void bench_poison_outputs(const bench_case *spec, char *tensor_buffer);
/* Computes samples of each output with the reference implementation. For a training case, it samples the y that is
 * already in tensor_buffer. */
affine_status bench_compute_expected(const bench_case *spec, const char *tensor_buffer, bench_expected *expected);

#endif

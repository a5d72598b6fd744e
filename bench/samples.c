#include "samples.h"

#include <math.h>

affine_status bench_compute_error(const bench_case *spec, const char *tensor_buffer, const bench_expected *expected,
                                  bench_copy_function *copy, double *error)
{
    *error = 0;
    for (int output = BENCH_Y; output < BENCH_TENSOR_COUNT; output++) {
        const bench_samples *samples = &expected->outputs[output - BENCH_Y];
        const void *data = bench_get_data(spec, tensor_buffer, output);
        double difference = 0, norm = 0.1; /* With few samples, the expected values may all be near 0. */
        for (int i = 0; i < samples->count; i++) {
            double element;
            AFFINE_TRY(copy(&element, affine_get_element_address(data, spec->dtype, samples->indices[i]),
                            affine_dtype_size(spec->dtype)));
            difference = hypot(difference, affine_load(&element, spec->dtype, 0) - samples->values[i]);
            norm = hypot(norm, samples->values[i]);
        }
        *error = isnan(difference / norm) ? INFINITY : fmax(*error, difference / norm);
    }
    return AFFINE_OK;
}

/* A peer may round between the steps of a layer, and accumulate in any order. TF32 in place of f32 is far outside. */
double bench_get_tolerance(const bench_case *spec)
{
    int64_t max_k = spec->kind == BENCH_FORWARD || spec->kind == BENCH_CHAIN ? 0 : spec->rows;
    for (int i = 0; i < spec->layer_count + (spec->kind != BENCH_FORWARD); i++)
        max_k = affine_max(max_k, spec->widths[i]);
    const double rounding_error = 4 * affine_get_rounding_error(spec->dtype, 1);
    const double accumulation_error =
        (32 + sqrt((double)max_k)) * affine_get_rounding_error(affine_get_accumulator_dtype(spec->dtype), 1);
    /* AdamW's first step is the gradient's sign, which rounding decides where the gradient is near 0. */
    return (rounding_error + accumulation_error) * sqrt(spec->layer_count) * (spec->kind == BENCH_TRAIN ? 4 : 1);
}

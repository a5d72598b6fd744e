/* The checkpoint from which every contender loads a case's quantized layer: random codes in a temporary file. */
#ifndef AFFINE_BENCH_DRIVER_RANDOM_CHECKPOINT_H
#define AFFINE_BENCH_DRIVER_RANDOM_CHECKPOINT_H

#include "case.h"

#include <limits.h>

#define BENCH_RANDOM_LAYER "layer"

typedef struct {
    char path[PATH_MAX]; /* empty if there is no file */
} bench_random_checkpoint;

/* Writes BENCH_RANDOM_LAYER, with spec->weight_type and the bias in tensor_buffer. Remove it after a failure too. */
affine_status bench_write_random_checkpoint(const bench_case *spec, const char *tensor_buffer,
                                            bench_random_checkpoint *checkpoint);
void bench_remove_random_checkpoint(bench_random_checkpoint *checkpoint);

#endif

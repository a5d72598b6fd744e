/* Sources of cases: suites and checkpoints. Each is added to `cases` as {"suite", "case"}, with `modifiers` appended to
 * its text. */
#ifndef AFFINE_BENCH_DRIVER_SUITES_H
#define AFFINE_BENCH_DRIVER_SUITES_H

#include "case.h"
#include "protocol.h"

typedef struct {
    const char *name, *description;
    const char *target;    /* a GPU suite's applies to Hopper */
    const char *cases;     /* separated by spaces */
    const char *baseline;  /* the contender that a GPU suite's target refers to */
    bench_mode mode;       /* in which they are compared */
    const char *modifiers; /* appended to each case, each after a comma */
} bench_suite;

/* Terminated by an entry whose name is NULL. */
extern const bench_suite bench_suites[];

affine_status bench_add_case(json_t *cases, const char *suite, const char *text, const char *modifiers);
/* Adds the suites whose names match `pattern`, which may have * and ?. */
affine_status bench_add_suites(json_t *cases, const char *pattern, const char *modifiers);

typedef struct {
    const affine_checkpoint *checkpoint;
    const char *path;
    bool transposed;
    const char *rows; /* separated by commas */
} bench_model;

/* Adds the model's linear layers. Those of one shape and dtype share a case, whose "layers" lists their names. */
affine_status bench_add_layers(json_t *cases, const bench_model *model, const char *modifiers);
/* Copies the layer's parameters, dequantized, into tensor_buffer. */
affine_status bench_read_layer(const bench_model *model, const char *name, const bench_case *spec, char *tensor_buffer);

#endif

/* The quantized weights that a case can name, and how a checkpoint stores them. */
#ifndef AFFINE_BENCH_WEIGHT_TYPES_H
#define AFFINE_BENCH_WEIGHT_TYPES_H

#include "core/quantized.h"

typedef struct {
    const char *name;
    affine_quantization quantization; /* a group_size of 0 is the whole row */
    int block_size;                   /* in_features must be a multiple of it */
    double bits;                      /* per weight in the file, without a scale per row */
    double typical_value;             /* the RMS of random codes, times any integer scale */
    int gguf_type;                    /* 0 for a compressed-tensors type */
    int scale_offset;                 /* in a GGUF block, of its f16 scale, which any f16 minimum follows */
} bench_weight_type;

/* Returns NULL if no type has this name. */
const bench_weight_type *bench_find_weight_type(const char *name);

#endif

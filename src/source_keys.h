/* Where a layer's parameters are stored. A loaded layer remembers this, so that saving reproduces the keys and the
 * layout, and so that each module finds its adapter. */
#ifndef AFFINE_SOURCE_KEYS_H
#define AFFINE_SOURCE_KEYS_H

#include "core/base.h"

/* One nn.Linear in a file. */
typedef struct {
    const char *weight_key, *bias_key;
    const char *transposed; /* "true" if the weight is stored [in, out] */
} affine_module_source;

enum { AFFINE_SOURCE_FIELD_COUNT = 9, AFFINE_ALL_GROUPS = -1 };

/* One module of a file, and the weight rows that it became: a gate, an up, a concatenated projection or an expert. */
typedef struct {
    const char *name;          /* the prefix of its keys and of its adapter's, without the dot; NULL if it has none */
    affine_module_source keys; /* the weight_key of a quantized module is that of its codes */
    int bias_rank;
    int64_t group; /* 0 without groups, or AFFINE_ALL_GROUPS for a tensor of stacked experts */
    int64_t first_row, rows;
    bool may_be_permuted; /* its rows may be in another order than in the Hugging Face model */
} affine_source_part;

/* An absent field is NULL. */
typedef struct affine_layer_source {
    const char *name;
    bool ignores_bias; /* it was loaded with an empty bias_key, so the source may have a bias that it lacks */
    union {
        struct {
            affine_module_source primary, up;
            /* The load options. They keep selecting the layer if it is saved under other keys. */
            const char *weight_key_option, *bias_key_option, *up_option;
        };
        const char *fields[AFFINE_SOURCE_FIELD_COUNT];
    };
    /* Every module, the primary and the up included. The metadata does not record them. */
    const affine_source_part *parts;
    size_t part_count;
} affine_layer_source;

/* Copies `source`, its parts and its strings into one allocation, which the caller frees. */
affine_status affine_copy_layer_source(const affine_layer_source *source, affine_layer_source **copy);

#endif

#include "weight_types.h"

#include <string.h>

static const bench_weight_type weight_types[] = {
    {"int4", {AFFINE_WEIGHT_INT4, AFFINE_SCALE_BF16, 128, .zero_point = 8}, 128, 4.125, 4.6, 0, 0},
    {"int8", {AFFINE_WEIGHT_INT8, AFFINE_SCALE_BF16, 0, .zero_point = 128}, 1, 8, 74, 0, 0},
    {"fp8", {AFFINE_WEIGHT_FP8, AFFINE_SCALE_BF16, .group_size = 0}, 1, 8, 100, 0, 0},
    {"q8_0", {AFFINE_WEIGHT_INT8, AFFINE_SCALE_F16, 32, .zero_point = 128}, 32, 8.5, 74, 8, 0},
    {"q4_0", {AFFINE_WEIGHT_INT4, AFFINE_SCALE_F16, 32, .zero_point = 8}, 32, 4.5, 4.6, 2, 0},
    {"q5_0", {AFFINE_WEIGHT_INT5, AFFINE_SCALE_F16, 32, .zero_point = 16}, 32, 5.5, 9.2, 6, 0},
    {"q4_k", {AFFINE_WEIGHT_INT4, AFFINE_SCALE_I8, 32, .has_offsets = true}, 256, 4.5, 260, 12, 0},
    {"q5_k", {AFFINE_WEIGHT_INT5, AFFINE_SCALE_I8, 32, .has_offsets = true}, 256, 5.5, 530, 13, 0},
    {"q6_k", {AFFINE_WEIGHT_INT6, AFFINE_SCALE_I8, 16, .zero_point = 32}, 256, 6.5625, 1370, 14, 208},
};

const bench_weight_type *bench_find_weight_type(const char *name)
{
    for (size_t i = 0; i < AFFINE_COUNT(weight_types); i++)
        if (strcmp(name, weight_types[i].name) == 0)
            return &weight_types[i];
    return NULL;
}

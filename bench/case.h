/* A benchmark case: the operation to time, and the layout of its tensors in the buffer that every contender gets. */
#ifndef AFFINE_BENCH_CASE_H
#define AFFINE_BENCH_CASE_H

#include "weight_types.h"

enum { BENCH_MAX_LAYERS = 16, BENCH_MAX_EXPERTS = 4096, BENCH_ALIGNMENT = 256 };

typedef enum { BENCH_FORWARD, BENCH_BACKWARD, BENCH_CHAIN, BENCH_TRAIN } bench_kind;

/* Inputs come first. Layer i has BENCH_WEIGHT + i and BENCH_BIAS + i. */
enum {
    BENCH_X,
    BENCH_RESIDUAL,
    BENCH_PREACTIVATION,
    BENCH_GRAD_Y,
    BENCH_TARGET,
    BENCH_OFFSETS,
    BENCH_WEIGHT,
    BENCH_BIAS = BENCH_WEIGHT + BENCH_MAX_LAYERS,
    BENCH_Y = BENCH_BIAS + BENCH_MAX_LAYERS,
    BENCH_GRAD_X,
    BENCH_GRAD_WEIGHT,
    BENCH_GRAD_BIAS,
    BENCH_TENSOR_COUNT
};

/* NULL for a weight or bias. */
extern const char *const bench_tensor_names[BENCH_TENSOR_COUNT];

/* Dense, and [groups, rows, columns]. An absent tensor has rows == 0. The weight of a quantized case holds the
 * dequantized values, and the rows of experts' weights and biases follow one another. */
typedef struct {
    size_t offset;
    affine_dtype dtype;
    int64_t rows, columns;
} bench_tensor;

typedef struct {
    bench_kind kind;
    affine_dtype dtype;
    affine_activation activation; /* a chain's last layer has neither this nor a gate */
    bool bias, gated, residual;
    bool frozen;                                /* affine runs layers on which affine_linear_freeze was called */
    bool interleaved;                           /* on a GPU, an unrelated kernel follows each call */
    bool quantize_activations, batch_invariant; /* affine's context options */
    const bench_weight_type *weight_type;       /* of random quantized weights, or NULL */
    int64_t stored_bytes;                       /* of a checkpoint's quantized weight, or 0 */
    int64_t expert_count;                       /* of ragged groups, or 0 */
    int64_t repeat_count;                       /* of the layer in a model, or 0 */
    int layer_count;
    int64_t group_count, rows, widths[BENCH_MAX_LAYERS + 1];
    bench_tensor tensors[BENCH_TENSOR_COUNT];
    size_t outputs_offset, buffer_bytes; /* of the first output in the tensor buffer, and of the whole buffer */
    double flops, bytes;                 /* minimum arithmetic and memory traffic of one call */
} bench_case;

typedef struct {
    char text[400];
} bench_case_text;

/* Parses text such as "4x768x3072,bf16,relu". Of two conflicting modifiers, the later applies. */
affine_status bench_parse_case(const char *text, bench_case *spec);
/* Formats the case in canonical form. */
bench_case_text bench_format_case(const bench_case *spec);

typedef char bench_list_item[80];
/* Reads the next item of a space-separated list and advances *list. Returns false at its end. */
bool bench_read_list_item(const char **list, bench_list_item item);

/* Writes the tensor's shape as the library expects it, and returns the rank. */
int bench_get_shape(const bench_case *spec, int tensor, int64_t shape[3]);

/* Returns the first row of `expert`, which may be expert_count. Experts have from none to twice the mean row count. */
int64_t bench_get_expert_offset(const bench_case *spec, int64_t expert);

static inline bool bench_is_quantized(const bench_case *spec)
{
    return spec->weight_type || spec->stored_bytes > 0;
}

static inline bool bench_is_activated(const bench_case *spec, int layer)
{
    return spec->layer_count == 1 || layer < spec->layer_count - 1;
}

/* The tensor's address in `tensor_buffer`, or NULL if the case has none. */
static inline void *bench_get_data(const bench_case *spec, const char *tensor_buffer, int tensor)
{
    return spec->tensors[tensor].rows > 0 ? (char *)tensor_buffer + spec->tensors[tensor].offset : NULL;
}

#endif

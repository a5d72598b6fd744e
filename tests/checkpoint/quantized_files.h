/* Writes random quantized weights in each safetensors format, independently of the library's decoders. */
#ifndef AFFINE_TESTS_CHECKPOINT_QUANTIZED_FILES_H
#define AFFINE_TESTS_CHECKPOINT_QUANTIZED_FILES_H

#include "checkpoint/files.h"

/* The functions below stage tensors and a weight's expected values, until the teardown of such a test. */
#define quantized_test(test) cmocka_unit_test_setup_teardown(test, setup_temp_directory, teardown_quantized_test)
int teardown_quantized_test(void **state);
void clear_staged_tensors(void);

/* Stages a tensor of zeros in place of any with that key, NAME + suffix, and returns its data. */
#define stage_tensor(name, suffix, type, ...) stage_tensor_from_shape(name, suffix, type, AFFINE_SHAPE(__VA_ARGS__))
void *stage_tensor_from_shape(const char *name, const char *suffix, const char *type, int rank, const int64_t *shape);
void *get_staged_data(const char *key);
void remove_staged_tensor(const char *key);
/* Stacks the tensors FIRST + suffix and SECOND + suffix, which it removes, as `key`. */
void stack_staged_tensors(const char *first, const char *second, const char *suffix, const char *key);

/* Writes the staged tensors whose keys match the shell pattern. `metadata` is NULL or the members of an object. */
void write_staged_tensors(const char *path, const char *pattern, const char *metadata);
/* Writes model.safetensors, and config.json with these members of quantization_config, or no config for NULL. */
void write_staged_model(const char *settings);

typedef enum {
    FORMAT_GPTQ_V1,
    FORMAT_GPTQ_V2,
    FORMAT_AWQ,
    FORMAT_PACKED,
    FORMAT_INT8,
    FORMAT_FP8,
    FORMAT_FP8_INVERSE, /* weight_scale_inv */
    FORMAT_MXFP4,
    FORMAT_MXFP4_BLOCKS,
    FORMAT_NVFP4,
    FORMAT_NVFP4_MODELOPT,
    FORMAT_NF4,
    FORMAT_NF4_NESTED,
    FORMAT_BNB_FP4,
    FORMAT_DENSE,
} file_format;

typedef enum { GROUPS_IMPLICIT, GROUPS_SORTED, GROUPS_SHUFFLED, GROUPS_RANDOM } group_assignment;

typedef struct {
    file_format format;
    int64_t rows, columns, group_size;
    int64_t block_rows;      /* that share a scale; 0 is 1 */
    int bits;                /* of a packed integer; 0 is 4 */
    const char *scale_type;  /* or a dense weight's; NULL is "F16" where the format has a choice */
    group_assignment groups; /* All but the first store a g_idx. */
    uint64_t order_seed;
    bool is_asymmetric, is_transposed, has_bias;
} weight_spec;

/* Row-major expected values. The bias is zeros if there is none. */
typedef struct {
    int64_t rows, columns;
    float *values, *bias;
} staged_weight;

staged_weight stage_weight(const char *name, weight_spec spec);

/* Returns the layer's dequantized weight, which the caller frees. */
double *read_layer_weight(const affine_linear *layer);
/* Returns what affine_checkpoint_read gives in f32, and the shape. The caller frees it. */
double *read_stored_tensor(const affine_checkpoint *checkpoint, const char *key, affine_tensor *shape);

/* Asserts that the layer's weight and bias are the concatenation of the staged weights, and destroys the layer. */
#define assert_layer_holds(layer, ...) check_layer(layer, (const staged_weight[]){__VA_ARGS__, {0}})
void check_layer(affine_linear *layer, const staged_weight *weights);

#endif

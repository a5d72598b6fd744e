/* Builds a GGUF file in memory, field by field, so that a test can make any field invalid. */
#ifndef AFFINE_TESTS_CHECKPOINT_GGUF_WRITER_H
#define AFFINE_TESTS_CHECKPOINT_GGUF_WRITER_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
} gguf_value_type;

typedef enum {
    GGML_F32 = 0,
    GGML_F16 = 1,
    GGML_Q4_0 = 2,
    GGML_Q4_1 = 3,
    GGML_Q5_0 = 6,
    GGML_Q5_1 = 7,
    GGML_Q8_0 = 8,
    GGML_Q2_K = 10,
    GGML_Q4_K = 12,
    GGML_Q5_K = 13,
    GGML_Q6_K = 14,
    GGML_IQ4_NL = 20,
    GGML_BF16 = 30,
    GGML_MXFP4 = 39,
} ggml_type;

typedef struct {
    size_t size;
    uint8_t bytes[1 << 17];
} gguf_writer;

/* Empties the writer, and starts a file of version 3. */
void gguf_begin(gguf_writer *writer, uint64_t tensor_count, uint64_t pair_count);
void gguf_put_bytes(gguf_writer *writer, const void *bytes, size_t size);
void gguf_put_integer(gguf_writer *writer, uint64_t value, size_t size);
void gguf_put_string(gguf_writer *writer, const char *string);
/* Starts a pair, whose value must follow. */
void gguf_put_key(gguf_writer *writer, const char *key, gguf_value_type type);
/* Writes a pair whose value has these low bits. */
void gguf_put_scalar(gguf_writer *writer, const char *key, gguf_value_type type, uint64_t bits);
/* Starts a pair, whose `count` elements must follow. */
void gguf_put_array(gguf_writer *writer, const char *key, gguf_value_type element_type, uint64_t count);
/* Writes the three split.* pairs. */
void gguf_put_split(gguf_writer *writer, int part_index, int part_count, int tensor_count);
/* The trailing arguments are the dimensions, innermost first. */
#define gguf_put_tensor(writer, key, type, offset, ...)                                                                \
    gguf_put_tensor_entry(writer, key, type, offset, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t),             \
                          (uint64_t[]){__VA_ARGS__})
void gguf_put_tensor_entry(gguf_writer *writer, const char *key, uint32_t type, uint64_t offset, size_t rank,
                           const uint64_t *dimensions);
/* Pads to a multiple of `alignment`, then writes `size` bytes, which are zero if `data` is NULL. */
void gguf_put_data(gguf_writer *writer, size_t alignment, const void *data, size_t size);

#endif

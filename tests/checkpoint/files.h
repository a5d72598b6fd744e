/* Helpers that create valid and corrupt checkpoints in a temporary directory. */
#ifndef AFFINE_TESTS_CHECKPOINT_FILES_H
#define AFFINE_TESTS_CHECKPOINT_FILES_H

#include "support/test.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Registers a test that runs in its own empty working directory. */
#define temp_directory_test(test) cmocka_unit_test_setup_teardown(test, setup_temp_directory, teardown_temp_directory)
int setup_temp_directory(void **state);
int teardown_temp_directory(void **state);

/* Each of these creates missing parent directories. */
void write_bytes(const char *path, const void *bytes, size_t size);
void write_text(const char *path, const char *text);
void write_symlink(const char *path, const char *target);
/* Writes the size field, `header` with each ' replaced by ", and `data`. NULL data makes a sparse file. */
void write_safetensors(const char *path, const char *header, const void *data, int64_t size);
/* Writes `text` with each ' replaced by ". */
void write_json(const char *path, const char *text);

/* Describes a tensor to write. Element i is get_stored_value(tensor, i), derived from `seed` and rounded to `dtype`. */
typedef struct {
    const char *key;
    affine_dtype dtype;
    int rank;
    int64_t shape[4];
    uint64_t seed;
} tensor_spec;

double get_stored_value(const tensor_spec *tensor, int64_t index);
/* The data starts at an odd offset. */
#define write_model(path, ...) write_tensors(path, (const tensor_spec[]){__VA_ARGS__, {0}})
void write_tensors(const char *path, const tensor_spec *tensors);

/* Returns the NUL-terminated file contents, which the caller frees. */
char *read_bytes(const char *path, size_t *size);

affine_checkpoint *open_checkpoint(const char *path);
/* Asserts that opening fails with AFFINE_ERROR_FILE and `expected_message`, and does not modify its output. */
#define assert_open_fails(path, expected_message) check_open_fails(path, expected_message, __FILE__, __LINE__)
void check_open_fails(const char *path, const char *expected_message, const char *file, int line);

/* Asserts that `tensor`, from element `offset` on, equals `source` rounded to the tensor's dtype. */
void assert_matches_stored(const affine_tensor *tensor, int64_t offset, const tensor_spec *source, bool transposed);

#define OPTIONS(...) ((affine_load_options){__VA_ARGS__})
affine_linear *load_layer(const char *path, const char *name, affine_load_options options);
/* Returns the status of a load that must create no layer. */
affine_status load_expecting_failure(const char *path, const char *name, affine_load_options options);
/* Asserts that loading gives the parameters of `expected`. */
void assert_loads_as(const char *path, const char *name, affine_load_options options, const affine_linear *expected);

affine_linear *create_layer(affine_dtype dtype, int64_t in_features, int64_t out_features, bool no_bias);
affine_status save_layer(const char *path, const char *name, affine_linear *layer);

#endif

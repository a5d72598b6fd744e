/* Writes one safetensors file from tensors in device memory and tensors of another file. */
#ifndef AFFINE_CHECKPOINT_WRITE_H
#define AFFINE_CHECKPOINT_WRITE_H

#include "checkpoint/safetensors_header.h"
#include "context.h"
#include "io/atomic_file.h"

#include <jansson.h>

typedef struct affine_output_tensor {
    affine_text key;
    const affine_tensor_record *stored; /* if not NULL, it is copied and the other fields are unused */
    int rank;
    int64_t shape[AFFINE_MAX_RANK]; /* at a higher rank, the last dimensions; those before them are 1 */

    affine_batch batch; /* the elements, in device memory */
    bool transposed;    /* each of its matrices */

    /* Or else, if it is not NULL, `generate` writes them. */
    affine_status (*generate)(affine_context *context, const struct affine_output_tensor *tensor, affine_file *file);
    const void *argument;
    const char *type;
    int element_bytes;
} affine_output_tensor;

/* Validates a tensor of the caller's, and describes it. The error message calls it `name`. */
affine_status affine_make_output_tensor(const affine_context *context, const char *name, const affine_tensor *tensor,
                                        affine_output_tensor *output);

/* Sets a member, whose key must be NUL-terminated UTF-8. Takes the reference to `value`, which may be NULL after a
 * failed allocation. */
affine_status affine_set_json_member(json_t *object, affine_text key, json_t *value);

/* Replaces `path` atomically. `tensors` is a list of affine_output_tensor with distinct UTF-8 keys, and `metadata` is
 * an object of strings. The caller holds the device guard. */
affine_status affine_write_safetensors(affine_context *context, const char *path, const affine_list *tensors,
                                       json_t *metadata);

#endif

/* Reads a stored tensor's bytes into host memory. */
#ifndef AFFINE_CHECKPOINT_READ_BYTES_H
#define AFFINE_CHECKPOINT_READ_BYTES_H

#include "checkpoint/safetensors_header.h"
#include "core/device.h"

enum { AFFINE_READ_CHUNK_BYTES = 256 << 10 }; /* per read: amortizes the system call and fits in cache */

/* Lines of equal length, at a constant stride in a file and at another in memory. */
typedef struct {
    int64_t offset, stride_bytes, line_bytes, line_count;
    void *data;
    int64_t data_stride_bytes;
} affine_strided_read;

/* Returns 0 or an errno value instead of a status, so that worker threads may call it. */
int affine_read_lines(const affine_executor *executor, int descriptor, affine_strided_read lines);

static inline int64_t affine_get_stored_bytes(const affine_tensor_record *tensor)
{
    return tensor->end - tensor->begin;
}

/* The offsets count from the start of the tensor, and the ranges must lie inside it. */
affine_status affine_read_tensor_lines(const affine_executor *executor, const affine_tensor_record *tensor,
                                       affine_strided_read lines);
affine_status affine_read_bytes(const affine_tensor_record *tensor, int64_t offset, int64_t size_bytes, void *data);
/* Reads a whole I32 or I64 tensor of `count` > 0 elements. */
affine_status affine_read_integers(const affine_tensor_record *tensor, int64_t count, int64_t *values);

#endif

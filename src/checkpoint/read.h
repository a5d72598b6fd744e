/* Reads a tensor's data from its file into device memory. */
#ifndef AFFINE_CHECKPOINT_READ_H
#define AFFINE_CHECKPOINT_READ_H

#include "checkpoint/safetensors_header.h"
#include "context.h"

/* A matrix inside a stored tensor, in elements. */
typedef struct {
    int64_t first_element, row_stride;
    bool is_transposed; /* It is [destination.columns, destination.rows]. */
} affine_stored_region;

/* `tensor` must be readable and contain the region. The caller holds the device guard. */
affine_status affine_read_tensor_data(affine_context *context, const affine_tensor_record *tensor,
                                      affine_stored_region region, affine_matrix destination);

#endif

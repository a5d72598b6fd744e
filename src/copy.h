/* Converting copies in device memory. They are enqueued, use no workspace, and require the device guard. */
#ifndef AFFINE_COPY_H
#define AFFINE_COPY_H

#include "context.h"

/* Both have the same shape, which may be empty, and do not overlap. An integer dtype is not converted. */
affine_status affine_copy_batch(affine_context *context, affine_batch destination, affine_batch source);

static inline affine_status affine_copy_matrix(affine_context *context, affine_matrix destination, affine_matrix source)
{
    return affine_copy_batch(context, (affine_batch){destination, 1, 0}, (affine_batch){source, 1, 0});
}

#endif

/* Replaces tensors that kernels cannot take, such as those with a group_stride, by contiguous temporary copies. */
#ifndef AFFINE_STAGING_H
#define AFFINE_STAGING_H

#include "tensor.h"

typedef enum { AFFINE_READ = 1, AFFINE_WRITE = 2, AFFINE_READ_WRITE = 3 } affine_access;

typedef struct {
    const char *name;
    const affine_tensor **tensor; /* a member of the call's arguments, which may be NULL */
    affine_access access;
    bool may_alias_output; /* it may be exactly the first operand */
    bool needs_f32;        /* it is converted if it has 16 bits */
    bool may_broadcast;    /* it is used as it is if its group_stride is AFFINE_BROADCAST */
    /* Private. */
    const affine_tensor *original;
    affine_batch batch;
    affine_tensor copy;
} affine_staged_operand;

/* Checks that no output overlaps another operand, and points each *tensor that needs it to a copy in device->staging.
 * The copies are uninitialized. */
affine_status affine_begin_staging(affine_context *context, affine_staged_operand *operands, size_t count);
/* Enqueues the copying of the operands that have this access: AFFINE_READ before the call, and AFFINE_WRITE after. */
affine_status affine_copy_staged(affine_context *context, const affine_staged_operand *operands, size_t count,
                                 affine_access access);

static inline int64_t affine_get_group_stride(const affine_tensor *tensor)
{
    return tensor ? tensor->group_stride : 0;
}

#endif

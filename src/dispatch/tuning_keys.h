/* Tuning keys, each of which names the problems that share one tuning result, and the set of keys a context has used.
 */
#ifndef AFFINE_DISPATCH_TUNING_KEYS_H
#define AFFINE_DISPATCH_TUNING_KEYS_H

#include "core/device.h"

/* Returns the problem with aligned addresses, dense strides, and a row count that is rounded up to a power of two if it
 * is above 16. On a GPU the strides keep their remainder modulo 16 bytes, which decides the kernels that can run. */
affine_problem affine_make_tuning_key(const affine_device_ops *ops, const affine_problem *problem);

/* Results for different row counts could select different orders of summation. */
static inline bool affine_is_tunable(const affine_problem *problem)
{
    return !problem->is_batch_invariant;
}

/* Bounds the memory of a context that runs ever new layer shapes. */
enum { AFFINE_MAX_TUNING_KEYS = 1 << 16 };

typedef struct affine_tuning_key_entry {
    affine_problem key;
    affine_problem problem; /* the largest that had this key */
    struct affine_tuning_key_entry *next;
} affine_tuning_key_entry;

/* Zero-initialized means empty. */
typedef struct {
    void *tree;                            /* of tsearch */
    affine_tuning_key_entry *first, *last; /* in the order of first use */
    int count;
    bool has_overflowed; /* a key was dropped because of AFFINE_MAX_TUNING_KEYS */
} affine_tuning_key_set;

affine_status affine_tuning_key_set_add(affine_tuning_key_set *set, const affine_device_ops *ops,
                                        const affine_problem *problem);
void affine_tuning_key_set_clear(affine_tuning_key_set *set);

#endif

/* Detects finite values that a conversion would round to infinity. */
#ifndef AFFINE_CHECKPOINT_OVERFLOW_H
#define AFFINE_CHECKPOINT_OVERFLOW_H

#include "core/dtype.h"
#include "io/text.h"

bool affine_can_overflow(affine_dtype source_dtype, affine_dtype destination_dtype);

/* Returns the first finite element of the contiguous host matrix `source` that overflows in `destination_dtype`, or 0
 * if there is none. It is a scalar search, for use after a conversion has reported an Inf or a NaN. */
double affine_find_overflow(affine_matrix source, affine_dtype destination_dtype);
affine_status affine_fail_overflow(affine_text key, double value, affine_dtype destination_dtype);

#endif

/* Reads a stored quantized weight as a dense tensor. */
#ifndef AFFINE_CHECKPOINT_DEQUANTIZE_H
#define AFFINE_CHECKPOINT_DEQUANTIZE_H

#include "checkpoint/formats/format.h"
#include "context.h"

/* `destination` has the rows of all the weight's matrices, and is unchanged if a value overflows its dtype. The caller
 * holds the device guard. */
affine_status affine_read_dequantized(affine_context *context, const affine_stored_weight *weight,
                                      affine_matrix destination);

#endif

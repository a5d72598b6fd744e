/* Scale tensors with one element per tensor, row, group or block. */
#ifndef AFFINE_CHECKPOINT_FORMATS_SCALES_H
#define AFFINE_CHECKPOINT_FORMATS_SCALES_H

#include "checkpoint/formats/tensors.h"

/* Sets the scale plane, the scale type, the group size and the group count from the tensor's type and shape, and from
 * the config. Set the weight's sizes, codes and group_indices first. With `is_transposed` the scales are
 * [groups, rows]. */
affine_status affine_describe_scales(const affine_weight_query *query, const affine_tensor_record *scales,
                                     bool is_transposed, affine_stored_weight *weight);

/* Takes an optional weight_zero_point that is all zeros, as older writers store for a floating-point format. */
affine_status affine_take_null_zero_points(const affine_weight_query *query, affine_stored_weight *weight);
/* Sets the zero point plane to a tensor of I8 that is shaped like the scales. */
affine_status affine_describe_byte_zero_points(const affine_tensor_record *zero_points, affine_stored_weight *weight);

/* An affine_file_format's decode_parameters, for scales alone. */
void affine_decode_scales(const affine_stored_rows *source, int64_t row_index, affine_quantized_row *row);
/* Decodes the plane of affine_describe_byte_zero_points, adding the bias of the unsigned codes. */
void affine_decode_byte_zero_points(const affine_stored_rows *source, int64_t row_index, affine_quantized_row *row);

#endif

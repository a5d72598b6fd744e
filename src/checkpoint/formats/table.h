/* The safetensors formats of quantized weights. */
#ifndef AFFINE_CHECKPOINT_FORMATS_TABLE_H
#define AFFINE_CHECKPOINT_FORMATS_TABLE_H

#include "checkpoint/formats/format.h"

extern const affine_file_format affine_awq_format, affine_bitsandbytes_format, affine_eight_bit_format,
    affine_fp4_format, affine_gptq_format, affine_mxfp4_block_format, affine_packed_integer_format;

#endif

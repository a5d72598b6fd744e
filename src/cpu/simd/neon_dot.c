/* int8 dot products with Arm's SDOT. */
#define VECTOR_BYTES 16
#define ACCUMULATOR_BYTES 4
#define DOT_BYTES(sum, codes, x) vdotq_s32((int32x4_t)(sum), (int8x16_t)(codes), (int8x16_t)(x))
#define DOT_SIGNED_CODES

#include "cpu/simd/int8_kernels.h"

const affine_quantized_int8_kernels affine_neon_dot_int8 = INT8_KERNELS;

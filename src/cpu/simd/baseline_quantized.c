/* Quantized weights with NEON on Arm, and the compiler's default target elsewhere. */
#define VECTOR_BYTES 16
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/quantized_kernels.h"

const affine_quantized_float_kernels affine_baseline_quantized = QUANTIZED_FLOAT_KERNELS;

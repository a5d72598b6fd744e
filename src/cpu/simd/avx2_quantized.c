/* Quantized weights with AVX2, FMA and F16C. */
#define VECTOR_BYTES 32
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/int8_kernels.h"
#include "cpu/simd/quantized_kernels.h"

const affine_quantized_float_kernels affine_avx2_quantized = QUANTIZED_FLOAT_KERNELS;
const affine_quantized_int8_kernels affine_avx2_int8 = INT8_KERNELS;

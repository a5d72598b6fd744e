/* Quantized weights with AVX-512 F, BW, DQ and VL. */
#define VECTOR_BYTES 64
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/int8_kernels.h"
#include "cpu/simd/quantized_kernels.h"

const affine_quantized_float_kernels affine_avx512_quantized = QUANTIZED_FLOAT_KERNELS;
const affine_quantized_int8_kernels affine_avx512_int8 = INT8_KERNELS;

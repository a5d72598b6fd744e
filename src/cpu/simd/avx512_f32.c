/* f32 accumulation with AVX-512 F, BW, DQ and VL. */
#define VECTOR_BYTES 64
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/elementwise.h"
#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_avx512_f32_gemm = GEMM_MICROKERNELS;
const affine_elementwise_kernels affine_avx512_f32_elementwise = ELEMENTWISE_KERNELS;

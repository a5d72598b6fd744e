/* f64 accumulation with AVX-512 F, BW, DQ and VL. */
#define VECTOR_BYTES 64
#define ACCUMULATOR_BYTES 8

#include "cpu/simd/elementwise.h"
#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_avx512_f64_gemm = GEMM_MICROKERNELS;
const affine_elementwise_kernels affine_avx512_f64_elementwise = ELEMENTWISE_KERNELS;

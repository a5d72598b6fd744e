/* f64 accumulation with AVX2, FMA and F16C. */
#define VECTOR_BYTES 32
#define ACCUMULATOR_BYTES 8

#include "cpu/simd/elementwise.h"
#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_avx2_f64_gemm = GEMM_MICROKERNELS;
const affine_elementwise_kernels affine_avx2_f64_elementwise = ELEMENTWISE_KERNELS;

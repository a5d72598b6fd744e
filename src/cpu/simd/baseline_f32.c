/* f32 accumulation with NEON on Arm, and the compiler's default target elsewhere. */
#define VECTOR_BYTES 16
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/elementwise.h"
#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_baseline_f32_gemm = GEMM_MICROKERNELS;
const affine_elementwise_kernels affine_baseline_f32_elementwise = ELEMENTWISE_KERNELS;

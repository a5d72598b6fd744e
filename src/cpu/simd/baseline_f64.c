/* Sums in f64, with NEON on Arm, and whatever the compiler's default target has elsewhere. */
#define VECTOR_BYTES 16
#define SUM_BYTES 8

#include "cpu/simd/elementwise.h"
#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_baseline_f64_products = PRODUCT_CODE;
const affine_elementwise_code affine_baseline_f64_elementwise = ELEMENTWISE_CODE;

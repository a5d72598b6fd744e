/* f32 accumulation of bf16 pair dot products with AVX-512 BF16. */
#define VECTOR_BYTES 64
#define ACCUMULATOR_BYTES 4
#define K_PACK 2
#define DOT_BF16(a, b, sum) _mm512_dpbf16_ps(sum, (__m512bh)(a), (__m512bh)(b))
#define FMA_NEAREST(a, b, sum) _mm512_fmadd_round_ps(a, b, sum, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)

#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels affine_avx512_bf16_gemm = GEMM_MICROKERNELS;

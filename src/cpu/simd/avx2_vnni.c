/* int8 dot products with AVX-VNNI. */
#define VECTOR_BYTES 32
#define ACCUMULATOR_BYTES 4
#define DOT_BYTES(sum, codes, x) _mm256_dpbusd_avx_epi32((__m256i)(sum), (__m256i)(codes), (__m256i)(x))

#include "cpu/simd/int8_kernels.h"

const affine_quantized_int8_kernels affine_avx2_vnni_int8 = INT8_KERNELS;

/* int8 dot products with AVX-512 VNNI. */
#define VECTOR_BYTES 64
#define ACCUMULATOR_BYTES 4
#define DOT_BYTES(sum, codes, x) _mm512_dpbusd_epi32((__m512i)(sum), (__m512i)(codes), (__m512i)(x))

#include "cpu/simd/int8_kernels.h"

const affine_quantized_int8_kernels affine_avx512_vnni_int8 = INT8_KERNELS;

/* The bf16 dot-product microkernels, built for AVX2 with vdpbf16ps in software. */
#ifndef AFFINE_TESTS_CPU_SOFTWARE_BF16_DOT_H
#define AFFINE_TESTS_CPU_SOFTWARE_BF16_DOT_H

#include "cpu/simd.h"

extern const affine_gemm_microkernels test_software_bf16_gemm;

/* Set whenever those microkernels take their `use_fma` path. */
extern _Atomic bool test_has_used_fma;

#endif

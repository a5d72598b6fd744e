#include "software_bf16_dot.h"

#define VECTOR_BYTES 32
#define ACCUMULATOR_BYTES 4
#define K_PACK 2

#include "cpu/simd/vector.h"

#include <float.h>

_Atomic bool test_has_used_fma;

static vec flush_subnormals(vec v)
{
    return blend((vmask)abs_vector(v) < (vmask)splat(FLT_MIN), (vec)get_sign_bits(v), v);
}

/* As in Intel's manual: an FMA of the odd elements, then one of the even elements, each with DAZ and FTZ. */
__attribute__((noinline)) static vec emulate_vdpbf16ps(vec a, vec b, vec sum)
{
    for (int shift = 0; shift <= 16; shift += 16)
        sum = multiply_add(flush_subnormals((vec)((vbits)a << shift & 0xFFFF0000)),
                           flush_subnormals((vec)((vbits)b << shift & 0xFFFF0000)), flush_subnormals(sum));
    return flush_subnormals(sum);
}

__attribute__((noinline)) static vec record_fma(vec a, vec b, vec sum)
{
    if (!test_has_used_fma)
        test_has_used_fma = true;
    return multiply_add(a, b, sum);
}

#define DOT_BF16 emulate_vdpbf16ps
#define FMA_NEAREST record_fma

#include "cpu/simd/gemm_microkernels.h"

const affine_gemm_microkernels test_software_bf16_gemm = GEMM_MICROKERNELS;

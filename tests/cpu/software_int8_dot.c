#include "quantized_kernels.h"

#define VECTOR_BYTES 32
#define ACCUMULATOR_BYTES 4

#include "cpu/simd/integer.h"

/* As in Intel's manual: unsigned bytes times signed bytes, added without saturation. */
__attribute__((noinline)) static vbits emulate_vpdpbusd(vbits sum, vbits codes, vbits x)
{
    for (int shift = 0; shift < 32; shift += 8)
        sum += (codes >> shift & 0xFF) * (vbits)((vmask)(x << (24 - shift)) >> 24);
    return sum;
}

#define DOT_BYTES emulate_vpdpbusd

#include "cpu/simd/int8_kernels.h"

const affine_quantized_int8_kernels test_software_dot_int8 = INT8_KERNELS;

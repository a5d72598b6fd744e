/* Loads and stores of a gated row. `row` points to its first gate, and each up value is `up_offset` elements after its
 * gate. With AFFINE_INTERLEAVED_OFFSET the two alternate, and otherwise the gates are contiguous. */
#ifndef AFFINE_CPU_SIMD_GATED_H
#define AFFINE_CPU_SIMD_GATED_H

#include "cpu/simd/activation.h"
#include "cpu/simd/elements.h"

typedef struct {
    vec gate, up;
} gated_pair;

/* Returns the gradient of activation(z.gate) z.up with respect to each. */
INLINE gated_pair gate_backward(affine_activation activation, gated_pair z, vec gradient)
{
    return (gated_pair){activation_backward(activation, z.gate, gradient * z.up),
                        gradient * activate(activation, z.gate)};
}

#define DEINTERLEAVED_LANE(parity, i) (2 * (i) + (parity))
#define INTERLEAVED_LANE(first, i) ((first) + (i) / 2 + (i) % 2 * LANES)

INLINE gated_pair deinterleave(vec low, vec high)
{
    return (gated_pair){SHUFFLE(low, high, DEINTERLEAVED_LANE, 0), SHUFFLE(low, high, DEINTERLEAVED_LANE, 1)};
}

INLINE gated_pair load_gated(affine_dtype dtype, const void *row, int64_t up_offset, int64_t j, int64_t count)
{
    if (up_offset != AFFINE_INTERLEAVED_OFFSET)
        return (gated_pair){load(dtype, row, j, count), load(dtype, row, j + up_offset, count)};
    return deinterleave(load(dtype, row, 2 * j, 2 * count),
                        2 * count > LANES ? load(dtype, row, 2 * j + LANES, 2 * count - LANES) : splat(0));
}

INLINE void store_gated(affine_dtype dtype, void *row, int64_t up_offset, int64_t j, int64_t count, gated_pair pair)
{
    if (up_offset != AFFINE_INTERLEAVED_OFFSET) {
        store(dtype, row, j, count, pair.gate);
        store(dtype, row, j + up_offset, count, pair.up);
        return;
    }
    store(dtype, row, 2 * j, 2 * count, SHUFFLE(pair.gate, pair.up, INTERLEAVED_LANE, 0));
    if (2 * count > LANES)
        store(dtype, row, 2 * j + LANES, 2 * count - LANES, SHUFFLE(pair.gate, pair.up, INTERLEAVED_LANE, LANES / 2));
}

#endif

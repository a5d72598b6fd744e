/* Counter-based random numbers: a value depends only on (seed, index), not on the device or thread count. */
#ifndef AFFINE_CORE_RANDOM_H
#define AFFINE_CORE_RANDOM_H

#include "core/base.h"

/* The output function of SplitMix64 (Steele, Lea and Flood, 2014). */
static inline uint64_t affine_mix_bits(uint64_t bits)
{
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94D049BB133111EB);
    return bits ^ (bits >> 31);
}

/* Returns element `index` of the sequence for `seed`. Mixing the seed decorrelates consecutive seeds. */
static inline uint64_t affine_random(uint64_t seed, uint64_t index)
{
    return affine_mix_bits(affine_mix_bits(seed) + (index + 1) * UINT64_C(0x9E3779B97F4A7C15));
}

/* Uniform on [-1, 1). */
static inline double affine_uniform(uint64_t seed, uint64_t index)
{
    return (double)((int64_t)affine_random(seed, index) >> 11) * 0x1p-52;
}

#endif

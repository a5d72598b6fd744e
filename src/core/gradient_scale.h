/* Power-of-two scales that keep f16 gradients in range. A scaled gradient holds its value times 2^exponent. */
#ifndef AFFINE_CORE_GRADIENT_SCALE_H
#define AFFINE_CORE_GRADIENT_SCALE_H

#include "core/base.h"

#include <math.h>
#include <string.h>

/* Exponents and their differences stay within this limit, so that 2^exponent and 2^-exponent are normal f32 values. */
enum { AFFINE_MAX_SCALE_EXPONENT = 126 };

AFFINE_INLINE float affine_get_power_of_two(int exponent)
{
    const uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* Inf and NaN are skipped: no scale changes them, and they must not push the finite values out of range. */
AFFINE_INLINE float affine_update_finite_maximum(float maximum, float value)
{
    return fabsf(value) < INFINITY ? fmaxf(maximum, fabsf(value)) : maximum;
}

AFFINE_INLINE int affine_clamp_scale_exponent(int exponent)
{
    const int limit = AFFINE_MAX_SCALE_EXPONENT;
    return exponent > limit ? limit : exponent < -limit ? -limit : exponent;
}

/* Returns the exponent at which a finite magnitude, which is `maximum` at `exponent`, lies in [2^14, 2^15). */
AFFINE_INLINE int affine_select_scale_exponent(float maximum, int exponent)
{
    uint32_t bits;
    memcpy(&bits, &maximum, sizeof bits);
    return affine_clamp_scale_exponent(exponent + affine_clamp_scale_exponent(14 + 127 - (int)(bits >> 23)));
}

/* As affine_select_scale_exponent, but keeps an exponent that is good enough, which saves rewriting the gradient. */
AFFINE_INLINE int affine_update_scale_exponent(float maximum, int exponent)
{
    const bool is_in_range = maximum == 0 || (maximum >= 64 && maximum <= 65504);
    return is_in_range ? exponent : affine_select_scale_exponent(maximum, exponent);
}

AFFINE_INLINE int affine_load_scale_exponent(const int *exponent)
{
    return exponent ? *exponent : 0;
}

#endif

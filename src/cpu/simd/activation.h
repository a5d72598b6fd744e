/* Vectorized activations and their derivatives, built on one exponential whose domain is x <= 0. */
#ifndef AFFINE_CPU_SIMD_ACTIVATION_H
#define AFFINE_CPU_SIMD_ACTIVATION_H

#include "cpu/simd/vector.h"

/* Taylor coefficients of (e^r - 1 - r) / r^2, highest degree first. f32 needs only six for |r| <= ln 2 / 2. */
static const real exp_series[] = {
#if ACCUMULATOR_BYTES == 8
    1.0 / 6227020800, 1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320,
#endif
    (real)1 / 5040,   (real)1 / 720,   (real)1 / 120,  (real)1 / 24,  (real)1 / 6,  (real)1 / 2};

/* The normal distribution's tail beyond a is e^(-a^2 / 2) t P(t - 1/2), where t = tail_scale / (a + tail_scale).
 * P is tail_series, highest power first: it interpolates at the Chebyshev points of the range in which the tail does
 * not underflow, a <= 39 for f64 and a <= 14 for f32, with relative errors of 4e-17 and 1e-7. */
#if ACCUMULATOR_BYTES == 8
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023 };
static const real ln2_high = 0x1.62e42ffp-1, tail_scale = 5;
static const real tail_series[] = {
    -0.0009332069573188149, 0.001600213046866358,  0.0011134067460527228, -0.0034957056222049451,
    -0.0011471006199409737, 0.0056942798128761517, 0.0022118171957819028, -0.0090777876697807332,
    -0.0065227698037269749, 0.013665651597125779,  0.020382864656396344,  -0.012160177391075473,
    -0.055797664020055251,  -0.040850911994429098, 0.076630445288818504,  0.26617685500889416,
    0.44235928772147084,    0.52806517174560222,   0.50165305067407537,   0.39624449277597931,
    0.26615300115602271,    0.15383860995001259};
static const real ln2_low = -4.2009150726810846e-11;
#else
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127 };
static const real ln2_high = 0x1.62e4p-1F, ln2_low = 1.42860682e-6F, tail_scale = 3.5F;
static const real tail_series[] = {0.0163780752F, 0.0179893852F, -0.0553198971F, -0.0596712686F, 0.0794012354F,
                                   0.265283352F,  0.360489454F,  0.323177897F,   0.212690293F};
#endif

/* The tanh form's (1 + tanh(u)) / 2 is sigmoid(2u), where 2u = z (GELU_LINEAR + GELU_CUBIC z^2). */
#define GELU_LINEAR (2 * M_2_SQRTPI * M_SQRT1_2)
#define GELU_CUBIC (GELU_LINEAR * 0.044715)

/* Second-order Horner scheme: pairs of terms in x, then Horner's rule in x^2. Halves the dependency chain, which bounds
 * the activations' throughput. */
INLINE vec evaluate_polynomial(vec x, const real *coefficients, int count)
{
    const vec square = x * x;
    vec value = count % 2 ? splat(coefficients[0]) : multiply_add(x, splat(coefficients[0]), splat(coefficients[1]));
    UNROLLED
    for (int i = 2 - count % 2; i < count; i += 2)
        value = multiply_add(value, square, multiply_add(x, splat(coefficients[i]), splat(coefficients[i + 1])));
    return value;
}

/* Returns e^x - offset, for x <= 0 and an offset of 0 or 1. With x = n ln 2 + r, that is 2^n (e^r - 1) + (2^n -
 * offset), which avoids cancellation. A subnormal 2^n is flushed to 0. */
INLINE vec exp_minus(vec x, real offset)
{
    /* Adding this constant rounds to an integer n, and leaves the biased exponent of 2^n in the low bits. */
    const real rounding_constant = (real)(INT64_C(3) << (FRACTION_BITS - 1)) + EXPONENT_BIAS;
    x = max_keep_nan(x, splat((real)(-EXPONENT_BIAS * M_LN2)));
    const vec shifted = multiply_add(x, splat((real)M_LOG2E), splat(rounding_constant)),
              n = shifted - rounding_constant;
    const vec r = multiply_add(n, splat(-ln2_low), multiply_add(n, splat(-ln2_high), x));
    const vec power = (vec)((vbits)shifted << FRACTION_BITS);
    return multiply_add(power, multiply_add(r * r, evaluate_polynomial(r, exp_series, AFFINE_COUNT(exp_series)), r),
                        power - offset);
}

/* sigmoid(z) and sigmoid(-z). */
typedef struct {
    vec value, complement;
} logistic;

INLINE logistic compute_logistic(vec z)
{
    const vec e = exp_minus(-abs_vector(z), 0), large = 1 / (1 + e), small = e * large;
    return (logistic){blend(z < 0, small, large), blend(z < 0, large, small)};
}

INLINE logistic tanh_cdf(vec z)
{
    return compute_logistic(z * multiply_add(z * z, splat((real)GELU_CUBIC), splat((real)GELU_LINEAR)));
}

INLINE vec gaussian(vec z)
{
    return exp_minus(z * z * (real)-0.5, 0);
}

INLINE vec normal_cdf(vec z)
{
    const vec t = tail_scale / (abs_vector(z) + tail_scale);
    const vec tail = gaussian(z) * (t * evaluate_polynomial(t - (real)0.5, tail_series, AFFINE_COUNT(tail_series)));
    return blend(z < 0, tail, 1 - tail);
}

INLINE vec activate(affine_activation activation, vec z)
{
    switch (activation) {
    case AFFINE_ACTIVATION_NONE:
        break;
    case AFFINE_ACTIVATION_RELU:
        return max_keep_nan(z, splat(0));
    case AFFINE_ACTIVATION_SIGMOID:
        return compute_logistic(z).value;
    case AFFINE_ACTIVATION_TANH: {
        const vec e = exp_minus(-2 * abs_vector(z), 1);
        return (vec)((vbits)abs_vector(e / (e + 2)) | get_sign_bits(z));
    }
    case AFFINE_ACTIVATION_GELU:
        return z * normal_cdf(z);
    case AFFINE_ACTIVATION_GELU_TANH:
        return z * tanh_cdf(z).value;
    case AFFINE_ACTIVATION_SILU:
        return z * compute_logistic(z).value;
    }
    return z;
}

/* Returns `gradient` times the activation's derivative at z. */
INLINE vec activation_backward(affine_activation activation, vec z, vec gradient)
{
    logistic s;
    switch (activation) {
    case AFFINE_ACTIVATION_NONE:
        break;
    case AFFINE_ACTIVATION_RELU:
        return blend(z <= 0, splat(0), gradient);
    case AFFINE_ACTIVATION_SIGMOID:
        s = compute_logistic(z);
        return gradient * (s.value * s.complement);
    case AFFINE_ACTIVATION_TANH:
        s = compute_logistic(2 * z);
        return gradient * (4 * s.value * s.complement);
    case AFFINE_ACTIVATION_GELU:
        return gradient * multiply_add(z * (real)(GELU_LINEAR / 4), gaussian(z), normal_cdf(z));
    case AFFINE_ACTIVATION_GELU_TANH: {
        s = tanh_cdf(z);
        const vec slope = s.value * s.complement * z; /* underflows to 0 before z^2 overflows */
        return gradient * (s.value + slope * (real)GELU_LINEAR + slope * z * z * (real)(3 * GELU_CUBIC));
    }
    case AFFINE_ACTIVATION_SILU:
        s = compute_logistic(z);
        return gradient * multiply_add(s.value * s.complement, z, s.value);
    }
    return gradient;
}

#endif

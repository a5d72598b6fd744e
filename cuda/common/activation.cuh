/* The activations and their derivatives, in float or double. */
#pragma once

#include "core/base.h"

namespace affine
{

/* One instruction, accurate to 2 ulp. Flushes results below 2^-126 to 0; exp2f needs three more instructions for
 * them. */
__device__ __forceinline__ float ex2_approx(float power)
{
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
    return result;
}

/* The exponential overflows only where the result is below 2^-127. */
__device__ __forceinline__ float sigmoid(float z)
{
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + ex2_approx(z * -1.44269504f)));
    return result;
}

__device__ __forceinline__ double sigmoid(double z)
{
    return 1 / (1 + exp(-z));
}

/* Computes the tail beyond |z| as exp2 of a minimax polynomial, which has an absolute error below 0.6 * 2^-24 and tends
 * to -Inf. Uses under half the instructions of erff, and avoids cancellation for negative z. */
__device__ __forceinline__ float normal_cdf(float z)
{
    constexpr float coefficients[] = {-1.29739362e-6f, 2.1615926e-5f,  -1.06889493e-4f,
                                      -3.11958604e-4f, 7.26580666e-3f, -5.26152886e-2f,
                                      -0.45917663f,    -1.15110791f,   -1};
    float power = coefficients[0];
#pragma unroll
    for (int i = 1; i < int(AFFINE_COUNT(coefficients)); i++)
        power = fmaf(power, fabsf(z), coefficients[i]);
    const float tail = ex2_approx(power);
    return z < 0 ? tail : 1 - tail;
}

__device__ __forceinline__ double normal_cdf(double z)
{
    return 0.5 + 0.5 * erf(z * 0.70710678118654752440);
}

/* The tanh form's (1 + tanh(u)) / 2 is sigmoid(2u), where 2u = z (gelu_linear + gelu_cubic z^2). */
constexpr double gelu_linear = 1.59576912160573071176, gelu_cubic = gelu_linear * 0.044715;

template <typename S>
__device__ __forceinline__ S tanh_cdf(S z)
{
    return sigmoid(z * (S(gelu_linear) + S(gelu_cubic) * z * z));
}

template <typename S, int N, typename Function>
__device__ __forceinline__ void transform(S (&values)[N], Function function)
{
#pragma unroll
    for (int i = 0; i < N; i++)
        values[i] = function(values[i]);
}

/* In place. Branches once for all N values, for instruction-level parallelism. */
template <typename S, int N>
__device__ __forceinline__ void activate(affine_activation activation, S (&values)[N])
{
    switch (activation) {
    case AFFINE_ACTIVATION_NONE:
        return;
    case AFFINE_ACTIVATION_RELU: /* fmax would turn NaN into 0 */
        return transform(values, [](S z) { return z < 0 ? S(0) : z; });
    case AFFINE_ACTIVATION_SIGMOID:
        return transform(values, [](S z) { return sigmoid(z); });
    case AFFINE_ACTIVATION_TANH:
        return transform(values, [](S z) { return tanh(z); });
    case AFFINE_ACTIVATION_GELU:
        return transform(values, [](S z) { return z * normal_cdf(z); });
    case AFFINE_ACTIVATION_GELU_TANH:
        return transform(values, [](S z) { return z * tanh_cdf(z); });
    case AFFINE_ACTIVATION_SILU:
        return transform(values, [](S z) { return z * sigmoid(z); });
    }
}

/* `gradient` times the activation's derivative at z. */
template <typename S>
__device__ __forceinline__ S activation_backward(affine_activation activation, S z, S gradient)
{
    switch (activation) {
    case AFFINE_ACTIVATION_NONE:
        break;
    case AFFINE_ACTIVATION_RELU:
        return z <= 0 ? S(0) : gradient;
    case AFFINE_ACTIVATION_SIGMOID: {
        const S s = sigmoid(-fabs(z)); /* The derivative is even; for z <= 0, 1 - s does not cancel. */
        return gradient * s * (1 - s);
    }
    case AFFINE_ACTIVATION_TANH: {
        const S s = sigmoid(-2 * fabs(z));
        return gradient * 4 * s * (1 - s);
    }
    case AFFINE_ACTIVATION_GELU:
        return gradient * (normal_cdf(z) + z * S(0.39894228040143267794) * exp(S(-0.5) * z * z));
    case AFFINE_ACTIVATION_GELU_TANH: {
        const S s = tanh_cdf(-fabs(z)), slope = s * (1 - s) * z; /* 0 long before z^2 overflows */
        return gradient * ((z < 0 ? s : 1 - s) + slope * S(gelu_linear) + slope * z * z * S(3 * gelu_cubic));
    }
    case AFFINE_ACTIVATION_SILU: {
        const S s = sigmoid(-fabs(z));
        return gradient * ((z < 0 ? s : 1 - s) + s * (1 - s) * z);
    }
    }
    return gradient;
}

} // namespace affine

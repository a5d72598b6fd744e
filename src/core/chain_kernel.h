/* The interface of a device's fused kernel, which runs one pass over all layers of a chain. */
#ifndef AFFINE_CORE_CHAIN_KERNEL_H
#define AFFINE_CORE_CHAIN_KERNEL_H

#include "core/layer.h"
#include "core/operations.h"

typedef enum { AFFINE_CHAIN_INFERENCE, AFFINE_CHAIN_TRAINING_FORWARD, AFFINE_CHAIN_BACKWARD } affine_chain_pass;

/* One layer's buffers in a training step. The activations have the layer's dtype and, except for the first layer's x,
 * rows padded to 16 bytes. The gradients are contiguous, in the accumulator dtype. An absent buffer has NULL data. */
typedef struct {
    affine_matrix x;
    /* Absent without an activation or gate, and in a hidden ungated ReLU layer, whose output is <= 0 at exactly the
     * same elements. */
    affine_matrix preactivation;
    affine_matrix grad_weight, grad_bias;
} affine_training_buffers;

/* Activations are rounded to the layers' dtype between layers. */
typedef struct {
    affine_chain_pass pass;
    const affine_linear *const *layers;
    int64_t count;
    affine_matrix x;
    affine_matrix y; /* grad_y in the backward pass; x's dtype, or f32 if x is f16 or bf16 */
    /* Training only, one per layer. The forward pass writes the activations, and the backward pass the gradients. */
    const affine_training_buffers *buffers;
    affine_matrix grad_x; /* backward pass only; optional */
    bool accumulate;      /* the backward pass adds to grad_weight and grad_bias */
} affine_chain_params;

/* Each function requires a non-empty y. */
typedef struct {
    const char *name;
    /* Whether the kernel computes the pass correctly on this device. Pure. */
    bool (*supports)(const affine_chain_params *params, const affine_device_properties *properties);
    /* Whether a supported pass is expected to be faster than separate kernels for each layer. Pure. */
    bool (*is_preferred)(const affine_chain_params *params, const affine_device_properties *properties);
    affine_status (*run)(affine_device_state *device, const affine_chain_params *params);
    int verified_compute_capability; /* as in affine_kernel */
} affine_chain_kernel;

#endif

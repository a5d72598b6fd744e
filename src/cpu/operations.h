/* The members of affine_cpu_ops that are defined outside device.c. */
#ifndef AFFINE_CPU_OPERATIONS_H
#define AFFINE_CPU_OPERATIONS_H

#include "core/device.h"

affine_status affine_cpu_allocate(affine_device_state *device, size_t bytes, bool zeroed, void **memory);
affine_status affine_cpu_allocate_weight(affine_device_state *device, size_t bytes, void **memory);
void affine_cpu_release(void *memory);
/* Drops the device's reference to the arena that its weights come from. */
void affine_cpu_close_arena(affine_device_state *device);

affine_status affine_cpu_convert_batch(affine_device_state *device, const affine_batch *destination,
                                       const affine_batch *source);
affine_status affine_cpu_normalize(affine_device_state *device, const affine_norm_params *params);
affine_status affine_cpu_compute_norm_gradient(affine_device_state *device, const affine_norm_params *params);
affine_status affine_cpu_activate(affine_device_state *device, affine_activation activation, affine_matrix x,
                                  affine_matrix y);
affine_status affine_cpu_compute_gradient(affine_device_state *device, const affine_gradient_params *params);
affine_status affine_cpu_compute_scaled_gradient(affine_device_state *device, const affine_gradient_params *params);
affine_status affine_cpu_compute_loss(affine_device_state *device, const affine_loss_params *params);
affine_status affine_cpu_step_optimizer(affine_device_state *device, const affine_step_params *params);
affine_status affine_cpu_apply_adapters(affine_device_state *device, const affine_adapter_params *params);
affine_status affine_cpu_compute_norm(affine_device_state *device, affine_matrix vector, double *norm);
affine_status affine_cpu_add_gradient(affine_device_state *device, float *sums, const float *values, int64_t count,
                                      const int *exponent);

extern const affine_chain_kernel affine_cpu_chain;

#endif

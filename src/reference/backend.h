/* The reference backend: stores the reference implementation's results. */
#ifndef AFFINE_REFERENCE_BACKEND_H
#define AFFINE_REFERENCE_BACKEND_H

#include "core/device.h"

extern const affine_kernel affine_cpu_reference;

void affine_reference_activate(affine_activation activation, affine_matrix x, affine_matrix y);
void affine_reference_gradient(const affine_gradient_params *params);
void affine_reference_loss(const affine_loss_params *params);
double affine_reference_norm(affine_matrix vector);
void affine_reference_step(const affine_step_params *params);

#endif

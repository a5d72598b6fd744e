/* The CPU device's interface to the context. */
#ifndef AFFINE_CPU_CPU_H
#define AFFINE_CPU_CPU_H

#include "core/device.h"

extern const affine_device_ops affine_cpu_ops;

/* Converts `source` to the dtype of `destination` with one round-to-nearest-even, on the executor's threads. With
 * `transpose`, `source` is [destination.columns, destination.rows]. The matrices may be unaligned and must not
 * overlap. For a narrowing conversion, returns whether it wrote an Inf or a NaN. */
bool affine_cpu_convert(affine_matrix destination, affine_matrix source, bool transpose,
                        const affine_executor *executor);

#endif

/* affine_device_properties as JSON. */
#ifndef AFFINE_BENCH_GRID_PROPERTIES_H
#define AFFINE_BENCH_GRID_PROPERTIES_H

#include "core/kernel.h"
#include "protocol.h"

json_t *bench_pack_properties(const affine_device_properties *properties);
affine_status bench_unpack_properties(const json_t *object, affine_device_properties *properties);

#endif

#ifndef AFFINE_DISPATCH_AUTOTUNE_H
#define AFFINE_DISPATCH_AUTOTUNE_H

#include "dispatch/planner.h"

/* Implements affine_context_tune. `options` may be NULL. Requires the device guard. */
affine_status affine_autotune(affine_planner *planner, const affine_tune_options *options);

#endif

/* The packed copies of one frozen weight, one per plan->pack_weight function, each made when a plan first needs it.
 * Any number of contexts and threads may use a cache at once. Finding an existing copy takes no lock. */
#ifndef AFFINE_CORE_PACKED_WEIGHT_H
#define AFFINE_CORE_PACKED_WEIGHT_H

#include "core/device.h"

typedef struct affine_packed_weight_cache affine_packed_weight_cache;

/* `w` must outlive the cache, and no enqueued work may still write it. Allocates no device memory. */
affine_status affine_packed_weight_cache_create(const void *w, affine_packed_weight_cache **cache);
/* Frees every copy. `cache` may be NULL. */
void affine_packed_weight_cache_destroy(affine_packed_weight_cache *cache);

/* Sets *packed_w to the copy that plan->pack_weight makes. If there was no device memory for it, *packed_w is NULL,
 * in every later call too, so that a layer's results do not change between calls. Works during graph capture. */
affine_status affine_get_packed_weight(affine_device_state *device, affine_packed_weight_cache *cache,
                                       const affine_plan *plan, const void **packed_w);

#endif

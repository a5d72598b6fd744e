/* The tuning cache: the best kernel and variant per tuning key on one device, and the file that persists them. */
#ifndef AFFINE_DISPATCH_TUNING_FILE_H
#define AFFINE_DISPATCH_TUNING_FILE_H

#include "core/device.h"

typedef struct affine_tuning_cache affine_tuning_cache;

/* Loads the entries for this device and forced kernel from `path`. A missing or unreadable file yields no entries,
 * so the only failure is out of memory. If `path` is NULL, *cache is NULL: an empty cache.
 * Requires the device guard. */
affine_status affine_tuning_cache_open(affine_device_state *device, const affine_kernel *forced_kernel,
                                       const char *path, affine_tuning_cache **cache);
void affine_tuning_cache_close(affine_tuning_cache *cache);
/* Returns the tuned kernel and sets *variant, or returns NULL. */
const affine_kernel *affine_tuning_cache_find(const affine_tuning_cache *cache, const affine_problem *problem,
                                              int *variant);
/* Records the plan's kernel and variant as the result for `problem`. Creates the cache if *cache is NULL. */
affine_status affine_tuning_cache_add(affine_device_state *device, affine_tuning_cache **cache,
                                      const affine_problem *problem, const affine_plan *plan);
/* Fails if the file exists but is unreadable, as affine_tuning_cache_save then would. */
affine_status affine_tuning_cache_check_file(const affine_tuning_cache *cache);
/* Merges the unsaved entries into the file's current contents, under a lock. Does nothing if there is no path. */
affine_status affine_tuning_cache_save(affine_tuning_cache *cache);

#endif

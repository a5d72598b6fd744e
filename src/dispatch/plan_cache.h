/* A set-associative cache of plans, keyed by the bytes of the problem, with LRU eviction within each set. */
#ifndef AFFINE_DISPATCH_PLAN_CACHE_H
#define AFFINE_DISPATCH_PLAN_CACHE_H

#include "dispatch/blocked_plan.h"

enum { AFFINE_PLAN_SETS = 128, AFFINE_PLAN_WAYS = 8, AFFINE_PLAN_SLOTS = AFFINE_PLAN_SETS * AFFINE_PLAN_WAYS };

typedef struct {
    uint64_t hash;
    uint64_t last_access;      /* the cache's access_count when the slot was last used */
    affine_blocked_plan *plan; /* owned by the cache; NULL if the slot is empty */
} affine_plan_slot;

/* Zero-initialized means empty. */
typedef struct {
    uint64_t access_count;
    affine_plan_slot slots[AFFINE_PLAN_SLOTS];
} affine_plan_cache;

/* Returns the slot that holds the problem's plan, or else an empty slot, in which the caller stores that plan. */
affine_plan_slot *affine_plan_cache_get_slot(affine_plan_cache *cache, const affine_problem *problem);
/* Destroys the slot's plan, if it has one. */
void affine_plan_cache_evict(affine_plan_slot *slot);
/* Destroys every plan. */
void affine_plan_cache_clear(affine_plan_cache *cache);

#endif

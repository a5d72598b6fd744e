#include "dispatch/plan_cache.h"

#include "core/random.h"

#include <string.h>

static uint64_t hash_problem(const affine_problem *problem)
{
    uint64_t hash = 0;
#pragma GCC unroll 64
    for (size_t offset = 0; offset < sizeof *problem; offset += sizeof hash) {
        uint64_t word;
        memcpy(&word, (const char *)problem + offset, sizeof word);
        hash = (hash << 11 | hash >> 53) + word;
    }
    return affine_mix_bits(hash);
}

affine_plan_slot *affine_plan_cache_get_slot(affine_plan_cache *cache, const affine_problem *problem)
{
    const uint64_t hash = hash_problem(problem);
    affine_plan_slot *const set = &cache->slots[hash % AFFINE_PLAN_SETS * AFFINE_PLAN_WAYS];
    affine_plan_slot *lru_slot = set;
    for (affine_plan_slot *slot = set; slot < set + AFFINE_PLAN_WAYS; slot++) {
        if (slot->hash == hash && slot->plan && memcmp(&slot->plan->problem, problem, sizeof *problem) == 0) {
            slot->last_access = ++cache->access_count;
            return slot;
        }
        if (lru_slot->plan && (!slot->plan || slot->last_access < lru_slot->last_access))
            lru_slot = slot;
    }
    affine_plan_cache_evict(lru_slot);
    lru_slot->hash = hash;
    lru_slot->last_access = ++cache->access_count;
    return lru_slot;
}

void affine_plan_cache_evict(affine_plan_slot *slot)
{
    affine_blocked_plan_destroy(slot->plan);
    slot->plan = NULL;
}

void affine_plan_cache_clear(affine_plan_cache *cache)
{
    for (affine_plan_slot *slot = cache->slots; slot < cache->slots + AFFINE_PLAN_SLOTS; slot++)
        affine_plan_cache_evict(slot);
}

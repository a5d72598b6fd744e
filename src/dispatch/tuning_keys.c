#include "dispatch/tuning_keys.h"

#include "dispatch/problem_sizes.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_EXACT_ROWS = 16 };

affine_problem affine_make_tuning_key(const affine_device_ops *ops, const affine_problem *problem)
{
    affine_sizes sizes = affine_get_sizes(problem);
    int64_t *row_count = problem->x_transposed ? &sizes.k : &sizes.m; /* grad_weight sums over the rows */
    if (*row_count > MAX_EXACT_ROWS)
        *row_count = INT64_C(1) << (64 - __builtin_clzll((uint64_t)*row_count - 1));
    affine_problem key = affine_resize_problem(problem, sizes, ops->device == AFFINE_DEVICE_CPU ? 1 : 16);
    for (affine_operand operand = 0; operand < AFFINE_OPERAND_COUNT; operand++)
        if (affine_has_operand(&key.layouts[operand]))
            key.layouts[operand].alignment = AFFINE_MAX_ALIGNMENT;
    return key;
}

/* An entry starts with its key. */
static int compare_keys(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(affine_problem));
}

affine_status affine_tuning_key_set_add(affine_tuning_key_set *set, const affine_device_ops *ops,
                                        const affine_problem *problem)
{
    const affine_problem key = affine_make_tuning_key(ops, problem);
    affine_tuning_key_entry *const *node = tfind(&key, &set->tree, compare_keys);
    if (node) {
        if (problem->m > (*node)->problem.m || problem->k > (*node)->problem.k)
            (*node)->problem = *problem;
        return AFFINE_OK;
    }
    if (set->count == AFFINE_MAX_TUNING_KEYS) {
        set->has_overflowed = true;
        return AFFINE_OK;
    }
    affine_tuning_key_entry *entry = malloc(sizeof *entry);
    if (entry)
        *entry = (affine_tuning_key_entry){key, *problem, NULL};
    if (!entry || !tsearch(entry, &set->tree, compare_keys)) {
        free(entry);
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a tuning key");
    }
    *(set->last ? &set->last->next : &set->first) = entry;
    set->last = entry;
    set->count++;
    return AFFINE_OK;
}

void affine_tuning_key_set_clear(affine_tuning_key_set *set)
{
    tdestroy(set->tree, free);
    *set = (affine_tuning_key_set){0};
}

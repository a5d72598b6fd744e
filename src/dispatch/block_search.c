#include "dispatch/block_search.h"

#include <math.h>

/* A block's launches and its partial last wave take about as long as one more pass over this many bytes. */
static const double block_overhead_bytes = 64 << 20;

typedef struct {
    affine_device_state *device;
    const affine_plan *whole; /* the plan for the undivided problem */
    size_t limit_bytes;
    affine_status status; /* the first error other than AFFINE_ERROR_UNSUPPORTED */
    affine_sizes best_sizes;
    double best_cost; /* infinite until some blocks fit */
} block_search;

/* The bytes that the blocks read and write again. A kernel with a large workspace makes a pass over its inputs, which
 * is repeated for x in each block along N, and for w in each block along M. Each block along K makes a pass over y. */
static double estimate_cost(const block_search *search, affine_sizes sizes)
{
    const affine_problem *problem = &search->whole->problem;
    const double m = (double)problem->m, n = (double)affine_get_weight_rows(problem), k = (double)problem->k;
    const double x_pass_count = ceil((double)problem->n / (double)sizes.n);
    const double w_pass_count =
        search->whole->pack_weight ? 0 : ceil(m / (double)sizes.m) + (problem->gated && sizes.n < problem->n ? 1 : 0);
    const double y_pass_count = sizes.k < problem->k ? ceil(k / (double)sizes.k) : 1;
    return (double)problem->groups * (x_pass_count * m * k * (double)affine_dtype_size(problem->x.dtype) +
                                      w_pass_count * n * k * (double)affine_dtype_size(problem->w.dtype) +
                                      y_pass_count * m * n * (double)affine_dtype_size(problem->y.dtype)) +
           (double)affine_count_blocks(problem, sizes) * block_overhead_bytes;
}

static bool is_cheaper(const block_search *search, affine_sizes sizes)
{
    return search->status == AFFINE_OK && estimate_cost(search, sizes) < search->best_cost;
}

/* Returns whether the blocks fit, and records them if they are also the cheapest so far. */
static bool try_block_sizes(block_search *search, affine_sizes sizes)
{
    const affine_plan *whole = search->whole;
    affine_blocked_plan *plan;
    const affine_status status =
        affine_blocked_plan_create(search->device, whole->kernel, whole->variant, &whole->problem, sizes, &plan);
    if (status != AFFINE_OK && status != AFFINE_ERROR_UNSUPPORTED)
        search->status = status;
    const bool fits =
        plan && plan->workspace_bytes < search->limit_bytes && plan->plans[0].pack_weight == whole->pack_weight;
    affine_blocked_plan_destroy(plan);
    if (fits && is_cheaper(search, sizes)) {
        search->best_sizes = sizes;
        search->best_cost = estimate_cost(search, sizes);
    }
    return fits;
}

/* Reduces *size to the next multiple of `unit` that divides `length` into near-equal blocks. The block count grows by
 * an eighth, which bounds the search. Returns false if *size is at its minimum. */
static bool shrink_block(int64_t length, int64_t unit, int64_t *size)
{
    const int64_t length_units = affine_ceil_div(length, unit), size_units = affine_ceil_div(*size, unit);
    if (size_units <= 1)
        return false;
    const int64_t block_count =
        affine_max(affine_ceil_div(length_units, size_units - 1), affine_ceil_div(length_units, size_units) * 9 / 8);
    *size = affine_ceil_div(length_units, block_count) * unit;
    return true;
}

/* Finds the largest `*size`, a member of `*sizes`, that fits. Tries the smallest first: if it fails, so would all. */
static void search_dimension(block_search *search, affine_sizes *sizes, int64_t *size, int64_t unit)
{
    const int64_t length = *size;
    *size = affine_min(length, unit);
    if (!try_block_sizes(search, *sizes))
        return;
    *size = length;
    while (is_cheaper(search, *sizes) && !try_block_sizes(search, *sizes) && shrink_block(length, unit, size))
        continue;
}

static void search_within_group(block_search *search, affine_sizes units)
{
    const affine_problem *problem = &search->whole->problem;
    affine_sizes sizes = {problem->m, problem->n, problem->k, 1};
    do {
        sizes.m = problem->m;
        do {
            affine_sizes candidate = sizes;
            search_dimension(search, &candidate, &candidate.n, units.n);
        } while (shrink_block(problem->m, units.m, &sizes.m) && is_cheaper(search, sizes));
        sizes.m = problem->m;
    } while (units.k < problem->k && shrink_block(problem->k, units.k, &sizes.k) && is_cheaper(search, sizes));
}

static affine_status select_block_sizes(block_search *search)
{
    const affine_problem *problem = &search->whole->problem;
    const affine_sizes units = affine_get_min_block_sizes(problem);
    affine_sizes sizes = affine_get_sizes(problem);
    if (search->whole->pack_weight) { /* Every block must use the whole of the packed w. */
        if (problem->groups == 1)
            search_dimension(search, &sizes, &sizes.m, units.m);
    } else if (units.groups == 1) {
        search_dimension(search, &sizes, &sizes.groups, 1);
        if (isinf(search->best_cost))
            search_within_group(search, units);
    }
    if (search->status == AFFINE_OK && isinf(search->best_cost))
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "kernel %s needs %zu bytes of workspace for %s, and no blocks fit in the limit of %zu",
                           search->whole->kernel->name, search->whole->workspace_bytes,
                           affine_format_problem(problem).text, search->limit_bytes);
    return search->status;
}

affine_status affine_plan_within_limit(affine_device_state *device, const affine_kernel *kernel, int variant,
                                       const affine_problem *problem, size_t limit_bytes, affine_blocked_plan **plan)
{
    AFFINE_TRY(affine_blocked_plan_create(device, kernel, variant, problem, affine_get_sizes(problem), plan));
    if ((*plan)->workspace_bytes < limit_bytes)
        return AFFINE_OK;
    block_search search = {device, &(*plan)->plans[0], limit_bytes, .best_cost = INFINITY};
    const affine_status status = select_block_sizes(&search);
    affine_blocked_plan_destroy(*plan);
    *plan = NULL;
    AFFINE_TRY(status);
    return affine_blocked_plan_create(device, kernel, variant, problem, search.best_sizes, plan);
}

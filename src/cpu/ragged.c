/* Each group is cut into row blocks, and each row block into column units. Laid end to end in that order and weighted
 * by cost, the units form one range, of which each thread takes an equal part. */
#include "cpu/ragged.h"

#include "cpu/parallel.h"

typedef struct {
    const affine_ragged_loop *loop;
    double cost_per_worker;
    int worker_count;
} ragged_args;

/* Advances `block`, which starts as all zeros, to the next row block. Returns false after the last one. */
static bool advance_row_block(const affine_ragged_loop *loop, affine_region *block)
{
    const affine_problem *problem = loop->problem;
    const int32_t *offsets = loop->group_offsets;
    for (; block->group < problem->groups; block->group++, block->rows = 0) {
        const affine_row_range range =
            offsets ? affine_get_ragged_rows(offsets, block->group, problem->m) : (affine_row_range){0, problem->m};
        block->row = block->rows > 0 ? block->row + block->rows : range.start;
        const int64_t remaining_rows = range.end - block->row;
        if (remaining_rows > 0) {
            block->rows = affine_ceil_div(remaining_rows, affine_ceil_div(remaining_rows, loop->max_rows));
            return true;
        }
    }
    return false;
}

/* Returns the first column, in a row block that spans `cost` from `start`, of `worker` or a later worker. */
static int64_t get_first_column(const ragged_args *args, int64_t worker, int64_t start, int64_t cost)
{
    const int64_t n = args->loop->problem->n, unit = args->loop->column_unit;
    const double fraction = ((double)worker * args->cost_per_worker - (double)start) / (double)cost;
    if (worker == args->worker_count || fraction >= 1)
        return n;
    return fraction <= 0 ? 0 : affine_min((int64_t)(fraction * (double)n / (double)unit + 0.5) * unit, n);
}

static void run_worker(void *argument, int64_t worker, int thread)
{
    const ragged_args *args = argument;
    const affine_ragged_loop *loop = args->loop;
    int64_t start = 0;
    for (affine_region block = {0}; advance_row_block(loop, &block);) {
        const int64_t cost = block.rows + loop->weight_cost;
        block.column = get_first_column(args, worker, start, cost);
        block.columns = get_first_column(args, worker + 1, start, cost) - block.column;
        if (block.columns > 0)
            loop->body(loop->argument, block, thread);
        start += cost;
    }
}

void affine_run_ragged_loop(const affine_ragged_loop *loop, const affine_executor *executor, int worker_count)
{
    int64_t total_cost = 0;
    for (affine_region block = {0}; advance_row_block(loop, &block);)
        total_cost += block.rows + loop->weight_cost;
    ragged_args args = {loop, (double)total_cost / worker_count, worker_count};
    affine_parallel_for_workers(executor, worker_count, worker_count, run_worker, &args);
}

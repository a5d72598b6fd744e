/* Dot-product GEMM for small M or small N (GEMV-like), where packing the larger operand would cost as much as using it.
 *
 * Bound         Bandwidth: the larger operand is streamed once, unpacked. FMA throughput with more stationary rows.
 * Partitioning  A few streaming rows at a time are multiplied by all stationary rows, in as few tiles as k_unroll
 *               allows. Successive tiles read consecutive rows, so that each memory stream is sequential.
 * Caching       kc elements of each stationary row are packed into L1 or L2. The streaming rows are prefetched.
 * Accumulation  Per lane within a chunk of K, then a tree reduction over k_unroll lanes, then the chunks in order. */
#ifndef AFFINE_CPU_SIMD_DOT_GEMM_H
#define AFFINE_CPU_SIMD_DOT_GEMM_H

#include "cpu/simd/dot_pack.h"
#include "cpu/simd/dot_reduce.h"
#include "cpu/simd/epilogue.h"

/* Multiplies all stationary rows by all streaming rows of `block`. The caller sets the per-task fields of `params`. */
INLINE void multiply_dot_block(const dot_block *block, const stationary_operand *stationary, affine_matrix streaming,
                               vec *partials, int64_t prefetch_distance, dot_params *params)
{
    const int pass_count = block->tiling.pass_count;
    params->kc = streaming.columns;
    params->key_limit = stationary->key_limit;
    params->row_stride = affine_get_size_bytes(streaming.dtype, streaming.row_stride);
    params->stream_stride = block->tile_count * params->row_stride;
    params->count = pass_count == 1 ? block->tile_count : 1;
    /* Each pass prefetches an equal part of the next tile's rows. */
    const int64_t prefetch_bytes_per_pass =
        affine_get_size_bytes(streaming.dtype, params->kc) / AFFINE_CACHE_LINE * params->prefetch_step;
    for (int64_t tile = 0; tile < block->tile_count; tile += params->count) {
        params->streaming = (const char *)streaming.data + tile * params->row_stride;
        params->last_row_offset = (block->row_count - 1 - tile) * params->row_stride;
        params->partials = partials + tile * block->partial_vectors;
        params->prefetch_offset = prefetch_distance ? prefetch_distance : params->row_stride;
        for (int pass = 0, vector = 0; pass < pass_count; pass++, vector += params->tile_vectors) {
            params->tile_vectors = affine_get_tile_vectors(&block->tiling, pass);
            params->stationary = get_stationary_view(stationary, vector, params->tile_vectors);
            run_dot_microkernel(streaming.dtype, params);
            params->partials += count_partial_vectors(block, params->tile_vectors);
            params->prefetch_offset += prefetch_bytes_per_pass;
        }
    }
}

/* Returns the K block at `begin` of the rows that `region` needs from x, or from one half of w. */
INLINE affine_matrix get_task_operand(const affine_gemm_task *task, const affine_region *region, bool is_x, int half,
                                      int64_t begin)
{
    const affine_problem *problem = task->problem;
    const int64_t kc = affine_min(task->kc, task->end - begin);
    return is_x ? get_operand_block(task->operands->x, &problem->x, false, region->group, region->row, region->rows,
                                    begin, kc)
                : get_weight_block(problem, task->operands->w, region, half, begin, kc);
}

INLINE const void *get_operand_end(const affine_gemm_task *task, bool is_x)
{
    const affine_problem *problem = task->problem;
    const int64_t row_count = is_x ? problem->m : affine_get_weight_rows(problem);
    return get_operand_block(is_x ? task->operands->x : task->operands->w, is_x ? &problem->x : &problem->w, false,
                             problem->groups - 1, row_count - 1, 1, problem->k, 0)
        .data;
}

INLINE dot_block make_dot_block(const affine_gemm_task *task, int stationary_rows)
{
    const int k_unroll = task->dot.k_unroll, rows_per_vector = LANES >> __builtin_ctz((unsigned)k_unroll);
    dot_block block = {affine_make_dot_tiling(REGISTERS, rows_per_vector, task->dot.limit_rows, stationary_rows),
                       k_unroll,
                       stationary_rows,
                       0,
                       0,
                       0};
    for (int pass = 0; pass < block.tiling.pass_count; pass++)
        block.partial_vectors += count_partial_vectors(&block, affine_get_tile_vectors(&block.tiling, pass));
    return block;
}

/* Runs the epilogue once per block of streaming rows, while its accumulators are in L1. */
static void run_dot_gemm(const affine_gemm_task *task, bool is_x_stationary)
{
    const affine_region *region = &task->region;
    const int64_t streaming_row_count = is_x_stationary ? region->columns : region->rows;
    const int half_count = task->problem->gated ? 2 : 1;
    dot_block block = make_dot_block(task, (int)(is_x_stationary ? region->rows : region->columns));
    dot_params params;
    params.k_chunk = task->k_chunk;
    params.k_unroll = block.k_unroll;
    params.streaming_rows = block.tiling.streaming_rows;
    params.prefetch_step = (AFFINE_CACHE_LINE + block.tiling.pass_count - 1) / block.tiling.pass_count;
    params.partial_stride = block.partial_vectors;
    params.end = get_operand_end(task, !is_x_stationary);
    for (int64_t begin = task->begin; begin < task->end; begin += task->kc) {
        char *buffer = is_x_stationary ? task->packed_x : task->packed_w;
        stationary_operand stationary[2];
        for (int half = 0; half < (is_x_stationary ? 1 : half_count); half++)
            stationary[half] = pack_stationary(get_task_operand(task, region, is_x_stationary, half, begin),
                                               params.k_unroll, &block.tiling, streaming_row_count, &buffer);
        params.is_first_k_block = begin == task->begin;
        const bool is_last_k_block = begin + task->kc >= task->end;
        vec *partials = task->partials;
        for (int64_t j = 0; j < streaming_row_count; j += task->dot.block_rows) {
            block.row_count = (int)affine_min(task->dot.block_rows, streaming_row_count - j);
            block.tile_count = (block.row_count + block.tiling.streaming_rows - 1) / block.tiling.streaming_rows;
            affine_region block_region = *region;
            *(is_x_stationary ? &block_region.column : &block_region.row) += j;
            *(is_x_stationary ? &block_region.columns : &block_region.rows) = block.row_count;
            affine_accumulators accumulators = task->accumulators;
            if (task->is_split_k)
                accumulators.data = (real *)accumulators.data + j * (is_x_stationary ? 1 : accumulators.row_stride);
            for (int half = 0; half < half_count; half++) {
                multiply_dot_block(&block, &stationary[is_x_stationary ? 0 : half],
                                   get_task_operand(task, &block_region, !is_x_stationary, half, begin), partials,
                                   task->dot.prefetch_distance, &params);
                real *destination = (real *)accumulators.data + half * accumulators.gate_offset;
                if (is_last_k_block && is_x_stationary)
                    store_stationary_major(&block, partials, destination, accumulators.row_stride);
                else if (is_last_k_block)
                    store_streaming_major(&block, partials, task->packed_x, destination, accumulators.row_stride);
                partials += params.is_first_k_block && is_last_k_block ? 0 : block.tile_count * block.partial_vectors;
            }
            if (is_last_k_block && !task->is_split_k)
                run_epilogue(task->problem, task->operands, &block_region, &accumulators);
        }
    }
}

static void run_dot_x_stationary(const affine_gemm_task *task)
{
    run_dot_gemm(task, true);
}

static void run_dot_w_stationary(const affine_gemm_task *task)
{
    run_dot_gemm(task, false);
}

#endif

/* Software prefetch between FMAs: of up to two matrices, a few cache lines at a time, or of one contiguous stream. */
#ifndef AFFINE_CPU_SIMD_PREFETCH_H
#define AFFINE_CPU_SIMD_PREFETCH_H

#include "cpu/simd/vector.h"

enum { PREFETCH_INTERVAL = 16 }; /* K steps between calls of issue_prefetches */

/* Offsets are in bytes from `data`. */
typedef struct {
    const void *data;
    int64_t offset, row_end, last_end; /* the next cache line, and the ends of its row and of the last row */
    int64_t row_stride_bytes, row_bytes;
} prefetch_cursor;

/* A queue whose line_count is 0 is empty. Zero all of it before the first enqueue_prefetch. */
typedef struct {
    prefetch_cursor cursor, pending;
    int64_t line_count; /* cache lines remaining */
    int64_t rate;       /* cache lines per call of issue_prefetches */
} prefetch_queue;

/* Each prefetch advances `offset` by `step` bytes, which may be less than a cache line. */
typedef struct {
    const void *base;
    int64_t offset, step;
} prefetch_stream;

INLINE void enqueue_prefetch(prefetch_queue *prefetcher, affine_matrix matrix)
{
    const int64_t row_stride_bytes = affine_get_size_bytes(matrix.dtype, matrix.row_stride),
                  bytes = affine_get_size_bytes(matrix.dtype, matrix.columns);
    prefetcher->pending = prefetcher->cursor;
    prefetcher->cursor =
        (prefetch_cursor){matrix.data, 0, bytes, (matrix.rows - 1) * row_stride_bytes + bytes, row_stride_bytes, bytes};
    prefetcher->line_count += matrix.rows * affine_ceil_div(bytes, AFFINE_CACHE_LINE);
}

/* Spreads the queued lines evenly over `tile_count` tiles of `step_count` K steps each. */
INLINE void spread_prefetches(prefetch_queue *prefetcher, int64_t tile_count, int64_t step_count)
{
    prefetcher->rate =
        affine_ceil_div(prefetcher->line_count, tile_count * affine_ceil_div(step_count, PREFETCH_INTERVAL));
}

INLINE void issue_prefetches(prefetch_queue *prefetcher)
{
    prefetch_cursor *cursor = &prefetcher->cursor;
    int64_t count = affine_min(prefetcher->rate, prefetcher->line_count), offset = cursor->offset;
    for (prefetcher->line_count -= count; count > 0; count--) {
        prefetch(cursor->data, offset);
        offset += AFFINE_CACHE_LINE;
        if (offset < cursor->row_end)
            continue;
        cursor->row_end += cursor->row_stride_bytes;
        if (cursor->row_end > cursor->last_end)
            *cursor = prefetcher->pending;
        offset = cursor->row_end - cursor->row_bytes;
    }
    cursor->offset = offset;
}

#endif

/* Register tile shapes of the dot microkernel, shared by the cost model (heuristics.c) and the SIMD code. */
#ifndef AFFINE_CPU_DOT_TILING_H
#define AFFINE_CPU_DOT_TILING_H

#include "cpu/simd.h"

/* A register tile is `tile_vectors` vectors of the stationary operand by `streaming_rows` rows of the streaming one. */
enum {
    AFFINE_DOT_MAX_TILE_VECTORS = 8,
    AFFINE_DOT_PASS_VECTORS = 4, /* maximum tile_vectors with multiple passes */
    AFFINE_DOT_LIMITED_ROWS = 4,
    AFFINE_DOT_MAX_ROWS = 6,
    AFFINE_DOT_MAX_ACCUMULATORS = 25
};

/* Returns the most streaming rows that fit in the registers, capped at AFFINE_DOT_LIMITED_ROWS if `limit_rows`. */
static inline int affine_get_streaming_rows(int registers, int tile_vectors, bool limit_rows)
{
    const int max_rows = registers == 32                               ? AFFINE_DOT_MAX_ACCUMULATORS / tile_vectors
                         : tile_vectors == AFFINE_DOT_PASS_VECTORS - 1 ? 3
                                                                       : 12 / tile_vectors;
    return (int)affine_min(max_rows, limit_rows ? AFFINE_DOT_LIMITED_ROWS : AFFINE_DOT_MAX_ROWS);
}

/* A tile with more vectors has so few streaming rows that the stationary operand must be in L1. With more than 2 rows
 * per vector it would not fit there. */
static inline int affine_get_max_tile_vectors(int registers, int rows_per_vector)
{
    return rows_per_vector > 2 ? AFFINE_DOT_PASS_VECTORS + 1 : registers == 32 ? AFFINE_DOT_MAX_TILE_VECTORS : 6;
}

/* The stationary vectors are processed in `pass_count` passes of `tile_vectors` each. The first `remainder_passes`
 * passes process one more vector. */
typedef struct {
    int vectors, pass_count, tile_vectors, remainder_passes;
    int streaming_rows;
} affine_dot_tiling;

static inline affine_dot_tiling affine_make_dot_tiling(int registers, int rows_per_vector, bool limit_rows,
                                                       int stationary_rows)
{
    const int vectors = (stationary_rows + rows_per_vector - 1) >> __builtin_ctz((unsigned)rows_per_vector);
    if (vectors <= affine_get_max_tile_vectors(registers, rows_per_vector))
        return (affine_dot_tiling){vectors, 1, vectors, 0, affine_get_streaming_rows(registers, vectors, limit_rows)};
    const int pass_count = (int)affine_ceil_div(vectors, AFFINE_DOT_PASS_VECTORS);
    return (affine_dot_tiling){vectors, pass_count, vectors / pass_count, vectors % pass_count,
                               affine_get_streaming_rows(registers, AFFINE_DOT_PASS_VECTORS, limit_rows)};
}

static inline int affine_get_tile_vectors(const affine_dot_tiling *tiling, int pass)
{
    return tiling->tile_vectors + (pass < tiling->remainder_passes);
}

#endif

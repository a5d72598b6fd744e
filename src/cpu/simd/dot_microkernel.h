/* Dot microkernel. Its register tile is `tile_vectors` stationary vectors by `streaming_rows` streaming rows.
 *
 * A K step consumes `k_unroll` packed elements. A stationary vector holds that many from each of LANES / k_unroll
 * rows, and a streaming row's elements are broadcast to match. With 16 lanes and k_unroll = 4:
 *
 *     stationary  a0 a1 a2 a3  b0 b1 b2 b3  c0 c1 c2 c3  d0 d1 d2 d3
 *     streaming   s0 s1 s2 s3  s0 s1 s2 s3  s0 s1 s2 s3  s0 s1 s2 s3
 *
 * A smaller k_unroll therefore reuses each loaded streaming element for more stationary rows. */
#ifndef AFFINE_CPU_SIMD_DOT_MICROKERNEL_H
#define AFFINE_CPU_SIMD_DOT_MICROKERNEL_H

#include "cpu/dot_tiling.h"
#include "cpu/simd/flush_guard.h"

/* Arguments for `count` consecutive tiles. Each stream advances one row per tile. Offsets and strides are in bytes,
 * except `partial_stride`, which is in vectors. */
typedef struct {
    operand_view stationary;           /* row_stride_bytes is the stride between vectors */
    const char *streaming, *end;       /* the first tile's first row, and the end of the operand */
    int64_t row_stride, stream_stride; /* between consecutive tiles, and between a tile's rows */
    int64_t last_row_offset;           /* a stream beyond this offset duplicates the previous stream */
    int64_t count, kc, k_chunk;
    int k_unroll, tile_vectors, streaming_rows;
    int64_t prefetch_offset; /* from the start of each streaming row to its first prefetch */
    int64_t prefetch_step;   /* prefetch advance per cache line consumed */
    vec *partials;           /* per tile, in the layout of reduce_lanes */
    int64_t partial_stride;
    bool is_first_k_block; /* overwrite the partials instead of adding to them */
    uint16_t key_limit;    /* for the streaming rows; see flush_guard.h */
} dot_params;

INLINE operand_view make_packed_view(const void *data, int tile_vectors)
{
    return (operand_view){data, VECTOR_BYTES, tile_vectors * VECTOR_BYTES};
}

/* A tile's shape: compile-time constants at every use. */
typedef struct {
    affine_dtype dtype;
    int k_unroll, tile_vectors, streaming_rows;
    bool use_fma;
} dot_shape;

INLINE vec load_streaming(dot_shape shape, const void *row, int64_t index, int64_t count)
{
    const affine_dtype dtype = shape.dtype;
    const int k_unroll = shape.k_unroll;
#if VECTOR_BYTES > 16
    if (k_unroll < LANES && count < k_unroll * K_PACK) {
        const vec padded = load_k_major(dtype, row, index, count);
        return broadcast_bytes(&padded, k_unroll * ACCUMULATOR_BYTES);
    }
#if ACCUMULATOR_BYTES == 4
    if (k_unroll < LANES && dtype != PACKED_DTYPE)
        return upconvert(
            dtype, (vsplit){.full = broadcast_bytes(affine_get_element_address(row, dtype, index), 2 * k_unroll)}.low);
#endif
    if (k_unroll < LANES)
        return broadcast_bytes(affine_get_element_address(row, dtype, index), k_unroll * ACCUMULATOR_BYTES);
#endif
    if (k_unroll == LANES && dtype == PACKED_DTYPE && count == VECTOR_ELEMENTS)
        return load_reused(affine_get_element_address(row, dtype, index), shape.tile_vectors);
    return load_k_major(dtype, row, index, count);
}

INLINE vec load_stationary(dot_shape shape, operand_view stationary, int i, int64_t count)
{
    const char *source = stationary.data + i * stationary.row_stride_bytes;
    return shape.k_unroll < LANES || count >= VECTOR_ELEMENTS ? load_reused(source, shape.streaming_rows)
                                                              : load_k_major(PACKED_DTYPE, source, 0, count);
}

/* Keeps the operand with fewer vectors in registers, and loads the other one vector at a time. `keys` is optional. */
INLINE void accumulate_k_step(dot_shape shape, const char *const *rows, operand_view stationary, vec *accumulators,
                              vkeys *keys, int64_t k, int64_t count)
{
    const bool load_stationary_first = shape.tile_vectors < shape.streaming_rows;
    vec stationary_vectors[AFFINE_DOT_MAX_TILE_VECTORS], streaming_vectors[AFFINE_DOT_MAX_ROWS];
    UNROLLED
    for (int pair = 0; pair < shape.tile_vectors * shape.streaming_rows; pair++) {
        const int i = load_stationary_first ? pair % shape.tile_vectors : pair / shape.streaming_rows;
        const int j = load_stationary_first ? pair / shape.tile_vectors : pair % shape.streaming_rows;
        if (j == 0)
            stationary_vectors[i] = load_stationary(shape, stationary, i, count);
        if (i == 0)
            streaming_vectors[j] = load_streaming(shape, rows[j], k, count);
        accumulators[i * shape.streaming_rows + j] = multiply_accumulate(
            shape.use_fma, stationary_vectors[i], streaming_vectors[j], accumulators[i * shape.streaming_rows + j]);
        if (keys && i == shape.tile_vectors - 1)
            track_keys(keys, streaming_vectors[j]);
    }
}

INLINE void store_partials(vec *partials, vec *accumulators, int count, int k_unroll, bool is_first)
{
    reduce_lanes(accumulators, count, k_unroll);
    UNROLLED
    for (int i = 0; i * k_unroll < count; i++)
        partials[i] = is_first ? accumulators[i] : partials[i] + accumulators[i];
}

/* Tracks one cache line of each streaming row, or `count` elements if that is less. */
INLINE void track_cache_lines(dot_shape shape, const char *const *rows, vkeys *keys, int64_t k, int64_t count)
{
    UNROLLED
    for (int j = 0; j < (K_PACK == 2 ? shape.streaming_rows : 0); j++) {
        UNROLLED
        for (int i = 0; i < AFFINE_CACHE_LINE / VECTOR_BYTES * VECTOR_ELEMENTS; i += VECTOR_ELEMENTS)
            if (i < count)
                track_keys(keys, load_k_major(shape.dtype, rows[j], k + i, count - i));
    }
}

/* Returns false, and stores nothing, if the tile needs `use_fma`. That happens only for bf16, which has one chunk. */
INLINE bool compute_dot_tile(dot_shape shape, const dot_params *params, int64_t index)
{
    const int step = shape.k_unroll * K_PACK, count = shape.tile_vectors * shape.streaming_rows;
    const char *rows[AFFINE_DOT_MAX_ROWS];
    UNROLLED
    for (int j = 0; j < shape.streaming_rows; j++) {
        const int64_t offset = index * params->row_stride + j * params->stream_stride;
        rows[j] = j == 0 || offset <= params->last_row_offset ? params->streaming + offset : rows[j - 1];
    }
    /* With k_unroll < LANES the stationary operand is always packed, so its strides are compile-time constants. */
    operand_view stationary =
        shape.k_unroll < LANES ? make_packed_view(params->stationary.data, shape.tile_vectors) : params->stationary;
    const int line_elements = AFFINE_CACHE_LINE / (int)affine_get_size_bytes(shape.dtype, 1);
    const int64_t kc = params->kc;
    /* Do not prefetch past the operand: an unmapped address cannot fault, but costs a page walk every time. */
    int64_t k = 0, prefetch_offset = params->end - rows[shape.streaming_rows - 1] >=
                                             params->prefetch_offset + kc / line_elements * params->prefetch_step
                                         ? params->prefetch_offset
                                         : 0;
    vec *const partials = params->partials + index * params->partial_stride;
    bool is_first = params->is_first_k_block;
    do {
        const int64_t chunk_end = affine_min(k + params->k_chunk, params->kc), prefetch_step = params->prefetch_step;
        vkeys keys = {0};
        vec accumulators[AFFINE_DOT_MAX_ACCUMULATORS];
        UNROLLED
        for (int i = 0; i < count; i++)
            accumulators[i] = splat(0);
        for (; k + line_elements <= chunk_end; prefetch_offset += prefetch_step) {
            UNROLLED
            for (int j = 0; j < shape.streaming_rows; j++)
                prefetch(rows[j], prefetch_offset);
            if (shape.k_unroll < LANES) /* The K steps load broadcasts, which would take more instructions to track. */
                track_cache_lines(shape, rows, &keys, k, line_elements);
            do {
                accumulate_k_step(shape, rows, stationary, accumulators, shape.k_unroll < LANES ? NULL : &keys, k,
                                  step);
                stationary.data += stationary.k_stride_bytes;
                k += step;
            } while (step < line_elements && k % line_elements != 0);
        }
        track_cache_lines(shape, rows, &keys, k, chunk_end - k);
        if (!shape.use_fma && exceeds_key_limit(keys, params->key_limit))
            return false;
        for (; k < chunk_end; k += step, stationary.data += stationary.k_stride_bytes)
            accumulate_k_step(shape, rows, stationary, accumulators, NULL, k, chunk_end - k);
        store_partials(partials, accumulators, count, shape.k_unroll, is_first);
        is_first = false;
    } while (k < params->kc);
    return true;
}

/* Computes tiles from *next_tile on, and advances it. Stops at a tile that needs `use_fma`. */
INLINE void compute_dot_tiles(dot_shape shape, const dot_params *params, int64_t *next_tile)
{
    while (*next_tile < params->count && compute_dot_tile(shape, params, *next_tile))
        ++*next_tile;
}

INLINE void dispatch_streaming_rows(affine_dtype dtype, int k_unroll, int tile_vectors, bool use_fma,
                                    const dot_params *params, int64_t *next_tile)
{
    if (tile_vectors > affine_get_max_tile_vectors(REGISTERS, LANES / k_unroll))
        __builtin_unreachable();
    const int limited_rows = affine_get_streaming_rows(REGISTERS, tile_vectors, true),
              max_rows = affine_get_streaming_rows(REGISTERS, tile_vectors, false);
    if (limited_rows < max_rows && affine_get_size_bytes(dtype, k_unroll * K_PACK) == AFFINE_CACHE_LINE &&
        params->streaming_rows == limited_rows)
        compute_dot_tiles((dot_shape){dtype, k_unroll, tile_vectors, limited_rows, use_fma}, params, next_tile);
    else
        compute_dot_tiles((dot_shape){dtype, k_unroll, tile_vectors, max_rows, use_fma}, params, next_tile);
}

INLINE void dispatch_tile_vectors(affine_dtype dtype, int k_unroll, bool use_fma, const dot_params *params,
                                  int64_t *next_tile)
{
#define TILE_CASE(tile_vectors)                                                                                        \
    case tile_vectors:                                                                                                 \
        dispatch_streaming_rows(dtype, k_unroll, tile_vectors, use_fma, params, next_tile);                            \
        break
    static_assert(AFFINE_DOT_MAX_TILE_VECTORS == 8, "the switch needs a case for each tile_vectors value");
    switch (params->tile_vectors) {
        TILE_CASE(1);
        TILE_CASE(2);
        TILE_CASE(3);
        TILE_CASE(4);
        TILE_CASE(5);
        TILE_CASE(6);
        TILE_CASE(7);
        TILE_CASE(8);
    default:
        break;
    }
#undef TILE_CASE
}

/* Calls function(dtype, k_unroll, ...) with a constant k_unroll: a full vector, 32 bytes, 16 bytes, or 8 bytes for a
 * dtype that needs no upconversion. heuristics.c selects among these. */
#define WITH_K_UNROLL(dtype, k_unroll, function, ...)                                                                  \
    (VECTOR_BYTES == 16 || (k_unroll) == LANES       ? function(dtype, LANES, __VA_ARGS__)                             \
     : VECTOR_BYTES == 64 && (k_unroll) == LANES / 2 ? function(dtype, LANES / 2, __VA_ARGS__)                         \
     : (dtype) != PACKED_DTYPE || (k_unroll) == 16 / ACCUMULATOR_BYTES                                                 \
         ? function(dtype, 16 / ACCUMULATOR_BYTES, __VA_ARGS__)                                                        \
         : function(dtype, 8 / ACCUMULATOR_BYTES, __VA_ARGS__))

INLINE void dispatch_k_unroll(affine_dtype dtype, bool use_fma, const dot_params *params, int64_t *next_tile)
{
    WITH_K_UNROLL(dtype, params->k_unroll, dispatch_tile_vectors, use_fma, params, next_tile);
}

__attribute__((noinline)) static void run_dot_fma_microkernel(const dot_params *params, int64_t next_tile)
{
    dispatch_k_unroll(PACKED_DTYPE, true, params, &next_tile);
}

__attribute__((noinline)) static void run_dot_microkernel(affine_dtype dtype, const dot_params *params)
{
    int64_t next_tile = 0;
    WITH_OPERAND(dtype, dispatch_k_unroll, false, params, &next_tile);
    if (K_PACK == 2 && next_tile < params->count)
        run_dot_fma_microkernel(params, next_tile);
}

#endif

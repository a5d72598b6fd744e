/* Matrix dtype conversion with a single rounding, and transposition. */
#ifndef AFFINE_CPU_SIMD_CONVERT_H
#define AFFINE_CPU_SIMD_CONVERT_H

#include "cpu/simd/elements.h"

#if ACCUMULATOR_BYTES == 4

typedef double vwide __attribute__((vector_size(2 * VECTOR_BYTES)));

/* For a 16-bit destination, `round_to_odd` truncates and sets the last bit if the result is inexact. f32 has at least
 * two extra bits, so the later round-to-nearest has no double rounding error. */
INLINE vec load_f64(const void *row, int64_t index, int64_t count, bool round_to_odd)
{
    vwide doubles = {0};
    memcpy(&doubles, affine_get_element_address(row, AFFINE_F64, index), (size_t)count * sizeof(double));
    const vec nearest = __builtin_convertvector(doubles, vec);
    if (!round_to_odd)
        return nearest;
    /* Scaled so that the error of any value in bf16's range does not underflow in f32. NaN for Inf and NaN inputs. */
    const vec error = __builtin_convertvector((doubles - __builtin_convertvector(nearest, vwide)) * 0x1p100, vec);
    const vmask inexact = abs_vector(error) > 0,
                rounded_up = inexact & (get_sign_bits(error) != get_sign_bits(nearest));
    return (vec)(((vbits)nearest + (vbits)rounded_up) | ((vbits)inexact & 1));
}

INLINE void store_f64(void *row, int64_t index, int64_t count, vec v)
{
    const vwide doubles = __builtin_convertvector(v, vwide);
    memcpy(affine_get_element_address(row, AFFINE_F64, index), &doubles, (size_t)count * sizeof(double));
}

/* Returns the values before their rounding to a 16-bit destination. */
INLINE vec convert_vector(affine_dtype destination_dtype, void *destination, affine_dtype source_dtype,
                          const void *source, bool round_to_odd, int64_t j, int64_t count)
{
    const vec v =
        source_dtype == AFFINE_F64 ? load_f64(source, j, count, round_to_odd) : load(source_dtype, source, j, count);
    if (destination_dtype == AFFINE_F64)
        store_f64(destination, j, count, v);
    else
        store(destination_dtype, destination, j, count, v);
    return v;
}

#else

INLINE vec convert_vector(affine_dtype destination_dtype, void *destination, affine_dtype source_dtype,
                          const void *source, bool round_to_odd, int64_t j, int64_t count)
{
    (void)round_to_odd;
    const vec v = load(source_dtype, source, j, count);
    store(destination_dtype, destination, j, count, v);
    return v;
}

#endif

/* Magnitudes order as their bit patterns do, so adding `bias` to one carries into its sign bit if it is at least the
 * overflow threshold, or NaN. */
typedef struct {
    vbits bias, carries;
} overflow_tracker;

INLINE overflow_tracker make_overflow_tracker(affine_dtype dtype)
{
    const real threshold = dtype == AFFINE_F16 ? 0x1.ffep15F : dtype == AFFINE_BF16 ? 0x1.ffp127F : INFINITY;
    return (overflow_tracker){.bias = (vbits)splat((real)-0.0) - (vbits)splat(threshold)};
}

INLINE bool has_overflow(overflow_tracker tracker)
{
    lane_bits carries = 0;
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        carries |= tracker.carries[lane];
    return (lane_mask)carries < 0;
}

INLINE void convert_and_track(overflow_tracker *tracker, affine_dtype destination_dtype, void *destination,
                              affine_dtype source_dtype, const void *source, bool round_to_odd, int64_t j,
                              int64_t count)
{
    const vec v = convert_vector(destination_dtype, destination, source_dtype, source, round_to_odd, j, count);
    tracker->carries |= (vbits)abs_vector(v) + tracker->bias;
}

/* `final_dtype` equals destination.dtype, unless `destination` is an intermediate buffer. Returns whether any element
 * is Inf or NaN in `final_dtype`. */
static bool convert_staged(affine_dtype final_dtype, affine_matrix destination, affine_matrix source)
{
    overflow_tracker tracker = make_overflow_tracker(final_dtype);
    for (int64_t i = 0; i < destination.rows; i++) {
        void *destination_row = get_row(destination, i);
        const void *source_row = get_row(source, i);
        FOR_EACH_VECTOR(destination.columns, convert_and_track, &tracker, destination.dtype, destination_row,
                        source.dtype, source_row, affine_is_16_bit(final_dtype));
    }
    return has_overflow(tracker);
}

static bool convert(affine_matrix destination, affine_matrix source)
{
    return convert_staged(destination.dtype, destination, source);
}

/* A tile of the source is transposed within L1. Its buffer takes 4 KiB of stack: a 32 KiB thread in a CUDA program has
 * only 16 KiB left after its TLS. */
enum { TILE_ROWS = AFFINE_TRANSPOSE_TILE * 4 / ACCUMULATOR_BYTES, TILE_COLUMNS = AFFINE_TRANSPOSE_TILE };

/* Transposes through a buffer, so that both matrices are accessed in full cache lines for any strides. */
static bool transpose_tile(affine_matrix destination, affine_matrix source)
{
    _Alignas(AFFINE_CACHE_LINE) real buffer[TILE_ROWS][TILE_COLUMNS], transposed[LANES][TILE_ROWS];
    if (source.rows % LANES != 0 || source.columns % LANES != 0)
        memset(buffer, 0, sizeof buffer);
    const bool has_nonfinite =
        convert_staged(destination.dtype,
                       (affine_matrix){buffer, ACCUMULATOR_DTYPE, source.rows, source.columns, TILE_COLUMNS}, source);
    for (int64_t j = 0; j < source.columns; j += LANES) {
        for (int64_t i = 0; i < source.rows; i += LANES) {
            vec v[LANES];
            UNROLLED
            for (int lane = 0; lane < LANES; lane++)
                v[lane] = load_vector(&buffer[i + lane][j]);
            transpose_vectors(v, 1);
            UNROLLED
            for (int lane = 0; lane < LANES; lane++)
                store_vector(&transposed[lane][i], v[lane]);
        }
        const affine_matrix rows = affine_get_submatrix(destination, j, 0, LANES, TILE_ROWS);
        convert(rows, (affine_matrix){transposed, ACCUMULATOR_DTYPE, rows.rows, rows.columns, TILE_ROWS});
    }
    return has_nonfinite;
}

static bool transpose(affine_matrix destination, affine_matrix source)
{
    bool has_nonfinite = false;
    for (int64_t i = 0; i < destination.rows; i += TILE_COLUMNS)
        for (int64_t j = 0; j < destination.columns; j += TILE_ROWS)
            has_nonfinite |= transpose_tile(affine_get_submatrix(destination, i, j, TILE_COLUMNS, TILE_ROWS),
                                            affine_get_submatrix(source, j, i, TILE_ROWS, TILE_COLUMNS));
    return has_nonfinite;
}

#endif

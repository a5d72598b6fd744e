/* The one representation of a quantized weight, on every device. File formats map onto it, and kernels read only it.
 *
 *     w[row][order[i]] = row_scale[row] * (scale[row][g] * (value(code[row][i]) - zero[row][g]) + offset[row][g])
 *
 * with g = i / group_size, evaluated in f32 in that order.
 *
 * A matrix is a sequence of tiles of 16 rows, then the column order if it has one. A tile is contiguous, and consists
 * of the planes of affine_quantized_layout. Every plane but the codes is [group][16 rows].
 *
 * The codes are a sequence of blocks of 16 rows x 32 columns. A block starts with 256 bytes of 32-bit words, indexed
 * [row / 8][t][row % 8] for t < 4. Bytes 0 to 3 of a word belong to columns 2t, 2t + 8, 2t + 1 and 2t + 9:
 *   - 4, 5 and 6 bits: each low nibble belongs to that column, and each high nibble to the column 16 after it.
 *     The fifth bits follow in words [row / 8][row % 8], at bit t of the same nibble. Fifth and sixth bits follow in
 *     words [row / 8][t / 2][row % 8], at bit 2 (t % 2) of the same nibble.
 *   - 8 bits: a second 256 bytes hold columns 16 to 31.
 * On a CPU, a vector thus holds four columns of eight rows, which int8 dot products need no horizontal sum for. On a
 * GPU, lane 4g + t loads rows 2g and 2g + 1 as 8 bytes without a bank conflict, and masking a word gives an A fragment
 * of mma.sync or wgmma.
 *
 * Padding is zero bytes, so a padded column has a finite weight that need not be 0. The rows of a gated matrix
 * alternate between gate and up, whatever the order of the bias. */
#ifndef AFFINE_CORE_QUANTIZED_H
#define AFFINE_CORE_QUANTIZED_H

#include "core/dtype.h"

AFFINE_BEGIN_C

enum {
    AFFINE_TILE_ROWS = 16,
    AFFINE_BLOCK_COLUMNS = 32,
    AFFINE_SUPER_GROUP_SIZE = 256, /* columns that share the f16 factor of AFFINE_SCALE_I8 */
};

typedef enum {
    AFFINE_SCALE_F32 = AFFINE_F32,
    AFFINE_SCALE_F16 = AFFINE_F16,
    AFFINE_SCALE_BF16 = AFFINE_BF16,
    AFFINE_SCALE_E4M3, /* NVFP4; the only type that has a row scale */
    AFFINE_SCALE_I8    /* GGUF's K-quants: times an f16 super scale. group_size is 16 or 32 */
} affine_scale_type;

/* How a weight is quantized. All zeros for a dense one. Has no padding, because it is part of affine_problem. */
typedef struct {
    affine_weight_format format; /* the code type; integer codes are unsigned */
    affine_scale_type scale_type;
    int32_t group_size;   /* any positive value; in_features rounded up to AFFINE_BLOCK_COLUMNS if a row is one group */
    uint8_t zero_point;   /* of every group, unless has_zero_points; 0 for a format that is not an integer */
    bool has_zero_points; /* a byte per group, in the codes' range; integer formats only */
    bool has_offsets;     /* of scale_type; integer formats only, and zero is then 0 */
    bool has_order;
} affine_quantization;

/* Byte offsets and sizes. Each is a multiple of 16. A plane that is absent has the offset 0, which is the codes'. */
typedef struct {
    int64_t block_count, group_count; /* in one row */
    int64_t scales, zero_points, offsets;
    int64_t super_scales, super_offsets; /* f16, [column / AFFINE_SUPER_GROUP_SIZE][16 rows] */
    int64_t row_scales;                  /* f32 */
    int64_t tile_bytes;
    int64_t order;        /* from the start of the matrix: an int32_t per column */
    int64_t matrix_bytes; /* also the distance between the matrices of a grouped weight */
} affine_quantized_layout;

/* A matrix and what is needed to index it. */
typedef struct {
    void *data;
    int64_t rows, columns;
    affine_quantization quantization;
    affine_quantized_layout layout;
} affine_quantized_matrix;

AFFINE_INLINE bool affine_is_integer_format(affine_weight_format format)
{
    return format >= AFFINE_WEIGHT_INT8 && format <= AFFINE_WEIGHT_INT6;
}

/* Whether a code is an index into affine_get_code_table. */
AFFINE_INLINE bool affine_is_table_format(affine_weight_format format)
{
    return format >= AFFINE_WEIGHT_FP4;
}

AFFINE_INLINE int affine_get_code_bits(affine_weight_format format)
{
    return format == AFFINE_WEIGHT_INT8 || format == AFFINE_WEIGHT_FP8 ? 8
           : format == AFFINE_WEIGHT_INT6                              ? 6
           : format == AFFINE_WEIGHT_INT5                              ? 5
                                                                       : 4;
}

AFFINE_INLINE int affine_get_block_bytes(affine_weight_format format)
{
    return affine_get_code_bits(format) * (AFFINE_TILE_ROWS * AFFINE_BLOCK_COLUMNS / 8);
}

AFFINE_INLINE int affine_get_scale_bytes(affine_scale_type type)
{
    return type == AFFINE_SCALE_F32 ? 4 : type <= AFFINE_SCALE_BF16 ? 2 : 1;
}

/* Returns where a gated matrix stores `row` of [gate; up], each of which has `out_features` rows. */
AFFINE_INLINE int64_t affine_interleave_row(int64_t row, int64_t out_features)
{
    return row < out_features ? 2 * row : 2 * (row - out_features) + 1;
}

/* Computes the layout. `data` may be NULL, and must otherwise be aligned to 16 bytes. */
affine_quantized_matrix affine_make_quantized_matrix(const void *data, affine_quantization quantization, int64_t rows,
                                                     int64_t columns);

/* Returns the 16 values of a table format. */
const float *affine_get_code_table(affine_weight_format format);
float affine_decode_e4m3(uint8_t code);
/* Rounds to nearest even and saturates at +-448. Preserves NaN. */
uint8_t affine_encode_e4m3(float value);

/* Decodes `count` scales in host memory, which may be unaligned. */
void affine_load_scales(const void *data, int64_t stride_bytes, affine_scale_type type, int64_t count, float *values);
/* Whether a floating-point scale type holds every value. */
bool affine_are_scales_exact(const float *values, int64_t count, affine_scale_type type);

/* One row in host memory, with a byte per code and the exact value of each scale. */
typedef struct {
    uint8_t *codes; /* in stored order, and 0 from `columns` to the end of the block */
    uint8_t *zero_points;
    float *scales, *offsets;
    float *super_scales, *super_offsets;
    float row_scale;
} affine_quantized_row;

/* Allocates every array, filled with zeros. */
affine_status affine_quantized_row_create(const affine_quantized_matrix *matrix, affine_quantized_row *row);
void affine_quantized_row_destroy(affine_quantized_row *row);

/* These take a matrix in host memory, and ignore the arrays that its quantization lacks. Threads may pack different
 * rows at once. Fill the matrix with zeros first. */
void affine_pack_row(const affine_quantized_matrix *matrix, int64_t row_index, const affine_quantized_row *row);
void affine_unpack_row(const affine_quantized_matrix *matrix, int64_t row_index, affine_quantized_row *row);
/* Computes the row's weights. `order` is NULL if there is none. */
void affine_dequantize_row(const affine_quantized_matrix *matrix, const affine_quantized_row *row, const int32_t *order,
                           float *weights);

/* Returns the column order, or NULL. */
AFFINE_INLINE int32_t *affine_get_column_order(const affine_quantized_matrix *matrix)
{
    return matrix->quantization.has_order ? (int32_t *)((char *)matrix->data + matrix->layout.order) : NULL;
}

AFFINE_END_C
#endif

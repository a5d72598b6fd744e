#include "quantize_row.h"

#include <float.h>
#include <math.h>

enum { INT8_ZERO_POINT = 128, INT8_MAX_VALUE = 127, INT4_MAX_CODE = 15, FP8_MAX_VALUE = 448 };

affine_quantization affine_make_quantization(affine_weight_format format, affine_dtype scale_dtype, int32_t group_size)
{
    return (affine_quantization){
        .format = format,
        .scale_type = (affine_scale_type)scale_dtype,
        .group_size = group_size,
        .zero_point = format == AFFINE_WEIGHT_INT8 ? INT8_ZERO_POINT : 0,
        .has_zero_points = format == AFFINE_WEIGHT_INT4,
    };
}

/* The weights that share a scale. */
typedef struct {
    const float *weights;
    int64_t count;
    float minimum, maximum; /* both include 0 */
    affine_dtype scale_dtype;
    double max_weight; /* the largest finite number of the layer's dtype */
} weight_group;

static double get_min_normal(affine_dtype dtype)
{
    return dtype == AFFINE_F16 ? 0x1p-14 : FLT_MIN;
}

/* Rounds `scale` to its type, such that its product with any value up to `max_value` stays finite. */
static float round_scale(const weight_group *group, double scale, int max_value)
{
    const double max_scale = group->max_weight / max_value * (1 - 0x1p-7); /* Rounding to bf16 may add 2^-8. */
    float storage;
    affine_store(&storage, group->scale_dtype, 0, fmin(fmax(scale, get_min_normal(group->scale_dtype)), max_scale));
    return (float)affine_load(&storage, group->scale_dtype, 0);
}

/* Clamps and rounds to nearest even, in a form that compilers vectorize. */
static float round_to_range(float value, float minimum, float maximum)
{
    value = value > minimum ? value : minimum;
    value = value < maximum ? value : maximum;
    return (value + 0x1.8p23F) - 0x1.8p23F;
}

enum { CANDIDATE_COUNT = 16 };

/* Returns the index of the candidate with the least squared error. A weight's error counts in proportion to its
 * magnitude plus the group's mean magnitude: large weights matter more to a model than plain least squares assumes.
 * All values are in units of `step`, so nothing overflows. */
static int select_candidate(const weight_group *group, double step, const float *scales, const float *zero_points)
{
    const double inverse_step = 1 / step;
    double magnitude_sum = 0;
    for (int64_t j = 0; j < group->count; j++)
        magnitude_sum += fabsf(group->weights[j]);
    const float mean_magnitude = (float)(magnitude_sum * inverse_step / (double)group->count);
    float ratios[CANDIDATE_COUNT], errors[CANDIDATE_COUNT] = {0};
    for (int i = 0; i < CANDIDATE_COUNT; i++)
        ratios[i] = (float)(step / scales[i]);
    for (int64_t j = 0; j < group->count; j++) {
        const float weight = (float)(group->weights[j] * inverse_step), importance = mean_magnitude + fabsf(weight);
        for (int i = 0; i < CANDIDATE_COUNT; i++) {
            const float code = weight * ratios[i] + zero_points[i];
            const float error = code - round_to_range(code, 0, INT4_MAX_CODE);
            errors[i] += importance * error * error;
        }
    }
    int best = 0;
    for (int i = 1; i < CANDIDATE_COUNT; i++)
        if ((double)errors[i] * scales[i] * scales[i] < (double)errors[best] * scales[best] * scales[best])
            best = i;
    return best;
}

/* Tries ranges from 104% to 74% of the group's, centered on it. Clipping the extremes gives the rest a finer step. */
static float search_int4_scale(const weight_group *group, double step, uint8_t *zero_point)
{
    const double center = ((double)group->minimum + group->maximum) / 2;
    float scales[CANDIDATE_COUNT], zero_points[CANDIDATE_COUNT];
    for (int i = 0; i < CANDIDATE_COUNT; i++) {
        const double scale = step * (52 - i) / 50;
        zero_points[i] = round_to_range((float)(INT4_MAX_CODE / 2.0 - center / scale), 0, INT4_MAX_CODE);
        scales[i] = round_scale(group, scale, (int)fmaxf(zero_points[i], INT4_MAX_CODE - zero_points[i]));
    }
    const int best = select_candidate(group, step, scales, zero_points);
    *zero_point = (uint8_t)zero_points[best];
    return scales[best];
}

static void encode_group(const weight_group *group, affine_weight_format format, float scale, float zero_point,
                         uint8_t *codes)
{
    const float *weights = group->weights;
    const int64_t count = group->count;
    const float minimum = format == AFFINE_WEIGHT_INT4 ? -zero_point : -INT8_MAX_VALUE;
    const float maximum = format == AFFINE_WEIGHT_INT4 ? INT4_MAX_CODE - zero_point : INT8_MAX_VALUE;
    if (format == AFFINE_WEIGHT_FP8)
        for (int64_t j = 0; j < count; j++)
            codes[j] = affine_encode_e4m3(weights[j] / scale);
    else
        for (int64_t j = 0; j < count; j++)
            codes[j] = (uint8_t)(round_to_range(weights[j] / scale, minimum, maximum) + zero_point);
}

static void find_range(weight_group *group)
{
    float minimum = 0, maximum = 0;
    for (int64_t j = 0; j < group->count; j++) {
        minimum = group->weights[j] < minimum ? group->weights[j] : minimum;
        maximum = group->weights[j] > maximum ? group->weights[j] : maximum;
    }
    group->minimum = minimum;
    group->maximum = maximum;
}

bool affine_quantize_row(const affine_quantized_matrix *matrix, affine_dtype dtype, const float *weights,
                         affine_quantized_row *row)
{
    const affine_quantization quantization = matrix->quantization;
    const bool is_int4 = quantization.format == AFFINE_WEIGHT_INT4;
    const int max_value = quantization.format == AFFINE_WEIGHT_FP8 ? FP8_MAX_VALUE : INT8_MAX_VALUE;
    bool are_scales_in_range = true;
    for (int64_t i = 0, column = 0; column < matrix->columns; i++, column += quantization.group_size) {
        weight_group group = {
            .weights = weights + column,
            .count = affine_min(quantization.group_size, matrix->columns - column),
            .scale_dtype = (affine_dtype)quantization.scale_type,
            .max_weight = dtype == AFFINE_F16    ? 65504
                          : dtype == AFFINE_BF16 ? 0x1.FEp127
                                                 : FLT_MAX,
        };
        find_range(&group);
        const double step = is_int4 ? ((double)group.maximum - group.minimum) / INT4_MAX_CODE
                                    : (double)fmaxf(group.maximum, -group.minimum) / max_value;
        are_scales_in_range &= step == 0 || step >= get_min_normal(group.scale_dtype);
        row->zero_points[i] = quantization.zero_point;
        row->scales[i] = is_int4 && step > 0 ? search_int4_scale(&group, step, &row->zero_points[i])
                                             : round_scale(&group, step, max_value);
        encode_group(&group, quantization.format, row->scales[i], row->zero_points[i], row->codes + column);
    }
    return are_scales_in_range;
}

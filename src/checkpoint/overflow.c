#include "checkpoint/overflow.h"

#include <math.h>

/* Returns the smallest magnitude that rounds to infinity: the largest finite value plus half a ULP. */
static double get_overflow_threshold(affine_dtype dtype)
{
#define FORMAT(dtype, name, bits, accumulator, stored_name, fraction_bits, min_exponent)                               \
    [dtype] = {fraction_bits, 1 - (min_exponent)},
    static const struct {
        int fraction_bits, max_exponent;
    } formats[] = {AFFINE_DTYPES(FORMAT)};
    if (dtype == AFFINE_F64) /* Its threshold is not a double, and nothing is wider. */
        return INFINITY;
    return ldexp(2 - ldexp(1, -formats[dtype].fraction_bits - 1), formats[dtype].max_exponent);
}

bool affine_can_overflow(affine_dtype source_dtype, affine_dtype destination_dtype)
{
    return get_overflow_threshold(source_dtype) > get_overflow_threshold(destination_dtype);
}

double affine_find_overflow(affine_matrix source, affine_dtype destination_dtype)
{
    const double threshold = get_overflow_threshold(destination_dtype);
    for (int64_t i = 0; i < source.rows * source.columns; i++) {
        const double value = affine_load(source.data, source.dtype, i);
        if (isfinite(value) && fabs(value) >= threshold)
            return value;
    }
    return 0;
}

affine_status affine_fail_overflow(affine_text key, double value, affine_dtype destination_dtype)
{
    return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s contains %.9g, which overflows %s: use a dtype with a wider range",
                       affine_quote_text(key).text, value, affine_dtype_name(destination_dtype));
}

#include "core/dtype.h"

#include <math.h>
#include <string.h>

#define TABLE_ENTRY(dtype, name, bits, accumulator, ...) [dtype] = {name, __VA_ARGS__},
static const struct dtype_info {
    const char *name, *safetensors_name;
    int fraction_bits, min_exponent;
} dtype_table[] = {AFFINE_DTYPES(TABLE_ENTRY)[AFFINE_I32] = {"i32", "I32", 0, 0}, [AFFINE_I64] = {"i64", "I64", 0, 0}};

const char *affine_dtype_name(affine_dtype dtype)
{
    return (size_t)dtype < AFFINE_COUNT(dtype_table) ? dtype_table[dtype].name : NULL;
}

const char *affine_get_safetensors_name(affine_dtype dtype)
{
    return affine_dtype_name(dtype) ? dtype_table[dtype].safetensors_name : NULL;
}

bool affine_find_safetensors_dtype(const char *name, affine_dtype *dtype)
{
    for (size_t i = 0; i < AFFINE_I32; i++) {
        if (strcmp(dtype_table[i].safetensors_name, name) == 0) {
            *dtype = (affine_dtype)i;
            return true;
        }
    }
    return false;
}

affine_status affine_fail_unsupported_dtype(const char *operation, affine_dtype dtype)
{
    AFFINE_TRY(affine_check_dtype(operation, dtype));
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s does not support dtype %s", operation, affine_dtype_name(dtype));
}

size_t affine_dtype_size(affine_dtype dtype)
{
    return affine_dtype_name(dtype) ? (size_t)affine_get_size_bytes(dtype, 1) : 0;
}

affine_status affine_check_dtype(const char *name, affine_dtype dtype)
{
    if (affine_is_integer_dtype(dtype))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is %s but must be f32, f16, bf16 or f64", name,
                           affine_dtype_name(dtype));
    if (!affine_dtype_name(dtype))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s has dtype %d, which is not f32, f16, bf16 or f64", name,
                           (int)dtype);
    return AFFINE_OK;
}

affine_status affine_check_conversion(affine_dtype source, affine_dtype destination)
{
    if (!affine_dtype_name(source) || !affine_dtype_name(destination))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "dtype %d is not an affine_dtype",
                           (int)(affine_dtype_name(source) ? destination : source));
    if (source != destination && (affine_is_integer_dtype(source) || affine_is_integer_dtype(destination)))
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "cannot convert %s to %s: integers are copied only to the same dtype",
                           affine_dtype_name(source), affine_dtype_name(destination));
    return AFFINE_OK;
}

static double make_power_of_two(int exponent)
{
    const uint64_t bits = (uint64_t)(exponent + 1023) << 52;
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint16_t get_infinity_bits(const struct dtype_info *format)
{
    return (uint16_t)(0x7FFF >> format->fraction_bits << format->fraction_bits);
}

static double decode_float16(uint16_t bits, const struct dtype_info *format)
{
    const int magnitude = bits & 0x7FFF;
    double value = magnitude == get_infinity_bits(format) ? INFINITY : NAN;
    if (magnitude < get_infinity_bits(format)) {
        const int binade = (int)affine_max((magnitude >> format->fraction_bits) - 1, 0);
        const int significand = magnitude - (binade << format->fraction_bits);
        value = significand * make_power_of_two(binade + format->min_exponent - format->fraction_bits);
    }
    return copysign(value, 0.5 - (bits >> 15));
}

/* Returns the exponent of the finite value's binade. ilogb(0) would raise FE_INVALID. */
static int get_exponent(double value, const struct dtype_info *format)
{
    return value == 0 ? format->min_exponent : (int)affine_max(ilogb(value), format->min_exponent);
}

/* Rounds to an integer number of ULPs of the value's binade. A carry out of the significand increments the exponent. */
static uint16_t encode_float16(double value, const struct dtype_info *format)
{
    const int sign = signbit(value) ? 0x8000 : 0;
    if (isnan(value))
        return (uint16_t)(sign | 0x7FFF);
    const double magnitude = fmin(fabs(value), 0x1p200);
    const int exponent = get_exponent(magnitude, format);
    const int64_t significand = llrint(magnitude * make_power_of_two(format->fraction_bits - exponent));
    const int64_t bits = ((int64_t)(exponent - format->min_exponent) << format->fraction_bits) + significand;
    return (uint16_t)(sign | affine_min(bits, get_infinity_bits(format)));
}

/* The switches have no default, so that the compiler rejects a dtype that they omit. */
double affine_load(const void *data, affine_dtype dtype, int64_t index)
{
    const void *element = affine_get_element_address(data, dtype, index);
    double f64;
    float f32;
    uint16_t bits;
    int32_t i32;
    int64_t i64;
    switch (dtype) {
    case AFFINE_F64:
        memcpy(&f64, element, sizeof f64);
        return f64;
    case AFFINE_F32:
        memcpy(&f32, element, sizeof f32);
        return f32;
    case AFFINE_F16:
    case AFFINE_BF16:
        memcpy(&bits, element, sizeof bits);
        return decode_float16(bits, &dtype_table[dtype]);
    case AFFINE_I32:
        memcpy(&i32, element, sizeof i32);
        return i32;
    case AFFINE_I64:
        memcpy(&i64, element, sizeof i64);
        return (double)i64;
    }
    return NAN;
}

void affine_store(void *data, affine_dtype dtype, int64_t index, double value)
{
    void *element = affine_get_element_address(data, dtype, index);
    switch (dtype) {
    case AFFINE_F64:
        memcpy(element, &value, sizeof value);
        break;
    case AFFINE_F32:
        memcpy(element, &(float){(float)value}, sizeof(float));
        break;
    case AFFINE_F16:
    case AFFINE_BF16:
        memcpy(element, &(uint16_t){encode_float16(value, &dtype_table[dtype])}, sizeof(uint16_t));
        break;
    case AFFINE_I32:
        memcpy(element, &(int32_t){(int32_t)value}, sizeof(int32_t));
        break;
    case AFFINE_I64:
        memcpy(element, &(int64_t){(int64_t)value}, sizeof(int64_t));
        break;
    }
}

double affine_get_rounding_error(affine_dtype dtype, double value)
{
    const struct dtype_info *format = &dtype_table[dtype];
    return ldexp(1, get_exponent(value, format) - format->fraction_bits - 1);
}

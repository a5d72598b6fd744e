/* Conversion and transposition against affine_load and affine_store. */
#include "cpu/cpu.h"
#include "isas.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static void check_converted(affine_matrix destination, affine_matrix source, bool is_transposed)
{
    for (int64_t i = 0; i < destination.rows; i++) {
        for (int64_t j = 0; j < destination.columns; j++) {
            const double input = is_transposed ? test_get_element(source, j, i) : test_get_element(source, i, j),
                         actual = test_get_element(destination, i, j);
            double stored;
            affine_store(&stored, destination.dtype, 0, input);
            const double expected = affine_load(&stored, destination.dtype, 0);
            if (isnan(expected) ? !isnan(actual) : actual != expected || signbit(actual) != signbit(expected))
                test_fail("%a from %s to %s is %a, expected %a", input, affine_dtype_name(source.dtype),
                          affine_dtype_name(destination.dtype), actual, expected);
        }
        const unsigned char *padding = affine_get_element_address(destination.data, destination.dtype,
                                                                  i * destination.row_stride + destination.columns);
        for (int64_t byte = 0;
             i + 1 < destination.rows &&
             byte < affine_get_size_bytes(destination.dtype, destination.row_stride - destination.columns);
             byte++)
            assert_int_equal(padding[byte], 0xFF);
    }
}

static void check_convert_and_transpose(affine_dtype dtype, affine_matrix source)
{
    const affine_elementwise_kernels *kernels =
        affine_get_elementwise_kernels(test_isa, dtype == source.dtype ? dtype : AFFINE_F32);
    const affine_matrix converted = test_make_matrix(dtype, source.rows, source.columns, 3, 0);
    const affine_matrix transposed = test_make_matrix(dtype, source.columns, source.rows, 1, 0);
    kernels->convert(converted, source);
    check_converted(converted, source, false);
    kernels->transpose(transposed, source);
    check_converted(transposed, source, true);
    free(converted.data);
    free(transposed.data);
}

static void test_convert_all_16_bit_patterns(void **state)
{
    static uint16_t patterns[1 << 16];
    for (size_t i = 0; i < AFFINE_COUNT(patterns); i++)
        patterns[i] = (uint16_t)i;
    for (affine_dtype source = AFFINE_F16; source <= AFFINE_BF16; source++)
        for (affine_dtype destination = AFFINE_F32; destination <= AFFINE_F64; destination++)
            check_convert_and_transpose(destination, (affine_matrix){patterns, source, 256, 256, 256});
}

/* Tests the midpoint of each pair of adjacent values, and one source ulp to either side, to detect double rounding. */
static void test_convert_rounds_once_at_ties(void **state)
{
    for (affine_dtype destination = AFFINE_F16; destination <= AFFINE_BF16; destination++) {
        for (affine_dtype source = AFFINE_F32; source <= AFFINE_F64; source += AFFINE_F64 - AFFINE_F32) {
            const int64_t finite = destination == AFFINE_F16 ? 0x7C00 : 0x7F80;
            const affine_matrix ties = test_make_matrix(source, 3, finite, 0, 0);
            for (int64_t j = 0; j < finite; j++) {
                const double low = affine_load(&(uint16_t){(uint16_t)j}, destination, 0);
                const double tie = (low + affine_get_rounding_error(destination, low)) * (j % 3 ? 1 : -1);
                const double step =
                    source == AFFINE_F64 ? fabs(tie) * DBL_EPSILON : 2 * affine_get_rounding_error(source, tie);
                for (int side = 0; side < 3; side++)
                    test_set_element(ties, side, j, tie + (side - 1) * step);
            }
            check_convert_and_transpose(destination, ties);
            free(ties.data);
        }
    }
}

static void test_convert_nan_and_extreme_values(void **state)
{
    uint32_t floats[] = {0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F7FFFFF, 0xFF800000, 0x80000000, 1};
    double doubles[] = {NAN, INFINITY, -INFINITY, DBL_MAX, -DBL_MAX, DBL_TRUE_MIN, -1e-300, -0.0, 1e39, 0x1p-150, 0};
    memcpy(&doubles[AFFINE_COUNT(doubles) - 1], &(uint64_t){UINT64_C(0x7FF0000000000001)}, sizeof(double));
    for (affine_dtype destination = AFFINE_F32; destination <= AFFINE_F64; destination++) {
        check_convert_and_transpose(destination,
                                    (affine_matrix){floats, AFFINE_F32, 1, AFFINE_COUNT(floats), AFFINE_COUNT(floats)});
        check_convert_and_transpose(
            destination, (affine_matrix){doubles, AFFINE_F64, 1, AFFINE_COUNT(doubles), AFFINE_COUNT(doubles)});
    }
}

static void test_convert_unaligned_partial_vectors(void **state)
{
    for (int pair = 0; pair < 16; pair++) {
        for (int64_t columns = 1; columns <= 34; columns++) {
            affine_matrix source = test_make_matrix((affine_dtype)(pair / 4), 35 - columns, columns, 0, 100);
            const size_t bytes = (size_t)affine_get_size_bytes(source.dtype, source.rows * columns);
            char *odd = test_allocate_array(bytes + 1, 1);
            memcpy(odd + 1, source.data, bytes);
            free(source.data);
            source.data = odd + 1;
            check_convert_and_transpose((affine_dtype)(pair % 4), source);
            free(odd);
        }
    }
}

static void test_convert_reports_overflow_at_each_index(void **state)
{
    static const struct {
        affine_dtype source, destination;
        double largest_finite, smallest_infinite;
    } cases[] = {
        {AFFINE_F32, AFFINE_F16, 0x1.ffdffep15, 65520},
        {AFFINE_F32, AFFINE_BF16, 0x1.fefffep127, 0x1.ffp127},
        {AFFINE_F64, AFFINE_F16, 0x1.ffdffffffffffp15, 65520},
        {AFFINE_F64, AFFINE_F32, 0x1.fffffefffffffp127, 0x1.ffffffp127},
    };
    enum { SIZE = 19 };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const affine_matrix source = test_make_matrix(cases[i].source, SIZE, SIZE, 1, 100);
        const affine_matrix destination = test_make_matrix(cases[i].destination, SIZE, SIZE, 0, 0);
        for (int index = 0; index < SIZE; index++) {
            for (int overflows = 1; overflows >= 0; overflows--) {
                const double value = overflows ? cases[i].smallest_infinite : cases[i].largest_finite;
                test_set_element(source, index, index, index % 2 ? value : -value);
                assert_int_equal(test_isa->f32->convert(destination, source), overflows);
                assert_int_equal(test_isa->f32->transpose(destination, source), overflows);
            }
        }
        free(source.data);
        free(destination.data);
    }
}

/* affine_cpu_convert always uses the best instruction set. */
static void test_convert_large_matrix_multithreaded(void **state)
{
    for (int pair = 0; pair < 16 && test_isa == affine_select_isa(NULL); pair++) {
        const affine_matrix source = test_make_matrix((affine_dtype)(pair / 4), 531, 290, pair % 3 ? 0 : 5, 100);
        for (int transpose = 0; transpose < 2; transpose++) {
            const affine_matrix destination =
                test_make_matrix((affine_dtype)(pair % 4), transpose ? source.columns : source.rows,
                                 transpose ? source.rows : source.columns, pair % 5 ? 0 : 2, 0);
            affine_cpu_convert(destination, source, transpose, &(affine_executor){.thread_count = 3});
            check_converted(destination, source, transpose);
            free(destination.data);
        }
        free(source.data);
    }
}

ISA_TEST_MAIN(cmocka_unit_test(test_convert_all_16_bit_patterns), cmocka_unit_test(test_convert_rounds_once_at_ties),
              cmocka_unit_test(test_convert_nan_and_extreme_values),
              cmocka_unit_test(test_convert_unaligned_partial_vectors),
              cmocka_unit_test(test_convert_reports_overflow_at_each_index),
              cmocka_unit_test(test_convert_large_matrix_multithreaded))

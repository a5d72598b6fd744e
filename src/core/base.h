/* Common definitions: the public types, error propagation and integer arithmetic.
 * Headers under core/ are C11 that also compiles as CUDA C++. */
#ifndef AFFINE_CORE_BASE_H
#define AFFINE_CORE_BASE_H

#include <affine/affine.h>

#include <assert.h>
#include <inttypes.h>

#ifdef __cplusplus
#define AFFINE_BEGIN_C extern "C" {
#define AFFINE_END_C }
#else
#define AFFINE_BEGIN_C
#define AFFINE_END_C
#endif

#ifdef __CUDACC__
#define AFFINE_INLINE static inline __host__ __device__
#else
#define AFFINE_INLINE static inline
#endif

/* Returns from the calling function if `call` fails. */
#define AFFINE_TRY(call)                                                                                               \
    do {                                                                                                               \
        const affine_status try_status = (call);                                                                       \
        if (try_status != AFFINE_OK)                                                                                   \
            return try_status;                                                                                         \
    } while (0)

/* affine_fail, with the returned status visible to the compiler and the static analyzer. */
#define AFFINE_FAIL(status, ...) ((void)affine_fail(status, __VA_ARGS__), (status))

/* Returns from the calling function if the argument is NULL. */
#define AFFINE_REQUIRE(argument)                                                                                       \
    do {                                                                                                               \
        if (!(argument))                                                                                               \
            return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "%s is NULL", #argument);                                        \
    } while (0)

#define AFFINE_COUNT(array) (sizeof(array) / sizeof((array)[0]))

AFFINE_INLINE int64_t affine_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

AFFINE_INLINE int64_t affine_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

AFFINE_INLINE int64_t affine_ceil_div(int64_t value, int64_t divisor)
{
    return (value + divisor - 1) / divisor;
}

AFFINE_INLINE int64_t affine_round_up(int64_t value, int64_t multiple)
{
    return affine_ceil_div(value, multiple) * multiple;
}

/* Maximum size of a tensor. The headroom lets padded and upconverted sizes fit in int64_t. */
#define AFFINE_MAX_BYTES (INT64_C(1) << 56)

#endif

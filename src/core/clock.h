/* The monotonic clock, for measuring intervals. */
#ifndef AFFINE_CORE_CLOCK_H
#define AFFINE_CORE_CLOCK_H

#include <stdint.h>
#include <time.h>

static inline int64_t affine_get_time_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

#endif

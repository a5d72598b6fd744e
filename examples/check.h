/* Error handling for the examples: print the message and exit. The context stays usable, so a program could recover. */
#ifndef AFFINE_EXAMPLES_CHECK_H
#define AFFINE_EXAMPLES_CHECK_H

#include <affine/affine.h>

#include <stdio.h>
#include <stdlib.h>

static inline void check(affine_status status)
{
    if (status != AFFINE_OK) {
        fprintf(stderr, "error: %s\n", affine_last_error());
        exit(1);
    }
}

#ifdef __CUDACC__
static inline void check(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "error: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}
#endif

#endif

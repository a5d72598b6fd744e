/* What host code needs to know of split_k.cuh. */
#ifndef AFFINE_CUDA_COMMON_SPLIT_K_H
#define AFFINE_CUDA_COMMON_SPLIT_K_H

/* The most partials that one warp adds: a single warp would read hundreds more slowly than the GPU computed them. */
enum { AFFINE_SPLIT_K_FAN_IN = 8 };

#endif

/* Whether cuBLASLt's ReLU epilogue propagates NaN, which its documentation does not say. */
#ifndef AFFINE_BENCH_CUBLASLT_RELU_NAN_H
#define AFFINE_BENCH_CUBLASLT_RELU_NAN_H

#include "core/base.h"

/* Prints {"relu_nan": {DTYPE: {"algorithms": COUNT, "losing_nan": COUNT}}} to stdout. */
affine_status bench_print_relu_nan_report(void);

#endif

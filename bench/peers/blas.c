/* OpenBLAS or MKL as a contender: a GEMM, then one vectorized pass for the bias, ReLU and residual. A BLAS has no
 * other activation, and a loop over libm's would time that loop rather than the library. */
#include "worker/worker.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef BENCH_MKL
#include <mkl_cblas.h>
#include <mkl_service.h>
#else
#include <cblas.h>
#endif

#ifdef __x86_64__
#define VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORIZED
#endif

enum { GEMM, GEMV, PACKED };
enum { MAX_GEMV_ROWS = 8 };

static int m, n, k;
static char *packed; /* each copy's weights in MKL's own layout */
static size_t packed_size;
static void *zeros; /* in place of a bias */

static affine_status open_library(bench_worker *worker)
{
#ifdef BENCH_MKL
    MKLVersion version;
    mkl_set_num_threads(worker->threads);
    mkl_get_version(&version);
    snprintf(worker->version, sizeof worker->version, "MKL %d.%d, for %s", version.MajorVersion, version.UpdateVersion,
             version.Processor);
#else
    openblas_set_num_threads(worker->threads);
    snprintf(worker->version, sizeof worker->version, "%s", openblas_get_config());
#endif
    return AFFINE_OK;
}

static affine_status pack_weights(bench_worker *worker)
{
#ifdef BENCH_MKL
    packed_size = (size_t)affine_round_up((int64_t)cblas_sgemm_pack_get_size(CblasBMatrix, m, n, k), BENCH_ALIGNMENT);
    AFFINE_TRY(bench_host.allocate((size_t)worker->copy_count * packed_size, &packed));
    for (int64_t copy = 0; copy < worker->copy_count; copy++)
        cblas_sgemm_pack(CblasRowMajor, CblasBMatrix, CblasTrans, m, n, k, 1,
                         bench_get_operand(worker, copy, BENCH_WEIGHT), k,
                         (float *)(packed + (size_t)copy * packed_size));
    worker->algorithms[PACKED] = "gemm, packed weights";
#endif
    (void)worker;
    return AFFINE_OK;
}

static affine_status load(bench_worker *worker)
{
    const bench_case *spec = &worker->spec;
    if (spec->kind != BENCH_FORWARD || spec->group_count > 1 || spec->gated || affine_is_16_bit(spec->dtype) ||
        spec->activation > AFFINE_ACTIVATION_RELU)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has only one layer's forward pass in f32 or f64, with ReLU");
    m = (int)spec->rows;
    k = (int)spec->widths[0];
    n = (int)spec->widths[1];
    if (!(zeros = calloc((size_t)n, sizeof(double))))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %d features", n);
    worker->algorithms[GEMM] = "gemm";
    worker->algorithms[GEMV] = m <= MAX_GEMV_ROWS ? "gemv" : NULL;
    return spec->dtype == AFFINE_F32 ? pack_weights(worker) : AFFINE_OK;
}

#define DEFINE_LAYER(name, type, gemm, gemv)                                                                           \
    typedef type name##_element;                                                                                       \
    VECTORIZED static void name##_epilogue(name##_element *restrict y, const name##_element *restrict bias,            \
                                           const name##_element *restrict residual, name##_element min_value)          \
    {                                                                                                                  \
        for (int64_t i = 0; i < (int64_t)m * n; i += n) {                                                              \
            for (int j = 0; j < n; j++) {                                                                              \
                const name##_element z = y[i + j] + bias[j];                                                           \
                y[i + j] = z < min_value ? min_value : z;                                                              \
            }                                                                                                          \
            for (int j = 0; residual && j < n; j++)                                                                    \
                y[i + j] += residual[i + j];                                                                           \
        }                                                                                                              \
    }                                                                                                                  \
    static void name(const bench_worker *worker, int algorithm, int64_t copy)                                          \
    {                                                                                                                  \
        const name##_element *x = bench_get_operand(worker, copy, BENCH_X),                                            \
                             *weight = bench_get_operand(worker, copy, BENCH_WEIGHT);                                  \
        name##_element *y = bench_get_operand(worker, copy, BENCH_Y);                                                  \
        const void *bias = bench_get_operand(worker, copy, BENCH_BIAS),                                                \
                   *residual = bench_get_operand(worker, copy, BENCH_RESIDUAL);                                        \
        const bool relu = worker->spec.activation == AFFINE_ACTIVATION_RELU;                                           \
        if (algorithm == GEMM)                                                                                         \
            gemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, x, k, weight, k, 0, y, n);                       \
        for (int64_t i = 0; algorithm == GEMV && i < m; i++)                                                           \
            gemv(CblasRowMajor, CblasNoTrans, n, k, 1, weight, k, x + i * k, 1, 0, y + i * n, 1);                      \
        if (bias || relu || residual)                                                                                  \
            name##_epilogue(y, bias ? bias : zeros, residual, relu ? 0 : -INFINITY);                                   \
    }

DEFINE_LAYER(layer_f32, float, cblas_sgemm, cblas_sgemv)
DEFINE_LAYER(layer_f64, double, cblas_dgemm, cblas_dgemv)

static affine_status run(const bench_worker *worker, int algorithm, int64_t copy)
{
#ifdef BENCH_MKL
    if (algorithm == PACKED)
        cblas_sgemm_compute(CblasRowMajor, CblasNoTrans, CblasPacked, m, n, k, bench_get_operand(worker, copy, BENCH_X),
                            k, (float *)(packed + (size_t)copy * packed_size), k, 0,
                            bench_get_operand(worker, copy, BENCH_Y), n);
#endif
    (worker->spec.dtype == AFFINE_F32 ? layer_f32 : layer_f64)(worker, algorithm, copy);
    return AFFINE_OK;
}

static void unload(void)
{
    free(packed);
    free(zeros);
    zeros = packed = NULL;
    packed_size = 0;
}

int main(void)
{
    return bench_serve(&(bench_contender){.open = open_library, .load = load, .run = run, .unload = unload}, NULL);
}

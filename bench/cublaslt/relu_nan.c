#include "cublaslt/relu_nan.h"

#include "cublaslt/matmul.h"
#include "worker/gpu.h"
#include "worker/worker.h"

#include <math.h>
#include <stdio.h>

enum { MAX_SIZE = 1024, MATRIX_BYTES = MAX_SIZE * MAX_SIZE * sizeof(float) };

typedef struct {
    char *nans, *zeros, *y;
    cudaStream_t stream;
    int algorithm_count, losing_count;
} relu_probe;

/* x is all NaN, so every preactivation is NaN. y starts as NaN too, so a number there was written by the epilogue. */
static affine_status probe_algorithms(relu_probe *probe, const bench_matmul *matmul)
{
    const bench_matmul_operands operands = {probe->nans, probe->zeros, probe->zeros, .y = probe->y};
    for (int algorithm = 0; algorithm < matmul->algorithm_count; algorithm++) {
        BENCH_CUDA(cudaMemsetAsync(probe->y, 0xFF, sizeof(float), probe->stream));
        const affine_status status = bench_run_matmul(matmul, algorithm, &operands);
        if (status == AFFINE_ERROR_UNSUPPORTED)
            continue;
        AFFINE_TRY(status);
        float first_element;
        BENCH_CUDA(cudaMemcpyAsync(&first_element, probe->y, sizeof first_element, cudaMemcpyDefault, probe->stream));
        BENCH_CUDA(cudaStreamSynchronize(probe->stream));
        probe->algorithm_count++;
        probe->losing_count += !isnan(affine_load(&first_element, matmul->dtype, 0));
    }
    return AFFINE_OK;
}

/* The shapes reach the GEMV, split-K, tensor-core and unaligned kernels. */
static affine_status probe_dtype(relu_probe *probe, affine_dtype dtype)
{
    static const int64_t sizes[][3] = {{1, 256, 256}, {16, 64, MAX_SIZE}, {256, 256, 128}, {33, 65, 31}};
    probe->algorithm_count = probe->losing_count = 0;
    for (size_t i = 0; i < AFFINE_COUNT(sizes); i++) {
        const bench_matmul_shape shape = {dtype,       sizes[i][0],      sizes[i][1],
                                          sizes[i][2], .group_count = 1, .epilogue = CUBLASLT_EPILOGUE_RELU_BIAS};
        bench_matmul matmul;
        affine_status status = bench_create_matmul(&shape, &matmul);
        if (status == AFFINE_OK)
            status = probe_algorithms(probe, &matmul);
        bench_destroy_matmul(&matmul);
        AFFINE_TRY(status);
    }
    return AFFINE_OK;
}

affine_status bench_print_relu_nan_report(void)
{
    static const affine_dtype dtypes[] = {AFFINE_F32, AFFINE_F16, AFFINE_BF16};
    cudaStream_t stream;
    BENCH_CUDA(cudaStreamCreate(&stream));
    AFFINE_TRY(bench_open_cublaslt(stream));
    relu_probe probe = {.stream = stream};
    BENCH_CUDA(cudaMalloc((void **)&probe.nans, 3 * (size_t)MATRIX_BYTES));
    probe.zeros = probe.nans + MATRIX_BYTES;
    probe.y = probe.zeros + MATRIX_BYTES;
    BENCH_CUDA(cudaMemsetAsync(probe.nans, 0xFF, MATRIX_BYTES, stream));
    BENCH_CUDA(cudaMemsetAsync(probe.zeros, 0, MATRIX_BYTES, stream));
    json_t *counts = json_object();
    for (size_t i = 0; i < AFFINE_COUNT(dtypes); i++) {
        AFFINE_TRY(probe_dtype(&probe, dtypes[i]));
        json_object_set_new(counts, affine_dtype_name(dtypes[i]),
                            json_pack("{sisi}", "algorithms", probe.algorithm_count, "losing_nan", probe.losing_count));
    }
    bench_send_message(fileno(stdout), json_pack("{so}", "relu_nan", counts));
    bench_close_cublaslt();
    BENCH_CUDA(cudaFree(probe.nans));
    BENCH_CUDA(cudaStreamDestroy(stream));
    return AFFINE_OK;
}

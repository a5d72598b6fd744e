/* cuBLASLt supports its epilogues only in column-major order, so this computes y^T = w x^T: A is w, and B is x. */
#include "cublaslt/matmul.h"

#include "worker/gpu.h"

enum { WORKSPACE_BYTES = 32 << 20 /* NVIDIA's recommendation for Hopper */, OPERAND_ALIGNMENT = 256 };

static cublasLtHandle_t handle;
static cudaStream_t matmul_stream;
static void *workspace;

static affine_status check_status(cublasStatus_t status, const char *call)
{
    if (status == CUBLAS_STATUS_SUCCESS)
        return AFFINE_OK;
    const bool is_unsupported = status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE;
    return affine_fail(is_unsupported ? AFFINE_ERROR_UNSUPPORTED : AFFINE_ERROR_DEVICE, "%s: %s", call,
                       cublasLtGetStatusString(status));
}

#define LT_TRY(function, ...) AFFINE_TRY(check_status(function(__VA_ARGS__), #function))
#define LT_SET(setter, target, attribute, type, value) LT_TRY(setter, target, attribute, &(type){value}, sizeof(type))

affine_status bench_open_cublaslt(cudaStream_t stream)
{
    matmul_stream = stream;
    BENCH_CUDA(cudaMalloc(&workspace, WORKSPACE_BYTES));
    LT_TRY(cublasLtCreate, &handle);
    return AFFINE_OK;
}

void bench_close_cublaslt(void)
{
    cublasLtDestroy(handle);
    cudaFree(workspace);
}

static affine_status create_layout(const bench_matmul_shape *shape, int64_t rows, int64_t columns, bool transposed,
                                   cublasLtMatrixLayout_t *layout)
{
    static const cudaDataType dtypes[] = {
        [AFFINE_F32] = CUDA_R_32F, [AFFINE_F16] = CUDA_R_16F, [AFFINE_BF16] = CUDA_R_16BF, [AFFINE_F64] = CUDA_R_64F};
    const int64_t row_stride = transposed ? rows : columns;
    LT_TRY(cublasLtMatrixLayoutCreate, layout, dtypes[shape->dtype], (uint64_t)row_stride,
           (uint64_t)(transposed ? columns : rows), row_stride);
    if (shape->group_count == 1)
        return AFFINE_OK;
    LT_SET(cublasLtMatrixLayoutSetAttribute, *layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
           (int32_t)shape->group_count);
    LT_SET(cublasLtMatrixLayoutSetAttribute, *layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
           rows * columns);
    return AFFINE_OK;
}

static affine_status set_bias(const bench_matmul *matmul, const void *bias)
{
    LT_SET(cublasLtMatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
    return AFFINE_OK;
}

static affine_status create_descriptors(const bench_matmul_shape *shape, bench_matmul *matmul)
{
    const bool is_f64 = shape->dtype == AFFINE_F64;
    AFFINE_TRY(create_layout(shape, shape->m, shape->k, shape->x_transposed, &matmul->x));
    AFFINE_TRY(create_layout(shape, shape->n, shape->k, shape->w_transposed, &matmul->w));
    AFFINE_TRY(create_layout(shape, shape->m, shape->n, false, &matmul->y));
    LT_TRY(cublasLtMatmulDescCreate, &matmul->operation, is_f64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
           is_f64 ? CUDA_R_64F : CUDA_R_32F);
    LT_SET(cublasLtMatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t,
           shape->w_transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
    LT_SET(cublasLtMatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_TRANSB, int32_t,
           shape->x_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    LT_SET(cublasLtMatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, shape->epilogue);
    if (!(shape->epilogue & CUBLASLT_EPILOGUE_BIAS))
        return AFFINE_OK;
    if (shape->group_count > 1)
        LT_SET(cublasLtMatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, int64_t,
               shape->n);
    return set_bias(matmul, workspace); /* The heuristic reads only the alignment of this pointer. */
}

/* The alignment in bytes of each group's first element. */
static uint32_t get_group_alignment(const bench_matmul_shape *shape, int64_t element_count)
{
    const int64_t group_bytes = shape->group_count > 1 ? affine_get_size_bytes(shape->dtype, element_count) : 0;
    return UINT32_C(1) << __builtin_ctzll((uint64_t)group_bytes | OPERAND_ALIGNMENT);
}

static affine_status query_heuristic(const bench_matmul_shape *shape, cublasLtMatmulPreference_t preference,
                                     bench_matmul *matmul)
{
    LT_SET(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
           WORKSPACE_BYTES);
    LT_SET(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t,
           get_group_alignment(shape, shape->n * shape->k));
    LT_SET(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t,
           get_group_alignment(shape, shape->m * shape->k));
    LT_SET(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t,
           get_group_alignment(shape, shape->m * shape->n));
    LT_SET(cublasLtMatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t,
           get_group_alignment(shape, shape->m * shape->n));
    int algorithm_count = 0;
    LT_TRY(cublasLtMatmulAlgoGetHeuristic, handle, matmul->operation, matmul->w, matmul->x, matmul->y, matmul->y,
           preference, BENCH_MAX_MATMUL_ALGORITHMS, matmul->algorithms, &algorithm_count);
    for (int i = 0; i < algorithm_count; i++)
        if (matmul->algorithms[i].state == CUBLAS_STATUS_SUCCESS)
            matmul->algorithms[matmul->algorithm_count++] = matmul->algorithms[i];
    return AFFINE_OK;
}

affine_status bench_create_matmul(const bench_matmul_shape *shape, bench_matmul *matmul)
{
    *matmul = (bench_matmul){.dtype = shape->dtype};
    AFFINE_TRY(create_descriptors(shape, matmul));
    cublasLtMatmulPreference_t preference;
    LT_TRY(cublasLtMatmulPreferenceCreate, &preference);
    const affine_status status = query_heuristic(shape, preference, matmul);
    cublasLtMatmulPreferenceDestroy(preference);
    return status == AFFINE_ERROR_UNSUPPORTED ? AFFINE_OK : status;
}

affine_status bench_run_matmul(const bench_matmul *matmul, int algorithm, const bench_matmul_operands *operands)
{
    static const float f32_scalars[] = {0, 1};
    static const double f64_scalars[] = {0, 1};
    const bool is_f64 = matmul->dtype == AFFINE_F64, has_addend = operands->addend != NULL;
    const void *alpha = is_f64 ? (const void *)&f64_scalars[1] : &f32_scalars[1];
    const void *beta = is_f64 ? (const void *)&f64_scalars[has_addend] : &f32_scalars[has_addend];
    if (operands->bias)
        AFFINE_TRY(set_bias(matmul, operands->bias));
    LT_TRY(cublasLtMatmul, handle, matmul->operation, alpha, operands->w, matmul->w, operands->x, matmul->x, beta,
           has_addend ? operands->addend : operands->y, matmul->y, operands->y, matmul->y,
           &matmul->algorithms[algorithm].algo, workspace, WORKSPACE_BYTES, matmul_stream);
    return AFFINE_OK;
}

void bench_destroy_matmul(bench_matmul *matmul)
{
    const cublasLtMatrixLayout_t layouts[] = {matmul->x, matmul->w, matmul->y};
    for (size_t i = 0; i < AFFINE_COUNT(layouts); i++)
        if (layouts[i])
            cublasLtMatrixLayoutDestroy(layouts[i]);
    if (matmul->operation)
        cublasLtMatmulDescDestroy(matmul->operation);
}

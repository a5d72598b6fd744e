/* cuBLASLt supports epilogues only in column-major order. A row-major matrix is its transpose in column-major order, so
 * this computes the transpose of y: D (n x m) = op(A) op(B), where A is w and B is x. */
#include "cuda/cublas/matmul.h"

#include <stdio.h>
#include <stdlib.h>

#define LT_TRY(call) AFFINE_TRY(affine_lt_check(call, "planning a GEMM"))
/* Attribute sizes are checked exactly, so each value names its type. */
#define LT_SET(setter, target, attribute, type, value)                                                                 \
    LT_TRY(affine_lt.setter(target, attribute, &(type){value}, sizeof(type)))

bool affine_matmul_fits(const affine_problem *problem)
{
    for (affine_operand operand = 0; operand <= AFFINE_Y; operand++) {
        const affine_extent extent = affine_get_extent(problem, operand);
        const affine_layout *layout = extent.layout;
        if (affine_get_size_bytes(layout->dtype, layout->row_stride) > INT32_MAX ||
            affine_get_offset(layout, problem->groups - 1, extent.rows, 0) > INT32_MAX)
            return false;
    }
    return problem->k > 0 && problem->groups <= UINT16_MAX;
}

/* From the cuBLAS release notes. Versions are cuBLAS's own, as 10000 major + 100 minor + patch. */
bool affine_matmul_is_faulty(size_t version, int compute_major, int algorithm, int split_k, int64_t k)
{
    if (algorithm != 66 || compute_major < 9 || compute_major > 11)
        return false;
    const bool drops_tail_of_k = version >= 120603 && version < 130800 && split_k > 1 && k % split_k != 0;
    const bool misuses_tensor_memory = compute_major >= 10 && version >= 120800 && version < 130400;
    return drops_tail_of_k || misuses_tensor_memory;
}

/* In these releases, a heuristic query invalidates the capture of any blocking stream. */
static affine_status check_heuristic_is_safe(size_t version)
{
    enum cudaStreamCaptureStatus capture;
    if (version < 130501 || version >= 130800 || cudaStreamIsCapturing(cudaStreamLegacy, &capture) == cudaSuccess)
        return AFFINE_OK;
    cudaGetLastError();
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "cuBLASLt %zu cannot plan while a blocking stream is being captured",
                       version);
}

static affine_status create_matrix_layout(const affine_problem *problem, affine_operand operand, bool is_fp8,
                                          cublasLtMatrixLayout_t *matrix)
{
    const affine_extent extent = affine_get_extent(problem, operand);
    const affine_layout *layout = extent.layout;
    static const cudaDataType types[] = {
        [AFFINE_F32] = CUDA_R_32F, [AFFINE_F16] = CUDA_R_16F, [AFFINE_BF16] = CUDA_R_16BF, [AFFINE_F64] = CUDA_R_64F};
    LT_TRY(affine_lt.MatrixLayoutCreate(matrix, is_fp8 ? CUDA_R_8F_E4M3 : types[layout->dtype],
                                        (uint64_t)extent.columns, (uint64_t)extent.rows, layout->row_stride));
    if (problem->groups > 1) {
        LT_SET(MatrixLayoutSetAttribute, *matrix, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, int32_t,
               (int32_t)problem->groups);
        LT_SET(MatrixLayoutSetAttribute, *matrix, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, int64_t,
               layout->group_stride);
    }
    return AFFINE_OK;
}

/* cuBLASLt's fastest kernels need 16 bytes. Reporting more would let its choice, and so the bits of the result, depend
 * on an operand's address. */
enum { MAX_HEURISTIC_ALIGNMENT = 16 };

static affine_status set_bias(cublasLtMatmulDesc_t operation, const void *bias)
{
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, const void *, bias);
    return AFFINE_OK;
}

static affine_status set_scales(cublasLtMatmulDesc_t operation, const void *feature_scales, const void *row_scales)
{
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, const void *, feature_scales);
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, const void *, row_scales);
    return AFFINE_OK;
}

/* The heuristic needs scale pointers too, so it gets an aligned device address. */
static affine_status set_scale_modes(const affine_cuda_device *cuda, const affine_matmul *matmul)
{
#if CUBLAS_VERSION >= 120900
    if (affine_lt.GetVersion() >= 120900) {
        const int32_t mode = matmul->scaling == AFFINE_FP8_ROW_SCALES ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F
                                                                      : CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
        LT_SET(MatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t, mode);
        LT_SET(MatmulDescSetAttribute, matmul->operation, CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t, mode);
        return set_scales(matmul->operation, cuda->arrival_counters, cuda->arrival_counters);
    }
#else
    (void)cuda;
    (void)matmul;
#endif
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                       "FP8 scales per row or block need cuBLASLt 12.9, at build time and at run time");
}

static affine_operand get_operand_c(const affine_problem *problem)
{
    return affine_has_operand(&problem->residual) ? AFFINE_RESIDUAL : AFFINE_Y;
}

static affine_status create_descriptors(const affine_cuda_device *cuda, const affine_problem *problem,
                                        affine_matmul *matmul)
{
    const bool xt = problem->x_transposed, wt = problem->w_transposed, has_bias = affine_has_operand(&problem->bias);
    AFFINE_TRY(create_matrix_layout(problem, AFFINE_W, matmul->scaling != AFFINE_NOT_FP8, &matmul->a));
    AFFINE_TRY(create_matrix_layout(problem, AFFINE_X, matmul->scaling != AFFINE_NOT_FP8, &matmul->b));
    AFFINE_TRY(create_matrix_layout(problem, get_operand_c(problem), false, &matmul->c));
    AFFINE_TRY(create_matrix_layout(problem, AFFINE_Y, false, &matmul->d));

    const cublasComputeType_t compute = matmul->is_f64        ? CUBLAS_COMPUTE_64F
                                        : problem->allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                              : CUBLAS_COMPUTE_32F;
    const cublasLtEpilogue_t epilogue = problem->activation == AFFINE_ACTIVATION_GELU_TANH
                                            ? (has_bias ? CUBLASLT_EPILOGUE_GELU_BIAS : CUBLASLT_EPILOGUE_GELU)
                                            : (has_bias ? CUBLASLT_EPILOGUE_BIAS : CUBLASLT_EPILOGUE_DEFAULT);
    LT_TRY(affine_lt.MatmulDescCreate(&matmul->operation, compute, matmul->is_f64 ? CUDA_R_64F : CUDA_R_32F));
    cublasLtMatmulDesc_t operation = matmul->operation;
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSA, int32_t, wt ? CUBLAS_OP_N : CUBLAS_OP_T);
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_TRANSB, int32_t, xt ? CUBLAS_OP_T : CUBLAS_OP_N);
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_EPILOGUE, uint32_t, epilogue);
    if (matmul->scaling >= AFFINE_FP8_ROW_SCALES)
        AFFINE_TRY(set_scale_modes(cuda, matmul));
    if (!has_bias)
        return AFFINE_OK;
    LT_SET(MatmulDescSetAttribute, operation, CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, int64_t,
           problem->bias.group_stride);
    /* The heuristic reads the bias alignment from its pointer, so it gets a device address with the same alignment. */
    return set_bias(operation, (const char *)cuda->arrival_counters +
                                   affine_min(problem->bias.alignment, MAX_HEURISTIC_ALIGNMENT));
}

/* The alignment in bytes that every group's first element has, up to MAX_HEURISTIC_ALIGNMENT. */
static uint32_t get_group_alignment(const affine_layout *layout)
{
    const uint64_t bits = (uint64_t)(MAX_HEURISTIC_ALIGNMENT | layout->alignment |
                                     affine_get_size_bytes(layout->dtype, layout->group_stride));
    return (uint32_t)(bits & (~bits + 1));
}

static affine_status query_heuristic(const affine_cuda_device *cuda, const affine_problem *problem,
                                     const affine_matmul *matmul, cublasLtMatmulPreference_t preference,
                                     cublasLtMatmulHeuristicResult_t *results, int *count)
{
    const uint64_t workspace_bytes = (uint64_t)(cuda->device.properties.compute_capability >= 90 ? 32 : 4)
                                     << 20; /* as NVIDIA recommends */
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t,
           workspace_bytes);
    /* The other split-K reduction schemes round the partials to the output dtype. */
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t,
           CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE);
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, uint32_t,
           get_group_alignment(&problem->w));
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, uint32_t,
           get_group_alignment(&problem->x));
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, uint32_t,
           get_group_alignment(affine_get_extent(problem, get_operand_c(problem)).layout));
    LT_SET(MatmulPreferenceSetAttribute, preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, uint32_t,
           get_group_alignment(&problem->y));
    LT_TRY(affine_lt.MatmulAlgoGetHeuristic(cuda->lt, matmul->operation, matmul->a, matmul->b, matmul->c, matmul->d,
                                            preference, AFFINE_LT_CANDIDATES, results, count));
    return AFFINE_OK;
}

/* The MPS daemon can limit a client's share of the SMs without the variable, so every MPS client counts. */
static bool may_have_partial_mps_share(int device_index)
{
#if CUDART_VERSION >= 12030
    int is_mps_enabled = 0;
    if (cudaDeviceGetAttribute(&is_mps_enabled, cudaDevAttrMpsEnabled, device_index) != cudaSuccess)
        cudaGetLastError();
    if (is_mps_enabled)
        return true;
#else
    (void)device_index;
#endif
    const char *percentage = getenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
    return percentage && strtod(percentage, NULL) < 100;
}

/* From cuBLAS's release notes: on Hopper under MPS with a partial share of the SMs, algorithm 66 with clusters of 4 or
 * more blocks leaves part of an f16 or bf16 GEMM's output unwritten. */
static bool is_faulty_under_mps(const affine_device_state *device, const affine_problem *problem,
                                const cublasLtMatmulAlgo_t *config, int algorithm)
{
    if (algorithm != 66 || device->properties.compute_capability / 10 != 9 || !affine_is_16_bit(problem->x.dtype) ||
        !may_have_partial_mps_share(device->device_index))
        return false;
    uint16_t shape;
    return affine_lt.MatmulAlgoConfigGetAttribute(config, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &shape, sizeof shape,
                                                  NULL) ||
           (shape != CUBLASLT_CLUSTER_SHAPE_1x1x1 && shape != CUBLASLT_CLUSTER_SHAPE_2x1x1 &&
            shape != CUBLASLT_CLUSTER_SHAPE_1x2x1 && shape != CUBLASLT_CLUSTER_SHAPE_3x1x1 &&
            shape != CUBLASLT_CLUSTER_SHAPE_1x3x1);
}

static bool is_usable(const affine_cuda_device *cuda, const affine_problem *problem,
                      const cublasLtMatmulHeuristicResult_t *result)
{
    int32_t algorithm, split_k;
    return result->state == CUBLAS_STATUS_SUCCESS &&
           !affine_lt.MatmulAlgoConfigGetAttribute(&result->algo, CUBLASLT_ALGO_CONFIG_ID, &algorithm, sizeof algorithm,
                                                   NULL) &&
           !affine_lt.MatmulAlgoConfigGetAttribute(&result->algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM, &split_k,
                                                   sizeof split_k, NULL) &&
           !affine_matmul_is_faulty(affine_lt.GetVersion(), cuda->device.properties.compute_capability / 10, algorithm,
                                    split_k, problem->k) &&
           !is_faulty_under_mps(&cuda->device, problem, &result->algo, algorithm);
}

static affine_status select_algorithm(affine_cuda_device *cuda, const affine_problem *problem, int candidate,
                                      affine_matmul *matmul)
{
    AFFINE_TRY(affine_lt_open(cuda));
    AFFINE_TRY(check_heuristic_is_safe(affine_lt.GetVersion()));
    AFFINE_TRY(create_descriptors(cuda, problem, matmul));
    cublasLtMatmulHeuristicResult_t results[AFFINE_LT_CANDIDATES];
    cublasLtMatmulPreference_t preference;
    int count = 0, usable = 0;
    LT_TRY(affine_lt.MatmulPreferenceCreate(&preference));
    const affine_status status = query_heuristic(cuda, problem, matmul, preference, results, &count);
    affine_lt.MatmulPreferenceDestroy(preference);
    AFFINE_TRY(status);
    for (int i = 0; i < count; i++) {
        if (is_usable(cuda, problem, &results[i]) && usable++ == candidate) {
            matmul->algorithm = results[i].algo;
            matmul->workspace_bytes = results[i].workspaceSize;
            return AFFINE_OK;
        }
    }
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "cuBLASLt has %d algorithms for %s", usable,
                       affine_format_problem(problem).text);
}

affine_status affine_plan_matmul(affine_device_state *device, affine_input_scaling scaling, int candidate,
                                 affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    affine_matmul *matmul = AFFINE_STATE(affine_matmul, plan);
    *matmul =
        (affine_matmul){.scaling = scaling, .is_f64 = problem->x.dtype == AFFINE_F64, .is_scaled = problem->is_scaled};
    const enum cudaStreamCaptureMode mode = affine_cuda_relax_capture();
    const affine_status status = select_algorithm(affine_get_cuda_device(device), problem, candidate, matmul);
    affine_cuda_restore_capture(mode);
    if (status != AFFINE_OK)
        affine_release_matmul(plan);
    plan->workspace_bytes = matmul->workspace_bytes;
    snprintf(plan->detail, sizeof plan->detail, "candidate %d", candidate);
    return status;
}

affine_status affine_run_matmul(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    const affine_cuda_device *cuda = affine_get_cuda_device(device);
    const affine_matmul *matmul = AFFINE_STATE(const affine_matmul, plan);
    if (matmul->scaling >= AFFINE_FP8_ROW_SCALES)
        AFFINE_TRY(set_scales(matmul->operation, operands->feature_scales, operands->row_scales));
    const bool has_residual = operands->residual != NULL;
    const double doubles[] = {matmul->is_scaled ? operands->scale : 1, has_residual};
    const float floats[] = {(float)doubles[0], (float)doubles[1]};
    const void *alpha = matmul->is_f64 ? (const void *)&doubles[0] : &floats[0];
    const void *beta = matmul->is_f64 ? (const void *)&doubles[1] : &floats[1];
    if (operands->bias)
        AFFINE_TRY(set_bias(matmul->operation, operands->bias));
    return affine_lt_check(affine_lt.Matmul(cuda->lt, matmul->operation, alpha, operands->w, matmul->a, operands->x,
                                            matmul->b, beta, has_residual ? operands->residual : operands->y, matmul->c,
                                            operands->y, matmul->d, &matmul->algorithm,
                                            matmul->workspace_bytes ? operands->workspace : NULL,
                                            matmul->workspace_bytes, cuda->stream),
                           "running a GEMM");
}

void affine_release_matmul(affine_plan *plan)
{
    const affine_matmul *matmul = AFFINE_STATE(const affine_matmul, plan);
    const cublasLtMatrixLayout_t matrices[] = {matmul->a, matmul->b, matmul->c, matmul->d};
    for (size_t i = 0; i < AFFINE_COUNT(matrices); i++)
        if (matrices[i])
            affine_lt.MatrixLayoutDestroy(matrices[i]);
    if (matmul->operation)
        affine_lt.MatmulDescDestroy(matmul->operation);
}

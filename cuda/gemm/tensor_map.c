#include "cuda/gemm/tensor_map.h"

#include <string.h>

affine_status affine_find_tensor_map_encoder(affine_map_encoder *encoder)
{
    static const char name[] = "cuTensorMapEncodeTiled";
    void *function = NULL;
#if CUDART_VERSION >= 12050
    const cudaError_t error = cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, NULL);
#else
    const cudaError_t error = cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, NULL);
#endif
    AFFINE_TRY(affine_cuda_check(error, "looking for cuTensorMapEncodeTiled"));
    if (!function)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the NVIDIA driver has no %s", name);
    memcpy(encoder, &function, sizeof *encoder);
    return AFFINE_OK;
}

enum { RANK = 4 };

struct geometry {
    cuuint64_t sizes[RANK], strides[RANK - 1]; /* the strides in bytes */
    cuuint32_t box[RANK];
};

static struct geometry compute_geometry(const affine_problem *problem, const affine_gemm *gemm,
                                        affine_input_id input_id)
{
    const affine_input *input = &gemm->inputs[input_id];
    const cuuint32_t halves = input_id == AFFINE_INPUT_W && problem->gated ? 2 : 1;
    const cuuint64_t columns = (cuuint64_t)(input->transposed ? input->extent_mn : gemm->extent_k);
    const cuuint64_t rows = (cuuint64_t)(input->transposed ? gemm->extent_k : input->extent_mn) / halves;
    const cuuint64_t row_bytes = (cuuint64_t)affine_get_size_bytes(input->layout.dtype, input->layout.row_stride);
    const cuuint64_t group_bytes = (cuuint64_t)affine_get_size_bytes(input->layout.dtype, input->layout.group_stride);
    const cuuint64_t groups = group_bytes > 0 ? (cuuint64_t)problem->groups : 1;
    return (struct geometry){
        .sizes = {columns, rows, halves, groups},
        .strides = {row_bytes, rows * row_bytes, groups > 1 ? group_bytes : halves * rows * row_bytes},
        .box = {AFFINE_TMA_BOX, AFFINE_TMA_BOX / halves, halves, 1},
    };
}

static struct geometry compute_x_geometry(const affine_problem *problem)
{
    const affine_gemm gemm = {.inputs[AFFINE_INPUT_X] = {.layout = problem->x, .extent_mn = (int)problem->m},
                              .extent_k = (int)problem->k};
    return compute_geometry(problem, &gemm, AFFINE_INPUT_X);
}

static bool is_within_limits(struct geometry geometry)
{
    return geometry.strides[RANK - 2] < UINT64_C(1) << 40;
}

static affine_status encode_map(affine_map_encoder encoder, const affine_problem *problem, const void *data,
                                struct geometry geometry, CUtensorMap *map)
{
    static const cuuint32_t element_strides[RANK] = {1, 1, 1, 1};
    const CUresult result =
        encoder(map, CU_TENSOR_MAP_DATA_TYPE_UINT16, RANK, (void *)data, geometry.sizes, geometry.strides, geometry.box,
                element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (result != CUDA_SUCCESS)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "the driver rejected a tensor map for %s with CUresult %d",
                           affine_format_problem(problem).text, (int)result);
    return AFFINE_OK;
}

bool affine_tensor_map_supports(const affine_problem *problem, const affine_gemm *gemm, affine_input_id input_id)
{
    return is_within_limits(compute_geometry(problem, gemm, input_id));
}

affine_status affine_encode_tensor_map(affine_map_encoder encoder, const affine_problem *problem,
                                       const affine_operands *operands, const affine_gemm *gemm,
                                       affine_input_id input_id, CUtensorMap *map)
{
    return encode_map(encoder, problem, affine_get_input_data(gemm, operands, input_id),
                      compute_geometry(problem, gemm, input_id), map);
}

bool affine_x_tensor_map_supports(const affine_problem *problem)
{
    return is_within_limits(compute_x_geometry(problem));
}

affine_status affine_encode_x_tensor_map(affine_map_encoder encoder, const affine_problem *problem, const void *x,
                                         unsigned box_rows, CUtensorMap *map)
{
    struct geometry geometry = compute_x_geometry(problem);
    geometry.box[1] = box_rows;
    return encode_map(encoder, problem, x, geometry, map);
}

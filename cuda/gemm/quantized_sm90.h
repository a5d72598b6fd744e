/* The interface between the wgmma kernel for quantized weights (quantized_sm90.cu) and its planning. */
#ifndef AFFINE_CUDA_GEMM_QUANTIZED_SM90_H
#define AFFINE_CUDA_GEMM_QUANTIZED_SM90_H

#include "cuda/gemm/tensor_map.h"

AFFINE_BEGIN_C

enum {
    AFFINE_STAGE_COLUMNS = 128, /* of K */
    AFFINE_MAX_WARPGROUPS = 4,  /* each has AFFINE_FRAGMENT_N features */
    AFFINE_MAX_X_STAGES = 4,
    AFFINE_PARAMETER_PLANE_COUNT = 6,
    AFFINE_MAX_STAGE_PARAMETER_BYTES = 32 * 16, /* one cp.async per lane */
    AFFINE_SUMS_PADDING = 4,                    /* floats after each row of a tile's sums, against bank conflicts */
};

/* The stages of a warp's ring. All but one are in flight: 4 KB or so, which covers DRAM's latency with 8 warps. */
#define AFFINE_WEIGHT_STAGE_COUNT(code_bits) ((code_bits) == 4 ? 5 : (code_bits) == 8 ? 3 : 4)

/* A plane of group parameters. Stage s needs `stage_bytes` of it, from start + (s >> stage_shift) * stage_bytes. */
typedef struct {
    uint32_t start, end;               /* byte offsets in a tile */
    uint32_t stage_bytes, stage_shift; /* stage_bytes is 0 if the plane is absent */
} affine_parameter_plane;

typedef struct {
    affine_tiling tiling;                       /* a fragment is a warpgroup's features */
    unsigned split_k;                           /* also the cluster size */
    unsigned stage_count;                       /* along all of K */
    unsigned last_tile, tile_bytes, code_bytes; /* of w; the codes are the start of a tile */
    int64_t matrix_bytes;
    /* A warp's stage in shared memory is a tile of this matrix, which has AFFINE_STAGE_COLUMNS columns. */
    affine_quantized_matrix stage_tile;
    affine_parameter_plane planes[AFFINE_PARAMETER_PLANE_COUNT]; /* in the order of a tile */
    /* Shared memory has the stages of x, each warp's ring, and the mbarriers. The sums replace the first two. */
    unsigned x_stage_count, x_box_rows, barriers_offset;
} affine_quantized_gemm;

typedef struct {
    affine_launch_config launch;
    affine_quantized_gemm gemm;
    affine_map_encoder encoder;
} affine_quantized_sm90_state;

/* `tile_rows` is 64 or 128. */
const void *affine_quantized_sm90_get_function(affine_dtype dtype, int tile_rows);
affine_status affine_quantized_sm90_run(affine_device_state *device, const affine_plan *plan,
                                        const affine_operands *operands);

AFFINE_END_C
#endif

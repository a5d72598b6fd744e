/* The problem description and host setup shared by the tensor-core GEMM kernels.
 *
 * A main loop multiplies two 16-bit inputs with 16-byte aligned rows: x and w themselves or, for f32 (3xFP16
 * emulation), their hi/lo splits (f32/split.cu). Other 16-bit inputs are padded first (cuda/unfused.h).
 *
 * An accumulator fragment is 16 rows x 64 weight rows: 32 accumulators per thread of a warp. In a gated problem it
 * holds 32 gate rows and then the matching 32 up rows, so that one warp has both. */
#ifndef AFFINE_CUDA_GEMM_GEMM_H
#define AFFINE_CUDA_GEMM_GEMM_H

#include "cuda/unfused.h"

AFFINE_BEGIN_C

enum { AFFINE_FRAGMENT_N = 64, AFFINE_FRAGMENT_M = 16 };
/* The f32 guard data and the recompute kernel cover x in blocks of this many rows. */
enum { AFFINE_GUARD_ROWS = 64 };
/* The hi/lo split processes K in blocks of this size, and pads K to a multiple of it. */
enum { AFFINE_HI_LO_BLOCK_K = 32 };

typedef enum { AFFINE_INPUT_X, AFFINE_INPUT_W, AFFINE_INPUT_COUNT } affine_input_id;

/* Workspace locations are byte offsets, so that a plan holds no pointer. */
typedef struct {
    affine_layout layout;
    int64_t hi_lo_offset, scales_offset; /* 3xFP16: of the split, and of one affine_scale per row */
    int extent_mn;                       /* m for x, the weight row count for w */
    bool transposed;
    bool is_packed; /* the offsets are in operands.packed_w, not in the workspace */
} affine_input;

/* The scale and the accuracy guard of one f32 row. */
typedef struct {
    float sqrt_scale;    /* a power of two: row = (hi + lo / 2^11) * sqrt_scale^2 */
    float min_magnitude; /* an accumulator is valid if its magnitude is at least the total for its two rows */
} affine_scale;

/* Tile rasterization order: by group, then by `raster_group_m` tile rows, then column-major. Concurrent tiles then form
 * a compact region whose inputs stay in L2. */
typedef struct {
    unsigned rows, fragments_n;     /* per tile */
    unsigned tiles_m, tiles_n;      /* per group */
    unsigned raster_group_m, count; /* for a ragged problem, the count is an upper bound */
} affine_tiling;

typedef struct {
    affine_input inputs[AFFINE_INPUT_COUNT];
    affine_tiling tiling;
    int extent_k;            /* in 16-bit elements */
    int fragments_n;         /* per group */
    int split_k, length_k;   /* each split but the last has length_k of extent_k */
    int64_t partials_offset; /* of split-K */
    bool allows_split_k;
    bool emulates_f32;
    bool aligned;                /* every epilogue operand allows 4-element vector accesses */
    int64_t flags_offset;        /* f32: one bit per accumulator, set if it must be recomputed */
    int64_t row_partials_offset; /* f32: partials of the blocks that share a row in the hi/lo split */
} affine_gemm;

AFFINE_INLINE int affine_get_fragment_columns(const affine_problem *problem)
{
    return problem->gated ? AFFINE_FRAGMENT_N / 2 : AFFINE_FRAGMENT_N;
}

/* The row of w at `index` along N in fragment order, or -1 if out of bounds. */
AFFINE_INLINE int affine_get_fragment_weight_row(const affine_problem *problem, int index)
{
    const int n = (int)problem->n, half = AFFINE_FRAGMENT_N / 2;
    const int column = problem->gated ? index / AFFINE_FRAGMENT_N * half + index % half : index;
    return column >= n ? -1 : problem->gated && index % AFFINE_FRAGMENT_N >= half ? n + column : column;
}

/* Scales per group: the input's rows, rounded up to a guard block for x and to a fragment for w. */
AFFINE_INLINE int affine_get_scale_count(const affine_gemm *gemm, affine_input_id input_id)
{
    return input_id == AFFINE_INPUT_W ? gemm->fragments_n * AFFINE_FRAGMENT_N
                                      : (gemm->inputs[input_id].extent_mn + AFFINE_GUARD_ROWS - 1) & -AFFINE_GUARD_ROWS;
}

AFFINE_INLINE const void *affine_get_source_operand(const affine_operands *operands, affine_input_id input_id)
{
    return input_id == AFFINE_INPUT_X ? operands->x : operands->w;
}

/* 3xFP16: the memory to which the input's offsets refer. */
AFFINE_INLINE char *affine_get_hi_lo_base(const affine_gemm *gemm, const affine_operands *operands,
                                          affine_input_id input_id)
{
    return (char *)(gemm->inputs[input_id].is_packed ? operands->packed_w : operands->workspace);
}

/* What the main loop reads. */
AFFINE_INLINE const void *affine_get_input_data(const affine_gemm *gemm, const affine_operands *operands,
                                                affine_input_id input_id)
{
    return gemm->emulates_f32 ? affine_get_hi_lo_base(gemm, operands, input_id) + gemm->inputs[input_id].hi_lo_offset
                              : affine_get_source_operand(operands, input_id);
}

/* One template instantiation of a kernel. */
typedef struct {
    const void *function; /* NULL if there is none for the dtype and tile */
    int threads, blocks_per_sm;
    unsigned stage_bytes, stage_count, smem_bytes; /* the last two are 0 if the plan chooses them */
} affine_gemm_instance;

/* The start of the plan state of each of these kernels. */
typedef struct {
    affine_launch_config launch;
    affine_gemm gemm;
} affine_gemm_state;

enum {
    AFFINE_GEMM_CAPABILITIES =
        AFFINE_CAPABILITIES_FORWARD_BACKWARD | AFFINE_CAPABILITY_SHARED_X | AFFINE_CAPABILITY_SCALE,
    /* 3xFP16 recomputes whole blocks of rows, so it is not batch invariant. */
    AFFINE_GEMM_CAPABILITIES_16_BIT = AFFINE_GEMM_CAPABILITIES | AFFINE_CAPABILITIES_16_BIT | AFFINE_CAPABILITY_RAGGED |
                                      AFFINE_CAPABILITY_BATCH_INVARIANT,
};

/* What the kernels for x's dtype compute without the passes of cuda/unfused.h. */
affine_fused_features affine_gemm_get_fused_features(const affine_problem *problem);
/* Whether K is long enough, and the row and tile indices fit in 32 bits. */
bool affine_gemm_supports(const affine_problem *problem);
/* Returns whether the problem needs passes or padding, and if so its division. */
bool affine_gemm_unfuse(const affine_problem *problem, affine_unfused *unfused);

/* Describes plan->problem with no tiling and no split-K, and sets the plan's workspace and packed weight. Pure. */
affine_gemm affine_make_gemm(affine_plan *plan);
affine_tiling affine_make_tiling(const affine_problem *problem, int rows, int fragments_n);
/* The tiles that have rows, for cost models. For a ragged problem, it assumes groups of similar sizes. */
int64_t affine_estimate_tile_count(const affine_problem *problem, affine_tiling tiling);
/* The largest split-K for `tile_count` block tiles of `warp_count` warps. */
int affine_get_max_split_k(const affine_device_properties *properties, const affine_gemm *gemm, int64_t tile_count,
                           int warp_count);
/* The partials that are written or read one after another in a split-K reduction, for cost models. */
int affine_count_split_k_steps(int split_k);
/* Divides K into at most `split_k` parts, and reserves their partials. Call it after setting the tiling. */
void affine_set_split_k(affine_gemm *gemm, int split_k, affine_plan *plan);
/* The clusters of a launch that can run at once. A cluster's SMs must be in one GPC, so some SMs may stay idle. */
affine_status affine_count_clusters(affine_device_state *device, const affine_launch_config *launch,
                                    int *cluster_count);
/* Loads the kernels that affine_gemm_run launches. */
affine_status affine_gemm_load(affine_device_state *device, const affine_gemm_state *state);

/* Enqueues the GEMM, and for 3xFP16 the hi/lo split before it and the recompute kernel after it. */
affine_status affine_gemm_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands,
                              const void *params);

/* The kernels before and after a 3xFP16 GEMM. The hi/lo split needs this many bytes at gemm->row_partials_offset. */
enum { AFFINE_HI_LO_PARTIAL_BYTES = 1 << 20 };
/* Splits the inputs that are not packed. */
affine_status affine_gemm_split_hi_lo(affine_device_state *device, const affine_problem *problem,
                                      const affine_operands *operands, const affine_gemm *gemm);
/* affine_plan.pack_weight: splits a frozen w. */
affine_status affine_gemm_pack_hi_lo(affine_device_state *device, const affine_plan *plan,
                                     const affine_operands *operands);
affine_status affine_gemm_recompute(affine_device_state *device, const affine_problem *problem,
                                    const affine_operands *operands, const affine_gemm *gemm);
const void *affine_get_split_hi_lo_kernel(void);
const void *affine_get_recompute_kernel(void);

AFFINE_END_C
#endif

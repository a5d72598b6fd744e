/* Launch geometry of the skinny kernels for a problem and a GPU. block.cuh shows the partition of a block. */
#ifndef AFFINE_CUDA_SKINNY_GEOMETRY_H
#define AFFINE_CUDA_SKINNY_GEOMETRY_H

#include "cuda/runtime.h"

AFFINE_BEGIN_C

enum {
    AFFINE_SKINNY_MAX_WARPS = 8,
    AFFINE_SKINNY_LINE_BYTES = 128, /* a cache line: the split-K granularity */
    AFFINE_SKINNY_MAX_CLUSTER = 8,  /* the largest portable cluster size */
    /* Accumulators appended to each row of a partial in shared memory, to spread an mma fragment over the banks. */
    AFFINE_SKINNY_PARTIAL_PADDING = 4,
    AFFINE_SKINNY_MAX_STAGES = 4,
    AFFINE_SKINNY_STAGED_SPLIT_COLUMNS = 128, /* the split-K granularity of the staged kernels */
    AFFINE_SKINNY_STAGED_MAX_ROWS = 16, /* of x in their tile, and the fewest columns that a cluster's block owns */
};

/* One template instantiation of a skinny kernel. */
typedef struct {
    const void *function;
    int tile_m, tile_n; /* the warp tile: powers of two */
    int tile_k;         /* elements of K in one iteration of a warp's main loop */
    int blocks_per_sm;  /* that its registers allow */
} affine_skinny_instance;

/* The decisions from which the geometry follows. */
typedef struct {
    affine_skinny_instance instance;
    int warps_n, warps_k; /* powers of two */
    int split_k;
    int stage_count;   /* of each warp's pipeline in shared memory; 0 if the kernel loads to registers */
    int stage_bytes;   /* of one warp */
    bool launch_early; /* lets the next kernel launch before this one's dependency wait, instead of after it */
    /* 0 unless the kernel has staged_tile_m (block.cuh): the partials that each warp produces per row of x. */
    int term_count;
    int extra_smem_bytes; /* after the stages */
} affine_skinny_config;

/* Division by `value` as a multiply and a shift, exact for dividends below 2^31. */
typedef struct {
    unsigned value, multiplier, shift;
} affine_fast_divmod;

affine_fast_divmod affine_make_fast_divmod(int64_t value);

AFFINE_INLINE unsigned affine_fast_divide(unsigned dividend, affine_fast_divmod divisor)
{
    return (unsigned)((uint64_t)dividend * divisor.multiplier >> divisor.shift);
}

/* Precomputed on the host: for a small layer, index arithmetic before the first load is a large part of the latency. */
typedef struct {
    affine_fast_divmod split_k, tiles_m, tiles_n; /* decompose blockIdx.x, fastest first */
    unsigned line_count, longer_splits; /* cache lines of K per split; the first `longer_splits` have one more */
    int warps_k, log2_warps_k, log2_block_n, weight_rows;
    int stage_count, stage_bytes;
    unsigned prefetch_blocks, prefetch_row_bytes;
    unsigned exchange_offset; /* in shared memory, of the partials that a cluster sends its first block; 0 if none */
    bool launch_early;
    int64_t odd_row_offset, pair_stride; /* elements of w from an even row to the next row, and to the next even row */
    int tile_m;
    int term_count, log2_owners; /* see affine_skinny_config and ClusterReduction */
} affine_skinny_grid;

typedef struct {
    affine_problem problem;
    affine_operands operands;
    affine_skinny_grid grid;
    unsigned *arrival_counters;
} affine_skinny_params;

/* The start of a skinny kernel's affine_plan.state. */
typedef struct {
    affine_launch_config launch;
    affine_skinny_grid grid;
    int64_t first_gate_row_bytes; /* from the start of a dense w */
} affine_skinny_state;

/* What every skinny kernel can do. */
enum {
    AFFINE_SKINNY_CAPABILITIES = AFFINE_CAPABILITIES_FORWARD | AFFINE_CAPABILITY_SCALE |
                                 AFFINE_CAPABILITY_GATE_LAYOUTS | AFFINE_CAPABILITY_MATRIX_BIAS |
                                 AFFINE_CAPABILITY_MIXED_DTYPES | AFFINE_CAPABILITY_SHARED_X | AFFINE_CAPABILITY_RAGGED
};

/* affine_kernel.supports for what all skinny kernels require. */
bool affine_skinny_supports(const affine_problem *problem, const affine_device_properties *properties);
/* Whether the rows of x and w are 16-byte aligned and a multiple of 16 bytes long. */
bool affine_skinny_is_aligned(const affine_problem *problem);
/* Whether x cannot be multiplied as it is stored: it has a norm, or another dtype than w. */
bool affine_skinny_converts_x(const affine_problem *problem);
/* The units in which blocks split K. */
int64_t affine_skinny_count_lines(const affine_problem *problem, const affine_skinny_config *config);
/* The rows of x that a tile should have room for: m, or for a ragged problem enough for most groups. */
int64_t affine_skinny_estimate_rows(const affine_problem *problem);
/* The number of output tiles, which is the number of blocks without split-K. For a ragged problem, an upper bound. */
int64_t affine_skinny_count_tiles(const affine_problem *problem, const affine_skinny_config *config);
/* Whether the blocks that split K form a cluster. Otherwise they reduce through global memory. */
bool affine_skinny_uses_cluster(const affine_device_properties *properties, const affine_skinny_config *config);
int64_t affine_skinny_get_smem_bytes(const affine_problem *problem, const affine_device_properties *properties,
                                     const affine_skinny_config *config);

/* Fills the plan. A configuration that does not fit the problem or the GPU is AFFINE_ERROR_UNSUPPORTED. */
affine_status affine_skinny_plan(affine_device_state *device, const affine_skinny_config *config, affine_plan *plan);
affine_skinny_params affine_skinny_make_params(affine_device_state *device, const affine_plan *plan,
                                               const affine_operands *operands);
affine_status affine_skinny_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands);

AFFINE_END_C
#endif

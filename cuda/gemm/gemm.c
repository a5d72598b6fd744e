#include "cuda/gemm/gemm.h"

#include "cuda/common/split_k.h"

bool affine_gemm_supports(const affine_problem *problem)
{
    /* A 3xFP16 product has a relative error of up to 8 * 2^-24, which the f32 error bound allows only for larger K. */
    const int64_t min_k = problem->x.dtype == AFFINE_F32 ? AFFINE_HI_LO_BLOCK_K : 1;
    const int64_t max_size = INT64_C(1) << 29, weight_rows = affine_get_weight_rows(problem);
    if (problem->k < min_k || problem->k > max_size || problem->m > max_size || weight_rows > max_size ||
        problem->groups > max_size)
        return false;
    if (problem->is_ragged)
        return affine_count_row_tiles(problem, AFFINE_GUARD_ROWS) * affine_ceil_div(weight_rows, AFFINE_FRAGMENT_N) <=
               max_size;
    const int64_t blocks =
        affine_ceil_div(problem->m, AFFINE_GUARD_ROWS) * affine_ceil_div(weight_rows, AFFINE_FRAGMENT_N);
    const int64_t padded_rows = problem->m + AFFINE_GUARD_ROWS + weight_rows + AFFINE_FRAGMENT_N;
    return affine_max(blocks, padded_rows / 2) <= max_size / problem->groups;
}

affine_fused_features affine_gemm_get_fused_features(const affine_problem *problem)
{
    if (!affine_is_16_bit(problem->x.dtype))
        return (affine_fused_features){.capabilities = AFFINE_GEMM_CAPABILITIES | AFFINE_CAPABILITY_F32};
    return (affine_fused_features){AFFINE_GEMM_CAPABILITIES_16_BIT | AFFINE_CAPABILITY_TRANSPOSED_EPILOGUE, true};
}

bool affine_gemm_unfuse(const affine_problem *problem, affine_unfused *unfused)
{
    *unfused = affine_unfuse_features(problem, affine_gemm_get_fused_features(problem));
    if (affine_has_passes(unfused))
        return true;
    const bool needs_padding = affine_is_16_bit(problem->x.dtype) &&
                               !(affine_has_aligned_rows(&problem->x, 16) && affine_has_aligned_rows(&problem->w, 16));
    if (needs_padding)
        affine_pad_inputs(unfused, false);
    return needs_padding;
}

/* Adds `bytes` to `*total_bytes`, and returns the offset of the new region. */
static int64_t suballocate(size_t *total_bytes, int64_t bytes)
{
    const int64_t offset = (int64_t)*total_bytes;
    *total_bytes += (size_t)affine_round_up(bytes, AFFINE_MAX_ALIGNMENT);
    return offset;
}

static void reserve_hi_lo(affine_gemm *gemm, affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    const int64_t extent_k = 2 * affine_round_up(problem->k, AFFINE_HI_LO_BLOCK_K);
    gemm->extent_k = gemm->length_k = (int)extent_k;
    int64_t accumulator_count = problem->groups;
    for (affine_input_id input_id = 0; input_id < AFFINE_INPUT_COUNT; input_id++) {
        affine_input *input = &gemm->inputs[input_id];
        const int64_t scale_count = affine_get_scale_count(gemm, input_id), group_stride = input->extent_mn * extent_k;
        input->transposed = false;
        input->is_packed = input_id == AFFINE_INPUT_W && problem->w_frozen && !problem->w_transposed;
        input->layout = (affine_layout){extent_k, group_stride, AFFINE_MAX_ALIGNMENT, AFFINE_F16};
        size_t *total_bytes = input->is_packed ? &plan->packed_weight_bytes : &plan->workspace_bytes;
        input->hi_lo_offset =
            suballocate(total_bytes, affine_get_size_bytes(AFFINE_F16, problem->groups * group_stride));
        input->scales_offset = suballocate(total_bytes, problem->groups * scale_count * (int64_t)sizeof(affine_scale));
        accumulator_count *= scale_count;
    }
    gemm->flags_offset = suballocate(&plan->workspace_bytes, accumulator_count / 8);
    gemm->row_partials_offset = suballocate(&plan->workspace_bytes, AFFINE_HI_LO_PARTIAL_BYTES);
    plan->pack_weight = plan->packed_weight_bytes > 0 ? affine_gemm_pack_hi_lo : NULL;
}

static bool is_vector4_aligned(const affine_layout *layout)
{
    return affine_has_aligned_rows(layout, (int)affine_get_size_bytes(layout->dtype, 4));
}

static bool is_epilogue_aligned(const affine_problem *problem)
{
    affine_layout bias = problem->bias;
    bias.row_stride = 0; /* It has one row. */
    return is_vector4_aligned(&bias) && is_vector4_aligned(&problem->residual) && is_vector4_aligned(&problem->y) &&
           is_vector4_aligned(&problem->preactivation) && (!problem->gated || problem->n % 4 == 0);
}

affine_gemm affine_make_gemm(affine_plan *plan)
{
    const affine_problem *problem = &plan->problem;
    affine_gemm gemm = {
        .inputs = {{.layout = problem->x, .extent_mn = (int)problem->m, .transposed = problem->x_transposed},
                   {.layout = problem->w,
                    .extent_mn = (int)affine_get_weight_rows(problem),
                    .transposed = problem->w_transposed}},
        .extent_k = (int)problem->k,
        .fragments_n = (int)affine_ceil_div(problem->n, affine_get_fragment_columns(problem)),
        .split_k = 1,
        .length_k = (int)problem->k,
        /* Split-K would depend on m, and the partials on the number of tiles. */
        .allows_split_k = !problem->is_batch_invariant && !problem->is_ragged,
        .emulates_f32 = problem->x.dtype == AFFINE_F32,
        .aligned = is_epilogue_aligned(problem),
    };
    if (gemm.emulates_f32)
        reserve_hi_lo(&gemm, plan);
    return gemm;
}

affine_tiling affine_make_tiling(const affine_problem *problem, int rows, int fragments_n)
{
    /* One wave covers about 2048 x 2048 outputs. */
    enum { RASTER_GROUP_ROWS = 2048 };
    const int64_t tiles_m = affine_ceil_div(problem->m, rows);
    const int64_t tiles_n = affine_ceil_div(problem->n, (int64_t)fragments_n * affine_get_fragment_columns(problem));
    return (affine_tiling){.rows = (unsigned)rows,
                           .fragments_n = (unsigned)fragments_n,
                           .tiles_m = (unsigned)tiles_m,
                           .tiles_n = (unsigned)tiles_n,
                           .raster_group_m = (unsigned)affine_min(tiles_m, RASTER_GROUP_ROWS / rows),
                           .count = (unsigned)(affine_count_row_tiles(problem, rows) * tiles_n)};
}

int64_t affine_estimate_tile_count(const affine_problem *problem, affine_tiling tiling)
{
    if (!problem->is_ragged)
        return tiling.count;
    /* A group's last tile is half full on average, and at least one tile serves each group. */
    const int64_t group_count = affine_min(problem->groups, problem->m);
    return affine_max(problem->m / tiling.rows + (group_count + 1) / 2, group_count) * tiling.tiles_n;
}

/* Splits are whole cache lines of each row, which is also a whole K tile of every kernel. */
enum { SPLIT_K_GRANULARITY = 64 };

int affine_get_max_split_k(const affine_device_properties *properties, const affine_gemm *gemm, int64_t tile_count,
                           int warp_count)
{
    if (!gemm->allows_split_k)
        return 1;
    const int64_t max_blocks = affine_min(4 * properties->processor_count, AFFINE_CUDA_COUNTER_COUNT / warp_count);
    return (int)affine_max(affine_min(max_blocks / tile_count, gemm->extent_k / (2 * SPLIT_K_GRANULARITY)), 1);
}

int affine_count_split_k_steps(int split_k)
{
    int step_count = 0;
    for (int64_t remaining = split_k; remaining > 1; remaining = affine_ceil_div(remaining, AFFINE_SPLIT_K_FAN_IN))
        step_count += 1 + (int)affine_min(remaining, AFFINE_SPLIT_K_FAN_IN);
    return step_count;
}

void affine_set_split_k(affine_gemm *gemm, int split_k, affine_plan *plan)
{
    const affine_tiling *tiling = &gemm->tiling;
    gemm->length_k = (int)affine_round_up(affine_ceil_div(gemm->extent_k, split_k), SPLIT_K_GRANULARITY);
    gemm->split_k = (int)affine_ceil_div(gemm->extent_k, gemm->length_k);
    const int64_t accumulator_count = (int64_t)tiling->count * tiling->rows * tiling->fragments_n * AFFINE_FRAGMENT_N;
    if (gemm->split_k > 1)
        gemm->partials_offset =
            suballocate(&plan->workspace_bytes, affine_get_size_bytes(AFFINE_F32, gemm->split_k * accumulator_count));
}

affine_status affine_count_clusters(affine_device_state *device, const affine_launch_config *launch, int *cluster_count)
{
    cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeClusterDimension,
                                     .val.clusterDim = {launch->cluster_size, 1, 1}};
    const cudaLaunchConfig_t config = {{launch->cluster_size, 1, 1},
                                       {launch->threads, 1, 1},
                                       launch->smem_bytes,
                                       affine_get_cuda_device(device)->stream,
                                       &attribute,
                                       1};
    return affine_cuda_check(cudaOccupancyMaxActiveClusters(cluster_count, launch->function, &config),
                             "counting clusters");
}

affine_status affine_gemm_load(affine_device_state *device, const affine_gemm_state *state)
{
    if (state->gemm.emulates_f32) {
        AFFINE_TRY(affine_cuda_load_kernel(affine_get_split_hi_lo_kernel()));
        AFFINE_TRY(affine_cuda_load_kernel(affine_get_recompute_kernel()));
    }
    return affine_cuda_set_max_dynamic_smem(device, state->launch.function);
}

affine_status affine_gemm_run(affine_device_state *device, const affine_plan *plan, const affine_operands *operands,
                              const void *params)
{
    const affine_gemm_state *state = AFFINE_STATE(const affine_gemm_state, plan);
    const affine_gemm *gemm = &state->gemm;
    if (gemm->emulates_f32)
        AFFINE_TRY(affine_gemm_split_hi_lo(device, &plan->problem, operands, gemm));
    AFFINE_TRY(affine_cuda_launch(device, &state->launch, params));
    return gemm->emulates_f32 ? affine_gemm_recompute(device, &plan->problem, operands, gemm) : AFFINE_OK;
}

/* Ragged groups with many rows, in the tile kernels. */
#include "cuda/gemm_kernels.h"
#include "cuda/quantizations.h"

static test_gemm_case make_case(const affine_kernel *kernel, int64_t m, int64_t groups, const int32_t *offsets)
{
    return (test_gemm_case){m,
                            20,
                            16,
                            groups,
                            AFFINE_BF16,
                            .bias = true,
                            .residual = true,
                            .ragged = true,
                            .group_offsets = offsets,
                            .integer_inputs = true,
                            .quantization = kernel == &affine_cuda_quantized_sm90 ? test_quantizations[0]
                                                                                  : (affine_quantization){0}};
}

static const affine_kernel *get_ragged_kernel(void **state)
{
    return *state == &affine_cuda_simt ? *state : get_kernel_or_skip(state);
}

/* Groups end before, at and after a tile's end, and the first and last rows belong to none. */
static void test_groups_at_tile_edges(void **state)
{
    static const int32_t offsets[] = {2, 2, 129, 257, 257, 258, 515, 515};
    const affine_kernel *kernel = get_ragged_kernel(state);
    test_gemm_case gemm = make_case(kernel, 520, AFFINE_COUNT(offsets) - 1, offsets);
    int run_count = 0;
    for (int variant = 0; variant < kernel->variant_count; variant++) {
        gemm.gated = variant % 2;
        run_count += test_run_gemm_case(test_context, kernel, variant, &gemm);
    }
    assert_true(run_count >= 2);
}

/* A warp scans 32 groups at a time. */
static void test_many_groups_mostly_empty(void **state)
{
    int32_t offsets[101] = {0};
    for (int group = 0; group < 100; group++)
        offsets[group + 1] = offsets[group] + (group == 31 || group == 32 || group == 99 ? 20 : 0);
    const affine_kernel *kernel = get_ragged_kernel(state);
    const test_gemm_case gemm = make_case(kernel, 60, 100, offsets);
    assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm));
}

static void test_several_column_tiles(void **state)
{
    static const int32_t offsets[] = {0, 130, 130, 140};
    const affine_kernel *kernel = get_ragged_kernel(state);
    test_gemm_case gemm = make_case(kernel, 140, 3, offsets);
    gemm.n = 264;
    assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm));
}

#define FOR_RAGGED_KERNELS(test)                                                                                       \
    FOR_KERNEL(gemm_sm90, test), FOR_KERNEL(gemm_sm80, test), FOR_KERNEL(quantized_sm90, test), FOR_KERNEL(simt, test)

TEST_MAIN(FOR_RAGGED_KERNELS(test_groups_at_tile_edges), FOR_RAGGED_KERNELS(test_many_groups_mostly_empty),
          FOR_RAGGED_KERNELS(test_several_column_tiles))

/* The heuristics that select the CUDA device's default kernel.
 *
 * The thresholds come from published cuBLAS measurements and from byte and launch counts. They have not been timed with
 * these kernels; calibrate them from the autotuner's results in a gpu-check report. */
#include "cuda/cublas/fp8.h"
#include "cuda/gemm/gemm.h"
#include "cuda/kernel_table.h"
#include "cuda/skinny/geometry.h"

static int64_t get_weight_bytes(const affine_problem *problem)
{
    return affine_get_size_bytes(problem->w.dtype, affine_get_weight_rows(problem) * problem->k);
}

/* A warp spans 512 bytes of K, so a large layer with shorter rows would leave most lanes idle. */
static bool is_k_long_enough(const affine_problem *problem)
{
    return affine_get_size_bytes(problem->w.dtype, problem->k) >= 256 ||
           problem->groups * get_weight_bytes(problem) <= 256 << 10;
}

/* Each additional M tile reloads the weights, which is cheap while the total traffic is small. */
static bool is_weight_reload_cheap(const affine_problem *problem, int64_t tile_rows)
{
    return affine_ceil_div(problem->m, tile_rows) * get_weight_bytes(problem) <= (8 << 20) / problem->groups;
}

static bool is_small_n(const affine_problem *problem)
{
    return affine_get_weight_rows(problem) <= 16 && problem->k >= 1024;
}

/* One row into few outputs would leave most of an MMA tile empty, and the CUDA-core kernel splits K more finely. */
static bool should_use_skinny_mma(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    if (is_small_n(problem))
        return problem->m > 1;
    return problem->m <= 16 || (problem->m <= 64 && is_weight_reload_cheap(problem, 32));
}

static bool should_use_skinny(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    const bool aligned = affine_has_aligned_rows(&problem->w, 16) && affine_has_aligned_rows(&problem->x, 16);
    const int64_t tile_rows = problem->x.dtype == AFFINE_F32 && aligned ? 16 : 4;
    return is_k_long_enough(problem) &&
           (problem->m <= tile_rows || (problem->m <= 16 && is_weight_reload_cheap(problem, 2 * tile_rows)) ||
            (is_small_n(problem) && problem->m <= 256));
}

/* For a ragged problem, the mean over the groups. */
static int64_t get_group_rows(const affine_problem *problem)
{
    return problem->is_ragged ? affine_ceil_div(problem->m, problem->groups) : problem->m;
}

/* Each further 16 rows dequantize w again. Without wgmma, the alternative writes a 16-bit w to memory and reads it
 * back, which costs as much as several such passes. An f32 x has three terms, so its passes are slower. */
static bool should_use_skinny_quantized(const affine_problem *problem, const affine_device_properties *properties)
{
    const int64_t max_rows = problem->x.dtype == AFFINE_F32 ? 32 : properties->features & AFFINE_CUDA_SM90A ? 16 : 128;
    return get_group_rows(problem) <= max_rows;
}

/* Copying w's codes out of their tiles takes about as long as 250 rows of a 16-bit GEMM, and FP8 saves half of that
 * GEMM. */
static bool should_multiply_in_fp8(const affine_problem *problem, const affine_device_properties *properties)
{
    return problem->m >= 512 && affine_can_multiply_in_fp8(problem, properties);
}

/* A pass that dequantizes w takes about as long as 300 rows of the GEMM, which is then about a fifth faster. A ragged
 * problem stays in one launch. */
static bool should_dequantize_in_registers(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    return get_group_rows(problem) <= 1536 || problem->is_ragged;
}

static bool has_few_converted_rows(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    return affine_skinny_converts_x(problem) && get_group_rows(problem) <= 16;
}

static bool has_few_ragged_rows(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    return problem->is_ragged && get_group_rows(problem) <= 16;
}

/* Padding copies each operand once, which the faster GEMM amortizes when M, N and K are all in the hundreds. */
static bool should_pad(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    return !affine_has_all_rows_aligned(problem) && problem->m >= 256 && affine_get_weight_rows(problem) >= 256 &&
           problem->k >= 128;
}

/* Whether there is a 128 x 128 tile, or 1024 elements of a tile's K, for most SMs. */
static bool has_full_wave(const affine_problem *problem, const affine_device_properties *properties)
{
    const double units = (double)problem->groups * (double)affine_ceil_div(problem->m, 128) *
                         (double)affine_ceil_div(affine_get_weight_rows(problem), 128) *
                         (double)affine_ceil_div(problem->k, 1024);
    return problem->m > 64 && affine_get_weight_rows(problem) > 64 && 2 * units >= properties->processor_count;
}

/* The bytes per accumulator that a custom GEMM's epilogue saves over cuBLASLt's. */
static int64_t get_saved_pass_bytes(const affine_problem *problem)
{
    const affine_unfused unfused = affine_unfuse_features(problem, affine_gemm_get_fused_features(problem));
    return unfused.has_epilogue_pass ? 0 : affine_get_cublaslt_pass_bytes(problem);
}

/* Three tensor-core products beat one on CUDA cores only on the data-center GPUs. On the others, tensor cores with f32
 * accumulators have at most four times the throughput of CUDA cores. */
static bool has_fast_tensor_cores(const affine_device_properties *properties)
{
    const int capability = properties->compute_capability;
    return capability == 80 || (capability >= 90 && capability < 110);
}

/* The hi/lo split moves 8 bytes per element, or 12 if transposed, and none of a frozen w. 3xFP16 also adds two
 * launches. The GEMM amortizes that if its arithmetic intensity and total work are high enough. */
static bool amortizes_hi_lo_split(const affine_problem *problem, const affine_device_properties *properties)
{
    const double m = (double)problem->m, n = (double)affine_get_weight_rows(problem), k = (double)problem->k;
    const bool is_packed = affine_unfuse_features(problem, affine_gemm_get_fused_features(problem)).inner.w_frozen;
    const double bytes = m * (problem->x_transposed ? 12 : 8) + n * (is_packed ? 0 : problem->w_transposed ? 12 : 8);
    return has_fast_tensor_cores(properties) && k >= 128 && m > 64 && m * n >= 24 * bytes &&
           (double)problem->groups * m * n * k >= 768.0 * 768 * 768;
}

/* If TF32 is allowed, cuBLASLt's one TF32 GEMM is faster than either emulation. */
static bool should_use_3xfp16(const affine_problem *problem, const affine_device_properties *properties)
{
    return !problem->allow_tf32 && amortizes_hi_lo_split(problem, properties);
}

/* Below this much work, CUDA cores finish in about the time of a launch, and round each product exactly. */
static bool amortizes_3xtf32(const affine_problem *problem, const affine_device_properties *properties)
{
    const double multiply_adds =
        (double)problem->groups * (double)problem->m * (double)affine_get_weight_rows(problem) * (double)problem->k;
    return has_fast_tensor_cores(properties) && multiply_adds >= 1 << 24;
}

static bool should_use_3xtf32(const affine_problem *problem, const affine_device_properties *properties)
{
    return !problem->allow_tf32 && (amortizes_3xtf32(problem, properties) ||
                                    (has_fast_tensor_cores(properties) && get_saved_pass_bytes(problem) > 0));
}

/* One byte per output of unfused epilogue traffic costs about as much as 100 elements of K. mma.sync is expected to be
 * slower than cuBLASLt by 10% on GPUs with no faster instruction, 50% on Hopper, and 300% on later data-center GPUs. */
static bool should_fuse_epilogue_sm80(const affine_problem *problem, const affine_device_properties *properties)
{
    const int major = properties->compute_capability / 10;
    const int64_t k_per_byte = major == 9 ? 192 : major == 10 || major == 11 ? 32 : 768;
    /* A very small N leaves most of each tile unused, which matters once the tiles take several waves. */
    const bool wastes_tiles =
        affine_get_weight_rows(problem) < 32 && problem->m > 256 * properties->processor_count / problem->groups;
    return problem->k <= k_per_byte * get_saved_pass_bytes(problem) && !wastes_tiles;
}

static bool should_fuse_epilogue_sm90(const affine_problem *problem, const affine_device_properties *properties)
{
    return problem->k <= 768 * get_saved_pass_bytes(problem) && has_full_wave(problem, properties);
}

static bool is_ragged(const affine_problem *problem, const affine_device_properties *properties)
{
    (void)properties;
    return problem->is_ragged;
}

static const char skinny_reason[] = "small M or N: bound by reading W, in one launch";
static const char conversion_reason[] = "few rows: x is converted or normalized in the GEMM's launch";
static const char ragged_reason[] = "few rows per group: bound by reading the W of the groups that have rows";
static const char emulation_reason[] = "3xFP16 on tensor cores is faster than f32 on CUDA cores";
static const char epilogue_reason[] = "cuBLASLt would need a separate epilogue kernel";
static const char no_tf32_reason[] = "there is no custom TF32 kernel, and this is the fastest for f32";

/* The entries after cuBLASLt's apply when it is missing, excluded by the backend, or does not support the problem. */
const affine_heuristic affine_cuda_heuristics[] = {
    {&affine_cuda_skinny_quantized, should_use_skinny_quantized, "few rows: bound by reading the quantized W"},
    {&affine_cuda_cublaslt, should_multiply_in_fp8, "x may be quantized, and FP8 tensor cores are twice as fast"},
    {&affine_cuda_quantized_sm90, should_dequantize_in_registers,
     "W is dequantized in registers, in the GEMM's launch"},
    {&affine_cuda_skinny_mixed, has_few_converted_rows, conversion_reason},
    {&affine_cuda_skinny, has_few_converted_rows, conversion_reason},
    {&affine_cuda_skinny_mma, has_few_ragged_rows, ragged_reason},
    {&affine_cuda_skinny, has_few_ragged_rows, ragged_reason},
    {&affine_cuda_skinny_mma, should_use_skinny_mma, skinny_reason},
    {&affine_cuda_skinny, should_use_skinny, skinny_reason},
    {&affine_cuda_gemm_sm90, is_ragged, "a persistent kernel visits only the tiles that have rows"},
    {&affine_cuda_f32_sm90, should_use_3xfp16, emulation_reason},
    {&affine_cuda_f32_sm80, should_use_3xfp16, emulation_reason},
    {&affine_cuda_f32_tf32x3, should_use_3xtf32, "3xTF32 runs f32 and its epilogue on tensor cores, in one launch"},
    {&affine_cuda_gemm_sm90, should_fuse_epilogue_sm90, epilogue_reason},
    {&affine_cuda_gemm_sm80, should_fuse_epilogue_sm80, epilogue_reason},
    {&affine_cuda_cublaslt_padded, should_pad, "unaligned rows would make cuBLASLt select slow kernels"},
    {&affine_cuda_cublaslt, NULL, "no custom kernel is expected to beat cuBLASLt here"},
    {&affine_cuda_gemm_sm90, has_full_wave, "16-bit dtypes run on tensor cores, and there is work for most SMs"},
    {&affine_cuda_gemm_sm80, NULL, "16-bit dtypes run on tensor cores"},
    {&affine_cuda_f32_sm90, amortizes_hi_lo_split, no_tf32_reason},
    {&affine_cuda_f32_sm80, amortizes_hi_lo_split, no_tf32_reason},
    {&affine_cuda_f32_tf32x3, amortizes_3xtf32, no_tf32_reason},
    {&affine_cuda_simt, NULL, "it runs on every GPU, in every dtype and layout"},
    {0},
};

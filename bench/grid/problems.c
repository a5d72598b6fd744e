#include "grid/problems.h"

#include <stdio.h>

/* Each entry stands for every combination of its three lists. The lists straddle the thresholds of the heuristics. */
static const struct {
    const char *row_counts, *layers, *modifiers;
} default_grid[] = {
    /* 16-bit, from GEMV to large GEMM */
    {"1 8 16 32 64 128 256", "768x768 1024x4096 4096x4096 4096x14336", "bf16"},
    {"1 16 64 256", "14336x4096", "bf16"},
    {"1024 8192", "768x768 4096x4096", "bf16"},
    /* f32, and the onset of 3xFP16 */
    {"1 4 8 16 32 64 128 256 1024", "256x256 768x3072 4096x4096", "f32"},
    {"32 128 512", "784x128 1024x1024 768x3072", "relu"},
    {"512 1024 2048 4096", "1024x1024", "f32"},
    {"4096", "4096x4096", "f32"},
    {"8192", "64x1024 128x1024 256x1024 1024x128", "f32"},
    /* Epilogues */
    {"32 128 512 2048 8192", "768x3072 4096x4096", "bf16,gelu bf16,relu"},
    {"1 16 64 256 2048", "1024x2816 4096x14336", "bf16,silu,gated,nobias"},
    {"4096", "128x2048 256x2048 1024x2048 2048x2048 8192x2048", "bf16,silu"},
    {"128 4096", "1024x1024", "bf16,residual f16,gelu_tanh"},
    /* Few outputs */
    {"1 16 64 256 4096", "3072x10 16384x16", "f32 bf16"},
    {"1", "196608x10", "f32 bf16"},
    {"64 1024", "4096x64", "bf16"},
    /* Short K */
    {"1 16 256 8192", "64x64 64x4096", "f16,relu f32"},
    {"65536", "64x64 64x16", "f16,relu"},
    /* Unaligned rows */
    {"1 16 128 1024 4096", "588x1024 1023x1025", "bf16"},
    {"8 1024", "768x50257", "f16"},
    {"8 2048", "1023x1025", "f32"},
    /* Backward */
    {"8 128 4096", "768x3072 4096x4096", "f32,backward bf16,backward"},
    {"65536", "64x64", "f16,backward"},
    {"128", "784x128", "f32,backward"},
    {"2048", "1023x1025", "bf16,backward"},
    /* Quantized weights */
    {"1 8 16 32 64 128 256 512 1024", "4096x4096 4096x14336", "bf16,int4"},
    {"1 16 32 128 512", "4096x14336", "bf16,fp8"},
    {"1 16", "14336x4096", "bf16,int4 f16,int8 bf16,q4_k bf16,q6_k"},
    /* Groups and f64 */
    {"1 64 512", "256x256", "bf16,groups=32 relu,groups=16"},
    {"1 8 64 1024", "1024x1024", "f64"},
};

affine_status bench_add_grid_case(bench_grid *grid, const char *text)
{
    bench_case spec;
    AFFINE_TRY(bench_parse_case(text, &spec));
    if ((spec.kind != BENCH_FORWARD && spec.kind != BENCH_BACKWARD) || spec.interleaved || spec.expert_count > 0 ||
        spec.stored_bytes > 0)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT,
                           "\"%s\": the grid has no chains, training, interleaving, experts or stored weights", text);
    for (int output = BENCH_Y; output <= BENCH_GRAD_WEIGHT; output++) {
        if (spec.tensors[output].rows == 0)
            continue;
        if (grid->count == BENCH_MAX_GRID_PROBLEMS)
            return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "a grid has at most %d problems", BENCH_MAX_GRID_PROBLEMS);
        grid->problems[grid->count++] = (struct bench_grid_problem){bench_format_case(&spec), output};
    }
    return AFFINE_OK;
}

affine_status bench_add_default_grid(bench_grid *grid)
{
    for (size_t i = 0; i < AFFINE_COUNT(default_grid); i++) {
        bench_list_item modifiers, layer, rows;
        for (const char *m = default_grid[i].modifiers; bench_read_list_item(&m, modifiers);) {
            for (const char *l = default_grid[i].layers; bench_read_list_item(&l, layer);) {
                for (const char *r = default_grid[i].row_counts; bench_read_list_item(&r, rows);) {
                    bench_case_text combined;
                    snprintf(combined.text, sizeof combined.text, "%sx%s,%s", rows, layer, modifiers);
                    AFFINE_TRY(bench_add_grid_case(grid, combined.text));
                }
            }
        }
    }
    return AFFINE_OK;
}

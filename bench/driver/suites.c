#include "driver/suites.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

/* A decode suite, and its twin with an unrelated kernel between the calls. */
#define DECODE_SUITES(name, description, target, cases, modifiers)                                                     \
    {name, description, target, cases, "cublaslt", BENCH_GRAPH, modifiers},                                            \
    {                                                                                                                  \
        name "-interleaved", description ", between other kernels", target, cases, "cublaslt", BENCH_GRAPH,            \
            modifiers ",interleaved"                                                                                   \
    }
#define GPU_SUITE(name, description, target, cases)                                                                    \
    {                                                                                                                  \
        name, description, target, cases, "cublaslt", BENCH_GRAPH, ""                                                  \
    }
#define CPU_SUITE(name, description, target, cases)                                                                    \
    {                                                                                                                  \
        name, description, target, cases, NULL, BENCH_PLAIN, ""                                                        \
    }

/* The linear layers of one decoding step: QKV, the attention output, gate and up, down, and the head. */
#define LLAMA_1B_STEP                                                                                                  \
    "1x2048x3072,repeat=16 1x2048x2048,residual,repeat=16 1x2048x8192,silu,gated,repeat=16 "                           \
    "1x8192x2048,residual,repeat=16 1x2048x128256,repeat=1"
#define LLAMA_8B_STEP                                                                                                  \
    "1x4096x6144,repeat=32 1x4096x4096,residual,repeat=32 1x4096x14336,silu,gated,repeat=32 "                          \
    "1x14336x4096,residual,repeat=32 1x4096x128256,repeat=1"
/* One of each of the GGUF types that the targets name. */
#define GGUF_TYPES(shape) shape ",q8_0 " shape ",q4_0 " shape ",q4_k " shape ",q6_k "
#define QUANTIZED_GPU_SUITE(name, description, target, cases, modifiers)                                               \
    {                                                                                                                  \
        name, description, target, cases, "cublaslt", BENCH_GRAPH, ",bf16,nobias" modifiers                            \
    }

static const char parity_target[] = "no case under 0.98x cublaslt";
static const char decode_target[] = "1.15x cublaslt, and 92% of the read bandwidth on the largest";
static const char decode_cases[] = "1x4096x4096,bf16 8x4096x14336,bf16 16x14336x4096,bf16 "
                                   "1x4096x14336,bf16,silu,gated,nobias 4x4096x4096 1x8192x28672,bf16";

/* clang-format off */
const bench_suite bench_suites[] = {
    GPU_SUITE("gpu-f32", "f32 at full accuracy, from 4096 cubed", "3x cublaslt", "4096x4096x4096 8192x4096x8192"),
    GPU_SUITE("gpu-backward-f32", "all three gradients of large f32 layers", "2.5x cublaslt",
     "4096x4096x4096,backward 8192x1024x4096,gelu,backward"),
    GPU_SUITE("gpu-few-outputs", "few outputs from many inputs", "2x cublaslt",
     "1x196608x10 1x196608x10,bf16 1x49152x10 4x65536x16,f16 64x3072x10"),
    DECODE_SUITES("gpu-small", "1 to 16 rows, weights under 10 MB", "2x cublaslt",
     "1x768x768 8x512x1024 16x768x768 1x1024x1024,bf16 4x384x1536,bf16 16x1024x1024,f16 2x256x256,f16 "
     "1x2048x2048,bf16 8x768x3072,bf16 4x512x512,f64", ""),
    DECODE_SUITES("gpu-decode", "1 to 16 rows, larger weights", decode_target, decode_cases, ""),
    DECODE_SUITES("gpu-decode-frozen", "1 to 16 rows, larger frozen weights", decode_target, decode_cases, ",frozen"),
    GPU_SUITE("gpu-unaligned", "16-bit, with in or out not a multiple of 8", "2x cublaslt",
     "4096x588x1024,bf16 1024x768x50257,f16 2048x1023x1025,bf16"),
    GPU_SUITE("gpu-epilogues", "erf GELU, SiLU or a gate, with K up to 1024", "1.3x cublaslt",
     "8192x768x3072,bf16,gelu 16384x384x1536,f16,gelu 4096x1024x4096,bf16,silu 4096x1024x2816,bf16,silu,gated"),
    GPU_SUITE("gpu-chains", "four 64-wide layers", "3x cublaslt",
     "1x64x64x64x64x64,f16,relu 256x64x64x64x64x64,f16,relu 1000000x64x64x64x64x64,f16,relu"),
    {"gpu-train", "a training step of four 64-wide layers", "3x pytorch in a CUDA graph",
     "256x64x64x64x64x64,f16,relu,train 65536x64x64x64x64x64,f16,relu,train", "pytorch", BENCH_GRAPH, ""},
    {"gpu-train-f32", "a training step of a 784-128-10 network", "none",
     "128x784x128x10,relu,train", "pytorch", BENCH_GRAPH, ""},
    GPU_SUITE("gpu-others", "other forward calls", parity_target,
     "32x4096x4096,bf16 64x4096x4096,bf16 256x4096x4096,bf16 4096x4096x4096,bf16 512x768x3072,f16,relu "
     "8192x1024x1024,bf16,residual 4096x768x3072,bf16,gelu_tanh 2048x4096x14336,bf16,silu,gated,nobias "
     "65536x64x64,f16,relu 128x768x3072 128x768x3072,relu 512x512x512 2048x2048x2048 1024x1024x1024,f64"),
    GPU_SUITE("gpu-backward", "all three gradients of other layers", parity_target,
     "4096x4096x4096,bf16,backward 4096x768x3072,bf16,gelu,backward 65536x64x64,f16,relu,backward "
     "128x784x128,relu,backward 8x4096x4096,bf16,backward"),
    GPU_SUITE("gpu-groups", "many layers in one call", parity_target,
     "1x256x256,bf16,groups=64 512x128x128,bf16,groups=32 64x256x256,relu,groups=16 "
     "512x128x128,bf16,groups=32,backward"),
    QUANTIZED_GPU_SUITE("gpu-int4-small", "4-bit weights of 4096 x 4096, 1 to 16 rows", "2.7x cublaslt in bf16",
     "1x4096x4096 4x4096x4096 16x4096x4096", ",int4"),
    QUANTIZED_GPU_SUITE("gpu-int4-large", "larger 4-bit weights, 1 to 16 rows", "3.4x cublaslt in bf16 at 16384 x 16384",
     "1x16384x16384 16x16384x16384 8x14336x4096 1x8192x28672", ",int4"),
    QUANTIZED_GPU_SUITE("gpu-int4-64", "4-bit weights, 64 rows", "2x cublaslt in bf16",
     "64x4096x4096 64x4096x14336 64x8192x28672", ",int4"),
    QUANTIZED_GPU_SUITE("gpu-int4-prefill", "4-bit weights, 256 rows and more", "0.9x cublaslt in bf16",
     "256x4096x14336 512x8192x8192 4096x4096x14336", ",int4"),
    QUANTIZED_GPU_SUITE("gpu-8-bit", "8-bit weights, 1 to 16 rows", "1.85x cublaslt in bf16",
     "1x4096x14336,int8 16x14336x4096,int8 1x8192x8192,fp8 16x4096x14336,fp8", ""),
    QUANTIZED_GPU_SUITE("gpu-fp8-activations", "FP8 x FP8", "none",
     "512x4096x14336 4096x4096x14336", ",fp8,quantize_activations"),
    QUANTIZED_GPU_SUITE("gpu-gguf", "GGUF's types, one row", "none", GGUF_TYPES("1x4096x14336"), ""),
    QUANTIZED_GPU_SUITE("gpu-step-1b", "a 1B model's decoding step, frozen", "none", LLAMA_1B_STEP, ",frozen"),
    QUANTIZED_GPU_SUITE("gpu-step-8b", "an 8B model's decoding step, frozen", "none", LLAMA_8B_STEP, ",frozen"),
    QUANTIZED_GPU_SUITE("gpu-step-8b-int4", "an 8B model's decoding step in 4 bits", "none", LLAMA_8B_STEP, ",int4"),
    GPU_SUITE("gpu-batch-invariant", "the cost of batch invariance", "none",
     "1x4096x4096,bf16,batch_invariant 64x4096x4096,bf16,batch_invariant 4096x4096x4096,bf16,batch_invariant"),
    {"gpu-experts", "1 to 64 tokens for 8 of 128 experts, and for 2 of 8", "1.3x pytorch's _grouped_mm",
     "8x2048x1536,experts=128 128x2048x1536,experts=128 512x768x2048,experts=128 2x4096x14336,experts=8 "
     "128x14336x4096,experts=8", "pytorch", BENCH_GRAPH, ",bf16,nobias"},
    {"gpu-experts-prefill", "more tokens for the same experts", "0.95x pytorch's _grouped_mm",
     "16384x2048x1536,experts=128 4096x4096x14336,experts=8", "pytorch", BENCH_GRAPH, ",bf16,nobias"},
    {"gpu-host", "the host's time for a warm call", "3x pytorch, and within 1 us of a bare launch",
     "2x9x3 1x64x64,bf16,relu", "pytorch", BENCH_HOST, ""},

    CPU_SUITE("cpu-f32", "f32 layers with ReLU",
     "2x pytorch; 1.2x the best library and no case under 0.9x; 85% of the roofline over 100 us",
     "1x196608x10,relu 64x3072x10,relu 1x768x3072,relu 4x768x3072,relu 16x768x3072,relu 128x768x3072,relu "
     "1x4096x4096,relu 8x4096x4096,relu 1024x1024x1024,relu 4096x64x64,relu"),
    CPU_SUITE("cpu-f32-more", "a second list of f32 shapes", "as for cpu-f32",
     "1x384x1536,relu 2x2048x2048,relu 3x1000x1000,relu 7x5120x1280,relu 12x1536x384,relu 32x1024x4096,relu "
     "50x588x1023,relu 197x768x768,relu 256x784x128,relu 512x2048x512,relu 2000x300x7,relu 10000x32x256,relu"),
    CPU_SUITE("cpu-random", "random f32 shapes, on which no heuristic was tuned", "as for cpu-f32",
     "1024x2560x32,relu 64x5536x469,relu 23x512x480,relu 32x3936x338,relu 5x4096x1024,relu 96x1224x512,relu "
     "2048x128x94,relu 64x4096x145,relu 896x2048x64,relu 256x224x1024,relu 1024x512x150,relu 512x388x305,relu "
     "1x4192x984,relu 32x728x1056,relu 2x7264x512,relu 192x8192x20,relu 15x128x8192,relu 32x256x2362,relu "
     "2x2048x128,relu 2048x64x17,relu"),
    {"cpu-frozen", "frozen f32 layers of random shapes, on which no heuristic was tuned",
     "1.2x the best library and no case under 0.9x",
     "274x1650x109,relu 84x160x235,relu 12x124x386,relu 336x2954x145,relu 3x2496x1408,relu 42x5688x384,relu "
     "249x704x64,relu 4x5241x96,relu 88x320x59,relu 116x92x2672,relu 6x4480x31,relu 6x192x3889,relu "
     "493x137x64,relu 109x2368x32,relu 31x2632x1617,relu 86x448x397,relu 7x1216x224,relu 446x2016x96,relu "
     "53x609x128,relu 84x96x224,relu 2x3168x157,relu 186x105x108,relu 89x96x94,relu 34x2496x192,relu",
     NULL, BENCH_PLAIN, ",frozen"},
    CPU_SUITE("cpu-16-bit", "bf16 and f16 layers with ReLU", "3x pytorch on AVX2",
     "1x196608x10,bf16,relu 64x3072x10,bf16,relu 1x768x3072,bf16,relu 4x768x3072,bf16,relu 16x768x3072,bf16,relu "
     "128x768x3072,bf16,relu 8x4096x4096,bf16,relu 1024x1024x1024,bf16,relu 4096x64x64,bf16,relu "
     "1x768x3072,f16,relu 16x768x3072,f16,relu 128x768x3072,f16,relu"),
    CPU_SUITE("cpu-decode", "1 to 4 rows, weights that do not fit in cache", "16 bits at 1.7x its own f32",
     "1x4096x14336 1x4096x14336,bf16 1x4096x14336,f16 4x4096x14336 4x4096x14336,bf16 4x4096x14336,f16"),
    {"cpu-quantized", "GGUF's types with floating-point x", "level with ggml",
     GGUF_TYPES("1x2048x5632") GGUF_TYPES("16x2048x5632") GGUF_TYPES("256x2048x5632"), NULL, BENCH_PLAIN, ",nobias"},
    {"cpu-int8-activations", "GGUF's types with int8 x", "2x ggml, and no case under 1.2x",
     GGUF_TYPES("1x2048x5632") GGUF_TYPES("4x2048x5632") GGUF_TYPES("16x2048x5632") GGUF_TYPES("64x2048x5632")
     GGUF_TYPES("512x2048x5632"), NULL, BENCH_PLAIN, ",nobias,quantize_activations"},
    {"cpu-step-1b", "a 1B model's decoding step in Q4_K", "none",
     LLAMA_1B_STEP, NULL, BENCH_PLAIN, ",bf16,nobias,q4_k,quantize_activations"},
    {"cpu-step-8b", "an 8B model's decoding step in Q4_K", "none",
     LLAMA_8B_STEP, NULL, BENCH_PLAIN, ",bf16,nobias,q4_k,quantize_activations"},
    CPU_SUITE("cpu-tiny", "Linear(9, 3) on two rows", "under 0.25 us", "2x9x3"),
    CPU_SUITE("cpu-f64", "f64 layers", "no case under 0.9x pytorch",
     "1x768x3072,f64 16x768x3072,f64 512x512x512,f64 4096x64x64,f64"),
    CPU_SUITE("cpu-backward", "all three gradients", "no case under 0.9x pytorch",
     "8x768x3072,backward 128x768x3072,gelu,backward 512x1024x1024,backward 16384x64x64,relu,backward "
     "128x784x128,relu,backward 128x768x768,bf16,backward"),
    CPU_SUITE("cpu-groups", "many layers in one call", "no case under 0.9x pytorch",
     "1x256x256,groups=64 128x64x64,groups=12 32x256x256,relu,groups=16 128x64x64,groups=12,backward"),
    CPU_SUITE("cpu-gates", "gated layers", "no case under 0.9x pytorch",
     "1x1024x2816,silu,gated 16x1024x2816,silu,gated 256x512x1376,gelu,gated"),
    CPU_SUITE("cpu-activations", "transcendental activations", "no case under 0.9x pytorch",
     "4096x64x256,sigmoid 4096x64x256,tanh 4096x64x256,gelu 4096x64x256,gelu_tanh 4096x64x256,silu 128x384x1536,gelu"),
    CPU_SUITE("cpu-chains", "four layers, 64 wide", "none",
     "1x64x64x64x64x64,relu 256x64x64x64x64x64,relu 100000x64x64x64x64x64,relu"),
    CPU_SUITE("cpu-train", "a training step of a 784-128-10 network", "2x pytorch",
     "64x784x128x10,relu,train 128x784x128x10,relu,train"),
    {0},
};
/* clang-format on */

affine_status bench_add_case(json_t *cases, const char *suite, const char *text, const char *modifiers)
{
    char full_text[sizeof(bench_case_text) + 1];
    snprintf(full_text, sizeof full_text, "%s%s%s", text, modifiers[0] ? "," : "", modifiers);
    bench_case spec;
    AFFINE_TRY(bench_parse_case(full_text, &spec));
    const bench_case_text formatted = bench_format_case(&spec);
    json_array_append_new(cases, json_pack("{ssss}", "suite", suite, "case", formatted.text));
    return AFFINE_OK;
}

affine_status bench_add_suites(json_t *cases, const char *pattern, const char *modifiers)
{
    const size_t before = json_array_size(cases);
    for (const bench_suite *suite = bench_suites; suite->name; suite++) {
        bench_list_item text;
        char suite_case[sizeof(bench_case_text)];
        for (const char *list = suite->cases;
             fnmatch(pattern, suite->name, 0) == 0 && bench_read_list_item(&list, text);) {
            snprintf(suite_case, sizeof suite_case, "%s%s", text, suite->modifiers);
            AFFINE_TRY(bench_add_case(cases, suite->name, suite_case, modifiers));
        }
    }
    if (json_array_size(cases) == before)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "no suite is named \"%s\": --list shows them", pattern);
    return AFFINE_OK;
}

#include "driver/options.h"

#include "driver/measure.h"

#include <err.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: affine-bench [OPTION]... [SUITE | CASE]...\n"
    "\n"
    "Checks and times affine beside its peers. With no suite, case or checkpoint, runs all the device's suites.\n"
    "A SUITE may have * and ?. A CASE is ROWSxINxOUT, with more OUTs for a chain, then any of these after commas:\n"
    "  f32 f16 bf16 f64   relu sigmoid tanh gelu gelu_tanh silu   nobias gated residual groups=N   backward train\n"
    "  frozen interleaved batch_invariant experts=N repeat=N\n"
    "  int4 int8 fp8 q8_0 q4_0 q5_0 q4_k q5_k q6_k   quantize_activations\n"
    "\n"
    "  --list               show the suites, their targets and their cases\n"
    "  --with WORDS         add these to every case, as in --with bf16,backward\n"
    "  --checkpoint PATH    a case for each shape of linear layer in a model, dense or quantized\n"
    "  --rows N,...         the rows for a checkpoint's layers (1,16,512)\n"
    "  --transposed         the checkpoint's weights are [in, out], as GPT-2's are\n"
    "  --device cpu|cuda    (that of the first suite or of the kernel; else the GPU if there is one)\n"
    "  --contenders A,...   from affine, tuned and custom, each with an optional :KERNEL; cublaslt; onednn, openblas,\n"
    "                       mkl, ggml; pytorch, pytorch:compile, pytorch:quantized\n"
    "                       (affine, tuned and the device's libraries)\n"
    "  --pytorch            add pytorch, and on a GPU pytorch:compile, from the python3 on the PATH\n"
    "  --kernel NAME        force a kernel (AFFINE_KERNEL). cpu.avx2 limits the peers to AVX2 as well\n"
    "  --threads N          for every contender (OMP_NUM_THREADS, or one for each core that may be used)\n"
    "  --cache cold|warm    cold rotates through enough copies of the tensors to overflow it (cold on a GPU)\n"
    "  --rounds N           of timing (7)\n"
    "  --json FILE          keep every figure and tuner trial there, case by case; affine-bench-plot draws it\n"
    "  --timeout SECONDS    after which an unresponsive contender counts as hung (120)\n"
    "  --time-limit SECONDS after which no more cases are started\n"
    "  --quick              one call a round and tiny ceilings: verifies the results, but measures nothing\n"
    "\n"
    "The exit status is 1 if anything failed or produced a wrong result.\n";

static int parse_integer(const char *name, int max_value)
{
    char *end;
    const long value = strtol(optarg, &end, 10);
    if (*end || value < 1 || value > max_value)
        errx(2, "--%s is \"%s\" but must be an integer from 1 to %d", name, optarg, max_value);
    return (int)value;
}

static const char *parse_choice(const char *name, const char *first, const char *second)
{
    if (strcmp(optarg, first) != 0 && strcmp(optarg, second) != 0)
        errx(2, "--%s is \"%s\" but must be %s or %s", name, optarg, first, second);
    return optarg;
}

static void list_suites(void)
{
    for (const bench_suite *suite = bench_suites; suite->name; suite++) {
        printf("%s: %s\n  target: %s\n  cases: %s\n", suite->name, suite->description, suite->target, suite->cases);
        if (suite->modifiers[0])
            printf("  with: %s\n", suite->modifiers + 1);
        if (suite->baseline)
            printf("  baseline: %s %s\n", suite->baseline, bench_mode_names[suite->mode]);
    }
}

static void apply_option(bench_options *options, int letter, const char *name)
{
    enum { MAX_THREADS = 4096, MAX_SECONDS = 1000000 };
    switch (letter) {
    /* clang-format off */
    case 'h': fputs(usage, stdout); exit(0);
    case 'l': list_suites(); exit(0);
    case 'w': options->modifiers = optarg; break;
    case 'm': options->checkpoint = optarg; break;
    case 'r': options->rows = optarg; break;
    case 'T': options->transposed = true; break;
    case 'd': options->device = parse_choice(name, "cpu", "cuda"); break;
    case 'c': options->contenders = optarg; break;
    case 'p': options->pytorch = true; break;
    case 'k': options->kernel = optarg; break;
    case 't': options->threads = parse_integer(name, MAX_THREADS); break;
    case 'C': options->cache = parse_choice(name, "cold", "warm"); break;
    case 'R': options->rounds = parse_integer(name, BENCH_MAX_ROUNDS); break;
    case 'j': options->json = optarg; break;
    case 'o': options->timeout = parse_integer(name, MAX_SECONDS); break;
    case 'L': options->time_limit = parse_integer(name, MAX_SECONDS); break;
    case 'q': options->quick = true; break;
    default: errx(2, "--help shows the options");
        /* clang-format on */
    }
}

bench_options bench_read_options(int argc, char **argv)
{
    static const struct option long_options[] = {
        {"help", no_argument, NULL, 'h'},          {"list", no_argument, NULL, 'l'},
        {"with", required_argument, NULL, 'w'},    {"checkpoint", required_argument, NULL, 'm'},
        {"rows", required_argument, NULL, 'r'},    {"transposed", no_argument, NULL, 'T'},
        {"device", required_argument, NULL, 'd'},  {"contenders", required_argument, NULL, 'c'},
        {"pytorch", no_argument, NULL, 'p'},       {"kernel", required_argument, NULL, 'k'},
        {"threads", required_argument, NULL, 't'}, {"cache", required_argument, NULL, 'C'},
        {"rounds", required_argument, NULL, 'R'},  {"json", required_argument, NULL, 'j'},
        {"timeout", required_argument, NULL, 'o'}, {"time-limit", required_argument, NULL, 'L'},
        {"quick", no_argument, NULL, 'q'},         {0},
    };
    bench_options options = {.kernel = getenv("AFFINE_KERNEL"), .modifiers = "", .rows = "1,16,512", .timeout = 120};
    for (int letter, index = 0; (letter = getopt_long(argc, argv, "h", long_options, &index)) != -1;)
        apply_option(&options, letter, long_options[index].name);
    options.names = argv + optind;
    return options;
}

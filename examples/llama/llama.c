/* Greedy decoding with a Llama-style model, dense or quantized, on the GPU if there is one:
 *
 *     hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smollm2
 *     example_llama smollm2 504 3575 282 4649 314
 *
 * affine runs the linear layers and the norms. Attention, RoPE and sampling are this example's. */
#include "../check.h"
#include "model.h"

#include <err.h>
#include <getopt.h>
#include <string.h>
#include <time.h>

static const char usage[] = "usage: example_llama [OPTION]... MODEL [TOKEN_ID]...\n"
                            "  MODEL                     a Hugging Face directory, or a GGUF file or its directory\n"
                            "  --count N                 of tokens to generate (64)\n"
                            "  --cpu                     even if there is a GPU\n"
                            "  --threads N               on the CPU (one per core)\n"
                            "  --quantize int8|int4|fp8  the dense layers, after loading them\n"
                            "  --quantize-activations    faster and less accurate, for quantized layers\n"
                            "  --logits FILE             write every position's logits there, as f32\n";

static llama_model model;
static affine_context_options context_options;
static int generated_count = 64;
static FILE *logits_file;

static int parse_integer(const char *text, long min_value)
{
    char *end;
    const long value = strtol(text, &end, 10);
    if (end == text || *end || value < min_value || value > 10000000)
        errx(2, "\"%s\" is not an integer from %ld to 10000000", text, min_value);
    return (int)value;
}

static affine_weight_format parse_format(const char *text)
{
    static const char *const names[] = {
        [AFFINE_WEIGHT_INT8] = "int8", [AFFINE_WEIGHT_INT4] = "int4", [AFFINE_WEIGHT_FP8] = "fp8"};
    for (size_t format = 0; format < sizeof names / sizeof *names; format++)
        if (names[format] && strcmp(text, names[format]) == 0)
            return (affine_weight_format)format;
    errx(2, "--quantize is \"%s\" but must be int8, int4 or fp8", text);
}

static void read_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"count", required_argument, NULL, 'n'},
        {"cpu", no_argument, NULL, 'c'},
        {"threads", required_argument, NULL, 't'},
        {"quantize", required_argument, NULL, 'q'},
        {"logits", required_argument, NULL, 'l'},
        {"quantize-activations", no_argument, NULL, 'a'},
        {0},
    };
    int letter;
    while ((letter = getopt_long(argc, argv, "", options, NULL)) != -1 && letter != '?') {
        switch (letter) {
        /* clang-format off */
        case 'n': generated_count = parse_integer(optarg, 1); break;
        case 'c': context_options.device = AFFINE_DEVICE_CPU; break;
        case 't': context_options.threads = parse_integer(optarg, 1); break;
        case 'q': model.format = parse_format(optarg); break;
        case 'a': context_options.quantize_activations = true; break;
            /* clang-format on */
        default:
            if (!(logits_file = fopen(optarg, "wb")))
                err(1, "cannot create %s", optarg);
        }
    }
    if (letter == '?' || optind == argc) {
        fputs(usage, stderr);
        exit(2);
    }
}

static void open_device(void)
{
    check(affine_context_create(&context_options, &model.context));
    check(affine_context_create(&(affine_context_options){AFFINE_DEVICE_CPU, .threads = context_options.threads},
                                &model.host));
    model.device = &llama_cpu;
#if AFFINE_WITH_CUDA
    if (affine_context_device(model.context) == AFFINE_DEVICE_CUDA)
        model.device = &llama_gpu;
#endif
    check(affine_context_set_stream(model.context, model.device->create_stream()));
}

static int predict_token(int token, int position)
{
    decode_token(&model, token, position);
    const float *logits = model.host_logits.data;
    const int vocabulary_size = (int)model.host_logits.shape[1];
    if (logits_file &&
        (fwrite(logits, sizeof *logits * (size_t)vocabulary_size, 1, logits_file) != 1 || fflush(logits_file) != 0))
        err(1, "cannot write the logits");
    int best = 0;
    float max_logit = logits[0];
    for (int i = 1; i < vocabulary_size; i++)
        if (logits[i] > max_logit)
            max_logit = logits[best = i];
    return best;
}

static double get_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv)
{
    read_options(argc, argv);
    char **prompt = argv + optind + 1;
    const int prompt_length = prompt[0] ? argc - optind - 1 : 1;
    model.max_length = prompt_length + generated_count;
    open_device();
    load_model(&model, argv[optind]);

    int position = 0, token;
    do /* Without a prompt, the first token is 1. */
        token = predict_token(prompt[0] ? parse_integer(prompt[position], 0) : 1, position);
    while (++position < prompt_length);
    const double start = get_seconds();
    for (; position < model.max_length; position++) {
        printf("%d ", token);
        token = predict_token(token, position);
    }
    printf("\n%.1f tokens per second on the %s\n", generated_count / (get_seconds() - start),
           model.device == &llama_cpu ? "CPU" : "GPU");
    return 0;
}

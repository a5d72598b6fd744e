/* Fuzzes the tuning file. For any contents, context creation succeeds and the output is correct. */
#include "checkpoint/fuzz/fuzz.h"

enum { ROW_COUNT = 3, IN_FEATURES = 8, OUT_FEATURES = 4 };

static affine_context *open_and_run(const char *path)
{
    float x[ROW_COUNT * IN_FEATURES], weight[OUT_FEATURES * IN_FEATURES], y[ROW_COUNT * OUT_FEATURES] = {0};
    for (int i = 0; i < ROW_COUNT * IN_FEATURES; i++)
        x[i] = (float)(i % IN_FEATURES);
    for (int i = 0; i < OUT_FEATURES * IN_FEATURES; i++)
        weight[i] = 2;
    const affine_forward_args args = {
        .x = &(affine_tensor){.data = x, .rank = 2, .shape = {ROW_COUNT, IN_FEATURES}},
        .weight = &(affine_tensor){.data = weight, .rank = 2, .shape = {OUT_FEATURES, IN_FEATURES}},
        .y = &(affine_tensor){.data = y, .rank = 2, .shape = {ROW_COUNT, OUT_FEATURES}},
    };
    affine_context *context;
    const affine_context_options options = {.device = AFFINE_DEVICE_CPU, .threads = 1, .tuning_file = path};
    FUZZ_CHECK(affine_context_create(&options, &context) == AFFINE_OK);
    FUZZ_CHECK(affine_forward(context, &args) == AFFINE_OK);
    for (int i = 0; i < ROW_COUNT * OUT_FEATURES; i++)
        FUZZ_CHECK(y[i] == IN_FEATURES * (IN_FEATURES - 1));
    return context;
}

void fuzz_prepare(void)
{
    const affine_path path = fuzz_make_path("tuned");
    affine_context *context = open_and_run(path.text);
    FUZZ_CHECK(affine_context_tune(context, NULL) == AFFINE_OK);
    affine_context_destroy(context);
    fuzz_add_seed_file(path.text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const affine_path path = fuzz_make_path("tuning");
    fuzz_write_file(path.text, data, size);
    affine_context_destroy(open_and_run(path.text));
    return 0;
}

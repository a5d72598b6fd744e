/* Fuzzes the index of a model whose shards are valid. */
#include "checkpoint/fuzz/fuzz.h"

void fuzz_prepare(void)
{
    affine_linear *layer;
    const affine_linear_options options = {.in_features = 3, .out_features = 2};
    FUZZ_CHECK(affine_linear_create(fuzz_context, &options, &layer) == AFFINE_OK);
    const char *const names[] = {"a", "b"};
    affine_linear *const layers[] = {layer, layer};
    FUZZ_CHECK(affine_checkpoint_save(fuzz_context, fuzz_make_path("1").text, 1, names, layers) == AFFINE_OK);
    FUZZ_CHECK(affine_checkpoint_save(fuzz_context, fuzz_make_path("2").text, 2, names, layers) == AFFINE_OK);
    affine_linear_destroy(layer);
    static const char *const seeds[] = {
        "{\"metadata\":{\"total_size\":64},\"weight_map\":{\"a.weight\":\"1\",\"a.bias\":\"2\"}}",
        "\xEF\xBB\xBF{\r\n\"weight_map\": {\"b.weight\": \"2\", \"b.bias\": \"./2\", \"a.weight\": \"\\u0031\"}}",
    };
    for (size_t i = 0; i < AFFINE_COUNT(seeds); i++)
        fuzz_add_seed(seeds[i], strlen(seeds[i]));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const affine_path path = fuzz_make_path("model.safetensors.index.json");
    fuzz_write_file(path.text, data, size);
    fuzz_checkpoint(path.text);
    return 0;
}

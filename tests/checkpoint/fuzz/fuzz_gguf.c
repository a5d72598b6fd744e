/* Fuzzes a GGUF file, which is also the first of two parts if its metadata says so. */
#include "checkpoint/fuzz/fuzz.h"
#include "checkpoint/gguf_writer.h"

static gguf_writer writer;

static void add_tensor_seed(ggml_type type, uint64_t columns, size_t data_bytes)
{
    gguf_begin(&writer, 2, 0);
    gguf_put_tensor(&writer, "a.bias", GGML_F32, 0, 2);
    gguf_put_tensor(&writer, "a.weight", type, 32, columns, 2);
    gguf_put_data(&writer, 32, NULL, 32 + data_bytes);
    fuzz_add_seed(writer.bytes, writer.size);
}

static void add_metadata_seed(void)
{
    gguf_begin(&writer, 1, 9);
    gguf_put_split(&writer, 0, 2, 2);
    gguf_put_scalar(&writer, "general.alignment", GGUF_U32, 8);
    gguf_put_scalar(&writer, "f", GGUF_F32, 0x3F800000);
    gguf_put_scalar(&writer, "i", GGUF_I64, UINT64_MAX);
    gguf_put_key(&writer, "affine:weight:a", GGUF_STRING);
    gguf_put_string(&writer, "b.weight");
    gguf_put_array(&writer, "tokens", GGUF_STRING, 1);
    gguf_put_string(&writer, "token");
    gguf_put_array(&writer, "scores", GGUF_F32, 1);
    gguf_put_integer(&writer, 0, 4);
    gguf_put_tensor(&writer, "a.weight", GGML_Q4_0, 0, 32, 2, 2);
    gguf_put_data(&writer, 8, NULL, 72);
    fuzz_add_seed(writer.bytes, writer.size);
}

void fuzz_prepare(void)
{
    static const ggml_type small_types[] = {GGML_BF16, GGML_Q4_0, GGML_Q4_1,   GGML_Q5_0,
                                            GGML_Q5_1, GGML_Q8_0, GGML_IQ4_NL, GGML_MXFP4};
    for (size_t i = 0; i < AFFINE_COUNT(small_types); i++)
        add_tensor_seed(small_types[i], 32, 128);
    for (ggml_type type = GGML_Q4_K; type <= GGML_Q6_K; type++)
        add_tensor_seed(type, 256, 420);
    add_metadata_seed();

    gguf_begin(&writer, 1, 3);
    gguf_put_split(&writer, 1, 2, 2);
    gguf_put_tensor(&writer, "b.weight", GGML_Q8_0, 0, 32, 2);
    gguf_put_data(&writer, 32, NULL, 68);
    fuzz_write_file(fuzz_make_path("m-00002-of-00002.gguf").text, writer.bytes, writer.size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const affine_path path = fuzz_make_path("m-00001-of-00002.gguf");
    fuzz_write_file(path.text, data, size);
    fuzz_checkpoint(path.text);
    return 0;
}

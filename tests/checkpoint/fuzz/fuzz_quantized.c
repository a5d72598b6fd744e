/* Fuzzes the loader of quantized weights. A mutated safetensors header is nearly always rejected when it is opened, so
 * an input instead describes a model, which is written as valid files:
 *
 *     the text of config.json, on one line
 *     KEY TYPE DIMENSION... [=DATA]        a line per tensor
 *
 * A tensor's bytes repeat its DATA, or without any the whole input. For an I32 or I64 tensor, DATA lists integers. */
#include "checkpoint/fuzz/fuzz.h"
#include "core/quantized.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_TENSOR_BYTES = 1 << 14, MAX_TENSORS = 16, MAX_STORED_RANK = 5 };

void fuzz_prepare(void)
{
#define SETTINGS(members) "{\"quantization_config\":{" members "}}\n"
    static const char *const seeds[] = {
        SETTINGS("\"sym\":false,\"checkpoint_format\":\"gptq\",\"dynamic\":{\"x\":{\"group_size\":8}}") //
        "a.qweight I32 4 8\na.qzeros I32 2 1\na.scales F16 2 8\na.g_idx I32 32 =0 1 1\n"
        "b.qweight I32 4 8\nb.qzeros I32 4 1\nb.scales F32 4 8\n",
        SETTINGS("\"quant_method\":\"awq\",\"version\":\"gemm\"") //
        "a.qweight I32 32 1\na.qzeros I32 2 1\na.scales F16 2 8\na.bias F16 8\nb.weight F16 8 32\n",
        SETTINGS("\"config_groups\":{\"g\":{\"weights\":{\"num_bits\":4,\"group_size\":16}}}") //
        "a.weight_packed I32 6 3\na.weight_shape I64 2 =6 20\na.weight_scale BF16 6 2\na.weight_zero_point I32 1 2\n"
        "b.weight I8 6 20\nb.weight_scale F32 6 1\nb.weight_zero_point I8 6 1\n",
        SETTINGS("\"weight_block_size\":[4,8],\"sparsity_config\":{},\"transform_config\":{}") //
        "a F8_E4M3 2 6 12\na_scale_inv F8_E8M0 2 2 2\nb F8_E4M3 2 6 12\nb_weight_scale F32 2\n",
        "{}\na_blocks U8 2 4 1 16\na_scales U8 2 4 1\na_bias BF16 2 4\n",
        "{}\na.weight U8 4 16\na.weight_scale F8_E4M3 4 2\na.weight_scale_2 F32\n"
        "b.weight_packed U8 4 16\nb.weight_scale F8_E4M3 4 2\nb.weight_global_scale F32 1\n",
        "{}\ne.0.weight F8_E4M3 2 8\ne.0.weight_scale F32 1\ne.1.weight F8_E4M3 2 8\ne.1.weight_scale F16 2 2\n",
        "{}\na.weight U8 23 1\na.weight.quant_map F32 16\na.weight.absmax U8 6\na.weight.nested_absmax F32 2\n"
        "a.weight.nested_quant_map F32 256\na.weight.quant_state.bitsandbytes__nf4 U8 70 "
        "={\"shape\":[5,9],\"blocksize\":8,\"nested_blocksize\":4,\"nested_offset\":0.5}\n",
    };
    for (size_t i = 0; i < AFFINE_COUNT(seeds); i++)
        fuzz_add_seed(seeds[i], strlen(seeds[i]));
}

static void write_integers(FILE *stream, char *text, size_t element_bytes, size_t size_bytes)
{
    char *next = text;
    for (size_t offset = 0; offset < size_bytes; offset += element_bytes) {
        const char *start = next;
        const int64_t value = strtoll(start, &next, 10);
        next = next == start || !*next ? text : next;
        (void)fwrite(&value, element_bytes, 1, stream);
    }
}

static void write_repeated(FILE *stream, affine_text pattern, size_t size_bytes)
{
    for (size_t i = 0; i < size_bytes; i++)
        (void)fputc(pattern.data[i % pattern.length], stream);
}

/* Appends the tensor of one line, unless it is malformed or large. */
static void write_tensor(char *line, affine_text input, FILE *header, FILE *data)
{
    char *literal = strchr(line, '='), *position, shape[MAX_STORED_RANK * 24] = "", *shape_end = shape;
    if (literal)
        *literal++ = '\0';
    const char *key = strtok_r(line, " ", &position), *type = key ? strtok_r(NULL, " ", &position) : NULL;
    const char *bit_count = type ? strpbrk(type, "123456789") : NULL, *dimension;
    const uint64_t element_bytes = bit_count ? strtoull(bit_count, NULL, 10) / 8 : 0;
    if (element_bytes == 0 || element_bytes > 8)
        return;
    uint64_t size_bytes = element_bytes;
    for (int rank = 0; rank < MAX_STORED_RANK && (dimension = strtok_r(NULL, " ", &position)); rank++) {
        const uint64_t size = strtoull(dimension, NULL, 10);
        if (__builtin_mul_overflow(size_bytes, size, &size_bytes))
            return;
        shape_end += sprintf(shape_end, "%s%" PRIu64, rank > 0 ? "," : "", size);
    }
    if (size_bytes > MAX_TENSOR_BYTES)
        return;
    const long begin = ftell(data);
    if (literal && type[0] == 'I')
        write_integers(data, literal, element_bytes, size_bytes);
    else if (literal && literal[0])
        write_repeated(data, affine_make_text(literal), size_bytes);
    else if (strstr(key, "quant_map") && size_bytes == 16 * sizeof(float)) /* No mutation would find the table. */
        (void)fwrite(affine_get_code_table(AFFINE_WEIGHT_NF4), size_bytes, 1, data);
    else
        write_repeated(data, input, size_bytes);
    (void)fprintf(header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%ld,%ld]}", key, type, shape,
                  begin, ftell(data));
}

static void write_model(affine_text input, const char *path)
{
    char *text = strndup(input.data, input.length), *header, *data, *lines = text;
    size_t header_bytes, data_bytes;
    FILE *header_stream = open_memstream(&header, &header_bytes), *data_stream = open_memstream(&data, &data_bytes);
    FUZZ_CHECK(text && header_stream && data_stream);
    const char *config = strsep(&lines, "\n");
    fuzz_write_file(fuzz_make_path("config.json").text, config, strlen(config));
    (void)fputs("--------{\"__metadata__\":null", header_stream);
    for (int i = 0; lines && i < MAX_TENSORS; i++)
        write_tensor(strsep(&lines, "\n"), input, header_stream, data_stream);
    (void)fputc('}', header_stream);
    const uint64_t length = (uint64_t)ftell(header_stream) - 8;
    FUZZ_CHECK(fclose(data_stream) == 0);
    (void)fwrite(data, 1, data_bytes, header_stream);
    FUZZ_CHECK(fclose(header_stream) == 0);
    fuzz_write_file(path, memcpy(header, &length, sizeof length), header_bytes);
    free(header);
    free(data);
    free(text);
}

/* A layer must hold what affine_checkpoint_read gives, although only the loader narrows and packs. */
static void compare_with_read(const affine_checkpoint *checkpoint, const affine_linear *layer)
{
    int rank;
    int64_t shape[AFFINE_MAX_RANK];
    affine_tensor read, loaded;
    FUZZ_CHECK(affine_checkpoint_get_shape(checkpoint, "a.weight", &rank, shape) == AFFINE_OK && rank == 2);
    FUZZ_CHECK(affine_tensor_alloc(fuzz_context, AFFINE_F32, rank, shape, &read) == AFFINE_OK);
    FUZZ_CHECK(affine_tensor_alloc(fuzz_context, AFFINE_F32, rank, shape, &loaded) == AFFINE_OK);
    FUZZ_CHECK(affine_checkpoint_read(fuzz_context, checkpoint, "a.weight", &read) == AFFINE_OK);
    FUZZ_CHECK(affine_linear_dequantize(fuzz_context, layer, &loaded) == AFFINE_OK);
    const float *expected = read.data, *actual = loaded.data;
    for (int64_t i = 0; i < shape[0] * shape[1]; i++)
        FUZZ_CHECK(actual[i] == expected[i] || (isnan(actual[i]) && isnan(expected[i])));
    affine_tensor_free(fuzz_context, &read);
    affine_tensor_free(fuzz_context, &loaded);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const affine_path path = fuzz_make_path("model.safetensors");
    write_model((affine_text){(const char *)data, size}, path.text);
    affine_checkpoint *checkpoint;
    if (affine_checkpoint_open(path.text, &checkpoint) != AFFINE_OK)
        return 0;
    const affine_load_options options[] = {
        {0},
        {.up = "b"},
        {.transposed = true, .concatenate = (const char *[]){"b", "a", NULL}},
        {.gated = true, .gate_layout = AFFINE_GATE_SECOND, .experts = true},
        {.transposed = true, .up = "b", .experts = true},
    };
    for (size_t i = 0; i <= AFFINE_COUNT(options); i++) {
        affine_linear *layer = NULL;
        const affine_status status =
            i < AFFINE_COUNT(options)
                ? affine_linear_load(fuzz_context, checkpoint, "a", &options[i], &layer)
                : affine_linear_load(fuzz_context, checkpoint, "e.*", &(affine_load_options){.experts = true}, &layer);
        if (status != AFFINE_OK)
            fuzz_check_message();
        else if (i == 0 && affine_linear_get_info(layer).format != AFFINE_WEIGHT_DENSE)
            compare_with_read(checkpoint, layer);
        affine_linear_destroy(layer);
    }
    affine_checkpoint_close(checkpoint);
    return 0;
}

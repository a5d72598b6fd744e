#include "driver/random_checkpoint.h"

#include "core/random.h"
#include "protocol.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GGUF_ALIGNMENT = 32, GGUF_VERSION = 3, GGUF_F32 = 0, MAX_BLOCK_BYTES = 256 };

typedef struct {
    FILE *file;
    const bench_weight_type *type;
    int64_t rows, columns;
    uint64_t random_count;
} writer;

static void write_integer(const writer *output, size_t size_bytes, int64_t value)
{
    fwrite(&value, size_bytes, 1, output->file);
}

static void fill_random(writer *output, unsigned char *bytes, size_t count)
{
    for (size_t i = 0; i < count; i += sizeof(uint64_t)) {
        const uint64_t word = affine_random(BENCH_WEIGHT, output->random_count++);
        memcpy(bytes + i, &word, sizeof word);
    }
}

/* A scale that gives outputs of about the size of x's elements. */
static double draw_scale(writer *output)
{
    return (1.5 + affine_uniform(BENCH_WEIGHT, output->random_count++) / 2) /
           (output->type->typical_value * sqrt((double)output->columns));
}

static void write_bias(const writer *output, const void *bias, affine_dtype dtype)
{
    for (int64_t row = 0; bias && row < output->rows; row++)
        fwrite(&(float){(float)affine_load(bias, dtype, row)}, sizeof(float), 1, output->file);
}

static void write_gguf_entry(const writer *output, const char *name, int rank, int type, int64_t offset)
{
    write_integer(output, 8, (int64_t)strlen(name));
    fputs(name, output->file);
    write_integer(output, 4, rank);
    if (rank == 2)
        write_integer(output, 8, output->columns);
    write_integer(output, 8, output->rows);
    write_integer(output, 4, type);
    write_integer(output, 8, offset);
}

static void write_gguf_padding(const writer *output)
{
    for (long position = ftell(output->file); position % GGUF_ALIGNMENT > 0; position++)
        fputc(0, output->file);
}

static void write_gguf(writer *output, const void *bias, affine_dtype dtype)
{
    const bench_weight_type *type = output->type;
    const int64_t block_bytes = (int64_t)(type->bits * type->block_size / 8);
    const int64_t block_count = output->rows * output->columns / type->block_size;
    fputs("GGUF", output->file);
    write_integer(output, 4, GGUF_VERSION);
    write_integer(output, 8, bias ? 2 : 1);
    write_integer(output, 8, 0);
    write_gguf_entry(output, BENCH_RANDOM_LAYER ".weight", 2, type->gguf_type, 0);
    if (bias)
        write_gguf_entry(output, BENCH_RANDOM_LAYER ".bias", 1, GGUF_F32,
                         affine_round_up(block_count * block_bytes, GGUF_ALIGNMENT));
    write_gguf_padding(output);
    for (int64_t i = 0; i < block_count; i++) {
        unsigned char block[MAX_BLOCK_BYTES];
        const double scale = draw_scale(output);
        fill_random(output, block, (size_t)block_bytes);
        affine_store(block + type->scale_offset, AFFINE_F16, 0, scale);
        if (type->quantization.has_offsets) /* This minimum centers the weights on 0. */
            affine_store(block + type->scale_offset, AFFINE_F16, 1,
                         ldexp(scale, affine_get_code_bits(type->quantization.format) - 1));
        /* ggml's quantizer never writes -128, and its kernels cannot negate it. */
        for (int64_t j = 2; type->quantization.format == AFFINE_WEIGHT_INT8 && j < block_bytes; j++)
            block[j] += block[j] == 0x80;
        fwrite(block, (size_t)block_bytes, 1, output->file);
    }
    write_gguf_padding(output);
    write_bias(output, bias, dtype);
    write_gguf_padding(output);
}

static void add_header_entry(json_t *header, const char *key, const char *type, json_t *shape, int64_t size_bytes,
                             int64_t *offset)
{
    json_object_set_new(header, key,
                        json_pack("{sssos[II]}", "dtype", type, "shape", shape, "data_offsets", (json_int_t)*offset,
                                  (json_int_t)*offset + size_bytes));
    *offset += size_bytes;
}

static void write_safetensors_header(const writer *output, bool has_bias, int64_t code_bytes, json_int_t group_count)
{
    const affine_weight_format format = output->type->quantization.format;
    const json_int_t rows = output->rows, columns = output->columns;
    json_t *header = json_object();
    int64_t offset = 0;
    if (format == AFFINE_WEIGHT_INT4)
        add_header_entry(header, BENCH_RANDOM_LAYER ".weight_shape", "I64", json_pack("[i]", 2), 16, &offset);
    if (has_bias)
        add_header_entry(header, BENCH_RANDOM_LAYER ".bias", "F32", json_pack("[I]", rows), 4 * rows, &offset);
    if (format == AFFINE_WEIGHT_INT4)
        add_header_entry(header, BENCH_RANDOM_LAYER ".weight_packed", "I32", json_pack("[II]", rows, columns / 8),
                         code_bytes, &offset);
    add_header_entry(header, BENCH_RANDOM_LAYER ".weight_scale", "BF16", json_pack("[II]", rows, group_count),
                     2 * rows * group_count, &offset);
    if (format != AFFINE_WEIGHT_INT4)
        add_header_entry(header, BENCH_RANDOM_LAYER ".weight", format == AFFINE_WEIGHT_FP8 ? "F8_E4M3" : "I8",
                         json_pack("[II]", rows, columns), code_bytes, &offset);
    char *text = json_dumps(header, JSON_COMPACT);
    const int length = (int)affine_round_up((int64_t)strlen(text), 8);
    write_integer(output, 8, length);
    fprintf(output->file, "%-*s", length, text);
    free(text);
    json_decref(header);
}

static void write_codes(writer *output, int64_t code_bytes)
{
    for (int64_t done = 0; done < code_bytes; done += MAX_BLOCK_BYTES) {
        unsigned char codes[MAX_BLOCK_BYTES];
        fill_random(output, codes, sizeof codes);
        for (size_t i = 0; output->type->quantization.format == AFFINE_WEIGHT_FP8 && i < sizeof codes; i++)
            codes[i] -= (codes[i] & 0x7F) == 0x7F; /* NaN */
        fwrite(codes, (size_t)affine_min(MAX_BLOCK_BYTES, code_bytes - done), 1, output->file);
    }
}

/* The tensors are in order of decreasing element size, which keeps them aligned. */
static void write_compressed_tensors(writer *output, const void *bias, affine_dtype dtype)
{
    const affine_quantization *quantization = &output->type->quantization;
    const bool is_packed = quantization->format == AFFINE_WEIGHT_INT4;
    const int64_t code_bytes = output->rows * output->columns / (is_packed ? 2 : 1);
    const int64_t group_count = quantization->group_size ? output->columns / quantization->group_size : 1;
    write_safetensors_header(output, bias != NULL, code_bytes, group_count);
    if (is_packed)
        fwrite((int64_t[]){output->rows, output->columns}, sizeof(int64_t), 2, output->file);
    write_bias(output, bias, dtype);
    if (is_packed)
        write_codes(output, code_bytes);
    for (int64_t i = 0; i < output->rows * group_count; i++) {
        uint16_t scale;
        affine_store(&scale, AFFINE_BF16, 0, draw_scale(output));
        fwrite(&scale, sizeof scale, 1, output->file);
    }
    if (!is_packed)
        write_codes(output, code_bytes);
}

affine_status bench_write_random_checkpoint(const bench_case *spec, const char *tensor_buffer,
                                            bench_random_checkpoint *checkpoint)
{
    writer output = {NULL, spec->weight_type, spec->tensors[BENCH_WEIGHT].rows, spec->widths[0], 0};
    const char *parent = getenv("TMPDIR");
    char *path = checkpoint->path;
    /* A directory of its own, because the loader reads a config.json that is beside a file. */
    snprintf(path, sizeof checkpoint->path, "%.4000s/affine-bench-XXXXXX", parent && parent[0] ? parent : P_tmpdir);
    if (mkdtemp(path)) {
        sprintf(path + strlen(path), "/layer.%s", output.type->gguf_type ? "gguf" : "safetensors");
        output.file = fopen(path, "wb");
    }
    if (output.file) {
        (output.type->gguf_type ? write_gguf : write_compressed_tensors)(
            &output, bench_get_data(spec, tensor_buffer, BENCH_BIAS), spec->dtype);
        const bool has_failed = ferror(output.file);
        if (fclose(output.file) == 0 && !has_failed)
            return AFFINE_OK;
    }
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "cannot write %s: %s", path, strerror(errno));
}

void bench_remove_random_checkpoint(bench_random_checkpoint *checkpoint)
{
    if (checkpoint->path[0] && unlink(checkpoint->path) == 0) {
        *strrchr(checkpoint->path, '/') = '\0';
        rmdir(checkpoint->path);
    }
    checkpoint->path[0] = '\0';
}

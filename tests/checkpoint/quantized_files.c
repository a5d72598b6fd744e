#include "checkpoint/quantized_files.h"

#include "core/layer.h"
#include "core/quantized.h"
#include "core/random.h"

#include <fnmatch.h>
#include <math.h>
#include <unistd.h>

typedef struct {
    char key[96];
    const char *type;
    int rank;
    int64_t shape[5], size_bytes;
    void *data;
} staged_tensor;

static staged_tensor tensors[256];
static size_t tensor_count;
static void *allocations[2048];
static size_t allocation_count;

static void *allocate(int64_t count, size_t size)
{
    assert_true(allocation_count < AFFINE_COUNT(allocations));
    return allocations[allocation_count++] = test_allocate_array((size_t)count + 1, size);
}

void clear_staged_tensors(void)
{
    while (allocation_count > 0)
        free(allocations[--allocation_count]);
    tensor_count = 0;
}

int teardown_quantized_test(void **state)
{
    clear_staged_tensors();
    return teardown_temp_directory(state);
}

static staged_tensor *find_staged_tensor(const char *name, const char *suffix)
{
    for (size_t i = 0; i < tensor_count; i++)
        if (strncmp(tensors[i].key, name, strlen(name)) == 0 && strcmp(tensors[i].key + strlen(name), suffix) == 0)
            return &tensors[i];
    return NULL;
}

static staged_tensor *require_staged_tensor(const char *name, const char *suffix)
{
    staged_tensor *tensor = find_staged_tensor(name, suffix);
    if (!tensor)
        test_fail("%s%s is not staged", name, suffix);
    return tensor;
}

void *stage_tensor_from_shape(const char *name, const char *suffix, const char *type, int rank, const int64_t *shape)
{
    assert_true(tensor_count < AFFINE_COUNT(tensors));
    staged_tensor *tensor = find_staged_tensor(name, suffix);
    tensor = tensor ? tensor : &tensors[tensor_count++];
    *tensor = (staged_tensor){.type = type, .rank = rank};
    (void)snprintf(tensor->key, sizeof tensor->key, "%s%s", name, suffix);
    tensor->size_bytes = strtol(strpbrk(type, "123456789"), NULL, 10) / 8;
    for (int i = 0; i < rank; i++)
        tensor->size_bytes *= tensor->shape[i] = shape[i];
    return tensor->data = allocate(tensor->size_bytes, 1);
}

void *get_staged_data(const char *key)
{
    return require_staged_tensor(key, "")->data;
}

void remove_staged_tensor(const char *key)
{
    staged_tensor *tensor = require_staged_tensor(key, "");
    *tensor = tensors[--tensor_count];
}

void stack_staged_tensors(const char *first, const char *second, const char *suffix, const char *key)
{
    const staged_tensor parts[] = {*require_staged_tensor(first, suffix), *require_staged_tensor(second, suffix)};
    int64_t shape[6] = {2};
    memcpy(shape + 1, parts[0].shape, sizeof parts[0].shape);
    char *data = stage_tensor_from_shape(key, "", parts[0].type, parts[0].rank + 1, shape);
    for (int i = 0; i < 2; i++) {
        data = mempcpy(data, parts[i].data, (size_t)parts[i].size_bytes);
        remove_staged_tensor(parts[i].key);
    }
}

void write_staged_tensors(const char *path, const char *pattern, const char *metadata)
{
    char *header, *data;
    size_t header_bytes, data_bytes;
    FILE *header_stream = open_memstream(&header, &header_bytes), *data_stream = open_memstream(&data, &data_bytes);
    (void)fprintf(header_stream, "{'__metadata__':{%s}", metadata ? metadata : "");
    for (const staged_tensor *tensor = tensors; tensor < tensors + tensor_count; tensor++) {
        if (fnmatch(pattern, tensor->key, 0) != 0)
            continue;
        const long begin = ftell(data_stream);
        (void)fwrite(tensor->data, 1, (size_t)tensor->size_bytes, data_stream);
        (void)fprintf(header_stream, ",'%s':{'dtype':'%s','shape':%s,'data_offsets':[%ld,%ld]}", tensor->key,
                      tensor->type, affine_format_shape(tensor->rank, tensor->shape).text, begin, ftell(data_stream));
    }
    (void)fputc('}', header_stream);
    assert_int_equal(fclose(header_stream) | fclose(data_stream), 0);
    write_safetensors(path, header, data, (int64_t)data_bytes);
    free(header);
    free(data);
}

void write_staged_model(const char *settings)
{
    write_staged_tensors("model.safetensors", "*", NULL);
    char config[1024];
    (void)snprintf(config, sizeof config, "{'quantization_config':{%s}}", settings ? settings : "");
    if (settings)
        write_json("config.json", config);
    else
        unlink("config.json");
}

static uint64_t random_index;

static int64_t draw_integer(uint64_t seed, uint64_t index, int64_t limit)
{
    return (int64_t)((affine_uniform(test_seed + seed, index) + 1) / 2 * (double)limit);
}

static int get_random(int limit)
{
    return (int)draw_integer(0, random_index++, limit);
}

/* Stores a random scale of a few magnitudes, subnormal ones included, and returns its value. */
static float store_random_scale(void *data, const char *type, int64_t index)
{
    affine_dtype dtype;
    if (affine_find_safetensors_dtype(type, &dtype)) {
        affine_store(data, dtype, index, ldexp(affine_uniform(test_seed, random_index++), -4 * get_random(5)));
        return (float)affine_load(data, dtype, index);
    }
    const bool is_e4m3 = strcmp(type, "F8_E4M3") == 0;
    const int code = ((uint8_t *)data)[index] = (uint8_t)(is_e4m3 ? get_random(127) : 100 + get_random(50));
    return is_e4m3 ? affine_decode_e4m3((uint8_t)code) : ldexpf(1, code - 127);
}

/* A weight before packing. */
typedef struct {
    const char *name;
    weight_spec spec;
    int64_t scale_rows, group_count;
    uint8_t *codes, *zero_points; /* unsigned; [rows, columns] and [scale_rows, group_count] */
    int32_t *group_indices;
    float *scales, tensor_scale;
} unpacked_weight;

static bool has_format(const unpacked_weight *weight, file_format first, file_format last)
{
    return weight->spec.format >= first && weight->spec.format <= last;
}

static void assign_groups(unpacked_weight *weight)
{
    const weight_spec spec = weight->spec;
    int32_t *indices = weight->group_indices =
        spec.groups == GROUPS_IMPLICIT
            ? allocate(spec.columns, sizeof *indices)
            : stage_tensor(weight->name, spec.format <= FORMAT_GPTQ_V2 ? ".g_idx" : ".weight_g_idx", "I32",
                           spec.columns);
    for (int64_t i = 0; i < spec.columns; i++) {
        const int64_t other = spec.groups == GROUPS_SHUFFLED ? draw_integer(spec.order_seed, (uint64_t)i, i + 1) : i;
        indices[i] = indices[other];
        indices[other] =
            (int32_t)(spec.groups == GROUPS_RANDOM ? get_random((int)weight->group_count) : i / spec.group_size);
    }
}

static void stage_scales(unpacked_weight *weight)
{
    const weight_spec spec = weight->spec;
    const bool is_transposed = spec.is_transposed || spec.format <= FORMAT_AWQ;
    const char *suffix = spec.format <= FORMAT_AWQ            ? ".scales"
                         : spec.format == FORMAT_MXFP4_BLOCKS ? "_scales"
                         : spec.format == FORMAT_FP8_INVERSE  ? ".weight_scale_inv"
                                                              : ".weight_scale";
    const int64_t rows = weight->scale_rows, columns = weight->group_count;
    void *data = stage_tensor(weight->name, suffix, spec.scale_type, is_transposed ? columns : rows,
                              is_transposed ? rows : columns);
    for (int64_t i = 0; i < rows * columns; i++)
        weight->scales[i] =
            store_random_scale(data, spec.scale_type, is_transposed ? i % columns * rows + i / columns : i);
}

/* Stages a matrix of bytes as words of `bits`-bit fields. The stored tensor is [major, minor], or transposed, and
 * consecutive `minor` indices share a word. */
static uint32_t *stage_words(const unpacked_weight *weight, const char *suffix, const uint8_t *values,
                             const int64_t counts[2], const int64_t strides[2], bool is_transposed)
{
    static const int awq_fields[] = {0, 4, 1, 5, 2, 6, 3, 7};
    const int bits = weight->spec.bits, per_word = 32 / bits;
    const int64_t word_count = affine_ceil_div(counts[1], per_word);
    uint32_t *words = stage_tensor(weight->name, suffix, "I32", is_transposed ? word_count : counts[0],
                                   is_transposed ? counts[0] : word_count);
    for (int64_t major = 0; major < counts[0]; major++)
        for (int64_t minor = 0; minor < counts[1]; minor++) {
            const int64_t field = weight->spec.format == FORMAT_AWQ ? awq_fields[minor % 8] : minor % per_word;
            words[is_transposed ? minor / per_word * counts[0] + major : major * word_count + minor / per_word] |=
                (uint32_t)values[major * strides[0] + minor * strides[1]] << bits * field;
        }
    return words;
}

static void stage_packed_integers(const unpacked_weight *weight)
{
    const weight_spec spec = weight->spec;
    const bool is_gptq_or_awq = spec.format <= FORMAT_AWQ;
    if (spec.format == FORMAT_AWQ)
        stage_words(weight, ".qweight", weight->codes, (int64_t[]){spec.columns, spec.rows},
                    (int64_t[]){1, spec.columns}, false);
    else
        stage_words(weight, is_gptq_or_awq ? ".qweight" : ".weight_packed", weight->codes,
                    (int64_t[]){spec.rows, spec.columns}, (int64_t[]){spec.columns, 1}, is_gptq_or_awq);
    if (!is_gptq_or_awq)
        memcpy(stage_tensor(weight->name, ".weight_shape", "I64", 2), (int64_t[]){spec.rows, spec.columns},
               2 * sizeof(int64_t));
    if (!is_gptq_or_awq && !spec.is_asymmetric)
        return;
    uint32_t *words =
        stage_words(weight, is_gptq_or_awq ? ".qzeros" : ".weight_zero_point", weight->zero_points,
                    (int64_t[]){weight->group_count, spec.rows}, (int64_t[]){1, weight->group_count}, !is_gptq_or_awq);
    const int64_t word_count = weight->group_count * affine_ceil_div(spec.rows * spec.bits, 32);
    for (int64_t i = 0; spec.format == FORMAT_GPTQ_V1 && i < word_count; i++)
        words[i] -= spec.bits == 4 ? 0x11111111 : 0x01010101;
}

static void stage_bytes(const unpacked_weight *weight, const char *suffix, const uint8_t *values, int64_t rows,
                        int64_t columns)
{
    const bool is_integer = weight->spec.format == FORMAT_INT8, is_transposed = weight->spec.is_transposed;
    uint8_t *bytes = stage_tensor(weight->name, suffix, is_integer ? "I8" : "F8_E4M3", is_transposed ? columns : rows,
                                  is_transposed ? rows : columns);
    for (int64_t i = 0; i < rows * columns; i++)
        bytes[is_transposed ? i % columns * rows + i / columns : i] = (uint8_t)(values[i] - (is_integer ? 128 : 0));
}

static void pack_nibbles(const unpacked_weight *weight, bool is_high_first, uint8_t *bytes)
{
    for (int64_t i = 0; i < weight->spec.rows * weight->spec.columns; i++)
        bytes[i / 2] |= (uint8_t)(weight->codes[i] << (i % 2 == is_high_first ? 0 : 4));
}

static void stage_fp4(unpacked_weight *weight)
{
    const weight_spec spec = weight->spec;
    const bool is_modelopt = spec.format == FORMAT_NVFP4_MODELOPT;
    pack_nibbles(weight, false,
                 spec.format == FORMAT_MXFP4_BLOCKS
                     ? stage_tensor(weight->name, "_blocks", "U8", spec.rows, spec.columns / 32, 16)
                     : stage_tensor(weight->name, is_modelopt ? ".weight" : ".weight_packed", "U8", spec.rows,
                                    spec.columns / 2));
    if (!has_format(weight, FORMAT_NVFP4, FORMAT_NVFP4_MODELOPT))
        return;
    weight->tensor_scale = ldexpf(1, -1 - get_random(20)); /* A power of two makes every order of products exact. */
    *(float *)stage_tensor(weight->name, is_modelopt ? ".weight_scale_2" : ".weight_global_scale", "F32", 1) =
        is_modelopt ? weight->tensor_scale : 1 / weight->tensor_scale;
}

static affine_weight_format get_table_format(file_format format)
{
    return format == FORMAT_BNB_FP4 ? AFFINE_WEIGHT_BNB_FP4
           : format >= FORMAT_NF4   ? AFFINE_WEIGHT_NF4
                                    : AFFINE_WEIGHT_FP4;
}

/* weight->scales gets one element per block of the flattened matrix. */
static void stage_bitsandbytes(unpacked_weight *weight)
{
    enum { NESTED_BLOCK_SIZE = 8 };
    const weight_spec spec = weight->spec;
    const char *name = weight->name;
    const bool is_nested = spec.format == FORMAT_NF4_NESTED;
    const int64_t block_count = affine_ceil_div(spec.rows * spec.columns, spec.group_size);
    pack_nibbles(weight, true, stage_tensor(name, ".weight", "U8", affine_ceil_div(spec.rows * spec.columns, 2), 1));
    memcpy(stage_tensor(name, ".weight.quant_map", "F32", 16), affine_get_code_table(get_table_format(spec.format)),
           16 * sizeof(float));
    char state[256];
    const int length = snprintf(
        state, sizeof state, "{\"blocksize\": %" PRId64 ", \"shape\": [%" PRId64 ", %" PRId64 "]%s}", spec.group_size,
        spec.rows, spec.columns, is_nested ? ", \"nested_blocksize\": 8, \"nested_offset\": 0.0625" : "");
    const char *state_suffix = spec.format == FORMAT_BNB_FP4 ? ".weight.quant_state.bitsandbytes__fp4"
                                                             : ".weight.quant_state.bitsandbytes__nf4";
    memcpy(stage_tensor(name, state_suffix, "U8", length), state, (size_t)length);
    void *absmax = stage_tensor(name, ".weight.absmax", is_nested ? "U8" : "F32", block_count);
    if (!is_nested) {
        for (int64_t i = 0; i < block_count; i++)
            weight->scales[i] = ((float *)absmax)[i] = store_random_scale(&(double){0}, spec.scale_type, 0);
        return;
    }
    float *table = stage_tensor(name, ".weight.nested_quant_map", "F32", 256);
    float *nested = stage_tensor(name, ".weight.nested_absmax", "F32", affine_ceil_div(block_count, NESTED_BLOCK_SIZE));
    for (int i = 0; i < 256; i++)
        store_random_scale(table, "F32", i);
    for (int64_t i = 0; i < block_count; i++) {
        if (i % NESTED_BLOCK_SIZE == 0)
            store_random_scale(nested, "F32", i / NESTED_BLOCK_SIZE);
        ((uint8_t *)absmax)[i] = (uint8_t)get_random(256);
        weight->scales[i] = table[((uint8_t *)absmax)[i]] * nested[i / NESTED_BLOCK_SIZE] + 0.0625F;
    }
}

static float compute_weight(const unpacked_weight *weight, int64_t row, int64_t column)
{
    const weight_spec *spec = &weight->spec;
    const int64_t index = row * spec->columns + column;
    const int64_t group = spec->format >= FORMAT_NF4
                              ? index / spec->group_size
                              : row / spec->block_rows * weight->group_count + weight->group_indices[column];
    const uint8_t code = weight->codes[index];
    const float value = spec->format <= FORMAT_INT8 ? (float)(code - weight->zero_points[group])
                        : spec->format <= FORMAT_FP8_INVERSE
                            ? affine_decode_e4m3(code)
                            : affine_get_code_table(get_table_format(spec->format))[code];
    return weight->scales[group] * weight->tensor_scale * value;
}

static void stage_quantized_weight(const char *name, weight_spec spec, float *values)
{
    unpacked_weight weight = {.name = name,
                              .spec = spec,
                              .scale_rows = affine_ceil_div(spec.rows, spec.block_rows),
                              .group_count = affine_ceil_div(spec.columns, spec.group_size),
                              .tensor_scale = 1};
    const int64_t scale_count = weight.scale_rows * weight.group_count;
    weight.codes = allocate(spec.rows * spec.columns, 1);
    weight.zero_points = allocate(scale_count, 1);
    weight.scales = allocate(scale_count, sizeof(float));
    for (int64_t i = 0; i < spec.rows * spec.columns; i++) {
        weight.codes[i] = (uint8_t)get_random(1 << spec.bits);
        weight.codes[i] -=
            has_format(&weight, FORMAT_FP8, FORMAT_FP8_INVERSE) && weight.codes[i] % 128 == 127; /* NaN */
    }
    for (int64_t i = 0; i < scale_count; i++)
        weight.zero_points[i] = (uint8_t)(spec.is_asymmetric ? get_random(1 << spec.bits) : 1 << (spec.bits - 1));
    assign_groups(&weight);
    if (spec.format < FORMAT_NF4)
        stage_scales(&weight);
    if (spec.format <= FORMAT_PACKED)
        stage_packed_integers(&weight);
    else if (spec.format <= FORMAT_FP8_INVERSE)
        stage_bytes(&weight, ".weight", weight.codes, spec.rows, spec.columns);
    else if (spec.format <= FORMAT_NVFP4_MODELOPT)
        stage_fp4(&weight);
    else
        stage_bitsandbytes(&weight);
    if (spec.format == FORMAT_INT8 && spec.is_asymmetric)
        stage_bytes(&weight, ".weight_zero_point", weight.zero_points, weight.scale_rows, weight.group_count);
    for (int64_t i = 0; i < spec.rows * spec.columns; i++)
        values[i] = compute_weight(&weight, i / spec.columns, i % spec.columns);
}

staged_weight stage_weight(const char *name, weight_spec spec)
{
    const int64_t rows = spec.rows, columns = spec.columns;
    const staged_weight staged = {rows, columns, allocate(rows * columns, sizeof(float)),
                                  allocate(rows, sizeof(float))};
    spec.block_rows = affine_max(spec.block_rows, 1);
    spec.bits = spec.format >= FORMAT_INT8 && spec.format <= FORMAT_FP8_INVERSE ? 8 : spec.bits ? spec.bits : 4;
    if (!spec.scale_type)
        spec.scale_type = spec.format == FORMAT_MXFP4 || spec.format == FORMAT_MXFP4_BLOCKS     ? "U8"
                          : spec.format == FORMAT_NVFP4 || spec.format == FORMAT_NVFP4_MODELOPT ? "F8_E4M3"
                                                                                                : "F16";
    if (spec.format == FORMAT_DENSE) {
        void *data = stage_tensor(name, ".weight", spec.scale_type, spec.is_transposed ? columns : rows,
                                  spec.is_transposed ? rows : columns);
        for (int64_t i = 0; i < rows * columns; i++)
            staged.values[i] =
                store_random_scale(data, spec.scale_type, spec.is_transposed ? i % columns * rows + i / columns : i);
    } else {
        stage_quantized_weight(name, spec, staged.values);
    }
    void *bias = spec.has_bias ? stage_tensor(name, ".bias", "F16", rows) : NULL;
    for (int64_t i = 0; bias && i < rows; i++)
        staged.bias[i] = store_random_scale(bias, "F16", i);
    return staged;
}

double *read_layer_weight(const affine_linear *layer)
{
    const affine_tensor *shape = &layer->weight.dense;
    affine_tensor weight;
    assert_ok(affine_tensor_alloc(test_context, AFFINE_F32, shape->rank, shape->shape, &weight));
    assert_ok(affine_linear_dequantize(test_context, layer, &weight));
    double *values = test_read_tensor(test_context, &weight);
    test_free_tensors(test_context, &weight);
    return values;
}

double *read_stored_tensor(const affine_checkpoint *checkpoint, const char *key, affine_tensor *shape)
{
    affine_tensor tensor;
    assert_ok(affine_checkpoint_get_shape(checkpoint, key, &shape->rank, shape->shape));
    assert_ok(affine_tensor_alloc(test_context, AFFINE_F32, shape->rank, shape->shape, &tensor));
    assert_ok(affine_checkpoint_read(test_context, checkpoint, key, &tensor));
    double *values = test_read_tensor(test_context, &tensor);
    test_free_tensors(test_context, &tensor);
    return values;
}

void check_layer(affine_linear *layer, const staged_weight *weights)
{
    double *values = read_layer_weight(layer);
    double *bias = affine_linear_bias(layer) ? test_read_tensor(test_context, affine_linear_bias(layer)) : NULL;
    int64_t row_count = 0;
    for (const staged_weight *weight = weights; weight->values; weight++)
        row_count += weight->rows;
    assert_int_equal(affine_get_weight_matrix(layer).rows, row_count);
    int64_t first_row = 0;
    for (const staged_weight *weight = weights; weight->values; first_row += weight++->rows) {
        assert_int_equal(layer->in_features, weight->columns);
        for (int64_t i = 0; i < weight->rows * weight->columns; i++)
            if (values[first_row * weight->columns + i] != weight->values[i])
                test_fail("weight [%" PRId64 ", %" PRId64 "] is %.9g, expected %.9g", first_row + i / weight->columns,
                          i % weight->columns, values[first_row * weight->columns + i], weight->values[i]);
        for (int64_t i = 0; i < weight->rows; i++)
            assert_near(bias ? bias[first_row + i] : 0, weight->bias[i], 0);
    }
    free(values);
    free(bias);
    affine_linear_destroy(layer);
}

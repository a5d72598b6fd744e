#include "checkpoint/save_quantized.h"

#include "checkpoint/formats/format.h"

#include <math.h>

enum { WEIGHT, WEIGHT_PACKED, WEIGHT_SCALE, WEIGHT_ZERO_POINT, WEIGHT_SHAPE, WEIGHT_GLOBAL_SCALE };

const char *const affine_quantized_tensor_names[AFFINE_QUANTIZED_TENSOR_COUNT] = {
    "weight", "weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_global_scale"};

enum { MXFP4_GROUP_SIZE = 32, NVFP4_GROUP_SIZE = 16, E8M0_BIAS = 127, E8M0_NAN = 255, BUFFER_BYTES = 1 << 20 };

static affine_status fail_unsupported(const affine_saved_module *module, const char *reason)
{
    return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s is %s%s, which compressed-tensors cannot store without loss",
                       AFFINE_QUOTED(module->part.name),
                       affine_weight_format_name(module->segment->matrix.quantization.format), reason);
}

affine_status affine_select_saved_scheme(affine_saved_module *module)
{
    const affine_quantized_matrix *matrix = &module->segment->matrix;
    const affine_quantization quantization = matrix->quantization;
    const int bits = affine_get_code_bits(quantization.format);
    if (module->part.first_row + module->part.rows > module->segment->first_row + matrix->rows)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED,
                           "%s has modules of several formats: save it under the name that it was loaded with",
                           AFFINE_QUOTED(module->part.name));
    if (quantization.has_offsets)
        return fail_unsupported(module, " with offsets (Q4_1, Q5_1, Q4_K or Q5_K)");
    if (quantization.has_order)
        return fail_unsupported(module, " with a column order (act-order)");
    if (module->part.group == AFFINE_ALL_GROUPS)
        return fail_unsupported(module, " with stacked experts");
    affine_saved_scheme *scheme = &module->scheme;
    *scheme = (affine_saved_scheme){.bits = bits == 4 ? 4 : 8};
    if (matrix->layout.group_count > 1) /* The library needs groups that divide the row, so scales may be repeated. */
        scheme->group_size = affine_gcd(quantization.group_size, matrix->columns);
    if (affine_is_integer_format(quantization.format)) {
        scheme->has_zero_points = quantization.has_zero_points || quantization.zero_point != 1 << (bits - 1);
    } else if (quantization.format == AFFINE_WEIGHT_FP8) {
        scheme->format = AFFINE_SAVED_FP8;
    } else if (quantization.format == AFFINE_WEIGHT_FP4) {
        const bool is_nvfp4 = quantization.scale_type == AFFINE_SCALE_E4M3;
        scheme->format = is_nvfp4 ? AFFINE_SAVED_NVFP4 : AFFINE_SAVED_MXFP4;
        scheme->group_size = is_nvfp4 ? NVFP4_GROUP_SIZE : MXFP4_GROUP_SIZE;
    } else {
        return fail_unsupported(module, "");
    }
    return AFFINE_OK;
}

static int64_t count_saved_groups(const affine_saved_module *module)
{
    return module->scheme.group_size > 0 ? module->layer->in_features / module->scheme.group_size : 1;
}

/* Returns the index in the segment's row of the saved group `index`. */
static int64_t get_source_group(const affine_saved_module *module, int64_t index)
{
    return index * module->scheme.group_size / module->segment->matrix.quantization.group_size;
}

/* The product of an I8 scale and its super scale is exact in f32. */
static affine_dtype get_scale_dtype(const affine_saved_module *module)
{
    const affine_scale_type type = module->segment->matrix.quantization.scale_type;
    return type == AFFINE_SCALE_I8 ? AFFINE_F32 : (affine_dtype)type;
}

/* Adds row `row_index` of the module to `line`, the zero-initialized row of the saved tensor that it belongs to. */
typedef void row_encoder(const affine_saved_module *module, const affine_quantized_row *row, int64_t row_index,
                         uint8_t *line);

static void encode_codes(const affine_saved_module *module, const affine_quantized_row *row, int64_t row_index,
                         uint8_t *line)
{
    (void)row_index;
    const int64_t columns = module->layer->in_features;
    if (module->scheme.bits == 4) {
        for (int64_t j = 0; j < columns; j += 2) /* The codes are padded with zeros. */
            line[j / 2] = (uint8_t)(row->codes[j] | row->codes[j + 1] << 4);
        return;
    }
    /* Symmetric codes of 5 and 6 bits move to the zero point of 8 bits. */
    const bool is_symmetric_integer = module->scheme.format == AFFINE_SAVED_INTEGER && !module->scheme.has_zero_points;
    const int shift = is_symmetric_integer ? 128 - module->segment->matrix.quantization.zero_point : 0;
    for (int64_t j = 0; j < columns; j++)
        line[j] = (uint8_t)(row->codes[j] + shift);
}

static void encode_scales(const affine_saved_module *module, const affine_quantized_row *row, int64_t row_index,
                          uint8_t *line)
{
    (void)row_index;
    const affine_quantization quantization = module->segment->matrix.quantization;
    for (int64_t i = 0; i < count_saved_groups(module); i++) {
        const int64_t group = get_source_group(module, i);
        float scale = row->scales[group];
        if (quantization.scale_type == AFFINE_SCALE_I8)
            scale *= row->super_scales[group * quantization.group_size / AFFINE_SUPER_GROUP_SIZE];
        if (module->scheme.format == AFFINE_SAVED_NVFP4)
            line[i] = affine_encode_e4m3(scale);
        else if (module->scheme.format == AFFINE_SAVED_MXFP4)
            line[i] = (uint8_t)(isfinite(scale) ? ilogbf(scale) + E8M0_BIAS : E8M0_NAN);
        else
            affine_store(line, get_scale_dtype(module), i, scale);
    }
}

/* A 32-bit word holds one group's zero points of consecutive rows. */
static void encode_zero_points(const affine_saved_module *module, const affine_quantized_row *row, int64_t row_index,
                               uint8_t *line)
{
    const affine_quantization quantization = module->segment->matrix.quantization;
    const int64_t bit = row_index * module->scheme.bits % 32;
    for (int64_t i = 0; i < count_saved_groups(module); i++) {
        const int zero_point =
            quantization.has_zero_points ? row->zero_points[get_source_group(module, i)] : quantization.zero_point;
        line[4 * i + bit / 8] |= (uint8_t)(zero_point << bit % 8);
    }
}

static affine_status read_module_row(const affine_saved_module *module, affine_segment_reader *reader, int64_t index)
{
    return affine_read_segment_row(
        reader, affine_get_stored_row(module->layer, module->segment, module->part.first_row + index));
}

/* A saved tensor, each of whose rows ("lines") comes from `rows_per_line` rows of the module. */
typedef struct {
    const affine_saved_module *module;
    row_encoder *encode;
    int64_t rows_per_line, line_bytes;
    affine_segment_reader reader;
    uint8_t *buffer;
} line_writer;

static affine_status write_lines(line_writer *writer, affine_file *file)
{
    const affine_saved_module *module = writer->module;
    const int64_t capacity = affine_ceil_div(BUFFER_BYTES, writer->line_bytes);
    writer->buffer = malloc((size_t)(capacity * writer->line_bytes));
    if (!writer->buffer)
        return affine_fail_errno(ENOMEM);
    for (int64_t first = 0; first < module->part.rows; first += capacity * writer->rows_per_line) {
        const int64_t rows = affine_min(capacity * writer->rows_per_line, module->part.rows - first);
        const size_t size_bytes = (size_t)(affine_ceil_div(rows, writer->rows_per_line) * writer->line_bytes);
        memset(writer->buffer, 0, size_bytes);
        for (int64_t i = 0; i < rows; i++) {
            AFFINE_TRY(read_module_row(module, &writer->reader, first + i));
            writer->encode(module, &writer->reader.row, first + i,
                           writer->buffer + i / writer->rows_per_line * writer->line_bytes);
        }
        AFFINE_TRY(affine_file_write(file, writer->buffer, size_bytes));
    }
    return AFFINE_OK;
}

static affine_status generate_lines(affine_context *context, const affine_output_tensor *tensor, affine_file *file,
                                    row_encoder *encode, int64_t rows_per_line)
{
    line_writer writer = {tensor->argument, encode, rows_per_line,
                          .line_bytes = tensor->shape[1] * tensor->element_bytes};
    affine_status status =
        affine_segment_reader_open(context, writer.module->segment, writer.module->part.group, &writer.reader);
    if (status == AFFINE_OK)
        status = write_lines(&writer, file);
    affine_segment_reader_close(&writer.reader);
    free(writer.buffer);
    return status;
}

static affine_status generate_codes(affine_context *context, const affine_output_tensor *tensor, affine_file *file)
{
    return generate_lines(context, tensor, file, encode_codes, 1);
}

static affine_status generate_scales(affine_context *context, const affine_output_tensor *tensor, affine_file *file)
{
    return generate_lines(context, tensor, file, encode_scales, 1);
}

static affine_status generate_zero_points(affine_context *context, const affine_output_tensor *tensor,
                                          affine_file *file)
{
    const affine_saved_module *module = tensor->argument;
    return generate_lines(context, tensor, file, encode_zero_points, 32 / module->scheme.bits);
}

static affine_status generate_shape(affine_context *context, const affine_output_tensor *tensor, affine_file *file)
{
    (void)context;
    const affine_saved_module *module = tensor->argument;
    const int64_t shape[] = {module->part.rows, module->layer->in_features};
    return affine_file_write(file, shape, sizeof shape);
}

/* The library divides by one scale per tensor, so it must be the exact reciprocal of every row's. */
static affine_status find_global_scale(const affine_saved_module *module, affine_segment_reader *reader, float *scale)
{
    float row_scale = 1;
    for (int64_t i = 0; i < module->part.rows; i++) {
        AFFINE_TRY(read_module_row(module, reader, i));
        if (i > 0 && reader->row.row_scale != row_scale)
            return fail_unsupported(module, " (NVFP4) with several tensor scales");
        row_scale = reader->row.row_scale;
    }
    const float candidates[] = {1 / row_scale, nextafterf(1 / row_scale, 0), nextafterf(1 / row_scale, INFINITY)};
    for (size_t i = 0; i < AFFINE_COUNT(candidates); i++) {
        *scale = candidates[i];
        if (1 / *scale == row_scale)
            return AFFINE_OK;
    }
    return fail_unsupported(module, " (NVFP4) with a tensor scale that is not the reciprocal of an f32");
}

static affine_status generate_global_scale(affine_context *context, const affine_output_tensor *tensor,
                                           affine_file *file)
{
    const affine_saved_module *module = tensor->argument;
    affine_segment_reader reader;
    float scale;
    affine_status status = affine_segment_reader_open(context, module->segment, module->part.group, &reader);
    if (status == AFFINE_OK)
        status = find_global_scale(module, &reader, &scale);
    affine_segment_reader_close(&reader);
    return status == AFFINE_OK ? affine_file_write(file, &scale, sizeof scale) : status;
}

#define GENERATED(function, type_name, bytes, ...)                                                                     \
    (affine_output_tensor)                                                                                             \
    {                                                                                                                  \
        .rank = AFFINE_COUNT(((int64_t[]){__VA_ARGS__})), .shape = {__VA_ARGS__}, .generate = (function),              \
        .argument = module, .type = (type_name), .element_bytes = (int)(bytes)                                         \
    }

static affine_output_tensor make_scale_tensor(const affine_saved_module *module)
{
    const int64_t rows = module->part.rows, group_count = count_saved_groups(module);
    const affine_saved_format format = module->scheme.format;
    if (format == AFFINE_SAVED_MXFP4 || format == AFFINE_SAVED_NVFP4)
        return GENERATED(generate_scales, format == AFFINE_SAVED_MXFP4 ? "U8" : "F8_E4M3", 1, rows, group_count);
    const affine_dtype dtype = get_scale_dtype(module);
    return GENERATED(generate_scales, affine_get_safetensors_name(dtype), affine_get_size_bytes(dtype, 1), rows,
                     group_count);
}

bool affine_make_quantized_tensor(const affine_saved_module *module, int index, affine_output_tensor *tensor)
{
    const affine_saved_scheme scheme = module->scheme;
    const int64_t rows = module->part.rows, columns = module->layer->in_features, codes_per_word = 32 / scheme.bits;
    switch (index) {
    case WEIGHT:
        *tensor = GENERATED(generate_codes, "F8_E4M3", 1, rows, columns);
        return scheme.format == AFFINE_SAVED_FP8;
    case WEIGHT_PACKED:
        *tensor = scheme.format == AFFINE_SAVED_INTEGER
                      ? GENERATED(generate_codes, "I32", 4, rows, affine_ceil_div(columns, codes_per_word))
                      : GENERATED(generate_codes, "U8", 1, rows, columns / 2);
        return scheme.format != AFFINE_SAVED_FP8;
    case WEIGHT_SCALE:
        *tensor = make_scale_tensor(module);
        return true;
    case WEIGHT_ZERO_POINT:
        *tensor = GENERATED(generate_zero_points, "I32", 4, affine_ceil_div(rows, codes_per_word),
                            count_saved_groups(module));
        return scheme.has_zero_points;
    case WEIGHT_SHAPE:
        *tensor = GENERATED(generate_shape, "I64", 8, 2);
        return scheme.format == AFFINE_SAVED_INTEGER;
    default:
        *tensor = GENERATED(generate_global_scale, "F32", 4, 1);
        return scheme.format == AFFINE_SAVED_NVFP4;
    }
}

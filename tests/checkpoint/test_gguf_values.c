/* The values of GGUF tensors: random blocks against each type's formula. */
#include "checkpoint/files.h"
#include "checkpoint/gguf_writer.h"
#include "core/random.h"

#include <math.h>

static gguf_writer writer;

static const struct block_type {
    ggml_type id;
    int columns, bytes;
    int scale_offset, scale_count; /* of the f16 fields */
    affine_weight_format format;
} block_types[] = {
    {GGML_Q8_0, 32, 34, 0, 1, AFFINE_WEIGHT_INT8},   {GGML_Q4_0, 32, 18, 0, 1, AFFINE_WEIGHT_INT4},
    {GGML_Q4_1, 32, 20, 0, 2, AFFINE_WEIGHT_INT4},   {GGML_Q5_0, 32, 22, 0, 1, AFFINE_WEIGHT_INT5},
    {GGML_Q5_1, 32, 24, 0, 2, AFFINE_WEIGHT_INT5},   {GGML_IQ4_NL, 32, 18, 0, 1, AFFINE_WEIGHT_IQ4_NL},
    {GGML_MXFP4, 32, 17, 0, 0, AFFINE_WEIGHT_FP4},   {GGML_Q4_K, 256, 144, 0, 2, AFFINE_WEIGHT_INT4},
    {GGML_Q5_K, 256, 176, 0, 2, AFFINE_WEIGHT_INT5}, {GGML_Q6_K, 256, 210, 208, 1, AFFINE_WEIGHT_INT6},
};

static float compute_k_weight(const uint8_t *block, int i, bool has_fifth_bits, float d, float dmin)
{
    const uint8_t *s = block + 4, *qs = block + (has_fifth_bits ? 48 : 16);
    const int j = i / 32, fifth_bit = has_fifth_bits && block[16 + i % 32] >> j & 1;
    const int scale = j < 4 ? s[j] & 63 : (s[j + 4] & 15) | (s[j - 4] >> 6) << 4;
    const int minimum = j < 4 ? s[j + 4] & 63 : s[j + 4] >> 4 | (s[j] >> 6) << 4;
    const int code = (qs[32 * (j / 2) + i % 32] >> 4 * (j % 2) & 15) + 16 * fifth_bit;
    return d * (float)scale * (float)code - dmin * (float)minimum;
}

static float compute_q6_k_weight(const uint8_t *block, int i, float d)
{
    const int half = i / 128, r = i % 128;
    const int low = block[64 * half + r % 64] >> 4 * (r / 64) & 15;
    const int high = block[128 + 32 * half + r % 32] >> 2 * (r / 32) & 3;
    return d * (float)(int8_t)block[192 + i / 16] * (float)(low + 16 * high - 32);
}

/* Evaluates element `i` of a block on its own, in f32. */
static float compute_weight(const struct block_type *type, const uint8_t *block, int i)
{
    static const float iq4_nl[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    static const float e2m1[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const float d = (float)affine_load(block + type->scale_offset, AFFINE_F16, 0);
    const float m = (float)affine_load(block, AFFINE_F16, 1);
    if (type->columns == 256)
        return type->id == GGML_Q6_K ? compute_q6_k_weight(block, i, d)
                                     : compute_k_weight(block, i, type->id == GGML_Q5_K, d, m);
    if (type->id == GGML_Q8_0)
        return d * (float)(int8_t)block[2 + i];
    int code = block[type->bytes - 16 + i % 16] >> 4 * (i / 16) & 15;
    if (type->id == GGML_MXFP4)
        return ldexpf(code & 8 ? -e2m1[code & 7] : e2m1[code], block[0] - 127);
    if (type->id == GGML_IQ4_NL)
        return d * iq4_nl[code];
    const bool has_fifth_bits = type->format == AFFINE_WEIGHT_INT5;
    code += has_fifth_bits ? 16 * (block[type->bytes - 20 + i / 8] >> i % 8 & 1) : 0;
    return type->scale_count == 2 ? d * (float)code + m : d * (float)(code - (has_fifth_bits ? 16 : 8));
}

/* Appends random blocks with finite weights, and returns those weights. The scales include subnormal and negative ones.
 */
static double *put_random_blocks(const struct block_type *type, int64_t element_count)
{
    double *weights = test_allocate_array((size_t)element_count, sizeof *weights);
    gguf_put_data(&writer, 32, NULL, 0);
    for (int64_t first = 0; first < element_count; first += type->columns) {
        uint8_t block[256] = {0};
        for (int i = 0; i < type->bytes; i++)
            block[i] = (uint8_t)affine_random(test_seed, writer.size + (uint64_t)i);
        for (int i = 0; i < type->scale_count; i++)
            block[type->scale_offset + 2 * i + 1] &= 0xBF;
        if (type->id == GGML_MXFP4)
            block[0] = first == 0 ? 0 : block[0] % 253;
        for (int i = 0; i < type->columns; i++)
            weights[first + i] = compute_weight(type, block, i);
        gguf_put_bytes(&writer, block, (size_t)type->bytes);
    }
    return weights;
}

static affine_tensor create_tensor_like(const affine_checkpoint_entry *entry)
{
    return test_create_tensor_from_shape(test_context, AFFINE_F32, NULL, entry->rank, entry->shape);
}

/* Asserts that reading the weight and loading it as a layer both give exactly `expected`. */
static affine_linear_info assert_exact_values(const affine_checkpoint *checkpoint, const char *key,
                                              const double *expected)
{
    const affine_checkpoint_entry *entry = affine_checkpoint_find(checkpoint, key);
    affine_tensor read = create_tensor_like(entry), dequantized = create_tensor_like(entry);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, key, &read));
    assert_values(test_context, &read, expected, 0);
    affine_linear *layer;
    assert_ok(affine_linear_load(test_context, checkpoint, NULL,
                                 &OPTIONS(.weight_key = key, .experts = entry->rank == 3), &layer));
    assert_ok(affine_linear_dequantize(test_context, layer, &dequantized));
    assert_values(test_context, &dequantized, expected, 0);
    const affine_linear_info info = affine_linear_get_info(layer);
    affine_linear_destroy(layer);
    test_free_tensors(test_context, &read, &dequantized);
    return info;
}

static void test_block_types_are_lossless_and_stay_quantized(void **state)
{
    for (size_t i = 0; i < 2 * AFFINE_COUNT(block_types); i++) {
        const struct block_type *type = &block_types[i / 2];
        const bool is_stacked = i % 2;
        const uint64_t dimensions[] = {3 * (uint64_t)type->columns, is_stacked ? 19 : 32, is_stacked ? 3 : 1};
        gguf_begin(&writer, 1, 0);
        gguf_put_tensor_entry(&writer, "a.weight", type->id, 0, 2 + is_stacked, dimensions);
        double *expected = put_random_blocks(type, (int64_t)(dimensions[0] * dimensions[1] * dimensions[2]));
        write_bytes("model.gguf", writer.bytes, writer.size);
        affine_checkpoint *checkpoint = open_checkpoint("model.gguf");
        const affine_linear_info info = assert_exact_values(checkpoint, "a.weight", expected);
        assert_int_equal(info.format, type->format);
        if (!is_stacked)
            assert_true((double)info.weight_bytes <= 1.1 * (double)(3 * dimensions[1] * (uint64_t)type->bytes));
        affine_checkpoint_close(checkpoint);
        free(expected);
    }
}

static void test_unsupported_type_fails_only_its_tensor(void **state)
{
    gguf_begin(&writer, 3, 0);
    gguf_put_tensor(&writer, "a.weight", GGML_F16, 0, 1, 1);
    gguf_put_tensor(&writer, "b.weight", GGML_Q2_K, 32, 256, 1);
    gguf_put_tensor(&writer, "c.weight", 77, 128, 256, 1);
    gguf_put_data(&writer, 32, (uint16_t[100]){0x4200}, 200);
    write_bytes("model.gguf", writer.bytes, writer.size);
    affine_checkpoint *checkpoint = open_checkpoint("model.gguf");
    assert_exact_values(checkpoint, "a.weight", &(double){3});
    affine_tensor tensor = create_tensor_like(affine_checkpoint_find(checkpoint, "c.weight"));
    assert_error(affine_checkpoint_read(test_context, checkpoint, "c.weight", &tensor), AFFINE_ERROR_UNSUPPORTED,
                 "\"c.weight\" has the GGUF type GGML_TYPE_77");
    assert_error(load_expecting_failure("model.gguf", "b", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED,
                 "\"b.weight\" has the GGUF type Q2_K");
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

static void test_saving_over_a_gguf_file_is_refused(void **state)
{
    gguf_begin(&writer, 1, 0);
    gguf_put_tensor(&writer, "a.weight", GGML_F32, 0, 2, 2);
    gguf_put_data(&writer, 32, NULL, 16);
    write_bytes("model.gguf", writer.bytes, writer.size);
    write_symlink("model.safetensors", "model.gguf");
    affine_linear *loaded = load_layer("model.gguf", "a", OPTIONS(0)), *created = create_layer(AFFINE_F32, 2, 2, false);
    assert_error(save_layer("model.gguf", "a", loaded), AFFINE_ERROR_FILE, "is a GGUF file");
    assert_error(save_layer("model.safetensors", "b", created), AFFINE_ERROR_FILE, "is a GGUF file");
    size_t size;
    char *bytes = read_bytes("model.gguf", &size);
    assert_int_equal(size, writer.size);
    assert_memory_equal(bytes, writer.bytes, size);
    free(bytes);
    affine_linear_destroy(loaded);
    affine_linear_destroy(created);
}

TEST_MAIN(temp_directory_test(test_block_types_are_lossless_and_stay_quantized),
          temp_directory_test(test_unsupported_type_fails_only_its_tensor),
          temp_directory_test(test_saving_over_a_gguf_file_is_refused))

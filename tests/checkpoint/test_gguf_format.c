/* The GGUF container: metadata, split files, directories and damaged files. */
#include "checkpoint/files.h"
#include "checkpoint/gguf_writer.h"

#include <unistd.h>

static gguf_writer writer;

static void write_file(const char *path)
{
    write_bytes(path, writer.bytes, writer.size);
}

/* Ends the header with `data_bytes` of data, and asserts that the file is refused. */
#define assert_refused(data_bytes, expected_message)                                                                   \
    do {                                                                                                               \
        gguf_put_data(&writer, 32, NULL, data_bytes);                                                                  \
        write_file("model.gguf");                                                                                      \
        assert_open_fails("model.gguf", expected_message);                                                             \
    } while (0)

/* Ends the header with one F32 [1, 1] tensor. */
static void put_only_tensor(const char *key, size_t alignment, float value)
{
    gguf_put_tensor(&writer, key, GGML_F32, 0, 1, 1);
    gguf_put_data(&writer, alignment, &value, sizeof value);
}

static void write_part(const char *path, int part_index, int part_count, int tensor_count, const char *key, float value)
{
    gguf_begin(&writer, 1, 3);
    gguf_put_split(&writer, part_index, part_count, tensor_count);
    put_only_tensor(key, 32, value);
    write_file(path);
}

static void assert_tensor_value(const char *path, const char *key, double expected)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, NULL, 1, 1);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, key, &tensor));
    assert_values(test_context, &tensor, &expected, 0);
    test_free_tensors(test_context, &tensor);
    affine_checkpoint_close(checkpoint);
}

static void test_every_scalar_type_has_its_exact_value(void **state)
{
    static const struct {
        gguf_value_type type;
        uint64_t bits;
        const char *text;
        double number;
    } cases[] = {
        {GGUF_U8, 0xFF, "255", 255},
        {GGUF_I8, 0x80, "-128", -128},
        {GGUF_U16, 0xFFFF, "65535", 65535},
        {GGUF_I16, 0xFFFE, "-2", -2},
        {GGUF_U32, 0xFFFFFFFF, "4294967295", 4294967295},
        {GGUF_I32, 0xFFFFFFFD, "-3", -3},
        {GGUF_F32, 0x3727C5AC, "9.9999997473787516e-06", 1e-5F},
        {GGUF_BOOL, 1, "1", 1},
        {GGUF_U64, UINT64_MAX, "18446744073709551615", 0x1p64},
        {GGUF_I64, UINT64_C(1) << 63, "-9223372036854775808", -0x1p63},
        {GGUF_F64, 0x8010000000000000, "-2.2250738585072014e-308", -0x1p-1022},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        gguf_begin(&writer, 0, 1);
        gguf_put_scalar(&writer, "key", cases[i].type, cases[i].bits);
        write_file("model.gguf");
        affine_checkpoint *checkpoint = open_checkpoint("model.gguf");
        double number;
        assert_string_equal(affine_checkpoint_get_string(checkpoint, "key"), cases[i].text);
        assert_ok(affine_checkpoint_get_number(checkpoint, "key", &number));
        assert_near(number, cases[i].number, 0);
        affine_checkpoint_close(checkpoint);
    }
}

static void test_strings_and_arrays_longer_than_the_read_buffer(void **state)
{
    static char chat_template[40000];
    for (size_t i = 0; i + 1 < sizeof chat_template; i++)
        chat_template[i] = (char)('a' + i % 23);
    gguf_begin(&writer, 1, 4);
    gguf_put_array(&writer, "tokens", GGUF_STRING, 3000);
    for (int i = 0; i < 3000; i++)
        gguf_put_string(&writer, &"token"[i % 6]);
    gguf_put_array(&writer, "scores", GGUF_F32, 5000);
    gguf_put_bytes(&writer, NULL, 20000);
    gguf_put_key(&writer, "template", GGUF_STRING);
    gguf_put_string(&writer, chat_template);
    gguf_put_scalar(&writer, "general.alignment", GGUF_U32, 4096);
    put_only_tensor("a", 4096, 7);
    writer.bytes[4] = 2; /* Version 2 has the same layout. */
    write_file("blob");
    assert_tensor_value("blob", "a", 7);

    affine_checkpoint *checkpoint = open_checkpoint("blob");
    double number = 5;
    assert_string_equal(affine_checkpoint_get_string(checkpoint, "template"), chat_template);
    assert_null(affine_checkpoint_get_string(checkpoint, "tokens"));
    assert_null(affine_checkpoint_get_string(checkpoint, "absent"));
    assert_error(affine_checkpoint_get_number(checkpoint, "scores", &number), AFFINE_ERROR_FILE, "is an array");
    assert_error(affine_checkpoint_get_number(checkpoint, "template", &number), AFFINE_ERROR_FILE, "not a number");
    assert_error(affine_checkpoint_get_number(checkpoint, "absent", &number), AFFINE_ERROR_FILE, "key \"absent\"");
    assert_near(number, 5, 0);
    affine_checkpoint_close(checkpoint);
}

static void test_safetensors_metadata(void **state)
{
    write_safetensors("model.safetensors", "{'__metadata__':{'step':'1200','name':'12 layers','empty':''}}", "", 0);
    affine_checkpoint *checkpoint = open_checkpoint(".");
    double number;
    assert_string_equal(affine_checkpoint_get_string(checkpoint, "name"), "12 layers");
    assert_ok(affine_checkpoint_get_number(checkpoint, "step", &number));
    assert_near(number, 1200, 0);
    assert_error(affine_checkpoint_get_number(checkpoint, "name", &number), AFFINE_ERROR_FILE, "\"12 layers\", not a");
    assert_error(affine_checkpoint_get_number(checkpoint, "empty", &number), AFFINE_ERROR_FILE, "not a number");
    affine_checkpoint_close(checkpoint);
}

static void test_damaged_counts_and_versions_are_refused(void **state)
{
    gguf_begin(&writer, 0, 0);
    writer.bytes[4] = 1;
    assert_refused(0, "version is 1,");
    memcpy(writer.bytes + 4, (uint8_t[]){0, 0, 0, 3}, 4);
    assert_refused(0, "big-endian");
    gguf_begin(&writer, UINT64_MAX, 0);
    assert_refused(0, "18446744073709551615 tensors, over the limit");
    gguf_begin(&writer, 0, 1000001);
    assert_refused(0, "1000001 metadata pairs, over the limit");
    gguf_begin(&writer, 0, 1);
    gguf_put_integer(&writer, 70000, 8);
    assert_refused(80000, "70000 bytes, over the limit of 65535");
}

static void test_damaged_metadata_is_refused(void **state)
{
    gguf_begin(&writer, 0, 1);
    gguf_put_key(&writer, "key", (gguf_value_type)13);
    assert_refused(0, "\"key\": the value type 13");
    gguf_begin(&writer, 0, 1);
    gguf_put_array(&writer, "key", GGUF_ARRAY, 0);
    assert_refused(0, "\"key\": the value is an array of arrays");
    gguf_begin(&writer, 0, 1);
    gguf_put_array(&writer, "key", GGUF_F64, UINT64_C(1) << 61);
    assert_refused(0, "\"key\": the file is truncated or damaged: 2305843009213693952 array elements");
    gguf_begin(&writer, 0, 1);
    gguf_put_key(&writer, "key", GGUF_STRING);
    gguf_put_integer(&writer, UINT64_MAX, 8);
    assert_refused(0, "18446744073709551615 bytes of a string");
    gguf_begin(&writer, 0, 2);
    gguf_put_scalar(&writer, "key", GGUF_U8, 0);
    gguf_put_array(&writer, "key", GGUF_U8, 0);
    assert_refused(0, "\"key\": duplicate metadata key");
    static const struct {
        uint64_t bits;
        const char *expected_message;
    } alignments[] = {{0, "alignment is 0,"}, {48, "alignment is 48,"}, {0xFFFFFFE0, "alignment is \"-32\""}};
    for (size_t i = 0; i < AFFINE_COUNT(alignments); i++) {
        gguf_begin(&writer, 0, 1);
        gguf_put_scalar(&writer, "general.alignment", GGUF_I32, alignments[i].bits);
        assert_refused(0, alignments[i].expected_message);
    }
}

static void test_header_over_the_limit_is_refused_before_it_is_read(void **state)
{
    gguf_begin(&writer, 0, 1);
    gguf_put_array(&writer, "tokens", GGUF_STRING, UINT64_C(1) << 30);
    write_file("model.gguf");
    assert_int_equal(truncate("model.gguf", INT64_C(1) << 34), 0);
    assert_open_fails("model.gguf", "1073741824 array elements at offset 54 take the header over the limit");
}

static void test_damaged_tensor_entries_are_refused(void **state)
{
    static const struct {
        const char *key;
        ggml_type type;
        uint64_t offset, rank, dimensions[5];
        const char *expected_message;
    } cases[] = {
        {"b", GGML_F32, 64, 5, {1, 1, 1, 1, 1}, "\"b\": the rank is 5"},
        {"b", GGML_F32, 64, 2, {UINT64_C(1) << 32, UINT64_C(1) << 32}, "overflows at a dimension of 4294967296"},
        {"b", GGML_F32, 64, 2, {0, UINT64_MAX}, "overflows at a dimension of 18446744073709551615"},
        {"b", GGML_Q4_K, 64, 2, {128, 2}, "[2, 128], but a row of Q4_K is a multiple of 256"},
        {"b", GGML_F32, UINT64_MAX - 31, 1, {1}, "\"b\": the offset 18446744073709551584"},
        {"b", GGML_F32, 68, 1, {1}, "\"b\" starts at offset 68, which is not a multiple of the alignment 32"},
        {"b", GGML_F32, 32, 1, {1}, "\"b\" starts at offset 32, which overlaps \"a\""},
        {"b", GGML_Q2_K, 64, 1, {256}, "truncated: \"b\" ends at offset 148, and the data has 128 bytes"},
        {"a", GGML_F32, 64, 1, {1}, "\"a\": duplicate key"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        gguf_begin(&writer, 2, 0);
        gguf_put_tensor(&writer, "a", GGML_F32, 0, 16);
        gguf_put_tensor_entry(&writer, cases[i].key, cases[i].type, cases[i].offset, cases[i].rank,
                              cases[i].dimensions);
        assert_refused(128, cases[i].expected_message);
    }
}

static void test_every_truncation_is_refused(void **state)
{
    gguf_begin(&writer, 1, 1);
    gguf_put_array(&writer, "key", GGUF_STRING, 1);
    gguf_put_string(&writer, "token");
    put_only_tensor("a", 32, 1);
    while (--writer.size > 0) {
        write_file("model.gguf");
        assert_open_fails("model.gguf", "truncated");
    }
}

static void test_any_part_or_the_directory_opens_a_split_model(void **state)
{
    gguf_begin(&writer, 0, 4); /* The first part may hold only the metadata. */
    gguf_put_split(&writer, 0, 3, 2);
    gguf_put_scalar(&writer, "llama.block_count", GGUF_U32, 30);
    write_file("blobs/0");
    write_symlink("model/m-00001-of-00003.gguf", "../blobs/0");
    write_part("model/m-00002-of-00003.gguf", 1, 3, 2, "b", 2);
    write_part("model/m-00003-of-00003.gguf", 2, 3, 2, "a", 3);
    write_part("model/mmproj-F16.gguf", 0, 0, 0, "a", 4);
    static const char *const paths[] = {"model", "model/m-00001-of-00003.gguf", "model/m-00003-of-00003.gguf"};
    for (size_t i = 0; i < AFFINE_COUNT(paths); i++) {
        assert_tensor_value(paths[i], "b", 2);
        assert_tensor_value(paths[i], "a", 3);
        affine_checkpoint *checkpoint = open_checkpoint(paths[i]);
        assert_string_equal(affine_checkpoint_get_string(checkpoint, "llama.block_count"), "30");
        affine_checkpoint_close(checkpoint);
    }
    assert_open_fails("blobs/0", "the name must end with -00001-of-00003.gguf");
}

static void test_missing_or_foreign_part_is_refused(void **state)
{
    const char *first = "m-00001-of-00002.gguf", *second = "m-00002-of-00002.gguf";
    write_part(second, 1, 2, 2, "b", 0);
    assert_open_fails(".", "part \"m-00001-of-00002.gguf\": No such file");
    write_text(first, "<html>");
    assert_open_fails(second, "part \"m-00001-of-00002.gguf\": it is not GGUF");
    write_part(first, 1, 2, 2, "a", 0);
    assert_open_fails(second, "are 1, 2 and 2, but must be 0, 2 and 2");
    write_part(first, 0, 2, 2, "b", 0);
    assert_open_fails(second, "\"b\": duplicate key");
    write_part(first, 0, 2, 3, "a", 0);
    write_part(second, 1, 2, 3, "b", 0);
    assert_open_fails(first, "split.tensors.count is 3, but the parts hold 2");
    write_part("m-00003-of-00002.gguf", 2, 2, 3, "c", 0);
    assert_open_fails("m-00003-of-00002.gguf", "split.no is 2, but split.count is 2");
}

static void test_directory_must_hold_one_model(void **state)
{
    write_part("mmproj.gguf", 0, 0, 0, "a", 1);
    assert_tensor_value(".", "a", 1);
    write_part("m-Q4_0.gguf", 0, 0, 0, "a", 2);
    assert_tensor_value(".", "a", 2);
    write_part("m-Q8_0.gguf", 0, 0, 0, "a", 3);
    assert_open_fails(".", "2 GGUF models, so pass the path of one: \"m-Q4_0.gguf\", \"m-Q8_0.gguf\"");
    write_safetensors("m.safetensors", "{'a':{'dtype':'F32','shape':[1,1],'data_offsets':[0,4]}}", &(float){4}, 4);
    assert_tensor_value(".", "a", 4);
}

TEST_MAIN(temp_directory_test(test_every_scalar_type_has_its_exact_value),
          temp_directory_test(test_strings_and_arrays_longer_than_the_read_buffer),
          temp_directory_test(test_safetensors_metadata),
          temp_directory_test(test_damaged_counts_and_versions_are_refused),
          temp_directory_test(test_damaged_metadata_is_refused),
          temp_directory_test(test_header_over_the_limit_is_refused_before_it_is_read),
          temp_directory_test(test_damaged_tensor_entries_are_refused),
          temp_directory_test(test_every_truncation_is_refused),
          temp_directory_test(test_any_part_or_the_directory_opens_a_split_model),
          temp_directory_test(test_missing_or_foreign_part_is_refused),
          temp_directory_test(test_directory_must_hold_one_model))

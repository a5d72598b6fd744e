/* Validation of a single safetensors file, and its error messages. */
#include "checkpoint/files.h"

#include <math.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRY(type, shape, offsets) "{'dtype':'" type "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define PAIR ENTRY("F32", "2", "0,8")
#define FIELDS "'dtype':'F32','shape':[2],'data_offsets':[0,8]"

static const float pair[] = {1.5F, -2.25F};

static void assert_reads_pair(const affine_checkpoint *checkpoint, const char *key)
{
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, NULL, 2);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, key, &tensor));
    assert_values(test_context, &tensor, ((double[]){1.5, -2.25}), 0);
    test_free_tensors(test_context, &tensor);
}

static void test_corrupt_header_is_rejected(void **state)
{
    static const struct {
        const char *header;
        int64_t size;
        const char *expected_message;
    } cases[] = {
        {"[]", 0, "expected an object at byte 0"},
        {"{", 0, "found end of input"},
        {"{'a", 0, "expected a string character or closing quote at byte 3 of the JSON but found end of input"},
        {"{} x", 0, "expected end of input at byte 3"},
        {"{}{}", 0, "expected end of input"},
        {"{'a':" PAIR ",}", 8, "expected a string"},
        {"{'a' " PAIR "}", 8, "expected a colon"},
        {"{'a':" PAIR " 'b'}", 8, "expected a comma"},
        {"{'\xFF':" PAIR "}", 8, "expected valid UTF-8 at byte 2"},
        {"{'\xC0\xA0':" PAIR "}", 8, "valid UTF-8"},
        {"{'a\n':" PAIR "}", 8, "a string character or closing quote"},
        {"{'\\q':" PAIR "}", 8, "a valid escape"},
        {"{'\\ud800':" PAIR "}", 8, "surrogate pair"},
        {"{'a':null}", 0, "\"a\": expected an object"},
        {"{'a':{'shape':[2],'data_offsets':[0,8]}}", 8, "\"a\": the entry is missing a dtype"},
        {"{'a':{'dtype':'F32','data_offsets':[0,8]}}", 8, "missing a shape"},
        {"{'a':{'dtype':'F32','shape':[2]}}", 8, "missing two data_offsets"},
        {"{'a':{'dtype':4,'shape':[2],'data_offsets':[0,8]}}", 8, "\"dtype\": expected a string"},
        {"{'a':{'dtype':'F32','shape':2,'data_offsets':[0,8]}}", 8, "\"shape\": expected an array"},
        {"{'a':{" FIELDS ",'extra':[1,}}", 8, "\"extra\": expected a value"},
        {"{'a':" ENTRY("F32", "2", "8") "}", 8, "missing two data_offsets"},
        {"{'a':" ENTRY("F32", "2", "0,8,8") "}", 8, "limit of 2 elements"},
        {"{'a':" ENTRY("F32", "-2", "0,8") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "2.0", "0,8") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "2e0", "0,8") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "02", "0,8") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "2,", "0,8") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "2", "0,18446744073709551624") "}", 8, "expected an integer"},
        {"{'a':" ENTRY("F32", "2", "8,0") "}", 8, "descending order"},
        /* A double would round this to 2^53. */
        {"{'a':" ENTRY("U8", "9007199254740993", "0,9007199254740992") "}", 8, "requires 9007199254740993 bytes"},
        {"{'a':" PAIR ",'a':" ENTRY("F32", "2", "8,16") "}", 16, "\"a\": duplicate key"},
        {"{'a':" PAIR ",'\\u0061':" ENTRY("F32", "2", "8,16") "}", 16, "\"a\": duplicate key"},
        {"{'a':{" FIELDS ",'shape':[2]}}", 8, "\"shape\": duplicate key"},
        {"{'a':{" FIELDS ",'dtype':'F32'}}", 8, "\"dtype\": duplicate key"},
        {"{'a':{" FIELDS ",'data_offsets':[0,8]}}", 8, "\"data_offsets\": duplicate key"},
        {"{'__metadata__':{},'__metadata__':{}}", 0, "duplicate key"},
        {"{'__metadata__':{'step':7}}", 0, "\"__metadata__\": \"step\": expected a string"},
        {"{'__metadata__':'pt'}", 0, "expected an object"},
        {"{'a':" ENTRY("F32", "2", "4,12") "}", 12, "offset 4, not 0, which leaves unused bytes"},
        {"{'a':" PAIR ",'b':" ENTRY("F32", "2", "12,20") "}", 20, "\"b\" starts at offset 12, not 8"},
        {"{'a':" PAIR ",'b':" ENTRY("F32", "2", "4,12") "}", 12, "overlaps"},
        {"{'a':" PAIR ",'b':" PAIR "}", 8, "overlaps"},
        {"{'a':" PAIR ",'b':" ENTRY("F32", "0", "4,4") "}", 8, "overlaps"},
        {"{'a':" PAIR "}", 9, "trailing bytes: its header describes 8 bytes of data and 9 follow"},
        {"{}", 1, "trailing bytes"},
        {"{'a':" PAIR "}", 7, "truncated: its header describes 8 bytes of data and 7 follow"},
        {"{'a':" ENTRY("F32", "3", "0,8") "}", 8, "F32 [3] requires 12 bytes but its data_offsets span 8"},
        {"{'a':" ENTRY("F32", "4294967296,4294967296", "0,0") "}", 0, "overflows"},
        {"{'a':" ENTRY("F32", "576460752303423488", "0,0") "}", 0, "overflows"},
        {"{'a':" ENTRY("F4", "3", "0,2") "}", 2, "not a multiple of 8 bits"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_safetensors("file", cases[i].header, NULL, cases[i].size);
        assert_open_fails("file", cases[i].expected_message);
        assert_non_null(strstr(affine_last_error(), "\"file\": "));
    }
    write_bytes("file", "\3\0\0\0\0\0\0\0{}\0", 11);
    assert_open_fails("file", "expected end of input");
}

static void test_unusual_valid_header_loads(void **state)
{
    static const struct {
        const char *header, *key;
    } cases[] = {
        {"{'a':" PAIR "}", "a"},
        {"{'a':" PAIR "} \t\r\n", "a"},
        {" \t\r\n{'a':" PAIR "}", "a"},
        {"{ 'a' : { 'data_offsets' : [ 0 , 8 ] ,\n 'shape' : [ 2 ] , 'dtype' : 'F32' } }", "a"},
        {"{'a':{'n':-1.5e3,'o':{'p':[null,true,'\\u0000']}," FIELDS ",'q':18446744073709551615}}", "a"},
        {"{'a':{'\\u0064type':'F\\u00332','shape':[2],'data_offsets':[0,8]}}", "a"},
        {"{'__metadata__':{},'a':" PAIR "}", "a"},
        {"{'__metadata__':null,'a':" PAIR "}", "a"},
        {"{'a':" PAIR ",'__metadata__':{'format':'pt','note':'{\\'x\\': \xC3\xA9}'}}", "a"},
        {"{'':" PAIR "}", ""},
        {"{'a\\'\\\\\\/\\tb':" PAIR "}", "a\"\\/\tb"},
        {"{'\\u00e9\\ud83d\\ude00\xE5\xB1\x82':" PAIR "}", "\xC3\xA9\xF0\x9F\x98\x80\xE5\xB1\x82"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_safetensors("file", cases[i].header, pair, sizeof pair);
        affine_checkpoint *checkpoint = open_checkpoint("file");
        assert_int_equal(affine_checkpoint_count(checkpoint), 1);
        assert_reads_pair(checkpoint, cases[i].key);
        affine_checkpoint_close(checkpoint);
    }
}

static void test_truncated_file_is_rejected_at_every_size(void **state)
{
    write_safetensors("file", "{'a':" PAIR "}", pair, sizeof pair);
    struct stat status;
    assert_int_equal(stat("file", &status), 0);
    for (off_t size = status.st_size - 1; size >= 0; size--) {
        assert_int_equal(truncate("file", size), 0);
        assert_open_fails("file", size ? "truncated" : "empty");
    }
}

static void test_other_file_format_is_named_in_error(void **state)
{
    static const char *const cases[][2] = {
        {"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90868376\n", "git lfs pull"},
        {"\n<!DOCTYPE html><html><title>404</title></html>", "HTML"},
        {"PK\3\4\1\1\10\10archive/data.pkl", "torch.save"},
        {"\x80\2\x8A\nl\xFC\x9C\x46", "pickle"},
        {"GGUF\3\1\1\1\1", "GGUF"},
        {"Entry not found", "not safetensors: it starts with \"Entry no\""},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_text("model.safetensors", cases[i][0]);
        assert_open_fails("model.safetensors", cases[i][1]);
    }
    write_bytes("zeros", (char[64]){0}, 64);
    assert_open_fails("zeros", "incomplete download");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_open_fails("pipe", "not a regular file");
    assert_open_fails("absent", "\"absent\": No such file");
    assert_open_fails("", "No such file");
}

/* Header sizes whose bytes equal another format's signature. */
static void test_header_size_matching_signature_is_accepted(void **state)
{
    static const int lengths[] = {'<', 0x280, 0x8B1F};
    for (size_t i = 0; i < AFFINE_COUNT(lengths); i++) {
        char *header;
        assert_int_equal(asprintf(&header, "%-*s", lengths[i], "{'a':" PAIR "}"), lengths[i]);
        write_safetensors("file", header, pair, sizeof pair);
        affine_checkpoint_close(open_checkpoint("file"));
        free(header);
    }
}

static void test_dtype_bit_width_is_validated(void **state)
{
    static const struct {
        int bits;
        const char *names[8];
    } widths[] = {
        {4, {"F4"}},
        {6, {"F6_E2M3", "F6_E3M2"}},
        {8, {"BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}},
        {16, {"I16", "U16", "F16", "BF16"}},
        {32, {"I32", "U32", "F32"}},
        {64, {"I64", "U64", "F64", "C64"}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(widths); i++)
        for (size_t j = 0; j < 8 && widths[i].names[j]; j++) {
            char header[128];
            snprintf(header, sizeof header, "{'a':" ENTRY("%s", "8", "0,%d") "}", widths[i].names[j], widths[i].bits);
            write_safetensors("file", header, NULL, widths[i].bits);
            affine_checkpoint_close(open_checkpoint("file"));
            snprintf(header, sizeof header, "{'a':" ENTRY("%s", "4", "0,%d") "}", widths[i].names[j], widths[i].bits);
            write_safetensors("file", header, NULL, widths[i].bits);
            assert_open_fails("file", "data_offsets span");
        }
}

static void test_entries_are_sorted_by_key(void **state)
{
    const float data[] = {NAN, -INFINITY, 0, 1.5F, -2.25F};
    write_safetensors(
        "file",
        "{'z':" ENTRY("F32", "", "0,4") ",'a\\u0000b':" ENTRY("I8", "2,2", "8,12") ",'new':" ENTRY(
            "F2_E1M0", "0",
            "8,8") ",'a':" ENTRY("F32", "2", "12,20") ",'empty':" ENTRY("BF16", "2,0", "4,4") ","
                                                                                              "'inf':" ENTRY("F32", "",
                                                                                                             "4,8") "}",
        data, sizeof data);
    affine_checkpoint *checkpoint = open_checkpoint("file");
    static const char *const keys[] = {"a", "a", "empty", "inf", "new", "z"};
    assert_int_equal(affine_checkpoint_count(checkpoint), 6);
    for (size_t i = 0; i < 6; i++)
        assert_string_equal(affine_checkpoint_at(checkpoint, i)->key, keys[i]);
    assert_null(affine_checkpoint_at(checkpoint, 6));

    const affine_checkpoint_entry *with_nul = affine_checkpoint_at(checkpoint, 1);
    assert_int_equal(with_nul->key_length, 3);
    assert_memory_equal(with_nul->key, "a\0b", 4);
    assert_string_equal(with_nul->type, "I8");
    assert_false(with_nul->readable);
    const affine_checkpoint_entry *empty = affine_checkpoint_find(checkpoint, "empty");
    assert_true(empty->readable && empty->dtype == AFFINE_BF16 && empty->rank == 2);
    assert_memory_equal(empty->shape, ((int64_t[]){2, 0}), 2 * sizeof(int64_t));
    assert_null(affine_checkpoint_find(checkpoint, "b"));

    affine_tensor scalar = test_create_tensor_from_shape(test_context, AFFINE_F16, NULL, 0, NULL);
    affine_tensor empty_tensor = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 0);
    assert_reads_pair(checkpoint, "a");
    assert_ok(affine_checkpoint_read(test_context, checkpoint, "z", &scalar));
    assert_values(test_context, &scalar, (double[]){NAN}, 0);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, "inf", &scalar));
    assert_values(test_context, &scalar, (double[]){-INFINITY}, 0);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, "empty", &empty_tensor));
    assert_error(affine_checkpoint_read(test_context, checkpoint, "new", &empty_tensor), AFFINE_ERROR_UNSUPPORTED,
                 "\"new\" has dtype \"F2_E1M0\"");
    test_free_tensors(test_context, &scalar, &empty_tensor);
    affine_checkpoint_close(checkpoint);
}

static void test_open_file_without_tensors(void **state)
{
    write_safetensors("file", "{}", NULL, 0);
    affine_checkpoint *checkpoint = open_checkpoint("file");
    affine_linear *layer;
    assert_int_equal(affine_checkpoint_count(checkpoint), 0);
    assert_null(affine_checkpoint_find(checkpoint, "weight"));
    assert_error(affine_linear_load(test_context, checkpoint, "", NULL, &layer), AFFINE_ERROR_FILE, "it is empty");
    affine_checkpoint_close(checkpoint);
}

/* Writes a header of `prefix`, `repeat_count` copies of `unit`, and `suffix`. */
static void write_repeated_header(const char *prefix, const char *unit, size_t repeat_count, const char *suffix,
                                  int64_t size)
{
    char *header = test_allocate_array(strlen(prefix) + repeat_count * strlen(unit) + strlen(suffix), 1);
    char *end = stpcpy(header, prefix);
    for (size_t i = 0; i < repeat_count; i++)
        end = stpcpy(end, unit);
    stpcpy(end, suffix);
    write_safetensors("file", header, NULL, size);
    free(header);
}

static void test_header_limits_at_boundary(void **state)
{
    write_repeated_header("{'a':{'dtype':'U8','data_offsets':[0,1],'shape':[1", ",1", 63, "]}}", 1);
    affine_checkpoint_close(open_checkpoint("file"));
    write_repeated_header("{'a':{'dtype':'U8','data_offsets':[0,1],'shape':[1", ",1", 64, "]}}", 1);
    assert_open_fails("file", "\"shape\": the array exceeds the limit of 64");

    write_repeated_header("{'a':{" FIELDS ",'extra':[0", ",0", 1 << 19, "]}}", 8);
    affine_checkpoint_close(open_checkpoint("file"));
    write_repeated_header("{'a':{" FIELDS ",'extra':", "[", 100000, "}}", 8);
    assert_open_fails("file", "exceeds the limit of 128 levels");
    write_repeated_header("{'__metadata__':{'tags':'", "\\n", 1 << 20, "'}}", 0);
    affine_checkpoint_close(open_checkpoint("file"));

    write_bytes("file", &(uint64_t){100000001}, 8);
    assert_int_equal(truncate("file", 200000000), 0);
    assert_open_fails("file", "100000001, over the limit of 100000000 bytes");
    write_bytes("file", &(uint64_t){100000000}, 8);
    assert_open_fails("file", "truncated");
}

static void test_error_message_escapes_names(void **state)
{
    write_safetensors("file", "{'%s%n\\u001b[2J\\n\\u0000\\u009b\\u202e\\'\xC3\xA9':{}}", NULL, 0);
    assert_open_fails("file", "\"%s%n\\u001b[2J\\u000a\\u0000\\u009b\\u202e\\\"\xC3\xA9\": the entry is missing");
    assert_open_fails("\xE9\r", "\"\\xe9\\u000d\"");
    for (int padding_length = 0; padding_length < 3; padding_length++) {
        write_repeated_header((const char *[]){"{'", "{'a", "{'ab"}[padding_length], "\xE5\xB1\x82", 5000, ".end':{}}",
                              0);
        assert_open_fails("file", "\xE5\xB1\x82...\xE5\xB1\x82");
        assert_open_fails("file", "\xE5\xB1\x82.end\": the entry is missing a dtype");
    }
}

TEST_MAIN(temp_directory_test(test_corrupt_header_is_rejected), temp_directory_test(test_unusual_valid_header_loads),
          temp_directory_test(test_truncated_file_is_rejected_at_every_size),
          temp_directory_test(test_other_file_format_is_named_in_error),
          temp_directory_test(test_header_size_matching_signature_is_accepted),
          temp_directory_test(test_dtype_bit_width_is_validated), temp_directory_test(test_entries_are_sorted_by_key),
          temp_directory_test(test_open_file_without_tensors), temp_directory_test(test_header_limits_at_boundary),
          temp_directory_test(test_error_message_escapes_names))

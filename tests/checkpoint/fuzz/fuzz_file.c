/* Fuzzes one safetensors file. Each input is tested unmodified, then with a corrected header size. */
#include "checkpoint/fuzz/fuzz.h"
#include "io/json_reader.h"

#include <jansson.h>
#include <stdlib.h>

void fuzz_prepare(void)
{
    affine_linear *layers[2];
    for (int dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        for (int i = 0; i < 2; i++) {
            const affine_linear_options options = {.in_features = 3, .out_features = 2, .dtype = (dtype + i) % 4};
            FUZZ_CHECK(affine_linear_create(fuzz_context, &options, &layers[i]) == AFFINE_OK);
        }
        const affine_path path = fuzz_make_path("saved");
        FUZZ_CHECK(affine_checkpoint_save(fuzz_context, path.text, 2, (const char *[]){"a", "b"}, layers) == AFFINE_OK);
        fuzz_add_seed_file(path.text);
        affine_linear_destroy(layers[0]);
        affine_linear_destroy(layers[1]);
    }
    static const char unusual_header[] =
        "--------{\"\\u00e9\\ud83d\\ude00\\n\xE5\xB1\x82\" : {\"x\":[-1.5e+3,{\"y\":null},true,false],\"shape\":[0,9],"
        "\"data_offsets\":[0,0],\"dtype\":\"F4\"},\"__metadata__\":null}";
    fuzz_add_seed(unusual_header, sizeof unusual_header - 1);
    static const char string[] = "--------\"\\u00e9\\ud83d\\ude00\\u0000\\t\xE5\xB1\x82\"";
    fuzz_add_seed(string, sizeof string - 1);
}

/* Checks that the reader and jansson accept the same inputs and decode strings identically. */
static void compare_with_jansson(const char *text, size_t length)
{
    json_error_t error;
    json_t *reference = json_loadb(text, length, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &error);
    char *copy = strndup(text, length);
    FUZZ_CHECK(copy);
    affine_json json = {.start = copy, .next = copy, .end = copy + length};
    affine_text string = {"", 0};
    const affine_status status =
        json_is_string(reference) ? affine_json_read_string(&json, &string) : affine_json_skip(&json);
    const bool is_accepted = status == AFFINE_OK && json.next + strspn(json.next, " \t\r\n") == json.end;
    if (reference)
        FUZZ_CHECK(is_accepted || strstr(affine_last_error(), "nesting exceeds the limit"));
    else
        FUZZ_CHECK(!is_accepted || json_error_code(&error) == json_error_null_byte_in_key ||
                   json_error_code(&error) == json_error_numeric_overflow);
    if (json_is_string(reference))
        FUZZ_CHECK(affine_text_compare(
                       string, (affine_text){json_string_value(reference), json_string_length(reference)}) == 0);
    json_decref(reference);
    free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const affine_path path = fuzz_make_path("file");
    fuzz_write_file(path.text, data, size);
    if (fuzz_checkpoint(path.text) || size <= 8)
        return 0;

    /* Assume that the header ends at the last closing brace before the first NUL. */
    const char *header = (const char *)data + 8;
    const size_t text_length = strnlen(header, size - 8);
    const char *brace = memrchr(header, '}', text_length);
    const uint64_t length = brace ? (uint64_t)(brace + 1 - header) : text_length;
    compare_with_jansson(header, length);
    char *corrected = malloc(size);
    FUZZ_CHECK(corrected);
    memcpy(mempcpy(corrected, &length, 8), header, size - 8);
    fuzz_write_file(path.text, corrected, size);
    free(corrected);
    fuzz_checkpoint(path.text);
    return 0;
}

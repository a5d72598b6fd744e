#include "dispatch/tuning_document.h"

#include "io/atomic_file.h"
#include "io/input_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { FORMAT_VERSION = 1, MAX_FILE_BYTES = 16 << 20, OBJECT_LEVEL_COUNT = 4 };

static const char whitespace[] = " \t\r\n";

typedef struct {
    const char *original_text; /* The reader decodes its own copy in place. */
    json_t *object;
    int level; /* 1 for the document */
} parse_frame;

/* *value is NULL if it could not be allocated. An object's members are left to the caller. */
static affine_status read_value(affine_json *json, const parse_frame *parent, json_t **value)
{
    json->next += strspn(json->next, whitespace);
    const char *const start = json->next;
    int64_t integer;
    affine_text string;
    if (*start == '{' && parent->level < OBJECT_LEVEL_COUNT) {
        *value = json_object();
    } else if (*start == '"') {
        AFFINE_TRY(affine_json_read_string(json, &string));
        *value = json_stringn_nocheck(string.data, string.length);
    } else if (affine_json_read_size(json, &integer) == AFFINE_OK) {
        *value = json_integer(integer);
    } else {
        AFFINE_TRY(affine_json_skip(json));
        *value = json_pack("[s%]", parent->original_text + (start - json->start), (size_t)(json->next - start));
    }
    return AFFINE_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion): OBJECT_LEVEL_COUNT bounds it. */
static affine_status read_member(affine_json *json, affine_text key, void *argument)
{
    const parse_frame *parent = argument;
    if (strlen(key.data) != key.length || json_object_get(parent->object, key.data))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "the key is a duplicate or contains NUL");
    json_t *value;
    AFFINE_TRY(read_value(json, parent, &value));
    if (json_object_set_new(parent->object, key.data, value) != 0)
        return affine_fail_tuning_memory();
    if (!json_is_object(value))
        return AFFINE_OK;
    return affine_json_read_object(json, read_member, &(parse_frame){parent->original_text, value, parent->level + 1});
}

static affine_status check_document(const json_t *document)
{
    const json_t *version = json_object_get(document, "affine_tuning");
    if (!json_is_integer(version))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is not a tuning file, as it has no integer \"affine_tuning\"");
    if (json_integer_value(version) != FORMAT_VERSION)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it has format %lld, and this version of affine reads format %d",
                           (long long)json_integer_value(version), FORMAT_VERSION);
    if (!json_is_object(json_object_get(document, "results")))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it has no \"results\" object");
    return AFFINE_OK;
}

static affine_status create_empty_document(json_t **document)
{
    *document = json_pack("{sis{}}", "affine_tuning", FORMAT_VERSION, "results");
    return *document ? AFFINE_OK : affine_fail_tuning_memory();
}

static affine_status parse_document(affine_json *json, json_t **document)
{
    if (json->start + strspn(json->start, whitespace) == json->end)
        return create_empty_document(document);
    char *original_text = strdup(json->start); /* The reader stops at a NUL too. */
    *document = json_object();
    const affine_status status =
        original_text && *document
            ? affine_json_read_document(json, read_member, &(parse_frame){original_text, *document, 1})
            : affine_fail_tuning_memory();
    free(original_text);
    return status == AFFINE_OK ? check_document(*document) : status;
}

static affine_status read_open_file(int descriptor, json_t **document)
{
    struct stat file_status;
    if (fstat(descriptor, &file_status) != 0)
        return affine_fail_errno(errno);
    if (!S_ISREG(file_status.st_mode))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is not a regular file");
    if (file_status.st_size > MAX_FILE_BYTES)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "it has %jd bytes, but a tuning file has at most %d",
                           (intmax_t)file_status.st_size, MAX_FILE_BYTES);
    affine_json json = {0};
    affine_status status = affine_read_json(descriptor, 0, file_status.st_size, &json);
    if (status == AFFINE_OK)
        status = parse_document(&json, document);
    free(json.start);
    return status;
}

affine_status affine_tuning_document_read(const char *path, json_t **document)
{
    *document = NULL;
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (descriptor < 0 && errno == ENOENT)
        return create_empty_document(document);
    const affine_status status = descriptor < 0 ? affine_fail_errno(errno) : read_open_file(descriptor, document);
    if (descriptor >= 0)
        close(descriptor);
    if (status == AFFINE_OK)
        return AFFINE_OK;
    json_decref(*document);
    *document = NULL;
    return AFFINE_FAIL(status, "cannot read the tuning file %s, which is left unchanged: %s", AFFINE_QUOTED(path),
                       affine_last_error());
}

/* Returns false if an allocation failed. NOLINTNEXTLINE(misc-no-recursion): OBJECT_LEVEL_COUNT bounds it. */
static bool print_value(FILE *stream, json_t *value, int indent)
{
    if (json_is_array(value))
        return fputs(json_string_value(json_array_get(value, 0)), stream) >= 0;
    if (json_object_size(value) == 0)
        return json_dumpf(value, stream, JSON_ENCODE_ANY) == 0;
    char separator = '{';
    for (void *member = json_object_iter(value); member; member = json_object_iter_next(value, member)) {
        json_t *key = json_string_nocheck(json_object_iter_key(member));
        const bool is_printed = fprintf(stream, "%c\n%*s", separator, indent + 1, "") > 0 &&
                                json_dumpf(key, stream, JSON_ENCODE_ANY) == 0 && fputs(": ", stream) >= 0 &&
                                print_value(stream, json_object_iter_value(member), indent + 1);
        json_decref(key);
        if (!is_printed)
            return false;
        separator = ',';
    }
    return fprintf(stream, "\n%*s}", indent, "") > 0;
}

static affine_status write_text(affine_file *file, void *argument)
{
    const affine_text *text = argument;
    return affine_file_write(file, text->data, text->length);
}

affine_status affine_tuning_document_write(const char *path, json_t *document)
{
    char *text = NULL;
    size_t length = 0;
    FILE *stream = open_memstream(&text, &length);
    if (!stream)
        return affine_fail_tuning_memory();
    const bool is_printed = print_value(stream, document, 0) && fputc('\n', stream) != EOF;
    affine_status status;
    if (fclose(stream) != 0 || !is_printed || !text)
        status = affine_fail_tuning_memory();
    else if (length > MAX_FILE_BYTES)
        status = AFFINE_FAIL(AFFINE_ERROR_FILE,
                             "%s would have %zu bytes, but a tuning file has at most %d: set tuning_file to a new path",
                             AFFINE_QUOTED(path), length, MAX_FILE_BYTES);
    else
        status = affine_file_replace(path, write_text, &(affine_text){text, length});
    free(text);
    return status;
}

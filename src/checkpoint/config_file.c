#include "checkpoint/config_file.h"

#include "checkpoint/key.h"
#include "checkpoint/write.h"

#include <math.h>

affine_status affine_read_config_text(const char *path, affine_json *json)
{
    *json = (affine_json){0};
    /* A dangling link, as in an incomplete download, is an error. */
    if (lstat(path, &(struct stat){0}) != 0 && errno == ENOENT)
        return AFFINE_OK;
    affine_input_file file = {0};
    int descriptor;
    affine_status status = affine_input_file_open(path, &file, &descriptor);
    if (status == AFFINE_OK) {
        const int64_t size_bytes = file.file_status.st_size;
        status = size_bytes <= AFFINE_MAX_CONFIG_FILE_BYTES
                     ? affine_read_json(descriptor, 0, size_bytes, json)
                     : AFFINE_FAIL(AFFINE_ERROR_FILE, "it has %" PRId64 " bytes, over the limit of %d", size_bytes,
                                   AFFINE_MAX_CONFIG_FILE_BYTES);
        status = affine_input_file_close(&file, descriptor, status);
    }
    free(file.path);
    return status;
}

/* The library's reader builds the values: see json_reader.h for why jansson's does not. */
typedef struct {
    json_t *container;
    int depth;
} tree_node;

static affine_status read_tree(affine_json *json, int depth, json_t **value);

static affine_status read_member(affine_json *json, affine_text key, void *argument)
{
    const tree_node *parent = argument;
    json_t *value = NULL;
    const affine_status status = read_tree(json, parent->depth + 1, &value);
    if (status == AFFINE_OK)
        return affine_set_json_member(parent->container, key, value);
    json_decref(value);
    return status;
}

// NOLINTNEXTLINE(misc-no-recursion): read_tree limits the depth.
static affine_status read_elements(affine_json *json, tree_node array)
{
    json->next++;
    for (bool has_element = affine_json_peek(json) != ']'; has_element; json->next += has_element) {
        json_t *value = NULL;
        const affine_status status = read_tree(json, array.depth + 1, &value);
        if (json_array_append_new(array.container, value) != 0 && status == AFFINE_OK)
            return affine_fail_errno(ENOMEM);
        AFFINE_TRY(status);
        has_element = affine_json_peek(json) == ',';
    }
    if (affine_json_peek(json) != ']')
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "expected a comma or ']' at byte %td", json->next - json->start);
    json->next++;
    return AFFINE_OK;
}

static affine_status read_scalar(affine_json *json, json_t **value)
{
    const char first_char = affine_json_peek(json);
    affine_text text;
    AFFINE_TRY(affine_json_read_value(json, &text));
    double number = 0;
    if (!strchr("\"tfn", first_char))
        AFFINE_TRY(affine_parse_double(text.data, &number, NULL));
    if (!isfinite(number))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "the number %s is not finite", affine_quote_text(text).text);
    const bool is_integer = strspn(text.data, "-0123456789") >= text.length && fabs(number) < 0x1p53;
    *value = first_char == '"'                        ? json_stringn_nocheck(text.data, text.length)
             : first_char == 't' || first_char == 'f' ? json_boolean(first_char == 't')
             : first_char == 'n'                      ? json_null()
             : is_integer                             ? json_integer((json_int_t)number)
                                                      : json_real(number);
    return *value ? AFFINE_OK : affine_fail_errno(ENOMEM);
}

/* The caller releases `*value`, also on failure. */
// NOLINTNEXTLINE(misc-no-recursion): it limits the depth.
static affine_status read_tree(affine_json *json, int depth, json_t **value)
{
    enum { MAX_DEPTH = 32 };
    const char first_char = affine_json_peek(json);
    if (first_char != '{' && first_char != '[')
        return read_scalar(json, value);
    if (depth == MAX_DEPTH)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "nesting exceeds the limit of %d levels", MAX_DEPTH);
    tree_node node = { *value = first_char == '{' ? json_object() : json_array(), depth};
    if (!node.container)
        return affine_fail_errno(ENOMEM);
    return first_char == '{' ? affine_json_read_object(json, read_member, &node) : read_elements(json, node);
}

affine_status affine_copy_json_text(affine_text text, affine_json *json)
{
    char *copy;
    AFFINE_TRY(affine_join_key(AFFINE_KEY(text), &copy));
    *json = (affine_json){copy, copy, copy + text.length, .allows_non_finite = true};
    affine_json_skip_byte_order_mark(json);
    return AFFINE_OK;
}

affine_status affine_parse_config(affine_text text, json_t **value)
{
    affine_json json;
    *value = NULL;
    AFFINE_TRY(affine_copy_json_text(text, &json));
    affine_status status = read_tree(&json, 0, value);
    affine_json_peek(&json);
    if (status == AFFINE_OK && json.next != json.end)
        status = AFFINE_FAIL(AFFINE_ERROR_FILE, "expected end of input at byte %td", json.next - json.start);
    free(json.start);
    if (status != AFFINE_OK) {
        json_decref(*value);
        *value = NULL;
    }
    return status;
}

char *affine_format_config(const json_t *value)
{
    const size_t length = json_dumpb(value, NULL, 0, JSON_INDENT(2));
    char *text = length > 0 ? calloc(length + 1, 1) : NULL;
    if (text && json_dumpb(value, text, length, JSON_INDENT(2)) == length)
        return text;
    free(text);
    return NULL;
}

typedef struct {
    const affine_text *pieces;
    int count;
    const affine_weights_file *weights;
} config_contents;

static affine_status write_contents(affine_file *file, void *argument)
{
    const config_contents *contents = argument;
    for (int i = 0; i < contents->count; i++)
        AFFINE_TRY(affine_file_write(file, contents->pieces[i].data, contents->pieces[i].length));
    const affine_weights_file *weights = contents->weights;
    return affine_write_safetensors(weights->context, weights->path, weights->tensors, weights->metadata);
}

affine_status affine_write_config_and_weights(const char *path, const affine_text *pieces, int piece_count,
                                              const affine_weights_file *weights)
{
    return affine_file_replace(path, write_contents, &(config_contents){pieces, piece_count, weights});
}

#include "io/json_reader.h"

#include <ctype.h>
#include <stdlib.h>

enum { MAX_DEPTH = 128 }; /* the limit of the safetensors package's reader */

char affine_json_peek(affine_json *json)
{
    while (*json->next == ' ' || *json->next == '\n' || *json->next == '\r' || *json->next == '\t')
        json->next++;
    return *json->next;
}

static bool accept_char(affine_json *json, char character)
{
    if (affine_json_peek(json) != character)
        return false;
    json->next++;
    return true;
}

static affine_status fail_expected(const affine_json *json, const char *expected)
{
    const affine_text actual = {json->next, (size_t)affine_min(json->end - json->next, 16)};
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "expected %s at byte %td of the JSON but found %s", expected,
                       json->next - json->start, actual.length ? affine_quote_text(actual).text : "end of input");
}

/* Returns the UTF-16 code unit of the \uXXXX escape at `text`, or -1 if it is invalid. */
static long read_code_unit(const char *text)
{
    char digits[5] = "";
    if (text[0] != '\\' || text[1] != 'u')
        return -1;
    for (int i = 0; i < 4; i++)
        if (!isxdigit((unsigned char)(digits[i] = text[2 + i])))
            return -1;
    return strtol(digits, NULL, 16);
}

static affine_status read_escape(affine_json *json, uint32_t *code_point)
{
    static const char escape_letters[] = "\"\\/bfnrt", decoded_characters[] = "\"\\/\b\f\n\r\t";
    const char *letter = memchr(escape_letters, json->next[1], sizeof escape_letters - 1);
    if (letter) {
        *code_point = (uint32_t)decoded_characters[letter - escape_letters];
        json->next += 2;
        return AFFINE_OK;
    }
    const long code_unit = read_code_unit(json->next);
    if (code_unit < 0)
        return fail_expected(json, "a valid escape");
    const bool is_surrogate = code_unit >= 0xD800 && code_unit <= 0xDFFF;
    const long low_surrogate = is_surrogate ? read_code_unit(json->next + 6) : 0;
    if (is_surrogate && (code_unit >= 0xDC00 || low_surrogate < 0xDC00 || low_surrogate > 0xDFFF))
        return fail_expected(json, "a complete surrogate pair");
    *code_point =
        (uint32_t)(is_surrogate ? 0x10000 + ((code_unit - 0xD800) << 10) + (low_surrogate - 0xDC00) : code_unit);
    json->next += is_surrogate ? 12 : 6;
    return AFFINE_OK;
}

static affine_status read_character(affine_json *json, uint32_t *code_point)
{
    if (*json->next == '\\')
        return read_escape(json, code_point);
    if ((unsigned char)*json->next < 0x20)
        return fail_expected(json, "a string character or closing quote");
    const size_t length = affine_utf8_decode((affine_text){json->next, (size_t)(json->end - json->next)}, code_point);
    json->next += length;
    return length ? AFFINE_OK : fail_expected(json, "valid UTF-8");
}

static bool is_unescaped_ascii(unsigned char byte)
{
    return byte >= 0x20 && byte < 0x80 && byte != '"' && byte != '\\';
}

affine_status affine_json_read_string(affine_json *json, affine_text *string)
{
    if (!accept_char(json, '"'))
        return fail_expected(json, "a string");
    char *const data = json->next, *end = data;
    while (is_unescaped_ascii((unsigned char)*end))
        end++;
    /* A decoded character is never longer than its escape, so `end` never passes json->next. */
    for (json->next = end; *json->next != '"';) {
        uint32_t code_point = 0;
        AFFINE_TRY(read_character(json, &code_point));
        end += affine_utf8_encode(code_point, end);
    }
    json->next++;
    *end = '\0';
    *string = (affine_text){data, (size_t)(end - data)};
    return AFFINE_OK;
}

affine_status affine_json_read_size(affine_json *json, int64_t *size)
{
    const char first_char = affine_json_peek(json);
    char *digit = json->next;
    bool overflow = false;
    for (*size = 0; *digit >= '0' && *digit <= '9' && !overflow; digit++)
        overflow = __builtin_mul_overflow(*size, 10, size) || __builtin_add_overflow(*size, *digit - '0', size);
    const bool leading_zero = first_char == '0' && digit > json->next + 1;
    if (digit == json->next || overflow || leading_zero || *digit == '.' || *digit == 'e' || *digit == 'E')
        return fail_expected(json, "an integer from 0 to 2^63 - 1");
    json->next = digit;
    return AFFINE_OK;
}

affine_status affine_json_read_sizes(affine_json *json, int max_count, int64_t *sizes, int *count)
{
    *count = 0;
    if (!accept_char(json, '['))
        return fail_expected(json, "an array");
    if (accept_char(json, ']'))
        return AFFINE_OK;
    do {
        if (*count == max_count)
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "the array exceeds the limit of %d elements", max_count);
        AFFINE_TRY(affine_json_read_size(json, &sizes[(*count)++]));
    } while (accept_char(json, ','));
    return accept_char(json, ']') ? AFFINE_OK : fail_expected(json, "a comma or ']'");
}

static bool accept_literal(affine_json *json, const char *literal)
{
    if (affine_json_peek(json) != literal[0] || strncmp(json->next, literal, strlen(literal)) != 0)
        return false;
    json->next += strlen(literal);
    return true;
}

bool affine_json_accept_null(affine_json *json)
{
    return accept_literal(json, "null");
}

static affine_status read_key(affine_json *json, affine_text *key)
{
    AFFINE_TRY(affine_json_read_string(json, key));
    return accept_char(json, ':') ? AFFINE_OK : fail_expected(json, "a colon");
}

affine_status affine_json_read_object(affine_json *json, affine_json_member_callback *read_member, void *argument)
{
    if (!accept_char(json, '{'))
        return fail_expected(json, "an object");
    if (accept_char(json, '}'))
        return AFFINE_OK;
    do {
        affine_text key = {"", 0};
        AFFINE_TRY(read_key(json, &key));
        const affine_status status = read_member(json, key, argument);
        if (status != AFFINE_OK)
            return AFFINE_FAIL(status, "%s: %s", affine_quote_text(key).text, affine_last_error());
    } while (accept_char(json, ','));
    return accept_char(json, '}') ? AFFINE_OK : fail_expected(json, "a comma or '}'");
}

affine_status affine_json_read_document(affine_json *json, affine_json_member_callback *read_member, void *argument)
{
    AFFINE_TRY(affine_json_read_object(json, read_member, argument));
    affine_json_peek(json);
    return json->next == json->end ? AFFINE_OK : fail_expected(json, "end of input");
}

static bool skip_digits(char **text)
{
    const size_t count = strspn(*text, "0123456789");
    *text += count;
    return count > 0;
}

static affine_status skip_number(affine_json *json)
{
    char *next = json->next + (*json->next == '-');
    bool valid = true;
    if (*next == '0')
        next++;
    else
        valid = skip_digits(&next);
    if (valid && *next == '.') {
        next++;
        valid = skip_digits(&next);
    }
    if (valid && (*next == 'e' || *next == 'E')) {
        next += next[1] == '+' || next[1] == '-' ? 2 : 1;
        valid = skip_digits(&next);
    }
    if (!valid)
        return fail_expected(json, "a value");
    json->next = next;
    return AFFINE_OK;
}

affine_status affine_json_read_number(affine_json *json, double *number)
{
    affine_json_peek(json);
    const char *start = json->next;
    AFFINE_TRY(skip_number(json));
    return affine_parse_double(start, number, NULL);
}

static affine_status skip_scalar(affine_json *json)
{
    if (affine_json_peek(json) == '"')
        return affine_json_read_string(json, &(affine_text){0});
    if (accept_literal(json, "null") || accept_literal(json, "true") || accept_literal(json, "false"))
        return AFFINE_OK;
    if (json->allows_non_finite &&
        (accept_literal(json, "NaN") || accept_literal(json, "Infinity") || accept_literal(json, "-Infinity")))
        return AFFINE_OK;
    return skip_number(json);
}

/* Iterative, since MAX_DEPTH levels of recursion would need a large stack. */
affine_status affine_json_skip(affine_json *json)
{
    char closing_brackets[MAX_DEPTH];
    int depth = 0;
    do {
        if (depth > 0 && closing_brackets[depth - 1] == '}')
            AFFINE_TRY(read_key(json, &(affine_text){0}));
        const char first_char = affine_json_peek(json);
        if (first_char == '{' || first_char == '[') {
            if (depth == MAX_DEPTH)
                return AFFINE_FAIL(AFFINE_ERROR_FILE, "nesting exceeds the limit of %d levels", MAX_DEPTH);
            json->next++;
            closing_brackets[depth] = first_char == '{' ? '}' : ']';
            if (!accept_char(json, closing_brackets[depth])) {
                depth++;
                continue;
            }
        } else {
            AFFINE_TRY(skip_scalar(json));
        }
        for (; depth > 0 && !accept_char(json, ','); depth--)
            if (!accept_char(json, closing_brackets[depth - 1]))
                return fail_expected(json, closing_brackets[depth - 1] == '}' ? "a comma or '}'" : "a comma or ']'");
    } while (depth > 0);
    return AFFINE_OK;
}

affine_status affine_json_read_value(affine_json *json, affine_text *value)
{
    if (affine_json_peek(json) == '"')
        return affine_json_read_string(json, value);
    const char *start = json->next;
    AFFINE_TRY(affine_json_skip(json));
    *value = (affine_text){start, (size_t)(json->next - start)};
    return AFFINE_OK;
}

void affine_json_skip_byte_order_mark(affine_json *json)
{
    accept_literal(json, "\xEF\xBB\xBF");
}

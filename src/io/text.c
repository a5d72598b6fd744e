#include "io/text.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

bool affine_ends_with(const char *string, const char *suffix)
{
    const size_t length = strlen(string), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(string + length - suffix_length, suffix) == 0;
}

size_t affine_utf8_decode(affine_text text, uint32_t *code_point)
{
    const unsigned char *bytes = (const unsigned char *)text.data;
    static const uint32_t min_code_points[] = {0, 0, 0x80, 0x800, 0x10000};
    *code_point = bytes[0];
    if (*code_point < 0x80)
        return 1;
    const size_t length = *code_point >= 0xF0 ? 4 : *code_point >= 0xE0 ? 3 : 2;
    if (*code_point < 0xC0 || *code_point >= 0xF8 || length > text.length)
        return 0;
    *code_point &= 0x7FU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        *code_point = *code_point << 6 | (bytes[i] & 0x3F);
    }
    return *code_point >= min_code_points[length] && *code_point <= 0x10FFFF &&
                   (*code_point < 0xD800 || *code_point > 0xDFFF)
               ? length
               : 0;
}

bool affine_is_valid_utf8(affine_text text)
{
    for (size_t length; text.length > 0; text = affine_get_tail(text, length))
        if ((length = affine_utf8_decode(text, &(uint32_t){0})) == 0)
            return false;
    return true;
}

size_t affine_utf8_encode(uint32_t code_point, char *bytes)
{
    static const uint32_t lead_bytes[] = {0, 0, 0xC0, 0xE0, 0xF0};
    const size_t length = code_point < 0x80 ? 1 : code_point < 0x800 ? 2 : code_point < 0x10000 ? 3 : 4;
    for (size_t i = length - 1; i > 0; i--, code_point >>= 6)
        bytes[i] = (char)(0x80 | (code_point & 0x3F));
    bytes[0] = (char)(lead_bytes[length] | code_point);
    return length;
}

/* Terminal control codes, line separators and bidirectional formatting characters. */
static bool is_control(uint32_t code_point)
{
    return code_point < 0x20 || (code_point >= 0x7F && code_point < 0xA0) ||
           (code_point >= 0x2028 && code_point <= 0x202E) || (code_point >= 0x2066 && code_point <= 0x2069);
}

typedef struct {
    char text[8];
    size_t length;
} escaped_character;

/* Removes the first character from `text` and returns its escaped form. */
static escaped_character escape_next_character(affine_text *text)
{
    escaped_character escaped = {0};
    uint32_t code_point;
    size_t consumed_bytes = affine_utf8_decode(*text, &code_point);
    if (consumed_bytes == 0) {
        snprintf(escaped.text, sizeof escaped.text, "\\x%02x", (unsigned char)text->data[0]);
        consumed_bytes = 1;
    } else if (is_control(code_point)) {
        snprintf(escaped.text, sizeof escaped.text, "\\u%04x", (uint16_t)code_point);
    } else {
        const bool needs_backslash = code_point == '"' || code_point == '\\';
        escaped.text[0] = '\\';
        memcpy(escaped.text + needs_backslash, text->data, consumed_bytes);
    }
    escaped.length = strlen(escaped.text);
    *text = (affine_text){text->data + consumed_bytes, text->length - consumed_bytes};
    return escaped;
}

/* Keys and paths differ mostly at the end, so the tail is longer than the head. */
enum { HEAD_BYTES = 40, TAIL_BYTES = 128 };
static_assert(HEAD_BYTES + TAIL_BYTES + sizeof "\"...\"" <= sizeof(affine_quoted_text),
              "affine_quoted_text must hold the longest result");

affine_quoted_text affine_quote_text(affine_text text)
{
    size_t escaped_bytes = 0;
    for (affine_text remaining = text; remaining.length > 0;)
        escaped_bytes += escape_next_character(&remaining).length;

    affine_quoted_text quoted = {"\""};
    char *end = quoted.text + 1;
    for (size_t offset = 0; text.length > 0;) {
        const escaped_character escaped = escape_next_character(&text);
        if (escaped_bytes <= HEAD_BYTES + TAIL_BYTES || offset + escaped.length <= HEAD_BYTES ||
            offset >= escaped_bytes - TAIL_BYTES)
            end = stpcpy(end, escaped.text);
        else if (offset <= HEAD_BYTES)
            end = stpcpy(end, "...");
        offset += escaped.length;
    }
    *end = '"';
    return quoted;
}

affine_status affine_parse_double(const char *string, double *value, char **end)
{
    const locale_t c_locale = newlocale(LC_ALL_MASK, "C", NULL);
    if (!c_locale)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a locale");
    *value = strtod_l(string, end, c_locale);
    freelocale(c_locale);
    return AFFINE_OK;
}

affine_status affine_format_double(double value, affine_number_text *number)
{
    const locale_t c_locale = newlocale(LC_ALL_MASK, "C", NULL);
    if (!c_locale)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a locale");
    const locale_t previous_locale = uselocale(c_locale);
    snprintf(number->text, sizeof number->text, "%.17g", value);
    uselocale(previous_locale);
    freelocale(c_locale);
    return AFFINE_OK;
}

/* Length-delimited text from a file: it may contain any bytes, including NUL, and have any length. */
#ifndef AFFINE_IO_TEXT_H
#define AFFINE_IO_TEXT_H

#include "core/base.h"

#include <string.h>

typedef struct {
    const char *data;
    size_t length;
} affine_text;

static inline affine_text affine_make_text(const char *string)
{
    return (affine_text){string, strlen(string)};
}

/* Return the bytes before `offset`, and those from `offset` on. */
static inline affine_text affine_get_head(affine_text text, size_t offset)
{
    return (affine_text){text.data, offset};
}

static inline affine_text affine_get_tail(affine_text text, size_t offset)
{
    return (affine_text){text.data + offset, text.length - offset};
}

/* Compares bytewise, which for UTF-8 is code point order. */
static inline int affine_text_compare(affine_text a, affine_text b)
{
    const int order = memcmp(a.data, b.data, a.length < b.length ? a.length : b.length);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

static inline bool affine_text_equals(affine_text text, const char *string)
{
    return text.length == strlen(string) && memcmp(text.data, string, text.length) == 0;
}

bool affine_ends_with(const char *string, const char *suffix);

/* strtod in the C locale: the host program's may have a decimal comma. `end` may be NULL. */
affine_status affine_parse_double(const char *string, double *value, char **end);

/* Decodes the first character of non-empty `text`. Returns its length in bytes, or 0 if it is invalid UTF-8. */
size_t affine_utf8_decode(affine_text text, uint32_t *code_point);
bool affine_is_valid_utf8(affine_text text);
/* Writes 1 to 4 bytes and returns their count. */
size_t affine_utf8_encode(uint32_t code_point, char *bytes);

/* Sized so that five fit in one error message. */
typedef struct {
    char text[176];
} affine_quoted_text;

/* Formats `text` as one double-quoted line of valid UTF-8. Escapes control characters and elides the middle of long
 * text. */
affine_quoted_text affine_quote_text(affine_text text);
#define AFFINE_QUOTED(string) affine_quote_text(affine_make_text(string)).text

typedef struct {
    char text[32];
} affine_number_text;

/* Writes what affine_parse_double parses to exactly `value`, in any locale. */
affine_status affine_format_double(double value, affine_number_text *number);

#endif

/* A streaming JSON reader that decodes in place and does not allocate.
 *
 * jansson writes the library's files and is the fuzzer's reference for this reader, but it cannot replace it: it
 * rejects NUL in keys, which tensor names may contain, and its parser (2.14) overflows a buffer when an allocation
 * fails inside a string. */
#ifndef AFFINE_IO_JSON_READER_H
#define AFFINE_IO_JSON_READER_H

#include "io/text.h"

/* `*end` must be NUL. Strings are decoded in place, so the buffer must outlive them. */
typedef struct {
    char *start, *next, *end;
    bool allows_non_finite; /* NaN, Infinity and -Infinity, which Python writes */
} affine_json;

/* Called with the reader positioned at the member's value, which the callback must read or skip. */
typedef affine_status affine_json_member_callback(affine_json *json, affine_text key, void *argument);

affine_status affine_json_read_object(affine_json *json, affine_json_member_callback *read_member, void *argument);
/* Reads an object that must be followed by the end of the input. */
affine_status affine_json_read_document(affine_json *json, affine_json_member_callback *read_member, void *argument);
/* The result is NUL-terminated. */
affine_status affine_json_read_string(affine_json *json, affine_text *string);
/* Reads a non-negative integer. */
affine_status affine_json_read_size(affine_json *json, int64_t *size);
/* Reads an array of at most `max_count` non-negative integers. */
affine_status affine_json_read_sizes(affine_json *json, int max_count, int64_t *sizes, int *count);
affine_status affine_json_read_number(affine_json *json, double *number);
/* Reads any value: a string's contents, and otherwise its source text. */
affine_status affine_json_read_value(affine_json *json, affine_text *value);
/* Returns the first character of the next token. */
char affine_json_peek(affine_json *json);
/* Windows editors add one at the start of a file. */
void affine_json_skip_byte_order_mark(affine_json *json);
/* Consumes the next value and returns true if it is null. */
bool affine_json_accept_null(affine_json *json);
/* Validates and skips one value of any type. */
affine_status affine_json_skip(affine_json *json);

#endif

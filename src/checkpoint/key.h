/* Keys that are searched for as a sequence of parts, so that a lookup allocates nothing. */
#ifndef AFFINE_CHECKPOINT_KEY_H
#define AFFINE_CHECKPOINT_KEY_H

#include "io/text.h"

#include <stdlib.h>

/* The concatenation of `parts`. Unused parts are zero. */
typedef struct {
    affine_text parts[4];
} affine_key;

#define AFFINE_KEY(...) (&(const affine_key){{__VA_ARGS__}})
#define AFFINE_TEXT(literal) ((affine_text){literal, sizeof(literal) - 1})

static inline size_t affine_get_key_length(const affine_key *key)
{
    size_t length = 0;
    for (size_t i = 0; i < AFFINE_COUNT(key->parts); i++)
        length += key->parts[i].length;
    return length;
}

/* Returns 0 if `text` starts with `prefix`, and otherwise orders them as affine_text_compare does. */
static inline int affine_compare_prefix(const affine_key *prefix, affine_text text)
{
    for (size_t i = 0; i < AFFINE_COUNT(prefix->parts); i++) {
        const affine_text part = prefix->parts[i];
        if (part.length == 0)
            continue;
        const int order =
            affine_text_compare(part, affine_get_head(text, part.length < text.length ? part.length : text.length));
        if (order != 0)
            return order;
        text = affine_get_tail(text, part.length);
    }
    return 0;
}

static inline int affine_compare_key(const affine_key *key, affine_text text)
{
    const int order = affine_compare_prefix(key, text);
    return order ? order : -(text.length > affine_get_key_length(key));
}

/* Makes a NUL-terminated string of `key`. The caller frees it. */
static inline affine_status affine_join_key(const affine_key *key, char **string)
{
    char *end = *string = malloc(affine_get_key_length(key) + 1);
    if (!end)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a key");
    for (size_t i = 0; i < AFFINE_COUNT(key->parts); i++)
        if (key->parts[i].length > 0)
            end = mempcpy(end, key->parts[i].data, key->parts[i].length);
    *end = '\0';
    return AFFINE_OK;
}

/* Returns NAME.PARAMETER, or PARAMETER if the name is empty. */
static inline affine_key affine_make_parameter_key(const char *name, const char *parameter)
{
    return (affine_key){{affine_make_text(name), {".", name[0] != '\0'}, affine_make_text(parameter)}};
}

#endif

#include "source_keys.h"

#include <stdlib.h>
#include <string.h>

static_assert(offsetof(affine_layer_source, up_option) ==
                  offsetof(affine_layer_source, fields[AFFINE_SOURCE_FIELD_COUNT - 1]),
              "every field has a name");

/* Moves `*string` to buffer + *size_bytes unless `buffer` is NULL, and adds its size to *size_bytes. */
static void relocate_string(const char **string, char *buffer, size_t *size_bytes)
{
    if (!*string)
        return;
    const size_t string_bytes = strlen(*string) + 1;
    if (buffer)
        *string = memcpy(buffer + *size_bytes, *string, string_bytes);
    *size_bytes += string_bytes;
}

/* Copies `source` to `copy` unless that is NULL, and returns the size of the copy. */
static size_t serialize_source(affine_layer_source source, affine_layer_source *copy)
{
    size_t size_bytes = sizeof source + source.part_count * sizeof *source.parts;
    affine_source_part *parts = copy ? (affine_source_part *)(copy + 1) : NULL;
    for (size_t i = 0; i < source.part_count; i++) {
        affine_source_part part = source.parts[i];
        const char **strings[] = {&part.name, &part.keys.weight_key, &part.keys.bias_key, &part.keys.transposed};
        for (size_t j = 0; j < AFFINE_COUNT(strings); j++)
            relocate_string(strings[j], (char *)copy, &size_bytes);
        if (copy)
            parts[i] = part;
    }
    relocate_string(&source.name, (char *)copy, &size_bytes);
    for (int i = 0; i < AFFINE_SOURCE_FIELD_COUNT; i++)
        relocate_string(&source.fields[i], (char *)copy, &size_bytes);
    source.parts = parts;
    if (copy)
        *copy = source;
    return size_bytes;
}

affine_status affine_copy_layer_source(const affine_layer_source *source, affine_layer_source **copy)
{
    *copy = malloc(serialize_source(*source, NULL));
    if (!*copy)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a layer's keys");
    serialize_source(*source, *copy);
    return AFFINE_OK;
}

/* Reads and writes a tuning file as a jansson tree, preserving every member, whatever its key and type.
 *
 *     {"affine_tuning": 1,
 *      "results": {ENVIRONMENT: {PROBLEM: {"kernel": ..., "variant": ..., "detail": ...}}}}
 *
 * The objects at those four levels, strings and non-negative integers have their own jansson types. Any other value is
 * an array that holds its JSON text, which is written back verbatim. */
#ifndef AFFINE_DISPATCH_TUNING_DOCUMENT_H
#define AFFINE_DISPATCH_TUNING_DOCUMENT_H

#include "core/base.h"

#include <jansson.h>

/* A missing or empty file gives a document with no results. Fails with AFFINE_ERROR_FILE if writing the document back
 * could lose any of the file's contents. *document is NULL after a failure. */
affine_status affine_tuning_document_read(const char *path, json_t **document);
affine_status affine_tuning_document_write(const char *path, json_t *document);

static inline affine_status affine_fail_tuning_memory(void)
{
    return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for the tuning results");
}

#endif

/* The Python regular expressions with which configuration files select modules. */
#ifndef AFFINE_CHECKPOINT_NAME_PATTERN_H
#define AFFINE_CHECKPOINT_NAME_PATTERN_H

#include "core/base.h"

typedef enum {
    AFFINE_MATCH_PREFIX, /* re.match(PATTERN, name), as in compressed-tensors */
    AFFINE_MATCH_SUFFIX  /* re.match("(.*\.)?(PATTERN)$", name), as in PEFT */
} affine_match_kind;

/* Fails for a pattern that has no POSIX equivalent, or that would be slow to compile. */
affine_status affine_match_name(const char *pattern, affine_match_kind kind, const char *name, bool *is_match);

#endif

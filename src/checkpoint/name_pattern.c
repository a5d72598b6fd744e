#include "checkpoint/name_pattern.h"

#include "io/input_file.h"

#include <regex.h>

/* regcomp copies the operand of each + and each {n}, so nested ones take exponential time. */
enum { MAX_PATTERN_LENGTH = 1024, MAX_PLUS_COUNT = 8, MAX_GROUP_COUNT = 32, MAX_EXPANSION = 6 };

/* Appends the POSIX form of the escape \c, and returns NULL if there is none. */
static char *translate_escape(char *end, char c, bool is_in_brackets)
{
    if (c == 'd' || c == 'w') {
        end = stpcpy(stpcpy(end, is_in_brackets ? "" : "["), c == 'd' ? "0-9" : "a-zA-Z0-9_");
        return stpcpy(end, is_in_brackets ? "" : "]");
    }
    if (c == '\0' || !strchr(is_in_brackets ? "._/" : "._/-^$()[]{}|*+?\\", c))
        return NULL;
    if (!is_in_brackets && !strchr("_/-]}", c))
        *end++ = '\\';
    *end++ = c;
    return end;
}

/* Appends the POSIX form of `pattern`, and returns the end, or NULL if there is none. */
static char *translate_pattern(char *end, const char *pattern)
{
    int plus_count = 0, group_count = 0;
    bool is_in_brackets = false;
    for (const char *next = pattern; *next && end; next++) {
        const char c = *next;
        if (c == '\\') {
            end = translate_escape(end, *++next, is_in_brackets);
            if (!end)
                return NULL;
            continue;
        }
        *end++ = c;
        if (is_in_brackets || c == '[') {
            is_in_brackets = c != ']';
            continue;
        }
        plus_count += c == '+';
        group_count += c == '(';
        if (c == '(' && strncmp(next, "(?:", 3) == 0)
            next += 2;
        else if (strchr("*+?", c) && next[1] == '?') /* A lazy quantifier accepts the same names. */
            next++;
        if (c == '{' || plus_count > MAX_PLUS_COUNT || group_count > MAX_GROUP_COUNT ||
            (strchr("(*+?", c) && next[1] && strchr("*+?", next[1])))
            return NULL;
    }
    return end;
}

/* A configuration may list hundreds of exact names. A pattern with only these characters ends in literal text. */
static bool is_quick_mismatch(const char *pattern, const char *name)
{
    size_t length = strlen(pattern), name_length = strlen(name);
    if (strspn(pattern, "abcdefghijklmnopqrstuvwxyz0123456789_.^\\") < length || strstr(pattern, "\\d") ||
        strstr(pattern, "\\w"))
        return false;
    for (; length > 0 && name_length > 0; length--) {
        const char c = pattern[length - 1];
        if (c != '\\' && c != '^' && c != name[--name_length] && c != '.')
            return true;
    }
    return false;
}

affine_status affine_match_name(const char *pattern, affine_match_kind kind, const char *name, bool *is_match)
{
    char expression[MAX_EXPANSION * MAX_PATTERN_LENGTH + 32];
    char *end = stpcpy(expression, kind == AFFINE_MATCH_SUFFIX ? "^(.*\\.)?(" : "^(");
    end = strlen(pattern) <= MAX_PATTERN_LENGTH ? translate_pattern(end, pattern) : NULL;
    *is_match = false;
    if (end && kind == AFFINE_MATCH_SUFFIX && is_quick_mismatch(pattern, name))
        return AFFINE_OK;
    regex_t compiled;
    int result = REG_BADPAT;
    if (end) {
        stpcpy(end, kind == AFFINE_MATCH_SUFFIX ? ")$" : ")");
        result = regcomp(&compiled, expression, REG_EXTENDED | REG_NOSUB);
    }
    if (result == 0) {
        result = regexec(&compiled, name, 0, NULL, 0);
        regfree(&compiled);
        *is_match = result == 0;
    }
    if (result == 0 || result == REG_NOMATCH)
        return AFFINE_OK;
    return result == REG_ESPACE ? affine_fail_errno(ENOMEM)
                                : AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "the regular expression %s is not supported",
                                              AFFINE_QUOTED(pattern));
}

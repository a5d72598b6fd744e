#include "checkpoint/file_names.h"

#include "io/input_file.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

static int compare_names(const struct dirent **first, const struct dirent **second)
{
    return strcmp((*first)->d_name, (*second)->d_name);
}

affine_status affine_directory_list(const char *path, affine_directory *directory)
{
    *directory = (affine_directory){0};
    directory->count = scandir(path, &directory->entries, is_visible, compare_names);
    return directory->count < 0 ? affine_fail_errno(errno) : AFFINE_OK;
}

void affine_directory_clear(affine_directory *directory)
{
    for (int i = 0; i < directory->count; i++)
        free(directory->entries[i]);
    free(directory->entries);
}

const char *affine_get_file_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static bool escapes_directory(affine_text name)
{
    size_t start = 0;
    for (size_t end = 0; end <= name.length; end++)
        if (end == name.length || name.data[end] == '/') {
            if (end == 0 || affine_text_equals((affine_text){name.data + start, end - start}, ".."))
                return true;
            start = end + 1;
        }
    return memchr(name.data, '\0', name.length);
}

affine_status affine_check_relative_path(affine_text name)
{
    return escapes_directory(name)
               ? AFFINE_FAIL(AFFINE_ERROR_FILE, "the name is not a relative path inside the model directory")
               : AFFINE_OK;
}

affine_status affine_make_sibling_path(const char *path, affine_text name, char **sibling_path)
{
    AFFINE_TRY(affine_check_relative_path(name));
    const size_t directory_length = (size_t)(affine_get_file_name(path) - path);
    *sibling_path = malloc(directory_length + name.length + 1);
    if (!*sibling_path)
        return affine_fail_errno(ENOMEM);
    *(char *)mempcpy(mempcpy(*sibling_path, path, directory_length), name.data, name.length) = '\0';
    return AFFINE_OK;
}

bool affine_is_index_name(const char *name)
{
    return fnmatch("*.safetensors*.index.*json", name, 0) == 0;
}

enum { MAX_SHARD_COUNT = 99999 }; /* the most that the conventional five digits hold */

bool affine_parse_shard_name(const char *name, affine_shard_name *parsed)
{
    if (!affine_ends_with(name, ".safetensors"))
        return false;
    for (const char *separator = name; (separator = strstr(separator, "-of-")); separator++) {
        const char *number = separator, *count = separator + strlen("-of-");
        while (number > name && isdigit((unsigned char)number[-1]))
            number--;
        if (number < separator && isdigit((unsigned char)*count)) {
            *parsed = (affine_shard_name){(int)(number - name), (int)(separator - number),
                                          (int)affine_min(strtoll(count, NULL, 10), MAX_SHARD_COUNT)};
            return true;
        }
    }
    return false;
}

size_t affine_get_gguf_stem_length(const char *path)
{
    const bool is_part = fnmatch("*-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].gguf", path, 0) == 0;
    return strlen(path) - (is_part ? strlen("-00001-of-00003.gguf") : 0);
}

#include "checkpoint/resolve_path.h"

#include "checkpoint/shard_index.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <unistd.h>

static affine_status append_path(affine_path *path, const char *name)
{
    size_t length = strlen(path->text);
    if (length + strlen(name) + 2 > sizeof path->text)
        return affine_fail_errno(ENAMETOOLONG);
    AFFINE_TRY(affine_check_relative_path(affine_make_text(name)));
    if (length > 0 && path->text[length - 1] != '/')
        path->text[length++] = '/';
    stpcpy(path->text + length, name);
    return AFFINE_OK;
}

static bool is_directory(int parent, const char *path)
{
    struct stat status;
    return fstatat(parent, path, &status, 0) == 0 && S_ISDIR(status.st_mode);
}

/* A selection of a directory's names: the first `count` entries. Rejected entries move behind them. */
typedef struct {
    const affine_directory *directory;
    int count;
} selection;

static const char *get_name(const affine_directory *directory, int index)
{
    return directory->entries[index]->d_name;
}

/* Preserves the order of the selected entries. */
static void reject_entry(selection *selected, int index)
{
    struct dirent **entries = selected->directory->entries, *rejected = entries[index];
    memmove(&entries[index], &entries[index + 1], (size_t)(--selected->count - index) * sizeof(struct dirent *));
    entries[selected->count] = rejected;
}

static void keep_matches(selection *selected, bool (*is_match)(const selection *selected, const char *name))
{
    for (int i = selected->count - 1; i >= 0; i--)
        if (!is_match(selected, get_name(selected->directory, i)))
            reject_entry(selected, i);
}

/* Returns the first selected name that matches a shell pattern, or NULL. */
static const char *find_name(selection selected, const char *pattern)
{
    for (int i = 0; i < selected.count; i++)
        if (fnmatch(pattern, get_name(selected.directory, i), 0) == 0)
            return get_name(selected.directory, i);
    return NULL;
}

enum { MAX_LISTED_NAMES = 3 };

static affine_status check_unique(selection selected, const char *description)
{
    if (selected.count == 1)
        return AFFINE_OK;
    char names[MAX_LISTED_NAMES * (sizeof(affine_quoted_text) + 2) + sizeof ", ..."] = "", *end = names;
    for (int i = 0; i < selected.count && i <= MAX_LISTED_NAMES; i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""),
                     i < MAX_LISTED_NAMES ? AFFINE_QUOTED(get_name(selected.directory, i)) : "...");
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "it contains %d %s%s%s", selected.count, description,
                       selected.count ? ", so pass the path of one: " : "", names);
}

/* Lists the directory at `path`, and appends to `path` the name that `select_entry` moves to the front. */
static affine_status append_selected_name(affine_path *path,
                                          affine_status (*select_entry)(affine_path *path, selection all))
{
    affine_directory directory;
    affine_status status = affine_directory_list(path->text, &directory);
    if (status == AFFINE_OK)
        status = select_entry(path, (selection){&directory, directory.count});
    if (status == AFFINE_OK)
        status = append_path(path, get_name(&directory, 0));
    affine_directory_clear(&directory);
    return status;
}

static affine_status select_only_snapshot(affine_path *path, selection all)
{
    (void)path;
    return check_unique(all, "revisions and there is no refs/main");
}

/* models--ORG--NAME contains snapshots/COMMIT, and the main branch's commit in refs/main. Downloading another
 * revision does not create that file. */
static affine_status resolve_snapshot(affine_path *path, int directory)
{
    AFFINE_TRY(append_path(path, "snapshots"));
    const int descriptor = openat(directory, "refs/main", O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (descriptor < 0)
        return errno == ENOENT ? append_selected_name(path, select_only_snapshot) : affine_fail_errno(errno);
    char commit[NAME_MAX + 1] = "";
    const bool has_text = read(descriptor, commit, sizeof commit - 1) > 0;
    close(descriptor);
    commit[strcspn(commit, " \r\n")] = '\0';
    if (!has_text || append_path(path, commit) != AFFINE_OK || !is_directory(AT_FDCWD, path->text))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "refs/main names %s, which is not a snapshot", AFFINE_QUOTED(commit));
    return AFFINE_OK;
}

static bool is_checkpoint(const selection *selected, const char *name)
{
    (void)selected;
    return affine_is_index_name(name) ||
           (affine_ends_with(name, ".safetensors") && !affine_parse_shard_name(name, &(affine_shard_name){0}));
}

static bool has_default_name(const selection *selected, const char *name)
{
    (void)selected;
    return strcmp(name, AFFINE_DEFAULT_FILE_NAME) == 0 || strcmp(name, AFFINE_DEFAULT_INDEX_NAME) == 0;
}

/* Whether `name` and `other` agree up to their first dot. */
static bool has_same_stem(const char *name, const char *other)
{
    return strncmp(name, other, strcspn(name, ".") + 1) == 0;
}

/* A variant holds other weights than the model's default ones: STEM.non_ema.safetensors,
 * STEM.safetensors.index.fp16.json. */
static bool is_variant(const char *name)
{
    const char *extension = strchr(name, '.');
    return strcmp(extension, ".safetensors") != 0 && strcmp(extension, ".safetensors.index.json") != 0;
}

/* False for a variant beside the index of the default weights. Between two single files, the dot may be part of a
 * version instead. */
static bool is_preferred_variant(const selection *selected, const char *name)
{
    if (!is_variant(name))
        return true;
    for (int i = 0; i < selected->count; i++) {
        const char *other = get_name(selected->directory, i);
        if (has_same_stem(name, other) && affine_is_index_name(other) && !is_variant(other))
            return false;
    }
    return true;
}

/* An index may name any file as a shard, even model.safetensors. */
static affine_status reject_listed_shards(affine_path *path, selection *selected)
{
    const char *index_name = find_name(*selected, "*.json");
    if (!index_name || selected->count == 1)
        return AFFINE_OK;
    const size_t directory_length = strlen(path->text);
    AFFINE_TRY(append_path(path, index_name));
    affine_shard_index index;
    const affine_status status = affine_shard_index_read(path->text, &index);
    path->text[directory_length] = '\0';
    for (int i = selected->count - 1; status == AFFINE_OK && i >= 0; i--) {
        const char *name = get_name(selected->directory, i);
        if (name != index_name && affine_index_lists_file(&index, name))
            reject_entry(selected, i);
    }
    affine_shard_index_clear(&index);
    return status == AFFINE_ERROR_FILE ? AFFINE_OK : status; /* A corrupt index remains one of several candidates. */
}

static bool is_other_weight_format(const char *name)
{
    static const char *const extensions[] = {".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".bin.index.json"};
    for (size_t i = 0; i < AFFINE_COUNT(extensions); i++)
        if (affine_ends_with(name, extensions[i]))
            return true;
    return false;
}

/* Fails if `name` is a variant while the default weights exist in another format. A dot may also be part of a version,
 * as in llama-3.1.safetensors, so the other file must be named like the same model, and lack that part. */
static affine_status check_variant(selection all, const char *name)
{
    if (!is_variant(name))
        return AFFINE_OK;
    const size_t variant_length = (size_t)(strstr(name, ".safetensors") - name) + 1;
    const bool has_conventional_name = fnmatch("*model.*", name, 0) == 0;
    for (int i = 0; i < all.count; i++) {
        const char *other = get_name(all.directory, i);
        const bool is_same_model = has_same_stem(name, other) ||
                                   (has_conventional_name && (strstr(other, "model") || strstr(other, "weights")));
        const bool is_same_variant = variant_length > strcspn(name, ".") + 1 && !strncmp(name, other, variant_length);
        if (is_other_weight_format(other) && is_same_model && !is_same_variant)
            return AFFINE_FAIL(AFFINE_ERROR_FILE,
                               "it contains the variant %s, whose weights may differ from those of %s: pass the "
                               "variant's path, or convert the other file with safetensors.torch.save_file",
                               AFFINE_QUOTED(name), AFFINE_QUOTED(other));
    }
    return AFFINE_OK;
}

static affine_status fail_no_checkpoint(selection all)
{
    const char *name = find_name(all, "*model*.bin");
    if (name)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "it contains %s, a torch.save file, but no safetensors: convert it with "
                           "safetensors.torch.save_file",
                           AFFINE_QUOTED(name));
    if ((name = find_name(all, "models--*")))
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "it contains %s, so it is a Hugging Face cache root: pass the path of one model directory",
                           AFFINE_QUOTED(name));
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "the directory contains no .safetensors file, shard index or .gguf file");
}

/* A layer's bias may be in a missing shard. */
static affine_status check_no_shards(selection all)
{
    for (int i = 0; i < all.count; i++)
        if (affine_parse_shard_name(get_name(all.directory, i), &(affine_shard_name){0}))
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "it contains %s, a shard, but not its index (%s)",
                               AFFINE_QUOTED(get_name(all.directory, i)), AFFINE_DEFAULT_INDEX_NAME);
    return AFFINE_OK;
}

static bool is_gguf_name(const selection *selected, const char *name)
{
    (void)selected;
    return affine_ends_with(name, ".gguf");
}

/* Whether two names are parts of one split model: they differ only in the part number. */
static bool is_same_split(const char *name, const char *other)
{
    const size_t stem_length = affine_get_gguf_stem_length(name), count_offset = stem_length + strlen("-00001");
    return name[stem_length] && affine_get_gguf_stem_length(other) == stem_length && other[stem_length] &&
           strncmp(name, other, stem_length) == 0 && strcmp(name + count_offset, other + count_offset) == 0;
}

/* The first part that is present stands for a split model. */
static bool is_first_part(const selection *selected, const char *name)
{
    for (int i = 0; get_name(selected->directory, i) != name; i++)
        if (is_same_split(name, get_name(selected->directory, i)))
            return false;
    return true;
}

/* llama.cpp's vision projectors and importance matrices are published beside the model. */
static bool is_gguf_model(const selection *selected, const char *name)
{
    (void)selected;
    return !strstr(name, "mmproj") && !affine_ends_with(name, "imatrix.gguf");
}

static affine_status select_gguf_file(selection all)
{
    selection candidates = all;
    keep_matches(&candidates, is_gguf_name);
    if (candidates.count == 0)
        return fail_no_checkpoint(all);
    keep_matches(&candidates, is_first_part);
    selection models = candidates;
    keep_matches(&models, is_gguf_model);
    return check_unique(models.count > 0 ? models : candidates, "GGUF models");
}

/* Modification times do not survive copying, so two candidates are never told apart by age. */
static affine_status select_checkpoint_file(affine_path *path, selection all)
{
    selection candidates = all;
    keep_matches(&candidates, is_checkpoint);
    if (find_name(candidates, AFFINE_DEFAULT_FILE_NAME) || find_name(candidates, AFFINE_DEFAULT_INDEX_NAME))
        keep_matches(&candidates, has_default_name);
    else if (!find_name(candidates, "*.json"))
        AFFINE_TRY(check_no_shards(all));
    if (candidates.count == 0)
        return select_gguf_file(all);
    keep_matches(&candidates, is_preferred_variant);
    AFFINE_TRY(reject_listed_shards(path, &candidates));
    AFFINE_TRY(check_unique(candidates, "checkpoints"));
    return check_variant(all, get_name(all.directory, 0));
}

static affine_status resolve_directory(affine_path *path, int directory)
{
    /* A training run may also have a "snapshots" directory. Only the cache has "blobs" or "refs" too. */
    if (is_directory(directory, "snapshots") && (is_directory(directory, "blobs") || is_directory(directory, "refs")))
        AFFINE_TRY(resolve_snapshot(path, directory));
    return append_selected_name(path, select_checkpoint_file);
}

affine_status affine_resolve_path(const char *path, affine_path *resolved_path)
{
    if ((size_t)snprintf(resolved_path->text, sizeof resolved_path->text, "%s", path) >= sizeof resolved_path->text)
        return affine_prefix_error(path, affine_fail_errno(ENAMETOOLONG));
    const int directory = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (directory < 0)
        return AFFINE_OK;
    const affine_status status = resolve_directory(resolved_path, directory);
    close(directory);
    return affine_prefix_error(resolved_path->text, status);
}

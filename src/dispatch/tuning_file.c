/* A file has one section per environment: the software versions, the hardware, and the backend or forced kernel. */
#include "dispatch/tuning_file.h"

#include "dispatch/tuning_document.h"
#include "dispatch/tuning_keys.h"
#include "io/atomic_file.h"
#include "io/text.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct affine_tuning_cache {
    const affine_device_ops *ops;
    json_t *entries;         /* keyed by the text of the tuning key */
    json_t *unsaved_entries; /* the entries added since the last save */
    char environment_key[512];
    char path[]; /* empty if there is no tuning file */
};

static affine_status create_cache(const affine_device_state *device, const char *path, affine_tuning_cache **cache)
{
    affine_tuning_cache *created = calloc(1, sizeof *created + strlen(path) + 1);
    if (!created || !(created->entries = json_object()) || !(created->unsaved_entries = json_object())) {
        affine_tuning_cache_close(created);
        return affine_fail_tuning_memory();
    }
    created->ops = device->ops;
    memcpy(created->path, path, strlen(path) + 1);
    *cache = created;
    return AFFINE_OK;
}

static void format_environment_key(affine_device_state *device, const affine_kernel *forced_kernel,
                                   affine_tuning_cache *cache)
{
    static const char *const backends[] = {"auto", "custom", "cublas", "reference"};
    char device_id[384];
    device->ops->format_device_id(device, device_id, sizeof device_id);
    snprintf(cache->environment_key, sizeof cache->environment_key, "affine %s; %s; %s %s", affine_version(), device_id,
             forced_kernel ? "kernel" : "backend", forced_kernel ? forced_kernel->name : backends[device->backend]);
}

/* Returns the document's section for this environment key, or NULL. */
static json_t *get_section(const json_t *document, const affine_tuning_cache *cache)
{
    return json_object_get(json_object_get(document, "results"), cache->environment_key);
}

affine_status affine_tuning_cache_open(affine_device_state *device, const affine_kernel *forced_kernel,
                                       const char *path, affine_tuning_cache **cache)
{
    *cache = NULL;
    if (!path)
        return AFFINE_OK;
    AFFINE_TRY(create_cache(device, path, cache));
    format_environment_key(device, forced_kernel, *cache);
    json_t *document;
    if (affine_tuning_document_read(path, &document) == AFFINE_ERROR_MEMORY)
        return AFFINE_ERROR_MEMORY;
    json_t *section = get_section(document, *cache);
    const bool failed = json_is_object(section) && json_object_update((*cache)->entries, section) != 0;
    json_decref(document);
    return failed ? affine_fail_tuning_memory() : AFFINE_OK;
}

void affine_tuning_cache_close(affine_tuning_cache *cache)
{
    if (!cache)
        return;
    json_decref(cache->entries);
    json_decref(cache->unsaved_entries);
    free(cache);
}

static affine_problem_text format_key(const affine_tuning_cache *cache, const affine_problem *problem)
{
    const affine_problem key = affine_make_tuning_key(cache->ops, problem);
    return affine_format_problem(&key);
}

const affine_kernel *affine_tuning_cache_find(const affine_tuning_cache *cache, const affine_problem *problem,
                                              int *variant)
{
    if (!cache)
        return NULL;
    const json_t *entry = json_object_get(cache->entries, format_key(cache, problem).text);
    const char *name = json_string_value(json_object_get(entry, "kernel"));
    const json_t *number = json_object_get(entry, "variant");
    if (!name || !json_is_integer(number) || (uint64_t)json_integer_value(number) > INT16_MAX)
        return NULL;
    *variant = (int)json_integer_value(number);
    return affine_find_kernel(cache->ops, name);
}

affine_status affine_tuning_cache_add(affine_device_state *device, affine_tuning_cache **cache,
                                      const affine_problem *problem, const affine_plan *plan)
{
    if (!*cache)
        AFFINE_TRY(create_cache(device, "", cache));
    const affine_problem_text key = format_key(*cache, problem);
    json_t *entry =
        json_pack("{sssiss}", "kernel", plan->kernel->name, "variant", plan->variant, "detail", plan->detail);
    const bool failed = json_object_set((*cache)->unsaved_entries, key.text, entry) != 0 ||
                        json_object_set((*cache)->entries, key.text, entry) != 0;
    json_decref(entry);
    return failed ? affine_fail_tuning_memory() : AFFINE_OK;
}

/* Reads the file, and fails unless results can be added to it without losing any. The caller frees *document. */
static affine_status read_for_update(const affine_tuning_cache *cache, json_t **document)
{
    AFFINE_TRY(affine_tuning_document_read(cache->path, document));
    const json_t *section = get_section(*document, cache);
    if (section && !json_is_object(section))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "the section %s of the tuning file %s is not an object",
                           AFFINE_QUOTED(cache->environment_key), AFFINE_QUOTED(cache->path));
    return AFFINE_OK;
}

affine_status affine_tuning_cache_check_file(const affine_tuning_cache *cache)
{
    if (!cache || !cache->path[0])
        return AFFINE_OK;
    json_t *document;
    const affine_status status = read_for_update(cache, &document);
    json_decref(document);
    return status;
}

/* Sets `key` to the object `members`. If it is an object already, its other members are kept. */
static affine_status merge_object(json_t *parent, const char *key, json_t *members)
{
    json_t *object = json_object_get(parent, key);
    const int result =
        json_is_object(object) ? json_object_update(object, members) : json_object_set(parent, key, members);
    return result == 0 ? AFFINE_OK : affine_fail_tuning_memory();
}

static affine_status merge_unsaved_entries(const affine_tuning_cache *cache, json_t *document)
{
    json_t *section = get_section(document, cache), *entries = cache->unsaved_entries;
    if (!section)
        return merge_object(json_object_get(document, "results"), cache->environment_key, entries);
    for (void *entry = json_object_iter(entries); entry; entry = json_object_iter_next(entries, entry))
        AFFINE_TRY(merge_object(section, json_object_iter_key(entry), json_object_iter_value(entry)));
    return AFFINE_OK;
}

static affine_status update_file(const affine_tuning_cache *cache)
{
    json_t *document;
    affine_status status = read_for_update(cache, &document);
    if (status == AFFINE_OK)
        status = merge_unsaved_entries(cache, document);
    if (status == AFFINE_OK)
        status = affine_tuning_document_write(cache->path, document);
    json_decref(document);
    return status;
}

affine_status affine_tuning_cache_save(affine_tuning_cache *cache)
{
    if (!cache || !cache->path[0] || json_object_size(cache->unsaved_entries) == 0)
        return AFFINE_OK;
    /* Only an existing file can be locked. If it cannot be created, update_file fails too, and reports the cause. */
    int descriptor = open(cache->path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
    if (descriptor >= 0)
        close(descriptor);
    AFFINE_TRY(affine_file_lock(cache->path, &descriptor));
    const affine_status status = update_file(cache);
    affine_file_unlock(descriptor);
    if (status == AFFINE_OK)
        json_object_clear(cache->unsaved_entries);
    return status;
}

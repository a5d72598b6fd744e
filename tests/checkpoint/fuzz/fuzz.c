#include "checkpoint/fuzz/fuzz.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

affine_context *fuzz_context;
static affine_path temp_directory;
static const char *corpus_directory;

/* Every input is a newly written file, so opening it would wait for the next coarse clock tick. Disable that clock. */
/* NOLINTBEGIN(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */
int __real_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
    return clock == CLOCK_REALTIME_COARSE ? -1 : __real_clock_gettime(clock, time);
}
/* NOLINTEND(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp) */

void fuzz_fail(const char *condition)
{
    fprintf(stderr, "failed: %s\nthe last error: %s\n", condition, affine_last_error());
    abort();
}

affine_path fuzz_make_path(const char *name)
{
    affine_path path;
    FUZZ_CHECK((size_t)snprintf(path.text, sizeof path.text, "%s/%s", temp_directory.text, name) < sizeof path.text);
    return path;
}

void fuzz_write_file(const char *path, const void *bytes, size_t size)
{
    /* With O_TRUNC, ext4 would flush every input to disk. */
    const int descriptor = open(path, O_WRONLY | O_CREAT, 0666);
    FUZZ_CHECK(write(descriptor, bytes, size) == (ssize_t)size && ftruncate(descriptor, (off_t)size) == 0);
    close(descriptor);
}

void fuzz_add_seed(const void *bytes, size_t size)
{
    static int count;
    affine_path path;
    if (!corpus_directory)
        return;
    snprintf(path.text, sizeof path.text, "%s/seed-%d", corpus_directory, count++);
    fuzz_write_file(path.text, bytes, size);
}

void fuzz_add_seed_file(const char *path)
{
    char bytes[4096];
    const int descriptor = open(path, O_RDONLY);
    const ssize_t size = read(descriptor, bytes, sizeof bytes);
    FUZZ_CHECK(size > 0);
    close(descriptor);
    fuzz_add_seed(bytes, (size_t)size);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    return remove(path);
}

static void clean_up(void)
{
    affine_context_destroy(fuzz_context);
    nftw(temp_directory.text, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    const char *last_argument = (*argv)[*argc - 1], *parent = getenv("TMPDIR");
    struct stat status;
    if (stat(last_argument, &status) == 0 && S_ISDIR(status.st_mode))
        corpus_directory = last_argument;
    snprintf(temp_directory.text, sizeof temp_directory.text, "%s/affine-fuzz-XXXXXX", parent ? parent : "/tmp");
    FUZZ_CHECK(mkdtemp(temp_directory.text));
    const affine_context_options options = {.device = AFFINE_DEVICE_CPU, .threads = 1};
    FUZZ_CHECK(affine_context_create(&options, &fuzz_context) == AFFINE_OK);
    atexit(clean_up);
    fuzz_prepare();
    return 0;
}

void fuzz_check_message(void)
{
    affine_text remaining = affine_make_text(affine_last_error());
    FUZZ_CHECK(remaining.length > 0 && remaining.length < 1023);
    while (remaining.length > 0) {
        uint32_t code_point;
        const size_t length = affine_utf8_decode(remaining, &code_point);
        FUZZ_CHECK(length > 0 && code_point >= ' ' && code_point != 0x7F);
        remaining = (affine_text){remaining.data + length, remaining.length - length};
    }
}

static void load_layer(const affine_checkpoint *checkpoint, const char *name, affine_load_options options)
{
    affine_linear *layer = NULL;
    if (affine_linear_load(fuzz_context, checkpoint, name, &options, &layer) != AFFINE_OK)
        fuzz_check_message();
    affine_linear_destroy(layer);
}

bool fuzz_checkpoint(const char *path)
{
    affine_checkpoint *checkpoint;
    const affine_status status = affine_checkpoint_open(path, &checkpoint);
    if (status != AFFINE_OK) {
        FUZZ_CHECK(status == AFFINE_ERROR_FILE);
        fuzz_check_message();
        return false;
    }
    const affine_checkpoint_entry *entry;
    for (size_t i = 0; (entry = affine_checkpoint_at(checkpoint, i)); i++) {
        FUZZ_CHECK(entry->key[entry->key_length] == '\0');
        FUZZ_CHECK(strlen(entry->key) < entry->key_length || affine_checkpoint_find(checkpoint, entry->key) == entry);
        load_layer(checkpoint, "a",
                   (affine_load_options){.weight_key = entry->key, .convert = true, .transposed = i % 2});
    }
    load_layer(checkpoint, NULL, (affine_load_options){.weight_key = "a.weight"});
    load_layer(checkpoint, "a", (affine_load_options){.gated = true});
    load_layer(checkpoint, "a", (affine_load_options){.up = "b"});
    affine_checkpoint_close(checkpoint);
    return true;
}

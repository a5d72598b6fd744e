/* Saving layers, and replacing an existing file. */
#include "checkpoint/files.h"
#include "io/atomic_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <limits.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void assert_saved(const char *path, const char *name, const affine_linear *layer)
{
    assert_loads_as(path, name, OPTIONS(0), layer);
}

static void assert_file_text(const char *path, const char *expected)
{
    size_t size;
    char *actual = read_bytes(path, &size);
    assert_string_equal(actual, expected);
    free(actual);
}

static int count_files(void)
{
    int count = -2;
    DIR *directory = opendir(".");
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void test_save_layout_matches_format(void **state)
{
    affine_linear *layers[] = {create_layer(AFFINE_BF16, 3, 1, true), create_layer(AFFINE_F64, 2, 1, false)};
    assert_ok(affine_checkpoint_save(test_context, "file", 2, (const char *[]){"ab", ""}, layers));
    static const char header[] = "{\"__metadata__\":{\"format\":\"pt\"},"
                                 "\"weight\":{\"dtype\":\"F64\",\"shape\":[1,2],\"data_offsets\":[0,16]},"
                                 "\"bias\":{\"dtype\":\"F64\",\"shape\":[1],\"data_offsets\":[16,24]},"
                                 "\"ab.weight\":{\"dtype\":\"BF16\",\"shape\":[1,3],\"data_offsets\":[24,30]}}";
    const uint64_t padded = (strlen(header) + 7) / 8 * 8;
    size_t size;
    char *bytes = read_bytes("file", &size);
    assert_int_equal(size, 8 + padded + 30);
    assert_memory_equal(bytes, &padded, 8);
    assert_memory_equal(bytes + 8, header, strlen(header));
    assert_true(padded > strlen(header));
    assert_memory_equal(bytes + 8 + strlen(header), "       ", padded - strlen(header));
    double *weight = test_read_tensor(test_context, affine_linear_weight(layers[1]));
    assert_memory_equal(bytes + 8 + padded, weight, 16);
    free(weight);
    free(bytes);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
}

static void test_save_and_load_round_trip(void **state)
{
    const char *names[] = {"0", "quote\" slash\\ tab\t \x01 \xC3\xA9", "large", "no inputs", "no outputs"};
    affine_linear *layers[] = {create_layer(AFFINE_F16, 7, 3, false), create_layer(AFFINE_BF16, 5, 5, true),
                               create_layer(AFFINE_F64, 1001, 601, false), create_layer(AFFINE_F32, 0, 3, false),
                               create_layer(AFFINE_F32, 3, 0, false)};
    assert_ok(affine_checkpoint_save(test_context, "file", 5, names, layers));
    for (int i = 0; i < 5; i++) {
        assert_saved("file", names[i], layers[i]);
        affine_linear_destroy(layers[i]);
    }
    assert_ok(affine_checkpoint_save(test_context, "file", 0, NULL, NULL));
    affine_checkpoint_close(open_checkpoint("file"));
}

static void test_save_rejected_modifies_no_file(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 2, 2, false), *duplicate_layers[] = {layer, layer};
    write_text("file", "old");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_error(affine_checkpoint_save(test_context, "file", 2, (const char *[]){"a", "a"}, duplicate_layers),
                 AFFINE_ERROR_ARGUMENT, "two layers are named \"a\"");
    assert_error(save_layer("file", "caf\xE9", layer), AFFINE_ERROR_ARGUMENT, "\"caf\\xe9\" is not valid UTF-8");
    assert_error(save_layer("file", NULL, layer), AFFINE_ERROR_ARGUMENT, "names[0] is NULL");
    assert_error(save_layer("file", "a", NULL), AFFINE_ERROR_ARGUMENT, "layers[0] is NULL");
    assert_error(save_layer(NULL, "a", layer), AFFINE_ERROR_ARGUMENT, "path is NULL");
    assert_error(save_layer("model.safetensors.index.json", "a", layer), AFFINE_ERROR_ARGUMENT,
                 "the .json suffix of an index");
    assert_error(save_layer(".", "a", layer), AFFINE_ERROR_FILE, "it is a directory");
    assert_error(save_layer("pipe", "a", layer), AFFINE_ERROR_FILE, "not a regular file");
    assert_error(save_layer("absent/file", "a", layer), AFFINE_ERROR_FILE, "No such file");
    assert_error(save_layer("", "a", layer), AFFINE_ERROR_FILE, "No such file");
    if (test_device == AFFINE_DEVICE_CUDA) {
        affine_context *cpu;
        assert_ok(affine_context_create(&(affine_context_options){.device = AFFINE_DEVICE_CPU}, &cpu));
        assert_error(affine_checkpoint_save(cpu, "file", 1, (const char *[]){"a"}, &layer), AFFINE_ERROR_ARGUMENT,
                     "is on GPU 0");
        affine_context_destroy(cpu);
    }
    assert_file_text("file", "old");
    assert_int_equal(count_files(), 2);
    affine_linear_destroy(layer);
}

/* RLIMIT_FSIZE simulates a full disk: one write is partial, and the next fails. */
static void test_save_on_full_disk_preserves_old_file(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 100, 100, false);
    write_text("file", "old");
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &limit), 0);
    signal(SIGXFSZ, SIG_IGN);
    for (rlim_t max_file_bytes = 50; max_file_bytes < 40000; max_file_bytes *= 20) {
        assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){max_file_bytes, limit.rlim_max}), 0);
        const affine_status status = save_layer("file", "a", layer);
        assert_int_equal(setrlimit(RLIMIT_FSIZE, &limit), 0);
        assert_error(status, AFFINE_ERROR_FILE, "cannot write \"file\": File too large");
        assert_file_text("file", "old");
        assert_int_equal(count_files(), 1);
    }
    assert_ok(save_layer("file", "a", layer));
    assert_saved("file", "a", layer);
    affine_linear_destroy(layer);
}

static int allocations_until_failure;

static void *failing_malloc(size_t size)
{
    return allocations_until_failure-- != 0 ? malloc(size) : NULL;
}

static void test_save_handles_every_jansson_allocation_failure(void **state)
{
    const char *name = "encoder.layer.0.intermediate.dense";
    affine_linear *layer = create_layer(AFFINE_F32, 2, 2, false);
    write_text("file", "old");
    int failing_index = 0;
    do {
        assert_file_text("file", "old");
        allocations_until_failure = failing_index++;
        json_set_alloc_funcs(failing_malloc, free);
        const affine_status status = save_layer("file", name, layer);
        json_set_alloc_funcs(malloc, free);
        if (status != (allocations_until_failure < 0 ? AFFINE_ERROR_MEMORY : AFFINE_OK))
            test_fail("allocation %d returned status %d: %s", failing_index, (int)status, affine_last_error());
    } while (allocations_until_failure < 0);
    assert_true(failing_index > 20);
    assert_saved("file", name, layer);
    affine_linear_destroy(layer);
}

static mode_t get_file_mode(const char *path)
{
    struct stat status;
    assert_int_equal(lstat(path, &status), 0);
    return status.st_mode;
}

static void test_save_preserves_mode_or_applies_umask(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 2, 2, false);
    char longest_name[256] = "";
    memset(longest_name, 'n', 255);
    const mode_t mask = umask(027);
    assert_ok(save_layer(longest_name, "a", layer));
    assert_int_equal(get_file_mode(longest_name), S_IFREG | 0640);
    assert_int_equal(chmod(longest_name, 0606), 0);
    assert_ok(save_layer(longest_name, "a", layer));
    assert_int_equal(get_file_mode(longest_name), S_IFREG | 0606);
    umask(mask);
    affine_linear_destroy(layer);
}

static void test_save_over_cache_symlink_preserves_blob(void **state)
{
    const tensor_spec weight = {"weight", AFFINE_F32, 2, {3, 5}, 1};
    write_model("blobs/b1", weight);
    write_symlink("snapshots/c0ffee/model.safetensors", "../../blobs/b1");
    affine_checkpoint *source = open_checkpoint(".");
    affine_linear *layer = create_layer(AFFINE_F32, 5, 3, false), *old_layer;
    assert_ok(save_layer("snapshots/c0ffee/model.safetensors", "", layer));
    assert_true(S_ISREG(get_file_mode("snapshots/c0ffee/model.safetensors")));
    assert_saved(".", "", layer);
    assert_ok(affine_linear_load(test_context, source, "", NULL, &old_layer));
    assert_matches_stored(affine_linear_weight(old_layer), 0, &weight, false);
    write_symlink("snapshots/f00d/model.safetensors", "../../blobs/b1");
    write_symlink("alias", "snapshots/f00d/model.safetensors");
    assert_ok(save_layer("alias", "", layer));
    assert_saved("alias", "", layer);
    assert_saved("snapshots/f00d", "", old_layer);
    affine_checkpoint_close(source);
    affine_linear_destroy(layer);
    affine_linear_destroy(old_layer);
}

static void test_save_through_symlinks_replaces_target(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 2, 3, false);
    char absolute_path[PATH_MAX];
    snprintf(absolute_path, sizeof absolute_path, "%s/volume/latest", (const char *)*state);
    write_symlink("run/model.safetensors", "../current");
    write_symlink("current", absolute_path);
    write_symlink("volume/latest", "blobs/step-7"); /* not a cache: there is no snapshots directory */
    write_text("volume/blobs/step-7", "old");
    for (int is_dangling = 0; is_dangling < 2; is_dangling++) {
        assert_ok(save_layer("run/model.safetensors", "fc", layer));
        assert_saved("volume/blobs/step-7", "fc", layer);
        assert_true(S_ISLNK(get_file_mode("run/model.safetensors")) && S_ISLNK(get_file_mode("current")) &&
                    S_ISLNK(get_file_mode("volume/latest")));
        assert_int_equal(unlink("volume/blobs/step-7"), 0);
    }
    write_symlink("loop", "loop");
    assert_error(save_layer("loop", "fc", layer), AFFINE_ERROR_FILE, "Too many levels of symbolic links");
    affine_linear_destroy(layer);
}

static struct {
    int file_count, directory_count, error;
    bool is_named_at_file_sync, is_named_at_directory_sync;
} syncs;

/* Interposes on the C library's function. */
int fsync(int descriptor) /* NOLINT(readability-inconsistent-declaration-parameter-name) */
{
    struct stat status;
    const bool is_directory = fstat(descriptor, &status) == 0 && S_ISDIR(status.st_mode);
    ++*(is_directory ? &syncs.directory_count : &syncs.file_count);
    *(is_directory ? &syncs.is_named_at_directory_sync : &syncs.is_named_at_file_sync) = access("file", F_OK) == 0;
    errno = syncs.error;
    return syncs.error ? -1 : 0;
}

static void test_save_syncs_file_then_directory(void **state)
{
    affine_linear *layer = create_layer(AFFINE_F32, 2, 3, false);
    syncs.error = EIO;
    const affine_status status = save_layer("file", "fc", layer);
    memset(&syncs, 0, sizeof syncs);
    assert_error(status, AFFINE_ERROR_FILE, "Input/output error");
    assert_int_equal(count_files(), 0);
    assert_ok(save_layer("file", "fc", layer));
    assert_true(syncs.file_count == 1 && !syncs.is_named_at_file_sync);
    assert_true(syncs.directory_count == 1 && syncs.is_named_at_directory_sync);
    affine_linear_destroy(layer);
}

static affine_status write_until_killed(affine_file *file, void *argument)
{
    AFFINE_TRY(affine_file_write(file, "new", 3));
    raise(SIGKILL);
    return AFFINE_OK;
}

static void test_killed_save_leaves_no_file(void **state)
{
    const int descriptor = open(".", O_WRONLY | O_TMPFILE, 0600);
    if (descriptor < 0)
        skip();
    close(descriptor);
    write_text("file", "old");
    const pid_t child = fork();
    if (child == 0)
        _exit((int)affine_file_replace("file", write_until_killed, NULL));
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status));
    assert_file_text("file", "old");
    assert_int_equal(count_files(), 1);
}

TEST_MAIN(temp_directory_test(test_save_through_symlinks_replaces_target),
          temp_directory_test(test_save_syncs_file_then_directory),
          temp_directory_test(test_killed_save_leaves_no_file), temp_directory_test(test_save_layout_matches_format),
          temp_directory_test(test_save_and_load_round_trip), temp_directory_test(test_save_rejected_modifies_no_file),
          temp_directory_test(test_save_on_full_disk_preserves_old_file),
          temp_directory_test(test_save_handles_every_jansson_allocation_failure),
          temp_directory_test(test_save_preserves_mode_or_applies_umask),
          temp_directory_test(test_save_over_cache_symlink_preserves_blob))

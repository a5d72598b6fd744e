#include "io/input_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

affine_status affine_prefix_error(const char *path, affine_status status)
{
    return status == AFFINE_OK ? status : AFFINE_FAIL(status, "%s: %s", AFFINE_QUOTED(path), affine_last_error());
}

static bool is_same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* File timestamps come from a clock that ticks every few milliseconds. A second write within the same tick would not
 * change them, so wait until the clock has advanced past `timestamp`. */
static void wait_for_next_tick(struct timespec timestamp)
{
    struct timespec now;
    while (clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0 && is_same_time(now, timestamp))
        nanosleep(&(struct timespec){.tv_nsec = 100000}, NULL);
}

/* O_NONBLOCK prevents blocking on a FIFO, and has no effect on a regular file. */
static affine_status open_file(const char *path, int *descriptor, struct stat *file_status)
{
    *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (*descriptor < 0) {
        const int error = errno;
        if (error == ENOENT && lstat(path, file_status) == 0)
            return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is a symbolic link to a file that is missing");
        return affine_fail_errno(error);
    }
    if (fstat(*descriptor, file_status) == 0 && S_ISREG(file_status->st_mode))
        return AFFINE_OK;
    close(*descriptor);
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "it is not a regular file");
}

affine_status affine_input_file_open(const char *path, affine_input_file *file, int *descriptor)
{
    AFFINE_TRY(open_file(path, descriptor, &file->file_status));
    file->path = realpath(path, NULL);
    if (!file->path) {
        const int error = errno;
        close(*descriptor);
        return affine_fail_errno(error);
    }
    wait_for_next_tick(file->file_status.st_ctim);
    return AFFINE_OK;
}

/* Includes ctime because, unlike mtime, it cannot be restored by `cp -p` or tar. */
static affine_status check_unchanged(const struct stat *original, const struct stat *current)
{
    if (current->st_dev == original->st_dev && current->st_ino == original->st_ino &&
        current->st_size == original->st_size && is_same_time(current->st_mtim, original->st_mtim) &&
        is_same_time(current->st_ctim, original->st_ctim))
        return AFFINE_OK;
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "the file has changed since it was opened: open it again");
}

affine_status affine_input_file_reopen(const affine_input_file *file, int *descriptor)
{
    struct stat current;
    AFFINE_TRY(open_file(file->path, descriptor, &current));
    const affine_status status = check_unchanged(&file->file_status, &current);
    if (status != AFFINE_OK)
        close(*descriptor);
    return status;
}

affine_status affine_input_file_close(const affine_input_file *file, int descriptor, affine_status status)
{
    struct stat current;
    const affine_status change_status =
        fstat(descriptor, &current) == 0 ? check_unchanged(&file->file_status, &current) : affine_fail_errno(errno);
    close(descriptor);
    return change_status == AFFINE_OK ? status : change_status;
}

int affine_read_at(int descriptor, int64_t offset, void *data, int64_t size)
{
    for (int64_t total_read = 0; total_read < size;) {
        const ssize_t bytes_read =
            pread(descriptor, (char *)data + total_read, (size_t)(size - total_read), offset + total_read);
        if (bytes_read > 0)
            total_read += bytes_read;
        else if (bytes_read == 0)
            return ENODATA;
        else if (errno != EINTR)
            return errno;
    }
    return 0;
}

affine_status affine_read_json(int descriptor, int64_t offset, int64_t size, affine_json *json)
{
    char *text = malloc((size_t)size + 1);
    if (!text)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %" PRId64 " bytes of JSON", size);
    text[size] = '\0';
    *json = (affine_json){.start = text, .next = text, .end = text + size};
    const int error = affine_read_at(descriptor, offset, text, size);
    return error ? affine_fail_errno(error) : AFFINE_OK;
}

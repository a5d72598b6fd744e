#include "io/atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MIN_PREALLOCATE_BYTES = 256 << 10,
    MAX_LINK_COUNT = 40, /* Linux's limit for one path */
};

struct affine_file {
    const char *path;
    int directory, descriptor;
    char temporary_name[40]; /* empty while the file is unnamed */
};

static affine_status fail_write(const char *path, int error)
{
    return AFFINE_FAIL(error == ENOMEM ? AFFINE_ERROR_MEMORY : AFFINE_ERROR_FILE, "cannot write \"%.800s\": %s", path,
                       strerror(error));
}

/* One allocation is faster than one per page. A failure is ignored: the writes then fail too, or are only slower.
 * FALLOC_FL_KEEP_SIZE lets the size grow with the data, so a file left by a crash is detected as truncated. */
void affine_file_preallocate(const affine_file *file, int64_t size)
{
    if (size >= MIN_PREALLOCATE_BYTES)
        (void)fallocate(file->descriptor, FALLOC_FL_KEEP_SIZE, 0, size);
}

affine_status affine_file_write(affine_file *file, const void *data, size_t size)
{
    for (size_t total_written = 0; total_written < size;) {
        const ssize_t written = write(file->descriptor, (const char *)data + total_written, size - total_written);
        if (written >= 0)
            total_written += (size_t)written;
        else if (errno != EINTR)
            return fail_write(file->path, errno);
    }
    return AFFINE_OK;
}

static size_t get_directory_length(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? (size_t)(slash + 1 - path) : 0;
}

/* Whether `path` is blobs/NAME beside a snapshots directory. The Hugging Face cache names such a file by the hash of
 * its contents and shares it between revisions. */
static bool is_cache_blob(const char *path)
{
    const size_t length = get_directory_length(path), blobs_length = strlen("blobs/");
    if (length < blobs_length || strncmp(path + length - blobs_length, "blobs/", blobs_length) != 0)
        return false;
    char snapshots[PATH_MAX];
    snprintf(snapshots, sizeof snapshots, "%.*ssnapshots/", (int)(length - blobs_length), path);
    return access(snapshots, F_OK) == 0;
}

/* Replaces a link's path by that of its target. Returns 0 or an errno value. */
static int follow_link(char path[PATH_MAX])
{
    char target[PATH_MAX];
    const ssize_t length = readlink(path, target, sizeof target);
    if (length < 0)
        return errno;
    const size_t start = target[0] == '/' ? 0 : get_directory_length(path);
    if (start + (size_t)length >= PATH_MAX)
        return ENAMETOOLONG;
    *(char *)mempcpy(path + start, target, (size_t)length) = '\0';
    return 0;
}

/* Finds the directory entry to replace. Unlike realpath, it accepts a link whose target does not exist yet. Returns 0
 * or an errno value. */
static int resolve_links(const char *path, char target[PATH_MAX])
{
    if (snprintf(target, PATH_MAX, "%s", path) >= PATH_MAX)
        return ENAMETOOLONG;
    struct stat status;
    for (int link_count = 0; lstat(target, &status) == 0 && S_ISLNK(status.st_mode); link_count++) {
        const int error = link_count < MAX_LINK_COUNT ? follow_link(target) : ELOOP;
        if (error)
            return error;
        if (is_cache_blob(target)) {
            snprintf(target, PATH_MAX, "%s", path);
            break;
        }
    }
    return target[0] ? 0 : ENOENT;
}

/* The name does not include the target's, which may already be NAME_MAX bytes. */
static const char *generate_temporary_name(affine_file *file)
{
    static _Atomic unsigned sequence_number;
    snprintf(file->temporary_name, sizeof file->temporary_name, ".affine-%d-%u.tmp", (int)getpid(), sequence_number++);
    return file->temporary_name;
}

/* Prefers an unnamed file, which the kernel frees however the process ends. Linking it needs /proc, and some file
 * systems, such as NFS, have no O_TMPFILE. mkstemp would ignore the umask. */
static affine_status create_temporary_file(affine_file *file, mode_t mode)
{
    if (access("/proc/self/fd", F_OK) == 0) {
        file->descriptor = openat(file->directory, ".", O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
        if (file->descriptor >= 0)
            return AFFINE_OK;
    }
    do
        file->descriptor =
            openat(file->directory, generate_temporary_name(file), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    while (file->descriptor < 0 && errno == EEXIST);
    return file->descriptor < 0 ? fail_write(file->path, errno) : AFFINE_OK;
}

/* Gives the complete file its name. Returns 0 or an errno value. */
static int link_file(affine_file *file, const char *name)
{
    if (!file->temporary_name[0]) {
        char source[32];
        snprintf(source, sizeof source, "/proc/self/fd/%d", file->descriptor);
        if (linkat(AT_FDCWD, source, file->directory, name, AT_SYMLINK_FOLLOW) == 0)
            return 0;
        /* linkat cannot replace a file. */
        while (linkat(AT_FDCWD, source, file->directory, generate_temporary_name(file), AT_SYMLINK_FOLLOW) != 0)
            if (errno != EEXIST)
                return errno;
    }
    return renameat(file->directory, file->temporary_name, file->directory, name) == 0 ? 0 : errno;
}

/* A directory without read permission cannot be opened for fsync, and some file systems do not support it. */
static int sync_directory(int directory)
{
    const int descriptor = openat(directory, ".", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return errno == EACCES ? 0 : errno;
    const int error = fsync(descriptor) == 0 || errno == EINVAL ? 0 : errno;
    close(descriptor);
    return error;
}

/* Syncs the data before naming it, so that a power failure cannot lose both versions. Returns 0 or an errno value. */
static int commit_file(affine_file *file, const char *name)
{
    if (fsync(file->descriptor) != 0)
        return errno;
    /* Defers a terminating signal for as long as an unnamed file has a temporary name. */
    sigset_t all_signals, previous_signals;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, &previous_signals);
    const int error = link_file(file, name);
    pthread_sigmask(SIG_SETMASK, &previous_signals, NULL);
    return error ? error : sync_directory(file->directory);
}

static affine_status replace_entry(affine_file *file, const char *name, affine_file_writer *write_contents,
                                   void *argument)
{
    struct stat old_status;
    const bool is_replacing = stat(file->path, &old_status) == 0;
    if (is_replacing && !S_ISREG(old_status.st_mode))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "cannot write \"%.800s\": it is %s", file->path,
                           S_ISDIR(old_status.st_mode) ? "a directory" : "not a regular file");
    const mode_t mode = is_replacing ? old_status.st_mode & 0777 : 0666;
    AFFINE_TRY(create_temporary_file(file, mode));
    /* Restores the bits that the umask cleared. It fails only on a file system without permission bits. */
    if (is_replacing)
        (void)fchmod(file->descriptor, mode);

    affine_status status = write_contents(file, argument);
    const int error = status == AFFINE_OK ? commit_file(file, name) : 0;
    if (error)
        status = fail_write(file->path, error);
    close(file->descriptor); /* fsync has reported any write error. */
    if (status != AFFINE_OK && file->temporary_name[0])
        unlinkat(file->directory, file->temporary_name, 0);
    return status;
}

/* Opens the directory of the entry that `path` resolves to. Not inlined, which keeps its path buffers off the stack
 * while the contents are written. Returns 0 or an errno value. */
__attribute__((noinline)) static int open_directory(const char *path, int *directory, char name[NAME_MAX + 1])
{
    char target[PATH_MAX];
    const int error = resolve_links(path, target);
    if (error)
        return error;
    const size_t length = get_directory_length(target);
    if (snprintf(name, NAME_MAX + 1, "%s", target + length) > NAME_MAX)
        return ENAMETOOLONG;
    target[length] = '\0';
    *directory = open(length ? target : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);
    return *directory < 0 ? errno : 0;
}

affine_status affine_file_replace(const char *path, affine_file_writer *write_contents, void *argument)
{
    affine_file file = {.path = path};
    char name[NAME_MAX + 1];
    const int error = open_directory(path, &file.directory, name);
    if (error)
        return fail_write(path, error);
    const affine_status status = replace_entry(&file, name, write_contents, argument);
    close(file.directory);
    return status;
}

affine_status affine_file_lock(const char *path, int *descriptor)
{
    for (;;) {
        struct stat locked, current;
        *descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
        if (*descriptor < 0)
            return errno == ENOENT ? AFFINE_OK : fail_write(path, errno);
        /* Any other error means that the file system has no such locks. */
        while (flock(*descriptor, LOCK_EX) != 0)
            if (errno != EINTR)
                return AFFINE_OK;
        /* The previous holder may have replaced the file. */
        if (fstat(*descriptor, &locked) != 0 ||
            (stat(path, &current) == 0 && current.st_dev == locked.st_dev && current.st_ino == locked.st_ino))
            return AFFINE_OK;
        affine_file_unlock(*descriptor);
    }
}

void affine_file_unlock(int descriptor)
{
    if (descriptor < 0)
        return;
    flock(descriptor, LOCK_UN); /* A forked child may share the descriptor, so closing it is not enough. */
    close(descriptor);
}

/* An input file that is reopened for each read. No descriptor is held between reads, so a model may have any number
 * of shards. The file is not memory-mapped, so truncation cannot raise SIGBUS. */
#ifndef AFFINE_IO_INPUT_FILE_H
#define AFFINE_IO_INPUT_FILE_H

#include "io/json_reader.h"

#include <errno.h>
#include <sys/stat.h>

typedef struct {
    char *path; /* absolute, with symbolic links resolved; the owner frees it */
    struct stat file_status;
} affine_input_file;

/* Prepends `path` to the last error, which the functions below omit. Returns `status`; AFFINE_OK has no effect. */
affine_status affine_prefix_error(const char *path, affine_status status);

/* Converts an errno value to a status and sets the last error. */
static inline affine_status affine_fail_errno(int error)
{
    if (error == ENOMEM)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory");
    return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s", strerror(error));
}

/* Each successful open or reopen must be paired with affine_input_file_close. */
affine_status affine_input_file_open(const char *path, affine_input_file *file, int *descriptor);
/* Fails if the file has changed since affine_input_file_open. */
affine_status affine_input_file_reopen(const affine_input_file *file, int *descriptor);
/* Returns `status`, or an error if the file changed while it was being read. */
affine_status affine_input_file_close(const affine_input_file *file, int descriptor, affine_status status);

/* Reads exactly `size` bytes. Returns 0 or an errno value instead of a status, so that worker threads may call it. */
int affine_read_at(int descriptor, int64_t offset, void *data, int64_t size);
/* The caller frees json->start, also on failure. */
affine_status affine_read_json(int descriptor, int64_t offset, int64_t size, affine_json *json);

#endif

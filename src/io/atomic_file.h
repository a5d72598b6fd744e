/* Atomic file replacement: a reader sees the complete old or new contents, and a crash cannot lose the old file. */
#ifndef AFFINE_IO_ATOMIC_FILE_H
#define AFFINE_IO_ATOMIC_FILE_H

#include "core/base.h"

typedef struct affine_file affine_file;
typedef affine_status affine_file_writer(affine_file *file, void *argument);

/* Calls `write_contents` on a temporary file, renames it to `path`, and syncs the file and its directory. A failure
 * before the rename leaves `path` unchanged. An existing file's mode is preserved, and a new file follows the umask.
 * Symbolic links are followed, unless they lead into the Hugging Face cache's blobs: `path` itself is then replaced. */
affine_status affine_file_replace(const char *path, affine_file_writer *write_contents, void *argument);
/* Preallocates `size` bytes, which makes writing a large file faster. */
void affine_file_preallocate(const affine_file *file, int64_t size);
affine_status affine_file_write(affine_file *file, const void *data, size_t size);

/* Takes an exclusive advisory lock for reading `path` and then replacing it. `descriptor` is -1 if there is no file. */
affine_status affine_file_lock(const char *path, int *descriptor);
void affine_file_unlock(int descriptor);

#endif

/* Shared code of the libFuzzer targets. Each is run as
 *
 *     fuzz_NAME [-FLAG=VALUE...] CORPUS_DIRECTORY
 *
 * and first writes its seeds into that directory. With file arguments, it replays those files. */
#ifndef AFFINE_TESTS_CHECKPOINT_FUZZ_FUZZ_H
#define AFFINE_TESTS_CHECKPOINT_FUZZ_FUZZ_H

#include "checkpoint/resolve_path.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Defined by each target: creates its fixture files and adds its seeds. */
void fuzz_prepare(void);
void fuzz_add_seed(const void *bytes, size_t size);
void fuzz_add_seed_file(const char *path);

/* On the CPU, with one thread. */
extern affine_context *fuzz_context;

/* Returns the path of `name` in a temporary directory, which is removed at exit. */
affine_path fuzz_make_path(const char *name);
void fuzz_write_file(const char *path, const void *bytes, size_t size);

#define FUZZ_CHECK(condition) ((condition) ? (void)0 : fuzz_fail(#condition))
__attribute__((noreturn)) void fuzz_fail(const char *condition);

/* Checks that the last error is one complete line of UTF-8. */
void fuzz_check_message(void);

/* Opens a checkpoint, lists it and loads its tensors as layers. Returns whether it opened. */
bool fuzz_checkpoint(const char *path);

#endif

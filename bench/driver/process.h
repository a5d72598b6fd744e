/* The driver's handle to a contender's process. A crash or hang loses only the pending request. */
#ifndef AFFINE_BENCH_DRIVER_PROCESS_H
#define AFFINE_BENCH_DRIVER_PROCESS_H

#include "protocol.h"

#include <sys/types.h>

/* Settings shared by all workers of a run. */
typedef struct {
    bool cuda, quick;
    int threads, timeout;
    const char *kernel; /* may be empty */
    int tensor_fd;      /* the shared memory file that holds the tensor buffer */
} bench_setup;

/* Initialize only `setup` and `name`. */
typedef struct {
    const bench_setup *setup;
    /* NAME or NAME:ARGUMENT. Unless built in, it runs affine-bench-NAME from this program's directory. */
    const char *name;
    pid_t id; /* 0 while it is not running */
    int socket;
    bool hung; /* it is not started again until this is cleared */
    char version[256];
} bench_process;

/* Whether the contender is built in, or its program exists. */
bool bench_has_contender(const char *name);
/* Starts the process unless it is running. */
affine_status bench_start_process(bench_process *process);
/* Steals `request`. A "skipped" reply is AFFINE_ERROR_UNSUPPORTED. On success the caller owns *reply. `trials` and
 * `reply` may be NULL. */
affine_status bench_send_request(bench_process *process, json_t *request, json_t *trials, json_t **reply);
void bench_stop_process(bench_process *process);

#endif

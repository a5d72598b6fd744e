#include "protocol.h"

#include <err.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

const char *const bench_mode_names[BENCH_MODE_COUNT] = {"plain", "graph", "host"};

static void *allocate_or_exit(size_t size)
{
    void *memory = malloc(size);
    if (!memory)
        errx(1, "out of memory for %zu bytes", size);
    return memory;
}

void bench_init_process(void)
{
    json_set_alloc_funcs(allocate_or_exit, free);
    signal(SIGPIPE, SIG_IGN);
}

bool bench_send_message(int socket, json_t *message)
{
    char *line = json_dumps(message, JSON_COMPACT);
    const bool sent = line && dprintf(socket, "%s\n", line) > 0;
    free(line);
    json_decref(message);
    return sent;
}

/* Reads one byte at a time so that the next message is not consumed. A read with a timeout returns EINTR when the user
 * suspends and resumes the program. */
static size_t receive_byte(void *buffer, size_t size, void *socket)
{
    (void)size;
    return (size_t)TEMP_FAILURE_RETRY(read(*(int *)socket, buffer, 1));
}

json_t *bench_receive_message(int socket)
{
    return json_load_callback(receive_byte, &socket, JSON_DISABLE_EOF_CHECK, NULL);
}

affine_status bench_map_file(int file, size_t size, char **tensor_buffer)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
    if (memory == MAP_FAILED)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "cannot map %zu bytes of tensors: %s", size, strerror(errno));
    *tensor_buffer = memory;
    return AFFINE_OK;
}

double bench_get_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* The protocol between affine-bench and a contender's process: one line of JSON in each direction on a socket, and the
 * case's tensor buffer in a shared memory file.
 *
 *     request                                              reply
 *     {"open": {"cuda", "threads", "kernel", "quick"}}     {"version"}
 *     {"load": {"case", "copies", ...}}                    {"kernel"}, after any number of {"trial"}
 *     {"time": {"mode", "calls"}}                          {"seconds"} for one call
 *     {"unload": {}}                                       {}
 *
 * "load" makes `copies` copies of the tensor buffer, runs on the first twice, and writes the second run's outputs to
 * the file. "time" runs the batch of calls twice, rotating through the copies, and times the second batch. Any reply
 * may be {"skipped": reason} or {"error": reason} instead. If the "load" request had "interleaved": true, a GPU
 * contender launches a small unrelated kernel after each timed call. For a quantized case the request has the path
 * "checkpoint" and the name "layer", and a contender that rounds x to 8 bits replies "quantizes_x": true. */
#ifndef AFFINE_BENCH_PROTOCOL_H
#define AFFINE_BENCH_PROTOCOL_H

#include "core/base.h"

#include <jansson.h>

enum { BENCH_SOCKET_FD = 3, BENCH_TENSOR_FD = 4 };

typedef enum {
    BENCH_PLAIN, /* consecutive calls, timed to completion */
    BENCH_GRAPH, /* the same calls replayed from a CUDA graph */
    BENCH_HOST,  /* only the host time to enqueue them */
    BENCH_MODE_COUNT
} bench_mode;

extern const char *const bench_mode_names[BENCH_MODE_COUNT];

/* Makes a failed jansson allocation exit with a message, and ignores SIGPIPE. */
void bench_init_process(void);
/* Steals the reference to `message`. */
bool bench_send_message(int socket, json_t *message);
/* Returns NULL if the peer has closed the socket or the receive timeout has expired. */
json_t *bench_receive_message(int socket);
/* Maps `size` bytes of a file for reading and writing. */
affine_status bench_map_file(int file, size_t size, char **tensor_buffer);
/* Reads the monotonic clock. */
double bench_get_seconds(void);

/* An object's member as a string, or as a number; NULL, or 0, if there is none. */
static inline const char *bench_get_string(const json_t *object, const char *key)
{
    return json_string_value(json_object_get(object, key));
}

static inline double bench_get_number(const json_t *object, const char *key)
{
    return json_number_value(json_object_get(object, key));
}

#endif

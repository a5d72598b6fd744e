/* A worker: the process that runs one contender. It loads one case at a time, so a contender keeps its state in
 * statics. */
#ifndef AFFINE_BENCH_WORKER_WORKER_H
#define AFFINE_BENCH_WORKER_WORKER_H

#include "protocol.h"
#include "samples.h"

enum { BENCH_MAX_ALGORITHMS = 3 };

typedef affine_status bench_call_function(int64_t count);

/* Memory and timing operations of the CPU or the GPU, shared by all contenders. */
typedef struct {
    affine_status (*open)(void **stream); /* optional */
    affine_status (*allocate)(size_t size, char **memory);
    void (*release)(void *memory);
    /* In any direction, after the queued work. Synchronous. */
    bench_copy_function *copy;
    /* Makes `count` calls to warm up, and then times as many. */
    affine_status (*time)(bench_mode mode, bench_call_function *calls, int64_t count, double *seconds);
    affine_status (*run_unrelated_kernel)(void); /* optional; for interleaved cases */
} bench_device;

extern const bench_device bench_host, bench_gpu;

typedef struct {
    const bench_device *device;
    void *stream;
    int threads;
    bool quick;
    char kernel[64]; /* forced by the user, or empty */
    char version[256];

    bench_case spec;
    const char *host_buffer; /* the shared memory file, mapped */
    char *device_buffers;    /* its copies on the device */
    int64_t copy_count;
    const char *checkpoint, *layer; /* of a quantized case, while the contender loads it */
    bool quantizes_x;               /* set by the contender */
    bool is_verifying;              /* the outputs of this call are checked */
    /* Names of the contender's candidate algorithms, of which the fastest is used. NULL marks an unavailable one. */
    const char *algorithms[BENCH_MAX_ALGORITHMS];
} bench_worker;

typedef struct {
    /* Sets the version. */
    affine_status (*open)(bench_worker *worker);
    /* Sets the algorithms. AFFINE_ERROR_UNSUPPORTED skips the case. Unload follows, whatever the status. */
    affine_status (*load)(bench_worker *worker);
    affine_status (*run)(const bench_worker *worker, int algorithm, int64_t copy);
    void (*unload)(void);
    /* Optional: called after the first run, and after the second, whose outputs are checked. */
    affine_status (*tune)(bench_worker *worker), (*finish_load)(bench_worker *worker);
    bool has_experts; /* otherwise such cases are skipped */
    /* Optional: handles a request outside the common protocol. */
    affine_status (*handle_request)(const bench_worker *worker, const json_t *request, json_t *reply);
} bench_contender;

/* Serves requests until the socket closes. `gpu` is NULL for a contender that has none. Returns the exit status. */
int bench_serve(const bench_contender *served, const bench_device *gpu);

static inline void *bench_get_operand(const bench_worker *worker, int64_t copy, int tensor)
{
    return bench_get_data(&worker->spec, worker->device_buffers + (size_t)copy * worker->spec.buffer_bytes, tensor);
}

#endif

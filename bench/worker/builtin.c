#include "worker/builtin.h"

#include "worker/ceilings.h"
#include "worker/library.h"

#include <string.h>

#if AFFINE_WITH_CUDA
static const bench_device *const gpu = &bench_gpu;
static const bench_peak_probe *const gpu_probe = &bench_gpu_probe;
#else
static const bench_device *const gpu = NULL;
static const bench_peak_probe *const gpu_probe = NULL;
#endif

static const struct library_config {
    const char *name;
    affine_backend backend;
    bool tuned;
} configs[] = {
    {"affine", AFFINE_BACKEND_AUTO, false},
    {"tuned", AFFINE_BACKEND_AUTO, true},
    {"custom", AFFINE_BACKEND_CUSTOM, false},
    {"reference", AFFINE_BACKEND_REFERENCE, false},
};

static const struct library_config *find_config(const char *name)
{
    for (size_t i = 0; i < AFFINE_COUNT(configs); i++)
        if (strcmp(name, configs[i].name) == 0)
            return &configs[i];
    return NULL;
}

static const bench_peak_probe *probe;
static int64_t cache_bytes;

static affine_status open_probe(bench_worker *worker)
{
    probe = worker->device == &bench_host || !gpu_probe ? &bench_cpu_probe : gpu_probe;
    return probe->identify(worker, &cache_bytes);
}

static affine_status query_probe(const bench_worker *worker, const json_t *request, json_t *reply)
{
    const json_t *requested = json_object_get(request, "ceilings");
    bench_ceilings ceilings = {0};
    if (requested)
        AFFINE_TRY(probe->measure(worker, (affine_dtype)bench_get_number(requested, "dtype"),
                                  (size_t)bench_get_number(requested, "bytes"), &ceilings));
    json_object_set_new(reply, "cache", json_integer(cache_bytes));
    json_object_set_new(reply, "flops", json_real(ceilings.flops));
    json_object_set_new(reply, "bandwidth", json_real(ceilings.bandwidth));
    json_object_set_new(reply, "launch", json_real(ceilings.launch));
    return AFFINE_OK;
}

bool bench_is_builtin(const char *name)
{
    return find_config(name) || strcmp(name, "ceilings") == 0;
}

int bench_serve_builtin(const char *name, const char *kernel)
{
    static const bench_contender ceilings = {.open = open_probe, .handle_request = query_probe};
    const struct library_config *config = find_config(name);
    return bench_serve(config ? bench_get_library_contender(config->backend, kernel, config->tuned) : &ceilings, gpu);
}

#include "worker/worker.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

enum { SELECTION_ROUNDS = 5 };
static const double selection_seconds = 3e-3;

static const bench_contender *contender;
static bench_worker worker;
static int algorithm;

static affine_status open_worker(const json_t *request, const bench_device *gpu, json_t *reply)
{
    worker.device = json_is_true(json_object_get(request, "cuda")) ? gpu : &bench_host;
    if (!worker.device)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it was built for the CPU alone");
    worker.threads = (int)bench_get_number(request, "threads");
    worker.quick = json_is_true(json_object_get(request, "quick"));
    snprintf(worker.kernel, sizeof worker.kernel, "%s", bench_get_string(request, "kernel"));
    if (worker.device->open)
        AFFINE_TRY(worker.device->open(&worker.stream));
    AFFINE_TRY(contender->open(&worker));
    json_object_set_new(reply, "version", json_string(worker.version));
    return AFFINE_OK;
}

static affine_status make_calls(int64_t count)
{
    const bool is_interleaved = worker.spec.interleaved && worker.device->run_unrelated_kernel;
    for (int64_t i = 0, copy = 0; i < count; i++, copy = copy + 1 < worker.copy_count ? copy + 1 : 0) {
        AFFINE_TRY(contender->run(&worker, algorithm, copy));
        if (is_interleaved)
            AFFINE_TRY(worker.device->run_unrelated_kernel());
    }
    return AFFINE_OK;
}

static affine_status time_calls(bench_mode mode, int64_t count, double *seconds)
{
    AFFINE_TRY(worker.device->time(mode, make_calls, count, seconds));
    *seconds /= (double)count;
    return AFFINE_OK;
}

static affine_status select_algorithm(void)
{
    int count = 0, best = 0;
    for (int i = 0; i < BENCH_MAX_ALGORITHMS; i++)
        if (worker.algorithms[i] && count++ == 0)
            best = i;
    double fastest = INFINITY, seconds[BENCH_MAX_ALGORITHMS] = {0};
    for (int round = 0; count > 1 && round <= (worker.quick ? 1 : SELECTION_ROUNDS); round++) {
        for (algorithm = 0; algorithm < BENCH_MAX_ALGORITHMS; algorithm++) {
            if (!worker.algorithms[algorithm])
                continue;
            const int64_t calls = seconds[algorithm] > 0 ? (int64_t)ceil(selection_seconds / seconds[algorithm]) : 1;
            AFFINE_TRY(time_calls(BENCH_PLAIN, affine_round_up(calls, worker.copy_count), &seconds[algorithm]));
            if (seconds[algorithm] < fastest) {
                fastest = seconds[algorithm];
                best = algorithm;
            }
        }
    }
    algorithm = best;
    return AFFINE_OK;
}

/* Resets the outputs to NaN before the verified run, so that it cannot pass on an earlier run's results. */
static affine_status run_for_verification(char *host_buffer)
{
    const size_t outputs = worker.spec.outputs_offset, size = worker.spec.buffer_bytes - outputs;
    AFFINE_TRY(select_algorithm());
    AFFINE_TRY(make_calls(1));
    if (contender->tune)
        AFFINE_TRY(contender->tune(&worker));
    AFFINE_TRY(worker.device->copy(worker.device_buffers + outputs, host_buffer + outputs, size));
    worker.is_verifying = true;
    AFFINE_TRY(make_calls(1));
    worker.is_verifying = false;
    AFFINE_TRY(worker.device->copy(host_buffer + outputs, worker.device_buffers + outputs, size));
    return contender->finish_load ? contender->finish_load(&worker) : AFFINE_OK;
}

static affine_status load(const json_t *request, json_t *reply)
{
    AFFINE_TRY(bench_parse_case(bench_get_string(request, "case"), &worker.spec));
    if (worker.spec.expert_count > 0 && !contender->has_experts)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "it has no ragged groups");
    worker.checkpoint = bench_get_string(request, "checkpoint");
    worker.layer = bench_get_string(request, "layer");
    worker.quantizes_x = false;
    const size_t size = worker.spec.buffer_bytes;
    char *host_buffer;
    AFFINE_TRY(bench_map_file(BENCH_TENSOR_FD, bench_get_shared_bytes(&worker.spec), &host_buffer));
    worker.host_buffer = host_buffer;
    worker.copy_count = (int64_t)bench_get_number(request, "copies");
    AFFINE_TRY(worker.device->allocate((size_t)worker.copy_count * size, &worker.device_buffers));
    for (int64_t copy = 0; copy < worker.copy_count; copy++)
        AFFINE_TRY(worker.device->copy(worker.device_buffers + (size_t)copy * size,
                                       copy > 0 ? worker.device_buffers : host_buffer, size));
    AFFINE_TRY(contender->load(&worker));
    AFFINE_TRY(run_for_verification(host_buffer));
    json_object_update_new(
        reply, json_pack("{sssb}", "kernel", worker.algorithms[algorithm], "quantizes_x", worker.quantizes_x));
    return AFFINE_OK;
}

static void unload(void)
{
    if (contender->unload)
        contender->unload();
    if (worker.device_buffers)
        worker.device->release(worker.device_buffers);
    if (worker.host_buffer)
        munmap((void *)worker.host_buffer, bench_get_shared_bytes(&worker.spec));
    worker.host_buffer = worker.device_buffers = NULL;
    memset((void *)worker.algorithms, 0, sizeof worker.algorithms);
}

static affine_status handle_time_request(const json_t *request, json_t *reply)
{
    bench_mode mode = 0;
    while (mode < BENCH_MODE_COUNT - 1 && strcmp(bench_mode_names[mode], bench_get_string(request, "mode")) != 0)
        mode++;
    double seconds;
    AFFINE_TRY(time_calls(mode, (int64_t)bench_get_number(request, "calls"), &seconds));
    json_object_set_new(reply, "seconds", json_real(seconds));
    return AFFINE_OK;
}

static affine_status handle_request(const json_t *request, const bench_device *gpu, json_t *reply)
{
    const json_t *details;
    if ((details = json_object_get(request, "open")))
        return open_worker(details, gpu, reply);
    if (!worker.device)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the first request must be to open");
    if (contender->handle_request)
        return contender->handle_request(&worker, request, reply);
    if ((details = json_object_get(request, "load")))
        return load(details, reply);
    if ((details = json_object_get(request, "time")))
        return handle_time_request(details, reply);
    unload();
    return AFFINE_OK;
}

int bench_serve(const bench_contender *served, const bench_device *gpu)
{
    contender = served;
    bench_init_process();
    for (json_t *request; (request = bench_receive_message(BENCH_SOCKET_FD)); json_decref(request)) {
        json_t *reply = json_object();
        const affine_status status = handle_request(request, gpu, reply);
        if (status != AFFINE_OK)
            json_object_set_new(reply, status == AFFINE_ERROR_UNSUPPORTED ? "skipped" : "error",
                                json_string_nocheck(affine_last_error()));
        bench_send_message(BENCH_SOCKET_FD, reply);
    }
    if (!worker.device)
        fputs("This is a part of affine-bench: run that.\n", stderr);
    return worker.device ? 0 : 2;
}

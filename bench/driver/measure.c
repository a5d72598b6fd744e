#include "driver/measure.h"

#include "driver/random_checkpoint.h"
#include "driver/verify.h"
#include "worker/worker.h"

#include <err.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    CACHE_SIZE_MULTIPLE = 3, /* working set over cache size: replacement is not exact LRU */
    MAX_COPIES = 1024,       /* a case that needs more is timed warm, as it would be in use */
    MAX_GPU_CALLS = 256,     /* enough for the resolution of CUDA events */
    MAX_QUEUED_CALLS = 32,   /* below the launch queue's depth, so that the host never blocks */
    ROUNDS_PER_CEILING = 3,
};

static const double batch_seconds = 10e-3;

typedef struct {
    bench_process *process;
    json_t *result;
    bool is_active; /* has the case loaded and has not failed */
    int64_t calls;
    double seconds[BENCH_MODE_COUNT][BENCH_MAX_ROUNDS];
} contender_state;

typedef struct {
    bench_run *run;
    bench_case spec;
    char *tensor_buffer;
    int64_t copy_count;
    bench_random_checkpoint random_checkpoint;
    const char *checkpoint, *layer; /* the source of the parameters, or NULL */
    contender_state contender_states[];
} measurement;

/* For a contender that cannot call bench_parse_case. */
static json_t *describe_tensors(const bench_case *spec)
{
    json_t *tensors = json_object();
    for (int i = 0; i < BENCH_TENSOR_COUNT; i++) {
        const bench_tensor *tensor = &spec->tensors[i];
        if (tensor->rows == 0)
            continue;
        char name[32];
        snprintf(name, sizeof name, "%s%d", i < BENCH_BIAS ? "weight" : "bias", (i - BENCH_WEIGHT) % BENCH_MAX_LAYERS);
        int64_t sizes[3];
        json_t *shape = json_array();
        for (int axis = 0, rank = bench_get_shape(spec, i, sizes); axis < rank; axis++)
            json_array_append_new(shape, json_integer(sizes[axis]));
        json_object_set_new(tensors, bench_tensor_names[i] ? bench_tensor_names[i] : name,
                            json_pack("{sIssso}", "offset", (json_int_t)tensor->offset, "dtype",
                                      affine_dtype_name(tensor->dtype), "shape", shape));
    }
    return tensors;
}

static affine_status load_case(const measurement *state, bench_process *process, json_t *trials, json_t **reply)
{
    const bench_case *spec = &state->spec;
    const bench_case_text description = bench_format_case(spec);
    bench_poison_outputs(spec, state->tensor_buffer);
    AFFINE_TRY(bench_start_process(process));
    return bench_send_request(process,
                              json_pack("{s{sssIsIsIsisssbsbsoss*ss*}}", "load", "case", description.text, "copies",
                                        (json_int_t)state->copy_count, "size", (json_int_t)spec->buffer_bytes, "groups",
                                        (json_int_t)spec->group_count, "layers", spec->layer_count, "activation",
                                        affine_activation_name(spec->activation), "gated", spec->gated, "interleaved",
                                        spec->interleaved, "tensors", describe_tensors(spec), "checkpoint",
                                        state->checkpoint, "layer", state->layer),
                              trials, reply);
}

static void unload_case(bench_process *process)
{
    if (process->id)
        bench_send_request(process, json_pack("{s{}}", "unload"), NULL, NULL);
}

/* Replaces the weight and the bias with those of the model's `layer`, or of a random quantized one. */
static affine_status read_parameters(measurement *state, const char *layer)
{
    if (state->spec.weight_type) {
        AFFINE_TRY(bench_write_random_checkpoint(&state->spec, state->tensor_buffer, &state->random_checkpoint));
        affine_checkpoint *checkpoint;
        AFFINE_TRY(affine_checkpoint_open(state->checkpoint = state->random_checkpoint.path, &checkpoint));
        const affine_status status =
            bench_read_layer(&(bench_model){.checkpoint = checkpoint}, state->layer = BENCH_RANDOM_LAYER, &state->spec,
                             state->tensor_buffer);
        affine_checkpoint_close(checkpoint);
        return status;
    }
    if (!layer)
        return state->spec.stored_bytes > 0
                   ? AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "only --checkpoint makes stored= cases")
                   : AFFINE_OK;
    if (bench_is_quantized(&state->spec)) {
        state->checkpoint = state->run->model.path;
        state->layer = layer;
    }
    return bench_read_layer(&state->run->model, layer, &state->spec, state->tensor_buffer);
}

static affine_status prepare_inputs(measurement *state, const json_t *entry)
{
    bench_run *run = state->run;
    bench_fill_inputs(&state->spec, state->tensor_buffer);
    AFFINE_TRY(read_parameters(state, json_string_value(json_array_get(json_object_get(entry, "layers"), 0))));
    if (state->spec.kind == BENCH_TRAIN) {
        /* A GPU's training cases are too large for the reference backend, so the CPU kernels stand in for it. */
        bench_setup on_cpu = run->setup;
        on_cpu.cuda = false;
        bench_process reference = {&on_cpu, .name = run->setup.cuda ? "custom" : "reference"};
        const affine_status status = load_case(state, &reference, NULL, NULL);
        bench_stop_process(&reference);
        AFFINE_TRY(status);
    }
    return bench_compute_expected(&state->spec, state->tensor_buffer,
                                  bench_get_expected(&state->spec, state->tensor_buffer));
}

static affine_status time_calls(const contender_state *contender, bench_mode mode, double *seconds)
{
    const json_int_t calls = mode == BENCH_HOST ? affine_min(contender->calls, MAX_QUEUED_CALLS) : contender->calls;
    json_t *reply;
    AFFINE_TRY(bench_send_request(contender->process,
                                  json_pack("{s{sssI}}", "time", "mode", bench_mode_names[mode], "calls", calls), NULL,
                                  &reply));
    *seconds = fmax(bench_get_number(reply, "seconds"), 1e-10);
    json_decref(reply);
    return AFFINE_OK;
}

/* Sizes a batch to last batch_seconds, in whole buffer rotations. The first estimate is mostly timer overhead. */
static affine_status count_calls(const measurement *state, contender_state *contender)
{
    contender->calls = 1;
    for (int attempt = 0; attempt < 2 && !state->run->setup.quick; attempt++) {
        double seconds;
        AFFINE_TRY(time_calls(contender, BENCH_PLAIN, &seconds));
        const double calls = fmin(ceil(batch_seconds / seconds), state->run->setup.cuda ? MAX_GPU_CALLS : INFINITY);
        contender->calls = affine_round_up((int64_t)calls, state->copy_count);
    }
    json_object_set_new(contender->result, "calls", json_integer(contender->calls));
    return AFFINE_OK;
}

static void record_trials(measurement *state, contender_state *contender, json_t *trials)
{
    if (json_array_size(trials) > 0)
        json_object_set(contender->result, "trials", trials);
    for (size_t i = 0; i < json_array_size(trials); i++)
        state->run->failed |= !json_is_true(json_object_get(json_array_get(trials, i), "correct"));
    json_decref(trials);
}

static affine_status verify_contender(measurement *state, contender_state *contender)
{
    json_t *reply, *trials = json_array();
    const affine_status status = load_case(state, contender->process, trials, &reply);
    record_trials(state, contender, trials);
    AFFINE_TRY(status);
    json_object_set(contender->result, "kernel", json_object_get(reply, "kernel"));
    const bool quantizes_x = json_is_true(json_object_get(reply, "quantizes_x"));
    json_decref(reply);
    const double tolerance = bench_get_tolerance(&state->spec) +
                             (quantizes_x ? bench_get_quantization_tolerance(state->run->setup.cuda) : 0);
    double error;
    AFFINE_TRY(bench_compute_error(&state->spec, state->tensor_buffer,
                                   bench_get_expected(&state->spec, state->tensor_buffer), bench_host.copy, &error));
    if (error > tolerance)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "wrong result: relative error %.1e exceeds the tolerance %.1e", error,
                           tolerance);
    json_object_set_new(contender->result, "error", json_real(error));
    return count_calls(state, contender);
}

static void record_status(measurement *state, contender_state *contender, affine_status status)
{
    contender->is_active = status == AFFINE_OK;
    state->run->failed |= status != AFFINE_OK && status != AFFINE_ERROR_UNSUPPORTED;
    if (!contender->is_active)
        json_object_set_new(contender->result, status == AFFINE_ERROR_UNSUPPORTED ? "skipped" : "failed",
                            json_string(affine_last_error()));
}

/* Each ceiling is the best value over all rounds. */
static affine_status measure_ceilings(const measurement *state, json_t *best)
{
    bench_process *process = &state->run->ceilings;
    json_t *reply;
    AFFINE_TRY(bench_start_process(process));
    AFFINE_TRY(bench_send_request(
        process,
        json_pack("{s{sisI}}", "ceilings", "dtype", state->spec.dtype, "bytes",
                  (json_int_t)state->copy_count * affine_round_up((int64_t)state->spec.bytes, BENCH_ALIGNMENT)),
        NULL, &reply));
    const char *const keys[] = {"flops", "bandwidth", "launch"};
    for (size_t i = 0; i < AFFINE_COUNT(keys); i++) {
        const double now = bench_get_number(reply, keys[i]), before = bench_get_number(best, keys[i]);
        if (before == 0 || (strcmp(keys[i], "launch") == 0 ? now < before : now > before))
            json_object_set_new(best, keys[i], json_real(now));
    }
    json_decref(reply);
    return AFFINE_OK;
}

static int get_mode_count(const bench_run *run)
{
    return run->setup.cuda ? BENCH_MODE_COUNT : 1;
}

/* Rotates the starting contender, so that clock drift and leftover cache state affect all contenders equally. */
static void run_rounds(measurement *state, json_t *ceilings)
{
    bench_run *run = state->run;
    for (int round = 0; round < run->rounds; round++) {
        if (round % ROUNDS_PER_CEILING == 0 && measure_ceilings(state, ceilings) != AFFINE_OK) {
            warnx("cannot measure the ceilings: %s", affine_last_error());
            run->failed = true;
        }
        for (int i = 0; i < run->contender_count; i++) {
            contender_state *contender = &state->contender_states[(round + i) % run->contender_count];
            for (int mode = 0; mode < get_mode_count(run) && contender->is_active; mode++)
                record_status(state, contender,
                              time_calls(contender, (bench_mode)mode, &contender->seconds[mode][round]));
        }
    }
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static json_t *describe_timings(double *seconds, int count)
{
    json_t *rounds = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(rounds, json_real(seconds[i] * 1e6));
    qsort(seconds, (size_t)count, sizeof *seconds, compare_doubles);
    const double median = (seconds[(count - 1) / 2] + seconds[count / 2]) / 2;
    const double spread = (seconds[count - 1 - count / 4] - seconds[count / 4]) / median;
    return json_pack("{sfsfso}", "microseconds", median * 1e6, "spread", spread, "rounds", rounds);
}

static affine_status measure_case(measurement *state, json_t *entry)
{
    bench_run *run = state->run;
    AFFINE_TRY(prepare_inputs(state, entry));
    json_t *results = json_object(), *ceilings = json_object();
    for (int i = 0; i < run->contender_count; i++) {
        contender_state *contender = &state->contender_states[i];
        contender->process = &run->contenders[i];
        json_object_set_new(results, contender->process->name, contender->result = json_object());
        record_status(state, contender, verify_contender(state, contender));
    }
    run_rounds(state, ceilings);
    for (contender_state *contender = state->contender_states;
         contender < state->contender_states + run->contender_count; contender++) {
        for (int mode = 0; mode < get_mode_count(run) && contender->is_active; mode++)
            json_object_set_new(contender->result, bench_mode_names[mode],
                                describe_timings(contender->seconds[mode], run->rounds));
        unload_case(contender->process);
    }
    json_object_set_new(entry, "ceilings", ceilings);
    json_object_set_new(entry, "results", results);
    return AFFINE_OK;
}

/* Prevents the OOM killer from ending an arbitrary process. */
static affine_status check_memory(const measurement *state)
{
    const bench_run *run = state->run;
    const double buffer_count = run->setup.cuda ? 1 : 1 + (double)state->copy_count * (run->contender_count + 1);
    const double required_bytes = buffer_count * (double)state->spec.buffer_bytes;
    const double physical_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    if (required_bytes > physical_bytes / 2)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "it needs %.1f GB, which is over half of the machine's %.1f GB",
                           required_bytes / 1e9, physical_bytes / 1e9);
    return AFFINE_OK;
}

static affine_status map_and_measure(measurement *state, json_t *entry)
{
    const bench_run *run = state->run;
    const bench_case *spec = &state->spec;
    AFFINE_TRY(bench_parse_case(bench_get_string(entry, "case"), &state->spec));
    const int64_t copy_count = affine_ceil_div(CACHE_SIZE_MULTIPLE * run->cache_bytes, (int64_t)spec->bytes);
    const bool cold = run->cold && copy_count <= MAX_COPIES && spec->kind != BENCH_TRAIN;
    state->copy_count = cold ? copy_count : 1;
    json_object_update_new(entry, json_pack("{sfsfsbsI}", "flops", spec->flops, "bytes", spec->bytes, "cold", cold,
                                            "copies", (json_int_t)state->copy_count));
    AFFINE_TRY(check_memory(state));
    const size_t shared_bytes = bench_get_shared_bytes(spec);
    /* The file never shrinks, since allocating its pages again takes longer than timing a case. */
    if (lseek(run->setup.tensor_fd, 0, SEEK_END) < (off_t)shared_bytes &&
        ftruncate(run->setup.tensor_fd, (off_t)shared_bytes) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "cannot allocate %zu bytes of tensors: %s", spec->buffer_bytes,
                           strerror(errno));
    AFFINE_TRY(bench_map_file(run->setup.tensor_fd, shared_bytes, &state->tensor_buffer));
    const affine_status status = measure_case(state, entry);
    bench_remove_random_checkpoint(&state->random_checkpoint);
    munmap(state->tensor_buffer, shared_bytes);
    return status;
}

affine_status bench_measure_case(bench_run *run, json_t *entry)
{
    measurement *state = calloc(1, sizeof *state + (size_t)run->contender_count * sizeof(contender_state));
    if (!state)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a case");
    state->run = run;
    const affine_status status = map_and_measure(state, entry);
    free(state);
    return status;
}

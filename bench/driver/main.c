/* affine-bench. The driver generates inputs, verifies outputs and schedules rounds. Timed code runs in workers. */
#include "driver/measure.h"
#include "driver/options.h"
#include "driver/report.h"
#include "worker/builtin.h"

#include <ctype.h>
#include <err.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { FORMAT_VERSION = 1, DEFAULT_ROUNDS = 7 };

static void exit_on_error(affine_status status)
{
    if (status == AFFINE_OK)
        return;
    char message[1024]; /* It may quote a file, whose control characters must not reach a terminal. */
    snprintf(message, sizeof message, "%s", affine_last_error());
    for (char *c = message; *c; c++)
        *c = isprint((unsigned char)*c) ? *c : '?';
    errx(status == AFFINE_ERROR_ARGUMENT ? 2 : 1, "%s", message);
}

static json_t *plan_cases(const bench_options *options, bench_model *model)
{
    json_t *cases = json_array();
    for (char **name = options->names; *name; name++)
        exit_on_error(isdigit((unsigned char)**name) ? bench_add_case(cases, "cases", *name, options->modifiers)
                                                     : bench_add_suites(cases, *name, options->modifiers));
    if (options->checkpoint) {
        affine_checkpoint *checkpoint;
        exit_on_error(affine_checkpoint_open(options->checkpoint, &checkpoint));
        *model = (bench_model){checkpoint, options->checkpoint, options->transposed, options->rows};
        exit_on_error(bench_add_layers(cases, model, options->modifiers));
    }
    return cases;
}

/* The peers read these variables at startup. */
static void set_peer_environment(const bench_setup *setup)
{
    char threads[16];
    snprintf(threads, sizeof threads, "%d", setup->threads);
    setenv("OMP_NUM_THREADS", threads, 1);
    setenv("MKL_NUM_THREADS", threads, 1);
    unsetenv("AFFINE_KERNEL");
    if (strcmp(setup->kernel, "cpu.avx2") != 0)
        return;
    setenv("ONEDNN_MAX_CPU_ISA", "AVX2", 1);
    setenv("MKL_ENABLE_INSTRUCTIONS", "AVX2", 1);
    setenv("OPENBLAS_CORETYPE", "Haswell", 1);
    setenv("ATEN_CPU_CAPABILITY", "avx2", 1);
}

/* "cpu" or "cuda", or NULL if no option or suite implies a device. */
static const char *infer_device(const bench_options *options, const json_t *cases)
{
    const char *suite = json_array_size(cases) > 0 ? bench_get_string(json_array_get(cases, 0), "suite") : "";
    if (options->device)
        return options->device;
    if (options->kernel && options->kernel[0])
        return strncmp(options->kernel, "cpu.", 4) == 0 ? "cpu" : "cuda";
    return strncmp(suite, "cpu-", 4) == 0 ? "cpu" : strncmp(suite, "gpu-", 4) == 0 ? "cuda" : NULL;
}

static void open_device(const char *device, bench_run *run)
{
    run->setup.cuda = !device || strcmp(device, "cuda") == 0;
    affine_status status = bench_start_process(&run->ceilings);
    if (status != AFFINE_OK && !device) {
        if (AFFINE_WITH_CUDA)
            warnx("using the CPU: %s", affine_last_error());
        run->setup.cuda = false;
        status = bench_start_process(&run->ceilings);
    }
    json_t *reply = NULL;
    if (status == AFFINE_OK)
        status = bench_send_request(&run->ceilings, json_pack("{s{}}", "machine"), NULL, &reply);
    if (status != AFFINE_OK)
        errx(1, "cannot use the %s: %s", run->setup.cuda ? "GPU" : "CPU", affine_last_error());
    run->cache_bytes = (int64_t)bench_get_number(reply, "cache");
    json_decref(reply);
}

/* With OMP_PROC_BIND set, libgomp binds this process to one core before main, which the contenders would inherit. */
static void reset_cpu_affinity(void)
{
    static int numbers[CPU_SETSIZE];
    cpu_set_t cores;
    CPU_ZERO(&cores);
    for (int place = 0; place < omp_get_num_places() && omp_get_place_num_procs(place) <= CPU_SETSIZE; place++) {
        omp_get_place_proc_ids(place, numbers);
        for (int i = 0; i < omp_get_place_num_procs(place); i++)
            CPU_SET(numbers[i], &cores);
    }
    if (CPU_COUNT(&cores) > 0 && sched_setaffinity(0, sizeof cores, &cores) != 0)
        err(1, "cannot use the cores that OMP_PLACES names");
}

static void configure_run(const bench_options *options, const json_t *cases, bench_run *run)
{
    reset_cpu_affinity();
    run->setup = (bench_setup){
        .quick = options->quick,
        .threads = options->threads ? options->threads : omp_get_max_threads(),
        .timeout = options->timeout,
        .kernel = options->kernel ? options->kernel : "",
        .tensor_fd = memfd_create("affine-bench", MFD_CLOEXEC),
    };
    if (run->setup.tensor_fd < 0)
        err(1, "cannot create the shared memory file for the tensors");
    run->ceilings = (bench_process){&run->setup, .name = "ceilings"};
    set_peer_environment(&run->setup);
    open_device(infer_device(options, cases), run);
    run->rounds = options->rounds ? options->rounds : options->quick ? 1 : DEFAULT_ROUNDS;
    run->cold = options->cache ? strcmp(options->cache, "cold") == 0 : run->setup.cuda && !options->quick;
}

/* A contender that fails to start is skipped, so that the others still produce results. That fails the run,
 * unless it is a default contender whose library is not installed. */
static void add_contender(bench_run *run, const char *name, bool is_requested, json_t *versions)
{
    if (json_object_get(versions, name))
        return;
    if (!bench_has_contender(name) || strcmp(name, "ceilings") == 0)
        errx(2, "there is no contender \"%s\" in this build: --help lists them, and CMake says which it found", name);
    if (run->contender_count == BENCH_MAX_CONTENDERS)
        errx(2, "there may be at most %d contenders", BENCH_MAX_CONTENDERS);
    bench_process *process = &run->contenders[run->contender_count];
    *process = (bench_process){&run->setup, .name = name};
    const affine_status status = bench_start_process(process);
    if (status == AFFINE_OK && json_object_set_new(versions, name, json_string(process->version)) == 0) {
        run->contender_count++;
        return;
    }
    warnx("skipping %s: %s", name, affine_last_error());
    run->failed |= is_requested || status != AFFINE_ERROR_UNSUPPORTED;
}

static json_t *add_contenders(const bench_options *options, bench_run *run)
{
    static const char *const on_cpu[] = {"affine", "tuned", "onednn", "openblas", "mkl", "ggml", NULL};
    static const char *const on_gpu[] = {"affine", "tuned", "cublaslt", NULL};
    json_t *versions = json_object();
    for (char *rest = options->contenders, *name; (name = strsep(&rest, ","));)
        add_contender(run, name, true, versions);
    for (const char *const *name = run->setup.cuda ? on_gpu : on_cpu; !options->contenders && *name; name++)
        if (bench_has_contender(*name))
            add_contender(run, *name, false, versions);
    if (options->pytorch)
        add_contender(run, "pytorch", true, versions);
    if (options->pytorch && run->setup.cuda)
        add_contender(run, "pytorch:compile", true, versions);
    if (run->contender_count == 0)
        errx(1, "no contender could start");
    return versions;
}

static void update_document(json_t *document, const char *path)
{
    bench_update_summary(document);
    if (path)
        exit_on_error(bench_save_document(document, path));
}

static void run_cases(const bench_options *options, bench_run *run, const json_t *cases, json_t *document, double start)
{
    for (size_t i = 0; i < json_array_size(cases); i++) {
        if (options->time_limit && bench_get_seconds() - start > options->time_limit) {
            printf("Out of time: %zu cases were not run.\n", json_array_size(cases) - i);
            break;
        }
        json_t *entry = json_array_get(cases, i);
        if (i > 0 &&
            strcmp(bench_get_string(entry, "suite"), bench_get_string(json_array_get(cases, i - 1), "suite")) != 0)
            for (int j = 0; j < run->contender_count; j++)
                run->contenders[j].hung = false;
        if (bench_measure_case(run, entry) != AFFINE_OK) {
            json_t *reason = json_string(affine_last_error()); /* NULL if truncated inside a UTF-8 character. */
            json_object_set_new(entry, "failed", reason ? reason : json_string("its layer cannot be loaded"));
            run->failed = true;
        }
        json_array_append(json_object_get(document, "cases"), entry);
        bench_report_case(document, entry);
        update_document(document, options->json);
    }
}

int main(int argc, char **argv)
{
    if (argc > 2 && strcmp(argv[1], "--serve") == 0)
        return bench_serve_builtin(argv[2], argv[3]);
    static bench_run run;
    const double start = bench_get_seconds();
    const bench_options options = bench_read_options(argc, argv);
    bench_init_process();
    json_t *cases = plan_cases(&options, &run.model);
    configure_run(&options, cases, &run);
    if (json_array_size(cases) == 0)
        exit_on_error(bench_add_suites(cases, run.setup.cuda ? "gpu-*" : "cpu-*", options.modifiers));
    json_t *document =
        json_pack("{sisssssisbsisos[]}", "affine_bench", FORMAT_VERSION, "device", run.setup.cuda ? "cuda" : "cpu",
                  "machine", run.ceilings.version, "rounds", run.rounds, "quick", options.quick, "planned",
                  (int)json_array_size(cases), "contenders", add_contenders(&options, &run), "cases");
    update_document(document, options.json);
    bench_print_heading(document);
    run_cases(&options, &run, cases, document, start);
    bench_print_summary(document);

    for (int i = 0; i < run.contender_count; i++)
        bench_stop_process(&run.contenders[i]);
    bench_stop_process(&run.ceilings);
    affine_checkpoint_close((affine_checkpoint *)run.model.checkpoint);
    json_decref(document);
    json_decref(cases);
    return run.failed;
}

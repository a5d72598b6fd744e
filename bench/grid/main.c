/* affine-grid: records every CUDA kernel's time on a grid of problems, or replays such a record. It links the library's
 * objects. The timing runs in a child process, which is replaced if a kernel crashes or hangs it. */
#include "context.h"
#include "cuda/kernel_table.h"
#include "gemm.h"
#include "grid/measure.h"
#include "grid/problems.h"
#include "grid/properties.h"
#include "grid/replay.h"

#include <err.h>
#include <getopt.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static const char usage[] =
    "usage: affine-grid [OPTION]... [CASE]...   times every CUDA kernel, and prints lines of JSON\n"
    "       affine-grid --replay FILE...        checks the heuristics against gpu-check's results\n"
    "\n"
    "A CASE is as for affine-bench, with one layer. Without any, it times the default grid.\n"
    "\n"
    "  --time-limit SECONDS  for the whole grid; while it is behind schedule, it times only default variants\n"
    "  --timeout SECONDS     after which a kernel counts as hung (15)\n"
    "\n"
    "The exit status is 1 if anything failed.\n";

enum {
    MAX_CRASHES = 3,     /* of one kernel, after which it is excluded from the remaining problems */
    ORDER_STRIDE = 1009, /* a prime: problems run in this stride, so a run that is cut short covers every regime */
};
static_assert((int)ORDER_STRIDE > (int)BENCH_MAX_GRID_PROBLEMS, "the stride is coprime with any problem count");

/* In memory that the parent and the child share. */
typedef struct {
    bench_grid grid;
    double start_seconds, time_limit;
    int finished_count, failure_count;
    int crash_counts[BENCH_MAX_KERNELS];
    bench_kernel_progress progress;
} grid_run;

static void print_line(json_t *line)
{
    json_dumpf(line, stdout, JSON_COMPACT | JSON_REAL_PRECISION(4));
    putchar('\n');
    fflush(stdout);
    json_decref(line);
}

static int get_problem_index(const grid_run *run)
{
    return run->finished_count * ORDER_STRIDE % run->grid.count;
}

static void report_failure(grid_run *run, const char *message)
{
    const struct bench_grid_problem *problem = &run->grid.problems[get_problem_index(run)];
    json_t *text = json_sprintf("%s %s: %s", problem->case_text.text, bench_tensor_names[problem->output], message);
    warnx("%s", json_string_value(text));
    print_line(json_pack("{so}", "failure", text));
    run->failure_count++;
}

static affine_status measure_next_problem(grid_run *run, affine_device_state *device, bool should_time_variants)
{
    const int index = get_problem_index(run);
    const struct bench_grid_problem *entry = &run->grid.problems[index];
    bench_case spec;
    AFFINE_TRY(bench_parse_case(entry->case_text.text, &spec));
    const affine_problem problem = bench_make_problem(&spec, 0, entry->output);
    json_t *record = json_pack("{sissss}", "index", index, "case", entry->case_text.text, "output",
                               bench_tensor_names[entry->output]);
    const affine_status status = bench_measure_problem(device, &problem, should_time_variants, &run->progress, record);
    const json_t *failures = json_object_get(record, "failures");
    for (size_t i = 0; i < json_array_size(failures); i++)
        report_failure(run, json_string_value(json_array_get(failures, i)));
    json_object_del(record, "failures");
    if (status == AFFINE_OK)
        print_line(json_incref(record));
    json_decref(record);
    return status;
}

static affine_status measure_remaining_problems(grid_run *run, affine_device_state *device)
{
    char device_id[512];
    device->ops->format_device_id(device, device_id, sizeof device_id);
    print_line(json_pack("{sssssosi}", "device", device_id, "affine", affine_version(), "properties",
                         bench_pack_properties(&device->properties), "planned", run->grid.count));
    for (; run->finished_count < run->grid.count; run->finished_count++) {
        const double elapsed_share = (bench_get_seconds() - run->start_seconds) / run->time_limit;
        if (elapsed_share > 1)
            break;
        /* Leaves a tenth of the time for the start, and a tenth in reserve. */
        const bool is_on_schedule = elapsed_share < 0.1 + 0.8 * run->finished_count / run->grid.count;
        AFFINE_TRY(measure_next_problem(run, device, is_on_schedule));
        for (int i = 0; i < BENCH_MAX_KERNELS; i++)
            run->progress.is_excluded[i] = run->crash_counts[i] >= MAX_CRASHES;
    }
    return AFFINE_OK;
}

static affine_status measure_on_context(grid_run *run, affine_context *context)
{
    AFFINE_WITH_DEVICE_GUARD(context, measure_remaining_problems(run, context->device));
}

__attribute__((noreturn)) static void run_child(grid_run *run)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    affine_context *context;
    if (affine_context_create(&(affine_context_options){.device = AFFINE_DEVICE_CUDA}, &context) != AFFINE_OK ||
        measure_on_context(run, context) != AFFINE_OK)
        errx(1, "%s", affine_last_error());
    affine_context_destroy(context);
    exit(0);
}

/* Returns the child's status from waitpid. The parent never initializes CUDA, so that it can fork. */
static int run_in_child(grid_run *run)
{
    run->progress.kernel = BENCH_NO_KERNEL;
    const pid_t child = fork();
    if (child == 0)
        run_child(run);
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        err(1, "cannot run a child process");
    return status;
}

static int record_grid(grid_run *run)
{
    run->start_seconds = bench_get_seconds();
    for (int status; (status = run_in_child(run)) != 0;) {
        const int kernel = run->progress.kernel;
        if (kernel == BENCH_NO_KERNEL)
            errx(1, "stopping after %d of %d problems: the failure is in no kernel", run->finished_count,
                 run->grid.count);
        char message[256];
        snprintf(message, sizeof message, "%s, variant %d: %s", affine_cuda_kernels[kernel]->name,
                 run->progress.variant,
                 !WIFSIGNALED(status)          ? "its process failed"
                 : WTERMSIG(status) == SIGALRM ? "it hung"
                                               : strsignal(WTERMSIG(status)));
        report_failure(run, message);
        run->crash_counts[kernel]++;
        run->progress.is_excluded[kernel] = true;
    }
    warnx("timed %d of %d problems in %.0f s, with %d failures", run->finished_count, run->grid.count,
          bench_get_seconds() - run->start_seconds, run->failure_count);
    return run->failure_count > 0 || run->finished_count < run->grid.count;
}

static int replay_files(char **paths)
{
    if (!*paths)
        errx(2, "--replay needs a results file");
    int failure_count = 0;
    for (; *paths; paths++)
        if (bench_replay_file(*paths, &failure_count) != AFFINE_OK)
            errx(1, "cannot replay %s: %s", *paths, affine_last_error());
    return failure_count > 0;
}

static double parse_seconds(const char *option, const char *text)
{
    char *end;
    const double seconds = strtod(text, &end);
    if (*end || !(seconds >= 1 && seconds <= 1e6))
        errx(2, "--%s is \"%s\" but must be a number from 1 to 1000000", option, text);
    return seconds;
}

int main(int argc, char **argv)
{
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                                 {"replay", no_argument, NULL, 'r'},
                                                 {"time-limit", required_argument, NULL, 'L'},
                                                 {"timeout", required_argument, NULL, 'o'},
                                                 {0}};
    double time_limit = INFINITY, timeout_seconds = 15;
    bool should_replay = false;
    for (int letter; (letter = getopt_long(argc, argv, "h", long_options, NULL)) != -1;) {
        if (letter == 'r')
            should_replay = true;
        else if (letter == 'L')
            time_limit = parse_seconds("time-limit", optarg);
        else if (letter == 'o')
            timeout_seconds = parse_seconds("timeout", optarg);
        else
            return fputs(usage, letter == 'h' ? stdout : stderr), letter == 'h' ? 0 : 2;
    }
    bench_init_process();
    if (should_replay)
        return replay_files(argv + optind);

    grid_run *run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (run == MAP_FAILED)
        err(1, "cannot map %zu bytes", sizeof *run);
    run->time_limit = time_limit;
    run->progress.timeout_seconds = (unsigned)timeout_seconds;
    affine_status status = optind == argc ? bench_add_default_grid(&run->grid) : AFFINE_OK;
    for (int i = optind; i < argc && status == AFFINE_OK; i++)
        status = bench_add_grid_case(&run->grid, argv[i]);
    if (status != AFFINE_OK)
        errx(2, "%s", affine_last_error());
    return record_grid(run);
}

/* The thread pool and the host's parallel_for: scheduling, fork, resource limits, signals and floating-point modes. */
#include "cpu/parallel.h"
#include "support/test.h"

#include <affine/train.h>

#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef __SANITIZE_THREAD__
#define HAS_THREAD_SANITIZER true
#elif defined(__has_feature)
#define HAS_THREAD_SANITIZER __has_feature(thread_sanitizer)
#else
#define HAS_THREAD_SANITIZER false
#endif

static const affine_executor two_threads = {.thread_count = 2}, four_threads = {.thread_count = 4};

static double get_seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static size_t count_threads(void)
{
    glob_t found;
    const size_t count = glob("/proc/self/task/*", 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

/* Runs `check` in a child process, which starts with an empty pool. */
static void assert_in_child(bool (*check)(void))
{
    if (HAS_THREAD_SANITIZER)
        skip(); /* It cannot follow threads that start after a fork. */
    fflush(NULL);
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!check());
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

enum { MAX_INDICES = 37 };

/* Not atomic, so that ThreadSanitizer reports a missing ordering or a shared thread number. */
typedef struct {
    int calls[MAX_INDICES], calls_per_thread[4];
} call_counts;

static void count_call(void *argument, int64_t index, int thread)
{
    call_counts *counts = argument;
    counts->calls[index]++;
    for (volatile int delay = 0; delay < 500; delay++) {
    }
    counts->calls_per_thread[thread]++;
}

static bool runs_each_index_once(void)
{
    for (int repeat = 0; repeat < 3000; repeat++) {
        const int count = repeat % (MAX_INDICES + 1), worker_count = 1 + repeat % 4;
        call_counts counts = {0};
        affine_parallel_for_workers(&four_threads, worker_count, count, count_call, &counts);
        int total = 0;
        for (int thread = 0; thread < worker_count; thread++)
            total += counts.calls_per_thread[thread];
        for (int i = 0; i < MAX_INDICES; i++)
            if (counts.calls[i] != (i < count) || total != count)
                return false;
    }
    return true;
}

static void *run_caller(void *is_correct)
{
    *(bool *)is_correct = runs_each_index_once();
    return NULL;
}

static void test_concurrent_callers_share_the_workers(void **state)
{
    pthread_t threads[6];
    bool is_correct[AFFINE_COUNT(threads)];
    const size_t initial_count = count_threads();
    for (size_t i = 0; i < AFFINE_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_caller, &is_correct[i]), 0);
    for (size_t i = 0; i < AFFINE_COUNT(threads); i++) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        assert_true(is_correct[i]);
    }
    usleep(50000); /* A joined thread leaves /proc a little later. */
    assert_true((int64_t)(count_threads() - initial_count) <=
                affine_max(3, sysconf(_SC_NPROCESSORS_ONLN) - 1) + HAS_THREAD_SANITIZER);
}

typedef struct {
    void (*function)(void *argument);
    void *argument;
    atomic_bool has_run;
} worker_call;

/* Index 0 delays the caller, so that the worker has time to start index 1. */
static void call_if_worker(void *argument, int64_t index, int thread)
{
    worker_call *call = argument;
    if (thread != 0) {
        call->has_run = true;
        call->function(call->argument);
    }
    for (int i = 0; index == 0 && i < 100 && !call->has_run; i++)
        usleep(200);
}

/* Runs `function` on a worker. Returns false if no worker takes a partition before the timeout. */
static bool run_on_worker(void (*function)(void *), void *argument)
{
    worker_call call = {function, argument, false};
    for (const double deadline = get_seconds() + 20; !call.has_run && get_seconds() < deadline;)
        affine_parallel_for(&two_threads, 2, call_if_worker, &call);
    return call.has_run;
}

static void run_nested_loops(void *is_correct)
{
    *(bool *)is_correct = runs_each_index_once();
}

static void test_loop_inside_a_worker(void **state)
{
    bool is_correct = false;
    assert_true(run_on_worker(run_nested_loops, &is_correct) && is_correct);
}

static void get_signal_mask(void *mask)
{
    pthread_sigmask(SIG_BLOCK, NULL, mask);
}

static bool only_worker_blocks_signals(void)
{
    sigset_t worker_mask, caller_mask;
    if (!run_on_worker(get_signal_mask, &worker_mask))
        return false;
    get_signal_mask(&caller_mask);
    return sigismember(&worker_mask, SIGINT) && sigismember(&worker_mask, SIGTERM) &&
           sigismember(&worker_mask, SIGPROF) && !sigismember(&worker_mask, SIGSEGV) &&
           !sigismember(&caller_mask, SIGINT);
}

static void test_workers_block_signals(void **state)
{
    assert_true(only_worker_blocks_signals());
}

static void test_forked_child_gets_workers(void **state)
{
    assert_true(runs_each_index_once());
    assert_in_child(only_worker_blocks_signals);
}

static bool runs_without_new_threads(void)
{
    /* The limit does not apply to root. */
    if ((geteuid() == 0 && setuid(65534) != 0) || setrlimit(RLIMIT_NPROC, &(struct rlimit){0, 0}) != 0)
        return false;
    const size_t initial_count = count_threads();
    return runs_each_index_once() && count_threads() == initial_count;
}

static void test_thread_creation_failure_is_not_fatal(void **state)
{
    assert_in_child(runs_without_new_threads);
}

static atomic_bool is_worker_suspended;

static void suspend_forever(int signal_number)
{
    is_worker_suspended = true;
    for (;;)
        pause();
}

static void get_thread(void *thread)
{
    *(pthread_t *)thread = pthread_self();
}

static bool runs_with_a_suspended_worker(void)
{
    pthread_t worker;
    if (signal(SIGTRAP, suspend_forever) == SIG_ERR || !run_on_worker(get_thread, &worker))
        return false;
    pthread_kill(worker, SIGTRAP);
    while (!is_worker_suspended)
        usleep(100);
    return runs_each_index_once();
}

static void test_caller_takes_unstarted_partitions(void **state)
{
    assert_in_child(runs_with_a_suspended_worker);
}

/* A worker stalls for 5 ms in every partition, as if it were preempted. */
static void stall_if_worker(void *stall_count, int64_t index, int thread)
{
    if (thread != 0) {
        ++*(int *)stall_count;
        usleep(5000);
    }
    for (const double deadline = get_seconds() + 100e-6; get_seconds() < deadline;) {
    }
}

static void test_stalled_workers_cost_under_a_tenth(void **state)
{
    int stall_count = 0;
    const double start = get_seconds();
    while (get_seconds() < start + 1.5)
        affine_parallel_for(&two_threads, 2, stall_if_worker, &stall_count);
    assert_true(stall_count * 0.005 < 0.1 * 1.5);
}

/* Skips LeakSanitizer's check, which would report cmocka's memory once the main thread's stack is gone. */
static void exit_immediately(void)
{
    _exit(0);
}

static bool ends_with_the_last_host_thread(void)
{
    pthread_t worker;
    atexit(exit_immediately);
    if (run_on_worker(get_thread, &worker))
        pthread_exit(NULL);
    return false;
}

static void test_workers_do_not_outlive_the_host_threads(void **state)
{
    assert_in_child(ends_with_the_last_host_thread);
}

/* Sets or clears flush-to-zero: the FZ bit of FPCR, or the FTZ bit of MXCSR. */
static void set_flush_to_zero(bool is_enabled)
{
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8000U) | (is_enabled ? 0x8000U : 0));
#elif defined(__aarch64__)
    uint64_t fpcr;
    __asm__ volatile("mrs %0, fpcr" : "=r"(fpcr));
    __asm__ volatile("msr fpcr, %0" : : "r"((fpcr & ~(UINT64_C(1) << 24)) | (uint64_t)is_enabled << 24));
#else
    skip();
#endif
}

/* The result is subnormal, and inexact. */
static void compute_subnormal(void *result)
{
    volatile float value = 3e-21F;
    *(volatile float *)result = value * value;
}

static void test_workers_follow_the_floating_point_mode(void **state)
{
    float results[3] = {0};
    for (int mode = 0; mode < 3; mode++) {
        float expected;
        fesetround(mode == 1 ? FE_UPWARD : FE_DOWNWARD);
        set_flush_to_zero(mode == 2);
        compute_subnormal(&expected);
        const bool has_run = run_on_worker(compute_subnormal, &results[mode]);
        set_flush_to_zero(false);
        fesetround(FE_TONEAREST);
        assert_true(has_run);
        assert_memory_equal(&results[mode], &expected, sizeof expected);
    }
    assert_true(results[1] > results[0] && results[0] > 0 && results[2] == 0);
}

typedef struct {
    int call_count, max_task_count;
    bool has_lost_mode;
} host_pool;

/* Runs the tasks in reverse order and with flush-to-zero, which must reach neither the tasks nor the caller. */
static void run_host_tasks(void *user, int task_count, void (*task)(void *argument, int index), void *argument)
{
    host_pool *pool = user;
    pool->call_count++;
    pool->max_task_count = (int)affine_max(pool->max_task_count, task_count);
    set_flush_to_zero(true);
    for (int index = task_count - 1; index >= 0; index--) {
        float result;
        task(argument, index);
        compute_subnormal(&result);
        pool->has_lost_mode |= result != 0;
    }
    set_flush_to_zero(false);
}

/* Evaluates to whether `call` succeeds and uses the host's pool. */
#define USES_HOST_POOL(pool, call) ((pool).call_count = 0, (call) == AFFINE_OK && (pool).call_count > 0)

static bool runs_only_on_the_host_pool(void)
{
    enum { SIZE = 512 };
    static float tiny[SIZE * SIZE], outputs[SIZE * SIZE], bias[SIZE];
    const size_t initial_count = count_threads();
    host_pool pool = {0};
    affine_context *context;
    affine_linear *layer;
    const affine_context_options options = {
        .device = AFFINE_DEVICE_CPU, .threads = 3, .parallel_for = run_host_tasks, .parallel_for_user = &pool};
    for (int i = 0; i < SIZE * SIZE; i++)
        tiny[i] = 0x1p-70F;
    const affine_tensor x = {tiny, .rank = 2, .shape = {SIZE, SIZE}}, y = {outputs, .rank = 2, .shape = {SIZE, SIZE}};
    const affine_tensor grad_bias = {bias, .rank = 1, .shape = {SIZE}};
    const affine_backward_args backward = {.x = &x, .weight = &x, .grad_y = &x, .grad_bias = &grad_bias};
    const affine_linear_options layer_options = {.in_features = SIZE, .out_features = SIZE};
    return affine_context_create(&options, &context) == AFFINE_OK &&
           USES_HOST_POOL(pool, affine_forward(context, &(affine_forward_args){.x = &x, .weight = &x, .y = &y})) &&
           outputs[0] == 0x1p-131F && outputs[SIZE * SIZE - 1] == 0x1p-131F &&
           USES_HOST_POOL(pool, affine_backward(context, &backward)) &&
           USES_HOST_POOL(pool, affine_activate(context, AFFINE_ACTIVATION_GELU, &x, &y)) &&
           USES_HOST_POOL(pool, affine_tensor_write(context, &y, tiny, AFFINE_BF16, SIZE * SIZE)) &&
           USES_HOST_POOL(pool, affine_loss(context, &(affine_loss_args){AFFINE_LOSS_MSE, &x, &x, .grad_y = &y})) &&
           USES_HOST_POOL(pool, affine_linear_create(context, &layer_options, &layer)) && pool.max_task_count == 3 &&
           !pool.has_lost_mode && count_threads() == initial_count;
}

static void test_host_pool_replaces_the_library_pool(void **state)
{
    assert_in_child(runs_only_on_the_host_pool);
}

TEST_MAIN(cmocka_unit_test(test_concurrent_callers_share_the_workers), cmocka_unit_test(test_loop_inside_a_worker),
          cmocka_unit_test(test_workers_block_signals), cmocka_unit_test(test_forked_child_gets_workers),
          cmocka_unit_test(test_thread_creation_failure_is_not_fatal),
          cmocka_unit_test(test_caller_takes_unstarted_partitions),
          cmocka_unit_test(test_workers_follow_the_floating_point_mode),
          cmocka_unit_test(test_host_pool_replaces_the_library_pool),
          cmocka_unit_test(test_workers_do_not_outlive_the_host_threads),
          cmocka_unit_test(test_stalled_workers_cost_under_a_tenth))

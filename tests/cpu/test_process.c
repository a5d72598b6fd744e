/* Process-level behavior of the CPU device: threads, fork, affinity, cgroup quotas and memory commit. */
#include "cpu/cgroup.h"
#include "cpu/parallel.h"
#include "support/test.h"

#include <ftw.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* Returns whether a GEMM of all-ones matrices is correct in a new context. Uses no cmocka assertion, so any thread or
 * child process may call it. */
static bool is_gemm_correct(int64_t m, int64_t n, int64_t k, int repeat_count)
{
    float *ones = malloc((size_t)(affine_max(m, n) * k) * sizeof *ones), *out = calloc((size_t)(m * n), sizeof *out);
    affine_context *context = NULL;
    const affine_context_options options = {.device = AFFINE_DEVICE_CPU, .threads = 3};
    bool is_correct = ones && out && affine_context_create(&options, &context) == AFFINE_OK;
    for (int64_t i = 0; is_correct && i < affine_max(m, n) * k; i++)
        ones[i] = 1;
    const affine_tensor x = {ones, .rank = 2, .shape = {m, k}}, weight = {ones, .rank = 2, .shape = {n, k}};
    const affine_tensor y = {out, .rank = 2, .shape = {m, n}};
    const affine_forward_args args = {.x = &x, .weight = &weight, .y = &y, .residual = &y};
    for (int i = 0; is_correct && i < repeat_count; i++)
        is_correct = affine_forward(context, &args) == AFFINE_OK;
    for (int64_t i = 0; is_correct && i < m * n; i++)
        is_correct = out[i] == (float)(k * repeat_count);
    affine_context_destroy(context);
    free(ones);
    free(out);
    return is_correct;
}

static size_t count_threads(void)
{
    glob_t found;
    assert_int_equal(glob("/proc/self/task/*", 0, NULL, &found), 0);
    const size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

/* Must run first, before any worker thread exists. */
static void test_threads_start_only_for_large_problems(void **state)
{
    const size_t before = count_threads();
    assert_true(is_gemm_correct(2, 3, 9, 1) && is_gemm_correct(1, 128, 128, 1) && is_gemm_correct(16, 32, 32, 1));
    assert_int_equal(count_threads(), before);
    assert_true(is_gemm_correct(100, 200, 300, 1));
    assert_int_equal(count_threads(), before + 2);
}

static void test_gemm_in_forked_child(void **state)
{
    if (getenv(
            "AFFINE_TEST_QEMU")) /* qemu-user 7.2 aborts when the child of a multithreaded process starts a thread. */
        skip();
    assert_true(is_gemm_correct(100, 200, 300, 1));
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        _exit(!is_gemm_correct(100, 200, 300, 1));
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
}

static void *run_gemm_thread(void *is_correct)
{
    *(bool *)is_correct = is_gemm_correct(70, 130, 300, 10);
    return NULL;
}

static void test_contexts_on_concurrent_threads(void **state)
{
    pthread_t threads[3];
    bool is_correct[AFFINE_COUNT(threads)];
    for (size_t i = 0; i < AFFINE_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_gemm_thread, &is_correct[i]), 0);
    for (size_t i = 0; i < AFFINE_COUNT(threads); i++) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        assert_true(is_correct[i]);
    }
}

static void test_default_thread_count_follows_affinity(void **state)
{
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_true(affine_get_default_thread_count() <= CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    const int threads = affine_get_default_thread_count();
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(threads, 1);
}

static void test_default_thread_count_follows_omp_num_threads(void **state)
{
    unsetenv("OMP_NUM_THREADS");
    const int available_count = affine_get_default_thread_count();
    const struct {
        const char *text;
        int expected;
    } cases[] = {{"1", 1}, {"1,8", 1}, {"99999", available_count}, {"0", available_count}, {"1x", available_count}};
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        setenv("OMP_NUM_THREADS", cases[i].text, 1);
        assert_int_equal(affine_get_default_thread_count(), cases[i].expected);
    }
    unsetenv("OMP_NUM_THREADS");
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

/* `files` is a NULL-terminated list of pairs: a path under /sys/fs/cgroup, and its contents. */
static int get_cpu_limit_with_files(const char *groups, const char *const *files)
{
    char root[] = "cgroups-XXXXXX", path[PATH_MAX];
    assert_non_null(mkdtemp(root));
    snprintf(path, sizeof path, "%s/proc/self/cgroup", root);
    for (const char *text = groups; text; files += 2) {
        for (char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
            *slash = '\0';
            mkdir(path, 0700);
            *slash = '/';
        }
        FILE *file = fopen(path, "w");
        if (!file || fputs(text, file) < 0 || fclose(file) != 0)
            test_fail("cannot write %s", path);
        if (!files[0])
            break;
        snprintf(path, sizeof path, "%s/sys/fs/cgroup/%s", root, files[0]);
        text = files[1];
    }
    const int cores = affine_get_cgroup_cpu_limit(root);
    assert_int_equal(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    return cores;
}

#define CPU_LIMIT(groups, ...) get_cpu_limit_with_files(groups, (const char *[]){__VA_ARGS__, NULL})

static void test_cgroup_limit_v1_and_v2(void **state)
{
    assert_int_equal(CPU_LIMIT("0::/\n", "cpu.max", "250000 100000\n"), 3);
    assert_int_equal(CPU_LIMIT("0::/\n", "cpu.max", "1000 100000\n"), 1);
    assert_int_equal(CPU_LIMIT("0::/\n", "cpu.max", "max 100000\n"), INT_MAX);
    assert_int_equal(CPU_LIMIT("0::/a/b:c\n", "a/b:c/cpu.max", "800000 100000\n", "a/cpu.max", "100000 50000\n"), 2);
    assert_int_equal(CPU_LIMIT("0::/a/b\n", "a/b/cpu.max", "400000 100000\n", "a/cpu.max", "max 100000\n"), 4);

    const char *v1 = "5:cpuset:/other\n4:cpuacct,cpu:/docker/abc\n0::/\n";
    assert_int_equal(CPU_LIMIT(v1, "cpu/cpu.cfs_quota_us", "500000\n", "cpu/cpu.cfs_period_us", "100000\n"), 5);
    assert_int_equal(CPU_LIMIT(v1, "cpu/docker/cpu.cfs_quota_us", "60\n", "cpu/docker/cpu.cfs_period_us", "10\n"), 6);
    assert_int_equal(CPU_LIMIT(v1, "cpu/cpu.cfs_quota_us", "-1\n", "cpu/cpu.cfs_period_us", "100000\n"), INT_MAX);
    assert_int_equal(CPU_LIMIT(v1, "cpu/other/cpu.cfs_quota_us", "1\n", "cpu/other/cpu.cfs_period_us", "1\n"), INT_MAX);

    assert_int_equal(CPU_LIMIT("nonsense\n\n0::/\n", "cpu.max", "100000 0\n"), INT_MAX);
    assert_int_equal(CPU_LIMIT("0::/\n", "cpu.max", ""), INT_MAX);
    assert_int_equal(affine_get_cgroup_cpu_limit("no-such-root"), INT_MAX);
}

static void test_large_tensor_commits_only_touched_pages(void **state)
{
    enum { BYTES = 1 << 30 };
    affine_tensor tensor;
    assert_ok(affine_tensor_alloc(test_context, AFFINE_F32, AFFINE_SHAPE(BYTES / sizeof(float)), &tensor));
    float *values = tensor.data;
    values[0] = 1;
    assert_near(values[BYTES / sizeof(float) - 1], 0, 0);
    const size_t pages = BYTES / (size_t)sysconf(_SC_PAGESIZE);
    unsigned char *resident = test_allocate_array(pages, 1);
    assert_int_equal(mincore(tensor.data, BYTES, resident), 0);
    size_t count = 0;
    for (size_t i = 0; i < pages; i++)
        count += resident[i] & 1;
    assert_true(count > 0 && count < pages / 100);
    free(resident);
    test_free_tensors(test_context, &tensor);
}

TEST_MAIN(cmocka_unit_test(test_threads_start_only_for_large_problems), cmocka_unit_test(test_gemm_in_forked_child),
          cmocka_unit_test(test_contexts_on_concurrent_threads),
          cmocka_unit_test(test_default_thread_count_follows_affinity),
          cmocka_unit_test(test_default_thread_count_follows_omp_num_threads),
          cmocka_unit_test(test_cgroup_limit_v1_and_v2), cmocka_unit_test(test_large_tensor_commits_only_touched_pages))

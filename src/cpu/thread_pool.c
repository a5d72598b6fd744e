/* A fork-join thread pool that all contexts share.
 *
 * A caller reserves idle workers, posts one partition to each, and runs partition 0. It then takes back every partition
 * whose worker has not started, and waits for the rest. Reservation never blocks, so callers do not wait for each
 * other.
 *
 * A worker that is preempted inside its partition stalls the caller for a scheduler time slice, which can be a hundred
 * times the loop's duration. The pool therefore keeps a balance of the time that workers saved and the time that they
 * cost. After a net loss, callers run alone for long enough to make that loss a small fraction of their time. */
#include "cpu/thread_pool.h"

#include "core/clock.h"

#include <limits.h>
#include <link.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    MAX_WORKERS = 1023,
    STACK_BYTES = 256 << 10,
    SPIN_NS = 500 * 1000,               /* spans the serial code between a model's layers */
    IDLE_TIMEOUT_SECONDS = 3,           /* idle workers end, or they would keep a process alive after pthread_exit */
    START_RETRY_NS = 100 * 1000 * 1000, /* after pthread_create fails */
    GAIN_DIVISOR = 8, /* on a busy machine workers also reduce the caller's CPU share, which no loop can measure */
    MAX_BALANCE_NS = 10 * 1000 * 1000, /* absorbs a few isolated stalls on an idle machine */
    MIN_BALANCE_NS = -1000 * 1000,     /* absorbs the cost of starting and waking workers */
    FIRST_BACKOFF_FACTOR = 4,          /* one loss may be an accident, such as a page fault in the first call */
    BACKOFF_FACTOR = 64,               /* serial time per unit of net loss, which limits the loss to 1.6% */
    MAX_LOSS_NS = 150 * 1000 * 1000    /* a debugger or SIGSTOP can cause a stall of any length */
};

/* A worker's futex word. The caller sets POSTED and AWAITED, and may reset POSTED to IDLE. The worker does the rest. */
enum { IDLE, SLEEPING, POSTED, RUNNING, AWAITED };

typedef struct worker {
    /* Callers' fields. They are apart from the cache line that the worker polls, so reserving costs no cache miss. */
    _Alignas(128) atomic_bool is_reserved;
    atomic_uintptr_t owner; /* the thread that last reserved this worker, or 0 if the worker has no thread */
    pthread_t thread;
    struct worker *next; /* in the list of one caller's workers */

    _Alignas(128) atomic_int state;
    atomic_short caller_cpu; /* short, so that these fields fit in one cache line */
    short partition;
    int64_t saved_ns; /* the duration of the last partition, or 0 if it ran on the caller's CPU */
    affine_loop loop;
} worker;

static worker workers[MAX_WORKERS];
static int cpu_count;
static size_t tls_bytes;
/* Heuristic state: concurrent callers may lose each other's updates. */
static _Atomic int64_t balance_ns, next_start_ns;
static _Atomic int64_t backoff_ns; /* remaining time of serial loops; idle time does not count */
static atomic_bool is_contended;   /* there has been a backoff since the balance was last at its maximum */

static void futex_wait(atomic_int *word, int value, const struct timespec *timeout)
{
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, timeout);
}

static void futex_wake(atomic_int *word)
{
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX);
}

static bool change_state(worker *target, int expected, int desired)
{
    return atomic_load(&target->state) == expected &&
           atomic_compare_exchange_strong(&target->state, &expected, desired);
}

/* Spins for up to SPIN_NS while the state is `value`. */
static void spin_while(const worker *target, int value)
{
    enum { POLLS_PER_CLOCK_READ = 64 };
    int64_t deadline = 0;
    for (unsigned poll = 1; atomic_load(&target->state) == value; poll++) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
        if (poll == POLLS_PER_CLOCK_READ)
            deadline = affine_get_time_ns() + SPIN_NS;
        else if (poll % POLLS_PER_CLOCK_READ == 0 && affine_get_time_ns() > deadline)
            return;
    }
}

static bool try_reserve(worker *target)
{
    return !atomic_load(&target->is_reserved) && !atomic_exchange(&target->is_reserved, true);
}

static void release_worker(worker *target)
{
    atomic_store_explicit(&target->is_reserved, false, memory_order_release);
}

/* Linux often wakes a thread on its waker's CPU, where a worker would only take time from the caller. Migrates the
 * calling thread off `cpu`, and returns false if its affinity mask has no other CPU. */
static bool leave_cpu(int cpu)
{
    cpu_set_t allowed;
    if (sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return true;
    cpu_set_t others = allowed;
    CPU_CLR(cpu, &others);
    if (sched_setaffinity(0, sizeof others, &others) != 0)
        return false;
    sched_setaffinity(0, sizeof allowed, &allowed);
    return true;
}

static void run_posted_partition(worker *self, bool is_concurrent)
{
    const int64_t start = affine_get_time_ns();
    const affine_loop loop = self->loop; /* The caller polls that cache line. */
    fesetmode(&loop.mode);
    affine_run_partition(&loop, self->partition, self->partition);
    self->saved_ns = is_concurrent ? affine_get_time_ns() - start : 0;
    if (atomic_exchange(&self->state, IDLE) == AWAITED)
        futex_wake(&self->state);
}

/* Sleeps until a caller posts a partition. Returns false, with the worker's slot vacated, after the idle timeout. */
static bool sleep_until_posted(worker *self)
{
    while (atomic_load(&self->state) == SLEEPING) {
        futex_wait(&self->state, SLEEPING, &(struct timespec){.tv_sec = IDLE_TIMEOUT_SECONDS});
        if (atomic_load(&self->state) == SLEEPING && try_reserve(self)) {
            atomic_store(&self->owner, 0);
            release_worker(self);
            return false;
        }
    }
    return true;
}

static void *run_worker(void *argument)
{
    worker *self = argument;
    pthread_setname_np(pthread_self(), "affine");
    do {
        const bool is_concurrent = leave_cpu(atomic_load(&self->caller_cpu));
        if (change_state(self, POSTED, RUNNING))
            run_posted_partition(self, is_concurrent);
        if (is_concurrent)
            spin_while(self, IDLE);
    } while (!change_state(self, IDLE, SLEEPING) || sleep_until_posted(self));
    return NULL;
}

/* The thread blocks every asynchronous signal. Blocking a fault's signal would only bypass the host's handler. */
static bool start_worker(worker *target)
{
    static const int fault_signals[] = {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    pthread_attr_t attributes;
    if (affine_get_time_ns() < atomic_load(&next_start_ns) || pthread_attr_init(&attributes) != 0)
        return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, STACK_BYTES + tls_bytes);
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < AFFINE_COUNT(fault_signals); i++)
        sigdelset(&blocked, fault_signals[i]);
    atomic_store(&target->state, IDLE);
    atomic_store(&target->caller_cpu, (short)sched_getcpu());
    pthread_sigmask(SIG_BLOCK, &blocked, &previous);
    const bool is_started = pthread_create(&target->thread, &attributes, run_worker, target) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pthread_attr_destroy(&attributes);
    if (!is_started)
        atomic_store(&next_start_ns, affine_get_time_ns() + START_RETRY_NS);
    return is_started;
}

/* Makes `caller` the owner of a reserved worker, which then has a thread with the caller's affinity mask. */
static bool adopt_worker(worker *target, uintptr_t caller)
{
    const uintptr_t owner = atomic_load(&target->owner);
    if (owner == caller)
        return true;
    if (owner == 0 && !start_worker(target))
        return false;
    cpu_set_t allowed;
    if (owner != 0 && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        pthread_setaffinity_np(target->thread, sizeof allowed, &allowed);
    atomic_store(&target->owner, caller);
    return true;
}

/* Reserves up to `max_count` workers, links them from *list, and returns their count. The caller's previous workers
 * come first, in a fixed order, so that each finds its partition's data in its cache. New threads come last. */
static int reserve_workers(int max_count, worker **list)
{
    enum { OWN, OTHER, UNSTARTED };
    const uintptr_t caller = (uintptr_t)pthread_self();
    const int slot_count = (int)affine_min(affine_max(max_count, cpu_count - 1), MAX_WORKERS);
    int count = 0;
    for (int kind = OWN; kind <= UNSTARTED; kind++) {
        for (worker *candidate = workers; candidate < workers + slot_count && count < max_count; candidate++) {
            const uintptr_t owner = atomic_load(&candidate->owner);
            if ((owner == caller ? OWN : owner ? OTHER : UNSTARTED) != kind || !try_reserve(candidate))
                continue;
            if (!adopt_worker(candidate, caller)) {
                release_worker(candidate);
                break;
            }
            *list = candidate;
            list = &candidate->next;
            count++;
        }
    }
    *list = NULL;
    return count;
}

static void post_partitions(worker *list, const affine_loop *loop)
{
    const short cpu = (short)sched_getcpu();
    for (short partition = 1; list; list = list->next, partition++) {
        list->loop = *loop;
        list->partition = partition;
        list->saved_ns = 0;
        atomic_store_explicit(&list->caller_cpu, cpu, memory_order_relaxed);
        if (atomic_exchange(&list->state, POSTED) == SLEEPING)
            futex_wake(&list->state);
    }
}

/* Waits for the workers and releases them. Returns the time that they saved. A worker's time is limited to the caller's
 * own, `partition_ns`, since any excess is preemption. */
static int64_t join_workers(worker *list, int64_t partition_ns)
{
    int64_t saved_ns = 0;
    while (list) {
        worker *target = list;
        spin_while(target, RUNNING);
        change_state(target, RUNNING, AWAITED);
        while (atomic_load(&target->state) == AWAITED)
            futex_wait(&target->state, AWAITED, NULL);
        saved_ns += affine_min(target->saved_ns, partition_ns);
        list = target->next;
        release_worker(target);
    }
    return saved_ns;
}

static void update_balance(int64_t gain_ns)
{
    int64_t balance = affine_min(balance_ns + (gain_ns > 0 ? gain_ns / GAIN_DIVISOR : gain_ns), MAX_BALANCE_NS);
    if (balance < MIN_BALANCE_NS) {
        backoff_ns = affine_min(-balance, MAX_LOSS_NS) * (is_contended ? BACKOFF_FACTOR : FIRST_BACKOFF_FACTOR);
        is_contended = true;
        balance = 0;
    } else if (balance == MAX_BALANCE_NS && is_contended) {
        is_contended = false;
    }
    atomic_store_explicit(&balance_ns, balance, memory_order_relaxed);
}

/* Runs partitions on the calling thread until the backoff ends, and removes them from `loop`. Returns the time. */
static int64_t run_during_backoff(affine_loop *loop)
{
    int64_t now = affine_get_time_ns();
    while (backoff_ns > 0 && loop->partition_count > 0) {
        const int64_t start = now;
        affine_run_partition(loop, 0, 0);
        loop->begin += affine_ceil_div(loop->end - loop->begin, loop->partition_count--);
        now = affine_get_time_ns();
        backoff_ns -= now - start;
    }
    return now;
}

void affine_run_on_thread_pool(affine_loop loop)
{
    const int64_t post_start = run_during_backoff(&loop);
    if (loop.partition_count == 0)
        return;
    worker *list;
    loop.partition_count = 1 + reserve_workers(loop.partition_count - 1, &list);
    if (!list) {
        affine_run_partition(&loop, 0, 0);
        return;
    }
    post_partitions(list, &loop);

    const int64_t run_start = affine_get_time_ns();
    affine_run_partition(&loop, 0, 0);
    int64_t join_start = affine_get_time_ns();
    const int64_t partition_ns = join_start - run_start;
    for (worker *target = list; target; target = target->next) {
        if (change_state(target, POSTED, IDLE)) {
            affine_run_partition(&loop, target->partition, 0);
            join_start = affine_get_time_ns();
        }
    }
    const int64_t saved_ns = join_workers(list, partition_ns);
    update_balance(saved_ns - (run_start - post_start) - (affine_get_time_ns() - join_start));
}

/* The child of a fork has none of the parent's other threads, and starts workers of its own on demand. */
static void reset_after_fork(void)
{
    for (worker *slot = workers; slot < workers + MAX_WORKERS; slot++) {
        if (atomic_load(&slot->owner) || atomic_load(&slot->is_reserved)) { /* Avoids copying untouched pages. */
            atomic_store(&slot->owner, 0);
            release_worker(slot);
        }
    }
    balance_ns = backoff_ns = next_start_ns = 0;
    is_contended = false;
}

/* glibc takes a thread's static TLS out of its stack, and the host program may have any amount. */
static int add_tls_bytes(struct dl_phdr_info *module, size_t size_bytes, void *argument)
{
    (void)size_bytes;
    (void)argument;
    for (int i = 0; i < module->dlpi_phnum; i++)
        if (module->dlpi_phdr[i].p_type == PT_TLS)
            tls_bytes += module->dlpi_phdr[i].p_memsz;
    return 0;
}

/* The priority puts this before a statically linked program's own constructors. */
__attribute__((constructor(101))) static void initialize_pool(void)
{
    cpu_count = (int)sysconf(_SC_NPROCESSORS_ONLN);
    dl_iterate_phdr(add_tls_bytes, NULL);
    pthread_atfork(NULL, NULL, reset_after_fork);
}

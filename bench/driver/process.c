#include "driver/process.h"

#include "worker/builtin.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EXIT_NOT_LOADED = 127 }; /* as the dynamic loader exits */

typedef struct {
    char path[PATH_MAX], name[64];
    const char *argument; /* or NULL */
    bool builtin;
} program;

static program find_program(const char *contender)
{
    program found = {.argument = strchr(contender, ':')};
    snprintf(found.name, sizeof found.name, "%.*s", (int)strcspn(contender, ":"), contender);
    found.argument = found.argument ? found.argument + 1 : NULL;
    found.builtin = bench_is_builtin(found.name);
    const ssize_t length = readlink("/proc/self/exe", found.path, sizeof found.path - sizeof found.name - 1);
    if (length > 0 && !found.builtin)
        sprintf(found.path + length, "-%s", found.name);
    return found;
}

bool bench_has_contender(const char *name)
{
    const program found = find_program(name);
    return access(found.path, X_OK) == 0;
}

__attribute__((noreturn)) static void exec_worker(const bench_process *process, int socket)
{
    const program found = find_program(process->name);
    /* Duplicate both above the target descriptors first, in case one occupies the other's target. */
    const int high_socket = fcntl(socket, F_DUPFD_CLOEXEC, BENCH_TENSOR_FD + 1);
    const int high_tensor_fd = fcntl(process->setup->tensor_fd, F_DUPFD_CLOEXEC, BENCH_TENSOR_FD + 1);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(high_socket, BENCH_SOCKET_FD) >= 0 &&
        dup2(high_tensor_fd, BENCH_TENSOR_FD) >= 0 && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0) {
        if (found.builtin)
            execl(found.path, found.path, "--serve", found.name, found.argument, (char *)NULL);
        else
            execl(found.path, found.path, found.argument, (char *)NULL);
    }
    warn("cannot run %s", found.path);
    _exit(EXIT_NOT_LOADED);
}

/* Kills the process and returns its waitpid status. */
static int reap_worker(bench_process *process)
{
    int status = 0;
    kill(process->id, SIGKILL);
    waitpid(process->id, &status, 0);
    close(process->socket);
    process->id = 0;
    return status;
}

static affine_status report_worker_exit(bench_process *process, bool hung)
{
    siginfo_t ignored;
    if (!hung) /* The socket has closed, so the process is exiting: wait for its own exit status. */
        waitid(P_PID, (id_t)process->id, &ignored, WEXITED | WNOWAIT);
    const int status = reap_worker(process);
    process->hung = hung;
    if (hung)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "no reply in %d seconds", process->setup->timeout);
    if (WIFSIGNALED(status))
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "its process died: %s", strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == EXIT_NOT_LOADED)
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "its program or one of its libraries cannot be loaded");
    return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "its process ended with status %d", WEXITSTATUS(status));
}

/* Idle threads spin for up to 200 ms, on the cores that the next contender needs. */
static void suspend_worker(const bench_process *process)
{
    siginfo_t ignored;
    if (!process->setup->cuda && kill(process->id, SIGSTOP) == 0)
        waitid(P_PID, (id_t)process->id, &ignored, WSTOPPED | WEXITED | WNOWAIT);
}

static json_t *await_reply(const bench_process *process, json_t *trials)
{
    json_t *message, *trial;
    while ((trial = json_object_get(message = bench_receive_message(process->socket), "trial"))) {
        json_array_append(trials, trial);
        json_decref(message);
    }
    return message;
}

static affine_status get_reply_status(const json_t *reply)
{
    if (bench_get_string(reply, "skipped"))
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "%s", bench_get_string(reply, "skipped"));
    return bench_get_string(reply, "error") ? AFFINE_FAIL(AFFINE_ERROR_DEVICE, "%s", bench_get_string(reply, "error"))
                                            : AFFINE_OK;
}

affine_status bench_send_request(bench_process *process, json_t *request, json_t *trials, json_t **reply)
{
    if (!process->id) {
        json_decref(request);
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "its process has ended");
    }
    kill(process->id, SIGCONT);
    json_t *message = bench_send_message(process->socket, request) ? await_reply(process, trials) : NULL;
    char byte;
    if (!message)
        return report_worker_exit(process, recv(process->socket, &byte, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN);
    const affine_status status = get_reply_status(message);
    if (status == AFFINE_ERROR_DEVICE) /* CUDA errors are sticky, so the process must be restarted. */
        reap_worker(process);
    else
        suspend_worker(process);
    if (status == AFFINE_OK && reply)
        *reply = message;
    else
        json_decref(message);
    return status;
}

affine_status bench_start_process(bench_process *process)
{
    const bench_setup *setup = process->setup;
    if (process->id)
        return AFFINE_OK;
    if (process->hung)
        return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "skipped for the rest of this suite after a timeout");
    int ends[2];
    const struct timeval timeout = {.tv_sec = setup->timeout};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 ||
        setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) != 0 || (process->id = fork()) < 0)
        err(1, "cannot start %s", process->name);
    if (process->id == 0)
        exec_worker(process, ends[1]);
    close(ends[1]);
    process->socket = ends[0];
    json_t *reply = NULL;
    const affine_status status =
        bench_send_request(process,
                           json_pack("{s{sbsisssb}}", "open", "cuda", setup->cuda, "threads", setup->threads, "kernel",
                                     setup->kernel, "quick", setup->quick),
                           NULL, &reply);
    if (bench_get_string(reply, "version"))
        snprintf(process->version, sizeof process->version, "%s", bench_get_string(reply, "version"));
    else
        bench_stop_process(process);
    json_decref(reply);
    return status;
}

void bench_stop_process(bench_process *process)
{
    if (process->id)
        reap_worker(process);
}

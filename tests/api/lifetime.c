/* Process lifecycle tests of the shared library: `lifetime LIBRARY cpu|cuda SCENARIO`. Each scenario needs a process
 * that has not initialized CUDA, so each is a separate run. The exit status is 0, or 77 if the device is unavailable.
 */
#include <affine/affine.h>

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void *library;
static affine_device device;
static affine_context *context;
static affine_linear *layer;

#define CALL(function, ...) (__extension__(__typeof__(function) *) dlsym(library, #function))(__VA_ARGS__)

static void require_true(bool condition, const char *description)
{
    if (condition)
        return;
    fprintf(stderr, "%s: %s\n", description, CALL(affine_last_error, ));
    _exit(1);
}

/* Runs a layer that is large enough to use multiple threads, and destroys no objects. */
static affine_status run_layer(affine_device target_device)
{
    affine_tensor x, y;
    static float result[128 * 256];
    const affine_status status =
        CALL(affine_context_create, &(affine_context_options){.device = target_device, .threads = 2}, &context);
    if (status != AFFINE_OK)
        return status;
    require_true(!CALL(affine_linear_create, context, &(affine_linear_options){.in_features = 256, .out_features = 256},
                       &layer) &&
                     !CALL(affine_tensor_alloc, context, AFFINE_F32, AFFINE_SHAPE(128, 256), &x) &&
                     !CALL(affine_tensor_alloc, context, AFFINE_F32, AFFINE_SHAPE(128, 256), &y) &&
                     !CALL(affine_linear_forward, context, layer, &x, &y) &&
                     !CALL(affine_tensor_read, context, &y, result, AFFINE_F32, 128 * 256),
                 "running a layer");
    require_true(result[255] != 0 && result[255] == result[128 * 256 - 1], "every row equals the bias");
    return AFFINE_OK;
}

static void run_layer_or_skip(affine_device target_device)
{
    if (run_layer(target_device) != AFFINE_OK)
        _exit(77);
}

static void destroy_objects(void)
{
    CALL(affine_linear_destroy, layer);
    CALL(affine_context_destroy, context);
}

static void test_fork_child_uses_device(void)
{
    run_layer_or_skip(device);
}

static void test_fork_child_rejects_inherited_context(void)
{
    require_true(CALL(affine_context_synchronize, context) == AFFINE_ERROR_DEVICE &&
                     strstr(CALL(affine_last_error, ), "forked"),
                 "an inherited context is rejected");
    destroy_objects();
    require_true(run_layer(AFFINE_DEVICE_AUTO) == AFFINE_ERROR_DEVICE && strstr(CALL(affine_last_error, ), "forked") &&
                     strstr(CALL(affine_last_error, ), "AFFINE_DEVICE_CPU"),
                 "AFFINE_DEVICE_AUTO reports the unusable GPU");
    require_true(run_layer(AFFINE_DEVICE_CPU) == AFFINE_OK, "AFFINE_DEVICE_CPU works");
}

static int run_in_child(void (*scenario)(void))
{
    const pid_t child = fork();
    if (child == 0) {
        alarm(60);
        scenario();
        _exit(0);
    }
    int status;
    return waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

int main(int argc, char **argv)
{
    if (argc != 4 || !(library = dlopen(argv[1], RTLD_NOW)))
        return 2;
    device = strcmp(argv[2], "cuda") == 0 ? AFFINE_DEVICE_CUDA : AFFINE_DEVICE_CPU;
    const char *scenario = argv[3];
    if (strcmp(scenario, "fork_after_cpu") == 0) {
        run_layer_or_skip(AFFINE_DEVICE_CPU);
        return run_in_child(test_fork_child_uses_device);
    }
    if (strcmp(scenario, "destroy_at_exit") == 0)
        atexit(destroy_objects); /* before CUDA registers its own handlers, so it runs after them */
    run_layer_or_skip(device);
    if (strcmp(scenario, "fork_after_cuda") == 0)
        return run_in_child(test_fork_child_rejects_inherited_context);
    if (strcmp(scenario, "dlclose") == 0) {
        dlclose(library);
        usleep(100000); /* Idle threads would crash now if their code were unmapped. */
    }
    return 0;
}

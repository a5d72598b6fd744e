/* The CPU device: its properties and its operation table. */
#include "core/clock.h"
#include "cpu/cpu.h"
#include "cpu/kernel_table.h"
#include "cpu/operations.h"
#include "reference/backend.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Returns the L2 size per core. If libc does not report it, as on Arm, assumes 512 KiB, which most current cores
 * have. */
static int64_t get_l2_bytes(void)
{
    long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return bytes > 0 ? affine_min(bytes, 2 << 20) : 512 << 10;
}

static affine_status open_device(const affine_context_options *options, affine_device_state **device)
{
    affine_cpu_device *opened = malloc(sizeof *opened);
    if (!opened)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a context");
    const bool reference = options->kernel && strcmp(options->kernel, affine_cpu_reference.name) == 0;
    *opened = (affine_cpu_device){
        .device = {.ops = &affine_cpu_ops,
                   .backend = reference ? AFFINE_BACKEND_REFERENCE : options->backend,
                   .properties = {.processor_count = options->threads,
                                  .features = affine_detect_cpu_features(),
                                  .l2_bytes = get_l2_bytes(),
                                  .has_host_memory = true}},
        .isa = affine_select_isa(options->kernel),
    };
    *device = &opened->device;
    return AFFINE_OK;
}

static void close_device(affine_device_state *device)
{
    affine_cpu_close_arena(device);
    free(device);
}

/* /proc/cpuinfo identifies an x86 CPU by "model name", and an Arm CPU by "CPU part". */
static void read_model(char *model, size_t size)
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    char line[128];
    while (fgets(line, sizeof line, file)) {
        const char *value = strstr(line, ": ");
        if (value && (strncmp(line, "model name", 10) == 0 || strncmp(line, "CPU part", 8) == 0)) {
            snprintf(model, size, "%.*s", (int)strcspn(value + 2, "\n"), value + 2);
            break;
        }
    }
    fclose(file);
}

static void format_device_id(affine_device_state *device, char *text, size_t size)
{
    char model[128] = "CPU";
    read_model(model, sizeof model);
    snprintf(text, size, "%s, %s, %d KiB of L2", model, affine_select_isa(NULL)->kernel.name,
             (int)(device->properties.l2_bytes >> 10));
}

static affine_status time_body(affine_device_state *device, affine_status (*body)(void *), void *argument,
                               double *seconds)
{
    (void)device;
    const int64_t start_ns = affine_get_time_ns();
    AFFINE_TRY(body(argument));
    *seconds = (double)(affine_get_time_ns() - start_ns) * 1e-9;
    return AFFINE_OK;
}

const affine_device_ops affine_cpu_ops = {
    .device = AFFINE_DEVICE_CPU,
    .kernels = affine_cpu_kernels,
    .heuristics = affine_cpu_heuristics,
    .open = open_device,
    .close = close_device,
    .format_device_id = format_device_id,
    .allocate = affine_cpu_allocate,
    .allocate_weight = affine_cpu_allocate_weight,
    .release = affine_cpu_release,
    .measure_time = time_body,
    .convert = affine_cpu_convert_batch,
    .normalize = affine_cpu_normalize,
    .compute_norm_gradient = affine_cpu_compute_norm_gradient,
    .activate = affine_cpu_activate,
    .compute_gradient = affine_cpu_compute_gradient,
    .compute_loss = affine_cpu_compute_loss,
    .run_optimizer_step = affine_cpu_step_optimizer,
    .apply_adapters = affine_cpu_apply_adapters,
    .compute_norm = affine_cpu_compute_norm,
    .add_gradient = affine_cpu_add_gradient,
    .chain = &affine_cpu_chain,
};

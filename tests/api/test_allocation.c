/* Injects a failure into each allocation of a call sequence. The linker wraps the library's allocation functions, and
 * jansson uses the same wrappers. The call must recover or return AFFINE_ERROR_MEMORY, a retry must succeed, the
 * results must not change, and nothing may leak. */
#include "support/test.h"

#include <errno.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#if AFFINE_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static struct {
    bool is_tracking, device_only;
    long countdown, allocation_count;
    void *live_blocks[4096];
    size_t live_count;
} heap;

/* The wrappers also intercept malloc in a statically linked CUDA runtime, where failures must not be injected. */
static bool is_host_tracked(void)
{
    return heap.is_tracking && !heap.device_only && (test_device == AFFINE_DEVICE_CPU || AFFINE_TEST_SHARED_RUNTIME);
}

static bool should_fail(bool is_tracked)
{
    heap.allocation_count += is_tracked;
    if (!is_tracked || --heap.countdown != 0)
        return false;
    errno = ENOMEM;
    return true;
}

static void *track_allocation(bool is_tracked, void *memory)
{
    if (is_tracked && memory && heap.live_count < AFFINE_COUNT(heap.live_blocks))
        heap.live_blocks[heap.live_count++] = memory;
    return memory;
}

static void untrack_allocation(const void *memory)
{
    for (size_t i = 0; i < heap.live_count; i++)
        if (heap.live_blocks[i] == memory)
            heap.live_blocks[i] = heap.live_blocks[--heap.live_count];
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(function) __typeof__(function) __real_##function, __wrap_##function
WRAP(malloc);
WRAP(calloc);
WRAP(realloc);
WRAP(posix_memalign);
WRAP(free);

void *__wrap_malloc(size_t size)
{
    return should_fail(is_host_tracked()) ? NULL : track_allocation(is_host_tracked(), __real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size)
{
    return should_fail(is_host_tracked()) ? NULL : track_allocation(is_host_tracked(), __real_calloc(count, size));
}

void *__wrap_realloc(void *memory, size_t size)
{
    if (should_fail(is_host_tracked()))
        return NULL;
    untrack_allocation(memory);
    return track_allocation(is_host_tracked(), __real_realloc(memory, size));
}

int __wrap_posix_memalign(void **memory, size_t alignment, size_t size)
{
    const int error = should_fail(is_host_tracked()) ? ENOMEM : __real_posix_memalign(memory, alignment, size);
    track_allocation(is_host_tracked(), error ? NULL : *memory);
    return error;
}

void __wrap_free(void *memory)
{
    untrack_allocation(memory);
    __real_free(memory);
}

#if AFFINE_WITH_CUDA
WRAP(cudaMalloc);
WRAP(cudaFree);

cudaError_t __wrap_cudaMalloc(void **memory, size_t size)
{
    const cudaError_t error =
        should_fail(heap.is_tracking) ? cudaErrorMemoryAllocation : __real_cudaMalloc(memory, size);
    track_allocation(heap.is_tracking, error ? NULL : *memory);
    return error;
}

cudaError_t __wrap_cudaFree(void *memory)
{
    untrack_allocation(memory);
    return __real_cudaFree(memory);
}
#endif
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* Evaluates `call`, and retries it if the injected allocation failure made it fail. */
#define call_and_retry(call)                                                                                           \
    do {                                                                                                               \
        const bool is_failure_pending = heap.countdown > 0;                                                            \
        const affine_status first_status = (call);                                                                     \
        if (is_failure_pending && heap.countdown <= 0 && first_status != AFFINE_OK) {                                  \
            if (first_status != AFFINE_ERROR_MEMORY || !strstr(affine_last_error(), "memory"))                         \
                test_fail("%s returned status %d: %s", #call, (int)first_status, affine_last_error());                 \
            assert_ok(call);                                                                                           \
        } else if (first_status != AFFINE_OK) {                                                                        \
            test_fail("%s: %s", #call, affine_last_error());                                                           \
        }                                                                                                              \
    } while (0)

enum { ROWS = 70, IN = 72, HIDDEN = 136, OUT = 10, RESULT_COUNT = ROWS * OUT };
static char path[64];

static void train_save_and_load(float *results)
{
    static float inputs[ROWS * IN];
    for (int i = 0; i < ROWS * IN; i++)
        inputs[i] = (float)(i % 13) / 8;
    affine_context *context;
    affine_linear *layers[2], *loaded;
    affine_chain *chain;
    affine_trainer *trainer;
    affine_checkpoint *checkpoint;
    affine_tensor x, y, target;
    call_and_retry(affine_context_create(&(affine_context_options){.device = test_device}, &context));
    call_and_retry(affine_tensor_alloc(context, AFFINE_BF16, AFFINE_SHAPE(ROWS, IN), &x));
    call_and_retry(affine_tensor_alloc(context, AFFINE_BF16, AFFINE_SHAPE(ROWS, OUT), &y));
    call_and_retry(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(ROWS), &target));
    call_and_retry(affine_tensor_write(context, &x, inputs, AFFINE_F32, ROWS * IN));
    call_and_retry(affine_linear_create(
        context, &(affine_linear_options){IN, HIDDEN, .dtype = AFFINE_BF16, AFFINE_ACTIVATION_GELU}, &layers[0]));
    call_and_retry(
        affine_linear_create(context, &(affine_linear_options){HIDDEN, OUT, .dtype = AFFINE_BF16}, &layers[1]));
    call_and_retry(affine_chain_create(context, 2, layers, &chain));
    call_and_retry(affine_trainer_create(
        context, chain, &(affine_trainer_options){.optimizer = AFFINE_OPTIMIZER_ADAMW, .learning_rate = 1e-3},
        &trainer));
    call_and_retry(affine_trainer_forward(context, trainer, &x, &y));
    call_and_retry(affine_loss(context, &(affine_loss_args){AFFINE_LOSS_CROSS_ENTROPY, &y, &target, .grad_y = &y}));
    call_and_retry(affine_trainer_backward(context, trainer, &y, NULL));
    call_and_retry(affine_trainer_step(context, trainer));
    call_and_retry(affine_checkpoint_save(context, path, 2, (const char *[]){"0", "2"}, layers));
    call_and_retry(affine_checkpoint_open(path, &checkpoint));
    call_and_retry(affine_linear_load(context, checkpoint, "0",
                                      &(affine_load_options){true, AFFINE_F32, .transposed = false}, &loaded));
    call_and_retry(affine_checkpoint_read(context, checkpoint, "2.weight", affine_linear_weight(layers[1])));
    call_and_retry(affine_chain_forward(context, chain, &x, &y));
    call_and_retry(affine_tensor_read(context, &y, results, AFFINE_F32, RESULT_COUNT));
    affine_checkpoint_close(checkpoint);
    affine_trainer_destroy(trainer);
    affine_chain_destroy(chain);
    affine_linear_destroy(loaded);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
    test_free_tensors(context, &x, &y, &target);
    affine_context_destroy(context);
}

/* Saves into the directory `path`, which it leaves empty and removes. */
static void quantize_adapt_and_save(float *results)
{
    static const char *const file_names[] = {"model.safetensors", "config.json", "adapter_model.safetensors",
                                             "adapter_config.json"};
    char file_paths[AFFINE_COUNT(file_names)][sizeof path + 32];
    for (size_t i = 0; i < AFFINE_COUNT(file_names); i++)
        snprintf(file_paths[i], sizeof file_paths[i], "%s/%s", path, file_names[i]);
    affine_context *context;
    affine_linear *dense, *layer;
    affine_checkpoint *adapter;
    affine_tensor weight;
    const char *name = "fc";
    assert_int_equal(mkdir(path, 0700), 0);
    call_and_retry(affine_context_create(&(affine_context_options){.device = test_device, .threads = 1}, &context));
    call_and_retry(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(OUT, ROWS), &weight));
    call_and_retry(affine_linear_create(context, &(affine_linear_options){ROWS, .out_features = OUT}, &dense));
    call_and_retry(affine_linear_quantize(context, dense, &(affine_quantize_options){AFFINE_WEIGHT_INT4, 0}, &layer));
    for (int i = 0; i < 2; i++) /* The second save reads the first one's config. */
        call_and_retry(affine_checkpoint_save(context, file_paths[0], 1, &name, &layer));
    call_and_retry(affine_linear_add_adapter(context, dense, 2, 1));
    call_and_retry(affine_checkpoint_save_adapter(context, path, 1, &name, &dense));
    call_and_retry(affine_checkpoint_open(file_paths[2], &adapter));
    call_and_retry(affine_linear_load_adapter(context, layer, adapter, name));
    call_and_retry(affine_linear_dequantize(context, layer, &weight));
    call_and_retry(affine_tensor_read(context, &weight, results, AFFINE_F32, RESULT_COUNT));
    affine_checkpoint_close(adapter);
    affine_linear_destroy(dense);
    affine_linear_destroy(layer);
    affine_tensor_free(context, &weight);
    affine_context_destroy(context);
    for (size_t i = 0; i < AFFINE_COUNT(file_names); i++)
        assert_int_equal(unlink(file_paths[i]), 0);
    assert_int_equal(rmdir(path), 0);
}

/* The second context loads the first context's results from the tuning file. */
static void tune_and_reuse(float *results)
{
    for (int run = 0; run < 2; run++) {
        affine_context *context;
        affine_tensor x, y;
        const char *kernel = test_device == AFFINE_DEVICE_CPU ? "reference" : "cuda.general";
        call_and_retry(affine_context_create(
            &(affine_context_options){.device = test_device, .kernel = kernel, .tuning_file = path}, &context));
        call_and_retry(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(1, 2), &x));
        call_and_retry(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(1, 1), &y));
        call_and_retry(affine_tensor_write(context, &x, (float[]){3, 4}, AFFINE_F32, 2));
        call_and_retry(affine_forward(context, &(affine_forward_args){.x = &x, .weight = &x, .y = &y}));
        call_and_retry(affine_context_tune(context, NULL));
        call_and_retry(affine_tensor_read(context, &y, results + run, AFFINE_F32, 1));
        test_free_tensors(context, &x, &y);
        affine_context_destroy(context);
    }
}

static void fail_each_allocation(void (*program)(float *results))
{
    static float expected[RESULT_COUNT], actual[RESULT_COUNT];
    snprintf(path, sizeof path, "allocation-%d.tmp", (int)getpid());
    json_set_alloc_funcs(malloc, free);
    for (long failing_index = 0; failing_index == 0 || failing_index <= heap.allocation_count; failing_index++) {
        heap.is_tracking = true;
        heap.countdown = failing_index;
        heap.allocation_count = 0;
        program(failing_index ? actual : expected);
        heap.is_tracking = false;
        unlink(path);
        if (heap.live_count > 0)
            test_fail("%zu blocks leaked after allocation %ld failed", heap.live_count, failing_index);
        if (failing_index)
            assert_memory_equal(actual, expected, sizeof expected);
    }
    assert_true(heap.allocation_count >= 8);
}

static void test_training_and_checkpoint_allocation_failure(void **state)
{
    fail_each_allocation(train_save_and_load);
}

static void test_quantization_and_adapter_allocation_failure(void **state)
{
    heap.device_only = test_device == AFFINE_DEVICE_CUDA;
    fail_each_allocation(quantize_adapt_and_save);
    heap.device_only = false;
}

static void test_tuning_allocation_failure(void **state)
{
    heap.device_only = test_device == AFFINE_DEVICE_CUDA; /* Its host code is the same on any device. */
    fail_each_allocation(tune_and_reuse);
    heap.device_only = false;
}

/* Ever new strides leave a full plan cache, and on a GPU up to four tuning keys for each of the 385 shapes. */
static void test_memory_bounded_with_many_shapes(void **state)
{
    const long call_count = test_device == AFFINE_DEVICE_CPU ? 20000 : 6000;
    affine_tensor memory = test_create_tensor(test_context, AFFINE_F32, NULL, 3, 16384);
    heap.is_tracking = true;
    heap.countdown = heap.allocation_count = 0;
    affine_context *context = test_create_context((affine_context_options){0});
    for (long i = 0; i < call_count; i++) {
        const int64_t rows = 1 + i % 5, in = 1 + i / 5 % 7, out = 1 + i / 35 % 11, row_stride = 11 + i / 385;
        const affine_tensor x = {memory.data, .rank = 2, .shape = {rows, in}, .row_stride = row_stride};
        const affine_tensor weight = {(float *)memory.data + 16384, .rank = 2, .shape = {out, in}};
        const affine_tensor y = {(float *)memory.data + 32768, .rank = 2, .shape = {rows, out}};
        assert_ok(affine_forward(context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y}));
    }
    assert_true(heap.live_count <= AFFINE_PLAN_SLOTS + 4 * 385 + 32);
    affine_context_destroy(context);
    heap.is_tracking = false;
    assert_int_equal(heap.live_count, 0);
    affine_tensor_free(test_context, &memory);
}

TEST_MAIN(cmocka_unit_test(test_training_and_checkpoint_allocation_failure),
          cmocka_unit_test(test_quantization_and_adapter_allocation_failure),
          cmocka_unit_test(test_tuning_allocation_failure), cmocka_unit_test(test_memory_bounded_with_many_shapes))

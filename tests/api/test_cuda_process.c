/* What affine does to the process's CUDA state: contexts, kernel loading and cuBLASLt handles. Linker wrappers observe
 * the calls, and mock the machines that a test cannot have. */
#include "cuda/cublas/library.h"
#include "cuda/shared_library.h"
#include "support/test.h"

#include <cuda.h>
#include <stdlib.h>
#include <string.h>

static struct {
    CUresult init_result;
    int compute_capability; /* 0 is the GPU's own */
    cudaError_t load_error; /* of every kernel */
    int cluster_shape;      /* if set, every cuBLASLt candidate is algorithm 66 with this shape */
} mock;

static struct {
    const void *loaded_kernels[1024];
    int loaded_count, launch_count, unloaded_launch_count, created_handle_count, destroyed_handle_count;
} observed;

static __typeof__(cuInit) *real_init;
static __typeof__(cuCtxGetCurrent) *get_current_context;
static __typeof__(cuDeviceGetAttribute) *real_get_attribute;
static struct affine_lt_functions real_lt;

static CUresult initialize_driver(unsigned flags)
{
    return mock.init_result ? mock.init_result : real_init(flags);
}

static CUresult get_device_attribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    if (!mock.compute_capability)
        return real_get_attribute(value, attribute, device);
    const bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    *value = is_major ? mock.compute_capability / 10 : mock.compute_capability % 10;
    return CUDA_SUCCESS;
}

static cublasStatus_t create_handle(cublasLtHandle_t *handle)
{
    observed.created_handle_count++;
    return real_lt.Create(handle);
}

static cublasStatus_t destroy_handle(cublasLtHandle_t handle)
{
    observed.destroyed_handle_count++;
    return real_lt.Destroy(handle);
}

static cublasStatus_t get_algorithm_attribute(const cublasLtMatmulAlgo_t *algorithm,
                                              cublasLtMatmulAlgoConfigAttributes_t attribute, void *value,
                                              size_t size_bytes, size_t *written_bytes)
{
    const cublasStatus_t status =
        real_lt.MatmulAlgoConfigGetAttribute(algorithm, attribute, value, size_bytes, written_bytes);
    if (mock.cluster_shape && attribute == CUBLASLT_ALGO_CONFIG_ID)
        *(int32_t *)value = 66;
    if (mock.cluster_shape && attribute == CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID)
        *(uint16_t *)value = (uint16_t)mock.cluster_shape;
    return status;
}

static bool is_kernel_loaded(const void *function)
{
    for (int i = 0; i < observed.loaded_count; i++)
        if (observed.loaded_kernels[i] == function)
            return true;
    return false;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
#define WRAP(function) __typeof__(function) __real_##function, __wrap_##function
WRAP(affine_load_symbols);
WRAP(cudaFuncGetAttributes);
WRAP(cudaLaunchKernelExC);

#define INTERCEPT(symbol, symbol_name, real_function, replacement)                                                     \
    if (strcmp((symbol).name, symbol_name) == 0) {                                                                     \
        __typeof__(real_function) *slot = (symbol).function_pointer;                                                   \
        (real_function) = *slot;                                                                                       \
        *slot = (replacement);                                                                                         \
    }

bool __wrap_affine_load_symbols(const char *soname, const affine_symbol *symbols, size_t symbol_count)
{
    const bool is_loaded = __real_affine_load_symbols(soname, symbols, symbol_count);
    for (size_t i = 0; i < symbol_count && is_loaded; i++) {
        INTERCEPT(symbols[i], "cuInit", real_init, initialize_driver)
        INTERCEPT(symbols[i], "cuCtxGetCurrent", get_current_context, get_current_context)
        INTERCEPT(symbols[i], "cuDeviceGetAttribute", real_get_attribute, get_device_attribute)
        INTERCEPT(symbols[i], "cublasLtCreate", real_lt.Create, create_handle)
        INTERCEPT(symbols[i], "cublasLtDestroy", real_lt.Destroy, destroy_handle)
        INTERCEPT(symbols[i], "cublasLtMatmulAlgoConfigGetAttribute", real_lt.MatmulAlgoConfigGetAttribute,
                  get_algorithm_attribute)
    }
    return is_loaded;
}

cudaError_t __wrap_cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function)
{
    if (!is_kernel_loaded(function) && observed.loaded_count < (int)AFFINE_COUNT(observed.loaded_kernels))
        observed.loaded_kernels[observed.loaded_count++] = function;
    return mock.load_error ? mock.load_error : __real_cudaFuncGetAttributes(attributes, function);
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **arguments)
{
    observed.launch_count++;
    observed.unloaded_launch_count += !is_kernel_loaded(function);
    return __real_cudaLaunchKernelExC(config, function, arguments);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static int reset_mocks(void **state)
{
    memset(&mock, 0, sizeof mock);
    return unsetenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE");
}

typedef struct {
    affine_dtype dtype;
    int m, n, k;
    bool gated;
} forward_shape;

/* Prepares and runs a forward call on zeros. The launch counts then cover the run alone. */
static affine_status run_forward(affine_context_options options, forward_shape shape)
{
    affine_context *context;
    observed.loaded_count = 0;
    AFFINE_TRY(affine_context_create(&options, &context));
    affine_tensor x = {0}, weight = {0}, y = {0};
    const affine_forward_args args = {.x = &x, .weight = &weight, .y = &y, .gated = shape.gated};
    affine_status status = affine_tensor_alloc(context, shape.dtype, AFFINE_SHAPE(shape.m, shape.k), &x);
    if (status == AFFINE_OK)
        status = affine_tensor_alloc(context, shape.dtype, AFFINE_SHAPE(shape.n << shape.gated, shape.k), &weight);
    if (status == AFFINE_OK)
        status = affine_tensor_alloc(context, shape.dtype, AFFINE_SHAPE(shape.m, shape.n), &y);
    if (status == AFFINE_OK)
        status = affine_forward_prepare(context, &args);
    observed.launch_count = observed.unloaded_launch_count = 0;
    if (status == AFFINE_OK)
        status = affine_forward(context, &args);
    test_free_tensors(context, &x, &weight, &y);
    affine_context_destroy(context);
    return status;
}

static const forward_shape small_shape = {AFFINE_BF16, 24, 16, 128, false};

static affine_device get_default_device(void)
{
    affine_context *context;
    assert_ok(affine_context_create(NULL, &context));
    const affine_device device = affine_context_device(context);
    affine_context_destroy(context);
    return device;
}

static void test_unusable_gpu_is_error(void **state)
{
    static const struct {
        cudaError_t error;
        const char *cause;
    } cases[] = {{cudaErrorNoKernelImageForDevice, "cudaErrorNoKernelImageForDevice"},
                 {cudaErrorUnsupportedPtxVersion, "cudaErrorUnsupportedPtxVersion"}};
    mock.compute_capability = 75;
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        affine_context *context;
        mock.load_error = cases[i].error;
        assert_error(affine_context_create(NULL, &context), AFFINE_ERROR_DEVICE, cases[i].cause);
        assert_non_null(strstr(affine_last_error(), "AFFINE_DEVICE_CPU"));
    }
}

static void test_absent_or_old_gpu_gives_cpu(void **state)
{
    mock.load_error = cudaErrorNoKernelImageForDevice;
    mock.compute_capability = 70;
    assert_int_equal(get_default_device(), AFFINE_DEVICE_CPU);
    mock.compute_capability = 0;
    mock.init_result = CUDA_ERROR_NO_DEVICE;
    assert_int_equal(get_default_device(), AFFINE_DEVICE_CPU);
}

typedef struct {
    int device_index;
    affine_status status;
    CUcontext final_context;
} thread_run;

static void *run_on_new_thread(void *argument)
{
    thread_run *run = argument;
    run->status = run_forward((affine_context_options){.device = AFFINE_DEVICE_CUDA, .device_index = run->device_index},
                              small_shape);
    get_current_context(&run->final_context);
    return NULL;
}

static void test_thread_without_context_gains_none(void **state)
{
    int device_count;
    assert_int_equal(cudaGetDeviceCount(&device_count), cudaSuccess);
    thread_run run = {.device_index = device_count - 1};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_on_new_thread, &run), 0);
    pthread_join(thread, NULL);
    assert_int_equal(run.status, AFFINE_OK);
    assert_null(run.final_context);
}

static void test_contexts_share_cublaslt_handle(void **state)
{
    const affine_context_options options = {.kernel = "cublaslt"};
    assert_ok(run_forward(options, small_shape));
    const int created_handle_count = observed.created_handle_count;
    assert_ok(run_forward(options, small_shape));
    assert_true(created_handle_count > 0);
    assert_int_equal(observed.created_handle_count, created_handle_count);
    assert_int_equal(observed.destroyed_handle_count, 0);
}

static void test_large_clusters_skipped_under_mps(void **state)
{
    if (test_context->device->properties.compute_capability != 90)
        skip();
    const affine_context_options options = {.kernel = "cublaslt"};
    mock.cluster_shape = CUBLASLT_CLUSTER_SHAPE_2x2x1;
    assert_ok(run_forward(options, small_shape));
    setenv("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "40", 1);
    assert_error(run_forward(options, small_shape), AFFINE_ERROR_UNSUPPORTED, "cuBLASLt has 0 algorithms");
    assert_ok(run_forward(options, (forward_shape){AFFINE_F32, 24, 16, 128, false}));
    mock.cluster_shape = CUBLASLT_CLUSTER_SHAPE_2x1x1;
    assert_ok(run_forward(options, small_shape));
}

/* The unaligned and gated shapes add padding and epilogue kernels. */
static void test_prepare_loads_every_kernel(void **state)
{
    static const forward_shape shapes[] = {{AFFINE_BF16, 2, 16, 256, false},
                                           {AFFINE_F16, 3, 9, 131, true},
                                           {AFFINE_F32, 2, 16, 256, false},
                                           {AFFINE_F32, 3, 9, 131, true}};
    const char *name;
    int launch_count = 0, failure_count = 0;
    for (size_t kernel_index = 0; (name = affine_context_kernel(test_context, kernel_index)); kernel_index++) {
        for (size_t i = 0; i < AFFINE_COUNT(shapes); i++) {
            const affine_status status = run_forward((affine_context_options){.kernel = name}, shapes[i]);
            assert_true(status == AFFINE_OK || status == AFFINE_ERROR_UNSUPPORTED);
            launch_count += observed.launch_count;
            failure_count += observed.unloaded_launch_count;
            if (observed.unloaded_launch_count > 0)
                print_error("%s, shape %zu: %d of %d launches were not loaded\n", name, i,
                            observed.unloaded_launch_count, observed.launch_count);
        }
    }
    assert_int_not_equal(launch_count, 0);
    assert_int_equal(failure_count, 0);
}

#define MOCKING_TEST(function) cmocka_unit_test_teardown(function, reset_mocks)

TEST_MAIN(MOCKING_TEST(test_unusable_gpu_is_error), MOCKING_TEST(test_absent_or_old_gpu_gives_cpu),
          cmocka_unit_test(test_thread_without_context_gains_none),
          cmocka_unit_test(test_contexts_share_cublaslt_handle), MOCKING_TEST(test_large_clusters_skipped_under_mps),
          cmocka_unit_test(test_prepare_loads_every_kernel))

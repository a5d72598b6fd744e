/* Contexts: options and environment variables. */
#include "api/expected_kernels.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static affine_status try_create_context(affine_context_options options)
{
    affine_context *context = NULL;
    const affine_status status = affine_context_create(&options, &context);
    assert_true((status == AFFINE_OK) == (context != NULL));
    affine_context_destroy(context);
    return status;
}

#define assert_options_error(status, substring, ...)                                                                   \
    assert_error(try_create_context((affine_context_options){__VA_ARGS__}), status, substring)

static affine_status run_small_layer(affine_context *context)
{
    affine_tensor x = test_create_tensor(context, AFFINE_F32, NULL, 2, 9),
                  weight = test_create_tensor(context, AFFINE_F32, NULL, 3, 9);
    affine_tensor y = test_create_tensor(context, AFFINE_F32, NULL, 2, 3);
    const affine_status status = affine_forward(context, &(affine_forward_args){.x = &x, .weight = &weight, .y = &y});
    test_free_tensors(context, &x, &weight, &y);
    return status;
}

static void test_default_device_is_gpu_if_available(void **state)
{
    affine_context *context;
    assert_ok(affine_context_create(NULL, &context));
    const bool has_gpu = try_create_context((affine_context_options){.device = AFFINE_DEVICE_CUDA}) == AFFINE_OK;
    assert_true(has_gpu || strstr(affine_last_error(), "CUDA"));
    assert_int_equal(affine_context_device(context), has_gpu ? AFFINE_DEVICE_CUDA : AFFINE_DEVICE_CPU);
    assert_string_equal(affine_context_last_kernel(context), "none");
    assert_ok(run_small_layer(context));
    assert_ok(affine_context_synchronize(context));
    affine_context_destroy(context);
}

static void test_reference_backend_selects_cpu(void **state)
{
    affine_context *context;
    assert_ok(affine_context_create(&(affine_context_options){.backend = AFFINE_BACKEND_REFERENCE}, &context));
    assert_int_equal(affine_context_device(context), AFFINE_DEVICE_CPU);
    assert_ok(run_small_layer(context));
    assert_string_equal(affine_context_last_kernel(context), "reference");
    affine_context_destroy(context);
}

static void test_context_invalid_options(void **state)
{
    const affine_status argument_error = AFFINE_ERROR_ARGUMENT;
    assert_options_error(argument_error, "device is 7", .device = (affine_device)7);
    assert_options_error(argument_error, "backend is -1", .backend = (affine_backend)-1);
    assert_options_error(argument_error, "device_index is -2", .device_index = -2);
    assert_options_error(argument_error, "threads is -1", .threads = -1);
    assert_options_error(argument_error, "threads is 100000", .threads = 100000);
    assert_options_error(argument_error, "cuBLAS backend requires a GPU", .device = AFFINE_DEVICE_CPU,
                         .backend = AFFINE_BACKEND_CUBLAS);
    assert_options_error(argument_error, "a stream requires a GPU", .backend = AFFINE_BACKEND_REFERENCE,
                         .stream = state);
    assert_options_error(argument_error, "no kernel is named \"fast\"; this build has", .kernel = "fast");
    assert_error(affine_context_create(NULL, NULL), argument_error, "context is NULL");
    if (test_device == AFFINE_DEVICE_CUDA)
        assert_options_error(AFFINE_ERROR_DEVICE, "device_index is 99", .device_index = 99);
}

static void test_forced_kernel_runs_or_is_unsupported(void **state)
{
    const char *name;
    for (size_t i = 0; (name = affine_context_kernel(test_context, i)); i++) {
        affine_context *context = test_create_context((affine_context_options){.kernel = name});
        const affine_status status = run_small_layer(context);
        assert_true(status == AFFINE_OK || status == AFFINE_ERROR_UNSUPPORTED);
        assert_string_equal(affine_context_last_kernel(context), status == AFFINE_OK ? name : "none");
        test_check_kernel_ran(name, &(test_gemm_case){.m = 2, .n = 3, .k = 9}, status == AFFINE_OK);
        affine_context_destroy(context);
    }
}

static void test_chain_kernel_name_selects_its_device(void **state)
{
    affine_context *context;
    const char *name = test_device == AFFINE_DEVICE_CPU ? "cpu.chain" : "cuda.chain";
    assert_ok(affine_context_create(&(affine_context_options){.kernel = name}, &context));
    assert_int_equal(affine_context_device(context), test_device);
    assert_ok(run_small_layer(context));
    affine_context_destroy(context);
}

static void test_kernel_variable_applies_to_its_device(void **state)
{
    setenv("AFFINE_KERNEL", "reference", 1);
    affine_context *context = test_create_context((affine_context_options){0});
    setenv("AFFINE_KERNEL", "refrence", 1);
    const affine_status misspelled_status = try_create_context((affine_context_options){0});
    unsetenv("AFFINE_KERNEL");
    assert_error(misspelled_status, AFFINE_ERROR_ARGUMENT, "AFFINE_KERNEL: no kernel is named \"refrence\"");
    assert_ok(run_small_layer(context));
    assert_int_equal(strcmp(affine_context_last_kernel(context), "reference") == 0, test_device == AFFINE_DEVICE_CPU);
    affine_context_destroy(context);
}

/* Runs a layer twice and stores its stderr output in `text`. */
static void capture_stderr_of_two_calls(affine_context *context, char *text, size_t size)
{
    FILE *log = tmpfile();
    assert_non_null(log);
    const int saved_stderr = dup(STDERR_FILENO);
    dup2(fileno(log), STDERR_FILENO);
    const affine_status first = run_small_layer(context), second = run_small_layer(context);
    dup2(saved_stderr, STDERR_FILENO);
    close(saved_stderr);
    assert_true(first == AFFINE_OK && second == AFFINE_OK);
    rewind(log);
    text[fread(text, 1, size - 1, log)] = 0;
    fclose(log);
}

static void test_log_prints_each_plan_once_if_enabled(void **state)
{
    char text[1024];
    setenv("AFFINE_LOG", "1", 1);
    affine_context *context = test_create_context((affine_context_options){0});
    unsetenv("AFFINE_LOG");
    capture_stderr_of_two_calls(context, text, sizeof text);
    assert_non_null(strstr(text, "2 x 9 -> 3 f32"));
    assert_non_null(strstr(text, affine_context_last_kernel(context)));
    assert_ptr_equal(strchr(text, '\n'), text + strlen(text) - 1);
    affine_context_destroy(context);
    capture_stderr_of_two_calls(test_context, text, sizeof text);
    assert_string_equal(text, "");
}

static void test_null_handles_rejected_or_ignored(void **state)
{
    affine_context_destroy(NULL);
    affine_linear_destroy(NULL);
    affine_chain_destroy(NULL);
    affine_trainer_destroy(NULL);
    affine_tensor_free(test_context, NULL);
    assert_error(affine_context_synchronize(NULL), AFFINE_ERROR_ARGUMENT, "context is NULL");
    assert_error(affine_forward(test_context, NULL), AFFINE_ERROR_ARGUMENT, "args is NULL");
    assert_error(affine_backward(NULL, NULL), AFFINE_ERROR_ARGUMENT, "context is NULL");
    assert_error(affine_linear_forward(test_context, NULL, NULL, NULL), AFFINE_ERROR_ARGUMENT, "layer is NULL");
    assert_error(affine_chain_forward(test_context, NULL, NULL, NULL), AFFINE_ERROR_ARGUMENT, "chain is NULL");
    assert_error(affine_trainer_step(test_context, NULL), AFFINE_ERROR_ARGUMENT, "trainer is NULL");
    assert_null(affine_linear_weight(NULL));
}

static void test_version_matches_header(void **state)
{
    char text[32];
    snprintf(text, sizeof text, "%d.%d.%d", AFFINE_VERSION_MAJOR, AFFINE_VERSION_MINOR, AFFINE_VERSION_PATCH);
    assert_string_equal(affine_version(), text);
}

TEST_MAIN(cmocka_unit_test(test_default_device_is_gpu_if_available),
          cmocka_unit_test(test_reference_backend_selects_cpu), cmocka_unit_test(test_context_invalid_options),
          cmocka_unit_test(test_forced_kernel_runs_or_is_unsupported),
          cmocka_unit_test(test_chain_kernel_name_selects_its_device),
          cmocka_unit_test(test_kernel_variable_applies_to_its_device),
          cmocka_unit_test(test_log_prints_each_plan_once_if_enabled),
          cmocka_unit_test(test_null_handles_rejected_or_ignored), cmocka_unit_test(test_version_matches_header))

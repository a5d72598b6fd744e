/* Packed weights, with a mock kernel on the real device. The kernel packs w as relu(w), and copies to y the packed
 * weight if it has one, or else w. */
#include "dispatch/capture.h"

#include <pthread.h>
#include <stdatomic.h>

enum { SIZE = 4, THREAD_COUNT = 4 };

static const double weight_values[SIZE] = {1, -2, 3, -4}, packed_values[SIZE] = {1, 0, 3, 0};
static atomic_int pack_count;
static size_t packed_weight_bytes;
static affine_tensor weight;
static affine_packed_weight_cache *cache;

static affine_status activate_row(affine_device_state *device, affine_activation activation, const void *source,
                                  const void *destination)
{
    return device->ops->activate(device, activation, (affine_matrix){(void *)source, AFFINE_F32, 1, SIZE, SIZE},
                                 (affine_matrix){(void *)destination, AFFINE_F32, 1, SIZE, SIZE});
}

static affine_status pack_mock(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    pack_count++;
    return activate_row(device, AFFINE_ACTIVATION_RELU, operands->w, operands->packed_w);
}

static affine_status plan_mock(affine_device_state *device, affine_plan *plan)
{
    plan->pack_weight = plan->problem.w_frozen ? pack_mock : NULL;
    plan->packed_weight_bytes = packed_weight_bytes;
    return AFFINE_OK;
}

static affine_status run_mock(affine_device_state *device, const affine_plan *plan, const affine_operands *operands)
{
    return activate_row(device, AFFINE_ACTIVATION_NONE, plan->pack_weight ? operands->packed_w : operands->w,
                        operands->y);
}

static const affine_kernel mock_kernel = {
    "mock", AFFINE_BACKEND_CUSTOM, ~0U, .variant_count = 1, .plan = plan_mock, .run = run_mock};

typedef struct {
    affine_context *context;
    affine_tensor y;
    int64_t rows; /* distinguishes plans */
    affine_status status;
} mock_call;

static mock_call create_call(affine_context *context)
{
    context->planner.forced_kernel = &mock_kernel;
    return (mock_call){context, test_create_tensor(context, AFFINE_F32, NULL, SIZE), 1, AFFINE_OK};
}

static affine_status run_call(mock_call *call)
{
    const affine_problem problem = {.m = call->rows, .n = 1, .k = SIZE, .groups = 1, .w_frozen = true};
    const affine_operands operands = {.w = weight.data, .y = call->y.data};
    const char *name;
    AFFINE_WITH_DEVICE_GUARD(call->context,
                             affine_planner_run(&call->context->planner, &problem, &operands, cache, &name));
}

static void check_and_destroy_call(mock_call *call, const double *expected)
{
    assert_values(call->context, &call->y, expected, 0);
    test_free_tensors(call->context, &call->y);
    affine_context_destroy(call->context);
}

static int create_weight(void **state)
{
    pack_count = 0;
    packed_weight_bytes = SIZE * sizeof(float);
    weight = test_create_tensor(test_context, AFFINE_F32, weight_values, SIZE);
    return affine_packed_weight_cache_create(weight.data, &cache) != AFFINE_OK;
}

static int destroy_weight(void **state)
{
    affine_packed_weight_cache_destroy(cache);
    test_free_tensors(test_context, &weight);
    return 0;
}

static void test_packing_runs_once_outside_capture(void **state)
{
    mock_call call = create_call(test_create_capturable_context((affine_context_options){0}));
    test_begin_capture();
    for (call.rows = 1; call.rows <= 3; call.rows++)
        assert_ok(run_call(&call));
    assert_int_equal(test_end_capture_and_launch(), test_device == AFFINE_DEVICE_CUDA ? 3 : 0);
    assert_int_equal(pack_count, 1);
    check_and_destroy_call(&call, packed_values);
}

static void *run_call_on_thread(void *argument)
{
    mock_call *call = argument;
    call->status = run_call(call);
    return NULL;
}

static void test_concurrent_contexts_share_one_copy(void **state)
{
    mock_call calls[THREAD_COUNT];
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++)
        calls[i] = create_call(test_create_context((affine_context_options){0}));
    for (int i = 0; i < THREAD_COUNT; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_call_on_thread, &calls[i]), 0);
    for (int i = 0; i < THREAD_COUNT; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    for (int i = 0; i < THREAD_COUNT; i++) {
        assert_ok(calls[i].status);
        check_and_destroy_call(&calls[i], packed_values);
    }
    assert_int_equal(pack_count, 1);
}

static void test_allocation_failure_runs_unfrozen(void **state)
{
    mock_call call = create_call(test_create_context((affine_context_options){0}));
    packed_weight_bytes = AFFINE_MAX_BYTES;
    assert_ok(run_call(&call));
    packed_weight_bytes = SIZE * sizeof(float);
    call.rows = 2;
    assert_ok(run_call(&call));
    assert_int_equal(pack_count, 0);
    check_and_destroy_call(&call, weight_values);
}

TEST_MAIN(cmocka_unit_test_setup_teardown(test_packing_runs_once_outside_capture, create_weight, destroy_weight),
          cmocka_unit_test_setup_teardown(test_concurrent_contexts_share_one_copy, create_weight, destroy_weight),
          cmocka_unit_test_setup_teardown(test_allocation_failure_runs_unfrozen, create_weight, destroy_weight))

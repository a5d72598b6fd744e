/* Multiple threads, each with its own context, on shared layers. Most effective under ThreadSanitizer. */
#include "support/network.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { THREAD_COUNT = 6, ROWS = 96, IN = 256, OUT = 10 };

typedef struct {
    const test_network *network;
    const affine_tensor *x;
    int index;
    float y[ROWS * OUT];
    affine_status status;
} worker;

static affine_status run_network(worker *self, affine_context *context, const affine_tensor *y)
{
    for (int iteration = 0; iteration < 3; iteration++)
        AFFINE_TRY(affine_chain_forward(context, self->network->chain, self->x, y));
    AFFINE_TRY(affine_tensor_read(context, y, self->y, AFFINE_F32, ROWS * OUT));
    /* Each thread causes an error whose message has its index. Other threads must not overwrite that message. */
    char substring[32];
    snprintf(substring, sizeof substring, "count is %d ", self->index);
    const affine_status read_status = affine_tensor_read(context, y, self->y, AFFINE_F32, self->index);
    AFFINE_TRY(affine_linear_forward(context, self->network->layers[2], self->x, y));
    return read_status == AFFINE_ERROR_SHAPE && strstr(affine_last_error(), substring) ? AFFINE_OK
                                                                                       : AFFINE_ERROR_ARGUMENT;
}

static void *run_worker(void *argument)
{
    worker *self = argument;
    affine_context *context = NULL;
    affine_tensor y = {0};
    self->status = affine_context_create(
        &(affine_context_options){.device = test_device, .threads = 1 + self->index % 3}, &context);
    if (self->status == AFFINE_OK)
        self->status = affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(ROWS, OUT), &y);
    if (self->status == AFFINE_OK)
        self->status = run_network(self, context, &y);
    if (self->status != AFFINE_OK)
        fprintf(stderr, "thread %d: %s\n", self->index, affine_last_error());
    affine_tensor_free(context, &y);
    affine_context_destroy(context);
    return NULL;
}

static void test_threads_match_serial_with_thread_local_errors(void **state)
{
    test_network network = test_network_create(
        test_context, &(test_network_config){3, {IN, 200, IN, OUT}, .hidden_activation = AFFINE_ACTIVATION_GELU});
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, NULL, ROWS, IN);
    static worker workers[THREAD_COUNT + 1];
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i <= THREAD_COUNT; i++)
        workers[i] = (worker){.network = &network, .x = &x, .index = i};
    for (int i = 0; i < THREAD_COUNT; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, run_worker, &workers[i]), 0);
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], NULL);
    run_worker(&workers[THREAD_COUNT]);
    for (int i = 0; i <= THREAD_COUNT; i++) {
        assert_int_equal(workers[i].status, AFFINE_OK);
        assert_memory_equal(workers[i].y, workers[THREAD_COUNT].y, sizeof workers[i].y);
    }
    affine_tensor_free(test_context, &x);
    test_network_destroy(&network);
}

TEST_MAIN(cmocka_unit_test(test_threads_match_serial_with_thread_local_errors))

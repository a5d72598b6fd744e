/* What every call promises its caller: it fits in a 32 KiB stack, and on ordinary input it raises no invalid, overflow
 * or divide-by-zero exception. */
#include "isas.h"

#include <affine/train.h>

#include <fenv.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#include <unistd.h>

enum { STACK_LIMIT_BYTES = 32 << 10, STACK_BYTES = 1 << 20, STACK_FILL = 0xA5 };

static char checkpoint_path[64], tuning_path[64];

/* Fills the workspace with values that are signalling NaNs as f32 and huge as f64, then makes the call. */
#define CHECK_CALL(context, call)                                                                                      \
    do {                                                                                                               \
        poison_workspace(context);                                                                                     \
        feclearexcept(FE_ALL_EXCEPT);                                                                                  \
        assert_ok(call);                                                                                               \
        if (fetestexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO))                                                     \
            test_fail("%s raised exceptions 0x%x", #call, (unsigned)fetestexcept(FE_ALL_EXCEPT));                      \
    } while (0)

static void poison_workspace(affine_context *context)
{
    const affine_workspace *workspace = &context->device->workspace;
    for (size_t i = 0; i < workspace->size / sizeof(uint32_t); i++)
        ((uint32_t *)workspace->memory)[i] = i % 2 ? 0x7FF00001 : 0x7F800001;
}

/* Has zeros, and values for which the activations saturate. */
static affine_tensor create_input(affine_context *context, affine_dtype dtype, int64_t rows, int64_t columns)
{
    affine_tensor tensor;
    double *values = test_allocate_array((size_t)(rows * columns), sizeof *values);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = i == 1 ? -2000 : (double)(i % 7 - 3) / 64;
    assert_ok(affine_tensor_alloc(context, dtype, AFFINE_SHAPE(rows, columns), &tensor));
    CHECK_CALL(context, affine_tensor_write(context, &tensor, values, AFFINE_F64, rows * columns));
    CHECK_CALL(context, affine_tensor_read(context, &tensor, values, AFFINE_F64, rows * columns));
    free(values);
    return tensor;
}

static void train_chain(affine_context *context, const affine_chain *chain, const affine_tensor *x,
                        const affine_tensor *y, affine_optimizer optimizer)
{
    affine_tensor classes;
    affine_trainer *trainer;
    const affine_trainer_options options = {.optimizer = optimizer, .learning_rate = 1e-6};
    assert_ok(affine_tensor_alloc(context, AFFINE_F32, 1, y->shape, &classes));
    CHECK_CALL(context, affine_trainer_create(context, chain, &options, &trainer));
    CHECK_CALL(context, affine_trainer_forward(context, trainer, x, y));
    CHECK_CALL(context, affine_loss(context, &(affine_loss_args){AFFINE_LOSS_CROSS_ENTROPY, y, &classes, .grad_y = y}));
    CHECK_CALL(context, affine_trainer_backward(context, trainer, y, NULL));
    CHECK_CALL(context, affine_trainer_step(context, trainer));
    affine_trainer_destroy(trainer);
    test_free_tensors(context, &classes);
}

static void run_layers(affine_context *context, affine_linear_options options, int64_t rows)
{
    affine_linear *layers[2];
    affine_chain *chain;
    affine_tensor x = create_input(context, options.dtype, rows, options.in_features),
                  y = create_input(context, options.dtype, rows, options.out_features);
    CHECK_CALL(context, affine_activate(context, options.activation, &y, &y));
    CHECK_CALL(context, affine_linear_create(context, &options, &layers[0]));
    options = (affine_linear_options){options.out_features, options.out_features, .dtype = options.dtype};
    CHECK_CALL(context, affine_linear_create(context, &options, &layers[1]));
    for (int repeat = 0; repeat < 2; repeat++) /* The first call allocates the workspace. */
        CHECK_CALL(context, affine_linear_forward(context, layers[0], &x, &y));
    CHECK_CALL(context, affine_chain_create(context, 2, layers, &chain));
    CHECK_CALL(context, affine_chain_forward(context, chain, &x, &y));
    train_chain(context, chain, &x, &y, rows % 2 ? AFFINE_OPTIMIZER_ADAMW : AFFINE_OPTIMIZER_SGD);
    affine_chain_destroy(chain);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
    test_free_tensors(context, &x, &y);
}

static void save_load_and_tune(affine_context *context, affine_dtype dtype)
{
    const affine_linear_options options = {.in_features = 70, .out_features = 67, .no_bias = true, .dtype = dtype};
    affine_tensor x = create_input(context, dtype, 1, 70), y = create_input(context, dtype, 1, 67);
    affine_linear *layer, *loaded;
    affine_checkpoint *checkpoint;
    assert_ok(affine_linear_create(context, &options, &layer));
    CHECK_CALL(context, affine_checkpoint_save(context, checkpoint_path, 1, (const char *[]){"fc"}, &layer));
    CHECK_CALL(context, affine_checkpoint_open(checkpoint_path, &checkpoint));
    CHECK_CALL(context,
               affine_linear_load(context, checkpoint, "fc", &(affine_load_options){.transposed = true}, &loaded));
    CHECK_CALL(context, affine_checkpoint_save(context, checkpoint_path, 1, (const char *[]){"fc"}, &loaded));
    CHECK_CALL(context, affine_linear_forward(context, layer, &x, &y));
    CHECK_CALL(context, affine_context_tune(context, NULL));
    affine_checkpoint_close(checkpoint);
    affine_linear_destroy(loaded);
    affine_linear_destroy(layer);
    test_free_tensors(context, &x, &y);
    assert_int_equal(unlink(checkpoint_path), 0);
}

static affine_context_options context_options;

static void make_all_calls(void)
{
    static const struct {
        int64_t rows, in_features, out_features;
    } shapes[] = {{1, 2, 1}, {3, 130, 21}, {100, 70, 3}, {50, 9, 37}, {1, 9000, 3}};
    affine_context *context = test_create_context(context_options);
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++)
        save_load_and_tune(context, dtype);
    for (size_t i = 0; i < AFFINE_COUNT(shapes) * 4 * (AFFINE_ACTIVATION_SILU + 1); i++) {
        const size_t shape = i % AFFINE_COUNT(shapes);
        const affine_linear_options options = {shapes[shape].in_features, shapes[shape].out_features,
                                               .dtype = (affine_dtype)(i % 4),
                                               .activation = (affine_activation)(i % (AFFINE_ACTIVATION_SILU + 1)),
                                               .gated = i % 3 == 0 && i % 4 != AFFINE_F16};
        run_layers(context, options, shapes[shape].rows);
    }
    affine_context_destroy(context);
}

/* Makes the calls on one thread, whose exception flags are the caller's, and on a stack whose use can be measured. */
static void check_all_calls(affine_context_options options)
{
    snprintf(checkpoint_path, sizeof checkpoint_path, "host-limits-%d.safetensors", (int)getpid());
    snprintf(tuning_path, sizeof tuning_path, "host-limits-%d.json", (int)getpid());
    context_options = options;
    context_options.threads = 1;
    context_options.tuning_file = tuning_path;
#if defined(__SANITIZE_ADDRESS__) || !defined(__OPTIMIZE__) /* Such builds have much larger frames. */
    make_all_calls();
#else
    static _Alignas(16) unsigned char stack[STACK_BYTES];
    ucontext_t caller, callee;
    memset(stack, STACK_FILL, sizeof stack);
    assert_int_equal(getcontext(&callee), 0);
    callee.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
    callee.uc_link = &caller;
    makecontext(&callee, make_all_calls, 0);
    assert_int_equal(swapcontext(&caller, &callee), 0);
    size_t unused_bytes = 0;
    while (stack[unused_bytes] == STACK_FILL)
        unused_bytes++;
    print_message("%zu bytes of stack\n", sizeof stack - unused_bytes);
    assert_in_range(sizeof stack - unused_bytes, 1, STACK_LIMIT_BYTES);
#endif
    unlink(tuning_path);
}

static void test_forced_kernel(void **state)
{
    check_all_calls((affine_context_options){.kernel = test_isa->kernel.name});
}

static void test_default_kernels(void **state)
{
    check_all_calls((affine_context_options){0});
}

static void test_reference_backend(void **state)
{
    check_all_calls((affine_context_options){.backend = AFFINE_BACKEND_REFERENCE});
}

int main(int argc, char **argv)
{
    const struct CMUnitTest isa_tests[] = {cmocka_unit_test(test_forced_kernel)};
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_default_kernels),
                                       cmocka_unit_test(test_reference_backend)};
    test_initialize(argc, argv);
    return test_run_for_each_isa(isa_tests, AFFINE_COUNT(isa_tests)) + cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

/* The skinny kernels, on cases that the random problems of test_kernels rarely reach. */
#include "cuda/gemm_kernels.h"

#define FOR_SKINNY_KERNELS(test) FOR_KERNEL(skinny, test), FOR_KERNEL(skinny_mma, test)

/* Long enough for every stage of each warp's pipeline to be refilled, with a partial last K tile. */
static void test_skinny_pipeline_wraps_at_every_alignment(void **state)
{
    const affine_kernel *kernel = get_skinny_kernel(state);
    for (int misalignment = 0; misalignment < 8; misalignment++) {
        const test_gemm_case gemm_case = {.m = 1 + 2 * misalignment,
                                          .n = 17,
                                          .k = 4616 + misalignment,
                                          .dtype = AFFINE_BF16,
                                          .f32_output = true,
                                          .gated = misalignment % 2,
                                          .frozen = misalignment / 2 % 2,
                                          .misalignment = {[AFFINE_X] = misalignment, [AFFINE_W] = misalignment / 2},
                                          .integer_inputs = true};
        assert_true(test_run_gemm_case(test_context, kernel, 1, &gemm_case));
    }
}

/* On a GPU with many SMs, the default has as many splits, which go through global memory. */
static void test_skinny_split_k_few_outputs(void **state)
{
    const affine_kernel *kernel = get_skinny_kernel(state);
    for (int64_t m = 1; m <= 20; m += 19) {
        const test_gemm_case gemm_case = {.m = m,
                                          .n = 10,
                                          .k = 49152,
                                          .dtype = AFFINE_F16,
                                          .f32_output = true,
                                          .bias = true,
                                          .residual = true,
                                          .in_place = true,
                                          .frozen = m == 1,
                                          .integer_inputs = true};
        assert_true(test_run_gemm_case(test_context, kernel, 0, &gemm_case));
    }
}

/* With PDL a kernel starts before its predecessor ends. Each call here reads the output of the one before it: as x, and
 * then as the weight, which only a frozen layer may load early. The layers are permutations, so results are exact. */
static void test_skinny_waits_for_previous_kernel(void **state)
{
    enum { SIZE = 64, LAYER_CALLS = 9 };
    static double rotation[SIZE][SIZE], expected[SIZE][SIZE];
    affine_context *context = test_create_context((affine_context_options){.kernel = get_skinny_kernel(state)->name});
    for (int i = 0; i < SIZE; i++)
        rotation[i][(i + 1) % SIZE] = 1;
    affine_linear *layer;
    assert_ok(affine_linear_create(context, &(affine_linear_options){SIZE, SIZE, .no_bias = true, .dtype = AFFINE_F16},
                                   &layer));
    test_write_tensor(context, affine_linear_weight(layer), *rotation);
    assert_ok(affine_linear_freeze(context, layer));
    affine_tensor first = test_create_tensor(context, AFFINE_F16, *rotation, SIZE, SIZE),
                  second = test_create_tensor(context, AFFINE_F16, NULL, SIZE, SIZE);

    /* With R the rotation, each call multiplies by R^T = R^-1, which gives R^(1 - LAYER_CALLS) in `second`. */
    for (int i = 0; i < LAYER_CALLS; i++)
        assert_ok(affine_linear_forward(context, layer, i % 2 ? &second : &first, i % 2 ? &first : &second));
    assert_ok(affine_forward(context,
                             &(affine_forward_args){.x = affine_linear_weight(layer), .weight = &second, .y = &first}));
    for (int i = 0; i < SIZE; i++)
        expected[i][(i + LAYER_CALLS) % SIZE] = 1;
    assert_values(context, &first, *expected, 0);

    test_free_tensors(context, &first, &second);
    affine_linear_destroy(layer);
    affine_context_destroy(context);
}

TEST_MAIN(FOR_SKINNY_KERNELS(test_skinny_pipeline_wraps_at_every_alignment),
          FOR_SKINNY_KERNELS(test_skinny_split_k_few_outputs),
          FOR_SKINNY_KERNELS(test_skinny_waits_for_previous_kernel))

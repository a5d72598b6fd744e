/* What warm calls do on the GPU, as counted by a simulator that appends a line of JSON to the file named by
 * GPUSIM_PROFILE_JSON for each launch, allocation and wait. Without one, these tests are skipped. */
#include "support/network.h"

#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *path;

/* Asserts that a warm call is exactly one launch, and returns its profile record. */
static json_t *profile_single_launch(const test_network_config *design, int64_t rows, const char *kernel)
{
    test_network network = test_network_create(test_context, design);
    affine_tensor x = test_create_tensor(test_context, design->dtype, NULL, rows, design->widths[0]);
    affine_tensor y = test_create_tensor(test_context, design->dtype, NULL, rows, design->widths[design->layer_count]);
    FILE *records = NULL;
    for (int warm = 0; warm < 2; warm++) {
        if (warm)
            assert_true((records = fopen(path, "r")) && fseek(records, 0, SEEK_END) == 0);
        assert_ok(affine_chain_forward(test_context, network.chain, &x, &y));
        assert_ok(affine_context_synchronize(test_context));
    }
    assert_string_equal(affine_context_last_kernel(test_context), kernel);
    json_t *launch = json_loadf(records, JSON_DISABLE_EOF_CHECK, NULL), *wait = json_loadf(records, 0, NULL);
    assert_true(launch && wait);
    assert_string_equal(json_string_value(json_object_get(launch, "type")), "launch");
    assert_string_equal(json_string_value(json_object_get(wait, "type")), "sync");
    json_decref(wait);
    fclose(records);
    test_free_tensors(test_context, &x, &y);
    test_network_destroy(&network);
    return launch;
}

static double get_counter(const json_t *launch, const char *name)
{
    assert_true(json_is_number(json_object_get(launch, name)));
    return json_number_value(json_object_get(launch, name));
}

static void assert_traffic(const json_t *launch, double minimum_bytes)
{
    assert_near(32 * (get_counter(launch, "global_read_sectors") + get_counter(launch, "global_write_sectors")) /
                    minimum_bytes,
                1, 0.05);
    assert_near(get_counter(launch, "local_bytes"), 0, 0);
}

static void test_skinny_small_n_full_waves_minimum_traffic(void **state)
{
    for (affine_dtype dtype = AFFINE_F32; dtype <= AFFINE_F64; dtype++) {
        json_t *launch =
            profile_single_launch(&(test_network_config){1, {196608, 10}, .dtype = dtype}, 1, "cuda.skinny");
        const json_int_t blocks = json_integer_value(json_array_get(json_object_get(launch, "grid"), 0));
        assert_true(blocks > 0 && blocks % test_context->device->properties.processor_count == 0);
        assert_traffic(launch, (double)affine_get_size_bytes(dtype, 11 * 196608));
        assert_near(get_counter(launch, "global_read_bytes") / get_counter(launch, "global_read_requests"), 32 * 16,
                    0.06 * 32 * 16);
        json_decref(launch);
    }
}

static void test_skinny_mma_full_sector_efficiency(void **state)
{
    json_t *launch = profile_single_launch(
        &(test_network_config){1, {768, 768}, .dtype = AFFINE_BF16, .last_activation = AFFINE_ACTIVATION_GELU}, 16,
        "cuda.skinny_mma");
    assert_near(get_counter(launch, "sector_efficiency"), 1, 0.01);
    json_decref(launch);
}

static void test_chain_minimum_traffic(void **state)
{
    const int64_t rows = 16384 * test_context->device->properties.processor_count;
    if (rows > 1 << 17)
        skip();
    json_t *launch = profile_single_launch(
        &(test_network_config){4, {64, 64, 64, 64, 64}, AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_RELU}, rows,
        "cuda.chain");
    assert_traffic(launch, (double)affine_get_size_bytes(AFFINE_F16, 2 * rows * 64));
    assert_near(get_counter(launch, "bank_conflict_ratio"), 1, 0);
    json_decref(launch);
}

/* Asserts that the next record is the launch of a kernel whose name contains `name`, and returns it. */
static json_t *read_launch(FILE *records, const char *name)
{
    json_t *launch = json_loadf(records, JSON_DISABLE_EOF_CHECK, NULL);
    assert_non_null(launch);
    assert_string_equal(json_string_value(json_object_get(launch, "type")), "launch");
    assert_non_null(strstr(json_string_value(json_object_get(launch, "kernel")), name));
    return launch;
}

static void test_training_step_is_four_launches(void **state)
{
    enum { ROWS = 1024, WIDTH = 64 };
    test_network network = test_network_create(
        test_context,
        &(test_network_config){
            4, {WIDTH, WIDTH, WIDTH, WIDTH, WIDTH}, AFFINE_F16, .hidden_activation = AFFINE_ACTIVATION_RELU});
    affine_tensor x = test_create_tensor(test_context, AFFINE_F16, NULL, ROWS, WIDTH),
                  y = test_create_tensor(test_context, AFFINE_F16, NULL, ROWS, WIDTH),
                  loss = test_create_tensor(test_context, AFFINE_F32, NULL, 1);
    affine_trainer *trainer;
    assert_ok(affine_trainer_create(test_context, network.chain, NULL, &trainer));
    FILE *records = NULL;
    for (int warm = 0; warm < 2; warm++) {
        if (warm)
            assert_true((records = fopen(path, "r")) && fseek(records, 0, SEEK_END) == 0);
        assert_ok(affine_trainer_forward(test_context, trainer, &x, &y));
        assert_ok(affine_loss(test_context, &(affine_loss_args){AFFINE_LOSS_MSE, &y, &x, &loss, .grad_y = &y}));
        assert_ok(affine_trainer_backward(test_context, trainer, &y, NULL));
        assert_ok(affine_trainer_step(test_context, trainer));
        assert_ok(affine_context_synchronize(test_context));
    }
    static const char *const kernels[] = {"forward_kernel", "loss_kernel", "backward_kernel", "step_kernel"};
    for (size_t i = 0; i < AFFINE_COUNT(kernels); i++) {
        json_t *launch = read_launch(records, kernels[i]);
        assert_near(get_counter(launch, "bank_conflict_ratio"), 1, 0.01);
        json_decref(launch);
    }
    json_t *wait = json_loadf(records, 0, NULL);
    assert_string_equal(json_string_value(json_object_get(wait, "type")), "sync");
    json_decref(wait);
    fclose(records);
    affine_trainer_destroy(trainer);
    test_free_tensors(test_context, &x, &y, &loss);
    test_network_destroy(&network);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_skinny_small_n_full_waves_minimum_traffic),
                                       cmocka_unit_test(test_skinny_mma_full_sector_efficiency),
                                       cmocka_unit_test(test_chain_minimum_traffic),
                                       cmocka_unit_test(test_training_step_is_four_launches)};
    if (!(path = getenv("GPUSIM_PROFILE_JSON")))
        return 77;
    test_initialize(argc, argv);
    return cmocka_run_group_tests(tests, NULL, NULL) != 0;
}

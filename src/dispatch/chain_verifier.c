/* The first-use check of a fused chain kernel: every pass of a two-layer chain with a hidden ReLU. The inputs are -1, 0
 * and 1, so every sum and every hidden value is exact, and the outputs must match bit for bit. */
#include "core/random.h"
#include "dispatch/verifier.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Several blocks, and partial tiles in every dimension. */
enum { ROW_COUNT = 300, IN_FEATURES = 24, HIDDEN_FEATURES = 40, OUT_FEATURES = 16 };

/* The inputs, then the outputs. The device does not store GRAD_HIDDEN. */
enum {
    X,
    WEIGHT_0,
    BIAS_0,
    WEIGHT_1,
    BIAS_1,
    GRAD_Y,
    GRAD_HIDDEN,
    HIDDEN,
    Y,
    INFERENCE_Y,
    GRAD_X,
    GRAD_WEIGHT_0,
    GRAD_BIAS_0,
    GRAD_WEIGHT_1,
    GRAD_BIAS_1,
    MATRIX_COUNT
};

static const struct {
    const char *name;
    int rows, columns;
} shapes[MATRIX_COUNT] = {
    [X] = {"x", ROW_COUNT, IN_FEATURES},
    [WEIGHT_0] = {"weight 0", HIDDEN_FEATURES, IN_FEATURES},
    [BIAS_0] = {"bias 0", 1, HIDDEN_FEATURES},
    [WEIGHT_1] = {"weight 1", OUT_FEATURES, HIDDEN_FEATURES},
    [BIAS_1] = {"bias 1", 1, OUT_FEATURES},
    [GRAD_Y] = {"grad_y", ROW_COUNT, OUT_FEATURES},
    [GRAD_HIDDEN] = {"hidden gradient", ROW_COUNT, HIDDEN_FEATURES},
    [HIDDEN] = {"hidden activation", ROW_COUNT, HIDDEN_FEATURES},
    [Y] = {"training y", ROW_COUNT, OUT_FEATURES},
    [INFERENCE_Y] = {"y", ROW_COUNT, OUT_FEATURES},
    [GRAD_X] = {"grad_x", ROW_COUNT, IN_FEATURES},
    [GRAD_WEIGHT_0] = {"grad_weight 0", HIDDEN_FEATURES, IN_FEATURES},
    [GRAD_BIAS_0] = {"grad_bias 0", 1, HIDDEN_FEATURES},
    [GRAD_WEIGHT_1] = {"grad_weight 1", OUT_FEATURES, HIDDEN_FEATURES},
    [GRAD_BIAS_1] = {"grad_bias 1", 1, OUT_FEATURES},
};

/* Each matrix has a slot of this many floats, in the expected values and in the image of device memory. */
enum { SLOT_LENGTH = (ROW_COUNT * HIDDEN_FEATURES + 63) / 64 * 64 };

typedef struct {
    affine_device_state *device;
    affine_dtype dtype;
    affine_workspace *block;
    float expected[MATRIX_COUNT][SLOT_LENGTH], image[MATRIX_COUNT][SLOT_LENGTH];
} chain_check;

static int count_elements(int index)
{
    return shapes[index].rows * shapes[index].columns;
}

static affine_dtype get_dtype(const chain_check *check, int index)
{
    return index >= GRAD_WEIGHT_0 ? AFFINE_F32 : check->dtype;
}

static void compute_forward(chain_check *check, int x, int weight, int bias, int y)
{
    const int k = shapes[x].columns, n = shapes[y].columns;
    for (int i = 0; i < count_elements(y); i++) {
        const float *x_row = check->expected[x] + i / n * k, *weight_row = check->expected[weight] + i % n * k;
        float sum = check->expected[bias][i % n];
        for (int l = 0; l < k; l++)
            sum += x_row[l] * weight_row[l];
        check->expected[y][i] = y == HIDDEN ? fmaxf(sum, 0) : sum;
    }
}

/* A hidden input's gradient includes the derivative of the ReLU before it. */
static void compute_backward(chain_check *check, int x, int weight, int grad_z, int grad_x, int grad_weight)
{
    const int k = shapes[x].columns, n = shapes[grad_z].columns, grad_bias = grad_weight + 1;
    float(*values)[SLOT_LENGTH] = check->expected;
    for (int i = 0; i < count_elements(grad_z); i++) {
        const int row_start = i / n * k, weight_start = i % n * k;
        const float gradient = values[grad_z][i];
        values[grad_bias][i % n] += gradient;
        for (int l = 0; l < k; l++) {
            const float input = values[x][row_start + l];
            values[grad_weight][weight_start + l] += gradient * input;
            values[grad_x][row_start + l] +=
                x == HIDDEN && input <= 0 ? 0 : gradient * values[weight][weight_start + l];
        }
    }
}

static void prepare_values(chain_check *check)
{
    memset(check->image, 0xFF, sizeof check->image); /* NaN in every dtype */
    for (int index = X; index <= GRAD_Y; index++) {
        for (int i = 0; i < count_elements(index); i++) {
            check->expected[index][i] = (float)(affine_random((uint64_t)index, (uint64_t)i) % 3) - 1;
            affine_store(check->image[index], check->dtype, i, check->expected[index][i]);
        }
    }
    compute_forward(check, X, WEIGHT_0, BIAS_0, HIDDEN);
    compute_forward(check, HIDDEN, WEIGHT_1, BIAS_1, Y);
    memcpy(check->expected[INFERENCE_Y], check->expected[Y], sizeof check->expected[Y]);
    compute_backward(check, HIDDEN, WEIGHT_1, GRAD_Y, GRAD_HIDDEN, GRAD_WEIGHT_1);
    compute_backward(check, X, WEIGHT_0, GRAD_HIDDEN, GRAD_X, GRAD_WEIGHT_0);
}

static affine_matrix get_device_matrix(const chain_check *check, int index)
{
    return (affine_matrix){(float *)check->block->memory + index * SLOT_LENGTH, get_dtype(check, index),
                           shapes[index].rows, shapes[index].columns, shapes[index].columns};
}

static affine_linear make_layer(const chain_check *check, int weight, affine_activation activation)
{
    return (affine_linear){.in_features = shapes[weight].columns,
                           .out_features = shapes[weight].rows,
                           .dtype = check->dtype,
                           .activation = activation,
                           .has_bias = true,
                           .weight.dense.data = get_device_matrix(check, weight).data,
                           .bias = {.data = get_device_matrix(check, weight + 1).data, .dtype = check->dtype}};
}

/* Back to back, so that each launch overlaps the one before it. */
static affine_status run_passes(const chain_check *check)
{
    const affine_linear first = make_layer(check, WEIGHT_0, AFFINE_ACTIVATION_RELU),
                        last = make_layer(check, WEIGHT_1, AFFINE_ACTIVATION_NONE);
    const affine_linear *const layers[] = {&first, &last};
    const affine_matrix x = get_device_matrix(check, X);
    const affine_training_buffers buffers[] = {
        {.x = x,
         .grad_weight = get_device_matrix(check, GRAD_WEIGHT_0),
         .grad_bias = get_device_matrix(check, GRAD_BIAS_0)},
        {.x = get_device_matrix(check, HIDDEN),
         .grad_weight = get_device_matrix(check, GRAD_WEIGHT_1),
         .grad_bias = get_device_matrix(check, GRAD_BIAS_1)},
    };
    const affine_chain_params passes[] = {
        {AFFINE_CHAIN_INFERENCE, layers, 2, x, .y = get_device_matrix(check, INFERENCE_Y)},
        {AFFINE_CHAIN_TRAINING_FORWARD, layers, 2, x, get_device_matrix(check, Y), .buffers = buffers},
        {AFFINE_CHAIN_BACKWARD, layers, 2, x, get_device_matrix(check, GRAD_Y), buffers,
         .grad_x = get_device_matrix(check, GRAD_X)},
    };
    for (size_t i = 0; i < AFFINE_COUNT(passes); i++)
        AFFINE_TRY(check->device->ops->chain->run(check->device, &passes[i]));
    return AFFINE_OK;
}

static affine_status compare_outputs(const chain_check *check)
{
    for (int index = HIDDEN; index < MATRIX_COUNT; index++) {
        const affine_dtype dtype = get_dtype(check, index);
        for (int i = 0; i < count_elements(index); i++) {
            float rounded;
            affine_store(&rounded, dtype, 0, check->expected[index][i]);
            const double expected = affine_load(&rounded, dtype, 0),
                         actual = affine_load(check->image[index], dtype, i);
            if (actual != expected)
                return AFFINE_FAIL(AFFINE_ERROR_DEVICE, "%s[%d][%d] is %g, expected %g", shapes[index].name,
                                   i / shapes[index].columns, i % shapes[index].columns, actual, expected);
        }
    }
    return AFFINE_OK;
}

static affine_status run_check(void *argument)
{
    chain_check *check = argument;
    AFFINE_TRY(affine_workspace_reserve_exact(check->device, check->block, sizeof check->image));
    AFFINE_TRY(affine_copy_bytes(check->device, check->block->memory, check->image, sizeof check->image));
    AFFINE_TRY(run_passes(check));
    AFFINE_TRY(affine_copy_bytes(check->device, check->image, check->block->memory, sizeof check->image));
    return compare_outputs(check);
}

static affine_status check_chain_kernel(affine_device_state *device, const affine_verification *verification,
                                        affine_verifier_memory *memory, affine_verification_failure *failure)
{
    chain_check *check = calloc(1, sizeof *check);
    if (!check)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for verifying a kernel");
    check->device = device;
    check->dtype = *(const affine_dtype *)verification->argument;
    check->block = &memory->block;
    prepare_values(check);
    const affine_status status = affine_run_isolated(device, run_check, check);
    free(check);
    if (status == AFFINE_OK || status == AFFINE_ERROR_MEMORY)
        return status;
    snprintf(failure->text, sizeof failure->text, "on a two-layer chain: %.400s", affine_last_error());
    return AFFINE_OK;
}

affine_status affine_verify_chain_kernel(affine_device_state *device, affine_dtype dtype, bool log,
                                         affine_verifier_memory **memory)
{
    const affine_chain_kernel *kernel = device->ops->chain;
    const affine_verification verification = {kernel, kernel->name, kernel->verified_compute_capability,
                                              check_chain_kernel, .argument = &dtype};
    return affine_verify_once(device, &verification, log, memory);
}

/* Runs the feed-forward example on small models with the keys and layouts of BERT and GPT-2. */
#include "checkpoint/files.h"

#include <math.h>
#include <sys/wait.h>

enum { WIDTH = 6, HIDDEN = 10 };

/* Runs the example on the working directory, and returns its exit status. */
static int run_example(char output[512])
{
    /* NOLINTNEXTLINE(cert-env33-c): the command is a constant. */
    FILE *pipe = popen("'" EXAMPLE_PATH "' . 2>&1", "r");
    assert_non_null(pipe);
    output[fread(output, 1, 511, pipe)] = '\0';
    const int status = pclose(pipe);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void compute_linear(const tensor_spec *weight, const tensor_spec *bias, bool transposed, const double *x,
                           double *y)
{
    const int64_t out_features = bias->shape[0], in_features = weight->shape[!transposed];
    for (int64_t i = 0; i < out_features; i++) {
        y[i] = get_stored_value(bias, i);
        for (int64_t j = 0; j < in_features; j++)
            y[i] += x[j] * get_stored_value(weight, transposed ? j * out_features + i : i * in_features + j);
    }
}

static void check_block(const tensor_spec *block, bool is_gpt2)
{
    char output[512];
    write_tensors("model.safetensors", block);
    assert_int_equal(run_example(output), 0);
    assert_non_null(strstr(output, test_device == AFFINE_DEVICE_CUDA ? "on the GPU" : "Linear(6, 10)"));
    char *next = output;
    for (int token = 0; token < 3; token++) {
        double x[HIDDEN] = {0}, hidden[HIDDEN] = {0}, y[HIDDEN] = {0};
        for (int i = 0; i < WIDTH; i++)
            x[i] = ((token * WIDTH + i) % 17 - 8) / 8.0;
        compute_linear(&block[0], &block[1], is_gpt2, x, hidden);
        for (double *h = hidden; h < hidden + HIDDEN; h++)
            *h *= (1 + (is_gpt2 ? tanh(sqrt(2 / M_PI) * (*h + 0.044715 * pow(*h, 3))) : erf(*h * M_SQRT1_2))) / 2;
        compute_linear(&block[2], &block[3], is_gpt2, hidden, y);
        next = strstr(next, "token ");
        if (!next)
            test_fail("token %d is missing from:\n%s", token, output);
        next += strlen("token 0:");
        for (int i = 0; i < 4; i++)
            assert_near(strtod(next, &next), y[i], 1e-5); /* It prints five decimals. */
    }
}

static void test_example_runs_bert_block(void **state)
{
    check_block((const tensor_spec[]){{"encoder.layer.0.intermediate.dense.weight", AFFINE_F32, 2, {HIDDEN, WIDTH}, 1},
                                      {"encoder.layer.0.intermediate.dense.bias", AFFINE_F32, 1, {HIDDEN}, 2},
                                      {"encoder.layer.0.output.dense.weight", AFFINE_F32, 2, {WIDTH, HIDDEN}, 3},
                                      {"encoder.layer.0.output.dense.bias", AFFINE_F32, 1, {WIDTH}, 4},
                                      {0}},
                false);
}

static void test_example_runs_gpt2_block(void **state)
{
    check_block((const tensor_spec[]){{"h.0.mlp.c_fc.weight", AFFINE_F16, 2, {WIDTH, HIDDEN}, 1},
                                      {"h.0.mlp.c_fc.bias", AFFINE_F16, 1, {HIDDEN}, 2},
                                      {"h.0.mlp.c_proj.weight", AFFINE_F16, 2, {HIDDEN, WIDTH}, 3},
                                      {"h.0.mlp.c_proj.bias", AFFINE_F16, 1, {WIDTH}, 4},
                                      {0}},
                true);
}

static void test_example_suggests_keys_for_unknown_model(void **state)
{
    char output[512];
    write_model("model.safetensors", {"bert.encoder.layer.0.output.dense.weight", AFFINE_F32, 2, {2, 2}, 1});
    assert_int_equal(run_example(output), 1);
    assert_non_null(strstr(output, "the nearest keys are \"bert.encoder.layer.0.output.dense.weight\""));
}

TEST_MAIN(temp_directory_test(test_example_runs_bert_block), temp_directory_test(test_example_runs_gpt2_block),
          temp_directory_test(test_example_suggests_keys_for_unknown_model))

/* The first feed-forward block of a real model, loaded from its Hugging Face directory:
 *
 *     hf download openai-community/gpt2 model.safetensors --local-dir gpt2
 *     example_feed_forward gpt2
 *
 * sentence-transformers/all-MiniLM-L6-v2 works too, and so does either model's directory in the cache. */
#include "check.h"

#include <inttypes.h>

enum { TOKEN_COUNT = 3, PRINTED_COLUMNS = 4 };

/* A checkpoint contains only tensors. The activation and the weight layout are defined by the model's code. */
static const struct block {
    const char *model, *up_projection, *down_projection;
    affine_activation activation;
    bool transposed;
} bert = {"BERT", "encoder.layer.0.intermediate.dense", "encoder.layer.0.output.dense", AFFINE_ACTIVATION_GELU, false},
  gpt2 = {"GPT-2", "h.0.mlp.c_fc", "h.0.mlp.c_proj", AFFINE_ACTIVATION_GELU_TANH, true};

static void run_block(affine_context *context, const affine_chain *chain, int64_t hidden_size)
{
    affine_tensor x, y;
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(TOKEN_COUNT, hidden_size), &x));
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(TOKEN_COUNT, hidden_size), &y));
    float *values = calloc((size_t)(TOKEN_COUNT * hidden_size + PRINTED_COLUMNS), sizeof *values);
    if (!values)
        exit(1);
    for (int64_t i = 0; i < TOKEN_COUNT * hidden_size; i++)
        values[i] = (float)(i % 17 - 8) / 8; /* synthetic attention output */

    check(affine_tensor_write(context, &x, values, AFFINE_F32, TOKEN_COUNT * hidden_size));
    check(affine_chain_forward(context, chain, &x, &y));
    check(affine_tensor_read(context, &y, values, AFFINE_F32, TOKEN_COUNT * hidden_size));

    for (int token = 0; token < TOKEN_COUNT; token++) {
        printf("token %d:", token);
        for (int i = 0; i < PRINTED_COLUMNS; i++)
            printf(" %10.5f", values[token * hidden_size + i]);
        printf(" ...\n");
    }
    free(values);
    affine_tensor_free(context, &x);
    affine_tensor_free(context, &y);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL_DIRECTORY (all-MiniLM-L6-v2 or gpt2)\n", argv[0]);
        return 2;
    }
    affine_context *context;
    affine_checkpoint *checkpoint;
    check(affine_context_create(NULL, &context));
    check(affine_checkpoint_open(argv[1], &checkpoint));
    const struct block *block = affine_checkpoint_find(checkpoint, "h.0.mlp.c_fc.weight") ? &gpt2 : &bert;

    affine_linear *layers[2];
    affine_load_options options = {.convert = true, .dtype = AFFINE_F32, .transposed = block->transposed};
    check(affine_linear_load(context, checkpoint, block->down_projection, &options, &layers[1]));
    options.activation = block->activation;
    check(affine_linear_load(context, checkpoint, block->up_projection, &options, &layers[0]));
    affine_checkpoint_close(checkpoint);

    affine_chain *chain;
    check(affine_chain_create(context, 2, layers, &chain));
    const int64_t *shape = affine_linear_weight(layers[0])->shape;
    printf("%s: Linear(%" PRId64 ", %" PRId64 "), %s and back, on the %s\n", block->model, shape[1], shape[0],
           affine_activation_name(block->activation),
           affine_context_device(context) == AFFINE_DEVICE_CUDA ? "GPU" : "CPU");
    run_block(context, chain, shape[1]);

    affine_chain_destroy(chain);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
    affine_context_destroy(context);
    return 0;
}

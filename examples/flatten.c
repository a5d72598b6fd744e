/* Two 3x3 inputs, stacked, flattened to [2, 9] and passed through Linear(9, 3), then a ReLU in place. */
#include "check.h"

#include <math.h>

/* Reads the tensor into `values` and prints its rows. */
static void print_tensor(affine_context *context, const char *title, const affine_tensor *tensor, float *values,
                         int count)
{
    const int columns = (int)tensor->shape[tensor->rank - 1];
    check(affine_tensor_read(context, tensor, values, AFFINE_F32, count));
    printf("%s\n", title);
    for (int i = 0; i < count; i++)
        printf("%9.4f%s", values[i], (i + 1) % columns ? "" : "\n");
}

int main(void)
{
    affine_context *context;
    affine_linear *layer;
    check(affine_context_create(NULL, &context)); /* the GPU if there is one, else the CPU */
    check(affine_linear_create(context, &(affine_linear_options){.in_features = 9, .out_features = 3, .seed = 1},
                               &layer));

    const float inputs[] = {1,  1,  1,  2,  2,  2,  3,  3,  3, /* the first input's rows, then the second's */
                            10, 10, 10, 20, 20, 20, 30, 30, 30};
    affine_tensor stacked, x, y;
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(2, 3, 3), &stacked));
    check(affine_tensor_write(context, &stacked, inputs, AFFINE_F32, 18));
    check(affine_tensor_flatten(&stacked, 1, -1, &x)); /* a [2, 9] view of the same memory */
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(2, 3), &y));
    check(affine_linear_forward(context, layer, &x, &y));

    float weight[27], bias[3], output[6];
    print_tensor(context, "weight [3, 9]", affine_linear_weight(layer), weight, 27);
    print_tensor(context, "bias [3]", affine_linear_bias(layer), bias, 3);
    print_tensor(context, "output [2, 3]", &y, output, 6);

    float expected = bias[0];
    for (int i = 0; i < 9; i++)
        expected += inputs[i] * weight[i];
    const bool matches = fabsf(expected - output[0]) < 1e-5F;
    printf("first input . first row of weight + first bias = %.4f, which %s %s's result\n", expected,
           matches ? "matches" : "differs from", affine_context_last_kernel(context));

    check(affine_activate(context, AFFINE_ACTIVATION_RELU, &y, &y));
    print_tensor(context, "after ReLU", &y, output, 6);

    affine_tensor_free(context, &stacked);
    affine_tensor_free(context, &y);
    affine_linear_destroy(layer);
    affine_context_destroy(context);
    return !matches;
}

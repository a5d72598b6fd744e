/* A CUDA program that owns its stream and its buffers, and captures its own kernel and a layer in one graph. */
#include "check.h"

#include <cuda_runtime.h>

#include <cmath>
#include <vector>

constexpr int row_count = 4, in_features = 512, out_features = 128, replay_count = 3;

/* A placeholder for the kernel that produces the layer's input. */
__global__ void add_one(float *x)
{
    x[blockIdx.x * blockDim.x + threadIdx.x] += 1;
}

int main()
{
    cudaStream_t stream;
    float *x_memory, *y_memory;
    if (const cudaError_t error = cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking)) {
        printf("This example needs a GPU: %s\n", cudaGetErrorString(error));
        return 77;
    }
    check(cudaMalloc(&x_memory, row_count * in_features * sizeof(float)));
    check(cudaMalloc(&y_memory, row_count * out_features * sizeof(float)));
    check(cudaMemsetAsync(x_memory, 0, row_count * in_features * sizeof(float), stream));

    affine_context_options context_options = {};
    context_options.stream = stream;
    affine_linear_options layer_options = {};
    layer_options.in_features = in_features;
    layer_options.out_features = out_features;
    layer_options.no_bias = true;
    affine_context *context;
    affine_linear *layer;
    affine_tensor x, y;
    check(affine_context_create(&context_options, &context));
    check(affine_linear_create(context, &layer_options, &layer));
    check(affine_tensor_wrap(context, x_memory, AFFINE_F32, AFFINE_SHAPE(row_count, in_features), &x));
    check(affine_tensor_wrap(context, y_memory, AFFINE_F32, AFFINE_SHAPE(row_count, out_features), &y));

    cudaGraph_t graph;
    cudaGraphExec_t graph_exec;
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    add_one<<<row_count, in_features, 0, stream>>>(x_memory);
    check(affine_linear_forward(context, layer, &x, &y)); /* No warm-up call is needed. */
    check(cudaStreamEndCapture(stream, &graph));
    check(cudaGraphInstantiateWithFlags(&graph_exec, graph, 0));
    for (int i = 0; i < replay_count; i++)
        check(cudaGraphLaunch(graph_exec, stream));

    /* Every input element now equals replay_count, so each output is replay_count times the sum of its weight row. */
    std::vector<float> weight(out_features * in_features), result(row_count * out_features);
    check(affine_tensor_read(context, affine_linear_weight(layer), weight.data(), AFFINE_F32,
                             out_features * in_features));
    check(affine_tensor_read(context, &y, result.data(), AFFINE_F32, row_count * out_features));
    double expected = 0;
    for (int i = 0; i < in_features; i++)
        expected += replay_count * weight[i];
    printf("after %d replays of %s, y[0][0] is %.5f and should be %.5f\n", replay_count,
           affine_context_last_kernel(context), result[0], expected);

    check(cudaGraphExecDestroy(graph_exec));
    check(cudaGraphDestroy(graph));
    affine_linear_destroy(layer);
    affine_context_destroy(context);
    check(cudaFree(x_memory));
    check(cudaFree(y_memory));
    check(cudaStreamDestroy(stream));
    return std::fabs(result[0] - expected) < 1e-4 ? 0 : 1;
}

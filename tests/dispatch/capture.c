#include "dispatch/capture.h"

#include <stdlib.h>

#if AFFINE_WITH_CUDA
#include <cuda_runtime_api.h>

static cudaStream_t stream;

static void destroy_stream(void)
{
    cudaStreamDestroy(stream);
}
#endif

affine_context *test_create_capturable_context(affine_context_options options)
{
#if AFFINE_WITH_CUDA
    if (test_device == AFFINE_DEVICE_CUDA && !stream) {
        assert_int_equal(cudaStreamCreate(&stream), cudaSuccess);
        atexit(destroy_stream);
    }
    options.stream = stream;
#endif
    return test_create_context(options);
}

void test_begin_capture(void)
{
#if AFFINE_WITH_CUDA
    if (stream)
        assert_int_equal(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
#endif
}

size_t test_end_capture_and_launch(void)
{
    size_t node_count = 0;
#if AFFINE_WITH_CUDA
    if (stream) {
        cudaGraph_t graph;
        cudaGraphExec_t executable;
        assert_int_equal(cudaStreamEndCapture(stream, &graph), cudaSuccess);
        assert_int_equal(cudaGraphGetNodes(graph, NULL, &node_count), cudaSuccess);
        assert_int_equal(cudaGraphInstantiateWithFlags(&executable, graph, 0), cudaSuccess);
        assert_int_equal(cudaGraphLaunch(executable, stream), cudaSuccess);
        assert_int_equal(cudaStreamSynchronize(stream), cudaSuccess);
        cudaGraphExecDestroy(executable);
        cudaGraphDestroy(graph);
    }
#endif
    return node_count;
}

#include "worker/gpu.h"
#include "worker/worker.h"

static cudaStream_t stream;
static cudaEvent_t start, stop;

static affine_status open_gpu(void **opened)
{
    BENCH_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    BENCH_CUDA(cudaEventCreate(&start));
    BENCH_CUDA(cudaEventCreate(&stop));
    *opened = stream;
    return AFFINE_OK;
}

static affine_status allocate(size_t size, char **memory)
{
    BENCH_CUDA(cudaMalloc((void **)memory, size));
    return AFFINE_OK;
}

static void release(void *memory)
{
    cudaFree(memory);
}

static affine_status copy(void *destination, const void *source, size_t size)
{
    BENCH_CUDA(cudaMemcpyAsync(destination, source, size, cudaMemcpyDefault, stream));
    BENCH_CUDA(cudaStreamSynchronize(stream));
    return AFFINE_OK;
}

/* The warm-up is still running when the timed calls are queued, so the GPU waits only if the host is the bottleneck. */
static affine_status time_on_device(bench_call_function *calls, int64_t count, double *seconds)
{
    AFFINE_TRY(calls(count));
    BENCH_CUDA(cudaEventRecord(start, stream));
    AFFINE_TRY(calls(count));
    BENCH_CUDA(cudaEventRecord(stop, stream));
    BENCH_CUDA(cudaEventSynchronize(stop));
    float milliseconds;
    BENCH_CUDA(cudaEventElapsedTime(&milliseconds, start, stop));
    *seconds = milliseconds * 1e-3;
    return AFFINE_OK;
}

static cudaGraphExec_t graph_exec;

static affine_status replay(int64_t count)
{
    (void)count;
    BENCH_CUDA(cudaGraphLaunch(graph_exec, stream));
    return AFFINE_OK;
}

static affine_status time_replay(cudaGraph_t graph, double *seconds)
{
    BENCH_CUDA(cudaGraphInstantiateWithFlags(&graph_exec, graph, 0));
    const affine_status status = time_on_device(replay, 1, seconds);
    cudaGraphExecDestroy(graph_exec);
    return status;
}

static affine_status time_graph(bench_call_function *calls, int64_t count, double *seconds)
{
    cudaGraph_t graph = NULL;
    BENCH_CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    affine_status status = calls(count);
    const cudaError_t capture_error = cudaStreamEndCapture(stream, &graph);
    if (status == AFFINE_OK) {
        BENCH_CUDA(capture_error);
        status = time_replay(graph, seconds);
    }
    if (graph)
        cudaGraphDestroy(graph);
    return status;
}

static affine_status time_queueing(bench_call_function *calls, int64_t count, double *seconds)
{
    AFFINE_TRY(calls(count));
    BENCH_CUDA(cudaStreamSynchronize(stream));
    const double start_seconds = bench_get_seconds();
    AFFINE_TRY(calls(count));
    *seconds = bench_get_seconds() - start_seconds;
    BENCH_CUDA(cudaStreamSynchronize(stream));
    return AFFINE_OK;
}

static affine_status time_calls(bench_mode mode, bench_call_function *calls, int64_t count, double *seconds)
{
    return (mode == BENCH_GRAPH  ? time_graph
            : mode == BENCH_HOST ? time_queueing
                                 : time_on_device)(calls, count, seconds);
}

static affine_status run_unrelated_kernel(void)
{
    BENCH_CUDA(bench_launch_unrelated(stream));
    return AFFINE_OK;
}

const bench_device bench_gpu = {open_gpu, allocate, release, copy, time_calls, run_unrelated_kernel};

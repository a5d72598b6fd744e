#include "cuda/timer.h"

#include "cuda/isolated.h"
#include "cuda/memory.h"

struct timer {
    affine_cuda_device *cuda;
    affine_status (*body)(void *argument);
    void *argument;
    cudaEvent_t start, stop;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    float milliseconds;
};

#define TIMER_TRY(call) AFFINE_TRY(affine_cuda_check(call, "timing a kernel"))

static affine_status capture_graph(struct timer *timer, cudaStream_t stream)
{
    TIMER_TRY(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed));
    const affine_status status = timer->body(timer->argument);
    const cudaError_t error = cudaStreamEndCapture(stream, &timer->graph);
    AFFINE_TRY(status);
    return affine_cuda_check(error, "timing a kernel");
}

/* Runs on the private stream, because the context's may be the default stream, which cannot be captured. */
static affine_status time_graph(void *argument)
{
    struct timer *timer = argument;
    cudaStream_t stream = timer->cuda->stream;
    TIMER_TRY(cudaEventCreate(&timer->start));
    TIMER_TRY(cudaEventCreate(&timer->stop));
    AFFINE_TRY(capture_graph(timer, stream));
    TIMER_TRY(cudaGraphInstantiateWithFlags(&timer->replay, timer->graph, 0));
    /* The first replay uploads the graph, and keeps the GPU busy while the second is queued. */
    TIMER_TRY(cudaGraphLaunch(timer->replay, stream));
    TIMER_TRY(cudaEventRecord(timer->start, stream));
    TIMER_TRY(cudaGraphLaunch(timer->replay, stream));
    TIMER_TRY(cudaEventRecord(timer->stop, stream));
    TIMER_TRY(cudaEventSynchronize(timer->stop));
    TIMER_TRY(cudaEventElapsedTime(&timer->milliseconds, timer->start, timer->stop));
    return AFFINE_OK;
}

affine_status affine_cuda_time(affine_device_state *device, affine_status (*body)(void *argument), void *argument,
                               double *seconds)
{
    AFFINE_TRY(affine_cuda_synchronize(device));
    struct timer timer = {.cuda = affine_get_cuda_device(device), .body = body, .argument = argument};
    const affine_status status = affine_cuda_run_isolated(device, time_graph, &timer);
    *seconds = timer.milliseconds * 1e-3;
    if (timer.replay)
        cudaGraphExecDestroy(timer.replay);
    if (timer.graph)
        cudaGraphDestroy(timer.graph);
    if (timer.stop)
        cudaEventDestroy(timer.stop);
    if (timer.start)
        cudaEventDestroy(timer.start);
    return status;
}

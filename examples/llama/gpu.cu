#include "../check.h"
#include "device.h"

#include <cub/block/block_reduce.cuh>

constexpr int block_size = 256;

static cudaStream_t stream;
static cudaGraphExec_t graph_exec;

template <typename Operator>
static __device__ float reduce_to_all(float value, Operator combine)
{
    using Reduce = cub::BlockReduce<float, block_size>;
    __shared__ Reduce::TempStorage storage;
    __shared__ float result;
    value = Reduce(storage).Reduce(value, combine);
    if (threadIdx.x == 0)
        result = value;
    __syncthreads();
    return result;
}

/* One block per head. The heads that share a key take this token's from shared memory, and the first stores it. */
static __global__ void attention_kernel(const __grid_constant__ attention_args args)
{
    __shared__ float query[MAX_HEAD_SIZE], key[MAX_HEAD_SIZE];
    const int size = args.head_size, position = *args.position, head = blockIdx.x, thread = threadIdx.x;
    const int group_size = args.head_count / args.kv_head_count, kv_head = head / group_size;
    const float *value = args.qkv + (args.head_count + args.kv_head_count + kv_head) * size;
    float *keys = args.keys + size_t(kv_head) * args.max_length * size;
    float *values = args.values + size_t(kv_head) * args.max_length * size;
    float *scores = args.scores + size_t(head) * args.max_length;
    if (thread < size / 2) {
        rotate_pair(&args, position, thread, args.qkv + head * size, query);
        rotate_pair(&args, position, thread, args.qkv + (args.head_count + kv_head) * size, key);
    }
    __syncthreads();

    float max_score = -INFINITY, total = 0;
    for (int t = thread; t <= position; t += block_size) {
        const float *row = t == position ? key : keys + size_t(t) * size;
        float sum = 0;
        for (int i = 0; i < size; i++)
            sum += query[i] * row[i];
        scores[t] = sum * rsqrtf(size);
        max_score = fmaxf(max_score, scores[t]);
    }
    max_score = reduce_to_all(max_score, [](float a, float b) { return fmaxf(a, b); });
    for (int t = thread; t <= position; t += block_size)
        total += scores[t] = expf(scores[t] - max_score);
    total = reduce_to_all(total, [](float a, float b) { return a + b; });
    if (thread >= size)
        return;
    float sum = scores[position] * value[thread];
    for (int t = 0; t < position; t++)
        sum += scores[t] * values[size_t(t) * size + thread];
    args.output[head * size + thread] = sum / total;
    if (head % group_size == 0) {
        keys[size_t(position) * size + thread] = key[thread];
        values[size_t(position) * size + thread] = value[thread];
    }
}

static void *create_stream()
{
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

static void *allocate_host(size_t size_bytes)
{
    void *memory;
    check(cudaMallocHost(&memory, size_bytes));
    return memory;
}

static void attend(const attention_args *args)
{
    attention_kernel<<<args->head_count, block_size, 0, stream>>>(*args);
}

/* The first call captures the graph that every token replays. */
static void run(void (*enqueue)(void *argument), void *argument)
{
    if (!graph_exec) {
        cudaGraph_t graph;
        check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
        enqueue(argument);
        check(cudaStreamEndCapture(stream, &graph));
        check(cudaGraphInstantiateWithFlags(&graph_exec, graph, 0));
        check(cudaGraphDestroy(graph));
    }
    check(cudaGraphLaunch(graph_exec, stream));
    check(cudaStreamSynchronize(stream));
}

const llama_device llama_gpu = {create_stream, allocate_host, attend, run};

/* The example's own code for each device: attention with RoPE, and how one token's work is run. */
#ifndef AFFINE_EXAMPLES_LLAMA_DEVICE_H
#define AFFINE_EXAMPLES_LLAMA_DEVICE_H

#include "config.h"

#ifdef __CUDACC__
#define DEVICE_FUNCTION static inline __device__
extern "C" {
#else
#define DEVICE_FUNCTION static inline
#endif

/* Attention for one token. Every pointer is to the device's memory. */
typedef struct {
    int head_count, kv_head_count, head_size, max_length;
    bool rotates_neighbors;
    const int32_t *position;
    const float *rotations; /* [max_length, head_size / 2, cosine and sine] */
    const float *qkv;       /* [head_count + 2 kv_head_count, head_size] */
    float *keys, *values;   /* [kv_head_count, max_length, head_size], to which this token's are added */
    float *scores;          /* [head_count, max_length] */
    float *output;          /* [head_count, head_size] */
} attention_args;

typedef struct {
    void *(*create_stream)(void);
    void *(*allocate_host)(size_t size_bytes); /* memory that a graph can copy to and from */
    void (*attend)(const attention_args *args);
    /* Runs the work that `enqueue` enqueues, which is the same in every call, and waits for it. */
    void (*run)(void (*enqueue)(void *argument), void *argument);
} llama_device;

extern const llama_device llama_cpu, llama_gpu;

/* Applies RoPE to one pair of a head's elements. */
DEVICE_FUNCTION void rotate_pair(const attention_args *args, int position, int pair, const float *head, float *rotated)
{
    const int first = args->rotates_neighbors ? 2 * pair : pair;
    const int second = args->rotates_neighbors ? first + 1 : first + args->head_size / 2;
    const float *rotation = args->rotations + (size_t)position * (size_t)args->head_size + 2 * (size_t)pair;
    rotated[first] = head[first] * rotation[0] - head[second] * rotation[1];
    rotated[second] = head[second] * rotation[0] + head[first] * rotation[1];
}

#ifdef __CUDACC__
}
#endif
#endif

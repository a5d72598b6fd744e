#include "device.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#ifdef __x86_64__
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define VECTORIZED
#endif

VECTORIZED static void attend_head(const float *query, const float *keys, const float *values, size_t length,
                                   size_t head_size, float *scores, float *restrict output)
{
    const float scale = 1 / sqrtf((float)head_size);
    float max_score = -INFINITY, total = 0;
    for (size_t t = 0; t < length; t++) {
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < head_size; i++)
            sum += query[i] * keys[t * head_size + i];
        scores[t] = sum * scale;
        max_score = scores[t] > max_score ? scores[t] : max_score;
    }
    for (size_t t = 0; t < length; t++)
        total += scores[t] = expf(scores[t] - max_score);
    memset(output, 0, head_size * sizeof(float));
    for (size_t t = 0; t < length; t++) {
        const float weight = scores[t] / total;
        for (size_t i = 0; i < head_size; i++)
            output[i] += weight * values[t * head_size + i];
    }
}

static void attend(const attention_args *args)
{
    const size_t size = (size_t)args->head_size, position = (size_t)*args->position;
    const size_t head_count = (size_t)args->head_count, kv_head_count = (size_t)args->kv_head_count;
    for (size_t head = 0; head < head_count; head++) {
        const size_t kv_head = head / (head_count / kv_head_count);
        const float *key = args->qkv + (head_count + kv_head) * size;
        float *keys = args->keys + kv_head * (size_t)args->max_length * size;
        float *values = args->values + kv_head * (size_t)args->max_length * size;
        float query[MAX_HEAD_SIZE] = {0};
        for (int pair = 0; pair < args->head_size / 2; pair++) {
            rotate_pair(args, *args->position, pair, args->qkv + head * size, query);
            rotate_pair(args, *args->position, pair, key, keys + position * size);
        }
        memcpy(values + position * size, key + kv_head_count * size, size * sizeof(float));
        attend_head(query, keys, values, position + 1, size, args->scores, args->output + head * size);
    }
}

static void *create_stream(void)
{
    return NULL;
}

static void run(void (*enqueue)(void *argument), void *argument)
{
    enqueue(argument);
}

const llama_device llama_cpu = {create_stream, malloc, attend, run};

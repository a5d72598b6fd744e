#include "config.h"

#include "../check.h"

#include <err.h>
#include <jansson.h>
#include <math.h>
#include <string.h>

static const double pi = 3.14159265358979323846;

typedef struct {
    const affine_checkpoint *checkpoint;
    const json_t *json; /* NULL for GGUF */
    const char *architecture;
} settings;

/* A `fallback` of 0 means that the setting is required. */
static double get_setting(const settings *source, const char *json_key, const char *gguf_key, double fallback)
{
    char key[128];
    snprintf(key, sizeof key, "%s.%s", source->architecture, gguf_key);
    double value = json_number_value(json_object_get(source->json, json_key));
    if (!source->json && affine_checkpoint_get_string(source->checkpoint, key))
        check(affine_checkpoint_get_number(source->checkpoint, key, &value));
    if (value == 0)
        value = fallback;
    if (!(value > 0 && value <= 1e9))
        errx(1, "the model's %s is missing or out of range", source->json ? json_key : key);
    return value;
}

/* Llama 3 divides the frequencies of long wavelengths by a factor, and blends those in between. */
static void scale_frequencies(const json_t *rope, llama_config *config)
{
    const double factor = json_number_value(json_object_get(rope, "factor"));
    const double low = json_number_value(json_object_get(rope, "low_freq_factor"));
    const double high = json_number_value(json_object_get(rope, "high_freq_factor"));
    const double length = json_number_value(json_object_get(rope, "original_max_position_embeddings"));
    for (int i = 0; i < config->head_size / 2; i++) {
        const double blend = fmin(fmax((length * config->frequencies[i] / (2 * pi) - low) / (high - low), 0), 1);
        config->frequencies[i] *= blend + (1 - blend) / factor;
    }
}

/* GGUF stores the result of that as a divisor for each frequency. */
static void divide_frequencies(affine_context *host, const affine_checkpoint *checkpoint, llama_config *config)
{
    double divisors[MAX_HEAD_SIZE / 2];
    affine_tensor view;
    check(affine_tensor_wrap(host, divisors, AFFINE_F64, AFFINE_SHAPE(config->head_size / 2), &view));
    check(affine_checkpoint_read(host, checkpoint, "rope_freqs.weight", &view));
    for (int i = 0; i < config->head_size / 2; i++)
        config->frequencies[i] /= divisors[i];
}

static void read_frequencies(affine_context *host, const settings *source, llama_config *config)
{
    const json_t *rope = json_object_get(source->json, "rope_parameters");
    if (!json_is_object(rope))
        rope = json_object_get(source->json, "rope_scaling");
    const double base = json_object_get(rope, "rope_theta")
                            ? json_number_value(json_object_get(rope, "rope_theta"))
                            : get_setting(source, "rope_theta", "rope.freq_base", 10000);
    for (int i = 0; i < config->head_size / 2; i++)
        config->frequencies[i] = pow(base, -2.0 * i / config->head_size);

    char key[64];
    snprintf(key, sizeof key, "%s.rope.scaling.type", source->architecture);
    const char *type = json_string_value(json_object_get(rope, json_object_get(rope, "type") ? "type" : "rope_type"));
    type = config->is_gguf ? affine_checkpoint_get_string(source->checkpoint, key) : type;
    if (type && strcmp(type, "llama3") == 0)
        scale_frequencies(rope, config);
    else if (type && strcmp(type, "default") != 0 && strcmp(type, "none") != 0)
        errx(1, "this example has no RoPE scaling of type %s", type);
    if (affine_checkpoint_find(source->checkpoint, "rope_freqs.weight"))
        divide_frequencies(host, source->checkpoint, config);
}

llama_config read_config(affine_context *host, const affine_checkpoint *checkpoint, const char *directory)
{
    settings source = {checkpoint, NULL, affine_checkpoint_get_string(checkpoint, "general.architecture")};
    llama_config config = {.is_gguf = source.architecture != NULL};
    json_t *json = NULL;
    if (!config.is_gguf) {
        char path[4096];
        json_error_t error;
        snprintf(path, sizeof path, "%s/config.json", directory);
        if (!(source.json = json = json_load_file(path, 0, &error)))
            errx(1, "%s: %s", path, error.text);
        source.architecture = json_string_value(json_object_get(json, "model_type"));
    }
    const char *name = source.architecture ? source.architecture : "of no type";
    if (strcmp(name, "llama") != 0 && strcmp(name, "mistral") != 0 && strcmp(name, "qwen2") != 0)
        errx(1, "the model is %s, but this example computes llama, mistral and qwen2", name);
    config.rotates_neighbors = config.is_gguf && strcmp(name, "qwen2") != 0;
    config.block_count = (int)get_setting(&source, "num_hidden_layers", "block_count", 0);
    const double head_count = get_setting(&source, "num_attention_heads", "attention.head_count", 0);
    const double hidden_size = get_setting(&source, "hidden_size", "embedding_length", 0);
    config.head_count = (int)ceil(head_count);
    config.kv_head_count =
        (int)ceil(get_setting(&source, "num_key_value_heads", "attention.head_count_kv", head_count));
    config.head_size = (int)get_setting(&source, "head_dim", "attention.key_length", hidden_size / head_count);
    config.max_length = (int)get_setting(&source, "sliding_window", "attention.sliding_window", 1e9);
    config.norm_epsilon = get_setting(&source, "rms_norm_eps", "attention.layer_norm_rms_epsilon", 0);
    if (config.head_size > MAX_HEAD_SIZE || config.head_size % 2 != 0 || config.head_count % config.kv_head_count != 0)
        errx(1, "this example cannot compute %d heads of size %d over %d key heads", config.head_count,
             config.head_size, config.kv_head_count);
    read_frequencies(host, &source, &config);
    json_decref(json);
    return config;
}

#include "model.h"

#include "../check.h"

#include <err.h>
#include <math.h>

typedef struct {
    char text[96];
} tensor_name;

typedef struct {
    llama_model *model;
    const affine_checkpoint *checkpoint;
    int block_index; /* -1 outside the blocks */
} loader;

/* Returns the name in this checkpoint, given Hugging Face's and GGUF's. */
static tensor_name get_name(const loader *source, const char *transformers_name, const char *gguf_name)
{
    const bool is_gguf = source->model->config.is_gguf;
    tensor_name name;
    const int length = source->block_index < 0
                           ? 0
                           : sprintf(name.text, "%s.%d.", is_gguf ? "blk" : "model.layers", source->block_index);
    sprintf(name.text + length, "%s", is_gguf ? gguf_name : transformers_name);
    return name;
}

static affine_linear *load_layer(const loader *source, tensor_name name, affine_load_options options)
{
    const llama_model *model = source->model;
    affine_linear *layer, *quantized;
    options.frozen = true;
    check(affine_linear_load(model->context, source->checkpoint, name.text, &options, &layer));
    if (model->format == AFFINE_WEIGHT_DENSE || affine_linear_get_info(layer).format != AFFINE_WEIGHT_DENSE)
        return layer;
    check(
        affine_linear_quantize(model->context, layer, &(affine_quantize_options){.format = model->format}, &quantized));
    affine_linear_destroy(layer);
    return quantized;
}

/* A 16-bit table keeps its dtype. Anything else becomes f32. */
static affine_tensor load_tensor(affine_context *context, const loader *source, tensor_name name)
{
    const affine_checkpoint_entry *entry = affine_checkpoint_find(source->checkpoint, name.text);
    if (!entry)
        errx(1, "the model has no tensor %s", name.text);
    affine_tensor tensor;
    const bool keeps_dtype = entry->rank == 2 && entry->readable && affine_dtype_size(entry->dtype) == 2;
    check(affine_tensor_alloc(context, keeps_dtype ? entry->dtype : AFFINE_F32, entry->rank, entry->shape, &tensor));
    check(affine_checkpoint_read(context, source->checkpoint, name.text, &tensor));
    return tensor;
}

static affine_tensor allocate_vector(const llama_model *model, affine_dtype dtype, int64_t count)
{
    affine_tensor tensor;
    check(affine_tensor_alloc(model->context, dtype, AFFINE_SHAPE(1, count), &tensor));
    return tensor;
}

static affine_tensor allocate_host_vector(const llama_model *model, affine_dtype dtype, int64_t count)
{
    affine_tensor tensor;
    void *memory = model->device->allocate_host((size_t)count * affine_dtype_size(dtype));
    check(affine_tensor_wrap(model->host, memory, dtype, AFFINE_SHAPE(1, count), &tensor));
    return tensor;
}

static llama_block load_block(const loader *source)
{
    const llama_model *model = source->model;
    const tensor_name k = get_name(source, "self_attn.k_proj", "attn_k"),
                      v = get_name(source, "self_attn.v_proj", "attn_v");
    const tensor_name up = get_name(source, "mlp.up_proj", "ffn_up");
    const int64_t cache_size = (int64_t)model->config.kv_head_count * model->max_length * model->config.head_size;
    return (llama_block){
        .qkv = load_layer(source, get_name(source, "self_attn.q_proj", "attn_q"),
                          (affine_load_options){.concatenate = (const char *[]){k.text, v.text, NULL}}),
        .attention_output =
            load_layer(source, get_name(source, "self_attn.o_proj", "attn_output"), (affine_load_options){0}),
        .gate_up =
            load_layer(source, get_name(source, "mlp.gate_proj", "ffn_gate"),
                       (affine_load_options){.activation = AFFINE_ACTIVATION_SILU, .gated = true, .up = up.text}),
        .down = load_layer(source, get_name(source, "mlp.down_proj", "ffn_down"), (affine_load_options){0}),
        .attention_norm =
            load_tensor(model->context, source, get_name(source, "input_layernorm.weight", "attn_norm.weight")),
        .feed_forward_norm =
            load_tensor(model->context, source, get_name(source, "post_attention_layernorm.weight", "ffn_norm.weight")),
        .keys = allocate_vector(model, AFFINE_F32, cache_size),
        .values = allocate_vector(model, AFFINE_F32, cache_size),
    };
}

static affine_tensor compute_rotations(const llama_model *model)
{
    const int64_t count = (int64_t)model->max_length * model->config.head_size;
    const affine_tensor rotations = allocate_vector(model, AFFINE_F32, count);
    float *values = malloc((size_t)count * sizeof *values), *next = values;
    if (!values)
        err(1, "cannot allocate the table of RoPE");
    for (int position = 0; position < model->max_length; position++)
        for (int pair = 0; pair < model->config.head_size / 2; pair++) {
            *next++ = (float)cos(position * model->config.frequencies[pair]);
            *next++ = (float)sin(position * model->config.frequencies[pair]);
        }
    check(affine_tensor_write(model->context, &rotations, values, AFFINE_F32, count));
    free(values);
    return rotations;
}

/* Every call checks its tensors against its layer, so a config that does not fit the weights is an error. */
static void allocate_activations(llama_model *model)
{
    const llama_config *config = &model->config;
    const affine_linear_info head = affine_linear_get_info(model->head);
    model->rotations = compute_rotations(model);
    model->position = allocate_vector(model, AFFINE_I32, 1);
    model->hidden = allocate_vector(model, AFFINE_F32, head.in_features);
    model->qkv =
        allocate_vector(model, AFFINE_F32, (config->head_count + 2L * config->kv_head_count) * config->head_size);
    model->scores = allocate_vector(model, AFFINE_F32, (int64_t)config->head_count * model->max_length);
    model->attention = allocate_vector(model, AFFINE_F32, (int64_t)config->head_count * config->head_size);
    model->intermediate = allocate_vector(model, AFFINE_F32, affine_linear_get_info(model->blocks->down).in_features);
    model->logits = allocate_vector(model, AFFINE_F32, head.out_features);
    model->host_position = allocate_host_vector(model, AFFINE_I32, 1);
    model->host_hidden = allocate_host_vector(model, AFFINE_F32, head.in_features);
    model->host_logits = allocate_host_vector(model, AFFINE_F32, head.out_features);
}

void load_model(llama_model *model, const char *path)
{
    affine_checkpoint *checkpoint;
    check(affine_checkpoint_open(path, &checkpoint));
    model->config = read_config(model->host, checkpoint, path);
    if (model->max_length > model->config.max_length)
        errx(1, "%d tokens exceed the model's sliding window of %d", model->max_length, model->config.max_length);
    if (!(model->blocks = calloc((size_t)model->config.block_count, sizeof *model->blocks)))
        err(1, "cannot allocate %d blocks", model->config.block_count);
    for (int i = 0; i < model->config.block_count; i++)
        model->blocks[i] = load_block(&(loader){model, checkpoint, i});

    const loader source = {model, checkpoint, -1};
    const bool is_tied = !affine_checkpoint_find(checkpoint, get_name(&source, "lm_head.weight", "output.weight").text);
    const tensor_name head =
        is_tied ? get_name(&source, "model.embed_tokens", "token_embd") : get_name(&source, "lm_head", "output");
    model->head = load_layer(&source, head, (affine_load_options){0});
    model->final_norm =
        load_tensor(model->context, &source, get_name(&source, "model.norm.weight", "output_norm.weight"));
    model->embeddings =
        load_tensor(model->host, &source, get_name(&source, "model.embed_tokens.weight", "token_embd.weight"));
    affine_checkpoint_close(checkpoint);
    allocate_activations(model);
}

static void apply_layer(const llama_model *model, const affine_linear *layer, affine_linear_args args)
{
    args.norm_epsilon = args.norm_weight ? model->config.norm_epsilon : 0;
    check(affine_linear_apply(model->context, layer, &args));
}

/* A block is four layers, each with its norm, gate or residual fused, and attention. */
static void enqueue_token(void *argument)
{
    const llama_model *model = argument;
    const llama_config *config = &model->config;
    const affine_tensor *hidden = &model->hidden;
    check(affine_tensor_copy(model->context, &model->host_position, &model->position));
    check(affine_tensor_copy(model->context, &model->host_hidden, hidden));
    for (const llama_block *block = model->blocks; block < model->blocks + config->block_count; block++) {
        apply_layer(model, block->qkv,
                    (affine_linear_args){hidden, &model->qkv, .norm_weight = &block->attention_norm});
        model->device->attend(&(attention_args){config->head_count, config->kv_head_count, config->head_size,
                                                model->max_length, config->rotates_neighbors, model->position.data,
                                                model->rotations.data, model->qkv.data, block->keys.data,
                                                block->values.data, model->scores.data, model->attention.data});
        apply_layer(model, block->attention_output,
                    (affine_linear_args){&model->attention, hidden, .residual = hidden});
        apply_layer(model, block->gate_up,
                    (affine_linear_args){hidden, &model->intermediate, .norm_weight = &block->feed_forward_norm});
        apply_layer(model, block->down, (affine_linear_args){&model->intermediate, hidden, .residual = hidden});
    }
    apply_layer(model, model->head, (affine_linear_args){hidden, &model->logits, .norm_weight = &model->final_norm});
    check(affine_tensor_copy(model->context, &model->logits, &model->host_logits));
}

void decode_token(llama_model *model, int token, int position)
{
    affine_tensor embedding;
    check(affine_tensor_slice(&model->embeddings, 0, token, 1, &embedding));
    check(affine_tensor_copy(model->host, &embedding, &model->host_hidden));
    *(int32_t *)model->host_position.data = position;
    model->device->run(enqueue_token, model);
}

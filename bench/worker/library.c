#include "worker/library.h"

#include <affine/train.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    affine_linear *layers[BENCH_MAX_LAYERS];
    affine_chain *chain;
} network;

static affine_context_options options;

static struct loaded {
    affine_context *context;
    affine_tensor views[BENCH_TENSOR_COUNT]; /* of copy number `copy` */
    int64_t copy;
    int present[BENCH_TENSOR_COUNT], present_count;
    affine_forward_args forward;
    affine_backward_args backward;
    affine_linear_args layer;
    network *networks; /* one for each copy, since layers own their parameters */
    int64_t network_count;
    affine_trainer *trainer;
    affine_tensor grad_y;
} loaded;

static affine_status open_library(bench_worker *worker)
{
    options.device = worker->device == &bench_host ? AFFINE_DEVICE_CPU : AFFINE_DEVICE_CUDA;
    options.stream = worker->stream;
    options.threads = worker->threads;
    if (!options.kernel && worker->kernel[0] && options.backend == AFFINE_BACKEND_AUTO)
        options.kernel = worker->kernel;
    snprintf(worker->version, sizeof worker->version, "affine %s%s%s", affine_version(),
             options.kernel ? ", kernel " : "", options.kernel ? options.kernel : "");
    affine_context *context = NULL; /* Reports an unknown kernel name once, at startup. */
    const affine_status status = affine_context_create(&options, &context);
    affine_context_destroy(context);
    return status;
}

/* NULL for a tensor that the case does not have. */
static const affine_tensor *get_view(const bench_worker *worker, int index)
{
    const bench_tensor *tensor = &worker->spec.tensors[index];
    affine_tensor *view = &loaded.views[index];
    if (tensor->rows == 0)
        return NULL;
    if (view->data)
        return view;
    *view = (affine_tensor){bench_get_operand(worker, 0, index), tensor->dtype, .device = options.device};
    view->rank = bench_get_shape(&worker->spec, index, view->shape);
    loaded.present[loaded.present_count++] = index;
    return view;
}

static affine_status write_parameter(const bench_worker *worker, const affine_tensor *parameter, int index)
{
    const bench_tensor *tensor = &worker->spec.tensors[index];
    if (!parameter)
        return AFFINE_OK;
    return affine_tensor_write(loaded.context, parameter, bench_get_data(&worker->spec, worker->host_buffer, index),
                               tensor->dtype, tensor->rows * tensor->columns);
}

static affine_status create_network(const bench_worker *worker, network *created)
{
    const bench_case *spec = &worker->spec;
    for (int i = 0; i < spec->layer_count; i++) {
        const bool activated = bench_is_activated(spec, i);
        const affine_linear_options layer = {.in_features = spec->widths[i],
                                             .out_features = spec->widths[i + 1],
                                             .no_bias = !spec->bias,
                                             .dtype = spec->dtype,
                                             .activation = activated ? spec->activation : AFFINE_ACTIVATION_NONE,
                                             .gated = activated && spec->gated};
        AFFINE_TRY(affine_linear_create(loaded.context, &layer, &created->layers[i]));
        AFFINE_TRY(write_parameter(worker, affine_linear_weight(created->layers[i]), BENCH_WEIGHT + i));
        AFFINE_TRY(write_parameter(worker, affine_linear_bias(created->layers[i]), BENCH_BIAS + i));
        if (spec->frozen)
            AFFINE_TRY(affine_linear_freeze(loaded.context, created->layers[i]));
    }
    if (spec->kind == BENCH_FORWARD)
        return AFFINE_OK;
    return affine_chain_create(loaded.context, (size_t)spec->layer_count, created->layers, &created->chain);
}

static affine_status load_quantized_layers(const bench_worker *worker)
{
    const bench_case *spec = &worker->spec;
    const affine_load_options layer = {.convert = true,
                                       .dtype = spec->dtype,
                                       .activation = spec->activation,
                                       .gated = spec->gated,
                                       .bias_key = spec->bias ? NULL : ""};
    affine_checkpoint *checkpoint = NULL;
    affine_status status = affine_checkpoint_open(worker->checkpoint, &checkpoint);
    while (status == AFFINE_OK && loaded.network_count < worker->copy_count)
        status = affine_linear_load(loaded.context, checkpoint, worker->layer, &layer,
                                    loaded.networks[loaded.network_count++].layers);
    affine_checkpoint_close(checkpoint);
    return status;
}

static affine_status load_networks(const bench_worker *worker)
{
    if (!(loaded.networks = calloc((size_t)worker->copy_count, sizeof *loaded.networks)))
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %" PRId64 " chains", worker->copy_count);
    if (bench_is_quantized(&worker->spec))
        return load_quantized_layers(worker);
    while (loaded.network_count < worker->copy_count)
        AFFINE_TRY(create_network(worker, &loaded.networks[loaded.network_count++]));
    if (worker->spec.kind != BENCH_TRAIN)
        return AFFINE_OK;
    const affine_tensor *y = get_view(worker, BENCH_Y);
    get_view(worker, BENCH_TARGET);
    AFFINE_TRY(affine_tensor_alloc(loaded.context, y->dtype, y->rank, y->shape, &loaded.grad_y));
    return affine_trainer_create(loaded.context, loaded.networks->chain,
                                 &(affine_trainer_options){.optimizer = AFFINE_OPTIMIZER_ADAMW, .learning_rate = 1e-3},
                                 &loaded.trainer);
}

static affine_status load(bench_worker *worker)
{
    const bench_case *spec = &worker->spec;
    worker->algorithms[0] = "none";
    worker->quantizes_x = options.quantize_activations = spec->quantize_activations && bench_is_quantized(spec);
    options.batch_invariant = spec->batch_invariant;
    AFFINE_TRY(affine_context_create(&options, &loaded.context));
    loaded.forward = (affine_forward_args){.x = get_view(worker, BENCH_X),
                                           .weight = get_view(worker, BENCH_WEIGHT),
                                           .bias = get_view(worker, BENCH_BIAS),
                                           .residual = get_view(worker, BENCH_RESIDUAL),
                                           .y = get_view(worker, BENCH_Y),
                                           .group_offsets = get_view(worker, BENCH_OFFSETS),
                                           .activation = spec->activation,
                                           .gated = spec->gated};
    loaded.backward = (affine_backward_args){.x = get_view(worker, BENCH_X),
                                             .weight = get_view(worker, BENCH_WEIGHT),
                                             .preactivation = get_view(worker, BENCH_PREACTIVATION),
                                             .grad_y = get_view(worker, BENCH_GRAD_Y),
                                             .grad_x = get_view(worker, BENCH_GRAD_X),
                                             .grad_weight = get_view(worker, BENCH_GRAD_WEIGHT),
                                             .grad_bias = get_view(worker, BENCH_GRAD_BIAS),
                                             .activation = spec->activation,
                                             .gated = spec->gated};
    loaded.layer =
        (affine_linear_args){.x = loaded.forward.x, .y = loaded.forward.y, .residual = loaded.forward.residual};
    const bool has_layers =
        spec->kind == BENCH_CHAIN || spec->kind == BENCH_TRAIN || spec->frozen || bench_is_quantized(spec);
    return has_layers ? load_networks(worker) : AFFINE_OK;
}

static affine_status train(void)
{
    const affine_tensor *y = &loaded.views[BENCH_Y];
    const affine_loss_args loss = {AFFINE_LOSS_CROSS_ENTROPY, y, &loaded.views[BENCH_TARGET], .grad_y = &loaded.grad_y};
    AFFINE_TRY(affine_trainer_forward(loaded.context, loaded.trainer, &loaded.views[BENCH_X], y));
    AFFINE_TRY(affine_loss(loaded.context, &loss));
    AFFINE_TRY(affine_trainer_backward(loaded.context, loaded.trainer, &loaded.grad_y, NULL));
    return affine_trainer_step(loaded.context, loaded.trainer);
}

static affine_status run(const bench_worker *worker, int algorithm, int64_t copy)
{
    (void)algorithm;
    for (int i = 0; copy != loaded.copy && i < loaded.present_count; i++)
        loaded.views[loaded.present[i]].data = bench_get_operand(worker, copy, loaded.present[i]);
    loaded.copy = copy;
    switch (worker->spec.kind) {
    case BENCH_FORWARD:
        if (loaded.networks)
            return affine_linear_apply(loaded.context, loaded.networks[copy].layers[0], &loaded.layer);
        return affine_forward(loaded.context, &loaded.forward);
    case BENCH_BACKWARD:
        return affine_backward(loaded.context, &loaded.backward);
    case BENCH_CHAIN:
        return affine_chain_forward(loaded.context, loaded.networks[copy].chain, loaded.forward.x, loaded.forward.y);
    default:
        return train();
    }
}

static void unload(void)
{
    affine_trainer_destroy(loaded.trainer);
    for (network *item = loaded.networks; loaded.network_count-- > 0; item++) {
        affine_chain_destroy(item->chain);
        for (int i = 0; i < BENCH_MAX_LAYERS; i++)
            affine_linear_destroy(item->layers[i]);
    }
    free(loaded.networks);
    if (loaded.grad_y.data)
        affine_tensor_free(loaded.context, &loaded.grad_y);
    affine_context_destroy(loaded.context);
    loaded = (struct loaded){0};
}

/* Each is sent at once, so that the trials before a crash are not lost with it. */
static void send_trial(const affine_trial *trial, void *user)
{
    (void)user;
    bench_send_message(BENCH_SOCKET_FD, json_pack("{s{sssssisssbsf}}", "trial", "problem", trial->problem, "kernel",
                                                  trial->kernel, "variant", trial->variant, "detail", trial->detail,
                                                  "correct", trial->correct, "microseconds", trial->microseconds));
}

static affine_status tune(bench_worker *worker)
{
    (void)worker;
    return affine_context_tune(loaded.context, &(affine_tune_options){.on_trial = send_trial});
}

/* Thousands of steps on one batch would overfit it, and produce subnormal gradients that real training lacks. */
static affine_status finish_load(bench_worker *worker)
{
    worker->algorithms[0] = affine_context_last_kernel(loaded.context);
    return loaded.trainer ? affine_trainer_set_learning_rate(loaded.context, loaded.trainer, 1e-12) : AFFINE_OK;
}

const bench_contender *bench_get_library_contender(affine_backend backend, const char *kernel, bool tuned)
{
    static bench_contender library = {open_library, load, run, unload, .finish_load = finish_load, .has_experts = true};
    options = (affine_context_options){.backend = backend, .kernel = kernel};
    library.tune = tuned ? tune : NULL;
    return &library;
}

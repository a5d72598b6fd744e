/* Saving and loading a trainer. The file is safetensors, with a tensor NAME for each trained parameter and a tensor
 * VECTOR.NAME for its part of each of the optimizer's vectors. The gradient scales of f16 layers are not state: each
 * backward pass chooses its own. */
#include "checkpoint/checkpoint.h"
#include "checkpoint/save.h"
#include "train/options.h"
#include "train/trainer.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    char text[sizeof "momentum_buffer." + sizeof(affine_parameter_name)];
} state_key;

typedef struct {
    state_key key;
    affine_tensor tensor;
    size_t size_bytes;
} state_tensor;

static state_key make_key(const char *prefix, const affine_parameter *parameter)
{
    state_key key;
    snprintf(key.text, sizeof key.text, "%s%s", prefix, affine_get_parameter_name(parameter).text);
    return key;
}

static const char *get_optimizer_name(const affine_trainer *trainer)
{
    return trainer->optimizer->options.optimizer == AFFINE_OPTIMIZER_ADAMW ? "AdamW" : "SGD";
}

static affine_status append_tensor(affine_list *tensors, const char *prefix, const affine_parameter *parameter,
                                   affine_tensor tensor)
{
    const state_tensor entry = {
        make_key(prefix, parameter), tensor,
        (size_t)affine_get_size_bytes(tensor.dtype, affine_count_parameter_elements(parameter))};
    return affine_list_append(tensors, &entry, 1, sizeof entry);
}

/* Replaces the contents of `tensors`, a list of state_tensor. The vectors have torch.optim's names. */
static affine_status list_tensors(const affine_trainer *trainer, affine_list *tensors)
{
    const bool is_adamw = trainer->optimizer->options.optimizer == AFFINE_OPTIMIZER_ADAMW;
    const char *const prefixes[AFFINE_VECTOR_COUNT] = {"grad.", is_adamw ? "exp_avg." : "momentum_buffer.",
                                                       "exp_avg_sq.", "master."};
    tensors->count = 0;
    for (int64_t i = 0; i < trainer->parameters.count; i++) {
        const affine_parameter *parameter = &trainer->parameters.items[i];
        if (!parameter->is_frozen)
            AFFINE_TRY(append_tensor(tensors, "", parameter, parameter->value));
        for (affine_state_vector vector = 0; vector < AFFINE_VECTOR_COUNT; vector++) {
            const affine_tensor view = affine_optimizer_get_view(trainer->optimizer, &trainer->parameters, i, vector);
            if (view.data)
                AFFINE_TRY(append_tensor(tensors, prefixes[vector], parameter, view));
        }
    }
    return AFFINE_OK;
}

#define FIRST_STEP_PREFIX "first_step."

typedef struct {
    state_key key;
    affine_number_text value;
} state_metadata;

static affine_status append_number(affine_list *metadata, state_key key, double value)
{
    state_metadata entry = {.key = key};
    AFFINE_TRY(affine_format_double(value, &entry.value));
    return affine_list_append(metadata, &entry, 1, sizeof entry);
}

/* Fills a list of state_metadata. */
static affine_status list_metadata(affine_context *context, const affine_trainer *trainer, affine_list *metadata)
{
    const affine_optimizer_state *optimizer = trainer->optimizer;
    state_metadata name = {{"optimizer"}, {""}};
    stpcpy(name.value.text, get_optimizer_name(trainer));
    AFFINE_TRY(affine_list_append(metadata, &name, 1, sizeof name));
    int64_t step_count;
    AFFINE_TRY(affine_optimizer_get_step_count(context, optimizer, &step_count));
    AFFINE_TRY(append_number(metadata, (state_key){"step"}, (double)step_count));
    AFFINE_TRY(append_number(metadata, (state_key){"learning_rate"}, optimizer->options.learning_rate));
    for (int64_t i = 0; i < trainer->parameters.count; i++)
        if (optimizer->slots[i].is_trained && optimizer->slots[i].first_step > 0)
            AFFINE_TRY(append_number(metadata, make_key(FIRST_STEP_PREFIX, &trainer->parameters.items[i]),
                                     (double)optimizer->slots[i].first_step));
    return AFFINE_OK;
}

static affine_status write_state(affine_context *context, const char *path, const affine_list *tensor_list,
                                 const affine_list *metadata_list)
{
    const size_t tensor_count = tensor_list->count, metadata_count = metadata_list->count;
    const char **strings = calloc(tensor_count + 2 * metadata_count, sizeof *strings);
    const affine_tensor **tensors = calloc(tensor_count + 1, sizeof(const affine_tensor *));
    affine_status status = strings && tensors ? AFFINE_OK : affine_fail_errno(ENOMEM);
    if (status == AFFINE_OK) {
        const char **metadata_keys = strings + tensor_count, **metadata_values = metadata_keys + metadata_count;
        for (size_t i = 0; i < tensor_count; i++) {
            const state_tensor *entry = (const state_tensor *)tensor_list->items + i;
            strings[i] = entry->key.text;
            tensors[i] = &entry->tensor;
        }
        for (size_t i = 0; i < metadata_count; i++) {
            const state_metadata *entry = (const state_metadata *)metadata_list->items + i;
            metadata_keys[i] = entry->key.text;
            metadata_values[i] = entry->value.text;
        }
        status = affine_write_contents(context, path,
                                       &(affine_checkpoint_contents){.tensor_count = tensor_count,
                                                                     .keys = strings,
                                                                     .tensors = tensors,
                                                                     .metadata_count = metadata_count,
                                                                     .metadata_keys = metadata_keys,
                                                                     .metadata_values = metadata_values});
    }
    free((void *)strings);
    free((void *)tensors);
    return status;
}

static affine_status save_trainer(affine_context *context, const affine_trainer *trainer, const char *path)
{
    AFFINE_REQUIRE(path);
    /* Applying a pending affine_trainer_set_frozen changes no value that the caller can see. */
    AFFINE_TRY(affine_prepare_trainer(context, (affine_trainer *)trainer));
    affine_list tensors = {0}, metadata = {0};
    affine_status status = list_tensors(trainer, &tensors);
    if (status == AFFINE_OK)
        status = list_metadata(context, trainer, &metadata);
    if (status == AFFINE_OK)
        status = write_state(context, path, &tensors, &metadata);
    free(tensors.items);
    free(metadata.items);
    return status;
}

affine_status affine_trainer_save(affine_context *context, const affine_trainer *trainer, const char *path)
{
    AFFINE_WITH_DEVICE_GUARD(context, save_trainer(context, trainer, path));
}

/* The whole file is validated and read into host memory before anything changes. */
typedef struct {
    affine_checkpoint *file;
    affine_list tensors; /* of state_tensor */
    char *data;          /* of the tensors, in that order */
    int64_t step_count, *first_steps;
    double learning_rate;
} loaded_state;

static affine_status read_step(const affine_checkpoint *file, const char *key, int64_t maximum, int64_t *step)
{
    double value;
    AFFINE_TRY(affine_checkpoint_get_number(file, key, &value));
    if (!(value >= 0 && value <= (double)maximum && value == floor(value)))
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s: %s is %g, but must be an integer from 0 to %" PRId64,
                           file->name.text, key, value, maximum);
    *step = (int64_t)value;
    return AFFINE_OK;
}

static affine_status read_metadata(const affine_trainer *trainer, loaded_state *state)
{
    const affine_checkpoint *file = state->file;
    const char *optimizer_name = affine_checkpoint_get_string(file, "optimizer");
    if (!optimizer_name)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "%s has no metadata key \"optimizer\", so affine_trainer_save did not write it",
                           file->name.text);
    if (strcmp(optimizer_name, get_optimizer_name(trainer)) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s: the optimizer is %s, but the trainer's is %s", file->name.text,
                           AFFINE_QUOTED(optimizer_name), get_optimizer_name(trainer));
    AFFINE_TRY(affine_checkpoint_get_number(file, "learning_rate", &state->learning_rate));
    if (affine_validate_learning_rate(state->learning_rate) != AFFINE_OK)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s: %s", file->name.text, affine_last_error());
    AFFINE_TRY(read_step(file, "step", INT64_C(1) << 53, &state->step_count));
    state->first_steps = calloc((size_t)trainer->parameters.count + 1, sizeof *state->first_steps);
    if (!state->first_steps)
        return affine_fail_errno(ENOMEM);
    for (int64_t i = 0; i < trainer->parameters.count; i++) {
        const state_key key = make_key(FIRST_STEP_PREFIX, &trainer->parameters.items[i]);
        if (affine_checkpoint_get_string(file, key.text))
            AFFINE_TRY(read_step(file, key.text, state->step_count, &state->first_steps[i]));
    }
    return AFFINE_OK;
}

static affine_status check_tensor(const affine_checkpoint *file, const state_tensor *expected)
{
    const affine_checkpoint_entry *entry = affine_checkpoint_find(file, expected->key.text);
    const affine_tensor *tensor = &expected->tensor;
    const char *type = affine_get_safetensors_name(tensor->dtype);
    if (!entry)
        return AFFINE_FAIL(AFFINE_ERROR_FILE,
                           "%s has no tensor \"%s\": it was saved with other layers, frozen parameters or options",
                           file->name.text, expected->key.text);
    if (strcmp(entry->type, type) != 0 || entry->rank != tensor->rank ||
        memcmp(entry->shape, tensor->shape, (size_t)entry->rank * sizeof *entry->shape) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_FILE, "%s: \"%s\" is %s %s, but the trainer's is %s %s", file->name.text,
                           expected->key.text, AFFINE_QUOTED(entry->type), AFFINE_FORMAT_SHAPE(entry), type,
                           AFFINE_FORMAT_SHAPE(tensor));
    return AFFINE_OK;
}

static affine_status check_no_other_tensor(const loaded_state *state)
{
    const state_tensor *tensors = state->tensors.items;
    for (size_t i = 0; affine_checkpoint_count(state->file) > state->tensors.count; i++) {
        const affine_text key = affine_get_tensor_key(affine_get_tensor(&state->file->tensors, i));
        bool is_expected = false;
        for (size_t j = 0; j < state->tensors.count && !is_expected; j++)
            is_expected = affine_text_equals(key, tensors[j].key.text);
        if (!is_expected)
            return AFFINE_FAIL(AFFINE_ERROR_FILE,
                               "%s has the tensor %s, which the trainer lacks: it was saved with other layers, frozen "
                               "parameters or options",
                               state->file->name.text, affine_quote_text(key).text);
    }
    return AFFINE_OK;
}

static affine_status read_bytes(const affine_tensor_record *record, char *data)
{
    const affine_input_file *file = &record->shard->file;
    int descriptor;
    AFFINE_TRY(affine_input_file_reopen(file, &descriptor));
    const int error =
        affine_read_at(descriptor, record->shard->data_start + record->begin, data, record->end - record->begin);
    return affine_input_file_close(file, descriptor, error ? affine_fail_errno(error) : AFFINE_OK);
}

static affine_status read_state(const affine_trainer *trainer, const char *path, loaded_state *state)
{
    AFFINE_TRY(affine_checkpoint_open(path, &state->file));
    AFFINE_TRY(read_metadata(trainer, state));
    AFFINE_TRY(list_tensors(trainer, &state->tensors));
    const state_tensor *tensors = state->tensors.items;
    size_t total_bytes = 0;
    for (size_t i = 0; i < state->tensors.count; total_bytes += tensors[i++].size_bytes)
        AFFINE_TRY(check_tensor(state->file, &tensors[i]));
    AFFINE_TRY(check_no_other_tensor(state));
    char *data = state->data = malloc(total_bytes + 1);
    if (!data)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for %zu bytes of a trainer's state", total_bytes);
    for (size_t i = 0; i < state->tensors.count; data += tensors[i++].size_bytes) {
        const affine_key *key = AFFINE_KEY(affine_make_text(tensors[i].key.text));
        AFFINE_TRY(affine_prefix_error(path, read_bytes(affine_find_tensor(&state->file->tensors, key), data)));
    }
    return AFFINE_OK;
}

/* The optimizer's memory, and any graph that refers to it, stays valid unless the parameters' groups differ. */
static affine_status match_groups(affine_context *context, affine_trainer *trainer, loaded_state *state)
{
    const affine_optimizer_state *optimizer = trainer->optimizer;
    bool is_same = true;
    for (int64_t i = 0; i < trainer->parameters.count; i++)
        is_same &= !optimizer->slots[i].is_trained || optimizer->slots[i].first_step == state->first_steps[i];
    if (is_same)
        return AFFINE_OK;
    affine_optimizer_state *replacement;
    AFFINE_TRY(affine_optimizer_create(context, &optimizer->options, optimizer->gradients.dtype, &trainer->parameters,
                                       state->first_steps, state->step_count, &replacement));
    affine_optimizer_replace(&trainer->optimizer, replacement, &trainer->parameters);
    AFFINE_TRY(affine_prepare_trainer(context, trainer));
    return list_tensors(trainer, &state->tensors);
}

static affine_status apply_state(affine_context *context, affine_trainer *trainer, loaded_state *state)
{
    AFFINE_TRY(affine_synchronize(context->device)); /* reports an earlier call's error while nothing has changed */
    AFFINE_TRY(match_groups(context, trainer, state));
    trainer->x.rank = 0;
    const state_tensor *tensors = state->tensors.items;
    const char *data = state->data;
    for (size_t i = 0; i < state->tensors.count; data += tensors[i++].size_bytes)
        if (tensors[i].size_bytes > 0)
            AFFINE_TRY(affine_copy_bytes(context->device, tensors[i].tensor.data, data, tensors[i].size_bytes));
    AFFINE_TRY(affine_optimizer_set_learning_rate(context, trainer->optimizer, state->learning_rate));
    return affine_optimizer_set_step_count(context, trainer->optimizer, state->step_count);
}

static affine_status load_trainer(affine_context *context, affine_trainer *trainer, const char *path)
{
    AFFINE_REQUIRE(path);
    AFFINE_TRY(affine_prepare_trainer(context, trainer));
    loaded_state state = {0};
    affine_status status = read_state(trainer, path, &state);
    if (status == AFFINE_OK)
        status = apply_state(context, trainer, &state);
    affine_checkpoint_close(state.file);
    free(state.tensors.items);
    free(state.data);
    free(state.first_steps);
    return status;
}

affine_status affine_trainer_load(affine_context *context, affine_trainer *trainer, const char *path)
{
    AFFINE_WITH_DEVICE_GUARD(context, load_trainer(context, trainer, path));
}

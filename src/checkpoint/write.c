#include "checkpoint/write.h"

#include "cpu/cpu.h"
#include "tensor.h"
#include "transfer.h"

enum { BUFFER_BYTES = 4 << 20 };

typedef struct {
    affine_context *context;
    json_t *entries;
    char *header; /* including the size field and the padding */
    size_t header_bytes;
    affine_list tensors; /* of affine_output_tensor, in file order */
    int64_t data_bytes;
    int64_t buffer_bytes;
    char *download_buffer, *output_buffer; /* one allocation; pages that are not needed stay untouched */
} write_state;

affine_status affine_make_output_tensor(const affine_context *context, const char *name, const affine_tensor *tensor,
                                        affine_output_tensor *output)
{
    affine_batch batch;
    AFFINE_TRY(affine_validate_batch(context, name, tensor, &batch));
    *output = (affine_output_tensor){.batch = batch};
    output->rank = tensor->rank;
    memcpy(output->shape, tensor->shape, sizeof output->shape);
    return AFFINE_OK;
}

static int64_t get_element_bytes(const affine_output_tensor *tensor)
{
    return tensor->generate ? tensor->element_bytes : affine_get_size_bytes(tensor->batch.matrix.dtype, 1);
}

static int64_t get_tensor_bytes(const affine_output_tensor *tensor)
{
    if (tensor->stored)
        return tensor->stored->end - tensor->stored->begin;
    int64_t size_bytes = get_element_bytes(tensor);
    for (int i = 0; i < affine_min(tensor->rank, AFFINE_MAX_RANK); i++)
        size_bytes *= tensor->shape[i];
    return size_bytes;
}

/* Returns the element size rounded to 1, 2, 4 or 8 bytes. A stored tensor's dtype may be unknown. */
static int64_t get_alignment(const affine_output_tensor *tensor)
{
    if (!tensor->stored)
        return get_element_bytes(tensor);
    int64_t element_bytes = get_tensor_bytes(tensor);
    for (int i = 0; i < tensor->stored->entry.rank && element_bytes > 0; i++)
        element_bytes /= affine_max(tensor->stored->entry.shape[i], 1);
    return element_bytes == 0 ? 1 : affine_min(element_bytes & -element_bytes, 8);
}

static int64_t get_dimension(const affine_output_tensor *tensor, int index)
{
    if (tensor->stored)
        return tensor->stored->entry.shape[index];
    const int64_t omitted_count = affine_max(tensor->rank - AFFINE_MAX_RANK, 0);
    return index < omitted_count ? 1 : tensor->shape[index - omitted_count];
}

/* Returns NULL if out of memory. */
static json_t *create_shape(const affine_output_tensor *tensor)
{
    json_t *shape = json_array();
    for (int i = 0; i < (tensor->stored ? tensor->stored->entry.rank : tensor->rank); i++)
        if (json_array_append_new(shape, json_integer(get_dimension(tensor, i))) != 0) {
            json_decref(shape);
            return NULL;
        }
    return shape;
}

static affine_status add_entry(write_state *state, const affine_output_tensor *tensor)
{
    const json_int_t begin = state->data_bytes, end = begin + get_tensor_bytes(tensor);
    const char *type = tensor->stored     ? tensor->stored->entry.type
                       : tensor->generate ? tensor->type
                                          : affine_get_safetensors_name(tensor->batch.matrix.dtype);
    json_t *shape = create_shape(tensor);
    json_t *entry =
        shape ? json_pack("{s:s,s:O,s:[II]}", "dtype", type, "shape", shape, "data_offsets", begin, end) : NULL;
    json_decref(shape);
    AFFINE_TRY(affine_set_json_member(state->entries, tensor->key, entry));
    state->data_bytes = end;
    return affine_list_append(&state->tensors, tensor, 1, sizeof *tensor);
}

affine_status affine_set_json_member(json_t *object, affine_text key, json_t *value)
{
#if JANSSON_VERSION_HEX >= 0x020E00
    const int result = json_object_setn_new_nocheck(object, key.data, key.length, value);
#else
    if (strlen(key.data) < key.length) {
        json_decref(value);
        return AFFINE_FAIL(AFFINE_ERROR_UNSUPPORTED, "writing the key %s needs jansson 2.14",
                           affine_quote_text(key).text);
    }
    const int result = json_object_set_new_nocheck(object, key.data, value);
#endif
    return result == 0 ? AFFINE_OK : affine_fail_errno(ENOMEM);
}

/* Orders tensors by descending element size, so that each is aligned for readers that map the file. */
static affine_status compute_layout(write_state *state, const affine_list *tensors, json_t *metadata)
{
    state->entries = json_pack("{s:O}", "__metadata__", metadata);
    if (!state->entries)
        return affine_fail_errno(ENOMEM);
    const affine_output_tensor *items = tensors->items;
    for (int64_t alignment = 8; alignment > 0; alignment /= 2)
        for (size_t i = 0; i < tensors->count; i++)
            if (get_alignment(&items[i]) == alignment)
                AFFINE_TRY(add_entry(state, &items[i]));
    return AFFINE_OK;
}

static affine_status serialize_header(write_state *state)
{
    const size_t length = json_dumpb(state->entries, NULL, 0, JSON_COMPACT);
    const uint64_t padded_length = (uint64_t)affine_round_up((int64_t)length, 8);
    if (padded_length > AFFINE_MAX_HEADER_BYTES)
        return AFFINE_FAIL(AFFINE_ERROR_ARGUMENT, "the header would have %" PRIu64 " bytes, over the limit of %d",
                           padded_length, AFFINE_MAX_HEADER_BYTES);
    state->header_bytes = sizeof padded_length + padded_length;
    state->header = malloc(state->header_bytes);
    if (length == 0 || !state->header ||
        json_dumpb(state->entries, state->header + sizeof padded_length, length, JSON_COMPACT) != length)
        return affine_fail_errno(ENOMEM);
    memcpy(state->header, &padded_length, sizeof padded_length);
    memset(state->header + sizeof padded_length + length, ' ', padded_length - length);
    return AFFINE_OK;
}

static affine_status copy_bytes(const write_state *state, affine_file *file, int descriptor, int64_t offset,
                                int64_t size_bytes)
{
    for (int64_t start = 0; start < size_bytes; start += state->buffer_bytes) {
        const int64_t chunk_bytes = affine_min(state->buffer_bytes, size_bytes - start);
        const int error = affine_read_at(descriptor, offset + start, state->output_buffer, chunk_bytes);
        if (error)
            return affine_fail_errno(error);
        AFFINE_TRY(affine_file_write(file, state->output_buffer, (size_t)chunk_bytes));
    }
    return AFFINE_OK;
}

static affine_status write_stored_tensor(const write_state *state, affine_file *file,
                                         const affine_tensor_record *tensor)
{
    const affine_input_file *source = &tensor->shard->file;
    int descriptor;
    AFFINE_TRY(affine_prefix_error(source->path, affine_input_file_reopen(source, &descriptor)));
    const affine_status status =
        copy_bytes(state, file, descriptor, tensor->shard->data_start + tensor->begin, tensor->end - tensor->begin);
    return affine_prefix_error(source->path, affine_input_file_close(source, descriptor, status));
}

/* `block` fits in a buffer. */
static affine_status write_block(const write_state *state, affine_file *file, affine_matrix block, bool transposed)
{
    affine_matrix host = block;
    if (!state->context->device->properties.has_host_memory ||
        (!transposed && block.row_stride != block.columns && block.rows > 1)) {
        host = (affine_matrix){state->download_buffer, block.dtype, block.rows, block.columns, block.columns};
        AFFINE_TRY(affine_download(state->context, host, block));
    }
    if (transposed) {
        const affine_matrix output = {state->output_buffer, block.dtype, block.columns, block.rows, block.rows};
        affine_cpu_convert(output, host, true, &state->context->device->executor);
        host = output;
    }
    return affine_file_write(file, host.data, (size_t)affine_get_size_bytes(host.dtype, host.rows * host.columns));
}

/* Writes blocks of consecutive elements of the file: whole rows of it, or a part of one. */
static affine_status write_matrix(const write_state *state, affine_file *file, affine_matrix matrix, bool transposed)
{
    const int64_t row_count = transposed ? matrix.columns : matrix.rows,
                  length = transposed ? matrix.rows : matrix.columns;
    const int64_t capacity = state->buffer_bytes / affine_get_size_bytes(matrix.dtype, 1);
    const int64_t block_length = affine_min(length, capacity), block_rows = capacity / block_length;
    for (int64_t i = 0; i < row_count; i += block_rows)
        for (int64_t j = 0; j < length; j += block_length)
            AFFINE_TRY(write_block(state, file,
                                   transposed ? affine_get_submatrix(matrix, j, i, block_length, block_rows)
                                              : affine_get_submatrix(matrix, i, j, block_rows, block_length),
                                   transposed));
    return AFFINE_OK;
}

static affine_status write_tensor(const write_state *state, affine_file *file, const affine_output_tensor *tensor)
{
    if (tensor->stored)
        return write_stored_tensor(state, file, tensor->stored);
    if (get_tensor_bytes(tensor) == 0)
        return AFFINE_OK;
    if (tensor->generate)
        return tensor->generate(state->context, tensor, file);
    for (int64_t i = 0; i < tensor->batch.count; i++)
        AFFINE_TRY(write_matrix(state, file, affine_get_batch_matrix(&tensor->batch, i), tensor->transposed));
    return AFFINE_OK;
}

static affine_status write_file(affine_file *file, void *argument)
{
    const write_state *state = argument;
    const affine_output_tensor *tensors = state->tensors.items;
    affine_file_preallocate(file, (int64_t)state->header_bytes + state->data_bytes);
    AFFINE_TRY(affine_file_write(file, state->header, state->header_bytes));
    for (size_t i = 0; i < state->tensors.count; i++)
        AFFINE_TRY(write_tensor(state, file, &tensors[i]));
    return AFFINE_OK;
}

static affine_status write_tensors(write_state *state, const char *path, const affine_list *tensors, json_t *metadata)
{
    AFFINE_TRY(compute_layout(state, tensors, metadata));
    AFFINE_TRY(serialize_header(state));
    state->buffer_bytes = affine_min(affine_round_up(state->data_bytes + 1, sizeof(double)), BUFFER_BYTES);
    state->download_buffer = malloc(2 * (size_t)state->buffer_bytes);
    if (!state->download_buffer)
        return affine_fail_errno(ENOMEM);
    state->output_buffer = state->download_buffer + state->buffer_bytes;
    return affine_file_replace(path, write_file, state);
}

affine_status affine_write_safetensors(affine_context *context, const char *path, const affine_list *tensors,
                                       json_t *metadata)
{
    write_state state = {.context = context};
    const affine_status status = write_tensors(&state, path, tensors, metadata);
    json_decref(state.entries);
    free(state.header);
    free(state.tensors.items);
    free(state.download_buffer);
    return status;
}

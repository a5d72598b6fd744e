#include "checkpoint/read.h"

#include "checkpoint/dequantize.h"
#include "checkpoint/overflow.h"
#include "checkpoint/read_bytes.h"
#include "cpu/cpu.h"
#include "cpu/parallel.h"
#include "tensor.h"
#include "transfer.h"

enum {
    GPU_BLOCK_BYTES = 8 << 20, /* per host-to-device copy */
    /* When transposing, this many source rows fill complete cache lines of each destination row. Splitting the rows
     * costs one read per row, so such a block may exceed AFFINE_READ_CHUNK_BYTES. */
    TRANSPOSE_BLOCK_ROWS = 64,
    TRANSPOSE_BLOCK_BYTES = 1 << 20,
    MAX_WORKERS = 16, /* bounds the total buffer size */
};

/* A matrix in a file. */
typedef struct {
    affine_text key;
    int descriptor;
    int64_t offset;
    affine_dtype dtype;
    int64_t rows, columns, row_stride;
} stored_matrix;

/* Reads the block at (row, column) into a dense matrix of the file's dtype. Returns 0 or an errno value. */
static int read_block(const affine_executor *executor, const stored_matrix *source, int64_t row, int64_t column,
                      affine_matrix destination)
{
    const int64_t line_bytes = affine_get_size_bytes(source->dtype, destination.columns);
    const affine_strided_read lines = {
        .offset = source->offset + affine_get_size_bytes(source->dtype, row * source->row_stride + column),
        .stride_bytes = affine_get_size_bytes(source->dtype, source->row_stride),
        .line_bytes = line_bytes,
        .line_count = destination.rows,
        .data = destination.data,
        .data_stride_bytes = line_bytes,
    };
    return affine_read_lines(executor, source->descriptor, lines);
}

/* A blocked transfer of one matrix. Each worker thread has a buffer and a contiguous range of blocks. */
typedef struct {
    affine_device_state *device;
    affine_executor block_executor; /* the threads that share one block */
    const stored_matrix *source;
    affine_matrix destination;
    bool transpose;
    int64_t block_rows, block_columns;    /* of a full block, in the file's layout */
    int64_t block_count, row_block_count; /* Blocks are indexed in column-major order. */
    int64_t worker_count;
    bool can_overflow;
    bool is_dry_run;      /* find an overflow, and leave the destination unchanged */
    bool is_staged;       /* convert into the buffer, after the block, instead of into the destination */
    int64_t buffer_bytes; /* per worker */
    char *buffers;
    double overflows[MAX_WORKERS]; /* the value at which each worker stopped, or 0 */
    _Atomic int error;
    affine_status status; /* Only a GPU upload can fail, and its only worker is the calling thread. */
} transfer_params;

static bool upload_block(transfer_params *params, affine_matrix destination, affine_matrix block, bool transpose)
{
    const affine_status status =
        affine_upload_with_executor(params->device, &params->block_executor, destination, block, transpose);
    if (status != AFFINE_OK)
        params->status = status;
    return status == AFFINE_OK;
}

static bool narrow_block(transfer_params *params, affine_matrix destination, affine_matrix block, double *overflow)
{
    affine_matrix output = destination;
    if (params->is_staged) {
        output.data = affine_get_element_address(block.data, block.dtype, params->block_rows * params->block_columns);
        output.row_stride = output.columns;
    }
    if (affine_cpu_convert(output, block, params->transpose, &params->block_executor))
        *overflow = affine_find_overflow(block, destination.dtype);
    return *overflow == 0 &&
           (!params->is_staged || params->is_dry_run || upload_block(params, destination, output, false));
}

static bool transfer_block(transfer_params *params, int64_t index, void *buffer, double *overflow)
{
    const int64_t i = index % params->row_block_count * params->block_rows,
                  j = index / params->row_block_count * params->block_columns;
    const int64_t rows = affine_min(params->block_rows, params->source->rows - i);
    const int64_t columns = affine_min(params->block_columns, params->source->columns - j);
    const affine_matrix block = {buffer, params->source->dtype, rows, columns, columns};
    const int error = read_block(&params->block_executor, params->source, i, j, block);
    if (error) {
        params->error = error;
        return false;
    }
    const affine_matrix destination = params->transpose
                                          ? affine_get_submatrix(params->destination, j, i, columns, rows)
                                          : affine_get_submatrix(params->destination, i, j, rows, columns);
    return params->can_overflow ? narrow_block(params, destination, block, overflow)
                                : upload_block(params, destination, block, params->transpose);
}

static void run_worker(void *argument, int64_t worker_index, int thread_index)
{
    (void)thread_index;
    transfer_params *params = argument;
    void *buffer = params->buffers + worker_index * params->buffer_bytes;
    int64_t index = params->block_count * worker_index / params->worker_count;
    while (index < params->block_count * (worker_index + 1) / params->worker_count &&
           transfer_block(params, index, buffer, &params->overflows[worker_index]))
        index++;
}

static affine_status get_transfer_status(const transfer_params *params)
{
    if (params->error)
        return affine_fail_errno(params->error);
    for (int64_t i = 0; i < params->worker_count; i++)
        if (params->overflows[i] != 0)
            return affine_fail_overflow(params->source->key, params->overflows[i], params->destination.dtype);
    return params->status;
}

/* On the CPU each thread converts the block that it just read, while it is in cache. A GPU needs few, large copies,
 * so all threads read one block at a time. */
static affine_status read_in_blocks(affine_context *context, const stored_matrix *source, affine_matrix destination,
                                    bool transpose, bool is_dry_run)
{
    const bool on_gpu = !context->device->properties.has_host_memory;
    transfer_params params = {.device = context->device,
                              .block_executor =
                                  on_gpu ? context->device->executor : (affine_executor){.thread_count = 1},
                              .source = source,
                              .destination = destination,
                              .transpose = transpose,
                              .can_overflow = affine_can_overflow(source->dtype, destination.dtype),
                              .is_dry_run = is_dry_run};
    params.is_staged = params.can_overflow && (on_gpu || is_dry_run);

    const int64_t element_bytes = affine_get_size_bytes(source->dtype, 1);
    const int64_t default_elements = (on_gpu ? GPU_BLOCK_BYTES : AFFINE_READ_CHUNK_BYTES) / element_bytes;
    const int64_t max_elements = on_gpu || !transpose ? default_elements : TRANSPOSE_BLOCK_BYTES / element_bytes;
    const int64_t row_multiple = transpose ? affine_min(source->rows, TRANSPOSE_BLOCK_ROWS) : 1;
    params.block_columns =
        affine_ceil_div(source->columns, affine_ceil_div(source->columns, max_elements / row_multiple));
    params.block_rows =
        affine_min(source->rows, affine_max(default_elements / params.block_columns / row_multiple, 1) * row_multiple);
    params.row_block_count = affine_ceil_div(source->rows, params.block_rows);
    params.block_count = params.row_block_count * affine_ceil_div(source->columns, params.block_columns);
    params.worker_count =
        on_gpu ? 1 : affine_min(affine_min(context->device->executor.thread_count, MAX_WORKERS), params.block_count);

    const int64_t staged_element_bytes = params.is_staged ? affine_get_size_bytes(destination.dtype, 1) : 0;
    params.buffer_bytes = affine_round_up(
        params.block_rows * params.block_columns * (element_bytes + staged_element_bytes), sizeof(double));
    params.buffers = malloc((size_t)(params.worker_count * params.buffer_bytes));
    if (!params.buffers)
        return AFFINE_FAIL(AFFINE_ERROR_MEMORY, "out of host memory for a read buffer");
    affine_parallel_for(&context->device->executor, params.worker_count, run_worker, &params);
    free(params.buffers);
    return get_transfer_status(&params);
}

static affine_status read_matrix(affine_context *context, const stored_matrix *source, affine_matrix destination,
                                 bool transpose, bool holds_user_data)
{
    if (holds_user_data && affine_can_overflow(source->dtype, destination.dtype))
        AFFINE_TRY(read_in_blocks(context, source, destination, transpose, true));
    if (!context->device->properties.has_host_memory || transpose || destination.dtype != source->dtype ||
        destination.row_stride != destination.columns)
        return read_in_blocks(context, source, destination, transpose, false);
    const int error = read_block(&context->device->executor, source, 0, 0, destination);
    return error ? affine_fail_errno(error) : AFFINE_OK;
}

static affine_status read_record(affine_context *context, const affine_tensor_record *tensor,
                                 affine_stored_region region, affine_matrix destination, bool holds_user_data)
{
    const bool transpose = region.is_transposed;
    if (affine_is_empty(destination))
        return AFFINE_OK;
    const affine_input_file *file = &tensor->shard->file;
    stored_matrix source = {
        .key = affine_get_tensor_key(tensor),
        .offset = tensor->shard->data_start + tensor->begin +
                  affine_get_size_bytes(tensor->entry.dtype, region.first_element),
        .dtype = tensor->entry.dtype,
        .rows = transpose ? destination.columns : destination.rows,
        .columns = transpose ? destination.rows : destination.columns,
        .row_stride = region.row_stride,
    };
    AFFINE_TRY(affine_prefix_error(file->path, affine_input_file_reopen(file, &source.descriptor)));
    const affine_status status = read_matrix(context, &source, destination, transpose, holds_user_data);
    return affine_prefix_error(file->path, affine_input_file_close(file, source.descriptor, status));
}

affine_status affine_read_tensor_data(affine_context *context, const affine_tensor_record *tensor,
                                      affine_stored_region region, affine_matrix destination)
{
    return read_record(context, tensor, region, destination, false);
}

/* What affine_checkpoint_read reads for a key. */
typedef struct {
    affine_stored_weight quantized;
    const affine_tensor_record *record; /* if it is not quantized */
    int rank;
    const int64_t *shape;
    int64_t logical_shape[3];
} readable_tensor;

static affine_status find_readable_tensor(const affine_checkpoint *checkpoint, const char *key, readable_tensor *found)
{
    AFFINE_REQUIRE(checkpoint);
    AFFINE_REQUIRE(key);
    AFFINE_TRY(affine_find_quantized_weight(checkpoint, affine_make_text(key), false, &found->quantized));
    if (found->quantized.format) {
        found->rank = affine_get_logical_shape(&found->quantized, found->logical_shape);
        found->shape = found->logical_shape;
        return AFFINE_OK;
    }
    AFFINE_TRY(affine_checkpoint_require_tensor(checkpoint, key, &found->record));
    found->rank = found->record->entry.rank;
    found->shape = found->record->entry.shape;
    return AFFINE_OK;
}

affine_status affine_checkpoint_get_shape(const affine_checkpoint *checkpoint, const char *key, int *rank,
                                          int64_t shape[AFFINE_MAX_RANK])
{
    AFFINE_REQUIRE(rank);
    AFFINE_REQUIRE(shape);
    readable_tensor found;
    AFFINE_TRY(find_readable_tensor(checkpoint, key, &found));
    if (found.rank > AFFINE_MAX_RANK)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s has %d dimensions, over the limit of %d", AFFINE_QUOTED(key),
                           found.rank, AFFINE_MAX_RANK);
    *rank = found.rank;
    memcpy(shape, found.shape, (size_t)found.rank * sizeof *shape);
    return AFFINE_OK;
}

static affine_status read_tensor(affine_context *context, const affine_checkpoint *checkpoint, const char *key,
                                 const affine_tensor *tensor)
{
    readable_tensor found;
    affine_matrix destination;
    AFFINE_TRY(find_readable_tensor(checkpoint, key, &found));
    AFFINE_TRY(affine_validate_tensor(context, "tensor", tensor, &destination));
    if (found.rank != tensor->rank || memcmp(found.shape, tensor->shape, (size_t)found.rank * sizeof(int64_t)) != 0)
        return AFFINE_FAIL(AFFINE_ERROR_SHAPE, "%s is %s but the tensor is %s", AFFINE_QUOTED(key),
                           AFFINE_FORMAT_SHAPE(&found), AFFINE_FORMAT_SHAPE(tensor));
    if (found.quantized.format)
        return affine_read_dequantized(context, &found.quantized, destination);
    return read_record(context, found.record, (affine_stored_region){0, destination.columns, false}, destination, true);
}

affine_status affine_checkpoint_read(affine_context *context, const affine_checkpoint *checkpoint, const char *key,
                                     const affine_tensor *tensor)
{
    AFFINE_WITH_DEVICE_GUARD(context, read_tensor(context, checkpoint, key, tensor));
}

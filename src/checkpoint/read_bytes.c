#include "checkpoint/read_bytes.h"

#include "cpu/parallel.h"

typedef struct {
    affine_strided_read lines;
    int descriptor;
    int64_t chunks_per_line;
    _Atomic int error;
} read_params;

static void read_chunk(void *argument, int64_t chunk_index, int thread_index)
{
    (void)thread_index;
    read_params *params = argument;
    const affine_strided_read *lines = &params->lines;
    const int64_t line_index = chunk_index / params->chunks_per_line,
                  chunk_offset = chunk_index % params->chunks_per_line * AFFINE_READ_CHUNK_BYTES;
    const int error =
        affine_read_at(params->descriptor, lines->offset + line_index * lines->stride_bytes + chunk_offset,
                       (char *)lines->data + line_index * lines->data_stride_bytes + chunk_offset,
                       affine_min(AFFINE_READ_CHUNK_BYTES, lines->line_bytes - chunk_offset));
    if (error)
        params->error = error;
}

int affine_read_lines(const affine_executor *executor, int descriptor, affine_strided_read lines)
{
    if (lines.stride_bytes == lines.line_bytes && lines.data_stride_bytes == lines.line_bytes) {
        lines.line_bytes *= lines.line_count;
        lines.line_count = 1;
    }
    read_params params = {lines, descriptor, affine_ceil_div(lines.line_bytes, AFFINE_READ_CHUNK_BYTES), 0};
    affine_parallel_for(executor, lines.line_count * params.chunks_per_line, read_chunk, &params);
    return params.error;
}

affine_status affine_read_tensor_lines(const affine_executor *executor, const affine_tensor_record *tensor,
                                       affine_strided_read lines)
{
    const affine_input_file *file = &tensor->shard->file;
    int descriptor;
    AFFINE_TRY(affine_prefix_error(file->path, affine_input_file_reopen(file, &descriptor)));
    lines.offset += tensor->shard->data_start + tensor->begin;
    const int error = affine_read_lines(executor, descriptor, lines);
    return affine_prefix_error(file->path,
                               affine_input_file_close(file, descriptor, error ? affine_fail_errno(error) : AFFINE_OK));
}

affine_status affine_read_bytes(const affine_tensor_record *tensor, int64_t offset, int64_t size_bytes, void *data)
{
    const affine_strided_read lines = {.offset = offset, .line_bytes = size_bytes, .line_count = 1, .data = data};
    return affine_read_tensor_lines(&(affine_executor){.thread_count = 1}, tensor, lines);
}

affine_status affine_read_integers(const affine_tensor_record *tensor, int64_t count, int64_t *values)
{
    const int64_t size_bytes = affine_get_stored_bytes(tensor);
    AFFINE_TRY(affine_read_bytes(tensor, 0, size_bytes, values));
    /* Widening from the end overwrites only elements that are already widened. */
    for (int64_t i = count - 1; size_bytes / count == sizeof(int32_t) && i >= 0; i--) {
        int32_t value;
        memcpy(&value, (char *)values + i * (int64_t)sizeof value, sizeof value);
        values[i] = value;
    }
    return AFFINE_OK;
}

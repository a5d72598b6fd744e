#include "checkpoint/gguf_writer.h"

#include <stdlib.h>
#include <string.h>

void gguf_put_bytes(gguf_writer *writer, const void *bytes, size_t size)
{
    if (size > sizeof writer->bytes - writer->size)
        abort();
    if (bytes)
        memcpy(writer->bytes + writer->size, bytes, size);
    else
        memset(writer->bytes + writer->size, 0, size);
    writer->size += size;
}

void gguf_put_integer(gguf_writer *writer, uint64_t value, size_t size)
{
    gguf_put_bytes(writer, &value, size);
}

void gguf_begin(gguf_writer *writer, uint64_t tensor_count, uint64_t pair_count)
{
    writer->size = 0;
    gguf_put_bytes(writer, "GGUF", 4);
    gguf_put_integer(writer, 3, 4);
    gguf_put_integer(writer, tensor_count, 8);
    gguf_put_integer(writer, pair_count, 8);
}

void gguf_put_string(gguf_writer *writer, const char *string)
{
    gguf_put_integer(writer, strlen(string), 8);
    gguf_put_bytes(writer, string, strlen(string));
}

void gguf_put_key(gguf_writer *writer, const char *key, gguf_value_type type)
{
    gguf_put_string(writer, key);
    gguf_put_integer(writer, type, 4);
}

void gguf_put_scalar(gguf_writer *writer, const char *key, gguf_value_type type, uint64_t bits)
{
    static const size_t sizes[] = {1, 1, 2, 2, 4, 4, 4, 1, [GGUF_U64] = 8, 8, 8};
    gguf_put_key(writer, key, type);
    gguf_put_integer(writer, bits, sizes[type]);
}

void gguf_put_array(gguf_writer *writer, const char *key, gguf_value_type element_type, uint64_t count)
{
    gguf_put_key(writer, key, GGUF_ARRAY);
    gguf_put_integer(writer, element_type, 4);
    gguf_put_integer(writer, count, 8);
}

void gguf_put_split(gguf_writer *writer, int part_index, int part_count, int tensor_count)
{
    gguf_put_scalar(writer, "split.no", GGUF_U16, (uint64_t)part_index);
    gguf_put_scalar(writer, "split.count", GGUF_U16, (uint64_t)part_count);
    gguf_put_scalar(writer, "split.tensors.count", GGUF_I32, (uint64_t)tensor_count);
}

void gguf_put_tensor_entry(gguf_writer *writer, const char *key, uint32_t type, uint64_t offset, size_t rank,
                           const uint64_t *dimensions)
{
    gguf_put_string(writer, key);
    gguf_put_integer(writer, rank, 4);
    gguf_put_bytes(writer, dimensions, rank * sizeof *dimensions);
    gguf_put_integer(writer, type, 4);
    gguf_put_integer(writer, offset, 8);
}

void gguf_put_data(gguf_writer *writer, size_t alignment, const void *data, size_t size)
{
    gguf_put_bytes(writer, NULL, (alignment - writer->size % alignment) % alignment);
    gguf_put_bytes(writer, data, size);
}

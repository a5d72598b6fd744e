#include "checkpoint/files.h"

#include "core/random.h"

#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

int setup_temp_directory(void **state)
{
    const char *parent = getenv("TMPDIR");
    char *directory;
    if (asprintf(&directory, "%s/affine-test-XXXXXX", parent ? parent : "/tmp") < 0)
        return -1;
    *state = directory;
    return mkdtemp(directory) ? chdir(directory) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *position)
{
    (void)status, (void)kind, (void)position;
    return remove(path);
}

int teardown_temp_directory(void **state)
{
    const int result = chdir("/") || nftw(*state, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return result;
}

static void create_parent_directories(const char *path)
{
    char directory[512];
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(directory, sizeof directory, "%.*s", (int)(slash - path), path);
        mkdir(directory, 0777);
    }
}

static FILE *create_file(const char *path)
{
    create_parent_directories(path);
    FILE *file = fopen(path, "wb");
    if (!file)
        test_fail("cannot create %s", path);
    return file;
}

static void put_json(FILE *file, const char *text)
{
    for (; *text; text++)
        putc_unlocked(*text == '\'' ? '"' : *text, file);
}

void write_bytes(const char *path, const void *bytes, size_t size)
{
    FILE *file = create_file(path);
    assert_int_equal(fwrite(bytes, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
}

void write_text(const char *path, const char *text)
{
    write_bytes(path, text, strlen(text));
}

void write_symlink(const char *path, const char *target)
{
    create_parent_directories(path);
    assert_int_equal(symlink(target, path), 0);
}

void write_json(const char *path, const char *text)
{
    FILE *file = create_file(path);
    put_json(file, text);
    assert_int_equal(fclose(file), 0);
}

void write_safetensors(const char *path, const char *header, const void *data, int64_t size)
{
    const uint64_t length = strlen(header);
    FILE *file = create_file(path);
    fwrite(&length, sizeof length, 1, file);
    put_json(file, header);
    if (data)
        fwrite(data, 1, (size_t)size, file);
    assert_int_equal(fclose(file), 0);
    assert_int_equal(truncate(path, (off_t)(sizeof length + length) + size), 0);
}

static double round_to_dtype(affine_dtype dtype, double value)
{
    double element;
    affine_store(&element, dtype, 0, value);
    return affine_load(&element, dtype, 0);
}

double get_stored_value(const tensor_spec *tensor, int64_t index)
{
    return round_to_dtype(tensor->dtype, affine_uniform(test_seed + tensor->seed, (uint64_t)index));
}

static int64_t get_element_count(const tensor_spec *tensor)
{
    int64_t count = 1;
    for (int i = 0; i < tensor->rank; i++)
        count *= tensor->shape[i];
    return count;
}

void write_tensors(const char *path, const tensor_spec *tensors)
{
    char *header, *data;
    size_t header_size, data_size;
    FILE *text = open_memstream(&header, &header_size), *bytes = open_memstream(&data, &data_size);
    for (const tensor_spec *tensor = tensors; tensor->key; tensor++) {
        const long begin = ftell(bytes);
        for (int64_t i = 0, count = get_element_count(tensor); i < count; i++) {
            double element;
            affine_store(&element, tensor->dtype, 0, get_stored_value(tensor, i));
            fwrite_unlocked(&element, affine_dtype_size(tensor->dtype), 1, bytes);
        }
        fprintf(text, "%c'%s':{'dtype':'%s','shape':%s,'data_offsets':[%ld,%ld]}", tensor == tensors ? '{' : ',',
                tensor->key, affine_get_safetensors_name(tensor->dtype), AFFINE_FORMAT_SHAPE(tensor), begin,
                ftell(bytes));
    }
    fputs(ftell(text) % 2 ? "} " : "}", text);
    fclose(text);
    fclose(bytes);
    write_safetensors(path, header, data, (int64_t)data_size);
    free(header);
    free(data);
}

char *read_bytes(const char *path, size_t *size)
{
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || stat(path, &status) != 0)
        test_fail("cannot read %s", path);
    char *bytes = test_allocate_array((size_t)status.st_size, 1);
    *size = fread(bytes, 1, (size_t)status.st_size, file);
    fclose(file);
    return bytes;
}

affine_checkpoint *open_checkpoint(const char *path)
{
    affine_checkpoint *checkpoint = NULL;
    assert_ok(affine_checkpoint_open(path, &checkpoint));
    return checkpoint;
}

void check_open_fails(const char *path, const char *expected_message, const char *file, int line)
{
    affine_checkpoint *checkpoint = NULL;
    test_check_error(affine_checkpoint_open(path, &checkpoint), AFFINE_ERROR_FILE, expected_message, file, line);
    assert_null(checkpoint);
}

void assert_matches_stored(const affine_tensor *tensor, int64_t offset, const tensor_spec *source, bool transposed)
{
    const int64_t count = get_element_count(source), rows = source->shape[0], columns = source->shape[1];
    assert_non_null(tensor);
    assert_true(offset + count <= test_count_elements(tensor));
    double *actual = test_read_tensor(test_context, tensor);
    for (int64_t i = 0; i < count; i++) {
        const double expected =
            round_to_dtype(tensor->dtype, get_stored_value(source, transposed ? i % rows * columns + i / rows : i));
        if (actual[offset + i] != expected)
            test_fail("element %" PRId64 " of %s, read as %s, is %.17g but expected %.17g", i, source->key,
                      affine_dtype_name(tensor->dtype), actual[offset + i], expected);
    }
    free(actual);
}

affine_linear *load_layer(const char *path, const char *name, affine_load_options options)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_linear *layer = NULL;
    assert_ok(affine_linear_load(test_context, checkpoint, name, &options, &layer));
    affine_checkpoint_close(checkpoint);
    return layer;
}

affine_status load_expecting_failure(const char *path, const char *name, affine_load_options options)
{
    affine_checkpoint *checkpoint = open_checkpoint(path);
    affine_linear *layer = NULL;
    const affine_status status = affine_linear_load(test_context, checkpoint, name, &options, &layer);
    assert_null(layer);
    affine_checkpoint_close(checkpoint);
    return status;
}

affine_linear *create_layer(affine_dtype dtype, int64_t in_features, int64_t out_features, bool no_bias)
{
    const affine_linear_options options = {
        .in_features = in_features, .out_features = out_features, .no_bias = no_bias, .dtype = dtype};
    affine_linear *layer = NULL;
    assert_ok(affine_linear_create(test_context, &options, &layer));
    return layer;
}

affine_status save_layer(const char *path, const char *name, affine_linear *layer)
{
    return affine_checkpoint_save(test_context, path, 1, &name, &layer);
}

static void assert_tensors_equal(const affine_tensor *actual, const affine_tensor *expected)
{
    assert_int_equal(!actual, !expected);
    if (!actual || !expected)
        return;
    assert_int_equal(actual->dtype, expected->dtype);
    assert_memory_equal(actual->shape, expected->shape, sizeof actual->shape);
    double *values = test_read_tensor(test_context, expected);
    assert_values(test_context, actual, values, 0);
    free(values);
}

void assert_loads_as(const char *path, const char *name, affine_load_options options, const affine_linear *expected)
{
    affine_linear *actual = load_layer(path, name, options);
    assert_tensors_equal(affine_linear_weight(actual), affine_linear_weight(expected));
    assert_tensors_equal(affine_linear_bias(actual), affine_linear_bias(expected));
    affine_linear_destroy(actual);
}

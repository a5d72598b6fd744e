/* Loading layers and tensors from a checkpoint. */
#include "checkpoint/files.h"
#include "linear.h"

#include <fcntl.h>
#include <math.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

static const tensor_spec weight = {"fc.weight", AFFINE_F32, 2, {6, 5}, 1}, bias = {"fc.bias", AFFINE_F32, 1, {6}, 2};

static void check_layer(int64_t rows, int64_t columns, affine_dtype stored_dtype, affine_dtype layer_dtype,
                        bool transposed)
{
    const tensor_spec matrix = {"weight", stored_dtype, 2, {rows, columns}, 1};
    const tensor_spec vector = {"bias", (stored_dtype + 1) % 4, 1, {transposed ? columns : rows}, 2};
    write_model("file", vector, matrix);
    affine_linear *layer =
        load_layer("file", "",
                   OPTIONS(.convert = layer_dtype != stored_dtype,
                           .dtype = layer_dtype != stored_dtype ? layer_dtype : 0, .transposed = transposed));
    const affine_tensor *loaded = affine_linear_weight(layer);
    assert_true(loaded->dtype == layer_dtype && loaded->shape[transposed] == rows &&
                loaded->shape[!transposed] == columns);
    assert_matches_stored(loaded, 0, &matrix, transposed);
    assert_matches_stored(affine_linear_bias(layer), 0, &vector, false);
    affine_linear_destroy(layer);
}

static void test_load_converts_every_dtype_pair(void **state)
{
    for (int i = 0; i < 32; i++)
        check_layer(37, 21, i % 4, i / 4 % 4, i / 16);
}

static void test_load_edge_shapes_in_both_layouts(void **state)
{
    /* The last three exceed the read buffer: in total, in one transpose block, and in a single row. */
    static const int64_t shapes[][2] = {{1, 1}, {9, 9}, {0, 4}, {4, 0}, {1101, 1001}, {67, 17001}, {1, 1100001}};
    for (size_t i = 0; i < AFFINE_COUNT(shapes); i++) {
        check_layer(shapes[i][0], shapes[i][1], AFFINE_F64, AFFINE_F32, true);
        check_layer(shapes[i][0], shapes[i][1], AFFINE_F64, i % 2 ? AFFINE_F64 : AFFINE_BF16, false);
    }
}

/* Asserts that the layer computes relu(x gate^T + b) * (x up^T + b) for x = [1, 0, 0, 0, 0]. */
static void assert_gated_output(const affine_linear *layer, int64_t out_features)
{
    double *w = test_read_tensor(test_context, affine_linear_weight(layer)), expected[6];
    double *b = test_read_tensor(test_context, affine_linear_bias(layer));
    for (int64_t i = 0; i < out_features; i++)
        expected[i] = fmax(w[5 * i] + b[i], 0) * (w[5 * (out_features + i)] + b[out_features + i]);
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, ((double[]){1, 0, 0, 0, 0}), 5);
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, NULL, out_features);
    assert_ok(affine_linear_forward(test_context, layer, &x, &y));
    assert_values(test_context, &y, expected, 1e-6);
    test_free_tensors(test_context, &x, &y);
    free(w);
    free(b);
}

static void test_load_gated_from_fused_or_separate_tensors(void **state)
{
    const tensor_spec up = {"up.weight", AFFINE_BF16, 2, {6, 5}, 3}, up_bias = {"up.bias", AFFINE_F32, 1, {6}, 4};
    const tensor_spec no_bias_weight = {"no_bias.weight", AFFINE_F32, 2, {6, 5}, 5};
    write_model("file", weight, bias, up, up_bias, no_bias_weight, {"odd.weight", AFFINE_F32, 2, {3, 5}, 6});
    affine_linear *fused = load_layer("file", "fc", OPTIONS(.gated = true, .activation = AFFINE_ACTIVATION_RELU));
    assert_matches_stored(affine_linear_weight(fused), 0, &weight, false);
    assert_gated_output(fused, 3);
    affine_linear *concatenated =
        load_layer("file", "fc", OPTIONS(.gated = true, .up = "up", .activation = AFFINE_ACTIVATION_RELU));
    assert_matches_stored(affine_linear_weight(concatenated), 0, &weight, false);
    assert_matches_stored(affine_linear_weight(concatenated), 30, &up, false);
    assert_matches_stored(affine_linear_bias(concatenated), 6, &up_bias, false);
    assert_gated_output(concatenated, 6);
    affine_linear *transposed = load_layer("file", "no_bias", OPTIONS(.up = "no_bias", .transposed = true));
    assert_matches_stored(affine_linear_weight(transposed), 30, &no_bias_weight, true);
    assert_null(affine_linear_bias(transposed));

    assert_error(load_expecting_failure("file", "odd", OPTIONS(.gated = true)), AFFINE_ERROR_SHAPE,
                 "3 output features cannot be split");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.up = "odd")), AFFINE_ERROR_SHAPE,
                 "gate and up shapes must match");
    assert_error(load_expecting_failure("file", "no_bias", OPTIONS(.up = "up")), AFFINE_ERROR_FILE,
                 "other projection has no bias");
    affine_linear_destroy(fused);
    affine_linear_destroy(concatenated);
    affine_linear_destroy(transposed);
}

static void test_load_tied_weight_by_exact_key(void **state)
{
    const tensor_spec embedding = {"transformer.wte.weight", AFFINE_F16, 2, {6, 5}, 3};
    write_model("file", embedding, bias, {"a.weight", AFFINE_F32, 0, {0}, 0}, {"b", AFFINE_F32, 0, {0}, 0});
    assert_error(load_expecting_failure("file", "lm_head", OPTIONS(0)), AFFINE_ERROR_FILE,
                 "\"file\" has no tensor \"lm_head.weight\"");
    assert_error(load_expecting_failure("file", "wte", OPTIONS(0)), AFFINE_ERROR_FILE,
                 "nearest keys are \"transformer.wte.weight\", ");
    assert_error(load_expecting_failure("file", "transformer.wet", OPTIONS(0)), AFFINE_ERROR_FILE,
                 "are \"transformer.wte.weight\"");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.weight_key = embedding.key, .bias_key = "fc.bais")),
                 AFFINE_ERROR_FILE, "no tensor \"fc.bais\"; the nearest keys are \"fc.bias\"");
    affine_linear *layers[] = {
        load_layer("file", "fc", OPTIONS(.weight_key = embedding.key)),
        load_layer("file", NULL, OPTIONS(.weight_key = embedding.key, .bias_key = bias.key)),
        load_layer("file", "lm_head", OPTIONS(.weight_key = embedding.key)),
    };
    for (int i = 0; i < 3; i++) {
        assert_matches_stored(affine_linear_weight(layers[i]), 0, &embedding, false);
        if (i < 2)
            assert_matches_stored(affine_linear_bias(layers[i]), 0, &bias, false);
        else
            assert_null(affine_linear_bias(layers[i]));
        affine_linear_destroy(layers[i]);
    }
}

static void test_load_rejects_invalid_tensors_and_options(void **state)
{
    write_model("file", weight, bias, {"conv.weight", AFFINE_F32, 2, {5, 6}, 0}, {"conv.bias", AFFINE_F32, 1, {6}, 0},
                {"attn.weight", AFFINE_F32, 2, {1, 4}, 0}, {"attn.bias", AFFINE_F32, 4, {1, 1, 4, 4}, 0},
                {"norm.weight", AFFINE_F32, 1, {6}, 0});
    assert_error(load_expecting_failure("file", "conv", OPTIONS(0)), AFFINE_ERROR_SHAPE,
                 "appears to be [in, out], so set `transposed`");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.transposed = true)), AFFINE_ERROR_SHAPE,
                 "clear `transposed`");
    assert_error(load_expecting_failure("file", "attn", OPTIONS(0)), AFFINE_ERROR_SHAPE,
                 "\"attn.bias\" is [1, 1, 4, 4]");
    assert_error(load_expecting_failure("file", "norm", OPTIONS(0)), AFFINE_ERROR_SHAPE, "\"norm.weight\" is [6]");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.dtype = AFFINE_F16)), AFFINE_ERROR_ARGUMENT,
                 "convert is not set");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.convert = true, .dtype = 9)), AFFINE_ERROR_ARGUMENT,
                 "dtype 9");
    assert_error(load_expecting_failure("file", "fc", OPTIONS(.activation = 99)), AFFINE_ERROR_ARGUMENT, "99");
    assert_error(load_expecting_failure("file", NULL, OPTIONS(0)), AFFINE_ERROR_ARGUMENT, "name is NULL");
    assert_error(affine_linear_load(test_context, NULL, "fc", NULL, NULL), AFFINE_ERROR_ARGUMENT, "checkpoint is NULL");

    write_safetensors("file",
                      "{'fp8.weight':{'dtype':'F8_E4M3','shape':[2,2],'data_offsets':[0,4]},"
                      "'int.weight':{'dtype':'I8','shape':[2,2],'data_offsets':[4,8]},"
                      "'huge.weight':{'dtype':'F32','shape':[0,9223372036854775807],'data_offsets':[8,8]}}",
                      NULL, 8);
    assert_error(load_expecting_failure("file", "fp8", OPTIONS(.convert = true)), AFFINE_ERROR_UNSUPPORTED,
                 "dtype \"F8_E4M3\"");
    assert_error(load_expecting_failure("file", "int", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED, "dtype \"I8\"");
    assert_error(load_expecting_failure("file", "huge", OPTIONS(0)), AFFINE_ERROR_SHAPE, "overflows");
}

static void test_read_into_padded_rows(void **state)
{
    const tensor_spec cube = {"cube", AFFINE_F32, 3, {2, 3, 4}, 1};
    write_model("file", cube, weight);
    affine_checkpoint *checkpoint = open_checkpoint("file");
    affine_tensor padded = test_create_tensor(test_context, AFFINE_F32, NULL, 2, 3, 7), view = padded;
    double *expected = test_read_tensor(test_context, &padded);
    view.shape[2] = 4;
    view.row_stride = 7;
    assert_error(affine_checkpoint_read(test_context, checkpoint, "cube", &padded), AFFINE_ERROR_SHAPE,
                 "\"cube\" is [2, 3, 4] but the tensor is [2, 3, 7]");
    assert_error(affine_checkpoint_read(test_context, checkpoint, NULL, &view), AFFINE_ERROR_ARGUMENT, "key is NULL");
    assert_values(test_context, &padded, expected, 0);
    assert_ok(affine_checkpoint_read(test_context, checkpoint, "cube", &view));
    for (int i = 0; i < 24; i++)
        expected[i / 4 * 7 + i % 4] = get_stored_value(&cube, i);
    assert_values(test_context, &padded, expected, 0);
    free(expected);
    test_free_tensors(test_context, &padded);
    affine_checkpoint_close(checkpoint);
}

static void test_read_rejects_modified_file(void **state)
{
    const tensor_spec other = {"fc.weight", AFFINE_F32, 2, {6, 5}, 9};
    affine_tensor tensor = test_create_tensor(test_context, AFFINE_F32, NULL, 6, 5);
    for (int change = 0; change < 4; change++) {
        write_model("other", other);
        write_model("file", weight);
        affine_checkpoint *checkpoint = open_checkpoint("file");
        assert_int_equal(chdir("/"), 0);
        assert_ok(affine_checkpoint_read(test_context, checkpoint, weight.key, &tensor));
        assert_int_equal(chdir(*state), 0);
        if (change == 0)
            write_model("file", other);
        else
            assert_int_equal(change == 1   ? rename("other", "file")
                             : change == 2 ? truncate("file", 99)
                                           : unlink("file"),
                             0);
        assert_error(affine_checkpoint_read(test_context, checkpoint, weight.key, &tensor), AFFINE_ERROR_FILE,
                     change < 3 ? "changed since it was opened" : "No such file");
        assert_matches_stored(&tensor, 0, &weight, false);
        affine_checkpoint_close(checkpoint);
    }
    test_free_tensors(test_context, &tensor);
}

/* Overwrites a zero-filled file with nonzero bytes from the end, so that a sequential reader would see both. */
static void *overwrite_file(void *barrier)
{
    static char nonzero_bytes[1 << 16];
    memset(nonzero_bytes, 0x3F, sizeof nonzero_bytes);
    const int descriptor = open("file", O_WRONLY);
    pthread_barrier_wait(barrier);
    off_t offset = lseek(descriptor, 0, SEEK_END) - (off_t)sizeof nonzero_bytes;
    while (offset > 0 && pwrite(descriptor, nonzero_bytes, sizeof nonzero_bytes, offset) > 0)
        offset -= (off_t)sizeof nonzero_bytes;
    close(descriptor);
    return NULL;
}

static void test_load_during_write_never_mixes_data(void **state)
{
    for (int iteration = 0; iteration < 8; iteration++) {
        write_safetensors("file", "{'weight':{'dtype':'F64','shape':[1024,1024],'data_offsets':[0,8388608]}}", NULL,
                          8 << 20);
        affine_checkpoint *checkpoint = open_checkpoint("file");
        pthread_barrier_t barrier;
        pthread_t writer;
        pthread_barrier_init(&barrier, NULL, 2);
        assert_int_equal(pthread_create(&writer, NULL, overwrite_file, &barrier), 0);
        pthread_barrier_wait(&barrier);
        affine_linear *layer = NULL;
        const affine_status status = affine_linear_load(test_context, checkpoint, "", NULL, &layer);
        pthread_join(writer, NULL);
        pthread_barrier_destroy(&barrier);
        double *zeros = test_allocate_array(1 << 20, sizeof *zeros);
        if (status == AFFINE_OK)
            assert_values(test_context, affine_linear_weight(layer), zeros, 0);
        else
            assert_error(status, AFFINE_ERROR_FILE, "changed since it was opened");
        free(zeros);
        affine_linear_destroy(layer);
        affine_checkpoint_close(checkpoint);
    }
}

static void *load_in_new_context(void *checkpoint)
{
    affine_context *context = NULL;
    affine_linear *layer = NULL;
    if (affine_context_create(&(affine_context_options){.device = test_device, .threads = 1}, &context) == AFFINE_OK)
        affine_linear_load(context, checkpoint, "fc", &OPTIONS(.convert = true, .dtype = AFFINE_F64), &layer);
    affine_context_destroy(context);
    return layer;
}

static void test_load_from_concurrent_threads(void **state)
{
    write_model("file", weight, bias);
    affine_checkpoint *checkpoint = open_checkpoint("file");
    pthread_t threads[4];
    void *layers[4];
    for (int i = 0; i < 4; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, load_in_new_context, checkpoint), 0);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], &layers[i]);
    affine_checkpoint_close(checkpoint);
    for (int i = 0; i < 4; i++) {
        assert_matches_stored(affine_linear_weight(layers[i]), 0, &weight, false);
        affine_linear_destroy(layers[i]);
    }
}

static void test_load_frozen_option_freezes_layer(void **state)
{
    write_model("file", weight, bias);
    for (int frozen = 0; frozen < 2; frozen++) {
        affine_linear *layer = load_layer("file", "fc", OPTIONS(.frozen = frozen));
        assert_int_equal(affine_is_frozen(layer), frozen);
        assert_matches_stored(affine_linear_weight(layer), 0, &weight, false);
        affine_linear_destroy(layer);
    }
}

static long get_peak_rss_megabytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss / 1024;
}

/* Must run first, while the process's peak RSS is low. The layer is 16 MB and the file is 64 MB. */
static void test_load_peak_memory_below_file_size(void **state)
{
    write_safetensors("file", "{'weight':{'dtype':'F64','shape':[2048,4096],'data_offsets':[0,67108864]}}", NULL,
                      64 << 20);
    const long initial_peak = get_peak_rss_megabytes();
    affine_linear_destroy(load_layer("file", "", OPTIONS(.convert = true, .dtype = AFFINE_BF16, .transposed = true)));
    if (get_peak_rss_megabytes() - initial_peak >= 64)
        test_fail("peak RSS increased by %ld MB", get_peak_rss_megabytes() - initial_peak);
}

TEST_MAIN(temp_directory_test(test_load_peak_memory_below_file_size),
          temp_directory_test(test_load_converts_every_dtype_pair),
          temp_directory_test(test_load_edge_shapes_in_both_layouts),
          temp_directory_test(test_load_gated_from_fused_or_separate_tensors),
          temp_directory_test(test_load_tied_weight_by_exact_key),
          temp_directory_test(test_load_rejects_invalid_tensors_and_options),
          temp_directory_test(test_read_into_padded_rows), temp_directory_test(test_read_rejects_modified_file),
          temp_directory_test(test_load_during_write_never_mixes_data),
          temp_directory_test(test_load_from_concurrent_threads),
          temp_directory_test(test_load_frozen_option_freezes_layer))

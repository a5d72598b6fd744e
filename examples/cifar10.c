/* CIFAR-10 batches through a linear layer: first a whole batch as one row, which fails for the short last batch;
 * then correctly, with one row per image.
 *
 *     example_cifar10 [cifar-10-batches-bin/test_batch.bin]
 */
#include "check.h"

enum { IMAGES = 10000, BATCH = 64, PIXELS = 3 * 32 * 32, CLASSES = 10 };

/* Each record is a label byte followed by the pixels. If `file` is NULL, generates random images. */
static int64_t read_batch(FILE *file, int64_t first_index, float *pixels)
{
    unsigned char record[1 + PIXELS];
    int64_t count = 0;
    for (; count < BATCH && (file ? fread(record, sizeof record, 1, file) == 1 : first_index + count < IMAGES); count++)
        for (uint32_t i = 0; i < PIXELS; i++)
            *pixels++ =
                (float)(file ? record[1 + i] : ((uint32_t)(first_index + count) * PIXELS + i) * 2654435761U >> 24) /
                255;
    return count;
}

static FILE *open_images(const char *path)
{
    FILE *file = fopen(path, "rb");
    if (!file) {
        perror(path);
        exit(1);
    }
    if (fseek(file, 0, SEEK_END) != 0 || ftell(file) <= 0 || ftell(file) % (1 + PIXELS) != 0) {
        fprintf(stderr, "%s is not CIFAR-10's binary version, which has %d bytes for each image\n", path, 1 + PIXELS);
        exit(1);
    }
    rewind(file);
    return file;
}

static void print_shape(const char *prefix, const affine_tensor *tensor)
{
    printf("%s[", prefix);
    for (int i = 0; i < tensor->rank; i++)
        printf("%lld%s", (long long)tensor->shape[i], i + 1 < tensor->rank ? ", " : "]");
}

/* Runs the layer into `output_buffer`. Prints the error if the call fails, or the shapes and kernel if `verbose`. */
static void run_layer(affine_context *context, const affine_linear *layer, const affine_tensor *x,
                      const affine_tensor *output_buffer, bool verbose)
{
    affine_tensor y = *x;
    y.data = output_buffer->data;
    y.shape[y.rank - 1] = CLASSES;
    if (affine_linear_forward(context, layer, x, &y) != AFFINE_OK) {
        printf("  rejected: %s\n", affine_last_error());
    } else if (verbose) {
        print_shape("  ", x);
        print_shape(" -> ", &y);
        printf(" on %s\n", affine_context_last_kernel(context));
    }
}

int main(int argc, char **argv)
{
    FILE *file = argc > 1 ? open_images(argv[1]) : NULL;
    if (!file)
        printf("No CIFAR-10 file was given, so these are %d random images.\n", IMAGES);

    affine_context *context;
    affine_linear *per_batch, *per_image;
    affine_tensor batch, scores, x;
    check(affine_context_create(NULL, &context));
    check(affine_linear_create(
        context, &(affine_linear_options){.in_features = BATCH * PIXELS, .out_features = CLASSES}, &per_batch));
    check(affine_linear_create(context, &(affine_linear_options){.in_features = PIXELS, .out_features = CLASSES},
                               &per_image));
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(BATCH, 3, 32, 32), &batch));
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(BATCH, CLASSES), &scores));

    static float pixels[BATCH * PIXELS];
    affine_tensor images = batch;
    for (int64_t first_index = 0; (images.shape[0] = read_batch(file, first_index, pixels)) > 0; first_index += BATCH) {
        const bool verbose = first_index == 0 || images.shape[0] < BATCH;
        if (verbose)
            printf("batch %lld is [%lld, 3, 32, 32]\n", (long long)(first_index / BATCH), (long long)images.shape[0]);
        check(affine_tensor_write(context, &images, pixels, AFFINE_F32, images.shape[0] * PIXELS));

        /* Linear(196608, 10) supports only one batch size, whether the row comes from reshape or flatten. */
        check(affine_tensor_reshape(&images, AFFINE_SHAPE(1, 1, 1, -1), &x));
        run_layer(context, per_batch, &x, &scores, verbose);
        check(affine_tensor_flatten(&images, 0, -1, &x));
        run_layer(context, per_batch, &x, &scores, verbose);

        /* Flattening from dimension 1 keeps the batch dimension, so Linear(3072, 10) supports any batch size. */
        check(affine_tensor_flatten(&images, 1, -1, &x));
        run_layer(context, per_image, &x, &scores, verbose);
    }
    check(affine_context_synchronize(context));

    affine_tensor_free(context, &batch);
    affine_tensor_free(context, &scores);
    affine_linear_destroy(per_batch);
    affine_linear_destroy(per_image);
    affine_context_destroy(context);
    if (file)
        fclose(file);
    return 0;
}

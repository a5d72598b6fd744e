/* Trains a 784-128-10 network on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) and saves it.
 *
 *     example_fashion_mnist [DATA_DIRECTORY] [OUTPUT.safetensors]
 *
 * The data is Debian's dataset-fashion-mnist by default. PyTorch loads the file into
 * nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), which takes pixels divided by 255. */
#include "check.h"

#include <affine/train.h>

#include <string.h>
#include <zlib.h>

enum {
    PIXELS = 28 * 28,
    HIDDEN = 128,
    CLASSES = 10,
    TRAIN_COUNT = 60000,
    TEST_COUNT = 10000,
    BATCH_SIZE = 128,
    EPOCH_COUNT = 8
};

/* Loads an IDX file, optionally gzipped: 4 magic bytes (the last is the rank), one size per dimension, then data. */
static affine_tensor load_idx_file(affine_context *context, const char *data_directory, const char *name, int64_t rows,
                                   int64_t columns, float scale)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-ubyte.gz", data_directory, name);
    gzFile file = gzopen(path, "rb");
    if (!file) {
        path[strlen(path) - strlen(".gz")] = 0;
        file = gzopen(path, "rb");
    }
    const int rank = columns > 1 ? 3 : 1, header_bytes = 4 + 4 * rank, size = header_bytes + (int)(rows * columns);
    unsigned char *bytes = malloc((size_t)size + 1);
    float *values = malloc((size_t)size * sizeof *values);
    if (!file || !bytes || !values || gzread(file, bytes, (unsigned)size + 1) != size || bytes[3] != rank) {
        fprintf(stderr, "cannot read %lld items from %s(.gz): install dataset-fashion-mnist, or pass DATA_DIRECTORY\n",
                (long long)rows, path);
        exit(1);
    }
    for (int i = header_bytes; i < size; i++)
        values[i - header_bytes] = (float)bytes[i] / scale;
    affine_tensor tensor;
    check(affine_tensor_alloc(context, AFFINE_F32, columns > 1 ? 2 : 1, (int64_t[]){rows, columns}, &tensor));
    check(affine_tensor_write(context, &tensor, values, AFFINE_F32, rows * columns));
    gzclose(file);
    free(bytes);
    free(values);
    return tensor;
}

/* Returns a view of `count` rows starting at row `first`. */
static affine_tensor slice_rows(affine_tensor tensor, int64_t first, int64_t count)
{
    tensor.data = (float *)tensor.data + first * (tensor.rank > 1 ? tensor.shape[1] : 1);
    tensor.shape[0] = count;
    return tensor;
}

static double compute_accuracy(affine_context *context, const affine_chain *network, const affine_tensor *images,
                               const affine_tensor *labels, const affine_tensor *scores)
{
    static float score[TEST_COUNT][CLASSES], label[TEST_COUNT];
    check(affine_chain_forward(context, network, images, scores));
    check(affine_tensor_read(context, scores, score, AFFINE_F32, TEST_COUNT * CLASSES));
    check(affine_tensor_read(context, labels, label, AFFINE_F32, TEST_COUNT));
    int correct_count = 0;
    for (int i = 0; i < TEST_COUNT; i++) {
        int best = 0;
        for (int j = 1; j < CLASSES; j++)
            best = score[i][j] > score[i][best] ? j : best;
        correct_count += best == (int)label[i];
    }
    return 100.0 * correct_count / TEST_COUNT;
}

int main(int argc, char **argv)
{
    const char *data_directory = argc > 1 ? argv[1] : "/usr/share/datasets/fashion-mnist";
    const char *output_path = argc > 2 ? argv[2] : "fashion_mnist.safetensors";
    affine_context *context;
    check(affine_context_create(NULL, &context));
    affine_tensor images = load_idx_file(context, data_directory, "train-images-idx3", TRAIN_COUNT, PIXELS, 255);
    affine_tensor labels = load_idx_file(context, data_directory, "train-labels-idx1", TRAIN_COUNT, 1, 1);
    affine_tensor test_images = load_idx_file(context, data_directory, "t10k-images-idx3", TEST_COUNT, PIXELS, 255);
    affine_tensor test_labels = load_idx_file(context, data_directory, "t10k-labels-idx1", TEST_COUNT, 1, 1);
    affine_tensor scores, loss;
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(TEST_COUNT, CLASSES), &scores));
    check(affine_tensor_alloc(context, AFFINE_F32, AFFINE_SHAPE(1), &loss));

    const affine_linear_options hidden = {
        .in_features = PIXELS, .out_features = HIDDEN, .activation = AFFINE_ACTIVATION_RELU};
    const affine_linear_options last = {.in_features = HIDDEN, .out_features = CLASSES};
    affine_linear *layers[2];
    affine_chain *network;
    affine_trainer *trainer;
    check(affine_linear_create(context, &hidden, &layers[0]));
    check(affine_linear_create(context, &last, &layers[1]));
    check(affine_chain_create(context, 2, layers, &network));
    const affine_trainer_options options = affine_trainer_get_default_options(AFFINE_OPTIMIZER_ADAMW);
    check(affine_trainer_create(context, network, &options, &trainer));

    for (int epoch = 0; epoch < EPOCH_COUNT; epoch++) {
        check(affine_trainer_set_learning_rate(context, trainer, 3e-3 * (EPOCH_COUNT - epoch) / EPOCH_COUNT));
        for (int64_t first = 0; first < TRAIN_COUNT; first += BATCH_SIZE) {
            const int64_t count = first + BATCH_SIZE < TRAIN_COUNT ? BATCH_SIZE : TRAIN_COUNT - first;
            const affine_tensor x = slice_rows(images, first, count), target = slice_rows(labels, first, count),
                                y = slice_rows(scores, 0, count);
            check(affine_trainer_forward(context, trainer, &x, &y));
            check(
                affine_loss(context, &(affine_loss_args){AFFINE_LOSS_CROSS_ENTROPY, &y, &target, &loss, .grad_y = &y}));
            check(affine_trainer_backward(context, trainer, &y, NULL));
            check(affine_trainer_step(context, trainer));
        }
        float last_loss;
        check(affine_tensor_read(context, &loss, &last_loss, AFFINE_F32, 1));
        printf("epoch %d of %d: last batch's loss %.3f, test accuracy %.2f%%\n", epoch + 1, EPOCH_COUNT, last_loss,
               compute_accuracy(context, network, &test_images, &test_labels, &scores));
        fflush(stdout);
    }
    check(affine_checkpoint_save(context, output_path, 2, (const char *[]){"0", "2"}, layers));
    printf("saved %s\n", output_path);

    affine_trainer_destroy(trainer);
    affine_chain_destroy(network);
    affine_linear_destroy(layers[0]);
    affine_linear_destroy(layers[1]);
    affine_tensor *const tensors[] = {&images, &labels, &test_images, &test_labels, &scores, &loss};
    for (size_t i = 0; i < sizeof tensors / sizeof tensors[0]; i++)
        affine_tensor_free(context, tensors[i]);
    affine_context_destroy(context);
    return 0;
}

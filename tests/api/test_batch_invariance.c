/* With batch_invariant, a slice of a batch gives the bits that the whole batch gives for those rows. */
#include "support/test.h"

#include <stdlib.h>
#include <string.h>

enum { ROW_COUNT = 140, OUT_FEATURES = 24 };

typedef struct {
    affine_dtype dtype;
    int64_t in_features, row_stride;
    affine_weight_format format;
    bool has_norm;
} layer_case;

static affine_linear *create_layer(affine_context *context, const layer_case *spec)
{
    affine_linear *dense, *quantized;
    assert_ok(affine_linear_create(
        context, &(affine_linear_options){spec->in_features, OUT_FEATURES, .dtype = spec->dtype, .seed = 1}, &dense));
    if (spec->format == AFFINE_WEIGHT_DENSE)
        return dense;
    assert_ok(affine_linear_quantize(context, dense, &(affine_quantize_options){.format = spec->format}, &quantized));
    affine_linear_destroy(dense);
    return quantized;
}

/* y is f32, which keeps every bit of the sums. */
static double *compute_rows(affine_context *context, const affine_linear *layer, affine_linear_args args, int64_t start,
                            int64_t count)
{
    affine_tensor x, y = test_create_tensor(context, AFFINE_F32, NULL, count, OUT_FEATURES);
    assert_ok(affine_tensor_slice(args.x, 0, start, count, &x));
    args.x = &x;
    args.y = &y;
    assert_ok(affine_linear_apply(context, layer, &args));
    double *values = test_read_tensor(context, &y);
    affine_tensor_free(context, &y);
    return values;
}

static bool has_invariant_rows(affine_context *context, const layer_case *spec)
{
    static const int64_t slices[][2] = {{0, 1}, {139, 1}, {7, 2}, {3, 17}};
    affine_linear *layer = create_layer(context, spec);
    affine_tensor buffer = test_create_tensor(context, spec->dtype, NULL, ROW_COUNT, spec->row_stride),
                  norm_weight = test_create_tensor(context, spec->dtype, NULL, spec->in_features);
    const affine_tensor x = test_slice_columns(&buffer, 0, spec->in_features);
    const affine_linear_args args = {.x = &x, .norm_weight = spec->has_norm ? &norm_weight : NULL};
    double *expected = compute_rows(context, layer, args, 0, ROW_COUNT);
    bool is_invariant = true;
    for (size_t i = 0; i < AFFINE_COUNT(slices); i++) {
        double *actual = compute_rows(context, layer, args, slices[i][0], slices[i][1]);
        is_invariant &= memcmp(actual, expected + slices[i][0] * OUT_FEATURES,
                               (size_t)slices[i][1] * OUT_FEATURES * sizeof *actual) == 0;
        free(actual);
    }
    free(expected);
    test_free_tensors(context, &buffer, &norm_weight);
    affine_linear_destroy(layer);
    return is_invariant;
}

/* A row's address and stride, and so its alignment, differ between the slices of the cases with odd sizes. */
static void test_rows_do_not_depend_on_batch(void **state)
{
    static const layer_case cases[] = {
        {AFFINE_F32, 1024, .row_stride = 1024},
        {AFFINE_BF16, 1024, .row_stride = 1024},
        {AFFINE_BF16, 1024, .row_stride = 1027},
        {AFFINE_F16, 1021, .row_stride = 1024},
        {AFFINE_BF16, 512, 512, .has_norm = true},
        {AFFINE_BF16, 512, 512, .format = AFFINE_WEIGHT_INT4},
        {AFFINE_F32, 512, 512, AFFINE_WEIGHT_INT8, .has_norm = true},
    };
    for (int quantizes = 0; quantizes < 2; quantizes++) {
        affine_context *context =
            test_create_context((affine_context_options){.batch_invariant = true, .quantize_activations = quantizes});
        for (size_t i = 0; i < AFFINE_COUNT(cases); i++)
            if ((!quantizes || cases[i].format != AFFINE_WEIGHT_DENSE) && !has_invariant_rows(context, &cases[i]))
                test_fail("case %zu, with quantize_activations %d, depends on the batch", i, quantizes);
        affine_context_destroy(context);
    }
}

static void test_forced_chain_kernel_is_rejected(void **state)
{
    affine_context *context;
    const affine_context_options options = {.kernel = test_context->device->ops->chain->name, .batch_invariant = true};
    assert_error(affine_context_create(&options, &context), AFFINE_ERROR_UNSUPPORTED, "is not batch invariant");
}

TEST_MAIN(cmocka_unit_test(test_rows_do_not_depend_on_batch), cmocka_unit_test(test_forced_chain_kernel_is_rejected))

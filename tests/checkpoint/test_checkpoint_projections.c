/* Layers that consist of several stored modules: gate and up, concatenated projections, and experts. */
#include "checkpoint/layer_source.h"
#include "checkpoint/quantized_files.h"
#include "core/layer.h"

#include <math.h>

#define NAMES(...) ((const char *const[]){__VA_ARGS__, NULL})

static affine_linear *load_segments(const char *name, affine_load_options options, int64_t segment_count)
{
    write_staged_model(NULL);
    affine_linear *layer = load_layer(".", name, options);
    assert_int_equal(layer->weight.segment_count, segment_count);
    return layer;
}

static void test_gate_and_up_share_a_segment_where_they_agree(void **state)
{
#define SHAPE 24, 64
    static const struct {
        weight_spec gate, up;
        int64_t segment_count;
    } cases[] = {
        {{FORMAT_GPTQ_V1, SHAPE, 32, .has_bias = true},
         {FORMAT_AWQ, SHAPE, 32, .is_asymmetric = true, .has_bias = true},
         1},
        {{FORMAT_PACKED, SHAPE, 32, .scale_type = "BF16"}, {FORMAT_PACKED, SHAPE, 32, .scale_type = "F16"}, 1},
        {{FORMAT_GPTQ_V1, SHAPE, 32, .groups = GROUPS_SHUFFLED},
         {FORMAT_GPTQ_V1, SHAPE, 32, .groups = GROUPS_SHUFFLED},
         1},
        {{FORMAT_FP8, SHAPE, 64, .block_rows = 24}, {FORMAT_FP8, SHAPE, 64, .block_rows = 1}, 1},
        {{FORMAT_NVFP4, SHAPE, .group_size = 16}, {FORMAT_NVFP4, SHAPE, .group_size = 16}, 1},
        {{FORMAT_GPTQ_V1, SHAPE, 32, .groups = GROUPS_SHUFFLED},
         {FORMAT_GPTQ_V1, SHAPE, 32, .groups = GROUPS_SHUFFLED, .order_seed = 1},
         2},
        {{FORMAT_PACKED, SHAPE, .group_size = 32}, {FORMAT_PACKED, SHAPE, .group_size = 16}, 2},
        {{FORMAT_PACKED, SHAPE, 32, .bits = 4}, {FORMAT_PACKED, SHAPE, 32, .bits = 8}, 2},
        {{FORMAT_DENSE, SHAPE, .has_bias = true}, {FORMAT_NF4, SHAPE, 64, .has_bias = true}, 2},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        const staged_weight gate = stage_weight("gate", cases[i].gate), up = stage_weight("up", cases[i].up);
        assert_layer_holds(load_segments("gate", OPTIONS(.up = "up"), cases[i].segment_count), gate, up);
    }
}

/* The product is checked because a layout shows in nothing else. */
static void test_gate_layout_selects_the_halves(void **state)
{
    enum { OUT = 20, IN = 32 };
    double x_values[IN] = {1};
    affine_tensor x = test_create_tensor(test_context, AFFINE_F32, x_values, IN);
    affine_tensor y = test_create_tensor(test_context, AFFINE_F32, NULL, OUT);
    for (int i = 0; i < 6; i++) {
        clear_staged_tensors();
        const affine_gate_layout layout = (affine_gate_layout)(i / 2);
        const staged_weight weight = stage_weight(
            "fc", (weight_spec){i % 2 ? FORMAT_AWQ : FORMAT_DENSE, 2 * (int64_t)OUT, IN, IN, .has_bias = true});
        const affine_load_options options = {
            .convert = true, .activation = AFFINE_ACTIVATION_RELU, .gated = true, .gate_layout = layout};
        affine_linear *layer = load_segments("fc", options, i % 2);
        assert_ok(affine_linear_forward(test_context, layer, &x, &y));
        double *actual = test_read_tensor(test_context, &y);
        for (int64_t j = 0; j < OUT; j++) {
            const int64_t gate = layout == AFFINE_GATE_FIRST ? j : layout == AFFINE_GATE_SECOND ? OUT + j : 2 * j;
            const int64_t up = layout == AFFINE_GATE_FIRST ? OUT + j : layout == AFFINE_GATE_SECOND ? j : 2 * j + 1;
            const double expected = fmax((double)weight.values[gate * IN] + weight.bias[gate], 0) *
                                    ((double)weight.values[up * IN] + weight.bias[up]);
            assert_near(actual[j], expected, 0x1p-20 * fabs(expected));
        }
        free(actual);
        assert_layer_holds(layer, weight);
    }
    test_free_tensors(test_context, &x, &y);
}

static void test_concatenation_merges_neighbors(void **state)
{
    static const struct {
        file_format formats[3];
        int64_t segment_count;
    } cases[] = {
        {{FORMAT_DENSE, FORMAT_DENSE, FORMAT_DENSE}, 0}, {{FORMAT_PACKED, FORMAT_AWQ, FORMAT_PACKED}, 1},
        {{FORMAT_NF4, FORMAT_NF4, FORMAT_FP8}, 2},       {{FORMAT_INT8, FORMAT_DENSE, FORMAT_DENSE}, 2},
        {{FORMAT_DENSE, FORMAT_MXFP4, FORMAT_DENSE}, 3},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        const staged_weight q = stage_weight("q", (weight_spec){cases[i].formats[0], 21, 64, 32, .has_bias = false});
        const staged_weight k = stage_weight("k", (weight_spec){cases[i].formats[1], 8, 64, 32, .has_bias = true});
        const staged_weight v = stage_weight("v", (weight_spec){cases[i].formats[2], 7, 64, 32, .has_bias = false});
        affine_linear *layer = load_segments("q", OPTIONS(.concatenate = NAMES("k", "v")), cases[i].segment_count);
        assert_int_equal(layer->source->part_count, 3);
        assert_string_equal(layer->source->parts[2].name, "v");
        assert_int_equal(layer->source->parts[2].first_row, 29);
        assert_layer_holds(layer, q, k, v);
    }
}

static void test_concatenation_keeps_each_dtype_exact(void **state)
{
    const staged_weight q =
        stage_weight("q", (weight_spec){FORMAT_DENSE, 3, 5, .scale_type = "BF16", .is_transposed = true});
    const staged_weight k =
        stage_weight("k", (weight_spec){FORMAT_DENSE, 2, 5, .scale_type = "F16", .is_transposed = true});
    assert_layer_holds(load_segments("q", OPTIONS(.transposed = true, .concatenate = NAMES("k")), 0), q, k);
}

/* Eleven experts, since "10" sorts before "2". Those of GPTQ differ in their bits, groups and order. */
static void test_experts_load_in_numeric_order(void **state)
{
    enum { EXPERT_COUNT = 11 };
    static const struct {
        file_format format;
        int64_t segment_count;
    } cases[] = {{FORMAT_DENSE, 0}, {FORMAT_NVFP4_MODELOPT, 1}, {FORMAT_GPTQ_V1, 2}};
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        staged_weight weights[2 * EXPERT_COUNT + 1] = {0};
        for (int j = 0; j < 2 * EXPERT_COUNT; j++) {
            char name[32];
            (void)snprintf(name, sizeof name, "experts.%d.%s", j / 2, j % 2 ? "w3" : "w1");
            weight_spec spec = {cases[i].format, 8, 64, 16, .has_bias = j / 2 != 1};
            if (spec.format == FORMAT_GPTQ_V1) {
                spec.bits = j == 4 ? 8 : 4;
                spec.group_size = j % 3 ? 32 : 64;
                spec.groups = j % 5 ? GROUPS_SHUFFLED : GROUPS_SORTED;
                spec.order_seed = (uint64_t)j;
            }
            weights[j] = stage_weight(name, spec);
        }
        affine_linear *layer =
            load_segments("experts.*.w1", OPTIONS(.up = "experts.*.w3", .experts = true), cases[i].segment_count);
        assert_int_equal(affine_linear_get_info(layer).group_count, EXPERT_COUNT);
        assert_string_equal(layer->source->parts[2 * EXPERT_COUNT - 1].name, "experts.10.w3");
        check_layer(layer, weights);
    }
}

static void test_stacked_experts_load_in_both_orientations(void **state)
{
    static const struct {
        weight_spec spec;
        const char *keys[3][2]; /* an expert's suffix, and the stack's key */
    } cases[] = {
        {{FORMAT_DENSE, 6, 10, .has_bias = true}, {{".weight", "up.weight"}, {".bias", "up.bias"}}},
        {{FORMAT_DENSE, 6, 10, .is_transposed = true, .has_bias = true}, {{".weight", "up"}, {".bias", "up_bias"}}},
        {{FORMAT_MXFP4_BLOCKS, 6, 64, 32, .has_bias = true},
         {{"_blocks", "up_blocks"}, {"_scales", "up_scales"}, {".bias", "up_bias"}}},
        {{FORMAT_FP8_INVERSE, 130, 300, 128, .block_rows = 128, .is_transposed = true},
         {{".weight", "up"}, {".weight_scale_inv", "up_scale_inv"}}},
        {{FORMAT_FP8, 6, 10, 10, .block_rows = 6}, {{".weight", "up"}, {".weight_scale", "up_weight_scale"}}},
        {{FORMAT_NVFP4_MODELOPT, 6, 32, .group_size = 16},
         {{".weight", "up"}, {".weight_scale", "up_weight_scale"}, {".weight_scale_2", "up_weight_scale_2"}}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        clear_staged_tensors();
        const staged_weight first = stage_weight("a", cases[i].spec), second = stage_weight("b", cases[i].spec);
        for (int j = 0; j < 3 && cases[i].keys[j][0]; j++)
            stack_staged_tensors("a", "b", cases[i].keys[j][0], cases[i].keys[j][1]);
        const affine_load_options options = {.transposed = cases[i].spec.is_transposed, .gated = true, .experts = true};
        affine_linear *layer = load_segments("up", options, cases[i].spec.format != FORMAT_DENSE);
        assert_int_equal(affine_linear_get_info(layer).group_count, 2);
        assert_layer_holds(layer, first, second);
    }
}

static void test_mismatched_modules_are_refused(void **state)
{
    static const char *const names[] = {"a.0", "a.1", "gap.0", "gap.2", "few.0", "mixed.0", "sizes.0"};
    for (size_t i = 0; i < AFFINE_COUNT(names); i++)
        stage_weight(names[i], (weight_spec){FORMAT_DENSE, 4, .columns = 8});
    stage_weight("mixed.1", (weight_spec){FORMAT_FP8, 4, 8, .group_size = 8});
    stage_weight("sizes.1", (weight_spec){FORMAT_FP8, 4, 16, .group_size = 16});
    stage_tensor("stack", ".weight", "F16", 2, 4, 8);
    stage_tensor("stack", ".bias", "F16", 3, 4);
    write_staged_model(NULL);
    const struct {
        const char *name;
        affine_load_options options;
        affine_status status;
        const char *message;
    } cases[] = {
        {"gap.*", {.experts = true}, AFFINE_ERROR_FILE, "no tensor \"gap.1.weight\""},
        {"none.*", {.experts = true}, AFFINE_ERROR_FILE, "no tensor \"none.0.weight\""},
        {"a.*", {.up = "few.*", .experts = true}, AFFINE_ERROR_SHAPE, "has 2 experts but \"few.0.weight\" has 1"},
        {"mixed.*", {.experts = true}, AFFINE_ERROR_UNSUPPORTED, "\"mixed.1.weight\""},
        {"sizes.*", {.experts = true}, AFFINE_ERROR_SHAPE, "\"sizes.1.weight\" is [4, 16]"},
        {"a.*", {.weight_key = "a.0.weight", .experts = true}, AFFINE_ERROR_ARGUMENT, "weight_key"},
        {"a.0", {.experts = true}, AFFINE_ERROR_SHAPE, "put * in place of the number"},
        {"stack", {.experts = false}, AFFINE_ERROR_SHAPE, "set `experts`"},
        {"stack", {.experts = true}, AFFINE_ERROR_SHAPE, "needs a bias of [2, 4]"},
        {"a.0", {.concatenate = NAMES("sizes.1")}, AFFINE_ERROR_SHAPE, "\"sizes.1.weight\" is [4, 16]"},
        {"a.0", {.gated = true, .concatenate = NAMES("a.1")}, AFFINE_ERROR_ARGUMENT, "concatenate"},
        {"a.0", {.gate_layout = AFFINE_GATE_SECOND}, AFFINE_ERROR_ARGUMENT, "gate_layout"},
        {"a.0", {.up = "a.1", .gate_layout = AFFINE_GATE_INTERLEAVED}, AFFINE_ERROR_ARGUMENT, "gate_layout"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++)
        assert_error(load_expecting_failure(".", cases[i].name, cases[i].options), cases[i].status, cases[i].message);
}

TEST_MAIN(quantized_test(test_gate_and_up_share_a_segment_where_they_agree),
          quantized_test(test_gate_layout_selects_the_halves), quantized_test(test_concatenation_merges_neighbors),
          quantized_test(test_concatenation_keeps_each_dtype_exact), quantized_test(test_experts_load_in_numeric_order),
          quantized_test(test_stacked_experts_load_in_both_orientations),
          quantized_test(test_mismatched_modules_are_refused))

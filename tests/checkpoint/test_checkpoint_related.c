/* Tensors that belong to a weight are loaded or cause an error. They are never ignored. */
#include "checkpoint/files.h"

#include <unistd.h>

static tensor_spec make_weight(const char *key)
{
    return (tensor_spec){key, AFFINE_F32, 2, {6, 4}, 1};
}

static tensor_spec make_vector(const char *key, int64_t length)
{
    return (tensor_spec){key, AFFINE_F32, 1, {length}, 2};
}

/* A NULL `bias` means no bias. */
static void assert_loads_bias(const char *path, const char *name, affine_load_options options, const tensor_spec *bias)
{
    affine_linear *layer = load_layer(path, name, options);
    if (bias)
        assert_matches_stored(affine_linear_bias(layer), 0, bias, false);
    else
        assert_null(affine_linear_bias(layer));
    affine_linear_destroy(layer);
}

static void test_bias_paired_with_weight_key_is_loaded(void **state)
{
    static const struct {
        const char *name, *weight_key, *bias_key;
    } cases[] = {
        {NULL, "fc.weight", "fc.bias"},
        {NULL, "attn.in_proj_weight", "attn.in_proj_bias"},
        {"attn", "attn.in_proj_weight", "attn.in_proj_bias"},
        {"attn.qkv", "attn.qkv_weight", "attn.qkv_bias"},
        {NULL, "rnn.weight_ih_l0", "rnn.bias_ih_l0"},
        {NULL, "dense/kernel:0", "dense/bias:0"},
        {NULL, "mlp.W_in", "mlp.b_in"},
        {NULL, "w1", "b1"},
        {NULL, "outWeight", "outBias"},
        {NULL, "layer.weights", "layer.biases"},
        {NULL, "experts.down_proj", "experts.down_proj_bias"},
        {"fc", "fc.weight", "fc.b"},
        {"fc", "fc.weight", "fc_bias"},
        {NULL, "attn.wq", "attn.bq"},
        {NULL, "attn.Wqkv", "attn.bqkv"},
        {NULL, "outweight", "outbias"},
        {NULL, "net.weights.0", "net.biases.0"},
        {NULL, "fc.kernel.value", "fc.bias.value"},
        {NULL, "dense/vars/0", "dense/vars/1"},
        {NULL, "coef_", "intercept_"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        const tensor_spec bias = make_vector(cases[i].bias_key, 6);
        write_model("file", make_weight(cases[i].weight_key), bias);
        assert_loads_bias("file", cases[i].name, OPTIONS(.weight_key = cases[i].weight_key), &bias);
        assert_loads_bias("file", cases[i].name, OPTIONS(.weight_key = cases[i].weight_key, .bias_key = ""), NULL);
    }
}

static void test_possible_bias_is_named_in_error(void **state)
{
    static const struct {
        const char *name, *weight_key;
        tensor_spec bias;
    } cases[] = {
        {"cls.predictions.decoder", "embeddings.weight", {"cls.predictions.bias", AFFINE_F32, 1, {6}, 0}},
        {"lm_head", "embeddings.weight", {"cls.predictions.bias", AFFINE_F32, 1, {6}, 0}},
        {NULL, "embeddings.weight", {"projector.bias", AFFINE_F32, 1, {6}, 0}},
        {"projection", "embeddings.weight", {"generator.bias", AFFINE_F32, 1, {6}, 0}},
        {NULL, "embeddings.weight", {"head.output_bias", AFFINE_F32, 1, {6}, 0}},
        {"", "embeddings.weight", {"head.bias", AFFINE_F32, 1, {6}, 0}},
        {"fc", "fc.weight", {"module.fc.bias", AFFINE_F32, 1, {6}, 0}},
        {"model.fc", "model.fc.weight", {"fc.bias", AFFINE_F32, 1, {6}, 0}},
        {"head.decoder", "head.decoder.weight", {"head.bias", AFFINE_F32, 1, {6}, 0}},
        {"cls.predictions.decoder", "cls.predictions.decoder.weight", {"cls.predictions.bias", AFFINE_F32, 1, {6}, 0}},
        {"lm_head.decoder", "lm_head.decoder.weight", {"lm_head.bias", AFFINE_F32, 1, {6}, 0}},
        {"mlp.fc", "mlp.fc.weight", {"mlp.bias_layer.bias", AFFINE_F32, 1, {6}, 0}},
        {"lm_head", "lm_head.weight", {"cls.predictions.bias", AFFINE_F32, 1, {6}, 0}},
        {"lm_head", "model.shared.weight", {"final_logits_bias", AFFINE_F32, 2, {1, 6}, 0}},
        {"decoder", "encoder.weight", {"encoder.bias", AFFINE_F32, 1, {6}, 0}},
        {"fc", "fc.weight", {"fc.inner.bias", AFFINE_F32, 1, {6}, 0}},
        {"attn.qkv", "attn.qkv.weight", {"attn.v_bias", AFFINE_F32, 1, {2}, 0}},
        {"attn.query", "attn.query.weight", {"attn.q_bias", AFFINE_F32, 1, {6}, 0}},
        {NULL, "attn.q_proj_weight", {"attn.in_proj_bias", AFFINE_F32, 1, {18}, 0}},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_model("file", make_weight(cases[i].weight_key), cases[i].bias);
        affine_load_options options = {.weight_key = cases[i].weight_key};
        assert_error(load_expecting_failure("file", cases[i].name, options), AFFINE_ERROR_FILE, cases[i].bias.key);
        options.bias_key = cases[i].bias.key;
        if (cases[i].bias.shape[cases[i].bias.rank - 1] == 6)
            assert_loads_bias("file", cases[i].name, options, &cases[i].bias);
    }
    write_model("file", make_weight("mlp.gate.weight"), make_weight("glu.up.weight"), make_vector("glu.bias", 6));
    assert_error(load_expecting_failure("file", "mlp.gate", OPTIONS(.up = "glu.up")), AFFINE_ERROR_FILE,
                 "\"glu.bias\"");
    assert_loads_bias("file", "mlp.gate", OPTIONS(.up = "glu.up", .bias_key = ""), NULL);
}

static void test_unrelated_tensors_are_ignored(void **state)
{
    write_model("file", make_weight("attn.k_proj.weight"), make_weight("attn.v_proj.weight"),
                make_vector("attn.v_proj.bias", 6), make_vector("attn.q_bias", 6), make_vector("attn.bias_k", 6),
                make_vector("attn.pos_bias_u", 6), {"attn.bias", AFFINE_F32, 4, {1, 1, 6, 6}, 0},
                make_vector("attn.k_proj.e_score_correction_bias", 6), make_vector("attn.k_proj.input_scale", 1),
                make_vector("attn.k_proj.k_scale", 1), make_vector("attn.k_proj.norm.scale", 6),
                make_vector("attn.k_proj.norm.bias", 6), make_weight("attn.k_proj.weight_ema"),
                make_vector("attn.k_proj2.weight_scale", 1), make_vector("attn.scale", 1), make_weight("weight"),
                make_vector("logit_scale", 1), make_vector("output_bias", 5));
    assert_loads_bias("file", "attn.k_proj", OPTIONS(0), NULL);
    assert_loads_bias("file", NULL, OPTIONS(.weight_key = "attn.k_proj.weight"), NULL);
    assert_loads_bias("file", "lm_head", OPTIONS(.weight_key = "attn.k_proj.weight"), NULL);
    assert_loads_bias("file", "", OPTIONS(0), NULL);

    write_model("file", make_weight("wte.weight"), make_vector("ln_f.bias", 6), make_vector("h.0.attn.bias", 6));
    assert_loads_bias("file", "lm_head", OPTIONS(.weight_key = "wte.weight"), NULL);
}

#define FIRST_SHARD "model-00001-of-00002.safetensors"
#define SECOND_SHARD "model-00002-of-00002.safetensors"
#define INDEX "model.safetensors.index.json"

static void assert_other_shard_is_detected(const char *path)
{
    assert_error(load_expecting_failure(path, "a", OPTIONS(0)), AFFINE_ERROR_FILE,
                 "no tensor \"a.bias\", but the model");
    assert_error(load_expecting_failure(path, "b", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED, "\"b.weight_scale\"");
    assert_loads_bias(path, "c", OPTIONS(0), NULL);
}

static void test_tensors_outside_opened_shard_or_index(void **state)
{
    const tensor_spec a = make_weight("a.weight"), b = make_weight("b.weight"), c = make_weight("c.weight");
    const tensor_spec bias = make_vector("a.bias", 6), scale = make_vector("b.weight_scale", 1);
    write_model(FIRST_SHARD, a, b, c);
    write_model(SECOND_SHARD, bias, scale);
    assert_other_shard_is_detected(FIRST_SHARD);

#define WEIGHT_ENTRIES "'a.weight':'" FIRST_SHARD "','b.weight':'" FIRST_SHARD "','c.weight':'" FIRST_SHARD "'"
    write_json(INDEX, "{'weight_map':{" WEIGHT_ENTRIES "}}");
    assert_other_shard_is_detected(".");

    assert_int_equal(unlink(SECOND_SHARD), 0);
    write_json(INDEX,
               "{'weight_map':{" WEIGHT_ENTRIES ",'a.bias':'" SECOND_SHARD "','b.weight_scale':'" SECOND_SHARD "'}}");
    assert_other_shard_is_detected(FIRST_SHARD);

    write_model(FIRST_SHARD, a, b, c, bias, scale);
    write_json(INDEX, "{'weight_map':{" WEIGHT_ENTRIES "}}");
    assert_other_shard_is_detected(".");
}

static void test_weight_modifier_is_named_in_error(void **state)
{
    static const char *const keys[] = {"fc.weight_scale",
                                       "fc.weight_scale_inv",
                                       "fc.weight_zero_point",
                                       "fc.scale_weight",
                                       "fc.scale",
                                       "fc.scales",
                                       "fc.zero_point",
                                       "fc.qzeros",
                                       "fc.g_idx",
                                       "fc.SCB",
                                       "fc.pre_quant_scale",
                                       "fc.input_quantizer._pre_quant_scale",
                                       "fc.weight.absmax",
                                       "fc.weight.quant_state.bitsandbytes__nf4",
                                       "fc.weight_quantizer._amax",
                                       "fc.weight_g",
                                       "fc.weight_mask",
                                       "fc.bias_mask",
                                       "fc.parametrizations.bias.original",
                                       "fc.lora_A",
                                       "fc.lora_B.default.weight",
                                       "fc.loraA",
                                       "fc.lora_magnitude_vector",
                                       "fc.ia3_l",
                                       "fc_lora.down.weight",
                                       "fc.gamma",
                                       "fc.wscales",
                                       "base_model.model.fc.weight",
                                       "base_model.model.fc.base_layer.bias",
                                       "base_model.model.fc.lora_A.weight"};
    for (size_t i = 0; i < AFFINE_COUNT(keys); i++) {
        write_model("file", make_weight("fc.weight"), make_weight("gate.weight"), make_vector(keys[i], 1));
        assert_error(load_expecting_failure("file", "fc", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED, keys[i]);
        assert_error(load_expecting_failure("file", "gate", OPTIONS(.up = "fc")), AFFINE_ERROR_UNSUPPORTED, keys[i]);
        assert_error(load_expecting_failure("file", NULL, OPTIONS(.weight_key = "fc.weight")), AFFINE_ERROR_UNSUPPORTED,
                     keys[i]);
        assert_error(load_expecting_failure("file", "fc", OPTIONS(.weight_key = "gate.weight")),
                     AFFINE_ERROR_UNSUPPORTED, keys[i]);
        assert_loads_bias("file", "gate", OPTIONS(0), NULL);
    }
}

static void test_modifier_of_other_weight_keys(void **state)
{
    static const char *const cases[][2] = {
        {"fc.base_layer.weight", "fc.lora_A.default.weight"},
        {"attn.qkv_weight", "attn.qkv_scale"},
        {"fc.weight_v", "fc.weight_g"},
        {"fc.weight_orig", "fc.weight_mask"},
        {"fc.parametrizations.weight.original1", "fc.parametrizations.weight.original0"},
        {"experts.down_proj", "experts.down_proj_scales"},
    };
    for (size_t i = 0; i < AFFINE_COUNT(cases); i++) {
        write_model("file", make_weight(cases[i][0]), make_vector(cases[i][1], 1));
        assert_error(load_expecting_failure("file", NULL, OPTIONS(.weight_key = cases[i][0])), AFFINE_ERROR_UNSUPPORTED,
                     cases[i][1]);
    }
    write_model("file", make_weight("fc.weight_v"), make_vector("fc.weight_g", 6));
    assert_error(load_expecting_failure("file", "fc", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED,
                 "\"fc.weight_g\", \"fc.weight_v\"");
}

static void test_adapter_file_in_model_directory(void **state)
{
    write_model("model.safetensors", make_weight("fc.weight"), make_weight("head.weight"));
    write_model("adapter_model.safetensors", make_weight("base_model.model.fc.lora_A.weight"));
    assert_error(load_expecting_failure(".", "fc", OPTIONS(0)), AFFINE_ERROR_UNSUPPORTED, "fc.lora_A.weight");
    assert_loads_bias(".", "head", OPTIONS(0), NULL);
    assert_loads_bias("model.safetensors", "fc", OPTIONS(0), NULL);
    assert_loads_bias("adapter_model.safetensors", "base_model.model.fc.lora_A", OPTIONS(0), NULL);
}

TEST_MAIN(temp_directory_test(test_bias_paired_with_weight_key_is_loaded),
          temp_directory_test(test_possible_bias_is_named_in_error),
          temp_directory_test(test_unrelated_tensors_are_ignored),
          temp_directory_test(test_tensors_outside_opened_shard_or_index),
          temp_directory_test(test_weight_modifier_is_named_in_error),
          temp_directory_test(test_modifier_of_other_weight_keys),
          temp_directory_test(test_adapter_file_in_model_directory))

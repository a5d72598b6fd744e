"""Quantized layers against the compressed-tensors library, and adapters against PEFT."""

import json
import re
from ctypes import c_double

import pytest
import torch
from binding import AffineError
from safetensors.torch import load_file
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
transformers = pytest.importorskip("transformers")

ATTENTION, MLP = "model.layers.0.self_attn.", "model.layers.0.mlp."
HIDDEN_SIZE, INTERMEDIATE_SIZE = 96, 160


@pytest.fixture
def model_directory(tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=HIDDEN_SIZE, intermediate_size=INTERMEDIATE_SIZE, num_hidden_layers=1,
        num_attention_heads=3, num_key_value_heads=1,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def load_layers(context, directory):
    """Returns each layer with the names of its modules."""
    checkpoint = context.open_checkpoint(directory)
    layers = {(name,): context.load_layer(checkpoint, name) for name in [ATTENTION + "q_proj", MLP + "down_proj"]}
    gate, up = MLP + "gate_proj", MLP + "up_proj"
    return layers | {(gate, up): context.load_layer(checkpoint, gate, up=up, activation="silu")}


def assert_weights_equal(context, layers, get_weight):
    for names, layer in layers.items():
        expected = torch.cat([get_weight(name).detach() for name in names])
        weight = context.zeros(expected.shape, torch.float32)
        context.call("linear_dequantize", layer, weight)
        assert_close(context.download(weight), expected, rtol=0, atol=0)


def save_layers(context, path, layers, function_name="checkpoint_save"):
    context.save_checkpoint(path, {names[0]: layer for names, layer in layers.items()}, function_name)


def load_decompressed(directory):
    pytest.importorskip("compressed_tensors")
    settings = {}
    if transformers.__version__.startswith("4."):
        settings["quantization_config"] = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, **settings)
    model(torch.tensor([[0]]))  # Later versions decompress at the first call.
    return model


# 128 does not divide 160, and exceeds 96.
@pytest.mark.parametrize(
    ("weight_format", "group_size"), [("int4", 0), ("int4", 32), ("int8", 0), ("int8", 32), ("fp8", 0), ("fp8", 32)]
)
def test_compressed_tensors_reads_a_quantized_model(context, model_directory, weight_format, group_size):
    original_tensors = load_file(model_directory / "model.safetensors")
    original_config = json.loads((model_directory / "config.json").read_text())
    layers = load_layers(context, model_directory)
    layers = {names: context.quantize_layer(layer, weight_format, group_size) for names, layer in layers.items()}
    save_layers(context, model_directory / "model.safetensors", layers)

    model = load_decompressed(model_directory)
    assert_weights_equal(context, layers, lambda name: model.get_submodule(name).weight)
    assert torch.equal(model.lm_head.weight, original_tensors["lm_head.weight"])
    config = json.loads((model_directory / "config.json").read_text())
    del config["quantization_config"]
    assert config == original_config


def test_successive_saves_mix_formats(context, model_directory):
    layers = load_layers(context, model_directory)
    for (names, layer), weight_format in zip(list(layers.items()), ["int4", "fp8", "int8"], strict=True):
        save_layers(context, model_directory / "model.safetensors", {names: context.quantize_layer(layer, "int4", 16)})
        layers[names] = context.quantize_layer(layer, weight_format)
        save_layers(context, model_directory / "model.safetensors", {names: layers[names]})
    model = load_decompressed(model_directory)
    assert_weights_equal(context, layers, lambda name: model.get_submodule(name).weight)


def create_peft_model(model_directory, **settings):
    peft = pytest.importorskip("peft")
    settings = {"target_modules": ["q_proj", "up_proj", "down_proj"], "init_lora_weights": False} | settings
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def load_adapters(context, layers, directory):
    adapter = context.open_checkpoint(directory)
    for names, layer in layers.items():
        context.call("linear_load_adapter", layer, adapter, names[0].encode())


def assert_outputs_equal(context, layers, model):
    mlp = model.base_model.model.get_submodule(MLP[:-1])
    functions = [model.base_model.model.get_submodule(ATTENTION + "q_proj"), mlp.down_proj]
    functions.append(lambda x: mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x))
    for layer, function, in_features in zip(
        layers.values(), functions, [HIDDEN_SIZE, INTERMEDIATE_SIZE, HIDDEN_SIZE], strict=True
    ):
        for row_count in 1, 11:
            x = torch.randn(row_count, in_features)
            expected = function(x).detach()
            y = context.zeros(expected.shape, torch.float32)
            context.call("linear_forward", layer, context.upload(x), y)
            assert_close(context.download(y), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"r": 4, "lora_alpha": 6, "use_rslora": True},
        # The first match wins, and PEFT saves the keys sorted.
        {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {r"\d+\.(?:mlp)\.down.*?": 2, "down_proj": 9}},
    ],
)
def test_adapters_round_trip_with_peft(context, model_directory, tmp_path, settings):
    model = create_peft_model(model_directory, **settings)
    model.save_pretrained(tmp_path / "from_peft")
    layers = load_layers(context, model_directory)
    load_adapters(context, layers, tmp_path / "from_peft")
    assert_outputs_equal(context, layers, model)

    save_layers(context, tmp_path / "from_affine", layers, "checkpoint_save_adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    assert_outputs_equal(context, layers, type(model).from_pretrained(base, tmp_path / "from_affine"))


def test_peft_loads_new_adapters(context, model_directory, tmp_path):
    peft = pytest.importorskip("peft")
    layers = load_layers(context, model_directory)
    for rank, layer in enumerate(layers.values(), 2):
        context.call("linear_add_adapter", layer, rank, c_double(2.5))
    save_layers(context, tmp_path / "adapter", layers, "checkpoint_save_adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    for rank, names in enumerate(layers, 2):
        for name in names:
            module = base.get_submodule(name)
            assert module.r["default"] == rank
            assert module.scaling["default"] == pytest.approx(2.5 / rank, rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is true"),
        ({"init_lora_weights": "olora"}, 'init_lora_weights is "olora"'),
        ({"lora_bias": True, "init_lora_weights": True}, "lora_B.bias"),
        ({"target_modules": ["v_proj"]}, f'there is no adapter for "{ATTENTION}q_proj"'),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_adapters_are_refused(context, model_directory, tmp_path, settings, message):
    create_peft_model(model_directory, **settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(AffineError, match=re.escape(message)):
        load_adapters(context, load_layers(context, model_directory), tmp_path / "adapter")

"""The llama example against transformers."""

import json
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

PROMPT = [5, 35, 28, 46]
GENERATED_COUNT = 3
TINY_SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.fixture
def run_example(examples_directory, device, tmp_path):
    def run(path, *options, prompt=PROMPT):
        arguments = [*options, "--logits", tmp_path / "logits", "--count", GENERATED_COUNT, path, *prompt]
        command = [examples_directory / "example_llama", *(["--cpu"] if device == "cpu" else []), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def measure_error(run_example, device, tmp_path):
    """Checks that decoding is greedy, and returns the largest error of a logit relative to the largest logit."""

    def measure(model, path, *options, prompt=PROMPT):
        result = run_example(path, *options, prompt=prompt)
        assert result.returncode == 0, result.stderr
        token_line, speed_line = result.stdout.splitlines()
        assert speed_line.endswith(f"tokens per second on the {'CPU' if device == 'cpu' else 'GPU'}")
        tokens = [int(word) for word in token_line.split()]
        with torch.no_grad():
            expected = model.float()(torch.tensor([prompt + tokens])).logits[0]
        actual = torch.from_numpy(np.fromfile(tmp_path / "logits", np.float32)).view_as(expected)
        assert actual[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
        return ((actual - expected).abs().max() / expected.abs().max()).item()

    return measure


def create_model(model_type, **settings):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **TINY_SIZES, **settings)
    )
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.15)
    return model.eval()


def round_parameters(model, dtype):
    """Unlike model.to(dtype), this leaves RoPE's frequencies in f32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


@pytest.mark.parametrize(
    ("model_type", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, {"rope_scaling": LLAMA_3_ROPE, "tie_word_embeddings": True}),
        ("mistral", torch.float32, {"head_dim": 24}),
        ("qwen2", torch.float16, {}),
    ],
)
def test_logits_match(measure_error, tmp_path, model_type, dtype, settings):
    model = round_parameters(create_model(model_type, **settings), dtype)
    model.save_pretrained(tmp_path / "model")
    assert measure_error(model, tmp_path / "model") < 1e-5


def test_quantized_at_load(measure_error, tmp_path):
    model = create_model("llama")
    model.save_pretrained(tmp_path / "model")
    assert 1e-4 < measure_error(model, tmp_path / "model", "--quantize", "int8") < 0.05


def write_gguf(model, path):
    """Quantizes the model in place, with V in another type than Q and K, as llama.cpp's mixtures have it."""
    config, types = model.config, gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        stored_type = types.F32 if "norm" in name else types.Q8_0 if "v_proj" in name else types.Q4_0
        stored = gguf.quantize(parameter.detach().numpy(), stored_type)
        parameter.data = torch.from_numpy(gguf.dequantize(stored, stored_type).copy())
        if "q_proj" in name or "k_proj" in name:
            stored = stored.reshape(-1, 2, config.head_dim // 2, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=stored_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_logits_match(measure_error, tmp_path):
    model = create_model("llama")
    write_gguf(model, tmp_path / "model.gguf")
    assert measure_error(model, tmp_path / "model.gguf") < 1e-5


def test_published_model(measure_error, device):
    if device != "cpu":
        pytest.skip("a simulated GPU would take too long")
    path = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["config.json", "model.safetensors"])
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    assert measure_error(model, path, prompt=[504, 3575, 282, 4649, 314]) < 1e-5


@pytest.mark.parametrize(
    ("changes", "prompt", "message"),
    [
        ({"model_type": "gemma"}, PROMPT, "the model is gemma"),
        ({"rope_parameters": {"rope_type": "yarn"}}, PROMPT, "no RoPE scaling of type yarn"),
        ({"sliding_window": 4}, PROMPT, "7 tokens exceed the model's sliding window of 4"),
        ({"num_key_value_heads": 4}, PROMPT, "y is [1, 192] but must be [1, 128]"),
        ({}, [50], "50"),
    ],
)
def test_refusals(run_example, tmp_path, changes, prompt, message):
    create_model("llama").save_pretrained(tmp_path / "model")
    config_path = tmp_path / "model/config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | changes))
    result = run_example(tmp_path / "model", prompt=prompt)
    assert result.returncode == 1
    assert message in result.stderr

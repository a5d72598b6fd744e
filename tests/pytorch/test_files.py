"""File interoperability with the safetensors package, and two pretrained models."""

import re
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import safetensors
import torch
from binding import DTYPES, AffineError, get_entries, get_parameters, get_shape
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear
from torch.testing import assert_close

from reference import activate, make_uniform


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def test_read_file_written_by_safetensors(context, tmp_path):
    readable = {f'{dtype} "\\\n\x7f層😀': make_uniform(2, 3, 5, dtype=dtype) for dtype in DTYPES}
    readable |= {"scalar": make_uniform(), "empty": make_uniform(2, 0)}
    unsupported_dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float8_e4m3fn, torch.complex64]
    saved = readable | {f"{dtype}\0": torch.ones(3).to(dtype) for dtype in unsupported_dtypes}
    save_file(saved, tmp_path / "model.safetensors", metadata={"note": '{"é": 1}'})

    checkpoint = context.open_checkpoint(tmp_path)
    listed_entries = get_entries(checkpoint)
    assert list(listed_entries) == sorted(saved)
    for key, entry in listed_entries.items():
        assert (get_shape(entry), entry.readable) == (list(saved[key].shape), key in readable)
    for key, expected in readable.items():
        tensor = context.zeros(expected.shape, DTYPES[listed_entries[key].dtype])
        context.call("checkpoint_read", checkpoint, key.encode(), tensor)
        assert_identical(context.download(tensor), expected)


@pytest.mark.parametrize("stored_dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sharded_load_matches_pytorch_conversion(context, tmp_path, stored_dtype, dtype):
    model = torch.nn.Sequential(torch.nn.Linear(70, 33), torch.nn.Linear(33, 70)).to(stored_dtype)
    huggingface_hub.save_torch_state_dict(model.state_dict(), tmp_path, max_shard_size=4700)
    assert (tmp_path / "model.safetensors.index.json").exists()
    checkpoint = context.open_checkpoint(tmp_path)
    for name, module in model.named_children():
        for actual, expected in zip(
            get_parameters(context.load_layer(checkpoint, name, dtype=dtype)), module.parameters(), strict=True
        ):
            assert_identical(context.download(actual), expected.detach().to(dtype))


def test_saved_file_loads_in_safetensors(context, tmp_path):
    path = tmp_path / "model.safetensors"
    layers = {f'"層\t{dtype}': context.create_layer(in_features=3, out_features=5, dtype=dtype) for dtype in DTYPES}
    context.save_checkpoint(path, layers | {"": context.create_layer(in_features=0, out_features=2, no_bias=True)})
    expected = {"weight": torch.zeros(2, 0)}
    for name, layer in layers.items():
        expected[f"{name}.weight"], expected[f"{name}.bias"] = map(context.download, get_parameters(layer))
    assert_identical(load_file(path), expected)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_save_over_source_changes_only_the_layers(context, tmp_path):
    path = tmp_path / "model.safetensors"
    expected = {f"{name}.weight": make_uniform(5, 5, dtype=torch.float32) for name in ("c_proj", "gate", "up")}
    expected |= {"position_ids\0": torch.arange(3), "mask": torch.ones(1, 3, dtype=torch.bool)}
    save_file(expected, path, metadata={"format": "pt", "author": "é"})
    checkpoint = context.open_checkpoint(path)
    layers = {
        "c_proj": context.load_layer(checkpoint, "c_proj", transposed=True),
        "gate": context.load_layer(checkpoint, "gate", up=b"up"),
    }
    expected["c_proj.weight"] = make_uniform(5, 5, dtype=torch.float32)
    context.write(get_parameters(layers["c_proj"])[0], expected["c_proj.weight"].T)
    context.save_checkpoint(path, layers)
    assert_identical(load_file(path), expected)
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["author"] == "é"


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_save_format_is_named_in_error(context, tmp_path, zipped):
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "model.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(AffineError, match=r"torch\.save"):
        context.open_checkpoint(tmp_path / "model.pt")


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (
        ["encoder.layer.0.intermediate.dense", "encoder.layer.0.output.dense"],
        "gelu",
        False,
    ),
    "openai-community/gpt2": (["h.0.mlp.c_fc", "h.0.mlp.c_proj"], "gelu_tanh", True),
}


def download_model(model):
    """Returns the model's snapshot directory in the Hugging Face cache."""
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=["model.safetensors", "config.json"]))


def compute_feed_forward(model, directory):
    """Returns the example's input and PyTorch's f64 output for it."""
    names, activation, transposed = MODELS[model]
    with safetensors.safe_open(directory / "model.safetensors", "pt") as file:
        (w1, b1), (w2, b2) = (
            [file.get_tensor(f"{name}.{parameter}").double() for parameter in ("weight", "bias")] for name in names
        )
    x = (torch.arange(3 * len(b2)) % 17 - 8).reshape(3, -1) / 8
    hidden = activate(linear(x.double(), w1.T if transposed else w1, b1), activation, False)
    return x, linear(hidden, w2.T if transposed else w2, b2)


def assert_within_f32_error(actual, expected):
    """Two GEMMs with large K and cancellation: the error scales with the row's magnitude, not the element's."""
    assert_close(
        actual.double(), expected[:, : actual.shape[1]], rtol=0, atol=1e-5 + 1.3e-6 * expected.abs().max().item()
    )


@pytest.mark.parametrize("model", MODELS)
def test_feed_forward_of_pretrained_model(context, model):
    directory = download_model(model)
    checkpoint = context.open_checkpoint(directory.parent.parent)
    with safetensors.safe_open(directory / "model.safetensors", "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118, it is not a dict
    assert {key: get_shape(entry) for key, entry in get_entries(checkpoint).items()} == shapes

    (up_name, down_name), activation, transposed = MODELS[model]
    layers = [
        context.load_layer(checkpoint, up_name, transposed=transposed, activation=activation),
        context.load_layer(checkpoint, down_name, transposed=transposed),
    ]
    x, expected = compute_feed_forward(model, directory)
    y = context.zeros(expected.shape, torch.float32)
    context.call("chain_forward", context.create_chain(layers), context.upload(x), y)
    assert_within_f32_error(context.download(y), expected)


@pytest.mark.parametrize("model", MODELS)
def test_example_on_pretrained_model(examples_directory, model):
    directory = download_model(model)
    output = subprocess.check_output([examples_directory / "example_feed_forward", directory], text=True)
    rows = [[float(value) for value in row.split()] for row in re.findall(r"token \d: (.*) \.\.\.", output)]
    assert_within_f32_error(torch.tensor(rows), compute_feed_forward(model, directory)[1])

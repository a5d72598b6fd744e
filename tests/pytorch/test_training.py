"""Gradients against autograd, losses against torch.nn and training runs against torch.optim."""

import gzip
import math
import os
import subprocess
from pathlib import Path

import pytest
import torch
from binding import (
    ACTIVATIONS,
    DTYPES,
    BackwardArgs,
    ForwardArgs,
    LossArgs,
    get_parameters,
    library,
    make_struct,
)
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy, linear, mse_loss
from torch.testing import assert_close

from reference import activate, compute_linear, make_uniform

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def compute_autograd(inputs, grad_y, activation, gated, dtype):
    leaves = [value.detach().to(dtype).requires_grad_() for value in inputs]
    return torch.autograd.grad(activate(compute_linear(*leaves), activation, gated), leaves, grad_y.to(dtype))


def check_gradients(context, dtype, activation, gated, groups=(), leading=(3, 7)):
    x, weight = make_uniform(*groups, *leading, 40, dtype=dtype), make_uniform(*groups, 48, 40, dtype=dtype, bound=0.2)
    inputs = x, weight, make_uniform(*groups, 48, dtype=dtype)
    grad_y = make_uniform(*groups, *leading, 24 if gated else 48, dtype=dtype, bound=1)
    common_args = {"x": context.upload(x), "weight": context.upload(weight), "activation": activation, "gated": gated}
    common_args["preactivation"] = context.zeros([*groups, *leading, 48], dtype)
    context.call(
        "forward", make_struct(ForwardArgs, **common_args, bias=context.upload(inputs[2]), y=context.upload(grad_y))
    )
    names = "grad_x", "grad_weight", "grad_bias"
    gradients = {
        name: context.upload(torch.full_like(value, math.nan)) for name, value in zip(names, inputs, strict=True)
    }
    context.call("backward", make_struct(BackwardArgs, **common_args, grad_y=context.upload(grad_y), **gradients))

    f64_gradients, torch_gradients = (
        compute_autograd(inputs, grad_y, activation, gated, precision) for precision in (torch.float64, dtype)
    )
    for actual, expected, rounded in zip(
        map(context.download, gradients.values()), f64_gradients, torch_gradients, strict=True
    ):
        if dtype.itemsize > 2:
            assert_close(actual, expected.to(dtype))
        else:
            # Both round intermediates to 16 bits, so the bound is relative to PyTorch's error.
            assert (actual - expected).norm() <= 1.5 * (rounded - expected).norm()


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_gradients_match_autograd(context, dtype, activation, gated):
    check_gradients(context, dtype, activation, gated)


@every_dtype
@pytest.mark.parametrize(("groups", "leading"), [([3], [5]), ([], []), ([], [0])], ids=str)
def test_gradients_for_grouped_vector_and_empty_inputs(context, dtype, groups, leading):
    check_gradients(context, dtype, "tanh", False, groups, leading)


LOSSES = {"cross_entropy": lambda y, target: cross_entropy(y.flatten(0, -2), target.flatten().long()), "mse": mse_loss}


def make_targets(loss, shape, dtype):
    return make_uniform(*shape, dtype=dtype) if loss == "mse" else torch.randint(shape[-1], shape[:-1]).float()


@every_dtype
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("shape", "bound"), [([64, 10], 2), ([2, 3, 1001], 90), ([1, 1], 2), ([0, 4], 2)], ids=str)
def test_loss_matches_pytorch(context, dtype, loss, shape, bound):
    y, target = make_uniform(*shape, dtype=dtype, bound=bound), make_targets(loss, shape, dtype)
    value, grad_y = context.zeros([], dtype), context.zeros(shape, dtype)
    tensors = {"y": context.upload(y), "target": context.upload(target), "loss": value, "grad_y": grad_y}
    context.call("loss", make_struct(LossArgs, kind=list(LOSSES).index(loss), **tensors))
    leaf = y.double().requires_grad_()
    expected = LOSSES[loss](leaf, target.double())
    expected.backward()
    assert_close(context.download(value), expected.detach().to(dtype), equal_nan=True)
    assert_close(context.download(grad_y), leaf.grad.to(dtype))


NETWORK = [
    {"in_features": 16, "out_features": 24, "activation": "gelu", "gated": False},
    {"in_features": 24, "out_features": 16, "activation": "silu", "gated": True},
    {"in_features": 16, "out_features": 5, "activation": "none", "gated": False},
]
OPTIMIZERS = {
    "sgd": (
        {"optimizer": 0, "learning_rate": 0.02, "momentum": 0.9, "weight_decay": 0.01},
        lambda leaves: torch.optim.SGD(leaves, lr=0.02, momentum=0.9, weight_decay=0.01),
    ),
    # Most of these updates are smaller than one ULP of a bf16 weight.
    "adamw": (
        {"optimizer": 1, "learning_rate": 3e-4, "beta1": 0.8, "beta2": 0.99, "epsilon": 1e-6, "weight_decay": 0.1},
        lambda leaves: torch.optim.AdamW(leaves, lr=3e-4, betas=(0.8, 0.99), eps=1e-6, weight_decay=0.1),
    ),
    "adamw_defaults": ({"optimizer": 1}, torch.optim.AdamW),
}


def train_affine(context, layers, options, loss, batches, dtype):
    chain = context.create_chain(layers)
    trainer_options = library.affine_trainer_get_default_options(options["optimizer"])
    for name, value in options.items():
        setattr(trainer_options, name, value)
    trainer = context.create_owned("trainer_create", "trainer_destroy", context.handle, chain, trainer_options)
    y = context.zeros([len(batches[0][0]), 5], dtype)
    for x, target in batches:
        context.call("trainer_forward", trainer, context.upload(x), y)
        context.call(
            "loss", make_struct(LossArgs, kind=list(LOSSES).index(loss), y=y, target=context.upload(target), grad_y=y)
        )
        context.call("trainer_backward", trainer, y, None)
        context.call("trainer_step", trainer)


def train_pytorch(initial_values, make_optimizer, loss, batches, dtype):
    """For 16-bit dtypes, the optimizer updates f32 master weights and the layers use rounded copies."""
    master_dtype = torch.promote_types(dtype, torch.float32)
    master_weights = [value.to(master_dtype, copy=True).requires_grad_() for value in initial_values]
    optimizer = make_optimizer(master_weights)
    for x, target in batches:
        for layer, weight, bias in zip(NETWORK, master_weights[::2], master_weights[1::2], strict=True):
            x = activate(linear(x, weight.to(dtype), bias.to(dtype)), layer["activation"], layer["gated"])
        optimizer.zero_grad()
        LOSSES[loss](x.to(master_dtype), target.to(master_dtype)).backward()
        optimizer.step()
    return [value.detach().to(dtype) for value in master_weights]


@every_dtype
@pytest.mark.parametrize(
    ("optimizer", "loss"), [("sgd", "cross_entropy"), ("adamw", "mse"), ("adamw_defaults", "cross_entropy")]
)
def test_trainer_matches_pytorch_after_20_steps(context, dtype, optimizer, loss):
    layers = [context.create_layer(**options, dtype=dtype, seed=i) for i, options in enumerate(NETWORK)]
    tensors = [tensor for layer in layers for tensor in get_parameters(layer)]
    initial_values = [context.download(tensor) for tensor in tensors]
    batches = [(make_uniform(12, 16, dtype=dtype), make_targets(loss, [12, 5], dtype)) for _ in range(2)] * 10
    options, make_optimizer = OPTIMIZERS[optimizer]
    train_affine(context, layers, options, loss, batches, dtype)
    actual, expected = (
        [context.download(tensor) for tensor in tensors],
        train_pytorch(initial_values, make_optimizer, loss, batches, dtype),
    )
    if dtype.itemsize > 2:
        assert_close(actual, expected)
    else:
        # The implementations round at different points, so some weights differ by one ULP.
        actual, expected, initial_values = (
            torch.cat([value.flatten() for value in values]).double() for values in (actual, expected, initial_values)
        )
        assert (actual - expected).norm() < 0.1 * (expected - initial_values).norm()


def read_idx(path, header_bytes):
    return torch.frombuffer(bytearray(gzip.decompress(path.read_bytes())), dtype=torch.uint8, offset=header_bytes)


def test_fashion_mnist_model_loads_in_pytorch(context, examples_directory, tmp_path):
    data_directory = Path(os.environ.get("AFFINE_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if context.device != "cpu" or not data_directory.is_dir():
        pytest.skip(f"runs once, with the CPU's tests, and needs {data_directory}")
    path = tmp_path / "model.safetensors"
    subprocess.run([examples_directory / "example_fashion_mnist", data_directory, path], check=True)
    images = read_idx(data_directory / "t10k-images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255
    labels = read_idx(data_directory / "t10k-labels-idx1-ubyte.gz", 8)

    state = load_file(path)
    hidden = len(state["0.bias"])
    model = torch.nn.Sequential(torch.nn.Linear(784, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, 10))
    model.load_state_dict(state)
    torch_predictions = model(images).argmax(1)
    assert (torch_predictions == labels).float().mean() >= 0.87

    checkpoint = context.open_checkpoint(path)
    chain = context.create_chain(
        [context.load_layer(checkpoint, "0", activation="relu"), context.load_layer(checkpoint, "2")]
    )
    y = context.zeros([len(images), 10], torch.float32)
    context.call("chain_forward", chain, context.upload(images), y)
    assert torch.equal(context.download(y).argmax(1), torch_predictions)

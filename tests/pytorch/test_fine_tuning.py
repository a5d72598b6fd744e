"""Twenty steps of fine-tuning against torch.optim and PEFT."""

import ctypes
from collections import OrderedDict

import pytest
import torch
from binding import LossArgs, call, get_parameters, library, make_struct
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from reference import make_uniform

STEP_COUNT = 20
CLASS_COUNT = 11
MAX_NORM = 0.3
ACTIVATIONS = {"first": "gelu", "second": "silu", "head": "none"}


def make_model(dtype):
    modules = OrderedDict(
        first=torch.nn.Linear(32, 64), gelu=torch.nn.GELU(), second=torch.nn.Linear(64, 32), silu=torch.nn.SiLU(),
        head=torch.nn.Linear(32, CLASS_COUNT),
    )  # fmt: skip
    return torch.nn.Sequential(modules).to(dtype)


def make_batches(dtype):
    """Returns the two batches that each step accumulates. They have different numbers of ignored rows."""
    targets = torch.randint(CLASS_COUNT, (2, 12))
    targets[0, ::3] = targets[1, 5] = -100
    return [(make_uniform(12, 32, dtype=dtype), target) for target in targets]


def load_layers(context, model, directory):
    save_file(model.state_dict(), directory / "model.safetensors")
    checkpoint = context.open_checkpoint(directory / "model.safetensors")
    return {name: context.load_layer(checkpoint, name, activation=value) for name, value in ACTIVATIONS.items()}


def create_trainer(context, layers):
    options = library.affine_trainer_get_default_options(1)
    options.learning_rate, options.weight_decay, options.max_gradient_norm = 0.01, 0.1, MAX_NORM
    chain = context.create_chain(list(layers.values()))
    return context.create_owned("trainer_create", "trainer_destroy", context.handle, chain, options)


def create_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)


def run_affine_step(context, trainer, batches):
    scale = ctypes.pointer(ctypes.c_double(1 / len(batches)))
    with context.scope():
        for index, (x, target) in enumerate(batches):
            y = context.zeros([len(x), CLASS_COUNT], torch.promote_types(x.dtype, torch.float32))
            context.call("trainer_forward", trainer, context.upload(x), y)
            context.call("loss", make_struct(LossArgs, y=y, target=context.upload(target), grad_y=y, scale=scale))
            context.call("trainer_accumulate" if index else "trainer_backward", trainer, y, None)
        context.call("trainer_step", trainer)
        context.call("context_synchronize")


def run_pytorch_step(model, optimizer, batches):
    """Returns whether the gradients were clipped."""
    optimizer.zero_grad()
    for x, target in batches:
        y = model(x)
        (cross_entropy(y.to(torch.promote_types(y.dtype, torch.float32)), target) / len(batches)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
    optimizer.step()
    return bool(norm > MAX_NORM)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_freezing_accumulation_and_clipping_match_pytorch(context, dtype, tmp_path):
    model, batches = make_model(dtype), make_batches(dtype)
    layers = load_layers(context, model, tmp_path)
    tensors = [tensor for layer in layers.values() for tensor in get_parameters(layer)]
    trainer, optimizer = create_trainer(context, layers), create_optimizer(model)
    frozen_by_step = {0: {0, 1, 2}, 6: {2}, 13: {2, 5}}
    was_clipped = set()
    for step in range(STEP_COUNT):
        for index, (tensor, parameter) in enumerate(zip(tensors, model.parameters(), strict=True)):
            if step in frozen_by_step:
                parameter.requires_grad_(index not in frozen_by_step[step])
                call("trainer_set_frozen", trainer, tensor, ctypes.c_bool(not parameter.requires_grad))
        run_affine_step(context, trainer, batches)
        was_clipped.add(run_pytorch_step(model, optimizer, batches))
    assert True in was_clipped
    assert_close([context.download(tensor) for tensor in tensors], [value.detach() for value in model.parameters()])


def quantize_layer(context, layer, module):
    """Returns the layer in 4 bits, and gives the module its dequantized weight."""
    quantized = context.quantize_layer(layer, "int4", 32)
    weight = context.zeros(module.weight.shape, module.weight.dtype)
    context.call("linear_dequantize", quantized, weight)
    module.weight.data = context.download(weight)
    return quantized


def download_adapter(context, layer):
    adapter = library.affine_linear_get_adapter(layer, ctypes.c_int64(0))
    return [context.download(adapter.a.contents), context.download(adapter.b.contents)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_quantized", [False, True], ids=["dense", "int4"])
def test_lora_training_matches_peft(context, dtype, is_quantized, tmp_path):
    model, batches = make_model(dtype), make_batches(dtype)
    layers = load_layers(context, model, tmp_path)
    if is_quantized:
        layers = {name: quantize_layer(context, layer, getattr(model, name)) for name, layer in layers.items()}
    context.call("linear_freeze", layers["second"])
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=["first", "head"]))
    model.save_pretrained(tmp_path / "adapter")
    adapter = context.open_checkpoint(tmp_path / "adapter")
    for name in ("first", "head"):
        context.call("linear_load_adapter", layers[name], adapter, name.encode())
    trained = [value for value in model.parameters() if value.requires_grad]
    initial = [value.detach().clone() for value in trained]

    trainer, optimizer = create_trainer(context, layers), create_optimizer(model)
    for _ in range(STEP_COUNT):
        run_affine_step(context, trainer, batches)
        run_pytorch_step(model, optimizer, batches)
    actual = download_adapter(context, layers["first"]) + download_adapter(context, layers["head"])
    expected = [value.detach() for value in trained]
    if dtype == torch.float32:
        assert_close(actual, expected)
    else:
        # The implementations round activations at different points, so the bound is relative to the update.
        for actual_value, expected_value, initial_value in zip(actual, expected, initial, strict=True):
            assert (actual_value - expected_value).norm() < 0.05 * (expected_value - initial_value).norm()

"""Layers and tensors against torch.nn, within PyTorch's default tolerances unless a test sets others."""

import math

import pytest
import torch
from binding import (
    ACTIVATIONS,
    DTYPES,
    AffineError,
    Context,
    ForwardArgs,
    Tensor,
    call,
    get_parameters,
    get_shape,
    make_shape_arguments,
    make_struct,
)
from torch.testing import assert_close

from reference import activate, compute_linear, make_uniform, to_f64

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def check_forward(context, x, weight, bias, activation="none", gated=False, residual=False, y_dtype=None):
    expected = activate(compute_linear(to_f64(x), to_f64(weight), to_f64(bias)), activation, gated)
    y = context.upload(torch.full(expected.shape, math.nan, dtype=y_dtype or x.dtype))
    residual_values = make_uniform(*expected.shape, dtype=y_dtype or x.dtype) if residual else None
    inputs = {
        name: context.upload(value)
        for name, value in {"x": x, "weight": weight, "bias": bias, "residual": residual_values}.items()
    }
    context.call("forward", make_struct(ForwardArgs, **inputs, y=y, activation=activation, gated=gated))
    assert_close(
        context.download(y),
        (expected + residual_values if residual else expected).to(y_dtype or x.dtype),
        equal_nan=True,
    )


def make_operands(dtype, leading, in_features, out_features, groups=()):
    bound = 1 / math.sqrt(max(in_features, 1))
    weight = make_uniform(*groups, out_features, in_features, dtype=dtype, bound=bound)
    return (
        make_uniform(*groups, *leading, in_features, dtype=dtype),
        weight,
        make_uniform(*groups, out_features, dtype=dtype),
    )


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_forward_with_every_epilogue(context, dtype, activation, gated):
    check_forward(context, *make_operands(dtype, [2], 64, 48), activation, gated, residual=True)
    check_forward(context, *make_operands(dtype, [3, 7], 33, 38), activation, gated)


@every_dtype
@pytest.mark.parametrize("backend", ["custom", "other"])
@pytest.mark.parametrize(
    "shape", [(1, 1024, 10), (8, 128, 96), (65, 128, 130), (101, 100, 102), (7, 1, 1), (4, 0, 3)], ids=str
)
def test_forward_on_every_backend(device, backend, dtype, shape):
    row_count, in_features, out_features = shape
    with Context(device, backend if backend == "custom" else "cublas" if device == "cuda" else "reference") as context:
        check_forward(context, *make_operands(dtype, [row_count], in_features, out_features), "relu")


@every_dtype
def test_forward_with_groups(context, dtype):
    check_forward(context, *make_operands(dtype, [2, 5], 24, 16, groups=[3]), "silu", gated=True, residual=True)
    check_forward(context, *make_operands(dtype, [], 7, 5, groups=[4]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_forward_with_f32_output(context, dtype):
    check_forward(context, *make_operands(dtype, [9], 64, 24), "gelu", residual=True, y_dtype=torch.float32)


@every_dtype
def test_forward_on_pytorch_sample_shapes(context, dtype):
    samples = [([*leading, k], n) for k, n in [(3, 4), (8, 8)] for leading in [[], [0], [8], [2, 3]]]
    for shape, n in [*samples, ([2, 1, 2, 1, 2], 4), ([4, 10], 8), ([3], 5)]:
        for bias in None, make_uniform(n, dtype=dtype):
            check_forward(context, make_uniform(*shape, dtype=dtype), make_uniform(n, shape[-1], dtype=dtype), bias)


@every_dtype
def test_forward_propagates_nan_and_infinity(context, dtype):
    x, weight, bias = make_operands(dtype, [5], 16, 8)
    x[0, 3], x[1, 0], x[2, 15], weight[4, 0] = math.nan, math.inf, -math.inf, 0
    for activation in "none", "relu", "sigmoid", "tanh":
        check_forward(context, x, weight, bias, activation)


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate_in_place(context, dtype, activation):
    x = torch.cat([torch.linspace(-15, 15, 601), torch.tensor([-2.7, 256, -256, math.nan])]).to(dtype)
    tensor = context.upload(x)
    context.call("activate", list(ACTIVATIONS).index(activation), tensor, tensor)
    assert_close(context.download(tensor), activate(to_f64(x), activation, False).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_conversion_matches_pytorch_rounding(context, dtype):
    x = torch.randint(-(2**31), 2**31, [20000], dtype=torch.int32).view(torch.float32)
    x = torch.cat([x, (x.view(torch.int32) & -0x1000).view(torch.float32)])  # with many ties
    tensor = context.zeros(x.shape, dtype)
    context.write(tensor, x)
    assert_close(context.download(tensor), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_initial_values_match_pytorch_distribution(context):
    torch_layer = torch.nn.Linear(50, 4000)
    layer = context.create_layer(in_features=50, out_features=4000, seed=1)
    for tensor, parameter in zip(get_parameters(layer), torch_layer.parameters(), strict=True):
        actual, expected = context.download(tensor).flatten().sort().values, parameter.detach().flatten().sort().values
        assert actual.abs().max() <= 1 / math.sqrt(50)
        # Two-sample Kolmogorov-Smirnov test at a significance level of 1e-6.
        distance = (torch.searchsorted(expected, actual) - torch.arange(len(actual))).abs().max() / len(actual)
        assert distance < math.sqrt(-math.log(0.5e-6) / len(actual))


def assert_same_view(context, x, compute_expected, name, *arguments):
    """Asserts that the call returns the same view as PyTorch, or fails if PyTorch raises."""
    view = Tensor()
    try:
        expected = compute_expected()
    except (RuntimeError, IndexError):
        with pytest.raises(AffineError):
            call(name, context.upload(x), *arguments, view)
        return
    call(name, context.upload(x), *arguments, view)
    assert get_shape(view) == list(expected.shape)
    assert torch.equal(context.download(view), expected)


@pytest.mark.parametrize("shape", [[], [1], [24], [2, 3, 4], [2, 0, 3]], ids=str)
def test_reshape_and_flatten_match_pytorch(context, shape):
    x = make_uniform(*shape)
    for new_shape in [], [-1], [1, 1, -1], [6, 4], [4, -1], [5, -1], [-1, -1], [0, -1], [3, 0], [-2, -12], [25]:
        assert_same_view(
            context,
            x,
            lambda new_shape=new_shape: x.reshape(new_shape),
            "tensor_reshape",
            *make_shape_arguments(new_shape),
        )
    for dimension_range in torch.cartesian_prod(torch.arange(-4, 4), torch.arange(-4, 4)).tolist():
        assert_same_view(
            context,
            x,
            lambda dimension_range=dimension_range: x.flatten(*dimension_range),
            "tensor_flatten",
            *dimension_range,
        )

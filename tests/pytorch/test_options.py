"""The options of affine_forward and affine_backward against autograd in f64."""

import itertools
import math
from ctypes import c_double, c_int64

import pytest
import torch
from binding import ACTIVATIONS, DTYPES, BackwardArgs, ForwardArgs, Tensor, call, make_struct
from torch.nn.functional import rms_norm
from torch.testing import assert_close

from reference import make_uniform

GATE_SPLITS = [
    lambda z: z.chunk(2, dim=-1),
    lambda z: z.chunk(2, dim=-1)[::-1],
    lambda z: (z[..., ::2], z[..., 1::2]),
]
PARAMETERS = ["x", "weight", "bias", "norm_weight"]


def compute_expected(inputs, options, offsets):
    x, weight, bias = inputs["x"], inputs["weight"], inputs["bias"]
    if "norm_weight" in inputs:
        x = rms_norm(x, x.shape[-1:], inputs["norm_weight"], options["norm_epsilon"])
    weight = (weight if options.get("weight_transposed") else weight.mT) * options.get("scale", c_double(1)).value
    if offsets:
        z = torch.cat(
            [x[start:end] @ weight[i] + bias[i] for i, (start, end) in enumerate(itertools.pairwise(offsets))]
        )
    else:
        z = x @ weight + bias.unsqueeze(-2)
    gate, up = GATE_SPLITS[options.get("gate_layout", 0)](z) if options.get("gated") else (z, 1)
    return ACTIVATIONS[options["activation"]](gate) * up, z


def assert_within_rounding(actual, expected, dtypes):
    """Allows four roundings in the narrowest dtype, of intermediates as large as the largest result."""
    epsilon = max(
        4 * torch.finfo(dtype).eps / 2 if dtype.itemsize == 2 else 32 * torch.finfo(dtype).eps for dtype in dtypes
    )
    assert_close(actual.double(), expected.detach(), rtol=0, atol=epsilon * expected.abs().max().item())


def upload_as_view(context, values):
    """Returns a view like buffer[:, 1:], whose other elements are NaN."""
    view = Tensor()
    buffer = context.upload(torch.cat([torch.full_like(values[:, :1], math.nan), values], dim=1))
    call("tensor_slice", buffer, 1, c_int64(1), c_int64(values.shape[1]), view)
    return view


def check_passes(context, dtype, leading, in_features, weight_rows, *, groups=(), offsets=None, dtypes=None, **options):
    """`dtypes` gives the tensors that do not have `dtype`. With `as_views`, those of rank 3 have a group stride."""
    dtypes = dict.fromkeys([*PARAMETERS, "y", "preactivation"], dtype) | (dtypes or {})
    as_views, accumulate = options.pop("as_views", False), options.pop("accumulate", False)
    options = {"activation": "silu", **options}
    weight_shape = (in_features, weight_rows) if options.get("weight_transposed") else (weight_rows, in_features)
    shapes = {"x": (*leading, in_features), "weight": (*groups, *weight_shape), "bias": (*groups, weight_rows)}
    if "norm_epsilon" in options:
        shapes["norm_weight"] = (in_features,)
    values = {
        name: make_uniform(*shape, dtype=dtypes[name], bound=1 / math.sqrt(in_features) if name == "weight" else 2)
        for name, shape in shapes.items()
    }
    inputs = {name: value.double().clone().requires_grad_() for name, value in values.items()}
    expected_y, expected_z = compute_expected(inputs, options, offsets)
    grad_y = make_uniform(*expected_y.shape, dtype=dtypes["y"])
    expected_y.backward(grad_y.double())

    def upload(value):
        return upload_as_view(context, value) if as_views and value.dim() == 3 else context.upload(value)

    tensors = {name: upload(value) for name, value in values.items()}
    tensors["group_offsets"] = context.upload(torch.tensor(offsets, dtype=torch.int32)) if offsets else None
    tensors["preactivation"] = upload(torch.full(expected_z.shape, math.nan, dtype=dtypes["preactivation"]))
    y = upload(torch.full_like(grad_y, math.nan))
    context.call("forward", make_struct(ForwardArgs, **tensors, **options, y=y))
    assert_within_rounding(context.download(y), expected_y, [dtype, dtypes["y"]])

    initial = {name: value if accumulate else torch.full_like(value, math.nan) for name, value in values.items()}
    gradients = {f"grad_{name}": upload(value) for name, value in initial.items()}
    del tensors["bias"]
    options |= {"accumulate": accumulate, "accumulate_grad_x": accumulate}
    context.call("backward", make_struct(BackwardArgs, **tensors, **gradients, **options, grad_y=upload(grad_y)))
    for name, value in inputs.items():
        actual = context.download(gradients[f"grad_{name}"])
        assert_within_rounding(actual, value.grad + accumulate * value, [dtype, dtypes["preactivation"], actual.dtype])


every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@every_dtype
@pytest.mark.parametrize("gate_layout", range(3))
@pytest.mark.parametrize("weight_transposed", [False, True])
def test_gate_layout_with_scale(context, dtype, gate_layout, weight_transposed):
    options = {"gated": True, "gate_layout": gate_layout, "weight_transposed": weight_transposed}
    check_passes(context, dtype, [3], 33, 38, scale=c_double(-0.7), **options)
    check_passes(context, dtype, [2, 70], 16, 48, groups=[2], accumulate=True, **options)


@pytest.mark.parametrize("gate_layout", range(3))
def test_gate_layout_over_many_tiles(context, gate_layout):
    check_passes(context, torch.float32, [150], 4, 2 * 1100, gated=True, gate_layout=gate_layout)


@every_dtype
@pytest.mark.parametrize("accumulate", [False, True])
def test_norm(context, dtype, accumulate):
    check_passes(context, dtype, [2], 1100, 8, norm_epsilon=0.1, accumulate=accumulate, activation="none")
    check_passes(context, dtype, [2, 35], 37, 12, groups=[2], norm_epsilon=1e-5, accumulate=accumulate, gated=True)


@every_dtype
@pytest.mark.parametrize("offsets", [[0, 1, 1, 3, 3], [0, 0, 70, 71, 100]], ids=str)
def test_ragged_groups(context, dtype, offsets):
    check_passes(context, dtype, offsets[-1:], 24, 16, groups=[4], offsets=offsets, gated=True)
    options = {"weight_transposed": True, "norm_epsilon": 0.1, "accumulate": True}
    check_passes(context, dtype, offsets[-1:], 9, 7, groups=[4], offsets=offsets, **options)


@pytest.mark.parametrize("row_count", [2, 40])
@pytest.mark.parametrize(
    ("dtype", "dtypes"),
    [
        (torch.float32, {"weight": torch.bfloat16}),
        (torch.float32, {"weight": torch.float16, "bias": torch.bfloat16, "y": torch.float16}),
        (torch.bfloat16, {"bias": torch.float32, "norm_weight": torch.float32, "y": torch.float32}),
        (torch.float16, {"bias": torch.bfloat16, "preactivation": torch.float32}),
    ],
    ids=str,
)
def test_mixed_dtypes(context, row_count, dtype, dtypes):
    check_passes(context, dtype, [row_count], 40, 24, dtypes=dtypes, norm_epsilon=0.1)
    check_passes(context, dtype, [row_count], 21, 10, dtypes=dtypes, weight_transposed=True, gated=True)


@every_dtype
@pytest.mark.parametrize("groups", [[], [3]], ids=str)
@pytest.mark.parametrize("accumulate", [False, True])
def test_views_with_group_stride(context, dtype, groups, accumulate):
    check_passes(context, dtype, [3, 4], 17, 10, groups=groups, as_views=True, accumulate=accumulate)

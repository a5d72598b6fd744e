"""<affine/dlpack.h> with PyTorch CPU tensors."""

import ctypes
import os

import pytest
import torch
from binding import DTYPES, AffineError, Context, ForwardArgs, Tensor, check_status, get_parameters, make_struct
from torch.testing import assert_close

from reference import make_uniform

if "AFFINE_DLPACK_SHIM" not in os.environ:
    pytest.skip("AFFINE_DLPACK_SHIM is not set", allow_module_level=True)

shim = ctypes.CDLL(os.environ["AFFINE_DLPACK_SHIM"])
ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p
ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object
CAPSULE_NAME = b"dltensor"


@pytest.fixture
def cpu_context():
    with Context("cpu") as context:
        yield context


def from_torch(context, values):
    capsule, view = values.__dlpack__(), Tensor()
    managed = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), CAPSULE_NAME)
    check_status(shim.shim_import(context.handle, ctypes.c_void_p(managed), ctypes.byref(view)))
    return view


def to_torch(tensor):
    managed = ctypes.c_void_p()
    check_status(shim.shim_export(ctypes.byref(tensor), ctypes.byref(managed)))
    return torch.from_dlpack(ctypes.pythonapi.PyCapsule_New(managed, CAPSULE_NAME, None))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_forward_on_pytorch_memory(cpu_context, dtype):
    qkv, weight, out = (
        make_uniform(2, 3, 24, dtype=dtype),
        make_uniform(5, 8, dtype=dtype),
        torch.zeros(2, 3, 9, dtype=dtype),
    )
    x, expected = qkv[..., 8:16], out.clone()
    views = {
        name: from_torch(cpu_context, value) for name, value in {"x": x, "weight": weight, "y": out[..., 1:6]}.items()
    }
    cpu_context.call("forward", make_struct(ForwardArgs, **views))
    expected[..., 1:6] = x.double() @ weight.double().T
    assert_close(out, expected)


def test_view_round_trip_is_zero_copy(cpu_context):
    base = make_uniform(4, 6, 8)
    views = base, base[:, -1], base[1:3], base[..., 2:5], base[0, ::2], base[:, :1, None], base[1, 2, 3], base[:0]
    for view in *views, base[:, 1:], base[::2, :3, 1:], base[1].expand(3, 6, 8), (9 * base).int(), (9 * base).long():
        round_tripped = to_torch(from_torch(cpu_context, view))
        assert round_tripped.data_ptr() == view.data_ptr()
        assert_close(round_tripped, view, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exported_weight_is_writable(cpu_context, dtype):
    weight = get_parameters(cpu_context.create_layer(in_features=3, out_features=2, dtype=dtype))[0]
    to_torch(weight).copy_(torch.eye(2, 3))
    assert_close(cpu_context.download(weight), torch.eye(2, 3, dtype=dtype), rtol=0, atol=0)


def test_import_rejects_unsupported_layout_and_dtype(cpu_context):
    base = make_uniform(4, 6, 8)
    for view in base.mT, base[..., ::2], base.transpose(0, 1), base[0, 0].expand(3, 8):
        with pytest.raises(AffineError, match="contiguous copy"):
            from_torch(cpu_context, view)
    for dtype in torch.int16, torch.complex64, torch.bool:
        with pytest.raises(AffineError, match="is not f32, f16, bf16, f64, i32 or i64"):
            from_torch(cpu_context, base.to(dtype))

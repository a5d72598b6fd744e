"""Times the non-GEMM calls against PyTorch on the CPU. Both timings include the Python call overhead.

PYTHONPATH=tests/pytorch AFFINE_LIBRARY=build/default/libaffine.so python bench/python/time_calls.py
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from binding import ACTIVATIONS, DTYPES, Context, ContextOptions, LinearOptions, LossArgs, Tensor, library, make_struct
from timing import compare_timings

SHAPES = [(7, 33), (300, 1111), (5003, 4099)]
F32, F16, BF16, F64 = DTYPES


def bind_call(name: str, *arguments: Any) -> Callable[[], None]:
    """Returns a callable for affine_NAME, with its arguments converted in advance."""
    c_arguments = [ctypes.byref(value) if isinstance(value, ctypes.Structure) else value for value in arguments]
    function = partial(getattr(library, f"affine_{name}"), *c_arguments)

    def run() -> None:
        assert function() == 0, library.affine_last_error()

    return run


def time_copies(context: Context, shape: tuple[int, int]) -> None:
    for name, device_dtype, host_dtype in [
        ("write", F32, F32),
        ("write", BF16, F32),
        ("write", F16, F64),
        ("read", F16, F32),
    ]:
        host, torch_tensor = torch.randn(shape, dtype=host_dtype), torch.randn(shape, dtype=device_dtype)
        memory = ctypes.c_void_p(host.data_ptr()), DTYPES.index(host_dtype), ctypes.c_int64(host.numel())
        destination, source = (torch_tensor, host) if name == "write" else (host, torch_tensor)
        run_affine = bind_call(f"tensor_{name}", context.handle, context.upload(torch_tensor), *memory)
        compare_timings(
            f"{name} {list(shape)} {source.dtype} as {destination.dtype}".replace("torch.", ""),
            run_affine,
            partial(destination.copy_, source),
        )


def time_activations(context: Context, shape: tuple[int, int]) -> None:
    for dtype, name in [(F32, "relu"), (F32, "gelu"), (F32, "tanh"), (BF16, "silu"), (F64, "gelu")]:
        x = torch.randn(shape, dtype=dtype)
        y = torch.empty_like(x)
        run_affine = bind_call(
            "activate", context.handle, list(ACTIVATIONS).index(name), context.upload(x), context.upload(y)
        )
        run_peer = (
            partial(torch.clamp_min, x, 0, out=y)
            if name == "relu"
            else partial(getattr(torch.ops.aten, name).out, x, out=y)
        )
        compare_timings(f"{name} {list(shape)} {dtype}".replace("torch.", ""), run_affine, run_peer)


def time_loss(context: Context, shape: tuple[int, int]) -> None:
    y, classes = torch.randn(shape, requires_grad=True), torch.randint(shape[1], shape[:1])
    arguments = make_struct(
        LossArgs,
        y=context.upload(y),
        target=context.upload(classes.float()),
        loss=context.zeros([1], F32),
        grad_y=context.upload(y),
    )
    compare_timings(
        f"cross-entropy {list(shape)}",
        bind_call("loss", context.handle, arguments),
        lambda: torch.autograd.grad(torch.nn.functional.cross_entropy(y, classes), y),
    )


def time_layers(context: Context, shape: tuple[int, int]) -> None:
    layer, tensor = ctypes.c_void_p(), Tensor()
    for dtype in F32, BF16:
        options = make_struct(LinearOptions, out_features=shape[0], in_features=shape[1], dtype=dtype)
        create = bind_call("linear_create", context.handle, options, ctypes.byref(layer))
        compare_timings(
            f"create Linear{shape[::-1]} {dtype}".replace("torch.", ""),
            lambda create=create: (create(), library.affine_linear_destroy(layer)),  # type: ignore[misc]
            partial(torch.nn.Linear, shape[1], shape[0], dtype=dtype),
        )
    alloc = bind_call("tensor_alloc", context.handle, 0, 2, (ctypes.c_int64 * 2)(*shape), tensor)
    host = torch.randn(shape)
    write = bind_call(
        "tensor_write", context.handle, tensor, ctypes.c_void_p(host.data_ptr()), 0, ctypes.c_int64(host.numel())
    )
    compare_timings(
        f"alloc, write and free {list(shape)}",
        lambda: (alloc(), write(), library.affine_tensor_free(context.handle, ctypes.byref(tensor))),
        lambda: torch.zeros(shape).copy_(host),
    )


def time_first_call(context: Context) -> None:
    """Times context creation and a first call against a warm PyTorch call."""
    handle, torch_layer, x = ctypes.c_void_p(), torch.nn.Linear(33, 7).requires_grad_(False), torch.randn(5, 33)
    create = bind_call("context_create", ContextOptions(device=1), ctypes.byref(handle))
    forward = bind_call(
        "linear_forward",
        handle,
        context.create_layer(in_features=33, out_features=7),
        context.upload(x),
        context.upload(torch_layer(x)),
    )
    compare_timings(
        "new context, first call, destroy",
        lambda: (create(), forward(), library.affine_context_destroy(handle)),
        partial(torch_layer, x),
    )


def main() -> None:
    with Context("cpu", threads=torch.get_num_threads()) as context:
        time_first_call(context)
        for benchmark in time_copies, time_activations, time_loss, time_layers:
            for shape in SHAPES:
                with context.scope():
                    benchmark(context, shape)


if __name__ == "__main__":
    main()

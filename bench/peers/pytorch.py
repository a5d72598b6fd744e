#!/usr/bin/env python3
"""PyTorch as a contender of affine-bench: eager, through torch.compile ("compile") or on its quantized kernels.

bench/protocol.h describes the protocol.
"""

import json
import math
import mmap
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SOCKET_FD, TENSOR_FD = 3, 4
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64, "i32": torch.int32}
OUTPUTS = ("y", "grad_x", "grad_weight", "grad_bias")
aten = torch.ops.aten

Message = dict[str, Any]
Call = Callable[[], Any]
Product = Callable[[Tensor, Tensor], Tensor]
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

# Each may overwrite its argument.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda z: z,
    "relu": torch.relu_,
    "sigmoid": torch.sigmoid_,
    "tanh": torch.tanh_,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": partial(functional.silu, inplace=True),
}

# The operators that autograd would call, without the cost of its engine.
DERIVATIVES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda gradient, z: gradient,
    "relu": lambda gradient, z: aten.threshold_backward(gradient, z, 0),
    "sigmoid": lambda gradient, z: aten.sigmoid_backward(gradient, z.sigmoid()),
    "tanh": lambda gradient, z: aten.tanh_backward(gradient, z.tanh()),
    "gelu": aten.gelu_backward,
    "gelu_tanh": partial(aten.gelu_backward, approximate="tanh"),
    "silu": aten.silu_backward,
}


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)


def make_experts_linear(offsets: Tensor) -> Linear:
    ends = offsets[1:].clone()

    def experts_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            raise NotImplementedError("torch._grouped_mm has no bias")
        return torch._grouped_mm(x, weight.mT, ends)

    return experts_linear


def pack_int4(stored: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Product]:
    words, scales = stored["weight_packed"], stored["weight_scale"].to(x.dtype)
    group_size = 8 * words.shape[1] // scales.shape[1]
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], -1).contiguous()
    pairs = words.view(torch.uint8)
    if x.is_cuda:  # Its even columns are in the high nibbles.
        weight, multiply = torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8), torch._weight_int4pack_mm
    else:
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).int()
        weight, multiply = torch._convert_weight_to_int4pack_for_cpu(codes, 1), torch._weight_int4pack_mm_for_cpu
    return weight, lambda x, weight: multiply(x, weight, group_size, scales_and_zeros)


def pack_int8(stored: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Product]:
    scales = stored["weight_scale"].to(x.dtype).flatten()
    return stored["weight"], lambda x, weight: torch._weight_int8pack_mm(x, weight, scales)


def pack_fp8(stored: dict[str, Tensor], x: Tensor) -> tuple[Tensor, Product]:
    """x is quantized here, outside the timed call, which favors PyTorch."""
    scales = stored["weight_scale"].float().view(1, -1)
    x_scales = x.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
    x_codes = (x / x_scales).to(torch.float8_e4m3fn)
    return stored["weight"], lambda x, weight: torch._scaled_mm(x_codes, weight.T, x_scales, scales, out_dtype=x.dtype)


def load_quantized(case: Message, x: Tensor) -> tuple[Tensor, Linear]:
    """The weight in the layout of PyTorch's kernel for its type, and a replacement for F.linear that takes it."""
    packers = {"int4": pack_int4, "int8": pack_int8, "fp8": pack_fp8}
    pack = next((packers[word] for word in case["case"].split(",") if word in packers), None)
    if pack is None or x.dtype != torch.bfloat16 or (pack is pack_fp8 and not x.is_cuda):
        raise NotImplementedError("it has int4, int8 and, on a GPU, fp8 weights, with bf16 x")
    from safetensors.torch import load_file  # Only this contender needs it.

    stored = {key.rpartition(".")[2]: item.to(x.device) for key, item in load_file(case["checkpoint"]).items()}
    weight, multiply = pack(stored, x)
    return weight, lambda x, weight, bias: multiply(x, weight) if bias is None else multiply(x, weight).add_(bias)


def make_layer(case: Message, linear: Linear) -> Callable[..., Tensor]:
    """Minimal Python for the layer, so that a small one times PyTorch rather than this script."""
    activate = ACTIVATIONS[case["activation"]]

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return activate(linear(x, weight, bias))

    def gated(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        gate, up = linear(x, weight, bias).chunk(2, -1)
        return activate(gate.clone() if gate.requires_grad else gate) * up

    return gated if case["gated"] else linear if case["activation"] == "none" else plain


def make_function(case: Message, linear: Linear) -> tuple[Callable[..., Any], list[str]]:
    """What a call computes, short of training, and the names of its arguments."""
    layer, activation, count = make_layer(case, linear), case["activation"], case["layers"]

    def with_residual(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor) -> Tensor:
        return layer(x, weight, bias).add_(residual)

    def chain(x: Tensor, *parameters: Tensor) -> Tensor:
        for i in range(0, 2 * count - 2, 2):
            x = layer(x, parameters[i], parameters[i + 1])
        return functional.linear(x, parameters[-2], parameters[-1])

    def backward(x: Tensor, weight: Tensor, z: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        if case["gated"]:
            gate, up = z.chunk(2, -1)
            halves = DERIVATIVES[activation](gradient * up, gate), gradient * ACTIVATIONS[activation](gate.clone())
            gradient = torch.cat(halves, -1)
        else:
            gradient = DERIVATIVES[activation](gradient, z)
        gemm_outputs = gradient @ weight, gradient.mT @ x
        return (*gemm_outputs, gradient.sum(-2)) if "grad_bias" in case["tensors"] else gemm_outputs

    names = ["x", *(f"{kind}{i}" for i in range(count) for kind in ("weight", "bias"))]
    if "grad_y" in case["tensors"]:
        return backward, ["x", "weight0", "preactivation", "grad_y"]
    if "residual" in case["tensors"]:
        return with_residual, [*names, "residual"]
    return chain if count > 1 else layer, names


def call_interleaved(call: Call, unrelated: Tensor) -> Any:
    result = call()
    unrelated.add_(1)
    return result


class Contender:
    def __init__(self, request: Message, mode: str) -> None:
        self.cuda: bool = request["cuda"]
        self.mode = mode
        self.calls: list[Call] = []
        self.outputs: list[Any] = []
        self.graph: torch.cuda.CUDAGraph | None = None
        self.optimizer: torch.optim.Optimizer | None = None
        torch.set_num_threads(request["threads"])
        if self.cuda:
            self.stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
            torch.cuda.set_stream(self.stream)

    def make_training_step(self, network: Callable[..., Tensor], arguments: list[Any], target: Tensor) -> Call:
        parameters = [item.requires_grad_() for item in arguments[1:] if item is not None]
        optimizer = self.optimizer = torch.optim.AdamW(parameters, weight_decay=0, fused=True, capturable=self.cuda)
        classes = target.long()

        def step() -> Tensor:
            optimizer.zero_grad()
            y = network(*arguments)
            # In f32, as under autocast: an f16 loss overflows its row count at 65536 rows.
            log_probabilities = functional.log_softmax(y, -1, dtype=torch.promote_types(y.dtype, torch.float32))
            functional.nll_loss(log_probabilities, classes).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            return y.detach()

        return step

    def load(self, case: Message) -> Message:
        tensor_buffer = torch.frombuffer(mmap.mmap(TENSOR_FD, case["size"]), dtype=torch.uint8)
        shared = {
            name: tensor_buffer[item["offset"] :]
            .view(DTYPES[item["dtype"]])[: math.prod(item["shape"])]
            .view(item["shape"])
            for name, item in case["tensors"].items()
        }
        training = "target" in shared
        torch.set_grad_enabled(training)
        inputs = {name: item.cuda() if self.cuda else item for name, item in shared.items() if name not in OUTPUTS}
        linear: Linear = grouped_linear if case["groups"] > 1 else functional.linear
        if "offsets" in inputs:
            linear = make_experts_linear(inputs["offsets"])
        if self.mode == "quantized":
            inputs["weight0"], linear = load_quantized(case, inputs["x"])
        function, names = make_function(case, linear)
        if self.mode == "compile":
            torch.compiler.reset()
            function = torch.compile(function, dynamic=False)
        for _ in range(case["copies"]):
            arguments = [inputs[name].clone() if name in inputs else None for name in names]
            call = self.make_training_step(function, arguments, inputs["target"].clone()) if training else None
            self.calls.append(call or partial(function, *arguments))
        if case["interleaved"] and self.cuda:
            unrelated = torch.zeros(1024, device="cuda")
            self.calls = [partial(call_interleaved, call, unrelated) for call in self.calls]
        self.outputs = [None] * len(self.calls)

        self.calls[0]()
        results = self.calls[0]()
        outputs = (shared[name] for name in OUTPUTS if name in shared)
        for output, result in zip(outputs, results if isinstance(results, tuple) else [results], strict=True):
            output.copy_(result)
        if self.optimizer:  # See finish_load in bench/worker/library.c.
            self.optimizer.param_groups[0]["lr"] = 1e-12
        quantizes_x = self.mode == "quantized" and inputs["weight0"].dtype == torch.float8_e4m3fn
        return {"kernel": "torch.compile" if self.mode == "compile" else self.mode, "quantizes_x": quantizes_x}

    def make_calls(self, count: int) -> None:
        calls, outputs, copies = self.calls, self.outputs, len(self.calls)
        if copies == 1:
            call = calls[0]
            for _ in range(count):
                call()
            return
        for i in range(count):  # Keeping the outputs rotates their buffers too.
            outputs[i % copies] = calls[i % copies]()

    def time(self, request: Message) -> Message:
        count, mode = request["calls"], request["mode"]
        run: Call = partial(self.make_calls, count)
        if mode == "graph":
            if self.graph is None:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    run()
            run = self.graph.replay
        run()
        seconds = self.time_on_device(run) if self.cuda and mode != "host" else self.time_on_host(run)
        return {"seconds": seconds / count}

    def time_on_host(self, run: Call) -> float:
        self.synchronize()
        start = time.perf_counter()
        run()
        seconds = time.perf_counter() - start
        self.synchronize()
        return seconds

    def time_on_device(self, run: Call) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        start.record()
        run()
        stop.record()
        self.synchronize()
        return float(start.elapsed_time(stop)) / 1000

    def synchronize(self) -> None:
        if self.cuda:
            torch.cuda.synchronize()

    def unload(self, request: Message) -> Message:
        self.calls, self.outputs, self.graph, self.optimizer = [], [], None, None
        if self.cuda:
            torch.cuda.empty_cache()
        return {}


def main() -> None:
    if sys.argv[1:] not in ([], ["compile"], ["quantized"]):
        sys.exit('The contenders are "pytorch", "pytorch:compile" and "pytorch:quantized".')
    with socket.socket(fileno=SOCKET_FD) as channel:
        for line in channel.makefile():
            ((verb, request),) = json.loads(line).items()
            try:
                if verb == "open":
                    contender = Contender(request, sys.argv[1] if len(sys.argv) > 1 else "eager")
                    reply = {"version": f"PyTorch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}"}
                else:
                    reply = getattr(contender, verb)(request)
            except NotImplementedError as error:
                reply = {"skipped": str(error)[:500]}
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {error}"[:500]}
            channel.sendall(json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()

"""The reference implementation of the fused operation, in PyTorch."""

import torch
from binding import ACTIVATIONS
from torch.nn.functional import linear


def make_uniform(*shape: int, dtype: torch.dtype = torch.float32, bound: float = 2.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float64).uniform_(-bound, bound).to(dtype)


def to_f64(values: torch.Tensor | None) -> torch.Tensor | None:
    """Expected values come from f64, since PyTorch rounds 16-bit dtypes after every operator and affine rounds once."""
    return None if values is None else values.double()


def activate(z: torch.Tensor, activation: str, gated: bool) -> torch.Tensor:
    if not gated:
        return ACTIVATIONS[activation](z)
    gate, up = z.chunk(2, dim=-1)
    return ACTIVATIONS[activation](gate) * up


def compute_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.dim() == 2:
        return linear(x, weight, bias)
    return torch.stack([linear(x[i], weight[i], None if bias is None else bias[i]) for i in range(len(weight))])

"""`x @ weight.T + bias`, through whichever of PyTorch's libraries is faster on this processor.

On AMD's processors its default, MKL, is a tenth slower than oneDNN on many rows, and half as fast on a few.
The choice follows the vendor and no timing, so that a resumed run rounds as the first part did.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# oneDNN takes some 50 microseconds for a call and 2 ms for a new shape, which a small matrix never repays.
_LEAST_WEIGHTS = 1 << 17


@cache
def prefers_onednn() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as file:
            is_amd = "AuthenticAMD" in file.read(1024)
    except OSError:
        return False
    return is_amd and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def is_plain_cpu(x: Tensor) -> bool:
    """Whether `x` is eager fp32 on the CPU, where memory traffic and the choice of library are ours to mind."""
    if torch.compiler.is_compiling() or x.device.type != "cpu":
        return False
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDnnForward(torch.autograd.Function):
    """A trained weight's backward pass stays with MKL, since oneDNN would first copy its transposed operands."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        x_grad = (grad @ weight if needs[1] else linear(grad, weight.T)) if needs[0] else None
        return x_grad, grad.T @ x if needs[1] else None, grad.sum(0) if needs[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (is_plain_cpu(x) and x.dim() == 2 and len(x) and weight.numel() >= _LEAST_WEIGHTS and prefers_onednn()):
        return functional.linear(x, weight, bias)
    return _OneDnnForward.apply(x, weight, bias) if torch.is_grad_enabled() else _onednn(x, weight, bias)

"""`x @ weight.T + bias`, through whichever of PyTorch's libraries is faster on this processor.

On AMD's processors its default, MKL, is a tenth slower than oneDNN on many rows, and half as fast on a few.
On Zen 5, whose wide vectors it leaves unused, it is half as fast on any.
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
def _processor() -> set[str]:
    """The words that describe the first core."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            return set(file.read(4096).split())
    except OSError:
        return set()


@cache
def prefers_onednn() -> bool:
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return has_onednn and "AuthenticAMD" in _processor()


def has_quick_bf16() -> bool:
    """Whether the processor multiplies in bf16 itself, as AMD's do from Zen 4 and Intel's from Sapphire Rapids."""
    return torch.backends.mkldnn.is_available() and "avx512_bf16" in _processor()


def is_plain_cpu(x: Tensor) -> bool:
    """Whether `x` is eager fp32 on the CPU, where memory traffic and the choice of library are ours to mind."""
    if torch.compiler.is_compiling() or x.device.type != "cpu":
        return False
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


class _OneDnnForward(torch.autograd.Function):
    """oneDNN first copies the transposed operands of a trained weight's backward pass. That pays from Zen 5 on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight), needs = grads, ctx.saved_tensors, ctx.needs_input_grad
        is_zen5 = "avx512_vp2intersect" in _processor()
        product = functional.linear if needs[1] and not is_zen5 else linear
        x_grad = product(grad, weight.T) if needs[0] else None
        return x_grad, product(grad.T, x.T) if needs[1] else None, grad.sum(0) if needs[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (is_plain_cpu(x) and x.dim() == 2 and len(x) and weight.numel() >= _LEAST_WEIGHTS and prefers_onednn()):
        return functional.linear(x, weight, bias)
    return _OneDnnForward.apply(x, weight, bias) if torch.is_grad_enabled() else _onednn(x, weight, bias)

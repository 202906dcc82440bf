"""Muon: momentum whose update is orthogonalised before it is applied.

torch has one, but it always works in bf16, which most CPUs emulate at a fortieth of the speed.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# A quintic that drives every singular value towards 1 in few steps, at the price of not converging exactly.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_MOMENTUM = 0.95


def _factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz on [count, short side, long side]."""
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
        for _ in range(_ITERATIONS):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR)
        return x.to(matrices.dtype)
    if x.shape[2] < 2 * x.shape[1]:
        for _ in range(_ITERATIONS):
            x = _factor(x @ x.mT) @ x
        return x
    # Each step multiplies x by a polynomial in its small Gram matrix, so a wide x need be touched only at
    # the ends. The product of factors magnifies rounding errors, which rules this out for bf16.
    for iterations in (2, _ITERATIONS - 2):
        gram = x @ x.mT
        product = factor = _factor(gram)
        for _ in range(iterations - 1):
            gram = factor @ gram @ factor
            factor = _factor(gram)
            product = factor @ product
        x = product @ x
    return x


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's, so that one learning rate serves both."""

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float):
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    def _direction(self, matrix: Tensor) -> Tensor:
        assert matrix.grad is not None
        state = self.state[matrix]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(matrix)
        state["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
        nesterov = matrix.grad.lerp(state["momentum"], _MOMENTUM)
        return nesterov.T if len(matrix) > matrix.shape[1] else nesterov

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[tuple(sorted(matrix.shape))].append(matrix)
            for (_, long_side), matrices in by_shape.items():
                updates = orthogonalise(torch.stack([self._direction(matrix) for matrix in matrices]))
                for matrix, update in zip(matrices, updates, strict=True):
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    update = update.T if len(matrix) > matrix.shape[1] else update
                    matrix.add_(update, alpha=-group["lr"] * 0.2 * long_side**0.5)

"""Muon: momentum whose update is orthogonalised before it is applied.

torch has one, but it always works in bf16, which most CPUs emulate at a fortieth of the speed.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lmcli.kernels.linear import has_quick_bf16
from lmcli.training.parallel.weights import Weights

# A quintic that drives every singular value towards 1 in few steps, at the price of not converging exactly.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5


def _factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor


def multiplies_in_bf16(device: torch.device, compute_dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and compute_dtype == torch.bfloat16 and has_quick_bf16()


def orthogonalise(matrices: Tensor, in_bf16: bool = False) -> Tensor:
    """Newton-Schulz on [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT.contiguous(), in_bf16).mT
    x = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    if in_bf16:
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

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        weights: Weights,
        in_bf16: bool = False,
        momentum: float = 0.95,
    ):
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._momentum = momentum
        self._orthogonalised = partial(weights.map_matrices, partial(orthogonalise, in_bf16=in_bf16))

    def _direction(self, matrix: Tensor) -> Tensor:
        assert matrix.grad is not None
        state = self.state[matrix]
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(matrix)
        state["momentum"].lerp_(matrix.grad, 1 - self._momentum)
        return matrix.grad.lerp(state["momentum"], self._momentum)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[matrix.shape].append(matrix)
            for shape, matrices in by_shape.items():
                updates = self._orthogonalised(list(map(self._direction, matrices)))
                for matrix, update in zip(matrices, updates, strict=True):
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    matrix.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)

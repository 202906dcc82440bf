"""Attention with dropout on the CPU, where PyTorch has no fused kernel for it and a slow generator."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.dropout import keep_mask

# Up to this many scores fit the processor's cache, and one pass over them beats a loop.
_SMALL = 1 << 18


def attend_with_dropout(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, rate: float, seeds: np.random.Generator
) -> Tensor:
    """Blocks are [sequences, heads, length, size], and `bias` broadcasts to the scores."""
    shape = (*q.shape[:3], k.shape[2])
    with torch.autocast("cpu", enabled=False):
        blocks = [block.float() for block in (q, k, v)]
        if np.prod(shape) <= _SMALL:
            scores = (blocks[0] * scale) @ blocks[1].mT
            weights = (scores if bias is None else scores.add_(bias)).softmax(-1)
            return ((weights * _draw(shape, rate, seeds)) @ blocks[2]).to(q.dtype)
        blocks.append((torch.zeros(()) if bias is None else bias.float()).expand(shape))
        axis = 0 if shape[0] < shape[1] else 1  # the shorter loop
        out = _BySlices.apply(*(block.transpose(0, axis) for block in blocks), scale, rate, seeds)
        return out.transpose(0, axis).to(q.dtype)


def _draw(shape: tuple[int, ...], rate: float, seeds: np.random.Generator) -> Tensor:
    return keep_mask(shape, rate, int(seeds.integers(1 << 62)))


class _BySlices(torch.autograd.Function):
    """One head or sequence at a time: its scores stay in cache, and `bmm` reads it in place."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, rate: float, seeds: np.random.Generator
    ) -> Tensor:
        out, saved = q.new_empty(q.shape), []
        for at in range(len(q)):
            weights = torch.baddbmm(bias[at], q[at], k[at].mT, alpha=scale).softmax(-1)
            kept = _draw(weights.shape, rate, seeds).mul_(weights)
            torch.bmm(kept, v[at], out=out[at])
            saved += [weights, kept]
        ctx.save_for_backward(q, k, v, *saved)
        ctx.scale = scale
        return out

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *saved = ctx.saved_tensors
        q_grad, k_grad, v_grad = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        bias_grad = q.new_empty((*q.shape[:3], k.shape[2])) if ctx.needs_input_grad[3] else None
        scale = ctx.scale
        with torch.autocast("cpu", enabled=False):
            for at, (weights, kept) in enumerate(zip(saved[::2], saved[1::2], strict=True)):
                torch.bmm(kept.mT, out_grad[at], out=v_grad[at])
                place = None if bias_grad is None else bias_grad[at]
                score_grads = torch.bmm(out_grad[at], v[at].mT, out=place).mul_(kept)
                score_grads.addcmul_(weights, score_grads.sum(-1, keepdim=True), value=-1)
                q_grad[at].baddbmm_(score_grads, k[at], beta=0, alpha=scale)
                k_grad[at].baddbmm_(score_grads.mT, q[at], beta=0, alpha=scale)
        return q_grad, k_grad, v_grad, bias_grad, None, None, None

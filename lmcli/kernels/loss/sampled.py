"""Sampled softmax: in training, each target competes with some candidates, not the whole vocabulary.

Every token is drawn with a known chance. Once the logs of those chances are taken off the logits, the model that
best tells the target from the candidates is the one that the whole softmax would give: exactly if tokens are drawn
independently, and nearly if their number is fixed, as here.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lmcli.kernels.linear import linear
from lmcli.kernels.transfer import to_device

_FLATTENING = 0.75  # of the counts, so that rare tokens too are pushed down now and then


class Candidates(NamedTuple):
    ids: np.ndarray  # increasing
    log_chances: np.ndarray  # [vocabulary], of being drawn


class CandidateSampler:
    """Draws `size` different tokens, and always the commonest. A fixed number spares oneDNN new shapes."""

    def __init__(self, counts: np.ndarray, size: int):
        weights = (counts + 1.0) ** _FLATTENING
        falling = np.sort(weights)[::-1]
        # If the first n are certain, the others share what is left of `size`.
        scales = (size - np.arange(size)) / falling[::-1].cumsum()[::-1][:size]
        chances = np.minimum(1, weights * scales[np.argmax(scales * falling[:size] <= 1)])
        self._size, self._starts, self._log_chances = size, chances.cumsum() - chances, np.log(chances).astype("f4")

    def draw(self, random: np.random.Generator) -> Candidates:
        """With the chances laid end to end, those that points one apart fall into."""
        points = random.random() + np.arange(self._size)
        return Candidates(np.unique(self._starts.searchsorted(points, "right") - 1), self._log_chances)


class _LogSumOfOthers(torch.autograd.Function):
    """Each row's logsumexp of `hidden @ weight.T + bias`, without the cells `own`, in a third of autograd's passes."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, own: tuple[Tensor, Tensor]) -> Tensor:
        logits = linear(hidden, weight, bias)
        logits[own] = -torch.inf
        peak = logits.amax(dim=1, keepdim=True)
        total = logits.sub_(peak).exp_().sum(dim=1, keepdim=True).float()
        ctx.save_for_backward(hidden, weight, logits, total)
        return (total.log() + peak)[:, 0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, odds, total = ctx.saved_tensors
        scale = grads[0][:, None] / total
        weight_grad, bias_grad = odds.T @ (hidden * scale).to(odds.dtype), scale.T.to(odds.dtype) @ odds
        return (odds @ weight.to(odds.dtype)) * scale, weight_grad, bias_grad[0], None


def sampled_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, candidates: Candidates
) -> Tensor:
    """Summed over the rows. Its value estimates the whole softmax's loss, so that it can be read as one."""
    drawn, log_chances = (to_device(array, hidden.device) for array in candidates)
    ids, sizes = torch.cat([drawn, targets]), [len(drawn), len(targets)]
    offsets = -log_chances[ids] if bias is None else bias.index_select(0, ids) - log_chances[ids]
    drawn_vectors, own_vectors = weight.index_select(0, ids).split(sizes)
    drawn_offsets, own_offsets = offsets.split(sizes)
    columns = torch.searchsorted(drawn, targets).clamp(max=len(drawn) - 1)
    (rows,) = torch.where(drawn[columns] == targets)
    others = _LogSumOfOthers.apply(hidden, drawn_vectors, drawn_offsets, (rows, columns[rows]))
    gaps = others - (hidden * own_vectors).sum(dim=1) - own_offsets
    loss = functional.softplus(gaps).sum()
    return loss + (functional.softplus(gaps - log_chances[targets]).sum() - loss).detach()

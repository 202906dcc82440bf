"""The CPU's cross-entropy: logits in tiles that stay in the cache, with many rows for each pass over the weights."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from lmcli.kernels.linear import linear

_TILE_COLUMNS = 2048
_MOST_ROWS = 1024
_MOST_LOGITS = 1 << 26  # alive at once


class Tile(NamedTuple):
    columns: slice
    weights: Tensor  # [rows, columns] exp(logit - peak)
    peak: Tensor  # [rows, 1]
    log_sum: Tensor  # [rows, 1] of exp(logit) over these columns


def _even_slices(count: int, most: int) -> list[slice]:
    size = -(-count // -(-count // most)) if count else 1
    return [slice(start, start + size) for start in range(0, count, size)]


def _row_chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    return _even_slices(len(hidden), max(1, min(_MOST_ROWS, _MOST_LOGITS // len(weight))))


def _tiles(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, picked: Tensor) -> Iterator[Tile]:
    """Also copies each row's target logit into `picked` [rows, 1]."""
    for columns in _even_slices(len(weight), _TILE_COLUMNS):
        logits = linear(hidden, weight[columns], None if bias is None else bias[columns])
        places = targets[:, None] - columns.start
        inside = places.clamp(0, logits.shape[1] - 1)
        torch.where(places == inside, logits.gather(1, inside), picked, out=picked)
        peak = logits.amax(dim=1, keepdim=True)
        yield Tile(columns, logits.sub_(peak).exp_(), peak, logits.sum(dim=1, keepdim=True).log_().add_(peak))


def loss_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, frozen: bool = False
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients for `hidden`, `weight` and `bias`. That of a `frozen` weight is empty."""
    loss, hidden_grad = weight.new_zeros(()), -weight[targets]
    weight_grad = weight.new_empty(0) if frozen else torch.zeros_like(weight).index_add_(0, targets, hidden, alpha=-1)
    bias_grad = -torch.bincount(targets, minlength=len(weight)).to(weight.dtype)
    for rows in _row_chunks(hidden, weight):
        chunk = hidden[rows]
        picked = chunk.new_zeros(len(chunk), 1)
        tiles = list(_tiles(chunk, weight, bias, targets[rows], picked))
        log_sum = torch.cat([tile.log_sum for tile in tiles], dim=1).logsumexp(dim=1, keepdim=True)
        loss += (log_sum - picked).sum()
        while tiles:
            tile = tiles.pop()
            # Probabilities are the tile times this; scaling the narrow operand instead saves a pass over the tile.
            scale = (tile.peak - log_sum).exp_()
            if frozen:
                hidden_grad[rows].addcmul_(linear(tile.weights, weight[tile.columns].T), scale)
            else:
                hidden_grad[rows].addcmul_(tile.weights @ weight[tile.columns], scale)
                weight_grad[tile.columns].addmm_(tile.weights.T, chunk * scale)
            if bias is not None:
                bias_grad[None, tile.columns].addmm_(scale.T, tile.weights)
    return loss, hidden_grad, weight_grad, bias_grad

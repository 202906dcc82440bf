"""Attention written out in float64: what every back end is checked against."""

import math

import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    keep: Tensor | None = None,
    *,
    scale: float | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """`visible` is [queries, keys]. `added` to the scores and `keep` on the weights are [heads, queries, keys]."""
    group = q.shape[1] // k.shape[1]
    q, k, v = q.double(), k.double().repeat_interleave(group, 1), v.double().repeat_interleave(group, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (1 / math.sqrt(q.shape[2]) if scale is None else scale)
    if added is not None:
        scores = scores + added
    weights = scores.masked_fill(~visible, -math.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights if keep is None else weights * keep, v)


def reference_bias(bias: PositionBias, distances: Tensor) -> Tensor:
    """[heads, queries, keys], for `distances` [queries, keys]: a key's position less the query's."""

    def looked_up(table: Tensor) -> Tensor:
        reach = table.shape[-1] // 2
        return table[..., distances.clamp(-reach, reach) + reach]

    added = torch.zeros((), dtype=torch.float64)
    if bias.by_distance is not None:
        added = added + looked_up(bias.by_distance)
    queries, keys = torch.arange(distances.shape[0])[:, None], torch.arange(distances.shape[1])
    for term, rows in ((bias.by_query, queries), (bias.by_key, keys)):
        if term is not None and bias.columns is not None:
            added = added + term.transpose(0, 1)[:, rows, looked_up(bias.columns)]
    return added

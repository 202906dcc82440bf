"""Attention through PyTorch's `scaled_dot_product_attention`, a call for each group of sequences."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lmcli.kernels.dropout import keep_mask
from lmcli.kernels.grouping import ACCELERATOR_COSTS, CPU_COSTS, group_packed, group_slots
from lmcli.kernels.rows import PackedRows, SlotRows, padded_rows
from lmcli.kernels.spans import Spans
from lmcli.kernels.transfer import to_device


class SdpaPlan:
    def __init__(self, spans: Spans, device: torch.device):
        if spans.query_count == 0:
            return
        costs = CPU_COSTS if device.type == "cpu" else ACCELERATOR_COSTS
        self.keys: PackedRows | SlotRows
        if spans.cached:
            groups = group_slots(spans, costs)
            self.keys = SlotRows(spans.sequence_starts, spans.sequence_lengths, groups)
        else:
            groups, _ = group_packed(spans, costs)
            self.keys = PackedRows(spans.sequence_starts, spans.sequence_lengths, groups, device)
        self.queries = PackedRows(spans.query_offsets[:-1], np.diff(spans.query_offsets), groups, device)
        self.masks = [_Mask(spans, group, device) for group in groups]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout: float, seed: Tensor | None) -> Tensor:
        calls = list(
            zip(self.queries.blocks(q), self.keys.blocks(k), self.keys.blocks(v), self.masks, strict=True)
        )
        if dropout and seed is not None and q.device.type == "cpu":
            shapes = [(*queries.shape[:3], keys.shape[2]) for queries, keys, _, _ in calls]
            sizes = [math.prod(shape) for shape in shapes]
            keeps = keep_mask((sum(sizes),), dropout, int(seed)).split(sizes)
            blocks = [
                _with_keep_mask(*call, keep.view(shape))
                for call, keep, shape in zip(calls, keeps, shapes, strict=True)
            ]
        else:
            blocks = [_fused(*call, dropout) for call in calls]
        return self.queries.stream(blocks)


class _Mask:
    """What a group's queries may not see, in the cheapest form that SDPA takes."""

    def __init__(self, spans: Spans, group: np.ndarray, device: torch.device):
        self.causal = False
        self._hidden: Tensor | None = None
        self._biases: dict[torch.dtype, Tensor] = {}
        query_lengths, key_lengths = np.diff(spans.query_offsets)[group], spans.sequence_lengths[group]
        if not query_lengths.any():
            return
        longest = int(key_lengths.max())
        windowed = spans.window is not None and spans.window < longest - 1
        if spans.causal and not windowed and (query_lengths == key_lengths).all():
            self.causal = True  # padding comes last, so no real query sees it
            return

        rows = padded_rows(spans.query_offsets[group], query_lengths)
        bounds = np.stack([spans.key_starts[rows], spans.key_ends[rows]]) - spans.sequence_starts[group, None]
        # A sequence with no queries is all padding, and must still see a key to stay finite.
        bounds[:, query_lengths == 0] = np.array([0, longest])[:, None, None]
        if (bounds[0] == 0).all() and (bounds[1] == longest).all():
            return
        if (bounds == bounds[:, :1]).all():
            bounds = bounds[:, :1]
        if (bounds == bounds[:, :, :1]).all():
            bounds = bounds[:, :, :1]
        starts, ends = to_device(bounds, device)[:, :, None, :, None]
        keys = torch.arange(longest, device=device)
        self._hidden = (keys < starts) | (keys >= ends)  # [sequences or 1, 1, queries or 1, keys]

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        """Kept, since SDPA would turn a boolean mask into this in every layer."""
        if self._hidden is not None and dtype not in self._biases:
            self._biases[dtype] = torch.zeros_like(self._hidden, dtype=dtype).masked_fill_(
                self._hidden, -math.inf
            )
        return self._biases.get(dtype)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: _Mask, dropout: float) -> Tensor:
    if q.shape[2] == 0:
        return q
    if q.device.type != "cpu":
        # The CUDA kernel that takes a mask does not take grouped heads.
        k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    return F.scaled_dot_product_attention(
        q, k, v, mask.bias(q.dtype), dropout, is_causal=mask.causal, enable_gqa=q.shape[1] != k.shape[1]
    )


def _with_keep_mask(q: Tensor, k: Tensor, v: Tensor, mask: _Mask, keep: Tensor) -> Tensor:
    """The CPU has no fused kernel with dropout, and PyTorch's generator there is slow."""
    k, v = _repeat_heads(k, q.shape[1]), _repeat_heads(v, q.shape[1])
    scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
    bias = mask.bias(scores.dtype)
    if mask.causal:
        bias = scores.new_full(scores.shape[2:], -math.inf).triu_(1)
    if bias is not None:
        scores += bias
    return (scores.softmax(-1) * keep).to(v.dtype) @ v


def _repeat_heads(block: Tensor, heads: int) -> Tensor:
    if block.shape[1] == heads:
        return block
    return block.unsqueeze(2).expand(-1, -1, heads // block.shape[1], -1, -1).flatten(1, 2)

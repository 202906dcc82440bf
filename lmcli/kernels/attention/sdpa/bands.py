"""A group's mask, cut into bands of query rows so that SDPA skips the keys a band cannot see."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.attention.bias import PositionBias, distance_index
from lmcli.kernels.attention.sdpa.rows import padded_rows
from lmcli.kernels.attention.spans import Spans
from lmcli.kernels.transfer import to_device


class Band:
    """Consecutive query rows of a group, the run of keys they see, and their mask in the cheapest form SDPA takes."""

    def __init__(
        self,
        spans: Spans,
        group: np.ndarray,
        rows: slice,
        keys: slice,
        *,
        causal: bool = False,
        hidden: Tensor | None = None,
    ):
        self.height = rows.stop - rows.start
        self.keys = keys
        self.causal = causal
        self._spans, self._group, self._rows = spans, group, rows
        self._hidden = hidden  # [sequences or 1, 1, queries or 1, keys]
        self._masks: dict[torch.dtype, Tensor] = {}
        self._distances: Tensor | None = None
        self._spread: tuple[tuple[PositionBias, torch.dtype, bool], Tensor] | None = None

    def mask(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """To add to the scores. Kept, since SDPA would turn a boolean mask into this in every layer."""
        if dtype not in self._masks:
            if self.causal:
                self._masks[dtype] = torch.full((self.height,) * 2, -math.inf, dtype=dtype, device=device).triu_(1)
            elif self._hidden is not None:
                self._masks[dtype] = torch.zeros_like(self._hidden, dtype=dtype).masked_fill_(self._hidden, -math.inf)
        return self._masks.get(dtype)

    def distances(self, device: torch.device) -> Tensor:
        """[sequences or 1, queries, keys]: a key's position less the query's."""
        if self._distances is None:
            spans, group = self._spans, self._group
            own_keys, query_lengths = spans.require_positions(), np.diff(spans.query_offsets)[group]
            if (query_lengths == spans.sequence_lengths[group]).all():
                positions = np.arange(self._rows.start, self._rows.stop)[None]
            else:
                rows = padded_rows(spans.query_offsets[group], query_lengths)[:, self._rows]
                positions = own_keys[rows] - spans.sequence_starts[group, None]
                if (positions == positions[:1]).all():
                    positions = positions[:1]
            keys = torch.arange(self.keys.start, self.keys.stop, device=device)
            self._distances = keys - to_device(positions, device)[:, :, None]
        return self._distances

    def biased_mask(self, bias: PositionBias | None, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """The mask plus `by_distance`, made once for all the layers of a pass."""
        if bias is None or bias.by_distance is None:
            return self.mask(dtype, device)
        purpose = bias, dtype, torch.is_grad_enabled()
        if self._spread is None or self._spread[0] != purpose:
            index = distance_index(self.distances(device), bias.by_distance)
            self._spread = purpose, _Spread.apply(bias.by_distance, index, self.mask(dtype, device), dtype)
        return self._spread[1]


class _Spread(torch.autograd.Function):
    """table[:, index] + mask, as [sequences or 1, heads, queries, keys].

    It saves no tensor with autograd. A checkpointed layer must save the same ones when it is run again,
    and by then this result is there already.
    """

    @staticmethod
    def forward(ctx: Any, table: Tensor, index: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Tensor:
        sequences, queries, _ = index.shape
        rows = table.to(dtype).contiguous()[None, :, None].expand(sequences, -1, queries, -1)
        ctx.index, ctx.width = index[:, None].expand(-1, len(table), -1, -1), table.shape[1]
        spread = rows.gather(3, ctx.index)
        return spread if mask is None else spread + mask

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.float().sum_to_size(ctx.index.shape)
        by_row = grad.new_zeros((*grad.shape[:3], ctx.width)).scatter_add_(3, ctx.index, grad)
        return by_row.sum((0, 2)), None, None, None


def cut_bands(spans: Spans, group: np.ndarray, device: torch.device) -> list[Band]:
    query_lengths = spans.query_offsets[group + 1] - spans.query_offsets[group]
    key_lengths = spans.sequence_lengths[group]
    row_count, longest = int(query_lengths.max()), int(key_lengths.max())
    every_row, every_key = slice(0, row_count), slice(0, longest)
    windowed = spans.window is not None and spans.window < longest - 1
    if row_count == 0 or longest == 1 or not (windowed or spans.causal or key_lengths.min() < longest):
        return [Band(spans, group, every_row, every_key)]

    on_cpu = device.type == "cpu"
    height = 128 if on_cpu else 2048
    if spans.causal and (query_lengths == key_lengths).all():
        # The CPU's causal kernel skips keys only in blocks of 512, so bands beat it at middling lengths.
        if not windowed and not (on_cpu and 2 * height <= longest <= 1024):
            return [Band(spans, group, every_row, every_key, causal=True)]
        # Padding comes last and no real query sees it, so the longest sequence's mask serves all.
        group, query_lengths = group[[key_lengths.argmax()]], np.array([longest])

    rows = padded_rows(spans.query_offsets[group], query_lengths)
    bounds = np.stack([spans.key_starts[rows], spans.key_ends[rows]]) - spans.sequence_starts[group, None]
    # A sequence with no queries is all padding, and must still see a key to stay finite.
    bounds[:, query_lengths == 0] = np.array([0, longest])[:, None, None]
    parts = [bounds[:, :, first : first + height] for first in range(0, row_count, height)]
    area = sum(part.shape[2] * (part[1].max() - part[0].min()) for part in parts)
    if area > 0.8 * row_count * longest:
        parts = [bounds]
    return [_band(spans, group, number * height, part, device) for number, part in enumerate(parts)]


def _band(spans: Spans, group: np.ndarray, first_row: int, bounds: np.ndarray, device: torch.device) -> Band:
    """`bounds` is [2, sequences, queries]: where each row's keys start and end."""
    rows = slice(first_row, first_row + bounds.shape[2])
    first, end = int(bounds[0].min()), int(bounds[1].max())
    if (bounds == bounds[:, :1]).all():
        bounds = bounds[:, :1]
    if (bounds == bounds[:, :, :1]).all():
        bounds = bounds[:, :, :1]
    if bounds.size == 2:
        return Band(spans, group, rows, slice(first, end))
    starts, ends = to_device(bounds, device)[:, :, None, :, None]
    keys = torch.arange(first, end, device=device)
    return Band(spans, group, rows, slice(first, end), hidden=(keys < starts) | (keys >= ends))

"""Attention through PyTorch's `scaled_dot_product_attention`, a call for each group of sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from lmcli.kernels.attention.bias import PositionBias, add_disentangled
from lmcli.kernels.attention.sdpa.bands import Band, cut_bands
from lmcli.kernels.attention.sdpa.cpu_dropout import attend_with_dropout
from lmcli.kernels.attention.sdpa.grouping import ACCELERATOR_COSTS, CPU_COSTS, FREE_CALLS, group_packed, group_slots
from lmcli.kernels.attention.sdpa.rows import PackedRows, SlotRows, key_runs
from lmcli.kernels.attention.spans import Spans

# Not cuDNN: it builds a graph for each new shape, and here nearly every batch has new shapes.
CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_PLAIN_KEYS = 512  # plain products keep every score for the backward pass


class SdpaPlan:
    def __init__(self, spans: Spans, device: torch.device, may_pad: bool = True):
        """Padding changes a result's last bits. Without it, a sequence's do not depend on its batch."""
        if spans.query_count == 0:
            return  # `attention` answers without a plan
        costs = (CPU_COSTS if device.type == "cpu" else ACCELERATOR_COSTS) if may_pad else FREE_CALLS
        self.keys: PackedRows | SlotRows
        if spans.cached:
            groups = group_slots(spans, costs)
            self.keys = SlotRows(spans.sequence_starts, spans.sequence_lengths, groups)
        else:
            groups = group_packed(spans, costs)
            self.keys = PackedRows(spans.sequence_starts, spans.sequence_lengths, groups, device)
        if isinstance(self.keys, PackedRows) and spans.queries_are_keys:
            self.queries = self.keys
        else:
            self.queries = PackedRows(spans.query_offsets[:-1], np.diff(spans.query_offsets), groups, device)
        self.bands = [cut_bands(spans, group, device) for group in groups]

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        seed: Tensor | None,
        scale: float,
        bias: PositionBias | None,
    ) -> Tensor:
        seeds = None
        if dropout and seed is not None and q.device.type == "cpu":
            seeds = np.random.default_rng(int(seed) % 2**64)
        call = _Call(dropout, seeds, scale, bias)
        by_query, by_key = (None, None) if bias is None else (bias.by_query, bias.by_key)
        absent = [None] * len(self.bands)
        groups = zip(
            self.queries.blocks(q),
            self.keys.blocks(k),
            self.keys.blocks(v),
            absent if by_query is None else self.queries.blocks(by_query),
            absent if by_key is None else self.keys.blocks(by_key),
            self.bands,
            strict=True,
        )
        return self.queries.stream([_attend_group(call, *group) for group in groups])


class _Call(NamedTuple):
    dropout: float
    seeds: np.random.Generator | None  # on a CPU, with dropout
    scale: float
    bias: PositionBias | None


def _attend_group(
    call: _Call, q: Tensor, k: Tensor, v: Tensor, by_query: Tensor | None, by_key: Tensor | None, bands: list[Band]
) -> Tensor:
    runs, absent = [band.keys for band in bands], [None] * len(bands)

    def row_runs(block: Tensor) -> Sequence[Tensor]:
        return block.split([band.height for band in bands], 2) if len(bands) > 1 else (block,)

    pieces = zip(
        row_runs(q),
        key_runs(k, runs),
        key_runs(v, runs),
        absent if by_query is None else row_runs(by_query),
        absent if by_key is None else key_runs(by_key, runs),
        bands,
        strict=True,
    )
    parts = [_attend_band(call, *piece) for piece in pieces]
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)  # in the stream's order


def _attend_band(
    call: _Call, q: Tensor, k: Tensor, v: Tensor, by_query: Tensor | None, by_key: Tensor | None, band: Band
) -> Tensor:
    if band.height == 0:
        return q
    bias = call.bias
    if band.causal and bias is None and call.seeds is None:
        return _attend(q, k, v, None, call, causal=True)
    dtype = q.dtype if call.seeds is None else torch.float32
    mask = band.biased_mask(bias, dtype, q.device)
    if bias is not None and bias.columns is not None:
        mask = add_disentangled(mask, band.distances(q.device), by_query, by_key, bias.columns)
        mask = None if mask is None else mask.to(dtype)
    if q.shape[1] == k.shape[1] or band.height > 1:
        return _attend(q, k, v, mask, call)

    # A decoding step. Query heads that share a key head go as rows of that head, so the cache is not copied.
    def as_rows(block: Tensor) -> Tensor:
        return block if block.shape[1] == 1 else block[:, :, 0].unflatten(1, (k.shape[1], -1))

    return _attend(as_rows(q), k, v, None if mask is None else as_rows(mask), call).flatten(1, 2)[:, :, None]


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, call: _Call, causal: bool = False) -> Tensor:
    heads = q.shape[1]
    if q.device.type == "cpu" and call.seeds is None:
        if q.dtype == torch.bfloat16 and q.requires_grad and k.shape[2] <= _MOST_PLAIN_KEYS:
            return _attend_plainly(q, _repeat_heads(k, heads), _repeat_heads(v, heads), mask, call.scale, causal)
        grouped = heads != k.shape[1]
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=call.scale, enable_gqa=grouped)

    # The CUDA kernel that takes a mask does not take grouped heads.
    k, v = _repeat_heads(k, heads), _repeat_heads(v, heads)
    if call.seeds is not None:
        return attend_with_dropout(q, k, v, mask, call.scale, call.dropout, call.seeds)
    with sdpa_kernel(CUDA_KERNELS):
        return scaled_dot_product_attention(q, k, v, mask, call.dropout, is_causal=causal, scale=call.scale)


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """Training in bf16 on a CPU, torch's fused kernel takes two or three times as long as these products."""
    scores = (q * scale) @ k.mT
    if causal:
        mask = scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return (scores if mask is None else scores.add_(mask)).softmax(-1) @ v


def _repeat_heads(block: Tensor, heads: int) -> Tensor:
    if block.shape[1] == heads:
        return block
    # A real copy: given heads of stride 0 and a mask, CUDA's memory-efficient kernel can read the wrong mask row.
    return block.repeat_interleave(heads // block.shape[1], dim=1)

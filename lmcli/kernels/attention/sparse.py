"""A CPU's decoding step as two sparse products, which read each query's own keys in the cache and no padding.

SDPA pays for a small matrix product for every sequence and head, and takes over twice as long on short texts.
"""

import warnings
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from lmcli.kernels.attention.bias import PositionBias, distance_index
from lmcli.kernels.attention.sdpa.plan import SdpaPlan
from lmcli.kernels.attention.spans import Spans

_MOST_PAIRS = 256  # of a query and a key, in one sequence. Beyond that, SDPA's blocks win
with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta, once in a process
    torch.sparse_csr_tensor(torch.tensor([0, 1]), torch.tensor([0]), torch.ones(1), (1, 1), check_invariants=False)


def small_sequences(spans: Spans) -> np.ndarray:
    """Which ones suit it. Each decides for itself, so that no result depends on the batch."""
    queries = np.diff(spans.query_offsets)
    return (queries > 0) & (queries * spans.sequence_lengths <= _MOST_PAIRS) & spans.cached


def _only(spans: Spans, sequences: np.ndarray) -> tuple[Spans, Tensor]:
    """With the queries of those sequences alone, and which rows they are."""
    counts = np.diff(spans.query_offsets)
    rows = np.flatnonzero(np.repeat(sequences, counts))
    kept = replace(
        spans,
        query_offsets=np.append(0, np.cumsum(counts * sequences)),
        key_starts=spans.key_starts[rows],
        key_ends=spans.key_ends[rows],
        own_keys=None if spans.own_keys is None else spans.own_keys[rows],
    )
    return kept, torch.from_numpy(rows)


class _Pairs:
    """A row for each query and head, and an entry for each key that it sees. Scores start as the bias."""

    def __init__(self, spans: Spans, heads: int, key_heads: int, table: Tensor | None):
        lengths = np.repeat(spans.key_ends - spans.key_starts, heads)
        offsets = np.append(0, np.cumsum(lengths))
        keys = np.arange(offsets[-1]) + np.repeat(np.repeat(spans.key_starts, heads) - offsets[:-1], lengths)
        head = np.repeat(np.tile(np.arange(heads), spans.query_count), lengths)
        self.offsets = torch.from_numpy(offsets)
        self.rows = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        self.columns = torch.from_numpy(keys * key_heads + head // (heads // key_heads))
        if table is None:
            start = torch.zeros(len(keys))
        else:
            distances = keys - np.repeat(np.repeat(spans.require_positions(), heads), lengths)
            start = table.take(
                distance_index(torch.from_numpy(distances), table) + torch.from_numpy(head * table.shape[1])
            )
        shape = len(lengths), spans.key_count * key_heads
        self.pattern = torch.sparse_csr_tensor(self.offsets, self.columns, start, shape, check_invariants=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        scores = torch.sparse.sampled_addmm(self.pattern, q.flatten(0, 1), k.flatten(0, 1).T, alpha=scale).values()
        peaks = torch.segment_reduce(scores, "max", offsets=self.offsets, unsafe=True)
        weights = (scores - peaks.index_select(0, self.rows)).exp_()
        totals = torch.segment_reduce(weights, "sum", offsets=self.offsets, unsafe=True)
        sums = functional.embedding_bag(
            self.columns,
            v.flatten(0, 1),
            self.offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )
        return sums.div_(totals[:, None]).view(q.shape)


class SparsePlan:
    """Long sequences, such as a prompt that has just joined the batch, are left to SDPA."""

    def __init__(self, spans: Spans, may_pad: bool):
        self._spans, self._may_pad, is_small = spans, may_pad, small_sequences(spans)
        self._small, self._small_rows = _only(spans, is_small)
        self._rest: tuple[SdpaPlan, Tensor] | None = None
        if self._small.query_count < spans.query_count:
            rest, rows = _only(spans, ~is_small)
            self._rest = SdpaPlan(rest, torch.device("cpu"), may_pad), rows
        self._pairs: dict[tuple[int, int, PositionBias | None], _Pairs] = {}

    @cached_property
    def _dense(self) -> SdpaPlan:
        return SdpaPlan(self._spans, torch.device("cpu"), self._may_pad)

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
        has_content_bias = bias is not None and bias.columns is not None
        if dropout or has_content_bias or v.dtype != torch.float32 or torch.is_grad_enabled():
            return self._dense.attend(q, k, v, dropout, seed, scale, bias)
        if (key := (q.shape[1], k.shape[1], bias)) not in self._pairs:
            self._pairs[key] = _Pairs(self._small, q.shape[1], k.shape[1], bias.by_distance if bias else None)
        pairs = self._pairs[key]
        if self._rest is None:
            return pairs.attend(q, k, v, scale)
        (plan, rows), mixed = self._rest, q.new_empty(q.shape)
        mixed[self._small_rows] = pairs.attend(q[self._small_rows], k, v, scale)
        mixed[rows] = plan.attend(q[rows], k, v, dropout, seed, scale, bias)
        return mixed

"""A batch's attention pattern: built once on the host, read by every layer."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from lmcli.kernels.attention.bias import BIASES, PositionBias
from lmcli.kernels.attention.flash import FlashPlan
from lmcli.kernels.attention.sdpa.plan import SdpaPlan
from lmcli.kernels.attention.spans import Spans, find_cross_spans, find_spans
from lmcli.kernels.attention.sparse import SparsePlan, small_sequences


class Plan(Protocol):
    """What a back end has worked out ahead for one layout."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout: float,
        seed: Tensor | None,
        scale: float,
        bias: PositionBias | None,
    ) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Layout:
    backend: str
    query_count: int
    key_count: int
    spans: Spans
    plan: Plan


def packed_layout(
    offsets: np.ndarray,
    *,
    causal: bool,
    window: int | None = None,
    rows: np.ndarray | None = None,
    bias: str | None = None,
    device: torch.device,
    backend: str,
) -> Layout:
    """Sequence `s` is tokens `offsets[s]` to `offsets[s + 1]` of the packed stream.

    Token i sees the tokens j of its sequence with |i - j| <= `window`, and j <= i if `causal`.
    With `rows`, strictly increasing indices in the stream, only those tokens are queries.
    `bias` is the kind of position bias that the layers will bring. SDPA takes over if `backend` lacks it.
    """
    offsets = np.asarray(offsets, dtype=np.int64)
    if offsets[0] != 0:
        raise ValueError("offsets must begin at 0")
    lengths = np.diff(offsets)
    spans = find_spans(
        offsets[:-1],
        np.zeros_like(lengths),
        lengths,
        int(offsets[-1]),
        causal=causal,
        window=window,
        rows=rows,
        cached=False,
    )
    return _planned(spans, device, backend, bias)


def cache_layout(
    slot_starts: np.ndarray,
    past_lengths: np.ndarray,
    new_lengths: np.ndarray,
    key_count: int,
    *,
    window: int | None = None,
    rows: np.ndarray | None = None,
    bias: str | None = None,
    device: torch.device,
    backend: str,
) -> Layout:
    """Causal decoding over a flat cache of `key_count` keys in equally sized slots.

    Sequence `s` owns `past_lengths[s] + new_lengths[s]` keys from `slot_starts[s]`, and its queries
    are the last `new_lengths[s]` of them. `rows` indexes the packed new tokens. Keys that no sequence
    owns are read and given weight zero, so they must be finite.
    """
    spans = find_spans(
        np.array(slot_starts, dtype=np.int64),
        np.asarray(past_lengths, dtype=np.int64),
        np.asarray(new_lengths, dtype=np.int64),
        int(key_count),
        causal=True,
        window=window,
        rows=rows,
        cached=True,
    )
    return _planned(spans, device, backend, bias)


def cross_layout(
    query_offsets: np.ndarray,
    key_starts: np.ndarray,
    key_lengths: np.ndarray,
    key_count: int,
    *,
    slotted: bool,
    device: torch.device,
    backend: str,
) -> Layout:
    """Queries `query_offsets[s]` to `query_offsets[s + 1]` see the `key_lengths[s]` keys from `key_starts[s]`.

    The keys are another stack's. They lie end to end or, if `slotted`, in the equally sized slots of a cache,
    whose unused keys must be finite.
    """
    offsets, starts, lengths = (np.array(part, dtype=np.int64) for part in (query_offsets, key_starts, key_lengths))
    return _planned(find_cross_spans(offsets, starts, lengths, int(key_count), slotted=slotted), device, backend, None)


def _planned(spans: Spans, device: torch.device, backend: str, bias: str | None) -> Layout:
    if backend not in BIASES:
        raise ValueError(f"unknown attention back end {backend!r}")
    if bias is not None and bias not in BIASES[backend]:
        if bias not in BIASES["torch"]:
            raise ValueError(f"unknown position bias {bias!r}")
        backend = "torch"
    return Layout(backend, spans.query_count, spans.key_count, spans, _plan(spans, device, backend, bias))


def _plan(spans: Spans, device: torch.device, backend: str, bias: str | None) -> Plan:
    if backend == "triton":
        from lmcli.kernels.attention.triton.operator import (
            TritonPlan,
        )  # slow to import, and absent from most CPU installs

        return TritonPlan(spans, device, biased=bias is not None)
    if backend == "torch-flash" and FlashPlan.covers(spans):
        return FlashPlan(spans, device)
    if device.type == "cpu" and small_sequences(spans).any():
        return SparsePlan(spans, may_pad=backend != "torch-unpadded")
    return SdpaPlan(spans, device, may_pad=backend != "torch-unpadded")

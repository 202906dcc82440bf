"""Sequences laid end to end, with no padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

T = TypeVar("T")
NO_TARGET = -1  # of a row that is there only to fill a batch, or for another head


@dataclass(frozen=True)
class TokenSequence:
    """One input of the model, and the positions whose outputs are read."""

    ids: np.ndarray
    rows: np.ndarray  # increasing
    segments: np.ndarray | None = None
    source: np.ndarray | None = field(default=None, kw_only=True)  # the encoder's ids, where `ids` are a decoder's

    def __len__(self) -> int:
        return len(self.ids) + (0 if self.source is None else len(self.source))


@dataclass(frozen=True)
class Packed:
    ids: np.ndarray  # [tokens]
    segments: np.ndarray  # [tokens]
    offsets: np.ndarray  # [sequences + 1], into the tokens
    rows: np.ndarray  # [rows], into the tokens
    row_offsets: np.ndarray  # [sequences + 1], into the rows
    source: "Packed | None" = None  # the encoder's batch
    readers: np.ndarray | None = None  # [sources + 1], into the sequences: which of them attend to each source

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.ids)) - np.repeat(self.offsets[:-1], self.lengths)


def _offsets(lengths: list[int]) -> np.ndarray:
    return np.cumsum([0, *lengths], dtype=np.int64)


def pack_whole(sequences: Sequence[np.ndarray]) -> Packed:
    """With every token a row."""
    ids, offsets = np.concatenate(sequences).astype(np.int64, copy=False), _offsets(list(map(len, sequences)))
    return Packed(ids, np.zeros_like(ids), offsets, np.arange(len(ids)), offsets)


def _sources(sequences: Sequence[TokenSequence]) -> tuple[Packed, np.ndarray] | tuple[None, None]:
    firsts = {
        at: own.source
        for at, own in enumerate(sequences)
        if own.source is not None and (at == 0 or own.source is not sequences[at - 1].source)
    }
    return (pack_whole(list(firsts.values())), np.array([*firsts, len(sequences)])) if firsts else (None, None)


def pack(sequences: Sequence[TokenSequence]) -> Packed:
    """Neighbours whose `source` is one object share its pass through the encoder."""
    ids = np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64, copy=False)
    offsets = _offsets([len(sequence.ids) for sequence in sequences])
    row_offsets = _offsets([len(sequence.rows) for sequence in sequences])
    rows = np.concatenate([sequence.rows for sequence in sequences]).astype(np.int64, copy=False)
    segments = np.zeros_like(ids)
    for sequence, start in zip(sequences, offsets.tolist(), strict=False):
        if sequence.segments is not None:
            segments[start : start + len(sequence.ids)] = sequence.segments
    rows = rows + np.repeat(offsets[:-1], np.diff(row_offsets))
    return Packed(ids, segments, offsets, rows, row_offsets, *_sources(sequences))


def fill_batches(items: Iterable[T], size_of: Callable[[T], int], capacity: int) -> Iterator[list[T]]:
    """Group items, in order, into batches of at most `capacity`; a larger item goes alone."""
    batch: list[T] = []
    used = 0
    for item in items:
        size = size_of(item)
        if batch and used + size > capacity:
            yield batch
            batch, used = [], 0
        batch.append(item)
        used += size
    if batch:
        yield batch


def overlapping_windows(count: int, size: int, stride: int) -> list[tuple[int, int]]:
    """Ranges of at most `size` that cover 0..count, each starting `stride` after the one before."""
    last_start = max(0, -((size - count) // stride)) * stride
    return [(start, min(start + size, count)) for start in range(0, last_start + 1, stride)]

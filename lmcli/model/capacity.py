"""Fixed counts of tokens and rows, so that batches of many sizes share one compiled graph."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lmcli.data.packing import Packed

_ALIGNMENT = 64
# Short, so that the filler's attention costs next to nothing.
_FILLER_LENGTH = 64
_MOST_MARGIN = 1 / 8
# A second graph takes as long to compile as the first, so it must spare this share of the tokens.
_LEAST_SAVING = 0.1


class Size(NamedTuple):
    tokens: int
    rows: int

    def holds(self, batch: "Size") -> bool:
        """A filler row is a filler token, so the tokens that are not rows must fit too."""
        return batch.rows <= self.rows and batch.tokens - batch.rows <= self.tokens - self.rows


def _bound(counts: np.ndarray) -> int:
    """Above the largest of a sample by as much as that is above the median, for the batches that were not seen."""
    largest = counts.max()
    return math.ceil(largest + min(largest - np.median(counts), largest * _MOST_MARGIN))


def _aligned(count: int) -> int:
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def _covering(batches: Sequence[Size]) -> Size:
    tokens, rows = np.array(batches).T
    most_rows = _aligned(_bound(rows))
    return Size(_aligned(most_rows + _bound(tokens - rows)), most_rows)


def choose_capacities(sample: Sequence[Size]) -> list[Size]:
    """One or two capacities, the smaller first, that hold nearly every batch like those of the sample."""
    if not sample:
        return []
    ordered, largest = sorted(sample), _covering(sample)

    def spared(smaller: Size) -> int:
        return (largest.tokens - smaller.tokens) * sum(map(smaller.holds, ordered))

    # At most some 32 ways to split them, however large the sample.
    splits = range(len(ordered), 0, -max(1, len(ordered) // 32))
    smaller = max((_covering(ordered[:count]) for count in splits), key=spared)
    if spared(smaller) < _LEAST_SAVING * largest.tokens * len(ordered):
        return [largest]
    rest = [batch for batch in ordered if not smaller.holds(batch)]
    return [smaller, _covering(rest)] if rest else [smaller]


def filled(packed: Packed, capacity: Size, max_length: int) -> Packed:
    """The batch, then dummy sequences up to a capacity that holds it. Their rows come after the batch's own."""
    tokens, filler = len(packed.ids), np.zeros(capacity.tokens - len(packed.ids), np.int64)
    length = min(_FILLER_LENGTH, max_length)
    ends = np.minimum(np.arange(tokens + length, capacity.tokens + length, length), capacity.tokens)
    offsets = np.concatenate([packed.offsets, ends])
    rows = np.concatenate([packed.rows, tokens + np.arange(capacity.rows - len(packed.rows))])
    return Packed(
        ids=np.concatenate([packed.ids, filler]),
        segments=np.concatenate([packed.segments, filler]),
        offsets=offsets,
        rows=rows,
        row_offsets=np.searchsorted(rows, offsets),
    )

"""Which keys each query row sees, as host arrays. Every back end's plan is made from this."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Spans:
    """Both ends of the rows' key ranges never decrease, and no range is empty."""

    query_offsets: np.ndarray  # [sequences + 1]
    sequence_starts: np.ndarray  # [sequences] each sequence's first key
    sequence_lengths: np.ndarray  # [sequences] in keys
    key_starts: np.ndarray  # [queries]
    key_ends: np.ndarray  # [queries] exclusive
    own_keys: np.ndarray | None  # [queries] each row's own token among the keys; None if they are another stack's
    key_count: int
    causal: bool
    window: int | None
    cached: bool  # keys lie in equally sized slots, not end to end

    @property
    def query_count(self) -> int:
        return len(self.key_starts)

    @property
    def queries_are_keys(self) -> bool:
        """Equal counts alone do not show it: a source and its target may be equally long."""
        return self.own_keys is not None and not self.cached and self.query_count == self.key_count

    def require_positions(self) -> np.ndarray:
        if self.own_keys is None:
            raise ValueError("cross-attention takes no position bias")
        return self.own_keys


def find_spans(
    starts: np.ndarray,
    past_lengths: np.ndarray,
    new_lengths: np.ndarray,
    key_count: int,
    *,
    causal: bool,
    window: int | None,
    rows: np.ndarray | None,
    cached: bool,
) -> Spans:
    """A sequence owns `past + new` keys from its start. Its new tokens query, or those in `rows`."""
    lengths = past_lengths + new_lengths
    ends = starts + lengths
    if (new_lengths < 0).any() or (past_lengths < 0).any() or (ends > np.append(starts, key_count)[1:]).any():
        raise ValueError("sequences must be in order, apart, and within the keys")
    if window is not None and window < 0:
        raise ValueError(f"a window cannot be negative, as {window} is")
    if window is not None and window >= lengths.max(initial=0) - 1:
        window = None  # it hides nothing

    query_offsets = np.concatenate([[0], np.cumsum(new_lengths)])
    owner = np.repeat(np.arange(len(starts)), new_lengths)
    own_key = np.arange(len(owner)) + (starts + past_lengths - query_offsets[:-1])[owner]
    if rows is not None:
        rows = np.asarray(rows, dtype=np.int64)
        if (np.diff(rows, prepend=-1, append=len(owner)) <= 0).any():
            raise ValueError("rows must be strictly increasing indices of tokens")
        owner, own_key = owner[rows], own_key[rows]
        query_offsets = np.searchsorted(rows, query_offsets)

    key_starts = starts[owner]
    key_ends = own_key + 1 if causal else ends[owner]
    if window is not None:
        key_starts = np.maximum(key_starts, own_key - window)
        key_ends = np.minimum(key_ends, own_key + window + 1)
    return Spans(query_offsets, starts, lengths, key_starts, key_ends, own_key, key_count, causal, window, cached)


def find_cross_spans(
    query_offsets: np.ndarray, starts: np.ndarray, lengths: np.ndarray, key_count: int, *, slotted: bool
) -> Spans:
    """A sequence's queries all see its `lengths` keys, which are another stack's."""
    if not len(query_offsets) - 1 == len(starts) == len(lengths):
        raise ValueError("each sequence needs its queries, a first key and a number of keys")
    query_lengths, ends = np.diff(query_offsets), starts + lengths
    if query_offsets[0] != 0 or (query_lengths < 0).any():
        raise ValueError("query offsets must begin at 0 and never decrease")
    gaps = np.append(starts, key_count) - np.append(0, ends)
    if (lengths < 0).any() or (gaps < 0).any():
        raise ValueError("sequences must be in order, apart, and within the keys")
    if not slotted and gaps.any():
        raise ValueError("keys that are not in slots must lie end to end")
    if query_lengths[lengths == 0].any():
        raise ValueError("a sequence with queries needs at least one key")
    key_starts, key_ends = np.repeat(starts, query_lengths), np.repeat(ends, query_lengths)
    return Spans(query_offsets, starts, lengths, key_starts, key_ends, None, key_count, False, None, slotted)

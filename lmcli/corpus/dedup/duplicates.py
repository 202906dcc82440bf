"""The second pass of `corpus dedup`: from all the signatures, the earlier document that each one repeats.

Documents that share a key are compared: first the hash of the text, then each band of the MinHash. Keys are
sorted in runs of documents, and what is left of the runs then meets in buckets of keys, so memory does not grow with
the corpus. Within a round, no run depends on another, and no bucket does.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import IO, NamedTuple

import numpy as np

from lmcli.corpus.dedup.shingles import scrambled
from lmcli.corpus.dedup.signatures import HASH_COUNT, USABLE

KEYS_AT_ONCE = 1 << 20
_PAIRS_AT_ONCE = 1 << 15
_LEAST_CHANCE_OF_MEETING = 0.9
ENTRY = np.dtype([("key", "<u8"), ("document", "<i8")])


class Round(NamedTuple):
    band: slice | None  # None for the hash of the text, which needs no further check
    similarity: float = 1.0


def bands(similarity: float) -> list[slice]:
    """The widest at which two documents of just this similarity still nearly always share one."""
    widths = range(1, HASH_COUNT + 1)
    chances = {width: 1 - (1 - similarity**width) ** (HASH_COUNT // width) for width in widths}
    width = max((width for width in widths if chances[width] >= _LEAST_CHANCE_OF_MEETING), default=1)
    return [slice(start, start + width) for start in range(0, HASH_COUNT - width + 1, width)]


def similarities(rows: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The estimated Jaccard similarity of each pair."""
    return (rows["minhash"][first] == rows["minhash"][second]).mean(axis=1)


def _band_keys(rows: np.ndarray, band: slice) -> np.ndarray:
    keys = np.zeros(len(rows), np.uint64)
    for column in np.ascontiguousarray(rows["minhash"][:, band]).T:
        keys = scrambled(keys + column)
    return keys


def _sorted(entries: np.ndarray) -> np.ndarray:
    """Stable, so that under one key the documents stay in their order."""
    return entries[np.argsort(entries["key"], kind="stable")]


def rounds(similarity: float | None) -> list[Round]:
    return [Round(None)] + ([] if similarity is None else [Round(band, similarity) for band in bands(similarity)])


def runs_of(count: int) -> list[range]:
    """There are as many buckets as runs."""
    return [range(start, min(start + KEYS_AT_ONCE, count)) for start in range(0, count, KEYS_AT_ONCE)]


def _originals_of(rows: np.ndarray, entries: np.ndarray, round_: Round) -> np.ndarray:
    """Compare each with the first of its key and with the one before it. All pairs would take quadratic time."""
    keys, documents = entries["key"], entries["document"]
    originals = np.zeros(len(entries), np.int64)
    followers = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    for start in range(0, len(followers), _PAIRS_AT_ONCE):
        places = followers[start : start + _PAIRS_AT_ONCE]
        later = documents[places]
        for earlier in (documents[places - 1], documents[np.searchsorted(keys, keys[places])]):
            is_alike = slice(None) if round_.band is None else similarities(rows, earlier, later) >= round_.similarity
            originals[places[is_alike]] = earlier[is_alike] + 1
    return originals


def match_run(rows: np.ndarray, run: range, round_: Round, originals: np.ndarray) -> np.ndarray:
    """Mark copies within a run in its own `originals`. Returns the other documents' entries, sorted by key.

    Without the copies just found, a text that comes a million times cannot swell one bucket.
    """
    some = rows[run.start : run.stop]
    is_open = (some["state"] == USABLE) & (originals == 0)
    entries = np.empty(is_open.sum(), ENTRY)
    entries["key"] = (some["exact"] if round_.band is None else _band_keys(some, round_.band))[is_open]
    entries["document"] = run.start + np.flatnonzero(is_open)
    found = _originals_of(rows, entries := _sorted(entries), round_)
    places = np.flatnonzero(found)
    originals[entries["document"][places] - run.start] = found[places]
    return np.delete(entries, places) if len(places) else entries


def bucket_edges(entries: np.ndarray, count: int) -> np.ndarray:
    """Where each bucket's share of the keys starts in sorted entries, and where the last ends."""
    first_keys = np.array([bucket * 2**64 // count for bucket in range(count)], np.uint64)
    return np.append(np.searchsorted(entries["key"], first_keys), len(entries))


def match_bucket(rows: np.ndarray, entries: np.ndarray, round_: Round) -> tuple[np.ndarray, np.ndarray]:
    """The copies and their originals, among a bucket's entries from every run in order."""
    found = _originals_of(rows, entries := _sorted(entries), round_)
    return entries["document"][found > 0], found[found > 0]


def _match(rows: np.ndarray, round_: Round, originals: np.ndarray, file: IO[bytes]) -> None:
    runs = runs_of(len(rows))
    edges, written = [], 0  # for each run, where each bucket starts in the file
    file.seek(0)
    for run in runs:
        entries = match_run(rows, run, round_, originals[run.start : run.stop])
        if len(runs) > 1:
            edges.append(written + bucket_edges(entries, len(runs)))
            written += file.write(entries.tobytes()) // ENTRY.itemsize
        del entries  # before the next run's are made

    def read(start: int, end: int) -> np.ndarray:
        file.seek(start * ENTRY.itemsize)
        return np.frombuffer(file.read((end - start) * ENTRY.itemsize), ENTRY)

    for starts, ends in pairwise(np.array(edges).T):
        copies, found = match_bucket(rows, np.concatenate(list(map(read, starts, ends))), round_)
        originals[copies] = found


def mark_duplicates(
    rows: np.ndarray, similarity: float | None, originals: np.ndarray, runs: IO[bytes]
) -> Iterator[float]:
    """Set `originals`, all zero at first, to the number from 1 of the document repeated. Yields the share done."""
    for done, round_ in enumerate(every := rounds(similarity), 1):
        _match(rows, round_, originals, runs)
        yield done / len(every)

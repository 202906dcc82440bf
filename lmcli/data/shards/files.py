"""The shard files of a folder: written up to a size cap, and read through memory maps."""

import json
import mmap
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save

from lmcli.data.packing import fill_batches
from lmcli.errors import InputError
from lmcli.store.atomic import write_bytes

WORD_START, SENTENCE_START, DOCUMENT_START, SEPARATOR = 1, 2, 4, 8
SHARD_BYTES = 32 << 20
_DTYPES = {"U8": "u1", "U16": "<u2", "U32": "<u4", "I64": "<i8"}
_MOST_MAPPED = 128  # each map holds a file descriptor, and macOS allows 256


class Shard(NamedTuple):
    """A run of tokens, and a row for each document that ends in it."""

    ids: np.ndarray  # [tokens] uint16, or uint32 for a large vocabulary
    marks: np.ndarray  # [tokens] uint8
    separators: np.ndarray  # [documents] int64, positions in `ids`
    hashes: np.ndarray  # [documents] int64, of the text without its whitespace
    sizes: np.ndarray  # [documents, 3] int64: bytes, characters, words


def shard_name(number: int) -> str:
    return f"shard-{number:05d}.safetensors"


def write_shard_files(folder: Path, parts: Iterable[Shard]) -> list[dict[str, Any]]:
    """Join the parts into files, and return their listing for the manifest."""
    filled = (part for part in parts if len(part.ids))
    groups = fill_batches(filled, lambda part: sum(array.nbytes for array in part), SHARD_BYTES)
    return [_write(folder / shard_name(number), group) for number, group in enumerate(groups)]


def _write(path: Path, parts: list[Shard]) -> dict[str, Any]:
    starts = accumulate((len(part.ids) for part in parts), initial=0)
    moved = (part._replace(separators=part.separators + start) for part, start in zip(parts, starts, strict=False))
    shard = Shard(*map(np.concatenate, zip(*moved, strict=True)))
    write_bytes(path, save(shard._asdict()))
    return {"file": path.name, "tokens": len(shard.ids), "documents": len(shard.separators)}


class ShardFiles:
    """The shards as one run of tokens. Positions count from the start of the first."""

    def __init__(self, folder: Path, listing: list[dict[str, Any]]):
        self._folder, self._listing = folder.absolute(), listing
        self._starts = [0, *accumulate(entry["tokens"] for entry in listing)]
        self._shard = lru_cache(_MOST_MAPPED)(self._map)
        self.token_count: int = self._starts[-1]
        self.document_count = sum(len(shard.separators) for _, shard in self)  # and so each file is checked

    def __iter__(self) -> Iterator[tuple[int, Shard]]:
        """Each shard with the position of its first token."""
        return ((start, self._shard(index)) for index, start in enumerate(self._starts[:-1]))

    def _map(self, index: int) -> Shard:
        # safetensors' own NumPy reader copies what it reads; these arrays are views of the page cache.
        entry = self._listing[index]
        path = self._folder / entry["file"]
        try:
            with path.open("rb") as file:
                content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            data_start = 8 + int.from_bytes(content[:8], "little")
            header = json.loads(content[8:data_start])
            shard = Shard(*(_view(content, data_start, header[name]) for name in Shard._fields))
            if [len(array) for array in shard] != [entry["tokens"]] * 2 + [entry["documents"]] * 3:
                raise ValueError("not the size that lmcli.json gives")
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = getattr(error, "strerror", None) or "damaged or cut short"
            raise InputError(f"this shard cannot be read: {cause}. Tokenize the corpus again.", path) from error
        return shard

    def slices(self, start: int, end: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Views of the ids and marks in a range, one pair for each shard that it touches."""
        index = bisect_right(self._starts, start) - 1
        while start < end:
            shard, offset = self._shard(index), self._starts[index]
            yield shard.ids[start - offset : end - offset], shard.marks[start - offset : end - offset]
            index += 1
            start = self._starts[index]

    def document_bounds(self, position: int) -> tuple[int, int]:
        """The positions of the first token and of the separator of the document around `position`."""
        here = bisect_right(self._starts, position) - 1
        start = 0
        for index in range(here, -1, -1):
            separators, offset = self._shard(index).separators, self._starts[index]
            if row := separators.searchsorted(position - offset):
                start = offset + int(separators[row - 1]) + 1
                break
        for index in range(here, len(self._listing)):
            separators, offset = self._shard(index).separators, self._starts[index]
            if (row := separators.searchsorted(position - offset)) < len(separators):
                return start, offset + int(separators[row])
        raise IndexError(position)


def _view(content: mmap.mmap, data_start: int, tensor: dict[str, Any]) -> np.ndarray:
    dtype = np.dtype(_DTYPES[tensor["dtype"]])
    start, end = tensor["data_offsets"]
    flat = np.frombuffer(content, dtype, (end - start) // dtype.itemsize, data_start + start)
    return flat.reshape(tensor["shape"])

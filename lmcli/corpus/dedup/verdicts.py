"""The third pass of `corpus dedup`: each document is kept, or rejected with the one that it repeats."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, compress

import numpy as np

from lmcli.corpus.dedup.duplicates import similarities
from lmcli.corpus.dedup.signatures import USABLE
from lmcli.corpus.reading import Block
from lmcli.corpus.records import Document
from lmcli.corpus.sieve import sift
from lmcli.corpus.workers import BlockResult
from lmcli.errors import LmcliError


class Verdicts:
    """`counts` are the records of each of the files that were signed."""

    def __init__(self, rows: np.ndarray, originals: np.ndarray, names: list[str], counts: list[int]):
        self._rows, self._originals, self._names = rows, originals, names
        self._firsts = list(accumulate(counts, initial=0))

    def _reject(self, document: Document, number: int) -> None:
        rows, original = self._rows, int(self._originals[number]) - 1
        if original < 0:
            document.reject("overlap")
            return
        file = bisect_right(self._firsts, original) - 1
        place = {"source": self._names[file], "record": original - self._firsts[file] + 1}
        if rows["exact"][original] == rows["exact"][number]:
            document.reject("duplicate", duplicate_of=place)
        else:
            (similarity,) = similarities(rows, np.array([original]), np.array([number])).tolist()
            document.reject("near-duplicate", reject_value=round(similarity, 4), duplicate_of=place)

    def sift_blocks(self, blocks: Iterable[Block], records: range) -> Iterator[tuple[int, BlockResult]]:
        """The blocks that hold `records`, each with the number of records up to its end."""
        done = records.start
        for block in blocks:
            first, done = done, done + len(block.places)
            if done > records.stop:
                break
            yield done, self._sift(block.lines, first)
        if done != records.stop:
            raise LmcliError("the input changed while dedup was reading it. Run it again.")

    def _sift(self, block: bytes, first: int) -> BlockResult:
        """`first` is the number of records before the block, in all the files."""
        lines = [line + b"\n" for line in block.split(b"\n")[:-1]]
        here = slice(first, first + len(lines))
        is_kept = (self._originals[here] == 0) & (self._rows["state"][here] == USABLE)
        rejected = np.flatnonzero(~is_kept).tolist()

        def step(documents: list[Document], noted: Counter[str]) -> None:
            for document in documents:
                self._reject(document, first + rejected[document.index])

        # On one machine this pass has one process, so only the rejects are parsed.
        facts, parts = sift(b"".join(lines[index] for index in rejected), step)
        kept = b"".join(compress(lines, is_kept.tolist()))
        return BlockResult(facts | {"kept": {"": len(lines) - len(rejected)}}, [*parts, kept])

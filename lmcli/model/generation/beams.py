"""Beam search for one prompt, with the rules and the fp32 sums of transformers', so that the texts are the same."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lmcli.model.generation.decoding import Decoding


class Finished(NamedTuple):
    score: float
    tokens: list[int]


def candidate_count(decoding: Decoding) -> int:
    """So many that `beams` go on, even if every beam's best tokens end it."""
    return max(2, 1 + len(decoding.end_ids)) * decoding.beams


class BeamSearch:
    def __init__(self, decoding: Decoding, limit: int, is_complete: Callable[[list[int]], bool]):
        self._decoding, self._limit, self._is_complete = decoding, limit, is_complete
        self.beams: list[list[int]] = [[]]  # empty when the search is over
        self._sums = np.zeros(1, np.float32)
        self.finished: list[Finished] = []  # the best first

    def _score(self, log_prob: np.float32, length: int) -> float:
        return float(log_prob / np.float32(length**self._decoding.length_penalty))

    def advance(self, log_probs: np.ndarray, tokens: np.ndarray) -> list[int]:
        """From each beam's likeliest tokens, [beams, candidates]. Returns the beam that each new one continues."""
        width, length = self._decoding.beams, len(self.beams[0]) + 1
        sums = (log_probs + self._sums[:, None]).ravel()
        order = np.argsort(-sums, kind="stable")[: candidate_count(self._decoding)]
        going: dict[int, list[int]] = {}
        for rank, place in enumerate(order[np.isfinite(sums[order])].tolist()):
            text = [*self.beams[place // tokens.shape[1]], int(tokens.flat[place])]
            if length == self._limit or self._is_complete(text):
                self.finished += [Finished(self._score(sums[place], length), text)] * (rank < width)
            elif len(going) < width:
                going[place] = text
        self.finished = sorted(self.finished, key=lambda own: -own.score)[:width]
        self._sums = sums[list(going)]
        if going and self._is_settled(length):
            going = {}
        self.beams = list(going.values())
        return [place // tokens.shape[1] for place in going]

    def _is_settled(self, length: int) -> bool:
        decoding = self._decoding
        if len(self.finished) < decoding.beams:
            return False
        kindest = self._limit if decoding.early_stopping == "never" and decoding.length_penalty > 0 else length
        return decoding.early_stopping is True or self._score(self._sums[0], kindest) <= self.finished[-1].score

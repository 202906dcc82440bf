"""How likely each option is in the blank of a text: under a decoder, and under a masked language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from lmcli.data.packing import TokenSequence, fill_batches, pack
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.network import Network
from lmcli.model.prefix_cache import PrefixCache, Tree, read_trees
from lmcli.tasks.base import BatchRunner, kept_of_first
from lmcli.tasks.pretraining.clm import with_start
from lmcli.tasks.pretraining.common.masking import mask_id

_TAIL_CHARACTERS = 100  # of the context, within which an option can change the tokens
_LOGIT_ROWS = 256
_MASKED_COPY_TOKENS = 4096


def shared_length(first: Sequence[int] | np.ndarray, second: Sequence[int]) -> int:
    count = min(len(first), len(second))
    return int(np.argmax(np.append(np.not_equal(first[:count], second[:count]), True)))


@dataclass(frozen=True)
class Blank:
    """`context + endings[i]` are the tokens of the whole text with option i in it."""

    context: list[int]
    endings: list[list[int]]
    widths: list[int]  # how many of an ending's tokens hold the option; the rest follow it

    @classmethod
    def of(cls, tokenizer: Tokenizer, before: str, options: Sequence[str], after: str) -> Self:
        """An option is encoded in place: it takes the space before it, and may merge with its neighbours."""
        bare = before.rstrip(" ")
        (context,) = tokenizer.encode_ids([bare])
        for start in (max(0, len(bare) - _TAIL_CHARACTERS), 0):
            lead = before[start:]
            (tail, _), *filled = tokenizer.encode([bare[start:], *(lead + option + after for option in options)])
            shared = min(shared_length(tail, ids) for ids, _ in filled)
            kept = len(context) - len(tail) + shared
            if context[kept:] == tail[shared:] and (shared or not start):
                break
        endings, widths = [], []
        for option, (ids, offsets) in zip(options, filled, strict=True):
            widths.append(sum(first < len(lead) + len(option) for first, _ in offsets[shared:]))
            endings.append(ids[shared:])
            if not widths[-1]:  # an option with no token would be certain, so it says that the text ends
                widths[-1], endings[-1] = 1, [tokenizer.separator_id, *endings[-1]]
        return cls(context[:kept], endings, widths)

    def __len__(self) -> int:
        return max(1, len(self.context)) + max(map(len, self.endings))

    def cut(self, room: int) -> Self:
        """The context loses its start and the endings their ends, the longer of the two first."""
        longest = max(map(len, self.endings))
        kept = min(kept_of_first(max(1, len(self.context)), longest, room), max(1, room - max(self.widths)))
        excess = max(0, kept + longest - room)
        endings = [
            ending[: max(width, len(ending) - excess)][: room - kept]
            for ending, width in zip(self.endings, self.widths, strict=True)
        ]
        return type(self)(self.context[-kept:], endings, [min(width, room - kept) for width in self.widths])


class Blanks(ABC):
    """How one kind of model is asked."""

    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer

    def problem(self, after: str) -> str | None:
        """Why it cannot fill a blank that this text follows, if it cannot."""
        return None

    def blank(self, before: str, options: Sequence[str], after: str) -> Blank:
        return Blank.of(self._tokenizer, before, options, after)

    @abstractmethod
    def __call__(self, blanks: Iterable[Blank], run: BatchRunner) -> Iterator[np.ndarray]:
        """For each blank, its options' log-likelihoods."""


def _log_probs(network: Network, hidden: Tensor, rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Of each target at its row. Many may share a row, whose logits are computed once."""
    found = np.empty(len(targets))
    for start in range(0, len(hidden), _LOGIT_ROWS):
        here = (rows >= start) & (rows < start + _LOGIT_ROWS)
        table = network.lm_logits(hidden[start : start + _LOGIT_ROWS]).log_softmax(dim=-1)
        found[here] = table[network.tensor(rows[here] - start), network.tensor(targets[here])].cpu().numpy()
    return found


def _by_blank(values: np.ndarray, lengths: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """For each blank, each option's sum over its `lengths` of the values."""
    flat = [length for options in lengths for length in options]
    sums = np.add.reduceat(values, np.cumsum([0, *flat[:-1]]))
    return np.split(sums, np.cumsum([len(options) for options in lengths])[:-1])


@dataclass(frozen=True)
class _Question(Tree):
    endings: list[list[int]]


class DecoderBlanks(Blanks):
    """The log-probability of an option and all that follows it. `opening` is text that most contexts begin with."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, opening: str):
        super().__init__(tokenizer)
        self._opening = with_start(tokenizer, tokenizer.encode_ids([opening])[0])[:max_length]
        self._prefix: PrefixCache | None = None

    def _question(self, blank: Blank) -> _Question:
        context = with_start(self._tokenizer, blank.context).tolist() or [self._tokenizer.separator_id]
        shared = shared_length(self._opening, context[:-1])
        branches = [np.array(ending[:-1], np.int64) for ending in blank.endings]
        return _Question(shared, np.array(context[shared:]), branches, blank.endings)

    def _read(self, network: Network, questions: list[_Question]) -> list[np.ndarray]:
        self._prefix = self._prefix or PrefixCache(network, self._opening)
        rows, row_count = [], 0
        for question in questions:
            stem, row_count = row_count, row_count + 1
            for branch in question.branches:
                rows += [stem, *range(row_count, row_count := row_count + len(branch))]
        targets = [token for question in questions for ending in question.endings for token in ending]
        values = _log_probs(network, read_trees(network, self._prefix, questions), np.array(rows), np.array(targets))
        return _by_blank(values, [list(map(len, question.endings)) for question in questions])

    def __call__(self, blanks: Iterable[Blank], run: BatchRunner) -> Iterator[np.ndarray]:
        return run(self._read, [self._question(blank) for blank in blanks])


class EncoderBlanks(Blanks):
    """The log-probability of an option's tokens, which are all masked and then filled in from the left."""

    def __init__(self, tokenizer: Tokenizer):
        super().__init__(tokenizer)
        self._mask = mask_id(tokenizer)

    def _read(self, network: Network, blanks: list[Blank]) -> list[np.ndarray]:
        # Options of one width begin with the same masked text, so one-token labels cost one pass.
        copies: dict[tuple[int, int, tuple[int, ...]], int] = {}
        rows, targets = [], []
        for number, blank in enumerate(blanks):
            for ending, width in zip(blank.endings, blank.widths, strict=True):
                for place in range(width):
                    masked = (*ending[:place], *[self._mask] * (width - place), *ending[width:])
                    rows.append(copies.setdefault((number, place, masked), len(copies)))
                targets += ending[:width]
        sequences = (self._sequence(blanks[number].context, place, masked) for number, place, masked in copies)
        hidden = torch.cat([network(pack(batch)) for batch in fill_batches(sequences, len, _MASKED_COPY_TOKENS)])
        values = _log_probs(network, hidden, np.array(rows), np.array(targets))
        return _by_blank(values, [blank.widths for blank in blanks])

    def _sequence(self, context: list[int], place: int, ending: tuple[int, ...]) -> TokenSequence:
        row = self._tokenizer.prefix_length + len(context) + place
        return TokenSequence(self._tokenizer.wrap([*context, *ending])[0], np.array([row]))

    def __call__(self, blanks: Iterable[Blank], run: BatchRunner) -> Iterator[np.ndarray]:
        return run(self._read, list(blanks))

"""What tasks have in common. A task never batches: it hands its sequences to a `BatchRunner`."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Protocol, Self, TypeVar

import numpy as np
from torch import Tensor

from lmcli import events
from lmcli.data.long_texts import each_encoded, first_ids, last_ids
from lmcli.data.packing import Packed, TokenSequence, overlapping_windows, pack
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.tokenizer import Tokenizer
from lmcli.data.tokenizer.word_cache import WordCache, word_cache_for
from lmcli.errors import InputError
from lmcli.kernels.loss.sampled import Candidates
from lmcli.model.config import Head, Kind, ModelConfig, Problem
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions, EvalOptions
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.metrics.report import Report as Report

S = TypeVar("S", bound=Sized)
Prediction = dict[str, Any]
# A text, the offsets of its words, and the tags that the input gives them.
TaggedWords = tuple[str, list[tuple[int, int]], list[str] | None]
_WRONG_KIND = {
    "encoder": "is an encoder, which does not read left to right",
    "decoder": "is a decoder, which cannot see past a mask",
    "encoder-decoder": "is an encoder-decoder, which writes one text for another",
}
_FEWEST_TEXTS_FOR_CACHE = 512  # finding out whether it suits a tokenizer takes tens of milliseconds


class BatchRunner(Protocol):
    """Calls `read` on batches of the sequences, and yields its output for each sequence, in order."""

    def __call__(
        self, read: Callable[[Network, list[S]], Sequence[np.ndarray]], sequences: Iterable[S]
    ) -> Iterator[np.ndarray]: ...


class EvalRunner(BatchRunner, Protocol):
    ranks: Ranks  # that share the batches
    activity: str | None  # shown as progress


@dataclass(frozen=True)
class Example(TokenSequence):
    targets: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # of the last rows, one each
    label: int = -1  # of the whole sequence
    candidates: Candidates | None = field(default=None, kw_only=True)  # of its step, under a sampled softmax


class Criterion(Protocol):
    """What training needs of a task. A loss has one or more terms, each a mean over its own targets."""

    def target_counts(self, examples: Sequence[Example]) -> list[int]: ...

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]: ...

    def shown_targets(self, example: Example) -> dict[str, Any]: ...


class Task:
    """Turns text into sequences of at most `max_length` tokens, and counts the texts that it had to cut.

    The class attributes and class methods are the task's spec: all that the commands know of it.
    """

    name = ""
    variant = ""  # in messages, where one name stands for several classes
    head: ClassVar[Head | None] = None  # that a model must have
    model_kinds: ClassVar[tuple[Kind, ...]] = ("encoder", "decoder", "encoder-decoder")  # that can do it
    flags: ClassVar[tuple[str, ...]] = ()  # of those that only some tasks take
    input_shape: ClassVar[Shape | None] = None  # of predict's records; None takes whatever the input holds
    view = "score"  # the method in `cli/views/answers.py` that shows an answer
    pipeline = "fill-mask"  # transformers' name for it, for the model card
    is_finetuned = False

    @classmethod
    def kinds(cls) -> "tuple[type[Task], ...]":
        return (cls,)

    @classmethod
    def kind_for(cls, problem: Problem) -> type[Self]:
        return cls

    @classmethod
    def lack(cls, config: ModelConfig) -> str | None:
        """Why a model cannot do it, if it cannot."""
        if config.kind not in cls.model_kinds:
            return _WRONG_KIND[config.kind]
        return "has no trained head for it" if cls.head and cls.head not in config.heads else None

    @classmethod
    def is_meant_by(cls, config: ModelConfig) -> bool:
        """Whether it is what a published model was fine-tuned for."""
        return cls.head is not None and config.classifier == cls.head and not config.scores_options

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> "Predictor":
        """For `predict`."""
        raise NotImplementedError

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        """For `eval`: the name of the split, and its scores."""
        raise NotImplementedError

    def __init__(self, tokenizer: Tokenizer, max_length: int):
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.counts: Counter[str] = Counter()  # of the texts so far, by what was done to them

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return word_cache_for(self.tokenizer)

    def ids_of(self, texts: Sequence[str], most: int | None = None) -> Iterator[Sequence[int]]:
        """Of each text, its first `most` tokens or all."""
        encoder = (self._word_cache if len(texts) >= _FEWEST_TEXTS_FOR_CACHE else None) or self.tokenizer
        encoded: Iterator[Sequence[int]]
        encoded = each_encoded(texts, encoder.encode_ids, lambda text: first_ids(self.tokenizer, text, most), most)
        return encoded if most is None else (ids[:most] for ids in encoded)

    def ends_of(self, texts: Sequence[str], most: int) -> Iterator[Sequence[int]]:
        """Of each text, its last `most` tokens."""
        encoded: Iterator[Sequence[int]]
        encoded = each_encoded(
            texts, self.tokenizer.encode_ids, lambda text: last_ids(self.tokenizer, text, most), most
        )
        return (ids[-most:] for ids in encoded)

    @property
    def overlong(self) -> int:
        """So many tokens of a text are enough to fill a sequence, and to tell that the text was cut."""
        return self.max_length + 1

    def room(self, pair: bool = False) -> int:
        """The tokens of text that fit beside the special ones."""
        added = self.tokenizer.added_count(pair)
        if self.max_length - added < 1 + pair:
            raise InputError(f"--max-length {self.max_length} leaves no room for text beside {added} special tokens.")
        return self.max_length - added

    def cut_to_fit(self, first: Sequence[int], second: Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
        self.counts["cut"] += len(first) + len(second or ()) > self.room(second is not None)
        return self.fitted(first, second)

    def fitted(self, first: Sequence[int], second: Sequence[int] | None) -> tuple[np.ndarray, np.ndarray]:
        """Ids and segments of a text or a pair. Tokens come off the end of the longer text."""
        room = self.room(second is not None)
        if second is None:
            return self.tokenizer.wrap(first[:room])
        kept = kept_of_first(len(first), len(second), room)
        return self.tokenizer.wrap(first[:kept], second[: room - kept])

    def windows(self, ids: Sequence[int], read: np.ndarray, most: float = math.inf) -> list[Example]:
        """Overlapping windows of at `most` so many tokens. Each position in `read` is a row of exactly one
        of them, the one that gives it the most context on both sides; the rows stay in order."""
        room = max(1, int(min(self.room(), most)))
        if len(ids) <= room:
            return [Example(self.tokenizer.wrap(ids)[0], read + self.tokenizer.prefix_length)] if len(read) else []
        spans = overlapping_windows(len(ids), room, room - room // 4)
        borders = [(later[0] + earlier[1]) // 2 for earlier, later in pairwise(spans)]
        shares = np.split(read, np.searchsorted(read, borders))
        return [
            Example(self.tokenizer.wrap(ids[start:end])[0], share - start + self.tokenizer.prefix_length)
            for (start, end), share in zip(spans, shares, strict=True)
            if len(share)
        ]

    def report_cuts(self, what: str) -> None:
        if self.counts["cut"]:
            events.warn(f"{self.counts['cut']:,} {what} had more than {self.max_length} tokens and were cut to fit.")
        self.counts.clear()


class Predictor(Task, ABC):
    takes_pairs: bool | None = False  # None where the model does not say, and the records decide
    samples = False  # whether its answers are drawn at random
    answered_before = 0  # the records of the stream that precede those of this `predict`

    def problem(self, record: Record) -> str | None:
        """Why a record that is not empty cannot be answered, if it cannot."""
        if record.text_pair and self.takes_pairs is False:
            return "has two texts, and this task reads one. Name it with --text-column, or repeat that to join both."
        return None

    def echo(self, record: Record) -> dict[str, Any]:
        """The fields that go out with a record's answer."""
        return record.fields

    def tagged_words(self, record: Record, prediction: Prediction, reading: ReadOptions) -> TaggedWords | None:
        """For a task that can be written as CoNLL."""
        return None

    @abstractmethod
    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]: ...


def kept_of_first(first: int, second: int, room: int) -> int:
    """How many tokens of a pair's first text stay, when the longer text is shortened first."""
    return min(first, max(room - second, (room + 1) // 2))


def texts_of(records: Iterable[Record]) -> list[str]:
    return [record.whole_text for record in records]


def joined_targets(network: Network, examples: Sequence[Example]) -> Tensor:
    return network.tensor(np.concatenate([example.targets for example in examples]))


def by_sequence(values: Tensor, packed: Packed) -> list[np.ndarray]:
    """Split values [rows, ...] into those of each sequence."""
    rows = values.float().cpu().numpy()
    return [rows[start:end] for start, end in pairwise(packed.row_offsets.tolist())]


def read_hidden_states(network: Network, sequences: Sequence[TokenSequence]) -> list[np.ndarray]:
    packed = pack(sequences)
    return by_sequence(network(packed), packed)


def target_scores(network: Network, hidden: Tensor, examples: Sequence[Example]) -> np.ndarray:
    """[rows, 2]: the target token's log-probability, and 1 where it is the likeliest."""
    log_probs, is_best = network.lm_scores(hidden, joined_targets(network, examples))
    return np.stack([log_probs.cpu().numpy(), is_best.cpu().numpy()], axis=1).astype(np.float64)


def read_target_scores(network: Network, examples: list[Example]) -> list[np.ndarray]:
    packed = pack(examples)
    return np.split(target_scores(network, network(packed), examples), packed.row_offsets[1:-1])


def run_grouped(
    run: BatchRunner,
    read: Callable[[Network, list[Example]], Sequence[np.ndarray]],
    groups: Iterable[Sequence[Example]],
) -> Iterator[np.ndarray | None]:
    """The rows of each group's sequences, joined; None for a group with no sequence."""
    listed = list(groups)
    outputs = run(read, [example for group in listed for example in group])
    joined = ([next(outputs) for _ in group] for group in listed)
    return (np.concatenate(parts) if parts[1:] else next(iter(parts), None) for parts in joined)


def ratio(total: float, count: float) -> float | None:
    return float(total / count) if count else None


def rounded(score: Any) -> float:
    """Six digits, which is about what fp32 holds."""
    return float(f"{float(score):.6g}")

"""What the fine-tuning tasks share: labelled records in, examples and a report out."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from lmcli.data.packing import Packed, pack
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.config import Head, ModelConfig
from lmcli.model.network import Network
from lmcli.tasks.base import Example, Predictor, Run
from lmcli.tasks.extremes import Extremes
from lmcli.tasks.features import FeatureCache
from lmcli.tasks.report import Report


@dataclass(frozen=True, kw_only=True)
class TaskSettings:
    # How a model reads and answers. These are stored with it.
    symmetric: bool = False
    long_text: str = "cut"
    overlap: int | None = None
    max_answer_length: int = 30
    no_answer: bool | None = None  # whether a text may lack the answer; None where the model does not say
    extremes: Extremes | float | None = None  # a share alone takes its cut-offs from the data that is scored
    multi_label: str | None = None
    class_weights: bool = False
    lm_weight: float = 0.0
    # These belong to one eval or predict.
    top: int | None = None
    min_score: float | None = None
    decode: str = "viterbi"


@dataclass(frozen=True)
class Bundle(Example):
    """Sequences with one loss between them, which no rank or micro-batch may split. It joins their ids and rows."""

    parts: tuple[Example, ...] = ()


def bundled(parts: Sequence[Example], **answer: Any) -> Example:
    if len(parts) == 1:
        return replace(parts[0], **answer)
    packed = pack(parts)
    return Bundle(packed.ids, packed.rows, parts=tuple(parts), **answer)


def parts_of(example: Example) -> tuple[Example, ...]:
    return example.parts if isinstance(example, Bundle) else (example,)


def sequences_of(examples: Iterable[Example]) -> list[Example]:
    return [part for example in examples for part in parts_of(example)]


def as_table(network: Network, values: Tensor, counts: np.ndarray, fill: float) -> Tensor:
    """[groups, largest count, ...] from the values of groups laid end to end."""
    width = int(counts.max())
    places = np.flatnonzero(np.arange(width) < counts[:, None])
    table = values.new_full((len(counts) * width, *values.shape[1:]), fill)
    return table.index_copy(0, network.tensor(places), values).unflatten(0, (len(counts), width))


def log_softmax(logits: np.ndarray, axis: int = -1) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=axis, keepdims=True)


class SupervisedTask(Predictor):
    shape: Shape
    head: ClassVar[Head]
    main_metric: ClassVar[str]  # picks the best epoch
    flags: ClassVar[tuple[str, ...]]  # of the options that only some tasks take, those that this one does
    name: ClassVar[str]  # in messages

    def __init__(
        self, tokenizer: Tokenizer, max_length: int, config: ModelConfig, settings: TaskSettings | None = None
    ):
        super().__init__(tokenizer, max_length)
        self.config = config
        self.labels = config.labels
        self.settings = settings or TaskSettings()
        self.features: FeatureCache | None = None  # stands in for a frozen transformer

    @staticmethod
    @abstractmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        """The outputs of a head for this training split."""

    @abstractmethod
    def training_examples(self, records: Sequence[Record]) -> list[Example]: ...

    @abstractmethod
    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[Run], Report]:
        """Check and encode labelled records now, to score them later. `known_to` names whose labels count."""

    @abstractmethod
    def shown_targets(self, example: Example) -> dict[str, Any]: ...

    @abstractmethod
    def _logits(self, network: Network, hidden: Tensor, packed: Packed) -> Tensor: ...

    @abstractmethod
    def _summed_loss(self, network: Network, logits: Tensor, examples: Sequence[Example]) -> Tensor: ...

    def _target_count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def prepare_head(self, network: Network, is_new: bool) -> None:
        """Suit the classifier to the training examples, before the first step."""

    def reading(self, given: ReadOptions) -> ReadOptions:
        return given

    def _is_unsure(self, score: float) -> bool:
        return score < (self.settings.min_score or 0)

    def _forward(self, network: Network, sequences: Sequence[Example]) -> tuple[Tensor, Packed]:
        packed = pack(sequences)
        hidden = network(packed) if self.features is None else network.tensor(self.features.rows(sequences))
        return self._logits(network, hidden, packed), packed

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        counts = [self._target_count(examples)]
        return [*counts, sum(len(part) - 1 for part in sequences_of(examples))] if self.settings.lm_weight else counts

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        """The task's loss and, as in GPT-1, that of predicting each next token of the same sequences."""
        sequences = sequences_of(examples)
        if not self.settings.lm_weight:
            return [self._summed_loss(network, self._forward(network, sequences)[0], examples)]
        packed = pack(sequences)
        every = network(replace(packed, rows=np.arange(len(packed.ids)), row_offsets=packed.offsets))
        logits = self._logits(network, every.index_select(0, network.tensor(packed.rows)), packed)
        targets = np.flatnonzero(packed.positions)
        before = every.index_select(0, network.tensor(targets - 1))
        lm_loss = network.lm_loss(before, network.tensor(packed.ids[targets]))
        return [self._summed_loss(network, logits, examples), self.settings.lm_weight * lm_loss]

"""What the fine-tuning tasks share: labelled records in, examples and a report out."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from lmcli import events
from lmcli.data.packing import Packed, pack
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.splits import evaluation_split
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.config import Head, ModelConfig, Problem
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.fields import Options
from lmcli.options.inference import EvalOptions
from lmcli.options.shared import HeadOptions
from lmcli.options.training import FinetuneOptions
from lmcli.tasks.base import BatchRunner, EvalRunner, Example, Predictor
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.own_data import named_by_its_use, own_split
from lmcli.tasks.supervised.common.extremes import Extremes
from lmcli.tasks.supervised.common.features import FeatureCache
from lmcli.tasks.supervised.common.fitted_head import AfterFit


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
    thresholds: list[float] | None = None  # from which a text has each of several labels
    window_words: int | None = None  # about the most in a text that a tagger was trained on
    class_weights: bool = False
    lm_weight: float = 0.0
    prompt: str | None = None  # the template of a text that is answered with another
    answer_separator: str | None = None  # between the two, for a decoder with no chat template
    longest_answer: int | None = None  # in tokens, among the training data
    # These belong to one eval or predict.
    top: int | None = None
    min_score: float | None = None
    decode: str = "viterbi"

    def with_options(self, options: Options) -> Self:
        """Not `extremes`, whose option is a share without cut-offs."""
        return replace(self, **options.changed_among(*vars(self).keys() - {"extremes"}))

    def stored(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in ("top", "min_score", "decode")}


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
    gaps = np.subtract(logits, logits.max(axis=axis, keepdims=True), dtype=np.float64)
    return gaps - np.log(np.exp(gaps).sum(axis=axis, keepdims=True))


class SupervisedTask(Predictor):
    shape: Shape  # of its labelled records
    head: ClassVar[Head]
    main_metric: ClassVar[str]  # picks the best epoch
    flags: ClassVar[tuple[str, ...]] = ("errors", "split")
    is_finetuned = True
    # Its defaults under the `fast` recipe.
    batch, least_steps, most_epochs = 32, 400, 20
    usual_length: ClassVar[int | None] = None
    reads_two_texts = False  # whatever the data is
    is_calibrated = True  # which needs a report with `outputs`
    is_slow_to_score = False  # so that only the kept weights get more than `checkpoint_scorer`
    after_fit: ClassVar[AfterFit | None] = None  # of a task that has `fit_head`
    can_teach = False  # in `distill`, through `taught` and `logits_of`
    most_copies = 0  # altered ones of each text, for a student; they did not help a classifier of whole texts

    @classmethod
    def problem_of(cls, options: FinetuneOptions, records: Sequence[Record]) -> Problem:
        return "single_label_classification"

    @classmethod
    def settings_for(cls, train: Sequence[Record]) -> TaskSettings:
        """What the training data decides."""
        return TaskSettings()

    @classmethod
    def predictor(cls, model: StoredModel, options: HeadOptions) -> Self:
        """The model reads texts as it did in training, except where an option says otherwise."""
        own = model.settings if model.settings.get("task") == cls.name else {}
        stored = own.get("task_settings", {})
        extremes = stored.get("extremes") and Extremes(**stored["extremes"])
        settings = TaskSettings(**stored | {"extremes": extremes}).with_options(options)
        if (share := options.changed().get("extremes")) and not (extremes and extremes.share == share):
            events.note("The model has no cut-offs for this --extremes, so they come from the data that is scored.")
            settings = replace(settings, extremes=share)
        length = model.sequence_length(options.max_length, own.get("max_length", cls.usual_length))
        task = cls(model.tokenizer, length, model.config, settings)
        if cls.head == "sequence":
            task.takes_pairs = model.settings.get("pairs")
        return task

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        task = cls.predictor(model, options)
        if options.data is None:
            split = own_split(model, cls.name, cls.shape, options)
        else:
            split = evaluation_split(str(options.data), cls.shape, task.reading(options.reading), split=options.split)
            split = named_by_its_use(split, model)
        first, pairs = split.records[0], task.takes_pairs
        if pairs is not None and pairs != bool(first.text_pair):
            wanted = (
                "pairs of texts. Name the second with --pair-column" if pairs else "single texts, and these are pairs"
            )
            raise InputError(f"the model was trained on {wanted}.", first.source)
        score = task.scorer(split.records, "the model's")
        task.report_cuts("texts")
        return split.name, [score(run)]

    def __init__(self, tokenizer: Tokenizer, max_length: int, config: ModelConfig, settings: TaskSettings):
        super().__init__(tokenizer, max_length)
        self.config = config
        self.labels = config.labels
        self.settings = settings
        self.features: FeatureCache | None = None  # stands in for a frozen transformer

    @staticmethod
    @abstractmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        """The outputs of a head for this training split."""

    @abstractmethod
    def training_examples(self, records: Sequence[Record]) -> Sequence[Example]: ...

    @abstractmethod
    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[BatchRunner], Report]:
        """Check and encode labelled records now, to score them later. `known_to` names whose labels count."""

    def checkpoint_scorer(self, records: Sequence[Record]) -> Callable[[BatchRunner], Report]:
        """For dev data during training. It must give `main_metric` and the loss."""
        return self.scorer(records, "the training data's")

    def adapt_to(self, train: Sequence[Record]) -> None:
        """Settle the settings and config that depend on the training data's tokens, before any example is made."""

    @abstractmethod
    def shown_targets(self, example: Example) -> dict[str, Any]: ...

    def _logits(self, network: Network, hidden: Tensor, packed: Packed) -> Tensor:
        return network.token_logits(hidden, packed)

    @abstractmethod
    def _summed_loss(self, network: Network, logits: Tensor, examples: Sequence[Example]) -> Tensor: ...

    def target_count(self, examples: Sequence[Example]) -> int:
        return len(examples)

    def taught(self, records: Sequence[Record], run: BatchRunner) -> tuple[list[Record], np.ndarray]:
        """The records with the model's answers as their labels, and its logits [texts or words, labels]."""
        raise NotImplementedError

    def logits_of(self, network: Network, examples: Sequence[Example]) -> Tensor:
        """A row for each of the examples' targets."""
        return self._forward(network, examples)[0]

    def prepare_head(self, network: Network, is_new: bool) -> None:
        """Suit the classifier to the training examples, before the first step."""

    def adapt_to_few_examples(self) -> list[Example]:
        """For a run under `after_fit.few_examples`. Gives more examples to train on, which the fit does not get."""
        return []

    def fit_head(self, network: Network, examples: Sequence[Example], run: BatchRunner) -> None:
        """Set a new classifier in closed form, from the features that its `training_examples` have now."""
        raise NotImplementedError

    def scaled_output(self, output: np.ndarray, factor: float) -> np.ndarray:
        """What the runner would have given for a sequence, had the classifier's weights been `factor` times theirs."""
        return output * factor

    def reading(self, given: ReadOptions) -> ReadOptions:
        return given

    def _is_unsure(self, score: float) -> bool:
        return score < (self.settings.min_score or 0)

    def _forward(self, network: Network, sequences: Sequence[Example]) -> tuple[Tensor, Packed]:
        packed = pack(sequences)
        hidden = network(packed) if self.features is None else network.tensor(self.features.rows(sequences))
        return self._logits(network, hidden, packed), packed

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        counts = [self.target_count(examples)]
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

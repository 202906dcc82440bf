"""Classification from the labels' names: an entailment model judges whether a text implies each label's hypothesis."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np

from lmcli import events
from lmcli.data.compact import OnDemand, Ragged
from lmcli.data.readers.columns import listed
from lmcli.data.readers.examples.labels import label_key
from lmcli.data.records import Record
from lmcli.data.splits import evaluation_split
from lmcli.errors import InputError
from lmcli.model.config import Problem
from lmcli.model.files.stored import StoredModel
from lmcli.options.inference import EvalOptions, InferenceOptions
from lmcli.options.shared import HeadOptions
from lmcli.tasks.base import BatchRunner, EvalRunner, Example, texts_of
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.own_data import NAME_DATA
from lmcli.tasks.prompting.prompt import Template, check_words, label_words
from lmcli.tasks.supervised.classify import Classification
from lmcli.tasks.supervised.common.base import SupervisedTask, TaskSettings
from lmcli.tasks.supervised.common.multi_label import MultiLabel
from lmcli.tasks.supervised.common.whole_text import Ids, WholeTextTask, even_windows

_HYPOTHESIS = "This example is {label}."
_CACHED_HYPOTHESES = 16384


def _output_named(start: str, labels: Sequence[str]) -> int | None:
    return next((at for at, label in enumerate(labels) if label.lower().startswith(start)), None)


def judges_entailment(model: StoredModel) -> bool:
    config = model.config
    is_classifier = config.problem == "single_label_classification" and not Classification.lack(config)
    return (
        is_classifier
        and model.settings.get("pairs") is not False
        and _output_named("entail", config.labels) is not None
    )


def _hypothesis(template: str | None) -> Template:
    hypothesis = Template(_HYPOTHESIS if template is None else template)
    if "label" not in hypothesis.fields or "text" in hypothesis.fields:
        raise InputError(
            f"an entailment model's --prompt is a claim about the text, with {{label}} and without {{text}}, "
            f"such as '{_HYPOTHESIS}'"
        )
    return hypothesis


class _ByEntailment(WholeTextTask):
    """A classifier whose logit for a label comes from the pair of the text and that label's hypothesis."""

    flags: ClassVar[tuple[str, ...]] = (
        *SupervisedTask.flags,
        *("prompt", "label_words", "multi_label", "long_text", "top", "min_score"),
    )
    is_finetuned = False

    @classmethod
    def kind_for(cls, problem: Problem) -> Any:
        return cls

    @classmethod
    def predictor(cls, model: StoredModel, options: HeadOptions) -> Self:
        assert isinstance(options, InferenceOptions)
        return cls(Classification.predictor(model, options), options.prompt, options.label_words)

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        if options.data is None:
            raise InputError(f"an entailment model has no labelled texts of its own. {NAME_DATA}")
        _hypothesis(options.prompt)  # before any data is read
        split = evaluation_split(str(options.data), cls.shape, options.reading, split=options.split)
        judge = Classification.predictor(model, options)
        return split.name, [_scorer_by_names(judge, split.records, options.prompt, options.label_words)(run)]

    def __init__(self, judge: Classification, prompt: str | None, given: str | None, labelled: Sequence[Record] = ()):
        """`judge` is the model with its own labels, and `given` is --label-words."""
        is_multi = isinstance(self, MultiLabel)
        self._hypothesis, self._words = _hypothesis(prompt), label_words(given, labelled, fewest=1 if is_multi else 2)
        check_words(judge.tokenizer, list(self._words.values()))
        problem = "multi_label_classification" if is_multi else "single_label_classification"
        config = replace(judge.config, labels=tuple(self._words), extra={"problem_type": problem})
        kept = {name: getattr(judge.settings, name) for name in ("long_text", "top", "min_score")}
        super().__init__(judge.tokenizer, judge.max_length, config, TaskSettings(**kept))
        self.takes_pairs = "text_pair" in self._hypothesis.fields or None
        self._entailment, contradiction = (_output_named(start, judge.labels) for start in ("entail", "contradict"))
        self._denial = contradiction if contradiction is not None else -1 if self._entailment == 0 else 0
        self._ids = lru_cache(_CACHED_HYPOTHESES)(lambda text: self.tokenizer.encode_ids([text])[0])

    def _hypotheses(self, record: Record) -> list[Ids]:
        return [self._ids(self._hypothesis.filled(record, word)) for word in self._words.values()]

    def problem(self, record: Record) -> str | None:
        if record.text_pair and {*self._hypothesis.fields} == {"label"}:
            return (
                "has two texts, and labels are given to one. Name it with --text-column, or repeat that to join both."
            )
        if problem := self._hypothesis.problem(record):
            return problem
        if (longest := max(map(len, self._hypotheses(record)))) >= self.room(pair=True):
            return f"has no room in {self.max_length} tokens beside a hypothesis of {longest}. Shorten --prompt."
        return None

    def _pairs(self, premise: Ids, hypotheses: list[Ids]) -> list[Example]:
        """Only the premise is cut. In windows, every label gets the same ones."""
        room = self.room(pair=True)
        is_windowed = self.settings.long_text == "windows"
        parts = even_windows(premise, room - max(map(len, hypotheses))) if is_windowed else [premise]
        pairs = (self.tokenizer.wrap(part[: room - len(own)], own) for part in parts for own in hypotheses)
        return [self._sequence(*pair) for pair in pairs]

    def _encode(self, records: Sequence[Record]) -> Sequence[list[Example]]:
        is_windowed = self.settings.long_text == "windows"
        premises = Ragged(self.ids_of(texts_of(records), None if is_windowed else self.overlong))
        longest = np.array([max(map(len, self._hypotheses(record))) for record in records])
        self.counts["windowed" if is_windowed else "cut"] += int((premises.lengths + longest > self.room(True)).sum())
        return OnDemand(len(records), lambda at: self._pairs(premises[at], self._hypotheses(records[at])))

    def _logit_rows(self, groups: Sequence[Sequence[Example]], run: BatchRunner) -> Iterator[np.ndarray]:
        """Labels compete by their logits of entailment. Or each stands alone, against its own denial."""
        for logits in self._logits_of(groups, run):  # [windows * labels, the model's outputs]
            own = logits[:, self._entailment] - (logits[:, self._denial] if isinstance(self, MultiLabel) else 0)
            yield own.reshape(-1, len(self.labels)).mean(axis=0, dtype=np.float64)

    def _scorer(
        self, records: Sequence[Record], grade: Callable[[Any], Report], **more: Any
    ) -> Callable[[BatchRunner], Report]:
        for record in records:
            if problem := self.problem(record):
                raise InputError(problem, record.source, record.line)
        return super()._scorer(records, grade, prompt=self._hypothesis.template, label_words=self._words, **more)


class EntailedLabel(_ByEntailment, Classification):
    variant = "classify by entailment"


class EntailedLabels(_ByEntailment, MultiLabel):
    variant = "multi-label classify by entailment"


def _one_for_each_label(records: Sequence[Record]) -> Sequence[Record]:
    if records[0].labels is None:
        return records
    return [replace(record, label=label) for record in records for label in record.labels or ()]


def _scorer_by_names(
    judge: Classification, records: Sequence[Record], prompt: str | None = None, given: str | None = None
) -> Callable[[BatchRunner], Report]:
    kind = EntailedLabel if records[0].labels is None else EntailedLabels
    task = kind(judge, prompt, given, _one_for_each_label(records))
    score = task.scorer(records, "those in --label-words")
    task.report_cuts("texts")
    return score


class EntailmentOrNames(Classification):
    """For `eval` with no flag that decides: single texts with labels that are not the model's get them by name."""

    _was_trained_on_pairs = False

    @classmethod
    def predictor(cls, model: StoredModel, options: HeadOptions) -> Self:
        task = super().predictor(model, options)
        task._was_trained_on_pairs, task.takes_pairs = bool(task.takes_pairs), None
        return task

    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[BatchRunner], Report]:
        if self.settings.extremes or any(record.text_pair for record in records):
            return super().scorer(records, known_to)
        found = {label_key(record.label or "") for record in _one_for_each_label(records)}
        are_own, are_indices = found <= {*map(label_key, self.labels)}, found <= {*map(str, range(len(self.labels)))}
        if not (are_own or are_indices):
            events.note(
                f"The labels are not the model's, so it judges '{_HYPOTHESIS}' for each. --prompt changes that."
            )
            return _scorer_by_names(self, records)
        way_out = "Name the second with --pair-column, or give the labels words with --label-words 0=bad,1=good."
        if self._was_trained_on_pairs:
            raise InputError(f"the model was trained on pairs of texts. {way_out}", records[0].source)
        events.warn(f"The model judges pairs of texts as {listed(self.labels)}, and these are single. {way_out}")
        return super().scorer(records, known_to)

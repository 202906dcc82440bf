"""A model that is loaded once and answers often. `predict`, `eval` and the corpus filter are built on it."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, overload

import numpy as np

from lmcli.data.in_memory import is_one_record, rows_of
from lmcli.data.readers import records_of
from lmcli.data.records import Record, Shape
from lmcli.errors import InputError
from lmcli.inference.runner import Runner
from lmcli.inference.streaming import answers, arrived_chunks, shared_chunks
from lmcli.model.files.stored import StoredModel
from lmcli.model.placement import Placement
from lmcli.model.quantisation import quantise
from lmcli.options.fields import as_tuple, flag_name, options_of
from lmcli.options.inference import AnswerOptions, EvalOptions
from lmcli.options.shared import ModelOptions
from lmcli.runtime.device import selected
from lmcli.store.vectors import to_seven_places
from lmcli.tasks.base import BatchRunner, Prediction, Predictor
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.prompting.plan import prompted_task
from lmcli.tasks.registry import check_flags, task_of_model

Answer = tuple[Record, Prediction | None, InputError | None]


def with_lists(prediction: Prediction | None) -> Prediction | None:
    """An embedding stays an array for as long as it can, since numbers in a list are slow to pass on."""
    for name, value in (prediction or {}).items():
        if prediction and isinstance(value, np.ndarray):
            prediction[name] = to_seven_places(value).tolist()
    return prediction


class Model:
    """What `lmcli.load` returns. `task` names what it answers, and `labels` are those of its head."""

    def __init__(self, stored: StoredModel, options: AnswerOptions | EvalOptions, placement: Placement):
        command = "eval" if isinstance(options, EvalOptions) else "predict"
        spec = prompted_task(stored, options) or task_of_model(options.task, stored, command)
        self.task, self.spec = spec.name, spec.kind_for(stored.config.problem)
        check_flags([self.spec], options, command)
        placement.check_shared(options.examples)
        self.stored, self.labels, self._options, self._ranks = stored, stored.config.labels, options, placement.ranks
        with selected(placement.hardware.device):
            self._runner = Runner(placement.place(stored.network))
        if placement.hardware.precision == "int8":
            quantise(stored)
        self._turn = threading.Lock()  # one call at a time has the cores, and the predictor's counts

    def __repr__(self) -> str:
        return f"<lmcli.Model {self.stored.name!r} for {self.task}>"

    def with_options(self, **changes: Any) -> Self:
        """The same network, answering with other options or for another task. Nothing is loaded again."""
        if fixed := changes.keys() & {option.name for option in options_of(ModelOptions)} - {"max_length"}:
            raise InputError(f"{flag_name(min(fixed))} is settled when a model is loaded. Load it again.")
        other = copy.copy(self)
        other._options = options = replace(self._options, **changes)
        spec = prompted_task(self.stored, options) or task_of_model(options.task, self.stored, "predict")
        other.task, other.spec = spec.name, spec.kind_for(self.stored.config.problem)
        check_flags([other.spec], AnswerOptions(**changes), "predict")
        assert isinstance(options, AnswerOptions)
        other.predictor = other.spec.predictor(self.stored, options)
        return other

    @property
    def runner(self) -> BatchRunner:
        return self._runner

    @property
    def input_shape(self) -> Shape | None:
        """A chat's records are read as those that it could be trained on: an instruction with its input, say."""
        return "target" if self._options.changed_among("chat", "system") else self.spec.input_shape

    @cached_property
    def predictor(self) -> Predictor:
        assert isinstance(self._options, AnswerOptions)
        return self.spec.predictor(self.stored, self._options)

    @overload
    def predict(self, texts: str | Mapping[str, Any]) -> Prediction | None: ...

    @overload
    def predict(self, texts: Iterable[Any]) -> list[Prediction | None]: ...

    def predict(self, texts: Any) -> Prediction | list[Prediction | None] | None:
        """One text or record gives one prediction, and any iterable of them a list. An empty text gives None."""
        records = records_of(rows_of(texts), self._options.reading, bool(self.predictor.takes_pairs), self.input_shape)
        chunks = list(arrived_chunks(map(self.asked, records), is_live=False))  # the caller's code runs unlocked
        with self._turn:
            found = [{"error": str(error)} if error else with_lists(own) for _, own, error in self.answers(chunks)]
        return found[0] if is_one_record(texts) else found

    def asked(self, record: Record) -> Record:
        """A question or options that were given once hold for every record."""
        for name, flag in (("question", "question"), ("choices", "choice")):
            given = list(as_tuple(getattr(self._options, flag)))
            if not given or record.error or not (record.text or "").strip():
                continue
            if getattr(record, name):
                record.error = InputError(f"has its own '{name}'. Leave out --{flag}.", record.source, record.line)
            else:
                setattr(record, name, given[0] if name == "question" else given)
                record.fields = record.fields | {name: getattr(record, name)}
        return record

    def predictions(self, records: list[Record]) -> list[Prediction | None]:
        """Of records that are known to be sound."""
        return self.predictor.predict(records, self._runner) if records else []

    def answers(self, chunks: Iterable[list[Record]]) -> Iterator[Answer]:
        """One stream of records, which only the leader among ranks reads."""
        keep_errors = "on_error" in self._options.changed()
        return answers(shared_chunks(iter(chunks), self._ranks), self.predictor, self._runner, self._ranks, keep_errors)

    def reports(self) -> tuple[str, list[Report]]:
        """The name of the split that was scored, and a report for each count of shots."""
        assert isinstance(self._options, EvalOptions)
        return self.spec.reports(self.stored, self._options, Runner(self.stored.network, self._ranks, "Scoring"))

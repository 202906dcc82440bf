"""The task that runs a fine-tuned head, from the options and from what the model stores."""

import hashlib
from dataclasses import asdict, fields, replace
from typing import Any

from lmcli import events
from lmcli.data.records import ReadOptions
from lmcli.data.splits import Split
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig, Problem
from lmcli.stages.inputs import ModelSource
from lmcli.stages.options import RecordOptions, flag_name
from lmcli.tasks.choice import MultipleChoice
from lmcli.tasks.classify import Classification
from lmcli.tasks.extremes import Extremes
from lmcli.tasks.multi_label import MultiLabel
from lmcli.tasks.ner import EntityRecognition
from lmcli.tasks.qa import QuestionAnswering
from lmcli.tasks.regression import Regression
from lmcli.tasks.supervised import SupervisedTask, TaskSettings
from lmcli.tasks.tag import Tagging

SUPERVISED_TASKS: dict[str, type[SupervisedTask]] = {
    "classify": Classification,
    "ner": EntityRecognition,
    "tag": Tagging,
    "qa": QuestionAnswering,
    "choice": MultipleChoice,
}
_CLASSIFY: dict[Problem, type[SupervisedTask]] = {
    "single_label_classification": Classification,
    "multi_label_classification": MultiLabel,
    "regression": Regression,
}
_KINDS = tuple(dict.fromkeys((*_CLASSIFY.values(), *SUPERVISED_TASKS.values())))
_OF_ONE_COMMAND = ("top", "min_score", "decode")


def task_kind(task: str, problem: Problem) -> type[SupervisedTask]:
    return _CLASSIFY[problem] if task == "classify" else SUPERVISED_TASKS[task]


def _given(options: RecordOptions) -> dict[str, Any]:
    return {item.name: value for item in fields(options) if (value := getattr(options, item.name)) != item.default}


def check_flags(kind: type[SupervisedTask], options: RecordOptions) -> None:
    for name in _given(options):
        takers = [other.name for other in _KINDS if name in other.flags]
        if takers and name not in kind.flags:
            raise InputError(f"{flag_name(name)} does not apply to {kind.name}, only to {', '.join(takers)}.")


def with_options(settings: TaskSettings, options: RecordOptions) -> TaskSettings:
    names = {item.name for item in fields(TaskSettings)} - {"extremes"}  # the option is a share, without cut-offs
    return replace(settings, **{name: value for name, value in _given(options).items() if name in names})


def settings_as_json(settings: TaskSettings) -> dict[str, Any]:
    return {name: value for name, value in asdict(settings).items() if name not in _OF_ONE_COMMAND}


def _stored_settings(task: str, source: ModelSource) -> TaskSettings:
    stored = source.settings.get("task_settings", {}) if source.settings.get("task") == task else {}
    return TaskSettings(**stored | {"extremes": stored.get("extremes") and Extremes(**stored["extremes"])})


def stored_reading(settings: dict[str, Any]) -> ReadOptions:
    stored = settings["read_options"]
    return ReadOptions(**stored | {name: tuple(stored.get(name, ())) for name in ("text_columns", "choice_columns")})


def supervised_task(
    task: str, source: ModelSource, config: ModelConfig, max_length: int, options: RecordOptions
) -> SupervisedTask:
    """For eval and predict. An option takes the place of the stored setting."""
    kind = task_kind(task, config.problem)
    check_flags(kind, options)
    settings = with_options(_stored_settings(task, source), options)
    share, stored = getattr(options, "extremes", None), settings.extremes
    if share is not None and not (isinstance(stored, Extremes) and stored.share == share):
        events.note("The model has no cut-offs for this --extremes, so they come from the data that is scored.")
        settings = replace(settings, extremes=share)
    supervised = kind(source.tokenizer, max_length, config, settings)
    if task == "classify":
        supervised.takes_pairs = source.settings.get("pairs")
    return supervised


def content_hash(split: Split) -> str:
    """Of the records as read, so that it also covers a pipe, and the share that was held out."""
    digest = hashlib.sha256()
    for record in split.records:
        digest.update(ascii((record.text, record.text_pair, record.label, record.tokens, record.tags)).encode())
        digest.update(ascii([tuple(entity) for entity in record.entities or ()]).encode())
        # Only where there are any, so that the hashes in stored runs hold.
        if any(more := (record.labels, record.question, record.answers, record.choices)):
            digest.update(ascii(more).encode())
    return digest.hexdigest()

"""The tasks that a language model does with no training: from their flags to a predictor, or to scores."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import ClassVar

from lmcli import events
from lmcli.data.files.names import logical_suffix
from lmcli.data.records import Record, Shape
from lmcli.data.splits import Split, evaluation_split, has_splits
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.options.inference import AnswerOptions, EvalOptions, InferenceOptions
from lmcli.tasks.base import EvalRunner, Predictor, Task
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.own_data import NAME_DATA
from lmcli.tasks.prompting.entailment import EntailedLabel, EntailedLabels, EntailmentOrNames, judges_entailment
from lmcli.tasks.prompting.prompt import Prompt, Template, check_words, label_words
from lmcli.tasks.prompting.prompted import Prompted, Questions
from lmcli.tasks.prompting.shots import parse_shots
from lmcli.tasks.scoring.score import PairLikelihood, TargetLikelihood
from lmcli.tasks.supervised.common.extremes import Extremes

_FLAGS = ("prompt", "shots", "examples", "top", "min_score", "errors", "split")


def _single_labelled(records: list[Record]) -> list[Record]:
    if records[0].labels is not None:
        raise InputError("has several labels for a text, and a prompt picks one. Fine-tune for it.", records[0].source)
    return records


class _PromptPlan:
    """Checks what was typed, before any data is read."""

    def __init__(self, shape: Shape, model: StoredModel, options: InferenceOptions):
        self._shape, self._model, self._options = shape, model, options
        self._prompt = Prompt(
            options.prompt, for_choices=shape == "choice", is_answered=model.config.kind == "encoder-decoder"
        )
        self.counts = None if options.shots is None else parse_shots(options.shots)
        self.wants_shots = options.examples is not None if self.counts is None else any(self.counts)

    def read_examples(self, place: object, input: object) -> list[Record]:
        """With the flags of the input; in a file of another type, with only those that name columns."""
        reading = self._options.reading
        if logical_suffix(Path(str(place))) != logical_suffix(Path(str(input))):
            reading = replace(reading, input_format=None, encoding=None, sheet=None, separator=None)
        return _single_labelled(evaluation_split(str(place), self._shape, reading, split="train").records)

    def askers(self, examples: Sequence[Record], scored: Sequence[Record] = ()) -> Iterator[tuple[int, Prompted]]:
        """One for each count of shots. With `--examples` and no `--shots`, all of them are shots."""
        options, tokenizer = self._options, self._model.tokenizer
        words = None if self._shape == "choice" else label_words(options.label_words, [*examples, *scored])
        questions = Questions(self._prompt, words)
        check_words(tokenizer, list((words or {}).values()))
        shots = questions.shots(examples, options.seed) if self.wants_shots else []
        counts = self.counts or [len(shots)]
        if max(counts) > len(shots):
            cause = f"has {len(shots):,} different examples, too few for --shots {max(counts)}."
            raise InputError(cause, examples[0].source)
        if shots:
            events.note(f"Shots: drawn from the {len(shots):,} of {examples[0].source}, with seed {options.seed}.")
        length, config = self._model.sequence_length(options.max_length), self._model.config
        answering = options.changed_among("calibrate", "top", "min_score")
        for count in counts:
            yield count, Prompted(tokenizer, length, config, questions, shots, count, **answering)

    def default_examples(self, data: str, scored: Split) -> list[Record]:
        if not has_splits(data) or scored.name == "train":
            events.note(
                "The shots come from the scored data, and never hold the question. --examples names other data."
            )
            return scored.records
        try:
            return self.read_examples(data, data)
        except InputError as error:
            cause = f"{error.cause} The shots come from the train split, unless --examples names a file."
            raise InputError(cause, error.path, error.line) from None


class PromptedLabel(Task):
    name = view = "classify"
    variant = "classify with --prompt"
    shape: Shape = "text"
    flags: ClassVar[tuple[str, ...]] = (*_FLAGS, "label_words", "calibrate", "extremes")

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        plan = _PromptPlan(cls.shape, model, options)
        if plan.counts and len(plan.counts) > 1:
            raise InputError("predict takes one count for --shots. `lmcli eval` compares several.")
        if plan.wants_shots and options.examples is None:
            raise InputError("--shots needs labelled examples to draw from. Name a file with --examples.")
        input = getattr(options, "input", options.examples)
        return next(plan.askers([] if options.examples is None else plan.read_examples(options.examples, input)))[1]

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        if options.data is None:
            raise InputError(f"a language model has no labelled data of its own. {NAME_DATA}")
        data, plan = str(options.data), _PromptPlan(cls.shape, model, options)
        split = evaluation_split(data, cls.shape, options.reading, split=options.split)
        records, examples, protocol, reports = _single_labelled(split.records), [], {}, []
        if options.examples is not None:
            examples = plan.read_examples(options.examples, data)
        elif plan.wants_shots:
            examples = plan.default_examples(data, split)
        if options.extremes is not None:
            extremes = Extremes.of(records, options.extremes)
            records, examples = extremes.classes(records), examples and extremes.classes(examples)
            protocol["extremes"] = asdict(extremes) | {"left_out": len(split.records) - len(records)}
        for count, asker in plan.askers(examples, records):
            run.activity = f"Scoring, {count}-shot"
            reports.append(asker.evaluate(records, asker.questions.answers(records), run))
            reports[-1].protocol |= protocol | ({"seed": options.seed} if count else {})
        return split.name, reports


class PromptedChoice(PromptedLabel):
    name = view = shape = input_shape = "choice"
    variant = "choice by a language model"
    flags = (*_FLAGS, "choice", "choice_column")


def _wants_text(model: StoredModel, options: InferenceOptions) -> bool:
    """Whether the model is to write its answer, so that a `--prompt` is only the template of its input."""
    if (options.task or model.settings.get("task")) == "seq2seq":
        return True
    has_options = options.changed_among("label_words", "choice", "choice_column")
    picks = has_options or options.task in ("classify", "choice") or "label" in Template(options.prompt).fields
    return model.config.kind == "encoder-decoder" and not picks


def _entailment_task(options: InferenceOptions) -> type[Task] | None:
    if options.multi_label is not None:
        return EntailedLabels
    if options.changed_among("prompt", "label_words"):
        return EntailedLabel
    return EntailmentOrNames if isinstance(options, EvalOptions) else None


def prompted_task(model: StoredModel, options: InferenceOptions) -> type[Task] | None:
    """The task, if a model is to answer in a way that it was not trained for: mostly, by filling a blank."""
    name = options.task or ("choice" if options.changed_among("choice", "choice_column") else "classify")
    has_lm = "lm" in model.config.heads
    writes_answers = has_lm and model.config.kind == "encoder-decoder"
    if name == "score" and writes_answers and isinstance(options, AnswerOptions):
        return PairLikelihood if options.pair_column else TargetLikelihood
    # A model with both heads fills the blank of a prompt that holds the text.
    is_cloze = has_lm and {*Template(options.prompt).fields} - {"label"}
    if name == "classify" and judges_entailment(model) and not is_cloze:
        return _entailment_task(options)
    if _wants_text(model, options):
        return None
    if options.prompt is None and options.label_words and name == "classify" and writes_answers:
        raise InputError("--label-words needs a question to answer, such as --prompt '{text} Is this good or bad?'.")
    if options.prompt is None:
        return PromptedChoice if name == "choice" and has_lm and model.config.classifier is None else None
    if name not in ("classify", "choice"):
        raise InputError(f"--prompt is for classify and choice, and the task here is {name}.")
    if not has_lm:
        cause = "has no language-model head to answer a --prompt. Leave that out, or name a pretrained model."
        raise InputError(cause, model.name)
    return PromptedChoice if name == "choice" else PromptedLabel

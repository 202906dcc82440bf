"""Writing one text for another: translations, summaries, and answers to instructions or conversations."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch import Tensor

from lmcli import events
from lmcli.data.packing import Packed
from lmcli.data.readers.source import counted
from lmcli.data.records import ReadOptions, Record
from lmcli.data.tokenizer.coverage import lost_characters
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import InferenceOptions
from lmcli.options.shared import HeadOptions
from lmcli.tasks.base import BatchRunner, Example, Prediction, joined_targets, read_target_scores, rounded, texts_of
from lmcli.tasks.generating.completion import GENERATION_FLAGS, Completion
from lmcli.tasks.metrics.generated_text import TextMetrics
from lmcli.tasks.metrics.intervals import ratios
from lmcli.tasks.metrics.mistakes import mistake
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.prompting.prompt import Prompt, Template
from lmcli.tasks.supervised.common.base import SupervisedTask
from lmcli.tasks.supervised.writing.fitting import Fitting
from lmcli.tasks.supervised.writing.layouts import AnswerLayout, Chat, OneLine, TwoStacks

_SEPARATOR = "\nAnswer:"
_SENTINEL = "<extra_id_0>"
_LONGER_ANSWERS = 1.5  # times the longest target, which is how much a fine-tuned model may write
_MOST_CHARACTERS_NAMED = 8


def _targets(records: Sequence[Record]) -> list[str]:
    return [(record.target or "").strip() for record in records]


class Seq2Seq(SupervisedTask):
    name = "seq2seq"
    view = "clm"
    shape = input_shape = "target"
    pipeline = "text-generation"
    head = "lm"
    model_kinds = ("decoder", "encoder-decoder")
    main_metric = "loss"
    flags = (*SupervisedTask.flags, "prompt", *GENERATION_FLAGS)
    batch, least_steps, most_epochs = 16, 200, 10
    is_calibrated, is_slow_to_score = False, True
    _as_trained: ReadOptions | None = None
    _system: str | None = None

    @classmethod
    def is_meant_by(cls, config: ModelConfig) -> bool:
        return config.kind == "encoder-decoder" and "lm" in config.heads and not config.classifier

    @classmethod
    def predictor(cls, model: StoredModel, options: HeadOptions) -> Self:
        task = super().predictor(model, options)
        assert isinstance(options, InferenceOptions)
        writer = task.completion = Completion.of(model, replace(options, task=cls.name, max_length=task.max_length))
        writer.decoding = replace(writer.decoding, end_ids=tuple({*writer.decoding.end_ids, task._layout.end}))
        task._system, task.samples = writer.system, writer.samples
        if model.settings.get("task") == cls.name:
            task._as_trained = ReadOptions.of_run(model.settings)
        return task

    @staticmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        return ()

    def reading(self, given: ReadOptions) -> ReadOptions:
        return replace(given, as_trained=self._as_trained)

    @cached_property
    def _template(self) -> Template:
        return Prompt.for_text("{text}" if self.settings.prompt is None else self.settings.prompt)

    @cached_property
    def _separator(self) -> str | None:
        """For a decoder with no chat template. A prompt that ends in words of its own needs none."""
        if self.settings.answer_separator is not None:
            return self.settings.answer_separator
        if self.config.kind != "decoder" or self.tokenizer.has_chat_template:
            return None
        return "" if self._template.closing.strip(" ") else _SEPARATOR

    @cached_property
    def _layout(self) -> AnswerLayout:
        if self.config.kind == "encoder-decoder":
            return TwoStacks(self.tokenizer, self.config.decoder_start)
        return Chat(self.tokenizer) if self._separator is None else OneLine(self.tokenizer, self._separator)

    @property
    def _fitting(self) -> Fitting:
        return Fitting(self._layout, self._template, self.max_length, self.settings.longest_answer, self._system)

    @cached_property
    def completion(self) -> Completion:
        return Completion.with_defaults(
            self.tokenizer, self.max_length, self.config, self.config.generation["max_new_tokens"]
        )

    def adapt_to(self, train: Sequence[Record]) -> None:
        """The starting model's lengths, beams and penalties were for another task."""
        targets = _targets(train)
        longest = targets[int(np.argmax([len(ids) for ids in self.ids_of(targets, self.overlong)]))]
        tokens = len(next(self._layout.exchanges([[("user", "?")]], [longest])).answer)
        self.settings = replace(self.settings, answer_separator=self._separator, longest_answer=tokens)
        ends = [index for index in (self._layout.end, self.tokenizer.special.eos) if index is not None]
        generation = {"do_sample": False, "eos_token_id": list(dict.fromkeys(ends))}
        generation["max_new_tokens"] = min(self.max_length - 1, math.ceil(_LONGER_ANSWERS * tokens))
        if self.config.kind == "encoder-decoder" and self.tokenizer.prefix_length:
            generation["forced_bos_token_id"] = int(self.tokenizer.wrap([])[0][0])
        extra = {key: value for key, value in self.config.extra.items() if key != "task_specific_params"}
        self.config = replace(self.config, generation=generation, extra=extra)

    def problem(self, record: Record) -> str | None:
        second = record.fields.get("text_pair")
        if isinstance(second, str) and second not in record.whole_text and second != record.target:
            record = replace(record, text_pair=second)  # which must not be left out in silence
        problem = super().problem(record) if self.settings.prompt is None else self._template.problem(record)
        if not problem and record.messages and isinstance(self._layout, Chat):
            try:  # a template may refuse an order of roles
                next(self._fitting.exchanges([record], Counter(), answered=False))
            except InputError as error:
                return error.cause
        return problem

    def _check(self, records: Sequence[Record]) -> None:
        for record in records:
            if problem := self.problem(record):
                raise InputError(problem, record.source, record.line)
        if all(own.target != own.text and own.target in self._template.values(own) for own in records):
            raise InputError("--prompt holds the target itself. Leave out that field.", records[0].source)
        if lost := lost_characters(self.tokenizer, _targets(records)):
            named = ", ".join(map(repr, [own for own, _ in Counter("".join(lost)).most_common(_MOST_CHARACTERS_NAMED)]))
            events.warn(
                f"{records[0].source}: the model can never write {counted(len(lost), 'target')} of {len(records):,} "
                f"exactly, as its tokenizer lacks characters such as {named}."
            )

    def report_cuts(self, what: str) -> None:
        limit = f"--max-length {self.max_length}"
        if cut := self.counts["cut"]:
            events.warn(f"Cut {counted(cut, 'input')} to fit {limit}. A conversation loses its oldest turns first.")
        if cut := self.counts["cut answers"]:
            events.warn(f"Cut {counted(cut, 'target')} to fit {limit}, so the loss leaves out their ends.")
        if unfinished := self.counts["unfinished"]:
            self.completion.counts = Counter(unfinished=unfinished)
            self.completion.report_cuts(what)
        self.counts.clear()

    def training_examples(self, records: Sequence[Record]) -> list[Example]:
        self._check(records)
        return list(map(self._layout.example, self._fitting.exchanges(records, self.counts, answered=True)))

    def shown_targets(self, example: Example) -> dict[str, Any]:
        source = {} if example.source is None else {"source": list(map(self.tokenizer.token, example.source))}
        return source | {"rows": example.rows.tolist(), "answer": self.tokenizer.decode(example.targets)}

    def target_count(self, examples: Sequence[Example]) -> int:
        return sum(len(example.targets) for example in examples)

    def _logits(self, network: Network, hidden: Tensor, packed: Packed) -> Tensor:
        """The loss takes the states, so that the vocabulary's logits never exist all at once."""
        return hidden

    def _summed_loss(self, network: Network, logits: Tensor, examples: Sequence[Example]) -> Tensor:
        return network.lm_loss(logits, joined_targets(network, examples))

    def checkpoint_scorer(self, records: Sequence[Record]) -> Callable[[BatchRunner], Report]:
        examples = self.training_examples(records)
        counts = [len(example.targets) for example in examples]

        def score(run: BatchRunner) -> Report:
            losses = [-scores[:, 0].sum() for scores in run(read_target_scores, examples)]
            return Report.of(len(records), ratios("loss", losses, counts))

        return score

    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[BatchRunner], Report]:
        score_loss, targets = self.checkpoint_scorer(records), _targets(records)
        prompts = [exchange.prompt for exchange in self._fitting.exchanges(records, Counter(), answered=False)]
        metrics = TextMetrics(targets)

        def score(run: BatchRunner) -> Report:
            report, written = score_loss(run), [text.strip() for text in self.completion.complete(prompts, run)]
            self.completion.report_cuts("texts")
            for statistic in metrics.statistics(written):
                report.add(statistic)
            report.baseline = Report.of(len(records), *metrics.statistics(texts_of(records))).metrics
            report.protocol = {"max_length": self.max_length} | self._shown_format | self.completion.protocol
            report.protocol |= metrics.signatures() | {"baseline": "the input, copied"}
            report.mistakes = lambda: (
                mistake(record, target, text, None, error=rounded(100 - metrics.sentence_chrf(text, target)))
                for record, target, text in zip(records, targets, written, strict=True)
                if text != target
            )
            return report

        return score

    @property
    def _shown_format(self) -> dict[str, Any]:
        known = {"prompt": self.settings.prompt, "separator": self._separator, "chat": isinstance(self._layout, Chat)}
        return {name: value for name, value in known.items() if value}

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        prompts = [exchange.prompt for exchange in self._fitting.exchanges(records, self.counts, answered=False)]
        if self.config.encoder_layers and any(_SENTINEL in text for text in texts_of(records)):
            events.warn(f"A typed {_SENTINEL} is read as plain characters. To fill a gap, put {{label}} in --prompt.")
        self.completion.answered_before, self.completion.counts = self.answered_before, self.counts
        found = self.completion.predict_ids(prompts, run, records)
        return [own and own | {"completion": own["completion"].strip()} for own in found]


TASK = Seq2Seq

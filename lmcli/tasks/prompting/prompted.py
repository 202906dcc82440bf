"""Classification and multiple choice with no training: a language model fills the blank of a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from lmcli import events
from lmcli.data.records import Record
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.config import ModelConfig
from lmcli.tasks.base import BatchRunner, Prediction, Predictor, rounded
from lmcli.tasks.metrics.grading import choice_report, label_report
from lmcli.tasks.metrics.intervals import means
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.prompting.answers import EncoderDecoderBlanks
from lmcli.tasks.prompting.blanks import Blank, Blanks, DecoderBlanks, EncoderBlanks
from lmcli.tasks.prompting.prompt import Prompt
from lmcli.tasks.prompting.shots import BETWEEN_SHOTS, Shot, balanced_order, question_key, shots_for
from lmcli.tasks.supervised.common.base import log_softmax
from lmcli.tasks.supervised.common.labels import label_indices

_NO_CONTENT = ("N/A", "")


@dataclass(frozen=True)
class Questions:
    """How records become questions with options: each label's word, or with no `words`, a record's own choices."""

    prompt: Prompt
    words: dict[str, str] | None

    def options(self, record: Record) -> list[str]:
        return list(self.words.values()) if self.words else [choice.strip() for choice in record.choices or ()]

    def problem(self, record: Record) -> str | None:
        if len(self.options(record)) < 2:
            return "needs two or more options: a list in 'choices', or --choice or --choice-column for each."
        return self.prompt.problem(record)

    def answers(self, records: Sequence[Record]) -> list[int]:
        """The index of each record's right option. A record that cannot be asked is an error."""
        for record in records:
            if problem := self.problem(record):
                raise InputError(problem, record.source, record.line)
        if self.words is None:
            return [int(str(record.label)) for record in records]
        return label_indices(records, list(self.words), "those in --label-words")

    def shots(self, examples: Sequence[Record], seed: int) -> list[Shot]:
        def solved(record: Record, answer: int) -> Shot:
            (before, after), options = self.prompt.around_blank(record), self.options(record)
            return Shot(question_key(before, after, options), answer, before + options[answer] + after + BETWEEN_SHOTS)

        return balanced_order(map(solved, examples, self.answers(examples)), seed)


def _blanks_for(config: ModelConfig, tokenizer: Tokenizer, max_length: int, opening: str) -> Blanks:
    if config.kind == "encoder-decoder":
        return EncoderDecoderBlanks(tokenizer, config)
    return DecoderBlanks(tokenizer, max_length, opening) if config.kind == "decoder" else EncoderBlanks(tokenizer)


class Prompted(Predictor):
    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        config: ModelConfig,
        questions: Questions,
        shots: Sequence[Shot] = (),
        shot_count: int = 0,
        *,
        calibrate: bool = False,
        top: int | None = None,
        min_score: float | None = None,
    ):
        """`shots` are in the order of their use; those past `shot_count` stand in for one that is the question."""
        super().__init__(tokenizer, max_length)
        self.questions, self.top, self.min_score = questions, top, min_score
        self.takes_pairs = "text_pair" in questions.prompt.fields or None
        self._shots, self._shot_count = shots, shot_count
        self._room = self.room() + (config.kind == "decoder")  # it predicts the last token without reading it
        if self._room < 2:
            raise InputError(f"--max-length {max_length} leaves no room for a prompt and its answer.")
        self._size = cache(lambda shot: len(tokenizer.encode_ids([shot.text])[0]))
        ends = accumulate(map(self._size, shots[:shot_count]))
        self._most_shots = len(list(takewhile(lambda end: end < self._room, ends)))
        opening = "".join(shot.text for shot in shots[: self._most_shots]) + questions.prompt.opening
        self._likelihoods = _blanks_for(config, tokenizer, max_length, opening)
        self._calibrate = calibrate
        self._bias: np.ndarray | None = None

    def problem(self, record: Record) -> str | None:
        return self.questions.problem(record) or self._likelihoods.problem(
            self.questions.prompt.around_blank(record)[1]
        )

    def _blank(self, record: Record, is_counted: bool = True) -> Blank:
        """What does not fit loses whole shots, the last first. Only with none left is the question cut."""
        (before, after), options = self.questions.prompt.around_blank(record), self.questions.options(record)
        shots = shots_for(question_key(before, after, options), self._shots, self._most_shots)
        while True:
            blank = self._likelihoods.blank("".join(shot.text for shot in shots) + before, options, after)
            excess = len(blank) - self._room
            if excess <= 0 or not shots:
                break
            while excess > 0 and shots:
                excess -= self._size(shots.pop())
        if is_counted:
            self.counts.update(asked=1, shots=len(shots), short=int(len(shots) < self._shot_count), cut=int(excess > 0))
        return blank.cut(self._room) if excess > 0 else blank

    def _log_likelihoods(self, records: Sequence[Record], run: BatchRunner) -> list[np.ndarray]:
        return list(self._likelihoods(map(self._blank, records), run))

    def _log_probs(self, likelihoods: np.ndarray, run: BatchRunner) -> np.ndarray:
        """Calibration divides by what each label gets when the record's fields say nothing."""
        if self._calibrate and self._bias is None:
            empty = (dict.fromkeys(self.questions.prompt.fields, text) for text in _NO_CONTENT)
            blanks = [self._blank(Record(fields, "", 0, fields.get("text")), is_counted=False) for fields in empty]
            self._bias = np.logaddexp.reduce(list(map(log_softmax, self._likelihoods(blanks, run))))
        return log_softmax(likelihoods if self._bias is None else likelihoods - self._bias)

    def _shot_figures(self) -> dict[str, Any]:
        mean = self.counts["shots"] / max(1, self.counts["asked"])
        return {"shots": self._shot_count, "with_fewer_shots": self.counts["short"], "mean_shots": mean}

    def report_cuts(self, what: str) -> None:
        figures = self._shot_figures()
        if short := figures["with_fewer_shots"]:
            has_spare = len(self._shots) > self._shot_count
            events.warn(
                f"{short:,} {what} got fewer than {self._shot_count} shots (all got {figures['mean_shots']:.1f} on "
                f"average), since no more fit in {self.max_length} tokens"
                f"{'' if has_spare else ' or one was the question itself'}."
            )
        super().report_cuts(what)

    def evaluate(self, records: Sequence[Record], actual: Sequence[int], run: BatchRunner) -> Report:
        likelihoods = self._log_likelihoods(records, run)
        log_probs = [self._log_probs(values, run) for values in likelihoods]
        prompt, words = self.questions.prompt, self.questions.words
        if words:
            report = label_report(records, actual, np.stack(log_probs), list(words))
            if len(set(actual)) > 1 and len({values.argmax() for values in log_probs}) == 1:
                way_out = "Try other --label-words" + ("" if self._calibrate else ", or --calibrate")
                events.warn(f"With {self._shot_count} shots, every example got the same label. {way_out}.")
        else:
            report = choice_report(records, actual, log_probs)
            # A sum favours short options. Where the text goes on after them, it has no one length to divide by.
            if not any(prompt.around_blank(record)[1].strip(" .") for record in records):
                lengths = ([max(1, len(option)) for option in self.questions.options(record)] for record in records)
                picks = [(values / sizes).argmax() for values, sizes in zip(likelihoods, lengths, strict=True)]
                report.add(means(normalised_accuracy=np.equal(picks, actual)))
        asked = {"prompt": prompt.template, "label_words": words, "calibrated": self._calibrate}
        report.protocol |= {key: value for key, value in asked.items() if value} | self._shot_figures()
        report.protocol |= {"max_length": self.max_length, "truncated": self.counts["cut"]}
        self.report_cuts("examples")
        return report

    def _prediction(self, likelihoods: np.ndarray, log_probs: np.ndarray) -> Prediction:
        words, scores = self.questions.words, list(map(rounded, np.exp(log_probs)))
        key, names = ("label", list(words)) if words else ("index", list(range(len(scores))))
        order = np.argsort(-log_probs, kind="stable")
        answer = None if max(scores) < (self.min_score or 0) else names[order[0]]
        prediction = {key: answer} | ({"score": max(scores)} if words else {"scores": scores})
        if self.top:
            prediction["candidates"] = [
                {key: names[at], "score": scores[at], "log_prob": round(float(likelihoods[at]), 5)}
                for at in order[: self.top]
            ]
        return prediction

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        return [self._prediction(each, self._log_probs(each, run)) for each in self._log_likelihoods(records, run)]

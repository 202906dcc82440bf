"""Left-to-right language modelling, and its perplexities."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, tee
from typing import Self

import numpy as np

from lmcli.data.packing import overlapping_windows
from lmcli.data.shards.stream import TextSize, TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.options.fields import flag_name
from lmcli.options.inference import AnswerOptions, EvalOptions
from lmcli.tasks.base import BatchRunner, EvalRunner, Example, Predictor, ratio, read_target_scores
from lmcli.tasks.generating.completion import GENERATION_FLAGS, Completion, with_start
from lmcli.tasks.metrics.intervals import Scores, Tally
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.pretraining.common.base import PretrainingTask
from lmcli.tasks.pretraining.common.masking import MaskSettings

_FEWEST_PASSAGES = 20  # that the bootstrap draws from; in a short text they are shorter than a window


def next_token_example(tokenizer: Tokenizer, ids: np.ndarray, target_count: int) -> Example:
    """Reads all of `ids` but the last, and predicts the last `target_count` of them."""
    inputs = with_start(tokenizer, ids[:-1])
    return Example(inputs, np.arange(len(inputs) - target_count, len(inputs)), targets=ids[len(ids) - target_count :])


def strided_spans(token_count: int, room: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, target count) of windows that between them score every token but the first once."""
    scored = 0
    for start, end in overlapping_windows(token_count - 1, room, stride):
        if end > scored:
            yield start, end + 1, end - scored
        scored = end


def _passage_sums(tables: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    """The sums of each `length` rows. Neighbouring tokens are hard or easy together, whatever the stride."""
    total, held = np.zeros(()), 0
    for table in tables:
        for piece in np.split(table, range(length - held, len(table), length)):
            total, held = total + piece.sum(axis=0), held + len(piece)
            if held == length:
                yield total
                total, held = np.zeros(()), 0
    if held:
        yield total


def _scores(sums: np.ndarray, token_count: float, size: TextSize | None) -> Scores:
    loss = sums[:, 1] / sums[:, 0]
    scores = {"loss": loss, "perplexity": np.exp(loss), "accuracy": sums[:, 2] / sums[:, 0]}
    if size is None:
        return scores
    nats = loss * token_count  # of the whole text
    return scores | {
        "word_perplexity": np.exp(nats / size.words),
        "bits_per_byte": nats / math.log(2) / size.bytes,
        "bits_per_character": nats / math.log(2) / size.characters,
    }


class CausalLanguageModel(PretrainingTask):
    name = view = "clm"
    model_kinds = ("decoder",)
    pipeline = "text-generation"
    flags = (*PretrainingTask.flags, "stride", *GENERATION_FLAGS)

    @classmethod
    def of(cls, tokenizer: Tokenizer, max_length: int, masking: MaskSettings, stride: int | None = None) -> Self:
        return cls(tokenizer, max_length, stride)

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        return Completion.of(model, options)

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        if given := options.changed_among(*GENERATION_FLAGS):
            flag = flag_name(min(given))
            raise InputError(f"clm is scored by its perplexity, so {flag} does not apply. Add --task seq2seq.")
        return super().reports(model, options, run)

    def __init__(self, tokenizer: Tokenizer, max_length: int, stride: int | None = None):
        super().__init__(tokenizer, max_length)
        if stride is not None and stride > max_length:
            raise InputError(f"--stride {stride} is over the window of {max_length} tokens, and would skip text.")
        self.stride = min(stride or max_length, self.room())

    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        ids, _ = self.read_window(stream, seed, epoch, window, extra=1)
        return [next_token_example(self.tokenizer, ids, len(ids) - 1)]

    def evaluate(self, stream: TokenStream, run: BatchRunner, unigram: np.ndarray | None, every: int = 1) -> Report:
        # The separator after the last document is not part of the text.
        spans = islice(strided_spans(len(stream) - 1, self.room(), self.stride), 0, None, every)
        examples, to_run = tee(
            next_token_example(self.tokenizer, stream.read(start, end)[0], count) for start, end, count in spans
        )
        windows = 0

        def token_tables() -> Iterator[np.ndarray]:
            nonlocal windows
            for example, scores in zip(examples, run(read_target_scores, to_run), strict=True):
                windows += 1
                guessed = np.zeros(len(scores)) if unigram is None else unigram[example.targets]
                yield np.column_stack([np.ones(len(scores)), -scores[:, 0], scores[:, 1], -guessed])

        tally, passage = Tally(4), max(1, min(self.room(), len(stream) // _FEWEST_PASSAGES))
        for row in _passage_sums(token_tables(), passage):
            tally.add(row)
        targets, _, _, unigram_loss = tally.totals
        if not targets:
            raise InputError("the text has fewer than two tokens, so there is nothing to predict.")
        size = stream.text_size if every == 1 else None
        return Report.of(
            windows,
            tally.statistic(lambda sums: _scores(sums, targets, size)),
            baseline={} if unigram is None else {"loss": ratio(unigram_loss, targets)},
            protocol={"max_length": self.max_length, "stride": self.stride, "tokens_scored": int(targets)}
            | (size._asdict() if size else {}),
            unit=f"{passage}-token passage",
        )


TASK = CausalLanguageModel

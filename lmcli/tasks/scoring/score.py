"""How likely a text is: under a decoder, as an encoder's pseudo-likelihood, or as an encoder-decoder's answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from lmcli.data.packing import fill_batches
from lmcli.data.readers.columns import field
from lmcli.data.records import Record, Shape
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.config import ModelConfig
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions
from lmcli.tasks.base import (
    BatchRunner,
    Example,
    Prediction,
    Predictor,
    read_target_scores,
    rounded,
    run_grouped,
    texts_of,
)
from lmcli.tasks.pretraining.clm import next_token_example, strided_spans
from lmcli.tasks.pretraining.common.masking import mask_id
from lmcli.tasks.prompting.answers import EncoderDecoderBlanks, answer_example
from lmcli.tasks.prompting.prompt import Prompt

_MASKED_COPY_TOKENS = 4096


class Likelihood(Predictor):
    name = "score"
    head = "lm"

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        if model.config.kind == "encoder-decoder":
            return TargetLikelihood.predictor(model, options)
        return cls(model.tokenizer, model.sequence_length(options.max_length), model.config.kind == "decoder")

    def __init__(self, tokenizer: Tokenizer, max_length: int, is_decoder: bool):
        super().__init__(tokenizer, max_length)
        self.is_decoder = is_decoder

    def _decoder_windows(self, ids: Sequence[int]) -> list[Example]:
        # The first token is scored too: as the start of a document, after the template's opening or a separator.
        opening = [] if self.tokenizer.prefix_length else [self.tokenizer.separator_id]
        tokens = np.array([*opening, *ids])
        spans = strided_spans(len(tokens), self.room(), max(1, self.room() // 2))
        first = [] if opening or not ids else [next_token_example(self.tokenizer, tokens[:1], 1)]
        return first + [next_token_example(self.tokenizer, tokens[start:end], count) for start, end, count in spans]

    def _masked_copies(self, window: Example) -> Iterator[Example]:
        for row in window.rows:
            ids = window.ids.copy()
            ids[row] = mask_id(self.tokenizer)
            yield Example(ids, np.array([row]), targets=window.ids[[row]])

    def _read_pseudo(self, network: Network, windows: list[Example]) -> list[np.ndarray]:
        copies = (copy for window in windows for copy in self._masked_copies(window))
        batches = fill_batches(copies, len, _MASKED_COPY_TOKENS)
        scores = np.concatenate([row for batch in batches for row in read_target_scores(network, batch)])
        return np.split(scores, np.cumsum([len(window.rows) for window in windows])[:-1])

    def token_scores(self, texts: Sequence[str], run: BatchRunner) -> Iterator[np.ndarray | None]:
        """For each text, its tokens' rows of `target_scores`."""
        encoded = self.ids_of(texts)
        if self.is_decoder:
            return run_grouped(run, read_target_scores, [self._decoder_windows(ids) for ids in encoded])
        return run_grouped(run, self._read_pseudo, [self.windows(ids, np.arange(len(ids))) for ids in encoded])

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        outputs = self.token_scores(texts_of(records), run)
        return [None if scores is None else _summary(scores[:, 0].sum(), len(scores)) for scores in outputs]


class GapLikelihood(Likelihood):
    """An encoder-decoder's pseudo-likelihood of one text: its decoder fills a gap at each token in turn."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, config: ModelConfig):
        super().__init__(tokenizer, max_length, is_decoder=False)
        self._gaps = EncoderDecoderBlanks(tokenizer, config)

    def _masked_copies(self, window: Example) -> Iterator[Example]:
        first = self.tokenizer.prefix_length
        ids = window.ids[first : first + len(window.ids) - self.tokenizer.added_count()].tolist()
        return (self._gaps.masked_copy(ids, row - first) for row in window.rows)


def _second_text(record: Record) -> str | None:
    found = (record.text_pair, field(record.fields, "text_pair"), record.target)
    return next((text for text in found if isinstance(text, str) and text.strip()), None)


class TargetLikelihood(Predictor):
    """Of a second text, with its special tokens, when an encoder-decoder has read the first."""

    name = "score"
    variant = "score by an encoder-decoder"
    flags = ("prompt",)
    input_shape: ClassVar[Shape | None] = "target"
    takes_pairs = None

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        """A fine-tuned model reads its input as it did in training."""
        prompt = options.prompt or model.settings.get("task_settings", {}).get("prompt")
        return cls(model.tokenizer, model.sequence_length(options.max_length), model.config.decoder_start, prompt)

    def __init__(self, tokenizer: Tokenizer, max_length: int, decoder_start: int, prompt: str | None):
        super().__init__(tokenizer, max_length)
        self._start, self._prompt = decoder_start, Prompt.for_text("{text}" if prompt is None else prompt)

    def problem(self, record: Record) -> str | None:
        if _second_text(record) is None:
            return (
                "has one text, and an encoder-decoder scores a second as its answer to the first. "
                "Give --text-pair or a 'target' field, or name the column with --pair-column."
            )
        return self._prompt.problem(replace(record, text_pair=None))

    def _example(self, source: Sequence[int], target: Sequence[int]) -> Example:
        self.counts["cut"] += max(len(source), len(target)) > self.room()
        return answer_example(self.fitted(source, None)[0], self.fitted(target, None)[0], self._start)

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        sources = self.ids_of(list(map(self._prompt.filled, records)), self.overlong)
        targets = self.ids_of([_second_text(record) or "" for record in records], self.overlong)
        outputs = run(read_target_scores, list(map(self._example, sources, targets)))
        return [_summary(scores[:, 0].sum(), len(scores)) for scores in outputs]


class PairLikelihood(TargetLikelihood):
    input_shape = None  # the reader of targets takes no --pair-column


def _summary(log_prob: float, count: int) -> Prediction:
    loss = -log_prob / count
    perplexity = rounded(math.exp(loss)) if loss < 700 else None  # beyond that, no float holds it
    return {"log_prob": round(float(log_prob), 5), "token_count": count, "perplexity": perplexity}


TASK = Likelihood

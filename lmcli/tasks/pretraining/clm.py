"""Left-to-right language modelling, its perplexities, and completion."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, starmap, tee
from typing import Self

import numpy as np

from lmcli.data.order import seeded
from lmcli.data.packing import overlapping_windows
from lmcli.data.records import Record
from lmcli.data.shards.stream import TextSize, TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.model.generation import Sampling, generate
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions
from lmcli.tasks.base import BatchRunner, Example, Prediction, Predictor, ratio, read_target_scores, texts_of
from lmcli.tasks.metrics.intervals import Scores, Tally
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.pretraining.common.base import PretrainingTask
from lmcli.tasks.pretraining.common.masking import MaskSettings

_FEWEST_PASSAGES = 20  # that the bootstrap draws from; in a short text they are shorter than a window


def with_start(tokenizer: Tokenizer, ids: Sequence[int] | np.ndarray) -> np.ndarray:
    """The template's opening tokens alone: a text that goes on must not get those that close one."""
    return np.concatenate([tokenizer.wrap([])[0][: tokenizer.prefix_length], np.asarray(ids, np.int64)])


def text_after(tokenizer: Tokenizer, prompt: np.ndarray, new: list[int]) -> str:
    # Decoded with its context, since some tokenizers put in the spaces between tokens only then.
    context = prompt[-16:].tolist()
    before, whole = tokenizer.decode(context), tokenizer.decode(context + new)
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new)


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
    flags = (*PretrainingTask.flags, "stride", "max_new_tokens", "temperature", "top_k", "top_p")

    @classmethod
    def of(cls, tokenizer: Tokenizer, max_length: int, masking: MaskSettings, stride: int | None = None) -> Self:
        return cls(tokenizer, max_length, stride)

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        sampling = Sampling(options.max_new_tokens, options.temperature, options.top_k, options.top_p)
        return Completion(model.tokenizer, model.sequence_length(options.max_length), sampling, options.seed)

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


@dataclass(frozen=True)
class _Prompt:
    ids: np.ndarray
    number: int
    cache_size: int

    def __len__(self) -> int:
        return self.cache_size


class Completion(Predictor):
    def __init__(self, tokenizer: Tokenizer, max_length: int, sampling: Sampling, seed: int):
        super().__init__(tokenizer, max_length)
        self.sampling = sampling
        self.seed = seed

    def _read(self, network: Network, prompts: list[_Prompt]) -> list[np.ndarray]:
        # A generator for each prompt: what it gets does not depend on its batch.
        randoms = [seeded(self.seed, prompt.number) for prompt in prompts]
        ids = [prompt.ids for prompt in prompts]
        return generate(network, ids, randoms, self.sampling, self.max_length, self.tokenizer.special.eos)

    def _prompt(self, number: int, ids: Sequence[int]) -> _Prompt:
        self.counts["cut"] += len(ids) > self.room()
        kept = with_start(self.tokenizer, ids[-self.room() :] or [self.tokenizer.separator_id])
        return _Prompt(kept, number, min(self.max_length, len(kept) + self.sampling.max_new_tokens))

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        numbered = enumerate(self.ends_of(texts_of(records), self.overlong), self.answered_before + 1)
        prompts = list(starmap(self._prompt, numbered))
        completions = zip(prompts, run(self._read, prompts), strict=True)
        return [{"completion": text_after(self.tokenizer, prompt.ids, new.tolist())} for prompt, new in completions]


TASK = CausalLanguageModel

"""Left-to-right language modelling, its perplexities, and completion."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee

import numpy as np

from lmcli.data.order import seeded
from lmcli.data.packing import overlapping_windows
from lmcli.data.records import Record
from lmcli.data.stream import TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.generation import Sampling, generate
from lmcli.model.network import Network
from lmcli.tasks.base import (
    Example,
    Prediction,
    Predictor,
    Report,
    Run,
    perplexity,
    ratio,
    read_target_scores,
    texts_of,
)
from lmcli.tasks.pretraining import PretrainingTask


def next_token_example(tokenizer: Tokenizer, ids: np.ndarray, target_count: int) -> Example:
    """Reads all of `ids` but the last, and predicts the last `target_count` of them."""
    inputs = np.concatenate([tokenizer.wrap([])[0][: tokenizer.prefix_length], ids[:-1]])
    return Example(inputs, np.arange(len(inputs) - target_count, len(inputs)), targets=ids[len(ids) - target_count :])


def strided_spans(token_count: int, room: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, end, target count) of windows that between them score every token but the first once."""
    scored = 0
    for start, end in overlapping_windows(token_count - 1, room, stride):
        if end > scored:
            yield start, end + 1, end - scored
        scored = end


class CausalLanguageModel(PretrainingTask):
    def __init__(self, tokenizer: Tokenizer, max_length: int, stride: int | None = None):
        super().__init__(tokenizer, max_length)
        if stride is not None and stride > max_length:
            raise InputError(f"--stride {stride} is over the window of {max_length} tokens, and would skip text.")
        self.stride = min(stride or max_length, self.room())

    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        ids, _ = self.read_window(stream, seed, epoch, window, extra=1)
        return [next_token_example(self.tokenizer, ids, len(ids) - 1)]

    def evaluate(self, stream: TokenStream, run: Run, unigram: np.ndarray | None, every: int = 1) -> Report:
        # The separator after the last document is not part of the text.
        spans = islice(strided_spans(len(stream) - 1, self.room(), self.stride), 0, None, every)
        examples, to_run = tee(
            next_token_example(self.tokenizer, stream.read(start, end)[0], count) for start, end, count in spans
        )
        windows = targets = 0
        loss = right = unigram_loss = 0.0
        for example, scores in zip(examples, run(read_target_scores, to_run), strict=True):
            windows += 1
            targets += len(scores)
            loss -= scores[:, 0].sum()
            right += scores[:, 1].sum()
            unigram_loss -= 0 if unigram is None else unigram[example.targets].sum()
        if not targets:
            raise InputError("the text has fewer than two tokens, so there is nothing to predict.")
        report = Report(
            windows,
            {"loss": ratio(loss, targets), "perplexity": perplexity(loss, targets), "accuracy": ratio(right, targets)},
            baseline={} if unigram is None else {"loss": ratio(unigram_loss, targets)},
            protocol={"max_length": self.max_length, "stride": self.stride, "tokens_scored": targets},
        )
        if every == 1 and (size := stream.text_size()):
            report.protocol |= size._asdict()
            report.metrics |= {
                "word_perplexity": perplexity(loss, size.words),
                "bits_per_byte": ratio(loss / math.log(2), size.bytes),
                "bits_per_character": ratio(loss / math.log(2), size.characters),
            }
        return report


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
        self.prompts_seen = 0

    def _read(self, network: Network, prompts: list[_Prompt]) -> list[np.ndarray]:
        # A generator for each prompt: what it gets does not depend on its batch.
        randoms = [seeded(self.seed, prompt.number) for prompt in prompts]
        ids = [prompt.ids for prompt in prompts]
        return generate(network, ids, randoms, self.sampling, self.max_length, self.tokenizer.special.eos)

    def _prompt(self, ids: list[int]) -> _Prompt:
        self.cut_count += len(ids) > self.room()
        self.prompts_seen += 1
        kept = self.tokenizer.wrap(ids[-self.room() :] or [self.tokenizer.separator_id])[0]
        return _Prompt(kept, self.prompts_seen, min(self.max_length, len(kept) + self.sampling.max_new_tokens))

    def _text_after(self, prompt: _Prompt, new: np.ndarray) -> str:
        # Decoded with its context, since some tokenizers put in the spaces between tokens only then.
        context = prompt.ids[-16:].tolist()
        before, whole = self.tokenizer.decode(context), self.tokenizer.decode(context + new.tolist())
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new.tolist())

    def predict(self, records: Sequence[Record], run: Run) -> list[Prediction | None]:
        prompts = [self._prompt(ids) for ids in self.tokenizer.encode_ids(texts_of(records))]
        completions = zip(prompts, run(self._read, prompts), strict=True)
        return [{"completion": self._text_after(prompt, new)} for prompt, new in completions]

"""Masked language modelling, and filling the masks that a user types."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, tee

import numpy as np
import torch

from lmcli.data.order import seeded
from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.data.stream import SEPARATOR, WORD_START, TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.network import Network
from lmcli.tasks.base import (
    Example,
    Prediction,
    Predictor,
    Report,
    Run,
    by_sequence,
    ratio,
    read_target_scores,
    rounded,
    run_grouped,
    texts_of,
)
from lmcli.tasks.masking import Masker, mask_id
from lmcli.tasks.pretraining import PretrainingTask

EVALUATION_SEED = 0


class MaskedLanguageModel(PretrainingTask):
    def __init__(self, masker: Masker, max_length: int):
        super().__init__(masker.tokenizer, max_length)
        self.masker = masker

    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        """One sequence for each document that the window touches."""
        ids, marks = self.read_window(stream, seed, epoch, window)
        random = seeded(seed, epoch, window)
        examples = []
        for before, end in pairwise([-1, *np.flatnonzero(marks & SEPARATOR), len(ids)]):
            piece = slice(before + 1, end)
            word_starts = self.tokenizer.wrap((marks[piece] & WORD_START).tolist())[0] != 0
            examples.append(self.masker.mask(self.tokenizer.wrap(ids[piece].tolist())[0], word_starts, random))
        return [example for example in examples if len(example.rows)]

    def evaluation_examples(self, stream: TokenStream, every: int) -> Iterator[Example]:
        for window in range(0, self.window_count(stream), every):
            yield from self.examples(stream, EVALUATION_SEED, 0, window)

    def evaluate(self, stream: TokenStream, run: Run, unigram: np.ndarray | None, every: int = 1) -> Report:
        examples, to_run = tee(self.evaluation_examples(stream, every))
        return self.report(zip(examples, run(read_target_scores, to_run), strict=True), unigram)

    def report(self, scored: Iterable[tuple[Example, np.ndarray]], unigram: np.ndarray | None) -> Report:
        sequences = targets = masks = 0
        loss = right = mask_loss = unigram_loss = 0.0
        for example, scores in scored:
            is_mask = example.ids[example.rows[len(example.rows) - len(scores) :]] == self.tokenizer.special.mask
            sequences += 1
            targets += len(scores)
            masks += int(is_mask.sum())
            loss -= scores[:, 0].sum()
            right += scores[:, 1].sum()
            mask_loss -= scores[is_mask, 0].sum()
            unigram_loss -= 0 if unigram is None else unigram[example.targets[is_mask]].sum()
        return Report(
            sequences,
            {"loss": ratio(loss, targets), "accuracy": ratio(right, targets), "mask_loss": ratio(mask_loss, masks)},
            baseline={} if unigram is None else {"mask_loss": ratio(unigram_loss, masks)},
            protocol={"max_length": self.max_length, "mask_rate": self.masker.rate, "targets": targets, "masks": masks},
        )


class FillMask(Predictor):
    def __init__(self, tokenizer: Tokenizer, max_length: int, top: int):
        super().__init__(tokenizer, max_length)
        self.top = min(top, tokenizer.vocab_size - len(tokenizer.special_ids))

    def _read(self, network: Network, examples: list[Example]) -> list[np.ndarray]:
        """For each sequence, [masks, 2, top]: probabilities and ids."""
        packed = pack(examples)
        ranked = []
        for hidden in network(packed).split(256):
            probabilities = network.lm_logits(hidden).softmax(dim=-1)[:, : self.tokenizer.vocab_size]
            probabilities[:, network.tensor(self.tokenizer.special_ids)] = -1
            best = probabilities.topk(self.top)
            ranked.append(torch.stack([best.values, best.indices.float()], dim=1))
        return by_sequence(torch.cat(ranked), packed)

    def _candidates(self, scores: np.ndarray, ids: np.ndarray) -> list[Prediction]:
        texts = (self.tokenizer.decode([int(token)]) for token in ids)
        return [
            {"token": text.strip() or text, "score": rounded(score)} for text, score in zip(texts, scores, strict=True)
        ]

    def problem(self, record: Record) -> str | None:
        if "[MASK]" not in texts_of([record])[0]:
            return "has no [MASK] to fill. Type [MASK] where a token is missing, or choose another --task."
        return super().problem(record)

    def predict(self, records: Sequence[Record], run: Run) -> list[Prediction | None]:
        encoded = [self.tokenizer.encode_masked(text) for text in texts_of(records)]
        groups = [self.windows(ids, np.flatnonzero(np.array(ids) == mask_id(self.tokenizer))) for ids in encoded]
        return [
            None if masks is None else {"masks": [self._candidates(*mask) for mask in masks]}
            for masks in run_grouped(run, self._read, groups)
        ]

"""Masked language modelling, and filling the masks that a user types."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, tee
from typing import ClassVar, Self

import numpy as np
import torch

from lmcli.data.order import seeded
from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.data.shards.stream import SEPARATOR, WORD_START, TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions
from lmcli.tasks.base import (
    BatchRunner,
    Example,
    Prediction,
    Predictor,
    by_sequence,
    ratio,
    read_target_scores,
    rounded,
    run_grouped,
    texts_of,
)
from lmcli.tasks.metrics.intervals import Formula, Scores, Tally
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.pretraining.common.base import PretrainingTask
from lmcli.tasks.pretraining.common.masking import Masker, MaskSettings, mask_id

EVALUATION_SEED = 0
_CANDIDATES = 5
SUM_COUNT = 6  # of `MaskedLanguageModel.sums`


def masked_scores(sums: np.ndarray) -> Scores:
    targets, loss, right, masks, mask_loss, _ = sums.T
    return {"loss": loss / targets, "accuracy": right / targets, "mask_loss": mask_loss / masks}


class MaskedLanguageModel(PretrainingTask):
    name = view = "mlm"
    model_kinds = ("encoder",)
    flags: ClassVar[tuple[str, ...]] = (*PretrainingTask.flags, "mask_rate", "whole_word", "top")

    @classmethod
    def of(cls, tokenizer: Tokenizer, max_length: int, masking: MaskSettings, stride: int | None = None) -> Self:
        return cls(Masker(tokenizer, *masking), max_length)

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        return FillMask(model.tokenizer, model.sequence_length(options.max_length), options.top or _CANDIDATES)

    def __init__(self, masker: Masker, max_length: int):
        super().__init__(masker.tokenizer, max_length)
        self.masker = masker

    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        """One sequence for each document that the window touches."""
        ids, marks = self.read_window(stream, seed, epoch, window)
        random = seeded(seed, epoch, window)
        examples = []
        for before, end in pairwise([-1, *(marks & SEPARATOR).nonzero()[0].tolist(), len(ids)]):
            piece = slice(before + 1, end)
            word_starts = self.tokenizer.wrap(marks[piece] & WORD_START)[0] != 0
            examples.append(self.masker.mask(self.tokenizer.wrap(ids[piece])[0], word_starts, random))
        return [example for example in examples if len(example.rows)]

    def evaluation_examples(self, stream: TokenStream, every: int) -> Iterator[Example]:
        for window in range(0, self.window_count(stream), every):
            yield from self.examples(stream, EVALUATION_SEED, 0, window)

    def evaluate(self, stream: TokenStream, run: BatchRunner, unigram: np.ndarray | None, every: int = 1) -> Report:
        examples, to_run = tee(self.evaluation_examples(stream, every))
        tally = Tally(SUM_COUNT)
        for example, scores in zip(examples, run(read_target_scores, to_run), strict=True):
            tally.add(self.sums(example, scores, unigram))
        return self.report(tally, masked_scores, unigram is not None)

    def sums(self, example: Example, scores: np.ndarray, unigram: np.ndarray | None) -> list[float]:
        """A sequence's targets, their loss and the right ones; its masks, their loss and the unigram model's."""
        is_mask = example.ids[example.rows[len(example.rows) - len(scores) :]] == self.tokenizer.special.mask
        losses, unigram_loss = -scores[:, 0], 0 if unigram is None else -unigram[example.targets[is_mask]].sum()
        return [len(scores), losses.sum(), scores[:, 1].sum(), is_mask.sum(), losses[is_mask].sum(), unigram_loss]

    def report(self, tally: Tally, formula: Formula, has_unigram: bool) -> Report:
        targets, _, _, masks, _, unigram_loss = tally.totals[:SUM_COUNT]
        counts = {"targets": int(targets), "masks": int(masks)}
        return Report.of(
            tally.count,
            tally.statistic(formula),
            baseline={"mask_loss": ratio(unigram_loss, masks)} if has_unigram else {},
            protocol={"max_length": self.max_length, "mask_rate": self.masker.rate, **counts},
            unit="sequence",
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
        if "[MASK]" not in record.whole_text:
            return "has no [MASK] to fill. Type [MASK] where a token is missing, or choose another --task."
        return super().problem(record)

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        encoded = [self.tokenizer.encode_masked(text) for text in texts_of(records)]
        groups = [self.windows(ids, np.flatnonzero(np.array(ids) == mask_id(self.tokenizer))) for ids in encoded]
        return [
            None if masks is None else {"masks": [self._candidates(*mask) for mask in masks]}
            for masks in run_grouped(run, self._read, groups)
        ]


TASK = MaskedLanguageModel

"""Masked language modelling together with next-sentence prediction."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import tee

import numpy as np
from torch import Tensor
from torch.nn import functional

from lmcli.data.order import seeded
from lmcli.data.packing import Packed, pack
from lmcli.data.records import Record
from lmcli.data.shards.stream import SENTENCE_START, WORD_START, TokenStream
from lmcli.errors import InputError
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions
from lmcli.tasks.base import (
    BatchRunner,
    Example,
    Prediction,
    Predictor,
    joined_targets,
    kept_of_first,
    rounded,
    target_scores,
    texts_of,
)
from lmcli.tasks.metrics.intervals import Scores, Tally
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.pretraining.mlm import SUM_COUNT, MaskedLanguageModel, masked_scores

IS_NEXT, IS_RANDOM = 0, 1
_SHORT_PAIR_SHARE = 0.1
_TRIES_FOR_LENGTH = 10
_MARK_DOCUMENTS = "Say where documents end with --documents line|blank|file|REGEX."

Segment = tuple[int, int]  # start and end in the stream


def _sentence_edges(stream: TokenStream, position: int, reach: int) -> list[int]:
    """Edges of the sentences from the one that holds `position` on, within `reach` of it and in its document."""
    first, last = stream.document_bounds(position)
    position = max(first, min(position, last - 1))
    start, end = max(first, position - reach), min(last, position + reach)
    (later,) = (stream.read(start + 1, end)[1] & SENTENCE_START != 0).nonzero()
    starts = [start, *(later + (start + 1)).tolist()]
    # At a document's last sentence, begin one earlier, so that it too can be a next sentence.
    opening = min(bisect_right(starts, position) - 1, max(0, len(starts) - 2))
    return [*starts[opening:], end]


def _end_after(edges: list[int], tokens: int) -> int:
    """The index of the first edge at least `tokens` in, or of the last one."""
    return min(max(1, bisect_left(edges, edges[0] + tokens)), len(edges) - 1)


def _scores(sums: np.ndarray) -> Scores:
    scores = masked_scores(sums[:, :SUM_COUNT])
    pairs, loss, right, _ = sums[:, SUM_COUNT:].T
    both = np.nan_to_num(scores["loss"]) + loss / pairs
    return scores | {"loss": both, "nsp_loss": loss / pairs, "nsp_accuracy": right / pairs}


class NextSentencePrediction(MaskedLanguageModel):
    name = view = head = "nsp"
    flags = ("documents", "keep_line_breaks", "mask_rate", "whole_word")

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        return IsNext(model.tokenizer, model.sequence_length(options.max_length))

    def check(self, stream: TokenStream) -> None:
        if stream.document_count < 2:
            raise InputError(
                "next-sentence prediction takes its random sentences from other documents, "
                f"and this text is a single one. {_MARK_DOCUMENTS}"
            )
        probes = np.linspace(0, len(stream) - 1, 200).astype(int)
        if np.mean([len(_sentence_edges(stream, int(at), 4 * self.max_length)) > 2 for at in probes]) < 0.05:
            raise InputError(
                "next-sentence prediction needs documents of several sentences, and these have one each. "
                f"{_MARK_DOCUMENTS}"
            )

    def _pair(self, stream: TokenStream, position: int, random: np.random.Generator) -> tuple[Segment, Segment, int]:
        room, reach = self.room(pair=True), 4 * self.max_length
        while len(edges := _sentence_edges(stream, position, reach)) < 3:
            position = int(random.integers(len(stream)))
        wanted = int(random.integers(2, room + 1)) if random.random() < _SHORT_PAIR_SHARE else room
        last = max(2, _end_after(edges, wanted))
        middle = edges[random.integers(1, last)]
        first = (edges[0], middle)
        if random.random() < 0.5:
            return first, (middle, edges[last]), IS_NEXT
        own_start, own_end = stream.document_bounds(edges[0])
        own_length = own_end + 1 - own_start
        # As long as the true continuation was asked to be, so that length gives nothing away.
        length = min(edges[0] + wanted, edges[last]) - middle
        for _ in range(_TRIES_FOR_LENGTH):
            elsewhere = int(random.integers(len(stream) - own_length))
            others = _sentence_edges(stream, elsewhere + own_length * (elsewhere >= own_start), reach)
            if others[-1] - others[0] >= length:
                break
        return first, (others[0], others[_end_after(others, length)]), IS_RANDOM

    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        random = seeded(seed, epoch, window)
        position = (window * self.room() + int(random.integers(self.room()))) % len(stream)
        (first_start, first_end), (second_start, second_end), label = self._pair(stream, position, random)
        room = self.room(pair=True)
        kept = kept_of_first(first_end - first_start, second_end - second_start, room)
        # The first segment loses its start and the second its end: they still meet.
        first, first_marks = stream.read(first_end - kept, first_end)
        second, second_marks = stream.read(second_start, min(second_end, second_start + room - kept))
        ids, segments = self.tokenizer.wrap(first, second)
        word_starts, _ = self.tokenizer.wrap(first_marks & WORD_START, second_marks & WORD_START)
        masked = self.masker.mask(ids, word_starts != 0, random)
        return [Example(masked.ids, np.concatenate(([0], masked.rows)), segments, masked.targets, label)]

    @staticmethod
    def _forward(network: Network, examples: Sequence[Example]) -> tuple[Packed, Tensor, Tensor]:
        """The hidden states of the masked rows, and the logits from each sequence's [CLS] row."""
        packed = pack(examples)
        hidden = network(packed)
        first_rows = packed.row_offsets[:-1]
        masked_rows = np.delete(np.arange(len(packed.rows)), first_rows)
        return (packed, hidden[network.tensor(masked_rows)], network.nsp_logits(hidden[network.tensor(first_rows)]))

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        return [*super().target_counts(examples), len(examples)]

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        _, masked, logits = self._forward(network, examples)
        labels = network.tensor(np.array([example.label for example in examples]))
        return [
            network.lm_loss(masked, joined_targets(network, examples), candidates=examples[0].candidates),
            functional.cross_entropy(logits, labels, reduction="sum"),
        ]

    def _read(self, network: Network, examples: list[Example]) -> list[np.ndarray]:
        """For each sequence, [rows, 2]: the log-probabilities of the two classes, then the masked rows' scores."""
        packed, masked, logits = self._forward(network, examples)
        scores = target_scores(network, masked, examples)
        places = packed.row_offsets[:-1] - np.arange(len(examples))
        rows = np.insert(scores, places, logits.log_softmax(dim=-1).cpu().numpy(), axis=0)
        return np.split(rows, packed.row_offsets[1:-1])

    def evaluate(self, stream: TokenStream, run: BatchRunner, unigram: np.ndarray | None, every: int = 1) -> Report:
        examples, to_run = tee(self.evaluation_examples(stream, every))
        tally = Tally(SUM_COUNT + 4)
        for example, rows in zip(examples, run(self._read, to_run), strict=True):
            pair = [1, -rows[0, example.label], rows[0].argmax() == example.label, example.label == IS_NEXT]
            tally.add(self.sums(example, rows[1:], unigram) + pair)
        report = self.report(tally, _scores, unigram is not None)
        next_share = tally.totals[-1] / tally.count
        report.baseline["nsp_accuracy"] = max(next_share, 1 - next_share)
        return report


class IsNext(Predictor):
    takes_pairs = True

    @staticmethod
    def _read(network: Network, examples: list[Example]) -> list[np.ndarray]:
        return list(network.nsp_logits(network(pack(examples))).softmax(dim=-1).cpu().numpy())

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        firsts = self.ids_of(texts_of(records), self.overlong)
        seconds = self.ids_of([record.text_pair or "" for record in records], self.overlong)
        wrapped = map(self.cut_to_fit, firsts, seconds)
        outputs = run(self._read, [Example(ids, np.array([0]), segments) for ids, segments in wrapped])
        return [{"is_next": bool(scores.argmax() == IS_NEXT), "score": rounded(scores.max())} for scores in outputs]


TASK = NextSentencePrediction

"""What the pretraining objectives share: a stream of tokens, cut into numbered windows."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from lmcli.data.order import mix
from lmcli.data.packing import NO_TARGET, pack
from lmcli.data.shards.stream import TokenStream
from lmcli.data.tokenizer import Tokenizer
from lmcli.model.capacity import Size, filled
from lmcli.model.config import Head
from lmcli.model.files.stored import StoredModel
from lmcli.model.inputs import Inputs, prepare_inputs, traceable_inputs
from lmcli.model.network import Network
from lmcli.options.inference import EvalOptions
from lmcli.tasks.base import BatchRunner, EvalRunner, Example, Report, Task, joined_targets
from lmcli.tasks.pretraining.common.corpus import scored_text
from lmcli.tasks.pretraining.common.masking import EVALUATION_MASK_RATE, MaskSettings, unigram_log_probs


@dataclass(frozen=True)
class PreparedBatch:
    """A micro-batch on its device. A row that has no target or label holds `NO_TARGET`."""

    inputs: Inputs
    targets: Tensor  # [rows]
    labels: Tensor | None  # [rows], where sequences have labels: each at its sequence's first row


class PretrainingTask(Task, ABC):
    head: ClassVar[Head] = "lm"
    flags: ClassVar[tuple[str, ...]] = ("documents", "keep_line_breaks")

    @classmethod
    @abstractmethod
    def of(cls, tokenizer: Tokenizer, max_length: int, masking: MaskSettings, stride: int | None = None) -> Self:
        """Each objective takes the settings that it has a use for."""

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        length, trained_counts = model.sequence_length(options.max_length), model.unigram_counts()
        split, stream, documents = scored_text(model, cls.name, options, run.ranks)
        counts = stream.unigram_counts(model.config.vocab_size) if trained_counts is None else trained_counts
        masking = MaskSettings(counts, options.mask_rate or EVALUATION_MASK_RATE, options.whole_word)
        task = cls.of(model.tokenizer, length, masking, options.stride)
        task.check(stream)
        report = task.evaluate(stream, run, None if trained_counts is None else unigram_log_probs(counts))
        report.protocol |= {"documents": documents, "document_count": stream.document_count}
        return split, [report]

    def window_count(self, stream: TokenStream) -> int:
        return -(-len(stream) // self.room())

    def check(self, stream: TokenStream) -> None:
        """Refuse a corpus that this objective cannot use."""

    @abstractmethod
    def examples(self, stream: TokenStream, seed: int, epoch: int, window: int) -> list[Example]:
        """The sequences of one window of one pass."""

    @abstractmethod
    def evaluate(self, stream: TokenStream, run: BatchRunner, unigram: np.ndarray | None, every: int = 1) -> Report:
        """Score one window in `every`. `unigram` holds the baseline's log-probabilities, where they are known."""

    def read_window(
        self, stream: TokenStream, seed: int, epoch: int, window: int, extra: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ids and marks. After the first pass the cuts fall elsewhere, and the last window runs on into the
        stream's start, so every pass has every token once. `extra` tokens are shared with the next window."""
        room, length = self.room(), len(stream)
        shift = mix(seed, epoch) % room if epoch and length > room else 0
        start = (shift + window * room) % length
        end = start + min(room, length - window * room) + extra
        parts = [stream.read(start, end)] + ([stream.read(0, end - length)] if end > length else [])
        return np.concatenate([ids for ids, _ in parts]), np.concatenate([marks for _, marks in parts])

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        return [sum(len(example.targets) for example in examples)]

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        hidden = network(pack(examples))
        return [network.lm_loss(hidden, joined_targets(network, examples), candidates=examples[0].candidates)]

    def prepare(self, network: Network, examples: Sequence[Example], capacity: Size | None = None) -> PreparedBatch:
        """All the host's work for `prepared_losses`. With a capacity, every tensor's shape follows from it."""
        packed, place = pack(examples), (network.config, network.device, network.attention_backend)
        if capacity is None:
            inputs = prepare_inputs(packed, *place)
        else:
            packed = filled(packed, capacity, network.config.max_length)
            inputs = traceable_inputs(packed, *place)
        targets, labels = np.full((2, len(packed.rows)), NO_TARGET)
        for example, (start, end) in zip(examples, pairwise(packed.row_offsets), strict=False):
            targets[end - len(example.targets) : end] = example.targets
            labels[start:end][:1] = example.label
        has_labels = examples[0].label != NO_TARGET
        return PreparedBatch(inputs, network.tensor(targets), network.tensor(labels) if has_labels else None)

    @staticmethod
    def prepared_losses(network: Network, batch: PreparedBatch) -> list[Tensor]:
        """`summed_losses` from tensors alone. Both heads read every row, so that no shape depends on the batch."""
        hidden = network.transformer(batch.inputs)
        terms = [network.lm_loss(hidden, batch.targets, is_filled=True)]
        if batch.labels is not None:
            logits = network.nsp_logits(hidden)
            terms.append(functional.cross_entropy(logits, batch.labels, ignore_index=NO_TARGET, reduction="sum"))
        return terms

    def shown_targets(self, example: Example) -> dict[str, Any]:
        rows = example.rows[len(example.rows) - len(example.targets) :].tolist()
        shown: dict[str, Any] = {"rows": rows, "targets": [self.tokenizer.token(index) for index in example.targets]}
        return shown | ({"is_next": example.label == 0} if self.head == "nsp" else {})

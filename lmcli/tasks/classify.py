"""One label for a text, or for a pair of texts."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from torch.nn import functional

from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.model.network import Network
from lmcli.tasks.base import Example, Prediction, Report, Run, rounded, texts_of
from lmcli.tasks.labels import class_labels, label_indices, positive_label
from lmcli.tasks.metrics import classification_scores
from lmcli.tasks.supervised import SupervisedTask


class Classification(SupervisedTask):
    shape = "text"
    head = "sequence"
    main_metric = "accuracy"
    top: int | None = None

    @staticmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        return class_labels(records)

    def _example(self, first: list[int], second: list[int] | None) -> Example:
        ids, segments = self.cut_to_fit(first, second)
        if not len(ids):  # a decoder's template adds nothing to a text that has no token
            ids, segments = self.tokenizer.wrap([self.tokenizer.separator_id])
        return Example(ids, self.config.pooled_rows(len(ids)), segments)

    def _encode(self, records: Sequence[Record]) -> list[Example]:
        firsts = self.tokenizer.encode_ids(texts_of(records))
        seconds = iter(self.tokenizer.encode_ids([record.text_pair for record in records if record.text_pair]))
        return [
            self._example(first, next(seconds) if record.text_pair else None)
            for record, first in zip(records, firsts, strict=True)
        ]

    @staticmethod
    def _logits(network: Network, examples: Sequence[Example]) -> Tensor:
        packed = pack(examples)
        return network.sequence_logits(network(packed), packed)

    def _read(self, network: Network, examples: list[Example]) -> list[np.ndarray]:
        return list(self._logits(network, examples).log_softmax(dim=-1).cpu().numpy())

    def training_examples(self, records: Sequence[Record]) -> list[Example]:
        labels = label_indices(records, self.labels, "the model's")
        return [replace(example, label=label) for example, label in zip(self._encode(records), labels, strict=True)]

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        return [len(examples)]

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        labels = network.tensor(np.array([example.label for example in examples]))
        return [functional.cross_entropy(self._logits(network, examples), labels, reduction="sum")]

    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[Run], Report]:
        actual = np.array(label_indices(records, self.labels, known_to))
        examples = self._encode(records)
        protocol = {"max_length": self.max_length, "truncated": self.cut_count}

        def score(run: Run) -> Report:
            log_probs = np.stack(list(run(self._read, examples))).astype(np.float64)
            overall, per_label = classification_scores(actual, log_probs.argmax(axis=1), self.labels)
            report = Report(
                len(actual),
                {"loss": float(-log_probs[np.arange(len(actual)), actual].mean()), **overall},
                baseline={"accuracy": float(np.bincount(actual).max() / len(actual))},
                per_label=per_label,
                protocol=dict(protocol),
            )
            if len(self.labels) == 2:
                positive = report.protocol["positive_label"] = positive_label(self.labels)
                report.metrics["f1"] = per_label[positive]["f1"] if positive in per_label else 0.0
            return report

        return score

    def _prediction(self, log_probs: np.ndarray) -> Prediction:
        best = np.argsort(-log_probs, kind="stable")[: self.top or 1]
        ranked = [{"label": self.labels[index], "score": rounded(np.exp(log_probs[index]))} for index in best]
        return ranked[0] | ({"candidates": ranked} if self.top else {})

    def predict(self, records: Sequence[Record], run: Run) -> list[Prediction | None]:
        return [self._prediction(log_probs) for log_probs in run(self._read, self._encode(records))]

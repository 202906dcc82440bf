"""The last layer's states: one vector for a text, or one for each token."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Self

import numpy as np

from lmcli import events
from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.data.splits import evaluation_split
from lmcli.data.tokenizer import Tokenizer
from lmcli.errors import InputError
from lmcli.model.files.sentence_modules import SentenceModules
from lmcli.model.files.stored import StoredModel
from lmcli.model.network import Network
from lmcli.options.inference import AnswerOptions, EvalOptions, InferenceOptions
from lmcli.tasks.base import (
    BatchRunner,
    EvalRunner,
    Example,
    Prediction,
    Predictor,
    by_sequence,
    run_grouped,
    texts_of,
)
from lmcli.tasks.metrics.formulas import correlations
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.supervised.common.labels import label_values


def unit_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)


def _read_states(network: Network, examples: list[Example]) -> list[np.ndarray]:
    packed = pack(examples)
    return by_sequence(network.encode(packed), packed)


def _default_pooling(declared: SentenceModules | None) -> str:
    """The mean, but not of a model that was trained to put everything into its first token."""
    if declared is None:
        return "mean"
    pooling = "cls" if declared.pooling == "cls" else "mean"
    if declared.unsupported:
        events.note(f"The model's own vectors need {declared.unsupported}, so these, pooled by {pooling}, differ.")
    elif declared.pooling != pooling or declared.normalises:
        own = f"pooled by {declared.pooling}" + " and normalised" * declared.normalises
        events.note(f"The model's own vectors are {own}, and --pooling model gives those.")
    return pooling


class Embedding(Predictor):
    name = view = "embed"
    flags = ("per_token", "pooling", "split")

    @classmethod
    def _pooled_by(cls, pooling: str, model: StoredModel, options: InferenceOptions) -> Self:
        if pooling != "model":
            modules = SentenceModules(pooling)  # type: ignore[arg-type]
            return cls(model.tokenizer, model.sequence_length(options.max_length), modules, cuts=False)
        if (declared := model.sentence_modules) is None:
            raise InputError("declares no pooling of its own. Choose --pooling mean, cls, max or last.", model.name)
        length = model.sequence_length(options.max_length, declared.max_length)
        return cls(model.tokenizer, length, declared.whole(model.name), cuts=True)

    @classmethod
    def predictor(cls, model: StoredModel, options: AnswerOptions) -> Predictor:
        if options.per_token:
            return cls(model.tokenizer, model.sequence_length(options.max_length), None, cuts=False)
        return cls._pooled_by(options.pooling or _default_pooling(model.sentence_modules), model, options)

    @classmethod
    def reports(cls, model: StoredModel, options: EvalOptions, run: EvalRunner) -> tuple[str, list[Report]]:
        """How well the cosines of pairs follow their scores."""
        split = (
            None
            if options.data is None
            else evaluation_split(str(options.data), "text", options.reading, split=options.split)
        )
        if split is None or not split.records[0].text_pair:
            needs = "pairs of texts with a score each, as in `lmcli eval DATA --pair-column NAME`"
            if options.task is None:
                cause = "has no trained head to score. Give it one with `lmcli finetune`, or score its embeddings on"
                raise InputError(f"{cause} {needs}.", model.name)
            raise InputError(f"embeddings are scored on {needs}.")
        task = cls._pooled_by(options.pooling or ("model" if model.sentence_modules else "mean"), model, options)
        records = split.records
        scores, blank = label_values(records), np.zeros(model.config.width, np.float32)
        found = task._vectors([*texts_of(records), *(record.text_pair or "" for record in records)], run)
        firsts, seconds = np.split(unit_vectors(np.stack([blank if own is None else own for own in found])), 2)
        protocol = {"pooling": task.pooling, "max_length": task.max_length, "truncated": task.counts["cut"]}
        task.report_cuts("texts")
        cosines = (firsts * seconds).sum(axis=1, dtype=np.float64)
        return split.name, [Report.of(len(records), correlations(scores, cosines), protocol=protocol, unit="pair")]

    def __init__(self, tokenizer: Tokenizer, max_length: int, modules: SentenceModules | None, cuts: bool):
        """With no `modules`, each token keeps its vector. A long text is read in windows, unless this `cuts` it."""
        super().__init__(tokenizer, max_length)
        self.per_token, self._modules, self._cuts = modules is None, modules or SentenceModules(), cuts
        self.pooling = self._modules.pooling

    def _read(self, network: Network, examples: list[Example]) -> list[np.ndarray]:
        packed = pack(examples)
        pool = network.max_of_rows if self.pooling == "max" else network.mean_of_rows
        return list(pool(network.encode(packed), packed).cpu().numpy())

    def _whole_windows(self, ids: Sequence[int], room: int) -> list[Example]:
        """Special tokens count too, as they do for models trained to give sentence embeddings."""
        self.counts["cut"] += self._cuts and len(ids) > room
        starts = range(0, len(ids), room)[: 1 if self._cuts else None]
        pieces = [self.tokenizer.wrap(ids[start : start + room])[0] for start in starts]
        return [Example(piece, self._modules.rows(len(piece))) for piece in pieces]

    def _vectors(self, texts: list[str], run: BatchRunner) -> Iterator[np.ndarray | None]:
        texts = [text.lower() for text in texts] if self._modules.lower_case else texts
        room = self.room()
        groups = [self._whole_windows(ids, room) for ids in self.ids_of(texts, self.overlong if self._cuts else None)]
        pooled = run(self._read, list(chain(*groups)))
        for group in groups:
            if len(group) > 1:
                parts, sizes = [next(pooled) for _ in group], list(map(len, group))
                yield np.max(parts, axis=0) if self.pooling == "max" else np.average(parts, axis=0, weights=sizes)
            elif group:
                yield unit_vectors(next(pooled)) if self._modules.normalises else next(pooled)
            else:
                yield None

    def predict(self, records: Sequence[Record], run: BatchRunner) -> list[Prediction | None]:
        vectors: Iterable[np.ndarray | None]
        if self.per_token:
            windows = [self.windows(ids, np.arange(len(ids))) for ids in self.ids_of(texts_of(records))]
            vectors = run_grouped(run, _read_states, windows)
        else:
            vectors = self._vectors(texts_of(records), run)
        return [None if rows is None else {"embedding": rows} for rows in vectors]


TASK = Embedding

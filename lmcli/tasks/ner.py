"""Named entities: one tag for each word, read at the word's first piece."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor
from torch.nn import functional

from lmcli import events
from lmcli.data.packing import pack
from lmcli.data.records import Record
from lmcli.data.tags import OUTSIDE, Span, spans_from_tags, split_tag, tags_from_spans
from lmcli.data.words import word_offsets
from lmcli.errors import InputError
from lmcli.model.network import Network
from lmcli.tasks.base import (
    Example,
    Prediction,
    Report,
    Run,
    by_sequence,
    joined_targets,
    ratio,
    rounded,
    run_grouped,
    texts_of,
)
from lmcli.tasks.labels import listed
from lmcli.tasks.metrics import span_scores
from lmcli.tasks.supervised import SupervisedTask
from lmcli.tasks.viterbi import TagGrammar


def _words_and_spans(record: Record) -> tuple[list[str], list[Span]]:
    if record.tokens is not None and record.tags is not None:
        return record.tokens, spans_from_tags(record.tags)
    text, entities = record.text or "", record.entities or []
    offsets = word_offsets(text, [edge for entity in entities for edge in (entity.start, entity.end)])
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
    spans = [Span(kind, bisect_left(starts, start), bisect_right(ends, end)) for kind, start, end in entities]
    return [text[start:end] for start, end in offsets], [span for span in spans if span.start < span.end]


def _offsets_in_text(record: Record) -> list[tuple[int, int]]:
    text = texts_of([record])[0]
    if not record.tokens or " ".join(record.tokens) != text:
        return word_offsets(text)
    ends = np.cumsum([len(token) + 1 for token in record.tokens]) - 1
    return [(int(end) - len(token), int(end)) for token, end in zip(record.tokens, ends, strict=True)]


class EntityRecognition(SupervisedTask):
    shape = "tagged"
    head = "token"
    main_metric = "f1"
    decode = "viterbi"

    @staticmethod
    def labels_of(records: Sequence[Record]) -> tuple[str, ...]:
        kinds = sorted({span.type for record in records for span in _words_and_spans(record)[1]})
        if not kinds:
            raise InputError("marks no entity, so there is nothing to learn. Check --label-column.", records[0].source)
        return (OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in "BI"))

    @cached_property
    def _grammar(self) -> TagGrammar:
        return TagGrammar(self.labels)

    def _encode(self, sentences: list[list[str]]) -> list[list[Example]]:
        encoded = self.tokenizer.encode_words(sentences)
        return [self.windows(words.ids, np.array(words.first_pieces, np.int64)) for words in encoded]

    def _tag_indices(self, spans: Sequence[Span], length: int) -> np.ndarray:
        """-1 for a tag that the model lacks."""
        index = {label: number for number, label in enumerate(self.labels)}
        return np.array([index.get(tag, -1) for tag in tags_from_spans(spans, length)], np.int64)

    @staticmethod
    def _read(network: Network, examples: list[Example]) -> list[np.ndarray]:
        packed = pack(examples)
        return by_sequence(network.token_logits(network(packed)).log_softmax(dim=-1), packed)

    def _decode(self, log_probs: np.ndarray) -> list[Span]:
        path = self._grammar.decode(log_probs) if self.decode == "viterbi" else log_probs.argmax(axis=1)
        return spans_from_tags([self.labels[index] for index in path])

    def _in_model_terms(self, records: Sequence[Record], known_to: str) -> tuple[list[list[str]], list[list[Span]]]:
        """Words and spans, with the types spelled as the model spells them."""
        known = {kind.casefold(): kind for _, kind in map(split_tag, self.labels) if kind}
        exact = set(known.values())
        sentences, spans = zip(*map(_words_and_spans, records), strict=True)
        unknown: dict[str, Record] = {}
        for record, sentence_spans in zip(records, spans, strict=True):
            for place, span in enumerate(sentence_spans):
                if span.type.casefold() not in known:
                    unknown.setdefault(span.type, record)
                elif span.type not in exact:
                    sentence_spans[place] = span._replace(type=known[span.type.casefold()])
        for kind, record in unknown.items():
            problem = f"the entity type '{kind}' is not one of {known_to}: {listed(sorted(exact))}."
            if not any(span.type in exact for sentence_spans in spans for span in sentence_spans):
                raise InputError(problem, record.source, record.line)
            events.warn(f"{record.source}, line {record.line}: {problem} Such entities count as missed.")
        return list(sentences), list(spans)

    def training_examples(self, records: Sequence[Record]) -> list[Example]:
        sentences, spans = self._in_model_terms(records, "the model's")
        examples = []
        for words, sentence_spans, windows in zip(sentences, spans, self._encode(sentences), strict=True):
            ends = np.cumsum([len(window.rows) for window in windows], dtype=np.int64)
            shares = np.split(self._tag_indices(sentence_spans, len(words)), ends)
            examples += [replace(window, targets=share) for window, share in zip(windows, shares, strict=False)]
        return examples

    def target_counts(self, examples: Sequence[Example]) -> list[int]:
        return [sum(len(example.targets) for example in examples)]

    def summed_losses(self, network: Network, examples: Sequence[Example]) -> list[Tensor]:
        logits = network.token_logits(network(pack(examples)))
        return [functional.cross_entropy(logits, joined_targets(network, examples), reduction="sum")]

    def scorer(self, records: Sequence[Record], known_to: str) -> Callable[[Run], Report]:
        sentences, actual = self._in_model_terms(records, known_to)
        groups = self._encode(sentences)

        def score(run: Run) -> Report:
            predicted: list[list[Span]] = []
            loss, tag_count = 0.0, 0
            for spans, log_probs in zip(actual, run_grouped(run, self._read, groups), strict=True):
                predicted.append([] if log_probs is None else self._decode(log_probs))
                if log_probs is not None:
                    tags = self._tag_indices(spans, len(log_probs))
                    loss -= float(log_probs[tags >= 0, tags[tags >= 0]].sum())
                    tag_count += int((tags >= 0).sum())
            overall, per_type = span_scores(actual, predicted)
            protocol = {"scoring": "conlleval", "decode": self.decode, "max_length": self.max_length}
            return Report(len(actual), {"loss": ratio(loss, tag_count), **overall}, {}, per_type, protocol)

        return score

    def _entities(self, text: str, offsets: list[tuple[int, int]], log_probs: np.ndarray) -> list[Prediction]:
        spans = self._decode(log_probs)
        scores = map(rounded, self._grammar.span_probabilities(log_probs, spans))
        entities = []
        for (kind, first, after), score in zip(spans, scores, strict=True):
            start, end = offsets[first][0], offsets[after - 1][1]
            entities.append({"text": text[start:end], "type": kind, "start": start, "end": end, "score": score})
        return entities

    def predict(self, records: Sequence[Record], run: Run) -> list[Prediction | None]:
        texts, offsets = texts_of(records), [_offsets_in_text(record) for record in records]
        sentences = [[text[start:end] for start, end in words] for text, words in zip(texts, offsets, strict=True)]
        outputs = run_grouped(run, self._read, self._encode(sentences))
        return [
            {"entities": [] if log_probs is None else self._entities(text, words, log_probs)}
            for text, words, log_probs in zip(texts, offsets, outputs, strict=True)
        ]

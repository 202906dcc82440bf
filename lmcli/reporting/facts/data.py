"""What labelled data holds, and what in it would mislead a model or its scores."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lmcli.data.readers.source import counted
from lmcli.data.readers.tagging.entity_checks import spans_within_words
from lmcli.data.records import Record, Shape
from lmcli.data.splits import lack_of
from lmcli.data.splits.survey import SplitSurvey, Survey
from lmcli.data.tags import spans_from_tags
from lmcli.reporting.facts.lengths import Ruler, summary
from lmcli.reporting.wording import percent, shortened

TASK_OF_SHAPE = {
    "text": "classify",
    "scored": "classify",
    "tagged": "ner",
    "words": "tag",
    "qa": "qa",
    "choice": "choice",
    "target": "seq2seq",
}
_WORRYING_UNKNOWN_RATE = 0.01
_LOPSIDED = 10  # the largest class is this many times the smallest
_MOST_NAMED = 5


def _text(record: Record) -> str:
    """Beside words, `text` may be no more than the sentence's name."""
    if record.messages:
        return "\n".join(content for _, content in record.messages)
    return " ".join(record.tokens) if record.tokens else record.text or ""


def _parts(record: Record) -> tuple[str, str]:
    """The two texts of the longest sequence that a model reads of a record. The second may be empty."""
    second = " ".join(filter(None, (record.text_pair, record.question, max(record.choices or [""], key=len))))
    return _text(record), second


def _input_key(record: Record) -> str:
    """Equal for inputs that differ in letter case and spacing alone."""
    texts = (_text(record), record.text_pair, record.question, *(record.choices or ()))
    return " ".join(" \0 ".join(text or "" for text in texts).casefold().split())


def _answer_key(record: Record, shape: Shape) -> Hashable:
    if shape == "scored":
        return float(record.label or 0)
    if record.entities is not None:
        return tuple((kind, _text(record)[start:end].casefold()) for kind, start, end in record.entities)
    if record.answers is not None:
        return frozenset(answer.text.casefold() for answer in record.answers)
    return record.label, frozenset(record.labels or ()), tuple(record.tags or ()), record.target


def _labels(record: Record, shape: Shape) -> Iterable[str]:
    if shape == "qa":
        return ["answerable" if record.answers else "unanswerable"]
    if shape == "tagged":
        return [span.type for span in record.entities or spans_from_tags(record.tags or ())]
    return record.tags or record.labels or ([] if record.label is None else [record.label])


def _place(record: Record) -> str:
    """With the start of its text, since all records of a JSON file may be on one line."""
    text = shortened(record.question or _text(record), 40)
    return f"{Path(record.source).name}, line {record.line}" + (f", '{text}'" if text else "")


def _named(labels: Sequence[str]) -> str:
    more = f" and {len(labels) - _MOST_NAMED:,} more" if len(labels) > _MOST_NAMED else ""
    return ", ".join(f"'{shortened(label, 30)}'" for label in labels[:_MOST_NAMED]) + more


class _SplitFacts:
    def __init__(self, split: SplitSurvey, shape: Shape):
        self.split, self.shape, self.findings = split, shape, list[str]()
        has_pairs = any(record.text_pair for record in split.records)
        lacks = [lack_of(record, shape, has_pairs) for record in split.records]
        self.is_labelled = None in lacks
        usable = None if self.is_labelled else "no label"
        self.records = [record for record, lack in zip(split.records, lacks, strict=True) if lack == usable]
        self.copies: dict[str, list[Record]] = defaultdict(list)
        for record in self.records:
            self.copies[_input_key(record)].append(record)
        self.facts: dict[str, Any] = {"examples": len(self.records), "unlabelled": lacks.count("no label")}
        self.facts |= {"files": list(map(str, split.paths)), "malformed": len(split.malformed)}
        self.facts["left_out"] = dict(Counter(lack for lack in lacks if lack != usable))
        if not self.is_labelled:
            self._find("has no labels, so `lmcli predict` reads it and `lmcli eval` does not.")
        for lack, count in self.facts["left_out"].items():
            first = split.records[lacks.index(lack)]
            self._find(f"has {counted(count, 'record')} with {lack}, left out (first: {_place(first)}).")
        if split.malformed:
            self._find(
                f"has {counted(len(split.malformed), 'malformed record')}, which finetune refuses. "
                f"The first: {split.malformed[0]}"
            )

    def _find(self, text: str) -> None:
        self.findings.append(f"{self.split.name} {text}")

    def count_labels(self, trained_on: dict[str, int] | None) -> None:
        if not self.is_labelled:
            return
        if self.shape == "scored":
            self.facts["scores"] = summary([float(record.label or 0) for record in self.records])
            return
        counts = Counter(label for record in self.records for label in _labels(record, self.shape))
        self.facts["labels"] = labels = dict(counts.most_common())
        if trained_on and self.shape != "choice" and (unseen := [name for name in labels if name not in trained_on]):
            self._find(f"has labels that train lacks: {_named(unseen)}.")
        if self.shape == "text" and self.split.name == "train" and labels:
            (first, most), (last, least) = counts.most_common()[0], counts.most_common()[-1]
            if len(labels) == 1:
                self._find(f"has one label only, {_named([first])}. Is --label-column the right one?")
            elif most >= _LOPSIDED * least:
                self._find(
                    f"is lopsided: {_named([first])} has {most:,} examples and {_named([last])} has {least:,}. "
                    "Judge by macro_f1, and try --class-weights."
                )

    def check_spans(self) -> None:
        if all(record.entities is None for record in self.records):
            return
        cut = list(spans_within_words(self.records))
        self.facts["spans_within_words"] = len(cut)
        if cut:
            record, (_, start, end) = cut[0]
            self._find(
                f"has {counted(len(cut), 'span')} with an end inside a word, which wrong offsets would cause "
                f"(first: '{shortened(_text(record)[start:end], 30)}' at {_place(record)})."
            )

    def check_tags(self) -> None:
        if self.split.scheme is None:
            return
        faults = self.split.ill_formed_tags
        self.facts |= {"tag_scheme": self.split.scheme, "ill_formed_tags": len(faults)}
        if faults:
            source, line, tag = faults[0]
            self._find(
                f"has {counted(len(faults), 'ill-formed tag')} for {self.split.scheme}, read as conlleval reads them "
                f"(first: {tag}, in the sentence at {Path(source).name}, line {line})."
            )

    def find_repeats(self, earlier: Sequence["_SplitFacts"]) -> None:
        repeated = [records for records in self.copies.values() if len(records) > 1]
        conflicts = [records for records in repeated if len({_answer_key(one, self.shape) for one in records}) > 1]
        duplicates = len(self.records) - len(self.copies)
        self.facts |= {"duplicates": duplicates, "conflicting_labels": len(conflicts), "overlap": {}}
        if repeated:
            self._find(f"has {counted(duplicates, 'duplicate')} (first: {_place(repeated[0][1])}).")
        if conflicts:
            first = conflicts[0][0]
            other = next(one for one in conflicts[0] if _answer_key(one, self.shape) != _answer_key(first, self.shape))
            where = f"first: {_place(other)}, against line {first.line}"
            self._find(f"has {counted(len(conflicts), 'text')} with conflicting labels ({where}).")
        for split in earlier:
            shared = [record for key, records in self.copies.items() if key in split.copies for record in records]
            self.facts["overlap"][split.split.name] = len(shared)
            if shared:
                share = percent(len(shared) / len(self.records))
                name = "train, which flatters its scores" if split.split.name == "train" else split.split.name
                self._find(
                    f"shares {counted(len(shared), 'example')} ({share}) with {name} (first: {_place(shared[0])})."
                )

    def measure(self, ruler: Ruler | None) -> None:
        firsts, seconds = zip(*map(_parts, self.records), strict=True) if self.records else ((), ())
        pairs = list(zip(firsts, seconds, strict=True))
        words = [len(first.split()) + len(second.split()) for first, second in pairs]
        self.facts |= {"characters": summary([len(a) + len(b) for a, b in pairs]), "words": summary(words)}
        if ruler is None:
            return
        (first_counts, unknown), (second_counts, more_unknown) = ruler.count(firsts), ruler.count(seconds)
        tokens, added = first_counts + second_counts, ruler.tokenizer.added_count
        lengths = tokens + np.where(second_counts > 0, added(pair=True), added())
        self.facts |= ruler.facts(lengths, int(tokens.sum()), unknown + more_unknown, sum(words))
        if over := self.facts.get("over_limit"):
            fate = "read in overlapping windows" if self.shape in ("tagged", "words", "qa") else "cut to fit"
            share = percent(over / len(lengths))
            self._find(f"has {counted(over, 'example')} ({share}) over {ruler.limit:,} tokens, which would be {fate}.")
        if self.facts["unknown_rate"] >= _WORRYING_UNKNOWN_RATE:
            self._find(f"has {percent(self.facts['unknown_rate'])} unknown tokens: the tokenizer fits this text badly.")


def data_facts(survey: Survey, ruler: Ruler | None) -> dict[str, Any]:
    splits: list[_SplitFacts] = []
    for surveyed in survey.splits:
        split = _SplitFacts(surveyed, survey.shape)
        split.count_labels(next((one.facts.get("labels") for one in splits if one.split.name == "train"), None))
        split.check_tags()
        split.check_spans()
        split.find_repeats(splits)
        split.measure(ruler)
        splits.append(split)
    records = [record for split in splits for record in split.records]
    return {
        "task": TASK_OF_SHAPE[survey.shape],
        "pairs": any(record.text_pair for record in records),
        "regression": survey.shape == "scored",
        "multi_label": any(record.labels is not None for record in records),
        "splits": {split.split.name: split.facts for split in splits},
        "findings": [finding for split in splits for finding in split.findings],
    }

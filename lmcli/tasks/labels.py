"""Matching the labels of a data set to those of a model."""

import re
from collections.abc import Sequence

from lmcli import events
from lmcli.data.readers.labels import label_key
from lmcli.data.records import Record
from lmcli.errors import InputError

_POSITIVE_NAMES = {"1", "+1", "true", "yes", "pos", "positive"}


def _is_whole(label: str) -> bool:
    return re.fullmatch(r"[+-]?\d+", label) is not None


def listed(labels: Sequence[str]) -> str:
    return ", ".join(labels[:12]) + (f" and {len(labels) - 12} more" if len(labels) > 12 else "")


def class_labels(records: Sequence[Record]) -> tuple[str, ...]:
    """The classes of a training split: numbers in their order, names in the alphabet's."""
    labels = {record.label or "" for record in records}
    source = records[0].source
    if len(labels) < 2:
        raise InputError(f"every row has the label '{min(labels)}', and a classifier needs two or more.", source)
    if all(map(_is_whole, labels)):
        return tuple(sorted(labels, key=lambda label: (int(label), label)))
    if len(labels) > 20 and all(re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", label, re.I) for label in labels):
        raise InputError(
            f"the labels are {len(labels)} different numbers with fractions, so scores and not classes. "
            "Name a column of classes with --label-column.",
            source,
        )
    return tuple(sorted(labels))


def label_indices(records: Sequence[Record], labels: Sequence[str], known_to: str) -> list[int]:
    """By name, in any letter case; or whole numbers by index, where the model's labels are names."""
    index = {label_key(label): number for number, label in enumerate(labels)}
    found = {label_key(record.label or "") for record in records}
    by_number = {str(number): number for number in range(len(labels))}
    if not any(map(_is_whole, labels)) and found <= by_number.keys():
        events.note("Labels are matched by index: " + listed([f"{n} is {label}" for n, label in enumerate(labels)]))
        index = by_number
    for record in records:
        if label_key(record.label or "") not in index:
            raise InputError(
                f"the label '{record.label}' is not one of {known_to}: {listed(labels)}.", record.source, record.line
            )
    return [index[label_key(record.label or "")] for record in records]


def positive_label(labels: Sequence[str]) -> str:
    """Of two labels: the one named as such, or the one that the other negates, or the second."""
    first, second = (label.casefold() for label in labels)
    negated = re.fullmatch(rf"(not|non|no|un|in|im)[ _-]?{re.escape(first)}", second)
    return labels[0] if negated or (first in _POSITIVE_NAMES and second not in _POSITIVE_NAMES) else labels[1]

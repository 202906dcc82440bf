"""Reading the `confusion` of eval's result, whose rows are the actual labels."""

from typing import Any, NamedTuple

OUTSIDE_MEANING = "O: no entity with exactly these ends."


class Confusion(NamedTuple):
    actual: str
    predicted: str
    times: int
    share: float  # of the actual label's examples


def commonest_confusions(confusion: dict[str, Any], most: int) -> list[Confusion]:
    labels = confusion["labels"]
    found = [
        Confusion(actual, predicted, count, count / sum(row))
        for actual, row in zip(labels, confusion["counts"], strict=True)
        for predicted, count in zip(labels, row, strict=True)
        if count and actual != predicted
    ]
    return sorted(found, key=lambda entry: -entry.times)[:most]

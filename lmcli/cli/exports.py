"""predict's answers as CSV for spreadsheets, and as CoNLL for conlleval."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from lmcli import events
from lmcli.data.tags import OUTSIDE
from lmcli.errors import InputError

if TYPE_CHECKING:
    from lmcli.stages.predict import Answered

_FORMULA = re.compile(r"\s*[-=+@]|[\t\r]")
_NUMBER = re.compile(r" *[-+](\d+([.,]\d+)*\.?|[.,]\d+)(e[-+]?\d+)?%? *", re.ASCII | re.IGNORECASE)
# The semicolon and the tab too, at which spreadsheets split in some countries.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_MOST_NAMED = 5


def csv_cell(value: Any) -> str:
    if not isinstance(value, str):
        text = "" if value is None else json.dumps(value, ensure_ascii=False)
    else:
        text = f"'{value}" if _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _csv_line(values: Iterable[Any]) -> str:
    return (",".join(map(csv_cell, values)) or '""') + "\n"  # readers skip an empty line


def _flattened(record: dict[str, Any], key: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The record's own cells, and those of its answer."""
    own = {name: value for name, value in record.items() if name != key}
    answer = {f"{key}_{name}": value for name, value in (record[key] or {}).items()}
    if taken := own.keys() & answer.keys():
        raise InputError(f"the input already has a column '{min(taken)}'. Put the answer elsewhere with --output-key.")
    return own, answer


def csv_lines(records: Iterator[dict[str, Any]], key: str, sample_size: int, with_errors: bool) -> Iterator[str]:
    """A line for each record, the first with the header before it.

    The columns are those of the first `sample_size` records, and of as many more as it takes to meet an answer.
    """
    sample: list[dict[str, Any]] = []
    failure = None
    try:
        for record in records:
            sample.append(record)
            if record[key] is not None:
                break
        sample += islice(records, max(0, sample_size - len(sample)))
    except InputError as error:  # as in JSON lines, the records before a malformed one are answered
        failure = error
    cells = [_flattened(record, key) for record in sample]
    own = [name for fields, _ in cells for name in fields if not (with_errors and name == "error")]
    answers = [name for _, answer in cells for name in answer] or [key]
    columns = list(dict.fromkeys([*own, *answers, *(["error"] if with_errors else [])]))
    header = _csv_line(columns)
    left_out: Counter[str] = Counter()
    for fields, answer in chain(cells, () if failure else (_flattened(record, key) for record in records)):
        row = fields | answer
        yield header + _csv_line(row.pop(name, None) for name in columns)
        header = ""
        left_out.update(name for name, value in row.items() if value is not None)
    if left_out:
        named = ", ".join(f"'{name}' of {count:,}" for name, count in left_out.most_common(_MOST_NAMED))
        events.warn(
            f"Left out {len(left_out):,} fields that came after the header was written: {named} records. "
            "--output-format jsonl keeps every field."
        )
    if failure:
        raise failure


def entity_tags(entities: Sequence[dict[str, Any]], words: Sequence[Sequence[int]]) -> list[str]:
    """IOB2 tags for the words, from entities in order, in characters."""
    tags, remaining, previous = [], iter(entities), None
    entity = next(remaining, None)
    for start, end in words:
        while entity and entity["end"] <= start:
            entity = next(remaining, None)
        if entity and entity["start"] < end:
            tags.append(f"{'I' if entity is previous else 'B'}-{entity['type']}")
            previous = entity
        else:
            tags.append(OUTSIDE)
    return tags


def conll_sentences(answers: Iterator["Answered"], key: str) -> Iterator[str]:
    """For each record: a line of `word [gold] predicted` for each word, and an empty line."""
    has_gold = None
    joined = unanswered = 0
    for number, answer in enumerate(answers, 1):
        if answer.task not in ("ner", "tag"):
            raise InputError(f"--output-format conll is for ner and tag, and the task here is {answer.task}. Try csv.")
        prediction, words = answer.output[key], answer.words
        if prediction is None or not words:
            unanswered += 1
            continue
        has_gold = answer.tags is not None if has_gold is None else has_gold
        if has_gold != (answer.tags is not None):
            raise InputError(
                f"record {number:,} has {'no ' if has_gold else ''}gold tags, unlike those before it, and CoNLL "
                "needs the same columns throughout. Give all records tags or none, or use --output-format jsonl."
            )
        if answer.task == "tag":
            predicted = [tag or "_" for tag in prediction["tags"]]  # none under --min-score
        else:
            predicted = entity_tags(prediction["entities"], words)
        texts = [answer.seen["text"][start:end] for start, end in words]
        lines = []
        for cells in zip(texts, *([answer.tags] if answer.tags is not None else []), predicted, strict=True):
            solid = ["_".join(cell.split()) or "_" for cell in cells]  # conlleval splits a line at spaces
            joined += solid != list(cells)
            lines.append(" ".join(solid) + "\n")
        yield "".join(lines) + "\n"
    if joined:
        events.warn(f"{joined:,} words or their tags are empty or hold spaces, and are written with _ instead.")
    if unanswered:
        events.warn(f"Left out {unanswered:,} records that have no words or no answer.")

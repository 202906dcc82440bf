"""Labelled data and predict's input, in whatever format they come, as records."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.files.names import is_pipe
from lmcli.data.in_memory import SOURCE
from lmcli.data.readers.detection import NOT_LINES, asked_format, choose_format
from lmcli.data.readers.examples.choices import multiple_choice
from lmcli.data.readers.examples.labels import (
    NO_TAGS,
    NO_WORD_LABELS,
    NoLabelsError,
    drop_placeholders,
    unify_spellings,
)
from lmcli.data.readers.examples.questions import questions
from lmcli.data.readers.examples.scores import read_scores
from lmcli.data.readers.examples.shapes import labelled_shape, shape_of_rows, wrong_shape
from lmcli.data.readers.examples.targets import texts_with_targets
from lmcli.data.readers.examples.texts import joined_labels, labelled_texts
from lmcli.data.readers.examples.unlabelled import Unlabelled
from lmcli.data.readers.examples.verdicts import accepted
from lmcli.data.readers.formats.lined_up import group_of
from lmcli.data.readers.formats.plain import read_plain
from lmcli.data.readers.formats.table import may_be_table
from lmcli.data.readers.joining import joined_rows
from lmcli.data.readers.rows import open_rows, to_records
from lmcli.data.readers.source import SAMPLE_SIZE, Convert, Lookahead, Row, Source, counted, spread
from lmcli.data.readers.tagging.annotations import tagged_texts, tagging_shape, word_label_field, words_record
from lmcli.data.readers.tagging.conll import conll_shape, read_conll
from lmcli.data.readers.tagging.entity_checks import settle_entities
from lmcli.data.readers.tagging.standoff import brat_texts
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.errors import InputError


def read_records(
    path: str | Path, shape: Shape | None, options: ReadOptions, *, keep_errors: bool = False, split: str | None = None
) -> list[Record]:
    """The records of one labelled file, blank rows aside.

    With no `shape`, they are of whatever kind it holds. With `keep_errors`, a malformed one has an `error`.
    """
    with _reading(Source(path, options.encoding, None), options) as (source, options), _no_collection():
        input_format = _labelled_format(source, shape, options)
        is_lines = input_format not in (*NOT_LINES, "brat", "lined up")
        if is_lines and not source.first_line():
            raise InputError("is empty. Give a file with labelled examples.")
        shape, records = _read(source, input_format, shape, options)
        if not records:
            source.report_mends()
            raise InputError("has no records. Give a file with labelled examples.")
        if not keep_errors and (error := next((record.error for record in records if record.error), None)):
            raise error
        _settle_labels([record for record in records if not record.error], source, shape, options)
    if is_lines and not source.detected_encoding:
        source.findings.insert(0, options.encoding or "UTF-8")
    source.report(counted(len(records), "record") + (f" for {split}" if split else ""))
    source.report_mends()
    unify_spellings(records)
    return records


def stream_records(
    path: str | Path | Source,
    options: ReadOptions,
    *,
    pairs: bool = False,
    keep_errors: bool = False,
    shape: Shape | None = None,
) -> Iterator[Record]:
    """One record for each of the input's, in order and in bounded memory. Labels are optional.

    With no `shape`, the records are of whatever kind the input holds.
    """
    source = path if isinstance(path, Source) else Source(path, options.encoding, 1 if is_pipe(path) else SAMPLE_SIZE)
    with _reading(source, options) as (source, options):
        for record in _stream(source, options, pairs, shape):
            source.report()
            if record.error and not keep_errors:
                raise record.error
            yield record
        source.report_mends()


def records_of(
    items: Iterable[dict[str, Any]], options: ReadOptions, pairs: bool, shape: Shape | None
) -> Iterator[Record]:
    """Records from a Python caller, read as lines of JSONL are. Those with other fields may have another layout."""
    source, rows = Source(SOURCE, None, None), [Row(fields, number) for number, fields in enumerate(items, 1)]

    @cache
    def converter(keys: tuple[str, ...]) -> Convert:
        sample = list(islice((row for row in rows if tuple(row.fields) == keys), SAMPLE_SIZE))
        return Unlabelled([], sample, source, options, pairs, shape)

    def convert(row: Row) -> Record:
        if row.fields.keys() == {"text"} and not pairs and isinstance(text := row.fields["text"], str):
            return Record(row.fields, SOURCE, row.line, text)
        return converter(tuple(row.fields))(row)

    return to_records(rows, source, convert)


def read_rows(path: str | Path, options: ReadOptions) -> tuple[Source, list[Row]]:
    """The rows of a table of any format, blank ones aside, for a caller that gives the columns their meaning."""
    with _reading(Source(path, options.encoding, None), options) as (source, options):
        _, stream = open_rows(source, choose_format(source, "text", options), options, "text")
        rows = [row for row in stream if not row.is_blank]
        for row in rows:
            if row.error:
                raise InputError(row.error.cause, source.name, row.line)
    return source, rows


def detect_shape(path: str | Path, options: ReadOptions) -> Shape | None:
    """What the file's first records hold; None for plain text. Scores count as "text"."""
    with _sampling(path, options) as (source, options):
        input_format = _labelled_format(source, None, options)
        if input_format == "text":
            if options.input_format or source.is_live or not may_be_table(source.head(), options):
                return None
            input_format = "csv"
        if input_format == "conll":
            return conll_shape(source, options)
        _, rows = _labelled_rows(source, input_format, options, None)
        return labelled_shape(accepted(_sound(list(islice(rows, SAMPLE_SIZE))), source, None, options), options)


def check_labelled(path: str | Path, options: ReadOptions) -> None:
    """Raise `NoLabelsError` if the first records have none, without reading the rest."""
    with _sampling(path, options) as (source, options):
        if (input_format := _labelled_format(source, None, options)) != "conll":
            _read(source, input_format, None, options)


@contextmanager
def _reading(source: Source, options: ReadOptions) -> Iterator[tuple[Source, ReadOptions]]:
    """Readers raise with a cause alone; the file's name is added here."""
    options = replace(options, input_format=asked_format(options))
    try:
        yield source, options
    except InputError as error:
        if error.path is not None:
            raise
        raise type(error)(error.cause, source.name, error.line) from None


@contextmanager
def _no_collection() -> Iterator[None]:
    """Records hold no cycles, and Python would search them all again and again as they pile up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def _sampling(path: str | Path, options: ReadOptions) -> Iterator[tuple[Source, ReadOptions]]:
    with _reading(Source(path, options.encoding, SAMPLE_SIZE), options) as opened, events.listening(lambda _: None):
        yield opened


def _labelled_format(source: Source, shape: Shape | None, options: ReadOptions) -> str:
    """Labels may be in other files, which only a reading that wants labels looks for."""
    if options.edition > 1 and options.input_format is None and options.separator is None and not is_pipe(source.path):
        if shape in (None, "tagged") and brat_texts(Path(source.path)):
            return "brat"
        if group_of(source.path):
            return "lined up"
    return choose_format(source, shape, options)


def _labelled_rows(
    source: Source, input_format: str, options: ReadOptions, shape: Shape | None
) -> tuple[list[str], Iterator[Row]]:
    if input_format == "lined up" and (group := group_of(source.path)):
        return [], joined_rows(group, source, options)
    return open_rows(source, input_format, options, shape)


def _sound(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if not row.error and not row.is_blank]


def _read(source: Source, input_format: str, shape: Shape | None, options: ReadOptions) -> tuple[Shape, list[Record]]:
    if input_format == "text":
        raise NoLabelsError("plain text has no labels. Give a table or JSONL file that has them.")
    if input_format == "conll":
        shape = shape or conll_shape(source, options)
        if shape not in ("tagged", "words"):
            raise InputError("holds tagged words. Use 'finetune ner' or 'finetune tag', or name an --input-format.")
        return shape, list(read_conll(source, options, shape, needs_tags=True))
    names, stream = _labelled_rows(source, input_format, options, shape)
    rows = accepted([row for row in islice(stream, source.sample_size) if not row.is_blank], source, shape, options)
    sound = [row for row in rows if not row.error]
    if shape is None:
        shape, options = labelled_shape(spread(sound), options), replace(options, guesses_direction=True)
    try:
        convert = _converter(names, sound, source, shape, options) if sound else None
    except InputError:
        for row in rows:
            if row.error:  # the likelier cause
                raise InputError(row.error.cause, row.file or source.name, row.line) from None
        raise
    return shape, list(to_records(rows, source, convert or (lambda row: Record(row.fields, source.name, row.line))))


def _converter(names: list[str], rows: list[Row], source: Source, shape: Shape, options: ReadOptions) -> Convert:
    if shape == "qa":
        return questions(names, rows, source, options, labelled=True)
    if shape == "target" and (convert := texts_with_targets(names, rows, source, options)):
        return convert
    if shape == "choice":
        return multiple_choice(names, rows, source, options, labelled=True)
    if shape in ("tagged", "words"):
        if names and not options.text_columns and not tagging_shape(spread(rows), options):
            raise NoLabelsError(NO_TAGS if shape == "tagged" else NO_WORD_LABELS)
        if shape == "tagged":
            return tagged_texts(rows, source, options)
        if column := word_label_field(rows[0], options):
            source.findings.append(f"tags from '{column}'")
        return lambda row: words_record(row, source.name, options)
    found = "text" if options.text_columns else shape_of_rows(spread(rows), options)
    # A text with a label may well have its words or entities beside it.
    if found in ("qa", "choice") or (found != "text" and "text" not in map(str.lower, rows[0].fields)):
        raise wrong_shape(found)
    try:
        return labelled_texts(names, rows, source, options)
    except InputError:
        if options.text_columns or labelled_shape(spread(rows), options) != "target":
            raise
        raise NoLabelsError(
            "holds texts with targets, and no labels. Use 'finetune seq2seq', or a file with a class for each text."
        ) from None


def _settle_labels(records: list[Record], source: Source, shape: Shape, options: ReadOptions) -> None:
    """What only all of a file's labels together can tell."""
    if shape in ("text", "scored"):
        read_scores(records, source, is_required=shape == "scored", is_wary=options.edition > 1)
        drop_placeholders(records)
        if separator := joined_labels(records):
            events.warn(f"{source.name}: some labels look like several. If they are, pass --multi-label '{separator}'.")
    elif shape == "qa" and (count := sum(record.answers == [] for record in records)):
        source.findings.append(f"{counted(count, 'question')} with no answer in the context")
    elif shape == "words" and records and all(record.tags is None for record in records):
        raise NoLabelsError(NO_WORD_LABELS)
    elif shape == "tagged" and records:
        settle_entities(records, source, options)


def _stream(source: Source, options: ReadOptions, pairs: bool, shape: Shape | None) -> Iterator[Record]:
    # On a pipe, blank lines before the one that tells the format are answered as they come.
    while source.is_live and options.input_format in (None, "text", "jsonl") and (ahead := source.peek(1)):
        if ahead[0][1].strip():
            break
        yield next(read_plain(source, pairs))
    input_format = choose_format(source, None, options)
    if input_format == "text" or (input_format not in NOT_LINES and not source.first_line()):
        yield from read_plain(source, pairs)
    elif input_format == "conll":
        if pairs:
            raise InputError("holds tagged words, and this task needs two texts. Give a table or JSONL.")
        yield from read_conll(source, options, "words" if shape == "words" else "tagged", needs_tags=False)
    else:
        names, stream = open_rows(source, input_format, options, shape if not pairs else "text")
        rows = Lookahead(stream)
        # One JSON record on a pipe may be malformed itself, which is no fault of the whole input.
        sample = _sound(rows.peek(source.sample_size)) if names or not source.is_live else []
        yield from to_records(rows, source, Unlabelled(names, sample, source, options, pairs, shape))

"""Labelled data and predict's input, in whatever format they come, as records."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lmcli import events
from lmcli.data.readers.annotations import tagged_record, tokens_of, written_tags
from lmcli.data.readers.columns import Columns, choose_columns, find_column, listed
from lmcli.data.readers.conll import read_conll
from lmcli.data.readers.formats import asked_format, choose_format, refuse_unread
from lmcli.data.readers.jsonfile import read_json_document, read_json_lines
from lmcli.data.readers.labels import NO_TAGS, NoLabelsError, unify_spellings
from lmcli.data.readers.plain import read_plain
from lmcli.data.readers.source import SAMPLE_SIZE, Lookahead, Row, Source, counted
from lmcli.data.readers.table import Table
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.data.tags import scheme_name
from lmcli.data.textfile import STDIN
from lmcli.errors import InputError

__all__ = ["NoLabelsError", "read_records", "stream_records"]


def read_records(path: str | Path, shape: Shape, options: ReadOptions) -> list[Record]:
    """The records of one labelled file, blank rows aside."""
    refuse_unread(path, options)
    options = replace(options, input_format=asked_format(options))
    source = Source(path, options.encoding, sample_size=None)
    with _placing_errors(source):
        if not source.first_line():
            raise InputError("is empty. Give a file with labelled examples.")
        input_format = choose_format(path, source, shape, options)
        read = _read_texts if shape == "text" else _read_tagged
        records = read(source, input_format, options)
    events.note(f"{source.name}: {', '.join(source.findings)}; {counted(len(records), 'record')}.")
    unify_spellings(records)
    return records


def stream_records(
    path: str | Path, options: ReadOptions, *, pairs: bool = False, keep_errors: bool = False
) -> Iterator[Record]:
    """One record for each of the input's, in order and in bounded memory. Labels are optional."""
    refuse_unread(path, options)
    options = replace(options, input_format=asked_format(options))
    is_file = str(path) != STDIN and Path(path).is_file()
    source = Source(path, options.encoding, sample_size=SAMPLE_SIZE if is_file else 1)
    with _placing_errors(source):
        for record in _stream(path, source, options, pairs):
            if source.findings:
                events.note(f"{source.name}: {', '.join(source.findings)}.")
                source.findings.clear()
            if record.error and not keep_errors:
                raise record.error
            yield record


@contextmanager
def _placing_errors(source: Source) -> Iterator[None]:
    """Readers raise with a cause alone; the file's name is added here."""
    try:
        yield
    except InputError as error:
        if error.path is not None:
            raise
        raise type(error)(error.cause, source.name, error.line) from None


def _open_rows(source: Source, input_format: str, options: ReadOptions) -> tuple[list[str], Iterator[Row]]:
    """A table's column names (none for JSON), and the rows."""
    if input_format in ("csv", "tsv"):
        table = Table(source, options)
        return table.names, iter(table)
    source.findings.append(input_format.upper())
    return [], read_json_lines(source) if input_format == "jsonl" else read_json_document(source)


def _to_records(rows: Iterable[Row], source: Source, convert: Callable[[Row], Record]) -> Iterator[Record]:
    for row in rows:
        try:
            if row.error:
                raise row.error
            yield convert(row)
        except InputError as error:
            yield Record(row.fields, source.name, row.line, error=InputError(error.cause, source.name, row.line))


def _without_errors(records: Iterable[Record]) -> list[Record]:
    sound = []
    for record in records:
        if record.error:
            raise record.error
        sound.append(record)
    if not sound:
        raise InputError("has no records. Give a file with labelled examples.")
    return sound


def _all_rows(source: Source, input_format: str, options: ReadOptions) -> tuple[list[str], list[Row]]:
    names, stream = _open_rows(source, input_format, options)
    rows = [row for row in stream if not row.is_blank]
    _without_errors(_to_records(rows, source, lambda row: Record(row.fields, source.name, row.line)))
    return names, rows


def _text_record(row: Row, source: Source, columns: Columns, is_table: bool) -> Record:
    record = columns.record(row, source.name)
    if is_table:  # spaces before a separator are padding
        record.text = record.text and record.text.rstrip()
        record.text_pair = record.text_pair and record.text_pair.rstrip()
    return record


def _read_texts(source: Source, input_format: str, options: ReadOptions) -> list[Record]:
    if input_format == "conll":
        raise InputError("holds tagged words, not labelled texts. Use 'finetune ner', or name an --input-format.")
    if input_format == "text":
        raise NoLabelsError("plain text has no labels. Give a CSV, TSV or JSONL file with a label for each text.")
    names, rows = _all_rows(source, input_format, options)
    if len(names) == 1:
        raise NoLabelsError("has one column, so no labels. Give a CSV, TSV or JSONL file with text and label.")
    if not names and tokens_of(rows[0], options) is not None and not find_column("text", list(rows[0].fields)):
        raise InputError("holds tagged words, not labelled texts. Use 'finetune ner'.")
    # Rows from all over the file, since many files are sorted by label.
    sample = rows[:: len(rows) // SAMPLE_SIZE + 1]
    columns = choose_columns(names, sample, options, needs_label=True, needs_pair=False)
    source.findings.append(str(columns))
    return _without_errors(_to_records(rows, source, lambda row: _text_record(row, source, columns, bool(names))))


def _read_tagged(source: Source, input_format: str, options: ReadOptions) -> list[Record]:
    if input_format == "conll":
        records = list(read_conll(source, options, needs_tags=True))
        options = ReadOptions()  # the flags named columns, and its records have the usual fields
    elif input_format in ("json", "jsonl"):
        _, rows = _all_rows(source, input_format, options)
        records = list(_to_records(rows, source, lambda row: tagged_record(row, source.name, options)))
    else:
        raise NoLabelsError(NO_TAGS)
    records = _without_errors(records)
    if tagged := [record for record in records if record.tags is not None]:
        source.findings.append(scheme_name([written_tags(record.fields, options) for record in tagged]))
    elif any(record.entities is not None for record in records):
        source.findings.append("character spans")
    else:
        raise NoLabelsError(NO_TAGS)
    return records


def _stream(path: str | Path, source: Source, options: ReadOptions, pairs: bool) -> Iterator[Record]:
    # On a pipe, blank lines before the one that tells the format are answered as they come.
    while source.is_live and options.input_format in (None, "text", "jsonl") and (ahead := source.peek(1)):
        if ahead[0][1].strip():
            break
        yield next(read_plain(source, pairs))
    input_format = choose_format(path, source, None, options)
    if input_format == "text" or not source.first_line():
        yield from read_plain(source, pairs)
    elif input_format == "conll":
        if pairs:
            raise InputError("holds tagged words, and this task needs two texts. Give a table or JSONL.")
        yield from read_conll(source, options, needs_tags=False)
    else:
        names, rows = _open_rows(source, input_format, options)
        yield from _stream_rows(names, Lookahead(rows), source, options, pairs)


def _stream_rows(
    names: list[str], rows: Lookahead[Row], source: Source, options: ReadOptions, pairs: bool
) -> Iterator[Record]:
    columns = None

    def has_texts(row: Row) -> bool:
        return not row.error and not row.is_blank and (pairs or tokens_of(row, options) is None)

    def settle(sample: list[Row]) -> Columns:
        chosen = choose_columns(names, sample, options, needs_label=False, needs_pair=pairs)
        source.findings.append(str(chosen))
        return chosen

    def convert(row: Row) -> Record:
        nonlocal columns
        if row.is_blank:
            return Record(row.fields, source.name, row.line)
        if not has_texts(row):
            return tagged_record(row, source.name, options, needs_tags=False)
        chosen = columns = columns or settle([row])
        needed = (*chosen.texts[:1], *([chosen.pair] if pairs and chosen.pair else []))
        if missing := [name for name in needed if find_column(name, list(row.fields)) is None]:
            if options.text_columns or "text" not in row.fields or "text" in chosen.texts:
                raise InputError(f"the record has no {listed(missing)}. Give every record the same fields.")
            chosen = choose_columns(names, [row], options, needs_label=False, needs_pair=pairs)
        try:
            return _text_record(row, source, chosen, bool(names))
        except InputError:  # predict has no use for the label, so its form is no fault
            return _text_record(row, source, replace(chosen, label=None), bool(names))

    # One JSON record on a pipe may be malformed itself, which is no fault of the whole input.
    if (names or not source.is_live) and (sample := list(filter(has_texts, rows.peek(source.sample_size)))):
        columns = settle(sample)
    return _to_records(rows, source, convert)

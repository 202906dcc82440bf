"""Any input that is not plain lines or CoNLL, as flat rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from lmcli.data.readers.examples.choices import exam_rows
from lmcli.data.readers.examples.questions import squad_rows
from lmcli.data.readers.formats.arrow import read_arrow
from lmcli.data.readers.formats.cloze import read_cloze
from lmcli.data.readers.formats.fasttext import read_fasttext
from lmcli.data.readers.formats.folders import read_folder
from lmcli.data.readers.formats.header import distinct_names, known_names
from lmcli.data.readers.formats.hub_data import HubName
from lmcli.data.readers.formats.json_paths import at_path
from lmcli.data.readers.formats.jsonfile import read_json_document, read_json_lines
from lmcli.data.readers.formats.table import Table
from lmcli.data.readers.formats.workbook import read_workbook
from lmcli.data.readers.source import Convert, Row, Source, asked_part
from lmcli.data.readers.tagging.exports import label_studio_rows
from lmcli.data.readers.tagging.standoff import read_brat, read_pubtator
from lmcli.data.readers.tagging.word_table import by_sentence
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.errors import InputError

_NESTED = frozenset({list, dict})


def _read_hub(source: Source) -> Iterator[Row]:
    split, files = HubName.parse(source.path).files("test", "dev", "train")
    source.findings.append(f"split '{split}'")
    return read_arrow(source, files)


_READERS: dict[str, tuple[str, Callable[[Source], Iterator[Row]]]] = {
    "pubtator": ("PubTator", read_pubtator),
    "brat": ("brat", read_brat),
    "fasttext": ("fastText", read_fasttext),
    "cbt": ("numbered sentences with a blank", read_cloze),
    "parquet": ("Parquet", lambda source: read_arrow(source, [source.path])),
    "arrow": ("Arrow", lambda source: read_arrow(source, [source.path])),
    "hub": ("", _read_hub),
    "folder": ("", read_folder),
}


def open_rows(
    source: Source, input_format: str, options: ReadOptions, shape: Shape | None
) -> tuple[list[str], Iterator[Row]]:
    """A table's column names (none where each row names its own fields), and the rows."""
    if input_format in ("json", "jsonl"):
        source.findings.append(input_format.upper())
        read_json = read_json_document if input_format == "json" else read_json_lines
        return [], _flat(_with_names(read_json(source, asked_part(source, options)), options), source, options)
    if input_format in _READERS:
        title, read = _READERS[input_format]
        source.findings += filter(None, [title])
        return [], _flat(read(source), source, options)
    if input_format == "excel":
        names, rows = read_workbook(source, options)
    else:
        table = Table(source, options)
        names, rows = table.names, iter(table)
    if shape in (None, "tagged", "words"):
        return by_sentence(names, rows, source, options, are_words_expected=shape is not None)
    return names, rows


def _with_names(rows: Iterator[Row], options: ReadOptions) -> Iterator[Row]:
    """Where the rows are arrays, the first may name the columns."""
    for first in islice(rows, 1):
        names = list(first.fields.values())
        if "1" in first.fields and all(isinstance(name, str) for name in names) and known_names(names, options) > 1:
            renamed = dict(zip(first.fields, distinct_names(names), strict=True))
            rows = (replace(row, fields={renamed.get(k, k): v for k, v in row.fields.items()}) for row in rows)
        else:
            yield first
    yield from rows


def _flat(rows: Iterable[Row], source: Source, options: ReadOptions) -> Iterator[Row]:
    paths = [column for column in options.columns or (options.as_trained or options).columns if "." in column]
    keys: tuple[str, ...] = ()
    for row in rows:
        if (own_keys := tuple(row.fields)) == keys:  # JSON would give every record its own copies
            row.fields = dict(zip(keys, row.fields.values(), strict=True))
        else:
            keys = own_keys
        if _NESTED.isdisjoint(map(type, row.fields.values())):
            yield row
            continue
        if row.fields.keys() == {"header"} and isinstance(row.fields["header"], dict):  # MRQA's first line
            continue
        for flat in squad_rows(row) or exam_rows(row) or label_studio_rows(row, source) or [row]:
            flat.file = row.file
            if found := {path: value for path in paths if (value := at_path(row.fields, path)) is not None}:
                flat.fields, flat.own = flat.fields | found, flat.own or flat.fields
            yield flat


def to_records(rows: Iterable[Row], source: Source, convert: Convert) -> Iterator[Record]:
    """A row that cannot be read gives a record with an `error`."""
    for row in rows:
        name = row.file or source.name
        try:
            if row.error:
                raise row.error
            record = Record({}, name, row.line) if row.is_blank else convert(row)
        except InputError as error:
            record = Record({}, name, row.line, error=InputError(error.cause, name, row.line))
        record.source, record.fields = name, row.own or row.fields
        yield record

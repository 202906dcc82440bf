"""Any input that is not plain lines or CoNLL, as flat rows."""

from collections.abc import Callable, Iterable, Iterator

from lmcli.data.readers.choices import exam_rows
from lmcli.data.readers.cloze import read_cloze
from lmcli.data.readers.exports import label_studio_rows
from lmcli.data.readers.fasttext import read_fasttext
from lmcli.data.readers.jsonfile import read_json_document, read_json_lines
from lmcli.data.readers.questions import squad_rows
from lmcli.data.readers.source import Convert, Row, Source
from lmcli.data.readers.table import Table
from lmcli.data.records import ReadOptions, Record
from lmcli.errors import InputError

_READERS: dict[str, tuple[str, Callable[[Source], Iterator[Row]]]] = {
    "jsonl": ("JSONL", read_json_lines),
    "json": ("JSON", read_json_document),
    "fasttext": ("fastText", read_fasttext),
    "cbt": ("numbered sentences with a blank", read_cloze),
}


def open_rows(source: Source, input_format: str, options: ReadOptions) -> tuple[list[str], Iterator[Row]]:
    """A table's column names (none where each row names its own fields), and the rows."""
    if input_format in ("csv", "tsv"):
        table = Table(source, options)
        return table.names, iter(table)
    title, read = _READERS[input_format]
    source.findings.append(title)
    return [], _flat(read(source), source)


def _flat(rows: Iterable[Row], source: Source) -> Iterator[Row]:
    for row in rows:
        if row.fields.keys() == {"header"} and isinstance(row.fields["header"], dict):  # MRQA's first line
            continue
        yield from squad_rows(row) or exam_rows(row) or label_studio_rows(row, source) or [row]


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

"""Files of any format as blocks of JSONL, in which the text is always under `text`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import IO

from lmcli.corpus.pages import read_page
from lmcli.corpus.records import object_in
from lmcli.corpus.workers import BlockResult, MakeWork, in_order
from lmcli.data.corpora.corpus import Findings
from lmcli.data.corpora.documents import record_text
from lmcli.data.corpora.files import PAGE, CorpusFile, CorpusOptions
from lmcli.data.readers.columns import TEXT_RANKS, first_named, name_key
from lmcli.data.readers.source import SAMPLE_SIZE, Source
from lmcli.data.records import Record
from lmcli.errors import InputError
from lmcli.store.json_lines import encoded, json_line

BLOCK_CHARACTERS = 1 << 19
_MOST_RECORDS_IN_BLOCK = 4096
_TEXT_KEYS = " ".join(TEXT_RANKS).split()

# A record's line in its file (0 where it has none), and the record as JSON.
Lines = Iterator[tuple[int, str]]


@dataclass
class Block:
    lines: bytes = b""
    places: list[tuple[int, int]] = field(default_factory=list)  # of each record: which file, and its line there


def _as_line(record: Record, options: CorpusOptions) -> str:
    if record.error is not None:  # with no text, it is malformed
        return json_line({"fields": record.fields, "error": str(record.error)})
    # A second text that the next command will find by its name stays apart.
    text = record_text(replace(record, text_pair=None) if "text_pair" in record.fields else record)
    holders = [name for name, value in record.fields.items() if str(value).strip() == text.strip()]
    likely = first_named(holders, (*map(name_key, options.text_columns), *_TEXT_KEYS))
    # The one field that held the text moves. Where several did, they stay.
    moved = likely or (next(iter(holders), None) if text else "text")
    others = {name: value for name, value in record.fields.items() if name != moved}
    if "text" in others:
        others["original_text"] = others.pop("text")
    return json_line({"text": text} | others)


def _has_text_fields(source: Source) -> bool:
    """Whether these JSON lines are as the steps take them, and so can pass unread."""
    for _, line in islice(source.upcoming(), SAMPLE_SIZE):
        with suppress(ValueError):
            if isinstance((fields := object_in(line)).get("text"), str):
                return True
            if {"kind", "path"} <= fields.keys() and not first_named(list(fields), _TEXT_KEYS):
                cause = "is the result line of a command, not its records. In a pipe, leave out that command's -o."
                raise InputError(cause, source.name)
    return False


def _lines(file: CorpusFile) -> Lines:
    options, is_page = file.options, file.input_format == PAGE
    if is_page or file.input_format == "text":
        origin = {} if file.pipe else {"source": file.name}
        texts = [read_page(file.path, options.encoding)] if is_page else file.documents()
        return ((0, json_line({"text": text} | origin)) for text in texts)
    source = file.open()
    if file.input_format == "jsonl" and options.text_columns in ((), ("text",)) and _has_text_fields(source):
        lines = islice(enumerate(source.lines(), 1), file.skipped_lines, None)
        return ((number, line if line[-1] == "\n" else line + "\n") for number, line in lines if not line.isspace())
    return ((record.line, _as_line(record, options)) for record in file.records() if record.fields or record.error)


class Reader:
    def __init__(self, files: Sequence[CorpusFile]):
        self.files = files
        self.names = [file.name for file in files]
        self._findings = Findings()
        self._spool: IO[bytes] | None = None
        self._spooled: dict[int, tuple[int, int]] = {}  # a pipe to the offset and count of its lines

    def keep_pipes_in(self, spool: IO[bytes]) -> None:
        """So that `blocks` can be called again."""
        self._spool = spool

    def blocks(self) -> Iterator[Block]:
        blocks = self._blocks()
        while taken := self._findings.take(blocks, 1):
            yield taken[0]

    def through(self, make_work: MakeWork, procs: int, stops: bool) -> Iterator[tuple[Block, BlockResult]]:
        """Each block with its result. `stops` makes a malformed record an error."""
        for block, reply in in_order(make_work, self.blocks(), lambda block: block.lines, procs):
            if reply.facts["malformed"] and stops:
                index, cause = reply.facts["malformed"]
                file, line = block.places[index]
                raise InputError(f"{cause}. Mend it, or pass --on-error reject.", self.names[file], line)
            yield block, reply

    def _blocks(self) -> Iterator[Block]:
        lines: list[str] = []
        places, size = [], 0
        for index, file in enumerate(self.files):
            is_spooled = file.pipe is not None and self._spool is not None
            for number, line in self._through_spool(index) if is_spooled else _lines(file):
                lines.append(line)
                places.append((index, number))
                size += len(line)
                if size >= BLOCK_CHARACTERS or len(lines) == _MOST_RECORDS_IN_BLOCK:
                    yield Block(encoded(lines), places)
                    lines, places, size = [], [], 0
        if lines:
            yield Block(encoded(lines), places)

    def _through_spool(self, index: int) -> Lines:
        assert self._spool is not None
        if index in self._spooled:
            offset, count = self._spooled[index]
            self._spool.seek(offset)
            yield from ((0, self._spool.readline().decode(errors="surrogatepass")) for _ in range(count))
            return
        offset, count = self._spool.tell(), 0
        for number, line in _lines(self.files[index]):
            self._spool.write(line.encode(errors="surrogatepass"))
            count += 1
            yield number, line
        self._spooled[index] = offset, count

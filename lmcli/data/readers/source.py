"""An input as numbered lines, which a reader can look ahead in before it commits to a reading."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from lmcli import events
from lmcli.data.files.lines import read_lines
from lmcli.data.files.names import file_and_part, source_name
from lmcli.data.records import ReadOptions, Record
from lmcli.errors import InputError
from lmcli.store.json_lines import json_line

SAMPLE_SIZE = 1000

T = TypeVar("T")


class Lookahead(Generic[T]):
    def __init__(self, items: Iterable[T]):
        self._items = iter(items)
        self._ahead: deque[T] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self._ahead.popleft() if self._ahead else next(self._items)

    def upcoming(self) -> Iterator[T]:
        """The next items, fetched one at a time and left in place."""
        position = 0
        while True:
            if position == len(self._ahead):
                self._ahead.extend(islice(self._items, 1))
            if position == len(self._ahead):
                return
            yield self._ahead[position]
            position += 1

    def peek(self, count: int | None) -> list[T]:
        """The next `count` items, or all of them for None, left in place."""
        self._ahead.extend(islice(self._items, None if count is None else max(0, count - len(self._ahead))))
        return list(islice(self._ahead, count))

    def put_back(self, item: T) -> None:
        self._ahead.appendleft(item)

    def skip(self, count: int) -> None:
        deque(islice(self, count), maxlen=0)


def _damaged_line(line: str) -> str:
    return json_line({"line": line.rstrip("\n"), "error": "not valid text in the file's encoding"})


class Source(Lookahead[tuple[int, str]]):
    """`sample_size` is how far readers look ahead: None for the whole input, 1 for a live pipe.

    With `keeps_damaged`, a line that is not text becomes a JSON object that says so, in place of an error.
    """

    def __init__(
        self,
        path: str | Path,
        encoding: str | None,
        sample_size: int | None,
        keeps_damaged: bool = False,
        ranges: Sequence[tuple[int, int]] = (),
    ):
        lines = read_lines(path, encoding, self._hear_encoding, _damaged_line if keeps_damaged else None, ranges)
        super().__init__(enumerate(lines, 1))
        self.path = path
        self.encoding = encoding
        self.detected_encoding: str | None = None  # other than UTF-8
        self.name = source_name(path)
        self.sample_size = sample_size
        self.findings: list[str] = []
        self.separator: str | None = None  # of a table's cells; "" in a workbook
        self._said: set[str] = set()
        self._mends: dict[tuple[str, str], tuple[int, str]] = {}  # to a count and the first place

    def _hear_encoding(self, name: str) -> None:
        self.detected_encoding = name
        self.findings.insert(0, name)

    def found(self, finding: str) -> None:
        """Add a finding that may come many times."""
        if finding not in self._said:
            self._said.add(finding)
            self.findings.append(finding)

    def mend(self, what: str, noun: str, line: int, file: str | None = None) -> None:
        """Count a repair. `what` has `{}` where the count and the noun go; `file` is one of a folder's."""
        place = f"line {line}" if file in (None, self.name) else str(file)
        count, first = self._mends.get((what, noun), (0, place))
        self._mends[what, noun] = count + 1, first

    def report(self, total: str = "") -> None:
        """Say what was found since the last report, in one line."""
        if self.findings:
            events.note(f"{self.name}: {', '.join(self.findings)}{total and '; '}{total}.")
            self.findings.clear()

    def report_mends(self) -> None:
        for (what, noun), (count, place) in self._mends.items():
            events.warn(f"{self.name}: {what.format(counted(count, noun))} (first at {place}).")

    @property
    def is_live(self) -> bool:
        return self.sample_size == 1

    def lines(self) -> Iterator[str]:
        """The rest as it is, with the encoding reported as soon as it is known."""
        for _, line in self:
            self.report()
            yield line

    def first_line(self) -> str:
        """The first line that is not blank, stripped."""
        return next((line.strip() for _, line in self.upcoming() if line.strip()), "")

    def head(self) -> list[str]:
        """The first lines: enough to tell a format and its layout."""
        if not self.is_live:
            return [line for _, line in self.peek(SAMPLE_SIZE)]
        count = next((count for count, (_, line) in enumerate(self.upcoming(), 1) if line.strip()), 0)
        return [line for _, line in self.peek(count)]


def asked_part(source: Source, options: ReadOptions) -> str | None:
    """The sheet or the key that was named, after a colon or with --sheet."""
    part = file_and_part(source.path)[1]
    if part and options.sheet and part != options.sheet:
        file = file_and_part(source.path)[0]
        raise InputError(f"is read by its parts, so --sheet does not apply. Name {file}:{options.sheet}.", file)
    return part or options.sheet


@dataclass(slots=True)
class Row:
    """A table's row or a JSON object, before its fields are given a meaning."""

    fields: dict[str, Any]
    line: int
    error: InputError | None = None
    own: dict[str, Any] | None = None  # the fields as the file has them, where `fields` were made flat
    file: str | None = None  # where a source is made of many

    @property
    def is_blank(self) -> bool:
        for value in self.fields.values():
            if value is not None and (not isinstance(value, str) or value.strip()):
                return False
        return self.error is None


Convert = Callable[[Row], Record]


def spread(rows: Sequence[Row]) -> Sequence[Row]:
    """A sample from all over the file, since many files are sorted by label."""
    return rows[:: len(rows) // SAMPLE_SIZE + 1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""A corpus: files, folders or stdin, read as documents as often as a stage needs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Self

from lmcli import events
from lmcli.data.corpus_sources import kept_path, source_files
from lmcli.data.documents import (
    RULE_MEANINGS,
    Piece,
    check_rule,
    describe_rule,
    detect_rule,
    document_pieces,
    text_pieces,
)
from lmcli.data.readers import stream_records
from lmcli.data.readers.formats import NOT_LINES, choose_format, container_format
from lmcli.data.readers.source import SAMPLE_SIZE, Source
from lmcli.data.records import ReadOptions
from lmcli.data.textfile import STDIN, logical_suffix, read_lines
from lmcli.errors import InputError
from lmcli.store.manifest import file_hash

_RECORD_RULE = "record"
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
_EMPTY = "is empty. A corpus needs text."
_MOST_NOTES = 5
_PIECES_AT_ONCE = 256
_HEAD_CHARACTERS = 1 << 18
_LONGEST_SAMPLED_LINE = 10_000
# Among this many files, one that is not huge is taken to be a document: an article, a chapter, a book.
_MANY_FILES = 20
_LARGEST_DOCUMENT_FILE = 1 << 20


@dataclass(frozen=True)
class CorpusOptions:
    input_format: str | None = None
    encoding: str | None = None
    text_columns: tuple[str, ...] = ()
    documents: str | None = None  # line, blank, file, wiki, or a pattern that a document's first line matches
    sheet: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text_columns", tuple(self.text_columns))  # a manifest gives a list


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    sha256: str
    rule: str
    input_format: str


@dataclass(frozen=True)
class Corpus:
    sources: list[str]  # absolute, and with a pipe replaced by its kept copy
    files: list[CorpusFile]
    options: CorpusOptions
    _said: set[events.Message] = field(default_factory=set, repr=False, compare=False)

    @classmethod
    def open(cls, sources: Sequence[str | Path], options: CorpusOptions, cache: Path) -> Self:
        if not sources:
            raise InputError("no corpus was given. Name text or JSONL files, folders, or - for stdin.")
        if options.documents is not None:
            check_rule(options.documents)
        paths = [kept_path(source, cache) for source in sources]
        listed = [source_files(path, cache) for path in paths]
        is_among_many = sum(map(len, listed)) >= _MANY_FILES
        files: list[CorpusFile] = []
        for source, path, members in zip(sources, paths, listed, strict=True):
            if path.is_dir():
                files += _examine_folder(path, members, options, is_among_many)
                continue
            try:
                files += (_examine(member, options, is_among_many) for member in members)
            except InputError as error:
                name = "stdin" if str(source) == STDIN else source
                raise InputError(error.cause, error.path and name, error.line) from error
        if options.sheet is not None and all(file.input_format != "excel" for file in files):
            raise InputError("the corpus has no Excel workbook. Leave out --sheet.")
        _report_rules(files, options)
        return cls([str(path) for path in paths], files, options)

    @property
    def hashes(self) -> dict[str, str]:
        return {str(file.path): file.sha256 for file in self.files}

    @property
    def documents_rule(self) -> str:
        """What was used, for people to read: `wiki`, say, or `blank, record` where the files differ."""
        return ", ".join(sorted({file.rule for file in self.files}))

    def pieces(self, activity: str | None = None) -> Iterator[Piece]:
        """Every document in order, in pieces of a bounded size. With an `activity`, progress is reported."""
        is_plain = all(
            logical_suffix(file.path) == file.path.suffix and file.input_format not in NOT_LINES for file in self.files
        )
        total = sum(file.path.stat().st_size for file in self.files) / 1e6 if is_plain else None
        pieces = chain.from_iterable(map(self._file_pieces, self.files))
        done, document_count = 0.0, 0
        while some := self._take(pieces):
            yield from some
            done += sum(len(text.encode()) for text, _ in some) / 1e6
            document_count += sum(ends for _, ends in some)
            if activity:
                events.emit(events.Progress(activity, done, total and max(total, done), "MB"))
        if activity:
            events.emit(events.Progress(activity, done, done, "MB", finished=True))
        rule = self.documents_rule
        if rule == self.options.documents and rule not in RULE_MEANINGS and document_count == len(self.files):
            cause = f"--documents '{rule}' divides no file, so each file is one document."
            self._say(events.Message(cause, is_warning=True))

    def _take(self, pieces: Iterator[Piece]) -> list[Piece]:
        heard: list[events.Event] = []
        with events.listening(heard.append):
            some = list(islice(pieces, _PIECES_AT_ONCE))
        for event in heard:
            self._say(event)
        return some

    def _say(self, event: events.Event) -> None:
        """Readers would repeat their findings on every pass, and for each of a thousand like files."""
        if isinstance(event, events.Message):
            if event in self._said or (len(self._said) >= _MOST_NOTES and not event.is_warning):
                return
            self._said.add(event)
        events.emit(event)

    def _file_pieces(self, file: CorpusFile) -> Iterator[Piece]:
        if file.rule == _RECORD_RULE:
            return _record_pieces(file, self.options)
        return document_pieces(read_lines(file.path, self.options.encoding), file.rule)


def _record_pieces(file: CorpusFile, options: CorpusOptions) -> Iterator[Piece]:
    blank_count = record_count = 0
    encoding = None if file.input_format in NOT_LINES else options.encoding
    sheet = options.sheet if file.input_format == "excel" else None
    context = None
    for record in stream_records(
        file.path, ReadOptions(file.input_format, encoding, options.text_columns, sheet=sheet)
    ):
        if record.question and record.text == context:  # each question brings its context again
            continue
        context = record.text
        record_count += 1
        parts = record.text or " ".join(record.tokens or ()), record.text_pair or ""
        if text := "\n".join(part for part in parts if part and not part.isspace()):
            yield from text_pieces(text)
        else:
            blank_count += 1
    if blank_count == record_count:
        raise InputError("has no record with text. Name the field that holds it with --text-column.", file.path)
    if blank_count:
        events.warn(f"{file.path}: skipped {blank_count:,} of {record_count:,} records, which have no text.")


def _examine_folder(folder: Path, members: list[Path], options: CorpusOptions, is_among_many: bool) -> list[CorpusFile]:
    files, refused = [], []
    for path in members:
        try:
            files.append(_examine(path, options, is_among_many))
        except InputError as error:
            # Pictures and the like may lie beside the text; a text file that cannot be read is a fault.
            if error.cause != _EMPTY and logical_suffix(path) in _TEXT_SUFFIXES:
                raise
            refused.append(error)
    if not files:
        raise refused[0] if refused else InputError("holds no files. Name a folder of text files.", folder)
    if refused:
        events.warn(f"Skipped {len(refused):,} of {len(members):,} files in {folder}. The first: {refused[0]}")
    return files


def _examine(path: Path, options: CorpusOptions, is_among_many: bool) -> CorpusFile:
    reading = ReadOptions(options.input_format, options.encoding, options.text_columns)
    if container := container_format(path, reading):
        return CorpusFile(path, file_hash(path), _RECORD_RULE, container)
    with events.listening(lambda _: None):  # what the readers find is said when the file is read in full
        head = _head(path, options.encoding)
        line_count = SAMPLE_SIZE if max(map(len, head)) <= _LONGEST_SAMPLED_LINE or options.text_columns else 1
        input_format = choose_format(Source(path, options.encoding, line_count), None, reading)
    if input_format != "text":
        return CorpusFile(path, file_hash(path), _RECORD_RULE, input_format)
    rule = options.documents or detect_rule(head)
    is_document = is_among_many and path.stat().st_size <= _LARGEST_DOCUMENT_FILE
    if options.documents is None and rule != "wiki" and is_document:
        rule = "file"
    return CorpusFile(path, file_hash(path), rule, input_format)


def _head(path: Path, encoding: str | None) -> list[str]:
    head: list[str] = []
    size = 0
    for line in read_lines(path, encoding):
        if head or not line.isspace():
            head.append(line)
            size += len(line)
        if size > _HEAD_CHARACTERS:
            break
    if not head:
        raise InputError(_EMPTY, path)
    return head


def _report_rules(files: list[CorpusFile], options: CorpusOptions) -> None:
    counts = Counter(file.rule for file in files)
    meanings = [
        ("each record" if rule == _RECORD_RULE else describe_rule(rule))
        + (f" ({count:,} of the files)" if len(counts) > 1 else "")
        for rule, count in counts.items()
    ]
    has_text_files = set(counts) != {_RECORD_RULE}
    hint = " Set another rule with --documents." if has_text_files and options.documents is None else ""
    events.note(f"A document is {'; '.join(meanings)}.{hint}")
    if options.documents is not None and not has_text_files:
        events.warn("--documents applies to plain text only; pass --input-format text to read this as such.")

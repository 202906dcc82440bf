"""A corpus: files, folders or stdin, read as documents as often as a stage needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Self, TypeVar

from lmcli import events
from lmcli.data.corpora.documents import RULE_MEANINGS, Piece, document_pieces, record_text, text_pieces
from lmcli.data.corpora.files import RECORD_RULE, CorpusFile, CorpusOptions, open_corpus_files, report_joining, size_of
from lmcli.data.corpora.sources import kept_path
from lmcli.data.files.names import source_name
from lmcli.errors import InputError

_MOST_NOTES = 5
_PIECES_AT_ONCE = 256

T = TypeVar("T")


class Findings:
    """Readers would repeat their findings on every pass, and for each of a thousand like files."""

    def __init__(self) -> None:
        self._said: set[events.Message] = set()

    def take(self, items: Iterator[T], count: int) -> list[T]:
        heard: list[events.Event] = []
        with events.listening(heard.append):
            some = list(islice(items, count))
        for event in heard:
            self.say(event)
        return some

    def say(self, event: events.Event) -> None:
        if isinstance(event, events.Message):
            if event in self._said or (len(self._said) >= _MOST_NOTES and not event.is_warning):
                return
            self._said.add(event)
        events.emit(event)


@dataclass(frozen=True)
class Corpus:
    sources: list[str]  # absolute, and with a pipe replaced by its kept copy
    files: list[CorpusFile]
    options: CorpusOptions
    _findings: Findings = field(default_factory=Findings, repr=False, compare=False)

    @classmethod
    def open(cls, sources: Sequence[str | Path], options: CorpusOptions, cache: Path) -> Self:
        if not sources:
            raise InputError("no corpus was given. Name text or JSONL files, folders, or - for stdin.")
        paths = [kept_path(source, cache) for source in sources]
        try:
            files = list(chain(*open_corpus_files(paths, options, cache)))
        except InputError as error:
            names = {str(path): source_name(source) for path, source in zip(paths, sources, strict=True)}
            raise InputError(error.cause, names.get(error.path or "", error.path), error.line) from error
        report_joining(files)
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
        total = (size := size_of(self.files)) and size / 1e6
        pieces = chain.from_iterable(map(file_pieces, self.files))
        done, document_count = 0.0, 0
        while some := self._findings.take(pieces, _PIECES_AT_ONCE):
            yield from some
            done += sum(len(text.encode()) for text, _ in some) / 1e6
            document_count += sum(ends for _, ends in some)
            if activity:
                events.emit(events.Progress(activity, done, total and max(total, done), "MB"))
        if activity:
            events.emit(events.Progress(activity, done, done, "MB", finished=True))
        self.check_divided(document_count)

    def check_divided(self, document_count: int) -> None:
        rule = self.documents_rule
        if rule == self.options.documents and rule not in RULE_MEANINGS and document_count == len(self.files):
            cause = f"--documents '{rule}' divides no file, so each file is one document."
            self._findings.say(events.Message(cause, is_warning=True))


def file_pieces(file: CorpusFile) -> Iterator[Piece]:
    if file.rule != RECORD_RULE:
        yield from document_pieces(file.lines(), file.rule, file.margin)
        return
    blank_count = record_count = 0
    context = None
    for record in file.records():
        if record.question and record.text == context:  # each question brings its context again
            continue
        context = record.text
        record_count += 1
        if text := record_text(record):
            yield from text_pieces(text)
        else:
            blank_count += 1
    if blank_count == record_count and file.span is None:
        raise InputError("has no record with text. Name the field that holds it with --text-column.", file.path)
    if blank_count:
        events.warn(f"{file.path}: skipped {blank_count:,} of {record_count:,} records, which have no text.")

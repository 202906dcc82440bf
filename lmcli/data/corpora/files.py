"""The files of a corpus, each with the way to read it: its format, and what counts as a document in it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from math import inf
from pathlib import Path
from typing import NamedTuple

from lmcli import events
from lmcli.data.corpora.books import is_running_text
from lmcli.data.corpora.documents import check_rule, describe_rule, detect_rule, documents_in
from lmcli.data.corpora.sources import check_source, source_files
from lmcli.data.corpora.wrapping import wrap_margin
from lmcli.data.files.lines import read_lines
from lmcli.data.files.names import file_and_part, is_pipe, logical_suffix, source_name
from lmcli.data.files.opening import first_bytes
from lmcli.data.readers import stream_records
from lmcli.data.readers.detection import NOT_LINES, choose_format, container_format
from lmcli.data.readers.source import SAMPLE_SIZE, Source, counted
from lmcli.data.records import CorpusOptions, ReadOptions, Record
from lmcli.errors import InputError
from lmcli.store.manifest import file_hash

RECORD_RULE = "record"
PAGE = "html"  # a format beside those of the readers
PAGE_SUFFIXES = (".html", ".htm", ".xhtml", ".shtml")
PAGE_START = re.compile(
    r"\s*(?:<\?xml[^>]*>\s*)?(?:<!--.{0,2000}?-->\s*)?<(?:!doctype html|html|head|body)\b", re.I | re.S
)
MARKDOWN_SUFFIXES = (".md", ".markdown")
# Where there are pages, these are their furniture.
_ASSET_SUFFIXES = (
    *(".css", ".js", ".mjs", ".map", ".xml", ".webmanifest", ".woff", ".woff2", ".ttf", ".eot"),
    *(".svg", ".ico", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".xpm"),
)
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
_WITH_SHEETS = ("excel", "json", "jsonl")  # in JSON, --sheet is the key of the records
_EMPTY = "is empty. A corpus needs text."
# Among this many files, one that is not huge is taken to be a document: an article, a chapter, a book.
_MANY_FILES = 20
_LARGEST_DOCUMENT_FILE = 1 << 20
_LARGEST_BOOK = 8 << 20
_LONGEST_LISTED_TEXT = 500  # a book with a paragraph in each line has longer ones
_HEAD_CHARACTERS = 1 << 18
_LONGEST_SAMPLED_LINE = 10_000


class Span(NamedTuple):
    """Whole lines of a UTF-8 file, by their bytes. Readers see the file's head first, to choose as for all of it."""

    start: int
    end: int
    head_end: int
    head_lines: int

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return [(0, self.head_end), (self.start, self.end)]


@dataclass(frozen=True)
class CorpusFile:
    path: Path
    options: CorpusOptions
    keep_errors: bool
    pipe: Source | None = field(compare=False)  # holds the lines that were looked at
    rule: str
    input_format: str
    margin: int | None = None  # at which its lines are wrapped, if they are to be joined
    has_markup: bool = False
    is_list: bool = False  # of short texts, one in each line
    span: Span | None = None  # if only that is to be read
    given_name: str | None = None  # where `path` was made absolute

    @property
    def name(self) -> str:
        return self.given_name or source_name(self.path)

    @property
    def starts_file(self) -> bool:
        return self.span is None or self.span.start == 0

    @property
    def skipped_lines(self) -> int:
        """So many lines at the start of `open` belong to another span."""
        return self.span.head_lines if self.span else 0

    @cached_property
    def sha256(self) -> str:
        return file_hash(file_and_part(self.path)[0])

    def open(self) -> Source:
        keeps_damaged = self.keep_errors and self.input_format == "jsonl"
        encoding, ranges = ("utf-8", self.span.ranges) if self.span else (self.options.encoding, [])
        source = self.pipe or Source(self.path, encoding, SAMPLE_SIZE, keeps_damaged, ranges)
        source.name = self.name
        return source

    def lines(self) -> Iterator[str]:
        if self.span:
            return islice(read_lines(self.path, "utf-8", ranges=self.span.ranges), self.skipped_lines, None)
        return self.pipe.lines() if self.pipe else read_lines(self.path, self.options.encoding)

    def documents(self) -> Iterator[str]:
        return documents_in(self.lines(), self.rule, self.margin)

    def records(self) -> Iterator[Record]:
        encoding = None if self.input_format in NOT_LINES else self.options.encoding
        sheet = self.options.sheet if self.input_format in _WITH_SHEETS else None
        reading = ReadOptions(
            self.input_format, encoding, self.options.text_columns, sheet=sheet, separator=self.options.separator
        )
        records, skipped = stream_records(self.open(), reading, keep_errors=self.keep_errors), self.skipped_lines
        return (record for record in records if record.line > skipped) if skipped else records


def open_corpus_files(
    paths: Sequence[str | Path],
    options: CorpusOptions,
    cache: Path,
    *,
    markup: bool = False,
    keep_errors: bool = False,
    outputs: Collection[Path] = (),
) -> list[list[CorpusFile]]:
    """The files of each path. `outputs`, resolved, are no part of a folder, though an earlier run left them there.

    `markup` says that the caller takes web pages as such. Otherwise they are text, with their tags.
    """
    if options.documents is not None:
        check_rule(options.documents)
    for path in paths:
        check_source(path)
    skips_assets = markup or (options.edition > 1 and options.documents is None)
    listed = [_members(Path(path), cache, outputs, skips_assets) for path in paths]
    is_among_many = sum(map(len, listed)) >= _MANY_FILES
    opened = []
    for path, members in zip(paths, listed, strict=True):
        company = "many" if is_among_many else "some" if len(members) > 1 else "none"
        look = partial(_examine, options=options, company=company, markup=markup, keep_errors=keep_errors)
        opened.append(_examine_folder(Path(path), members, look) if Path(path).is_dir() else list(map(look, members)))
    if options.edition > 1 and options.documents is None:
        opened = _cut_alike(opened) if is_among_many else [_cut_alike([some])[0] for some in opened]
    if options.sheet is not None and any(file.input_format == "excel" for some in opened for file in some):
        plain = replace(options, sheet=None)  # the sheet is the workbook's, and no key of the JSON beside it
        opened = [
            [file if file.input_format == "excel" else replace(file, options=plain) for file in some] for some in opened
        ]
    files = [file for some in opened for file in some]
    if all(file.input_format == PAGE for file in files) and (options.documents or options.text_columns):
        raise InputError("a page is one document, and has no columns. Leave out --documents and --text-column.")
    if not markup and (marked := next((file for file in files if file.has_markup), None)):
        events.note(f"{marked.path} is read with its markup. `lmcli corpus clean` leaves only the text.")
    if not markup or any(file.input_format != "jsonl" for file in files) or options.documents or options.sheet:
        _report_rules(files, options)
    return opened


def report_joining(files: Sequence[CorpusFile]) -> None:
    if count := sum(bool(file.margin) for file in files):
        events.note(f"Hard-wrapped lines are joined in {counted(count, 'file')}; --keep-line-breaks keeps the breaks.")


def size_of(files: Sequence[CorpusFile]) -> int | None:
    """About the bytes of their text, where the files tell that."""
    for file in files:
        if file.pipe or file.input_format in NOT_LINES or logical_suffix(file.path) != file.path.suffix.lower():
            return None
    return sum(file.path.stat().st_size for file in files)


def _members(path: Path, cache: Path, outputs: Collection[Path], skips_assets: bool) -> list[Path]:
    members = source_files(path, cache)
    if not path.is_dir():
        return members
    names = {output.name for output in outputs}
    for member in [member for member in members if member.name in names and member.resolve() in outputs]:
        events.note(f"{member} is not read, since this command writes it.")
        members.remove(member)
    if not skips_assets or not any(logical_suffix(member) in PAGE_SUFFIXES for member in members):
        return members
    texts = [member for member in members if logical_suffix(member) not in _ASSET_SUFFIXES]
    if count := len(members) - len(texts):
        events.note(f"{path}: skipped {counted(count, 'file')} of scripts, styles, pictures and XML beside the pages.")
    return texts


def _examine_folder(folder: Path, members: list[Path], look: Callable[[Path], CorpusFile]) -> list[CorpusFile]:
    files, refused = [], []
    for path in members:
        try:
            files.append(look(path))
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


def _cut_alike(opened: list[list[CorpusFile]]) -> list[list[CorpusFile]]:
    """Where most of the text is in files that are one document each, so are the rest: some books show no sign of it."""
    texts = (file for some in opened for file in some if file.rule in ("file", "blank", "line") and not file.has_markup)
    sizes = {file: _size(file.path) for file in texts}
    if 2 * sum(size for file, size in sizes.items() if file.rule == "file") < sum(sizes.values()):
        return opened
    return [
        [
            replace(file, rule="file") if sizes.get(file, inf) <= _LARGEST_BOOK and not file.is_list else file
            for file in some
        ]
        for some in opened
    ]


def _size(path: Path) -> float:
    return inf if is_pipe(path) else path.stat().st_size


def _examine(path: Path, options: CorpusOptions, company: str, markup: bool, keep_errors: bool) -> CorpusFile:
    """`company` is that of other files: none, some in its folder, or many."""
    suffix, asked = logical_suffix(path), options.input_format
    source = Source(path, options.encoding, SAMPLE_SIZE, keep_errors and (asked or suffix[1:]) == "jsonl")
    pipe = source if is_pipe(path) else None
    read_as = partial(CorpusFile, path, options, keep_errors, pipe)
    if options.edition > 1 and (asked is None or (markup and asked == PAGE)):
        start = "".join(_first_lines(source)) if pipe else first_bytes(path).decode("utf-8-sig", "replace")
        is_page = asked == PAGE or suffix in PAGE_SUFFIXES or PAGE_START.match(start)
        if is_page and markup and not pipe:
            return read_as("file", PAGE, has_markup=True)
        if is_page or suffix in MARKDOWN_SUFFIXES:
            head = _first_lines(source) if start.strip() or not markup else []
            rule, margin = options.documents or "file", None if is_page else wrap_margin(head)
            return read_as(rule, "text", _joined_at(margin, rule, options), has_markup=True)
    reading = ReadOptions(asked, options.encoding, options.text_columns, separator=options.separator)
    if container := container_format(path, reading):
        return read_as(RECORD_RULE, container)
    head = _first_lines(source)
    if max(map(len, head)) > _LONGEST_SAMPLED_LINE and not options.text_columns:
        source.sample_size = 1  # a thousand such lines may not fit in memory
    with events.listening(lambda _: None):  # what the readers find is said when the file is read in full
        input_format = choose_format(source, None, reading)
    source.sample_size = SAMPLE_SIZE
    if input_format != "text":
        return read_as(RECORD_RULE, input_format)
    margin = wrap_margin(head) if options.edition > 1 else None
    rule = options.documents or _detected_rule(head, _size(path), company, bool(margin), options.edition)
    is_list = rule == "line" and max(map(len, head)) <= _LONGEST_LISTED_TEXT
    return read_as(rule, input_format, _joined_at(margin, rule, options), is_list=is_list)


def _joined_at(margin: int | None, rule: str, options: CorpusOptions) -> int | None:
    return None if options.keep_line_breaks or rule == "line" else margin


def _detected_rule(head: list[str], size: float, company: str, is_wrapped: bool, edition: int) -> str:
    if (rule := detect_rule(head)) in ("wiki", "file"):
        return rule
    if (company == "many" and size <= _LARGEST_DOCUMENT_FILE) or (is_wrapped and rule == "line"):
        return "file"
    may_be_book = edition > 1 and company != "none" and size <= _LARGEST_BOOK
    return "file" if may_be_book and (is_wrapped or is_running_text(documents_in(head, rule))) else rule


def _first_lines(source: Source) -> list[str]:
    """Enough to tell a format and a rule, from the first that is not blank."""
    head: list[str] = []
    size = 0
    for _, line in source.upcoming():
        if head or not line.isspace():
            head.append(line)
            size += len(line)
        if size > _HEAD_CHARACTERS:
            break
    if not head:
        raise InputError(_EMPTY, source.name)
    return head


def _report_rules(files: list[CorpusFile], options: CorpusOptions) -> None:
    if options.sheet is not None and all(file.input_format not in _WITH_SHEETS for file in files):
        raise InputError("the corpus has no Excel workbook, nor JSON. Leave out --sheet.")
    counts = Counter(file.rule for file in files)
    meanings = [
        ("each record" if rule == RECORD_RULE else describe_rule(rule))
        + (f" ({count:,} of the files)" if len(counts) > 1 else "")
        for rule, count in counts.items()
    ]
    has_text_files = set(counts) != {RECORD_RULE}
    hint = " Set another rule with --documents." if has_text_files and options.documents is None else ""
    events.note(f"A document is {'; '.join(meanings)}.{hint}")
    if options.documents is not None and not has_text_files:
        events.warn("--documents applies to plain text only; pass --input-format text to read this as such.")

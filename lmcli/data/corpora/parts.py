"""A corpus in parts that can be read apart: groups of small files, and spans of large ones."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import groupby, islice, pairwise

from lmcli import events
from lmcli.data.corpora.files import CorpusFile, Span
from lmcli.data.files.lines import read_lines
from lmcli.data.files.names import file_and_part
from lmcli.data.files.opening import first_bytes, read_chunks
from lmcli.data.packing import fill_batches
from lmcli.data.readers.source import SAMPLE_SIZE
from lmcli.errors import InputError

PART_BYTES = 64 << 20
_OPENING_BYTES = 1 << 12  # what a file counts for, however small
_WORRYING_PARTS = 16

Part = list[CorpusFile]


def _size(file: CorpusFile) -> int:
    return file_and_part(file.path)[0].stat().st_size


def _has_a_document_in_each_line(file: CorpusFile) -> bool:
    if file.input_format != "jsonl":
        return file.rule == "line"
    first = json.loads(next(line for line in file.lines() if not line.isspace()))
    has_text = isinstance(first, dict) and isinstance(first.get("text"), str)
    # Questions in a row share one context.
    return has_text and file.options.text_columns in ((), ("text",)) and not next(file.records()).question


def _spans(file: CorpusFile) -> list[Span]:
    """There are none unless it is plain UTF-8, in which any line can be found without reading those before."""
    size = _size(file)
    if size <= PART_BYTES or file.options.encoding is not None or not file.path.is_file():
        return []
    with suppress(InputError, ValueError, RecursionError), events.only_progress(), file.path.open("rb") as content:
        start = first_bytes(file.path)
        is_packed, has_only_returns = content.read(64) != start[:64], b"\r" in start and b"\n" not in start
        if is_packed or has_only_returns or not _has_a_document_in_each_line(file):
            return []
        content.seek(0)
        for _ in islice((line for line in content if not line.isspace()), SAMPLE_SIZE + 1):
            pass
        head_end = content.tell()
        head_lines = sum(1 for _ in read_lines(file.path, "utf-8", ranges=[(0, head_end)]))
        cuts = [0]
        while (cut := max(cuts[-1] + PART_BYTES, head_end)) < size:
            content.seek(cut - 1)
            cuts.append(cut - 1 + len(content.readline()))
        return [
            Span(start, end, head_end, head_lines) if start else Span(start, end, 0, 0)
            for start, end in pairwise(sorted({*cuts, size}))
        ]
    return []


def parts_of(files: Sequence[CorpusFile]) -> list[Part]:
    """In order, with paths that hold from any folder. A span is a part of its own."""
    pieces = []
    for file in files:
        whole = replace(file, path=file.path.absolute(), given_name=file.name)
        pieces += [replace(whole, span=span) for span in _spans(file)] or [whole]
        if pieces[-1] is whole and _size(file) > _WORRYING_PARTS * PART_BYTES:
            events.warn(f"{file.name} cannot be divided, so one worker reads it all. Many files would be faster.")
    parts: list[Part] = []
    for is_span, some in groupby(pieces, lambda file: file.span is not None):
        parts += fill_batches(some, lambda file: _size(file) + _OPENING_BYTES, 0 if is_span else PART_BYTES)
    return parts


@contextmanager
def with_true_lines(part: Part) -> Iterator[None]:
    """The lines before a span are counted only if an error has to name one."""
    try:
        yield
    except InputError as error:
        span = part[0].span
        if not (span and error.line and error.line > span.head_lines):
            raise
        skipped = sum(chunk.count(b"\n") for chunk in read_chunks(part[0].path, [(span.head_end, span.start)]))
        raise InputError(error.cause, part[0].name, error.line + skipped) from None

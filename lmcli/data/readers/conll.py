"""CoNLL: a word a line, in any number of columns, with blank lines between sentences."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from lmcli.data.readers.columns import find_column, name_key, no_such_column
from lmcli.data.readers.labels import NO_TAGS, NoLabelsError
from lmcli.data.readers.source import Source, counted
from lmcli.data.records import ReadOptions, Record
from lmcli.data.tags import OUTSIDE, iob2_tags, is_tag, split_tag, tag_problem
from lmcli.errors import InputError

_WORD_NAMES = {"word", "words", "token", "tokens", "form", "text"}
_TAG_NAMES = {"tag", "tags", "label", "labels", "ner", "nertag", "nertags", "ne", "entity", "bio", "iob"}
_PHRASE_TYPES = {"NP", "VP", "PP"}
_DOCUMENT_START = "-DOCSTART-"
_COMMENT = re.compile(r"# *[\w. -]+ = ")

Cells = list[str]


def _cells(line: str) -> Cells:
    """Only tabs and plain spaces separate: a no-break or zero-width space can be a word."""
    line = line.rstrip(" \t\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in re.split(r"\t[ \t]*", line)]
    return [cell for cell in line.split(" ") if cell] if line.strip() else []


def _sample(lines: Sequence[str]) -> tuple[list[Cells], float]:
    """The word lines of the commonest width, and their share of all word lines."""
    rows = [cells for cells in map(_cells, lines) if cells and cells[0] != _DOCUMENT_START]
    rows = [cells for cells in rows if not cells[0].startswith("#")] or rows
    widths = Counter(map(len, rows))
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return [cells for cells in rows if len(cells) == width], widths[width] / max(1, len(rows))


def _holds_tags(values: Sequence[str]) -> bool:
    # Single letters other than O are as likely to be words or parts of speech.
    plain = sum(is_tag(value) and (value.upper() == OUTSIDE or len(value) > 1) for value in values)
    return plain > 0 and (2 * sum(map(is_tag, values)) >= len(values) or 3 * plain >= len(values))


def looks_like_conll(lines: Sequence[str]) -> bool:
    rows, share = _sample(lines)
    if share < 0.9 or len(rows[0]) < 2 or any(cell.count(" ") > 3 for cells in rows for cell in cells[:2]):
        return False
    return any(
        column.count(OUTSIDE) > 0 and 10 * sum(map(is_tag, column)) >= 7 * len(column) and len(column) > 1
        for column in zip(*rows, strict=True)
    )


@dataclass(frozen=True)
class _Layout:
    width: int
    word: int
    tag: int | None
    bare_types: bool  # PER in place of B-PER and I-PER
    header: Cells | None

    def problem(self, cells: Cells) -> str | None:
        """Why these cells are not a word's line."""
        is_short = len(cells) <= max(self.word, self.tag or 0)
        # In a line of another width, a tag in the last column cannot be told from a stray word.
        if is_short or (len(cells) != self.width and self.tag in (None, self.width - 1)):
            return (
                f"the line has {counted(len(cells), 'column')} and the others have {self.width}. "
                "Give each word a line with its tag, and separate with tabs if words hold spaces."
            )
        return None if self.tag is None else tag_problem(cells[self.tag], self.bare_types)


def _find_layout(lines: Sequence[str], options: ReadOptions) -> _Layout:
    rows, _ = _sample(lines)
    if not rows:
        return _Layout(1, 0, None, False, None)
    width = len(rows[0])
    keys = {name_key(cell) for cell in rows[0]}
    header = rows[0] if keys & _WORD_NAMES and keys & _TAG_NAMES and len(rows) > 1 else None
    names = header or [str(number) for number in range(1, width + 1)]
    columns = list(zip(*rows[bool(header) :], strict=True))

    def asked(column: str | None, flag: str) -> int | None:
        if column is None:
            return None
        if (name := find_column(column, names)) is None:
            raise InputError(no_such_column(column, flag, names))
        return names.index(name)

    word = asked(next(iter(options.text_columns), None), "--text-column")
    tag = asked(options.label_column, "--label-column")
    if tag is None:
        tag = _find_tag_column(columns, word) if width > 1 else None
    elif not _holds_tags(columns[tag]) or tag == word or width == 1:
        raise InputError(f"column {tag + 1} does not hold tags such as O and B-PER. Name another --label-column.")
    if tag is None and width == 10 and columns[0][0] == "1":
        raise InputError("is CoNLL-U, which lmcli does not read. Give a file with a column of entity tags.")
    if word is None:
        # Counters and offsets are all digits, and parts of speech repeat far more than words.
        variety = {
            index: len({value for value in column if not value.isdecimal()})
            for index, column in enumerate(columns)
            if index != tag
        }
        word = next(index for index, count in variety.items() if 3 * count >= 2 * max(variety.values()))
    bare_types = tag is not None and not any(is_tag(value) and len(value) > 1 for value in columns[tag])
    return _Layout(width, word, tag, bare_types, header)


def _find_tag_column(columns: Sequence[Sequence[str]], word: int | None) -> int | None:
    types = {
        index: {split_tag(value)[1] for value in column if is_tag(value)} - {""}
        for index, column in enumerate(columns)
        if index != word and _holds_tags(column)
    }
    # Beside entity tags, phrase chunks (B-NP) and a column of nothing but O are not what is meant.
    candidates = [index for index in types if not types[index] & _PHRASE_TYPES] or list(types)
    candidates = [index for index in candidates if index > 0 or OUTSIDE in columns[0]] or candidates
    candidates = [index for index in candidates if types[index]] or candidates[-1:]
    if len(candidates) > 1:
        numbers = " and ".join(str(index + 1) for index in candidates)
        raise InputError(f"columns {numbers} hold tags. Name one with --label-column.")
    return candidates[0] if candidates else None


def _first_sentence(source: Source) -> list[str]:
    lines: list[str] = []
    for _, line in source.upcoming():
        if lines and not _cells(line) and not lines[-1].startswith((_DOCUMENT_START, "# ")):
            break
        lines += [line] if _cells(line) else []
    return lines


def read_conll(source: Source, options: ReadOptions, needs_tags: bool) -> Iterator[Record]:
    sample = _first_sentence(source) if source.is_live else [line for _, line in source.peek(source.sample_size)]
    layout = _find_layout(sample, options)
    if needs_tags and layout.tag is None:
        raise NoLabelsError(NO_TAGS)
    tags = "no tags" if layout.tag is None else f"tags from column {layout.tag + 1}"
    source.findings.append(f"CoNLL, words from column {layout.word + 1}, {tags}")
    return (_record(lines, layout, source.name) for lines in _sentences(source, layout))


def _is_comment(line: str, cells: Cells, layout: _Layout) -> bool:
    """`# O` and `#rain O` are words. So is `#rain B_`, whose tag is then refused."""
    if not line.startswith("#") or ("\t" not in line and _COMMENT.match(line)):
        return line.startswith("#")
    return layout.problem(cells) is not None and (len(cells) != layout.width or line.startswith("# "))


def _sentences(source: Source, layout: _Layout) -> Iterator[list[tuple[int, Cells]]]:
    sentence: list[tuple[int, Cells]] = []
    header = layout.header
    for number, line in source:
        cells = _cells(line)
        if not cells or _DOCUMENT_START in cells:
            if sentence:
                yield sentence
            sentence = []
        elif cells == header:
            header = None
        elif sentence or not _is_comment(line, cells, layout):
            sentence.append((number, cells))
    if sentence:
        yield sentence


def _record(lines: list[tuple[int, Cells]], layout: _Layout, source: str) -> Record:
    tokens = [cells[min(layout.word, len(cells) - 1)] for _, cells in lines]
    record = Record({"tokens": tokens}, source, lines[0][0])
    for number, cells in lines:
        if problem := layout.problem(cells):
            record.error = InputError(problem, source, number)
            return record
    record.tokens, record.text = tokens, " ".join(tokens)
    if layout.tag is not None:
        record.fields["tags"] = [cells[layout.tag] for _, cells in lines]
        record.tags = iob2_tags(record.fields["tags"])
    return record

"""A table with a word in each row, as spreadsheets hold tagged text, as a row for each sentence."""

import re
from collections.abc import Iterator, Sequence

from lmcli.data.readers.columns import find_column, first_named, name_key
from lmcli.data.readers.conll_layout import ENTITY_NAMES, WORD_LABEL_NAMES
from lmcli.data.readers.source import Lookahead, Row, Source
from lmcli.data.records import ReadOptions

_SENTENCE_NAME = re.compile(r"sent(ence)?(id|idx|index|no|num|number|nr)?")
_WORD_NAMES = ("word", "token", "form", "words", "tokens", "text")


def sentence_column(names: Sequence[str]) -> str | None:
    return next((name for name in names if _SENTENCE_NAME.fullmatch(name_key(name))), None)


def by_sentence(
    names: list[str], stream: Iterator[Row], source: Source, options: ReadOptions, are_words_expected: bool
) -> tuple[list[str], Iterator[Row]]:
    """Any other table comes back as it is."""
    rows = Lookahead(stream)
    is_unnamed = len(names) > 1 and all(map(str.isdecimal, names))
    word = find_column(options.text_columns[0], names) if options.text_columns else first_named(names, _WORD_NAMES)
    word = word or (names[0] if is_unnamed and are_words_expected else None)
    sentence = sentence_column([name for name in names if name != word])
    has_tags = any(name_key(name) in ENTITY_NAMES | WORD_LABEL_NAMES for name in names)
    if word is None or not (are_words_expected or (sentence and has_tags)):
        return names, rows
    sample = [row.fields.get(word) for row in rows.peek(source.sample_size) if not row.is_blank]
    if 10 * sum(isinstance(cell, str) and not re.search(r" |^\[.", cell.strip()) for cell in sample) < 9 * len(sample):
        return names, rows
    source.findings.append("a word in each row" + (f", sentences from '{sentence}'" if sentence else ""))
    renamed = {} if options.text_columns else {word: "tokens"}
    renamed |= {names[-1]: "tags"} if is_unnamed and not options.label_column and word != names[-1] else {}
    return [], _sentences(rows, sentence, renamed)


def _sentences(rows: Iterator[Row], sentence: str | None, renamed: dict[str, str]) -> Iterator[Row]:
    words: list[Row] = []

    def key(row: Row) -> str:
        return str(row.fields.get(sentence or "") or "").strip()

    def joined() -> Row:
        if broken := next((row for row in words if row.error), None):
            return broken
        columns = {
            renamed.get(name, name): key(words[0]) if name == sentence else [_cell(row, name) for row in words]
            for name in words[0].fields
        }
        return Row(columns, words[0].line)

    for row in rows:
        # The sentence's name stands in each of its rows, or in the first alone.
        if words and (row.is_blank or key(row) not in ("", key(words[0]))):
            yield joined()
            words = []
        if not row.is_blank:
            words.append(row)
    if words:
        yield joined()


def _cell(row: Row, name: str) -> str:
    return "" if (value := row.fields.get(name)) is None else str(value).strip(" ")

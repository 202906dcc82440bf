"""Rows as predict needs them: one at a time, with labels optional."""

from collections.abc import Sequence
from typing import Any

from lmcli.data.readers.columns import TEXT_NAMES, field, find_column, first_named
from lmcli.data.readers.examples.chats import chat_record, turns_of
from lmcli.data.readers.examples.choices import multiple_choice
from lmcli.data.readers.examples.column_roles import Columns, choose_columns
from lmcli.data.readers.examples.labels import label_text
from lmcli.data.readers.examples.questions import questions
from lmcli.data.readers.examples.shapes import shape_of_rows, wrong_shape
from lmcli.data.readers.examples.targets import texts_with_targets
from lmcli.data.readers.source import Convert, Row, Source
from lmcli.data.readers.tagging.annotations import tagged_record, tokens_of, words_record
from lmcli.data.records import ReadOptions, Record, Shape
from lmcli.errors import InputError


class Unlabelled:
    """The layout is settled by the sample, or else by the first row that has one."""

    def __init__(
        self,
        names: list[str],
        sample: list[Row],
        source: Source,
        options: ReadOptions,
        pairs: bool,
        shape: Shape | None,
    ):
        self._names, self._source, self._options, self._pairs, self._shape = names, source, options, pairs, shape
        self._columns: Columns | None = None
        sample = [row for row in sample if not self._turns(row)]
        self._convert = self._settle(sample, is_sample=True) if sample else None

    def _turns(self, row: Row) -> list[Any] | None:
        """Beside a text, a conversation is no more than another field, except to a task that answers both."""
        if self._options.text_columns or self._pairs or not (turns := turns_of(row.fields)):
            return None
        return turns if self._shape == "target" or not first_named(list(row.fields), TEXT_NAMES) else None

    def __call__(self, row: Row) -> Record:
        if turns := self._turns(row):
            self._source.found("conversations")
            return chat_record(row, turns, self._source, labelled=False)
        self._convert = self._convert or self._settle([row], is_sample=False)
        return self._convert(row)

    def _settle(self, rows: list[Row], is_sample: bool) -> Convert:
        options, name = self._options, self._source.name
        found = "text" if options.text_columns or self._pairs else shape_of_rows(rows, options)
        shape = self._shape or found
        if shape in ("qa", "choice"):
            make = questions if shape == "qa" else multiple_choice
            return make(self._names, rows, self._source, options, labelled=False)
        if shape == "target" and (
            convert := texts_with_targets(self._names, rows, self._source, options, labelled=False)
        ):
            return convert
        keys = list(rows[0].fields)
        if found in ("qa", "choice") and "text" not in keys:
            raise wrong_shape(found)
        has_words_alone = first_named(keys, ("tokens", "words")) and not first_named(keys, TEXT_NAMES)
        if shape in ("tagged", "words") and has_words_alone and self._names and not options.text_columns:
            return lambda row: words_record(row, name, options, needs_tags=False)
        texts = [row for row in rows if not self._has_tokens(row)]
        if texts and is_sample:
            self._settle_columns(texts)
        # A table's rows are all of one kind.
        return self._text if self._names and len(texts) == len(rows) else self._text_or_tokens

    def _has_tokens(self, row: Row) -> bool:
        return not self._pairs and tokens_of(row, self._options) is not None

    def _text_or_tokens(self, row: Row) -> Record:
        if not self._has_tokens(row):
            return self._text(row)
        convert = words_record if self._shape == "words" else tagged_record
        return convert(row, self._source.name, self._options, needs_tags=False)

    def _choose(self, rows: Sequence[Row]) -> Columns:
        return choose_columns(self._names, rows, self._options, needs_label=False, needs_pair=self._pairs)

    def _settle_columns(self, rows: Sequence[Row]) -> Columns:
        self._columns = self._choose(rows)
        self._source.findings.append(str(self._columns))
        return self._columns

    def _text(self, row: Row) -> Record:
        columns = self._columns or self._settle_columns([row])
        needed = (*columns.texts[:1], *([columns.pair] if self._pairs and columns.pair else []))
        if missing := [name for name in needed if find_column(name, list(row.fields)) is None]:
            if self._options.text_columns or "text" not in row.fields or "text" in columns.texts:
                raise InputError(f"the record has no '{missing[0]}'. Give every record the same fields.")
            columns = self._choose([row])
        record = columns.record(row, self._source)
        label = columns.label and field(row.fields, columns.label)
        if not isinstance(label, list | dict):  # predict has no use for the label, so its form is no fault
            record.label = label_text(label)
        return record

"""Texts, each with the text that answers it: a translation, a summary, an instruction's output or a chat's answer."""

import re
from collections.abc import Sequence

from lmcli import events
from lmcli.data.readers.columns import (
    LABEL_NAMES,
    TEXT_NAMES,
    asked_column,
    field,
    find_column,
    first_named,
    is_identifier,
    listed,
    name_key,
    names_of,
    roles,
)
from lmcli.data.readers.examples.chats import chat_record, turns_of
from lmcli.data.readers.examples.column_roles import Sample
from lmcli.data.readers.examples.labels import NoLabelsError
from lmcli.data.readers.source import Convert, Row, Source, spread
from lmcli.data.readers.values import as_text
from lmcli.data.records import ReadOptions, Record
from lmcli.errors import InputError

_TEXT_NAMES = ("text", "src", "prompt", "input", *sorted(TEXT_NAMES - {"source"}))
_LAST_TEXT_NAME = "source"  # which often says only where a record is from
_TARGET_NAMES = ("target", "tgt", "output", "response", "completion")
# These count only once it is known that a file is read for its targets.
_MORE_TEXT_NAMES = ("article", "dialogue", "question")
_MORE_TARGET_NAMES = ("summary", "highlights", "translation", "answer", "label")


def _languages(names: Sequence[str]) -> list[str]:
    """The columns, if they are named as `en` and `de` are."""
    names = [name for name in names if not is_identifier(name)]
    return names if len(names) > 1 and all(re.fullmatch("[a-z]{2}", name) for name in names) else []


def _text_names(names: Sequence[str]) -> list[str]:
    if instruction := first_named(names, ["instruction"]):
        return [instruction, *filter(None, [first_named(names, ["input", "context"])])]
    if (question := first_named(names, ["question"])) and (passage := first_named(names, ["context", "passage"])):
        return [question, passage]
    if first_named(names, _MORE_TEXT_NAMES) and not first_named(names, _TEXT_NAMES):
        return []
    return list(filter(None, [first_named(names, (*_TEXT_NAMES, _LAST_TEXT_NAME))]))


def holds_targets(rows: Sequence[Row]) -> bool:
    """A `target` that recurs is a class, and a text with a label is for classifying, whatever else it has."""
    names = names_of(rows)
    if languages := _languages(names):
        return all(map(Sample(languages, rows).is_prose, languages))
    if rows and turns_of(rows[0].fields) and not (_text_names(names) and first_named(names, LABEL_NAMES)):
        return True
    target = first_named(names, _TARGET_NAMES)
    if not target or not _text_names(names) or first_named(names, LABEL_NAMES - {"target"}):
        return False
    sample = Sample([], rows)
    return target in sample.values and sample.is_prose(target) and sample.is_varied(target)


def _asked_columns(names: list[str], options: ReadOptions, labelled: bool) -> tuple[list[str], str | None]:
    if (own := options.as_trained) and not options.columns:
        needed = own.columns if labelled else own.text_columns
        options = own if set(needed) <= set(names) else options
    texts = [asked_column(column, "--text-column", names) for column in options.text_columns]
    if not (labelled and options.label_column):
        return texts, options.label_column and find_column(options.label_column, names)
    return texts, asked_column(options.label_column, "--label-column", names, NoLabelsError)


def _columns(names: list[str], source: Source, options: ReadOptions, labelled: bool) -> tuple[list[str], str | None]:
    """Those of the text, and that of the target."""
    texts, target = _asked_columns(names, options, labelled)
    others = [name for name in names if name not in (*texts, target)]
    if _languages(names) or names == ["1", "2"]:
        others = [name for name in others if not is_identifier(name)]
        is_open = (not texts or (labelled and not target)) and len(others) > 1 and names != ["1", "2"]
        if is_open and not options.guesses_direction:
            flags = f"--text-column {(texts or others)[0]}" + f" --label-column {target or others[-1]}" * labelled
            raise InputError(f"holds {listed(_languages(names))}, and the direction is not known. Name it: {flags}.")
        if is_open:
            events.warn(f"{source.name}: any of {listed(others)} could be the text. --text-column names another.")
        texts = texts or others[:1]
        return texts, target or next((name for name in others if name not in texts), None)
    texts = texts or _text_names(others) or list(filter(None, [first_named(others, _MORE_TEXT_NAMES)]))
    others = [name for name in others if name not in texts]
    return texts, target or first_named(others, (*_TARGET_NAMES, *_MORE_TARGET_NAMES))


def texts_with_targets(
    names: list[str], rows: Sequence[Row], source: Source, options: ReadOptions, labelled: bool = True
) -> Convert | None:
    """None where an input that needs no targets has none of the known names for its text."""
    names, reads_chats = names or names_of(rows), not (options.text_columns or options.label_column)
    if options.pair_column:
        raise InputError("a text with a target has no second text. Repeat --text-column to join two columns.")
    chats = [reads_chats and bool(turns_of(row.fields)) for row in spread(rows)]
    texts, target = ([], None) if all(chats) else _columns(names, source, options, labelled)
    if any(chats):
        source.findings.append("conversations")
    elif not (texts or labelled):
        return None
    elif not texts or (labelled and not target):
        raise NoLabelsError(
            f"needs texts and targets. Name them with --text-column and --label-column: {listed(names)}."
        )
    source.findings += filter(None, [roles(text=texts, target=[target] * labelled)])

    def convert(row: Row) -> Record:
        if reads_chats and (turns := turns_of(row.fields)):
            return chat_record(row, turns, source, labelled)
        own = texts
        if not labelled and not options.text_columns:  # on a pipe, the first record cannot speak for the others
            known = _text_names(list(row.fields))
            own = known if known and (known[:1] == texts[:1] or not row.fields.keys() & set(texts)) else texts
        if not labelled and not first_named(list(row.fields), map(name_key, own)):
            raise InputError(f"the record has no '{(own or ['text'])[0]}'. Give every record the same fields.")
        text = "\n\n".join(filter(None, (as_text(field(row.fields, name), name) for name in own)))
        given = field(row.fields, target) if target else None
        answer = as_text(given, target) if target and (labelled or isinstance(given, str)) else None
        return Record(row.fields, source.name, row.line, text, target=answer if answer and answer.strip() else None)

    return convert

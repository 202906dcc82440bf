"""What the readers take and give."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from lmcli.data.tags import Span
from lmcli.errors import InputError

# "text": one text or a pair, with a label. "scored": the same, but the label is a number to regress on.
# "tagged": words with entity tags, or a text with character spans. "words": words with any label each.
# "qa": a question about a text. "choice": a text and its options, with the right one's index as the label.
# "target": a text and the text that answers it.
TURN_NAMES = ("messages", "conversations", "conversation")
TOKEN_NAMES = ("tokens", "words")  # of the field that holds a sentence's words
Shape = Literal["text", "scored", "tagged", "words", "qa", "choice", "target"]

BLANK = "XXXXX"  # in the text of a "choice" record, where the options go; with none, they follow it


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about a file. A column is a name, in any letter case, or a number from 1."""

    input_format: str | None = None
    encoding: str | None = None
    text_columns: tuple[str, ...] = ()
    pair_column: str | None = None
    label_column: str | None = None
    sheet: str | None = None
    choice_columns: tuple[str, ...] = ()
    label_separator: str | None = None  # of several labels in one cell; "" where only lists hold several
    separator: str | None = None  # of a table's cells
    # A run keeps the edition that it began with, so that it resumes and finds what it held out. The first ignored
    # verdicts, took offsets and tags as written, and skipped all above a header.
    edition: int = 2
    as_trained: "ReadOptions | None" = None  # whose text and target columns hold, where none is named
    guesses_direction: bool = False  # between columns that are named for languages, where nothing is trained or scored

    @property
    def columns(self) -> list[str]:
        """All that were named, for any role."""
        return list(filter(None, (*self.text_columns, self.pair_column, self.label_column, *self.choice_columns)))

    @classmethod
    def of_run(cls, settings: dict[str, Any]) -> "ReadOptions":
        stored = {"edition": 1} | settings["read_options"]
        return cls(**stored | {name: tuple(stored.get(name, ())) for name in ("text_columns", "choice_columns")})


@dataclass(frozen=True)
class CorpusOptions:
    input_format: str | None = None
    encoding: str | None = None
    text_columns: tuple[str, ...] = ()
    documents: str | None = None  # line, blank, file, wiki, or a pattern that a document's first line matches
    sheet: str | None = None
    separator: str | None = None
    keep_line_breaks: bool = False
    # Of the way that text becomes documents; a run keeps the one that it began with. The first knew no books,
    # cut Markdown and pages as any text, and joined no lines.
    edition: int = 2

    def __post_init__(self) -> None:
        object.__setattr__(self, "text_columns", tuple(self.text_columns))  # a manifest gives a list

    @classmethod
    def of_run(cls, settings: dict[str, Any]) -> "CorpusOptions":
        """As a manifest's settings have them."""
        return cls(**{"edition": 1} | settings.get("corpus_options", {}))


class Answer(NamedTuple):
    text: str
    start: int  # in characters of the record's text


@dataclass(slots=True)
class Record:
    fields: dict[str, Any]  # as read, for predict to echo
    source: str
    line: int
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    tokens: list[str] | None = None
    tags: list[str] | None = None  # entity tags are IOB2, whatever the file's scheme
    entities: list[Span] | None = None  # in characters of `text`
    error: InputError | None = None
    labels: list[str] | None = None  # in place of `label`, where a record may have any number
    question: str | None = None  # about `text`
    answers: list[Answer] | None = None  # empty where the text does not answer the question
    choices: list[str] | None = None
    written_tags: list[str] | None = None  # entity tags in the file's own scheme
    target: str | None = None  # the text that answers `text`: its translation, say
    messages: list[tuple[str, str]] | None = None  # the roles and contents before `target`; `text` is the last of them

    @property
    def whole_text(self) -> str:
        return self.text if self.text is not None else " ".join(self.tokens or ())

"""What the readers take and give."""

from dataclasses import dataclass
from typing import Any, Literal

from lmcli.data.tags import Span
from lmcli.errors import InputError

# "text": one text or a pair, with a label. "tagged": words with tags, or a text with character spans.
Shape = Literal["text", "tagged"]


@dataclass(frozen=True)
class ReadOptions:
    """What the user said about a file. A column is a name, in any letter case, or a number from 1."""

    input_format: str | None = None
    encoding: str | None = None
    text_columns: tuple[str, ...] = ()
    pair_column: str | None = None
    label_column: str | None = None


@dataclass
class Record:
    fields: dict[str, Any]  # as read, for predict to echo
    source: str
    line: int
    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    tokens: list[str] | None = None
    tags: list[str] | None = None  # IOB2, whatever the file's scheme
    entities: list[Span] | None = None  # in characters of `text`
    error: InputError | None = None

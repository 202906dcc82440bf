"""Small pieces of the report's HTML. A `str` is always escaped; only `Html` is taken as it is."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from lmcli.reporting.wording import printable, spelled


class Html(str):
    """Markup that this package has made."""


def joined(*parts: Any) -> Html:
    return Html("".join(part if isinstance(part, Html) else escape(printable(spelled(part))) for part in parts))


def tag(name: str, /, *children: Any, **attributes: Any) -> Html:
    """An element. In attributes, `class_` is class and `aria_label` is aria-label; an empty one is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{joined(str(value))}"'
        for key, value in attributes.items()
        if value not in (None, "")
    )
    return Html(f"<{name}{written}>{joined(*children)}</{name}>")


def row(cells: Iterable[Any], class_: str = "") -> Html:
    """A cell that is not yet a <td> or a <th> is put in one."""
    wrapped = (cell if isinstance(cell, Html) and cell[:3] in ("<td", "<th") else tag("td", cell) for cell in cells)
    return tag("tr", *wrapped, class_=class_)


def words(*children: Any, **attributes: Any) -> Html:
    """A cell of text, where the others hold numbers."""
    return tag("td", *children, class_="words", **attributes)


def table(header: Sequence[Any], rows: Iterable[Html], left: Sequence[int] = (0,), class_: str = "") -> Html:
    heads = (tag("th", name, class_="words" if place in left else "") for place, name in enumerate(header))
    return tag("div", tag("table", tag("thead", row(heads)), tag("tbody", *rows), class_=class_), class_="scroll")


def remark(*children: Any) -> Html:
    return tag("p", *children, class_="muted")

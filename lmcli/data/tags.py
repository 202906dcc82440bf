"""Tag sequences and the spans that they mark."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?", re.DOTALL)
# BILOU and BMES are BIOES under other letters.
_AS_BIOES = {"L": "E", "U": "S", "M": "I"}
_NO_TYPE = "_"


class Span(NamedTuple):
    type: str
    start: int
    end: int  # exclusive


def is_tag(tag: str) -> bool:
    return tag == OUTSIDE or _TAG.fullmatch(tag) is not None


def split_tag(tag: str) -> tuple[str, str]:
    """A tag's BIOES letter and its type. A bare type, such as `PER`, counts as `I-PER`."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if match := _TAG.fullmatch(tag):
        return _AS_BIOES.get(match[1], match[1]), match[2] or _NO_TYPE
    return "I", tag


def spans_from_tags(tags: Sequence[str]) -> list[Span]:
    """conlleval's reading: a tag that cannot continue the open span starts a new one."""
    spans: list[Span] = []
    open_type = None
    for position, tag in enumerate(tags):
        letter, kind = split_tag(tag)
        if letter in "IE" and kind == open_type:
            spans[-1] = spans[-1]._replace(end=position + 1)
        elif letter != OUTSIDE:
            spans.append(Span(kind, position, position + 1))
        open_type = kind if letter in "BI" else None
    return spans


def tags_from_spans(spans: Iterable[Span], length: int) -> list[str]:
    """IOB2 tags for spans that do not overlap."""
    tags = [OUTSIDE] * length
    for kind, start, end in spans:
        tags[start:end] = [f"B-{kind}"] + [f"I-{kind}"] * (end - start - 1)
    return tags


def scheme_name(sequences: Sequence[Sequence[str]]) -> str:
    """The scheme that tag sequences seem to follow. It is only reported: all are read alike."""
    letters = {tag[0] for tags in sequences for tag in tags if is_tag(tag)}
    for marks, name in (("M", "BMES"), ("LU", "BILOU"), ("ES", "BIOES")):
        if letters & set(marks):
            return name
    openers = [tags[span.start].startswith("B") for tags in sequences for span in spans_from_tags(tags)]
    return "IOB2" if 2 * sum(openers) >= len(openers) else "IOB1"

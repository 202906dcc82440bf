"""Lists and objects that a table's cell holds as text, as pandas and annotation tools write them."""

import ast
import json
import re
import warnings
from typing import Any

from lmcli.errors import InputError

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+]?\d+(?:\.\d*)?"""
# NumPy leaves out the commas, and Python would join the strings of such a list into one.
_FLAT_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM})(?:\s*,\s*|\s+|(?=\])))*+\]", re.DOTALL)
_ARRAY_CALL = re.compile(r"\barray\((\[.*?\])(?:,\s+dtype=[^)]+)?\)", re.DOTALL)
_LONGEST_LITERAL = 1 << 20
MAX_NESTING = 100


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [member for members in nested for member in members]):
            return False
    return True


def structured(value: Any) -> Any:
    """The list or object that a cell spells out; any other value as it is."""
    if not isinstance(value, str) or len(value) > _LONGEST_LITERAL:
        return value
    if (text := value.strip())[:1] + text[-1:] not in ("[]", "{}"):
        return value
    try:
        try:
            parsed = json.loads(text)
        except ValueError:
            parsed = _python_literal(text)
        return value if is_too_deep(parsed) else without_half_characters(parsed)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _python_literal(text: str) -> Any:
    if _FLAT_LIST.fullmatch(text):
        text = f"[{','.join(re.findall(_ITEM, text, re.DOTALL))}]"
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.literal_eval(_ARRAY_CALL.sub(r"\1", text))


def without_half_characters(value: Any) -> Any:
    """Half an emoji, as cut tweets have, can be neither tokenized nor printed."""
    return json.loads(re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False)))


def as_text(value: Any, name: str) -> str | None:
    """A field as text: a number as JSON writes it, and a list of sentences joined."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    if isinstance(value, list | dict):
        raise InputError(f"'{name}' holds a list or an object, not text. Name another column.")
    return value if value is None or isinstance(value, str) else json.dumps(value)

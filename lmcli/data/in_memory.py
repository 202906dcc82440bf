"""Data that a Python caller hands over: texts, dicts, NumPy arrays, pandas objects and `datasets` data sets."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from lmcli import events
from lmcli.data.records import TOKEN_NAMES, TURN_NAMES
from lmcli.errors import InputError
from lmcli.store.json_lines import encoded, json_line

SOURCE = "the data"  # in messages, where a file has its name
_SPLITS = ("train", "dev", "validation", "test")
_LONGEST_NAME = 255  # in bytes, of a file


def plain(value: Any, feature: Any = None) -> Any:
    """As JSON could hold it. A missing cell is None, and a class has the name that its `datasets` feature gives."""
    if isinstance(value, str):
        return str(value)
    if isinstance(feature, list):
        feature = {"feature": next(iter(feature), None)}
    feature = feature if isinstance(feature, dict) else {}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(name): plain(item, feature.get(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, feature.get("feature", feature)) for item in value]
    if type(value) is int and isinstance(names := feature.get("names"), list):
        return None if value < 0 else names[value] if value < len(names) else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        with suppress(UnicodeError):  # a picture or a sound
            return value.decode()
    if value is None or type(value).__name__ in ("bytes", "NAType", "NaTType"):
        return None
    return value if isinstance(value, int) else str(value)


def text_of(value: Any, flag: str) -> str:
    text = plain(value)
    is_text = isinstance(value, str | bytes) or getattr(value, "shape", None) == ()
    if isinstance(text, dict | list) or (isinstance(text, str) and not is_text):
        raise InputError(f"{flag} takes texts, and got a {type(value).__name__}. Pass records or a file as the input.")
    return "" if text is None else str(text)


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "shape", None) == ()
    return isinstance(value, Iterable) and not is_scalar


def _is_columns(data: Any) -> bool:
    """A dict of lists, such as a slice of a data set. One sentence's tokens, or one chat's turns, look the same."""
    if not (isinstance(data, Mapping) and data and all(map(_is_list, data.values()))):
        return False
    if any(isinstance(turn, Mapping) for name in TURN_NAMES for turn in data.get(name, ())):
        return False
    return not any(isinstance(word, str) for name in TOKEN_NAMES for word in data.get(name, ()))


def is_table(data: Any) -> bool:
    return hasattr(data, "columns") or hasattr(data, "features") or _is_columns(data)


def is_one_record(data: Any) -> bool:
    return not (is_table(data) or _is_list(data))


def _table_rows(table: Any) -> Iterator[dict[str, Any]]:
    if hasattr(table, "features"):  # a data set, whose labels may have names
        features = table.features.to_dict() if table.features else {}
        return (plain(row, features) for row in table.with_format(None))
    names = list(getattr(table, "column_names", getattr(table, "columns", table)))
    if len(set(names)) < len(names):
        raise InputError("two columns of the data have one name. Rename or drop one.")
    columns = [table[name].to_pylist() if hasattr(table, "to_pylist") else list(table[name]) for name in names]
    if len(set(map(len, columns))) > 1:
        raise InputError("the columns of the data differ in length. For one record with lists, put the dict in a list.")
    return (plain(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True))


def rows_of(data: Any) -> Iterator[dict[str, Any]]:
    """An item is a record, a text, a pair of texts, or a whole table."""
    for item in data if _is_list(data) and not is_table(data) else [data]:
        if is_table(item) and (item is data or not isinstance(item, Mapping)):
            yield from _table_rows(item)
        elif isinstance(item, Mapping):
            yield plain(item)
        elif not _is_list(item):
            yield {"text": text_of(item, "a list of data")}
        elif len(pair := list(item)) == 2:
            yield {"text": text_of(pair[0], "a pair"), "text_pair": text_of(pair[1], "a pair")}
        else:
            raise InputError(f"an item is a text, a pair of texts or a dict, and one is a list of {len(pair)}.")


def names_file(data: Any) -> bool:
    if isinstance(data, str) and any(len(name.encode(errors="replace")) > _LONGEST_NAME for name in data.split("/")):
        raise InputError('a string names a file here. Pass texts as a Series, or as dicts such as {"text": ...}.')
    return isinstance(data, str | PathLike)


def write_rows(data: Any, folder: Path) -> Path:
    """A JSONL file in `folder`; or for a mapping of splits, such as a `DatasetDict`, the folder with one for each."""
    has_splits = isinstance(data, Mapping) and any(name in data for name in _SPLITS)
    if is_one_record(data) and not has_splits:
        raise InputError("data is a table, a list of records, or a dict with the splits train, dev and test.")
    for name, rows in data.items() if has_splits else [("data", data)]:
        if has_splits and name not in _SPLITS:
            events.warn(f"Left out the split '{name}': only train, dev, validation and test are read.")
            continue
        with (folder / f"{name}.jsonl").open("wb") as file:
            file.writelines(encoded([json_line(row)]) for row in rows_of(rows))
    return folder if has_splits else folder / "data.jsonl"

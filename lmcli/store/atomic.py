"""Writes that go aside, are synced, then renamed, so that a reader never meets half a file."""

import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lmcli.errors import InputError, LmcliError

PARTIAL_SUFFIX = ".partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a place beside `path` for a file or a new folder, which becomes `path` if the block ends well."""
    aside = path.with_name(f".{path.name}.{threading.get_native_id()}{PARTIAL_SUFFIX}")
    try:
        yield aside
        sync(aside)
        aside.replace(path)
        sync(path.parent)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise LmcliError(f"cannot be written: {error.strerror or error}.", path) from error
    finally:
        if os.path.lexists(aside):
            remove(aside)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LmcliError(f"cannot be written: {error.strerror}.", path) from error


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    # backslashreplace turns the lone surrogates of an undecodable file name into valid JSON escapes.
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    write_bytes(path, text.encode(errors="backslashreplace"))


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a stored JSON object, such as a config or a manifest."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}.", path) from error
    except json.JSONDecodeError as error:
        raise InputError(f"is damaged: not valid JSON ({error.msg}).", path, error.lineno) from error
    except UnicodeDecodeError as error:
        raise InputError("is damaged: not UTF-8 text.", path) from error
    if not isinstance(value, kind):
        raise InputError(f"is damaged: a JSON {'object' if kind is dict else 'array'} was expected.", path)
    return value

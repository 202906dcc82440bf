"""What a command gives, and how each kind reaches stdout or a file."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmcli.cli.display import Display
from lmcli.errors import InputError, LmcliError
from lmcli.store.atomic import writing

Result = dict[str, Any]


@dataclass
class Tabled:
    """One result, which a terminal shows as tables."""

    result: Result
    tables: Callable[[Result], list[Any]] | None
    failure: LmcliError | None = None


@dataclass
class Stream:
    records: Iterator[Result]
    out: str | None
    overwrite: bool


@dataclass
class Vectors(Stream):
    key: str


def json_line(result: Result) -> bytes:
    # backslashreplace spells a lone surrogate as its JSON escape.
    return json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _print(result: Result) -> None:
    sys.stdout.buffer.write(json_line(result))
    sys.stdout.buffer.flush()


def _write_file(stream: Stream, path: Path) -> Result:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError("is a folder, link, pipe or device. Give -o a file name, or redirect stdout.", path)
    if path.exists() and not stream.overwrite:
        raise InputError("already exists. Pass --overwrite to replace it.", path)
    count = 0
    with writing(path) as aside:
        aside.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(stream, Vectors):
            from lmcli.store.vectors import write_vectors

            answers = (record[stream.key] for record in stream.records)
            count = write_vectors(aside, (answer and answer["embedding"] for answer in answers))
        else:
            with aside.open("wb") as file:
                for record in stream.records:
                    file.write(json_line(record))
                    count += 1
    return {"kind": "embeddings" if isinstance(stream, Vectors) else "records", "path": str(path), "records": count}


def print_result(outcome: Result | Tabled | Stream, display: Display, is_spokesman: bool) -> None:
    if isinstance(outcome, Stream):
        if is_spokesman and outcome.out not in (None, "-"):
            outcome = _write_file(outcome, Path(str(outcome.out)))
        else:
            for record in outcome.records:
                if is_spokesman:
                    display.end_progress()
                    _print(record)
            return
    display.end_progress()
    shown = outcome if isinstance(outcome, Tabled) else Tabled(outcome, None)
    if is_spokesman and shown.tables and sys.stdout.isatty():
        from rich.console import Console

        Console(highlight=False).print(*shown.tables(shown.result))
    elif is_spokesman:
        _print(shown.result)
    if shown.failure:
        raise shown.failure

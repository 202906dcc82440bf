"""The file of `eval --errors`."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from lmcli import events
from lmcli.errors import InputError
from lmcli.store.atomic import writing
from lmcli.tasks.report import Mistake


def check_mistake_file(path: Path, overwrite: bool, inputs: Iterable[str | Path | None]) -> None:
    """Before the scoring, which may take long."""
    if str(path) == "-" or path.is_symlink() or (path.exists() and not path.is_file()):
        raise InputError("is not a plain file. Give --errors a file's name.", path)
    if path.exists() and any(place and Path(place).is_file() and path.samefile(place) for place in inputs):
        raise InputError("is the data itself. Give --errors another name.", path)
    if path.exists() and not overwrite:
        raise InputError("already exists. Pass --overwrite to replace it.", path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot be written, as {folder} is no folder that you may write in.", path)


def write_mistakes(path: Path, mistakes: Sequence[Mistake]) -> None:
    with writing(path) as aside:
        aside.parent.mkdir(parents=True, exist_ok=True)
        with aside.open("w", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(mistake, ensure_ascii=False) + "\n" for mistake in mistakes)
    events.note(f"Mistakes: {len(mistakes):,}, in {path}.")

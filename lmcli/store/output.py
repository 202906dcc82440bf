"""The folder that a stage writes: chosen, locked, and marked finished last."""

import os
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from lmcli import events
from lmcli.errors import InputError
from lmcli.store.adapters import with_local_base
from lmcli.store.atomic import sync
from lmcli.store.locks import BUSY, locked
from lmcli.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from lmcli.store.model_files import GENERATION_FILE
from lmcli.store.ownership import (
    CARD_FILE,
    LOCK_FILE,
    check_folder_replaceable,
    clear,
    discard,
    is_users_own,
    kind_of,
    written,
)
from lmcli.store.workspace import new_run_folder


def _holds_work(folder: Path) -> bool:
    """Checkpoints, or the runs of a sweep."""
    own = written(folder, kind_of(folder))
    return any(kind in ("checkpoint", "model") and path.name[0] != "." for path, kind in own.items())


def _holds_others(folder: Path) -> bool:
    return bool(set(folder.iterdir()) - {folder / LOCK_FILE, *written(folder, kind_of(folder))})


def _replacement(path: Path) -> Path:
    path = path.resolve()
    return path.parent / f".{path.name}.new"


def _is_finished(folder: Path) -> bool:
    manifest = read_manifest(folder)
    return manifest is not None and manifest.finished


def _move_contents(source: Path, target: Path, staying: tuple[str, ...] = ()) -> None:
    for path in sorted(source.iterdir()):
        place = target / path.name
        if place.is_dir() and path.is_dir():
            _move_contents(path, place)
            path.rmdir()
        elif is_users_own(place):
            path.unlink()
        elif path.name not in staying:
            path.replace(place)


def _move_in(path: Path, manifest: Manifest) -> None:
    """File by file, so that the user's own never move. After a kill at any point, it can be done again."""
    replacement = _replacement(path)
    path.mkdir(exist_ok=True)
    with locked(path / LOCK_FILE, path):
        earlier = read_manifest(path)
        if earlier and earlier.started != manifest.started:
            check_folder_replaceable(path, manifest.kind)
            replace(earlier, finished=False).write(path)
            clear(path, earlier.kind)
        replace(manifest, finished=False).write(path)
        clear(path, manifest.kind, only_half_written=True)
        _move_contents(replacement, path, staying=(MANIFEST_FILE, LOCK_FILE))
        sync(path)
        manifest.write(path)
        discard(replacement, "")
        (path / LOCK_FILE).unlink(missing_ok=True)


def _complete_finish(path: Path) -> None:
    """Do what is left of `finish`, for a run that was killed within it."""
    replacement = _replacement(path)
    if (manifest := read_manifest(replacement)) and manifest.finished:
        with locked(replacement / LOCK_FILE, path):
            _move_in(path, manifest)
    elif manifest is None and _is_finished(path):
        with suppress(OSError):  # it may be read-only
            (path / LOCK_FILE).unlink(missing_ok=True)


def work_folder(path: Path) -> Path:
    """Where a run for `path` writes: beside a finished result, so that a failure leaves that as it was."""
    return _replacement(path) if _is_finished(path) else path


def check_output(out: str | Path | None, overwrite: bool, resume: bool = False) -> None:
    """Refuse an `-o` that would lose something. Cheap, so stages call it before their slow work."""
    if out is None:
        return
    _complete_finish(path := Path(out))
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError("is a file, and -o needs a folder here. Choose another name.", path)
    manifest = read_manifest(path)
    if manifest is None:
        if not kind_of(path) and _holds_others(path):
            raise InputError("holds files that lmcli did not write. Give -o a new or empty folder.", path)
    elif overwrite or resume:
        return
    elif manifest.finished:
        noun = "set of shards" if manifest.kind == "shards" else manifest.kind
        raise InputError(f"already holds a finished {noun}. Pass --overwrite to replace it.", path)
    elif _holds_work(path):
        raise InputError("holds an unfinished run. Pass --resume to go on, or --overwrite to start again.", path)


def result_line(path: Path, manifest: Manifest) -> dict[str, Any]:
    return {"kind": manifest.kind, "path": str(path), **manifest.result}


class Output:
    """A context in which a stage writes into `folder`, then calls `finish`, which makes that `path`.

    `origin` is the tokenizer or model that the stage starts from. The manifest names its other inputs.
    """

    def __init__(
        self,
        out: str | Path | None,
        name: str,
        manifest: Manifest,
        overwrite: bool = False,
        resume: bool = False,
        origin: Path | None = None,
    ):
        check_output(out, overwrite, resume)
        self.manifest = manifest
        self._resume = resume
        with ExitStack() as stack:
            try:
                self.path = new_run_folder(name) if out is None else Path(out)
                self.folder = work_folder(self.path)
                if not resume:
                    origins = with_local_base(origin) if origin else []
                    check_folder_replaceable(self.path, manifest.kind, [*origins, *manifest.inputs])
                if self.folder != self.path and os.path.ismount(self.path.resolve()):
                    raise InputError("is a mount point, and cannot be replaced. Choose another -o.", self.path)
                self.folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.folder / LOCK_FILE, self.path))
            except OSError as error:
                raise InputError(f"cannot be created: {error.strerror}.", error.filename) from error
            if _is_finished(self.folder):  # by another run, a moment ago
                raise InputError(BUSY, self.path)
            self._lock = stack.pop_all()

    def __enter__(self) -> Self:
        with self._lock:
            # Leftovers go first, so that an earlier run's checkpoints never lie under this run's manifest.
            clear(self.folder, kind_of(self.folder), only_half_written=self._resume)
            self.manifest.write(self.folder)
            self._lock = self._lock.pop_all()
        return self

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        """Mark the folder finished, and return the stage's result line."""
        self.manifest.result = result
        self.manifest.finished = True
        self.manifest.write(self.folder)
        if self.folder == self.path:
            (self.folder / LOCK_FILE).unlink(missing_ok=True)
        else:
            _move_in(self.path, self.manifest)
        for name, what in ((CARD_FILE, "model card"), (GENERATION_FILE, "one")):
            if self.manifest.kind == "model" and is_users_own(own := self.path / name):
                events.note(f"{own} is yours, so it stays in place of a new {what}.")
        return result_line(self.path, self.manifest)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock:
            # A refused input is no stage: left behind, it would block the workspace's choice of the newest one.
            # Beside the user's files it does stay, as the same -o would be refused without its manifest.
            is_refused = isinstance(error, InputError) and not self.manifest.finished
            if is_refused and not _holds_work(self.folder) and not _holds_others(self.folder):
                discard(self.folder, self.manifest.kind)

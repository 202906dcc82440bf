"""The folder that a stage writes: chosen, locked, and marked finished last."""

import fcntl
import os
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from lmcli.errors import InputError
from lmcli.store.atomic import PARTIAL_SUFFIX, remove, sync
from lmcli.store.manifest import Manifest, read_manifest
from lmcli.store.workspace import new_run_folder

CHECKPOINTS = "checkpoints"
_LOCK_FILE = ".lock"


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _LOCK_FILE]


def _has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("step-*"))


def _staging(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.new")


def check_output(out: str | Path | None, overwrite: bool) -> None:
    """Refuse an `-o` that would lose something. Cheap, so stages call it before their slow work."""
    if out is None or not (path := Path(out)).exists():
        return
    if not path.is_dir():
        raise InputError("is a file, and -o needs a folder here. Choose another name.", path)
    manifest = read_manifest(path)
    if manifest is None:
        if any(not entry.name.endswith(PARTIAL_SUFFIX) for entry in _contents(path)):
            raise InputError("holds files that lmcli did not write. Give -o a new or empty folder.", path)
    elif manifest.finished and not overwrite:
        raise InputError(f"already holds a finished {manifest.kind}. Pass --overwrite to replace it.", path)
    elif _has_checkpoints(path) and not overwrite:
        raise InputError(
            "holds an unfinished run. Pass --resume to go on, or --overwrite to start again.", path
        )


class Output:
    """A context in which a stage writes into `folder`, then calls `finish`.

    `folder` is `path` itself, except when a finished result is being replaced: then it lies beside
    `path` until `finish`, so a run that fails leaves the earlier result as it was.
    """

    def __init__(self, out: str | Path | None, name: str, manifest: Manifest, overwrite: bool = False):
        check_output(out, overwrite)
        self.manifest = manifest
        try:
            self.path = new_run_folder(name) if out is None else Path(out)
            earlier = read_manifest(self.path)
            self.folder = _staging(self.path) if earlier and earlier.finished else self.path
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise InputError(f"cannot be created: {error.strerror}.", error.filename) from error
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(
                "is being written by another run. Wait for it, or choose another -o.", self.path
            ) from None

    def __enter__(self) -> Self:
        self.manifest.write(self.folder)
        for leftover in _contents(self.folder):
            if leftover.name != "lmcli.json":
                remove(leftover)
        return self

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        """Mark the folder finished, and return the stage's result line."""
        self.manifest.result = result
        self.manifest.finished = True
        self.manifest.write(self.folder)
        (self.folder / _LOCK_FILE).unlink(missing_ok=True)
        if self.folder != self.path:
            target = self.path.resolve()
            retired = target.with_name(f".{target.name}.old")
            remove(retired)
            target.rename(retired)
            self.folder.rename(target)
            sync(target.parent)
            remove(retired)
        return {"kind": self.manifest.kind, "path": str(self.path), **result}

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A refused input is no stage: left behind, it would block the workspace's choice of the newest one.
        if isinstance(error, InputError) and not self.manifest.finished and not _has_checkpoints(self.folder):
            remove(self.folder)
        os.close(self._lock)

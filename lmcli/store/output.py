"""The folder that a stage writes: chosen, locked, and marked finished last."""

import fcntl
import os
import time
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from lmcli.errors import InputError
from lmcli.store.atomic import PARTIAL_SUFFIX, remove, sync
from lmcli.store.manifest import MANIFEST_FILE, Manifest, read_manifest
from lmcli.store.workspace import new_run_folder

CHECKPOINTS = "checkpoints"
_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 2  # the ranks of a killed launcher take a moment to go


def _contents(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name != _LOCK_FILE]


def has_checkpoints(folder: Path) -> bool:
    return any((folder / CHECKPOINTS).glob("step-*"))


def _beside(path: Path, suffix: str) -> Path:
    path = path.resolve()
    return path.with_name(f".{path.name}.{suffix}")


def _swap_in(path: Path) -> None:
    target, retired = path.resolve(), _beside(path, "old")
    if target.exists():
        remove(retired)
        target.rename(retired)
    _beside(path, "new").rename(target)
    sync(target.parent)
    remove(retired)


def work_folder(path: Path) -> Path:
    """Where a run for `path` writes: beside a finished result, so that a failure leaves that as it was."""
    replacement = read_manifest(_beside(path, "new"))
    if replacement and replacement.finished:  # its run was killed just before the swap, or within it
        _swap_in(path)
    earlier = read_manifest(path)
    return _beside(path, "new") if earlier and earlier.finished else path


def check_output(out: str | Path | None, overwrite: bool, resume: bool = False) -> None:
    """Refuse an `-o` that would lose something. Cheap, so stages call it before their slow work."""
    if out is None or not (path := Path(out)).exists():
        return
    if not path.is_dir():
        raise InputError("is a file, and -o needs a folder here. Choose another name.", path)
    manifest = read_manifest(path)
    if manifest is None:
        if any(not entry.name.endswith(PARTIAL_SUFFIX) for entry in _contents(path)):
            raise InputError("holds files that lmcli did not write. Give -o a new or empty folder.", path)
    elif overwrite or resume:
        return
    elif manifest.finished:
        raise InputError(f"already holds a finished {manifest.kind}. Pass --overwrite to replace it.", path)
    elif has_checkpoints(path):
        raise InputError("holds an unfinished run. Pass --resume to go on, or --overwrite to start again.", path)


def result_line(path: Path, manifest: Manifest) -> dict[str, Any]:
    return {"kind": manifest.kind, "path": str(path), **manifest.result}


class Output:
    """A context in which a stage writes into `folder`, then calls `finish`, which makes that `path`."""

    def __init__(
        self, out: str | Path | None, name: str, manifest: Manifest, overwrite: bool = False, resume: bool = False
    ):
        check_output(out, overwrite, resume)
        self.manifest = manifest
        self._resume = resume
        try:
            self.path = new_run_folder(name) if out is None else Path(out)
            self.folder = work_folder(self.path)
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder / _LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise InputError(f"cannot be created: {error.strerror}.", error.filename) from error
        if not self._acquire():
            os.close(self._lock)
            raise InputError("is being written by another run. Wait for it, or choose another -o.", self.path)

    def _acquire(self) -> bool:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
                continue
            # A run that finished while this one waited has unlinked the lock, and its result must stay.
            return os.fstat(self._lock).st_nlink > 0
        return False

    def __enter__(self) -> Self:
        # Leftovers go first, so that an earlier run's checkpoints never lie under this run's manifest.
        for leftover in _contents(self.folder):
            if leftover.name.endswith(PARTIAL_SUFFIX) or not (self._resume or leftover.name == MANIFEST_FILE):
                remove(leftover)
        self.manifest.write(self.folder)
        return self

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        """Mark the folder finished, and return the stage's result line."""
        self.manifest.result = result
        self.manifest.finished = True
        self.manifest.write(self.folder)
        (self.folder / _LOCK_FILE).unlink(missing_ok=True)
        if self.folder != self.path:
            _swap_in(self.path)
        return result_line(self.path, self.manifest)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # A refused input is no stage: left behind, it would block the workspace's choice of the newest one.
        if isinstance(error, InputError) and not self.manifest.finished and not has_checkpoints(self.folder):
            remove(self.folder)
        os.close(self._lock)

"""One command's tasks on a cluster. Each leaves its files and a receipt in the cache, for a rerun to find."""

import fcntl
import hashlib
import json
import os
import socket
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lmcli import __version__, events
from lmcli.corpus.workers import dask_workers, results_in_order
from lmcli.data.corpora.corpus import Findings
from lmcli.data.corpora.files import CorpusFile
from lmcli.data.corpora.parts import parts_of
from lmcli.data.files.names import file_and_part, is_pipe, source_name
from lmcli.data.files.opening import read_chunks
from lmcli.errors import InputError, LmcliError
from lmcli.store.atomic import make_folder, read_json, remove, write_json
from lmcli.store.locks import locked
from lmcli.store.workspace import writing_in_cache

_TASKS_AHEAD = 20_000  # a task is only names and numbers, and one slow part must not leave the workers idle

T = TypeVar("T")
# Writes into the empty folder that it is given, and returns what JSON can hold.
Task = Callable[[Path], Any]


class Done(NamedTuple):
    folder: Path
    facts: Any


def refuse_pipes(sources: Iterable[str | Path]) -> None:
    for source in filter(is_pipe, sources):
        raise InputError("is a pipe, which workers cannot read. With --cluster, name files.", source_name(source))


def _on_worker(work: Callable[[], T], version: str, needed: Sequence[Path]) -> T:
    if version != __version__:
        raise InputError(f"a worker has lmcli {__version__}, and this is {version}. Install the same everywhere.")
    for path in needed:
        if not path.exists():
            cause = f"is not there for the worker on {socket.gethostname()}."
            raise InputError(f"{cause} The inputs, the outputs and --cache-dir must be on shared storage.", path)
    return work()


def _with_receipt(task: Task, receipt: Path) -> dict[str, Any]:
    if not receipt.exists():
        # A worker that was given up for dead may still be writing, so each attempt has its own folder.
        make_folder(folder := receipt.with_name(f"{receipt.stem}-{uuid.uuid4().hex}"))
        heard: list[events.Event] = []
        with events.listening(heard.append):
            facts = task(folder)
        said = [(event.text, event.is_warning) for event in heard if isinstance(event, events.Message)]
        write_json(receipt, {"folder": folder.name, "facts": facts, "said": said})
    return read_json(receipt)


def _copy_into(target: Path, offset: int, source: Path, size: int) -> None:
    try:
        with target.open("r+b") as file:
            with suppress(OSError):  # without a lock, NFS may write whole pages, and so over a neighbour's bytes
                fcntl.lockf(file, fcntl.LOCK_EX, size, offset)
            file.seek(offset)
            file.writelines(read_chunks(source, [(0, size)]))
            file.flush()
            os.fsync(file.fileno())
            if file.tell() != offset + size:
                raise LmcliError("is cut short. Delete the folder 'cluster' in the cache, and run it again.", source)
    except OSError as error:
        raise LmcliError(f"cannot be written: {error.strerror}.", target) from error


def _copy_task(copy: Callable[[], None], folder: Path) -> None:
    copy()


class Job:
    def __init__(self, command: str, executor: Executor, folder: Path, files: Sequence[CorpusFile]):
        self._command, self._executor, self.folder = command, executor, folder
        self.parts = parts_of(files)
        self._findings = Findings()

    def run(self, activity: str | None, works: Sequence[tuple[Callable[[], T], Sequence[Path]]]) -> list[T]:
        """Each work comes with the paths that its worker must see."""
        calls = (partial(_on_worker, work, __version__, [self.folder, *needed]) for work, needed in works)
        results = []
        for _, result in results_in_order(self._executor.submit, calls, _TASKS_AHEAD):
            results.append(result)
            if activity:
                done, name = len(results), f"{self._command}: {activity}"
                events.emit(events.Progress(name, done, len(works), "parts", finished=done == len(works)))
        return results

    def once(self, step: str, tasks: Sequence[Task], reads_parts: bool = False) -> list[Done]:
        """Run those that no earlier run finished. With `reads_parts`, there is a task for each of `parts`."""
        make_folder(folder := self.folder / step)
        names = {path.name for path in folder.iterdir()}
        paths = [folder / f"{number}.json" for number in range(len(tasks))]
        receipts = {number: read_json(path) for number, path in enumerate(paths) if path.name in names}
        if receipts and reads_parts:
            events.note(f"{self._command}: {len(receipts):,} of {len(tasks):,} parts are done already ({step}).")
        works = {
            number: (
                partial(_with_receipt, task, paths[number]),
                [file_and_part(file.path)[0] for file in self.parts[number]] if reads_parts else [],
            )
            for number, task in enumerate(tasks)
            if number not in receipts
        }
        receipts.update(zip(works, self.run(step if reads_parts else None, list(works.values())), strict=True))
        ordered = [receipts[number] for number in range(len(tasks))]
        for receipt in ordered:
            for text, is_warning in receipt["said"]:
                self._findings.say(events.Message(text, is_warning))
        return [Done(folder / receipt["folder"], receipt["facts"]) for receipt in ordered]

    def drop(self, step: str) -> None:
        """Its receipts stay, so call this only once every step that reads its files is done."""
        for path in (self.folder / step).glob("*-*"):
            remove(path)

    def join(self, pieces: Sequence[tuple[Path, int]], target: Path, step: str | None = None) -> None:
        """Files, with their sizes, end to end: workers write each at its offset. A rerun skips a `step`."""
        offsets = list(accumulate((size for _, size in pieces), initial=0))
        with target.open("ab") as file:
            file.truncate(offsets[-1])
        copies = [
            partial(_copy_into, target, offset, path, size)
            for (path, size), offset in zip(pieces, offsets, strict=False)
            if size
        ]
        if step:
            self.once(step, [partial(_copy_task, copy) for copy in copies])
        else:
            self.run("joining", [(copy, [target]) for copy in copies])


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


@contextmanager
def open_job(
    command: str, address: str, cache: Path, settings: object, files: Sequence[CorpusFile], consulted: object
) -> Iterator[Job]:
    """The same `settings` find an earlier run's work. It counts if `files` and `consulted` have not changed since."""
    home = cache.absolute() / "cluster" / f"{command}-{_key([Path.cwd(), settings])}"
    with dask_workers(address) as executor:
        with writing_in_cache(home):
            (lock := home / ".lock").touch()
        with locked(lock, home):
            job = Job(command, executor, home, files)
            stats = [file_and_part(file.path)[0].stat() for file in files]
            state = [__version__, consulted, job.parts, [(stat.st_size, stat.st_mtime_ns) for stat in stats]]
            job.folder = home / _key(state)
            for stale in set(home.iterdir()) - {job.folder, lock}:
                remove(stale)
            make_folder(job.folder)
            yield job
        remove(home)

"""Work on many items, in order, on an executor of `concurrent.futures`' kind: local processes, or a cluster."""

import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lmcli import events
from lmcli.errors import InputError, LmcliError
from lmcli.runtime.extras import require
from lmcli.runtime.signals import exit_with_parent

_BLOCKS_AHEAD_FOR_EACH_WORKER = 3

T = TypeVar("T")
R = TypeVar("R")


class BlockResult(NamedTuple):
    facts: dict[str, Any]
    parts: list[bytes]


Work = Callable[[bytes], BlockResult]
# Called once in each worker, so that a model or a table is set up once. A module's function, or a `partial` of one.
MakeWork = Callable[[], Work]

_work_here: MakeWork  # of this process, if it is a worker


def _start_worker(make_work: MakeWork, parent: int) -> None:
    global _work_here
    _work_here = cache(make_work)  # made with the first block, whose result then carries any failure
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the command's to handle
    exit_with_parent(parent)


def _do(block: bytes) -> BlockResult:
    return _work_here()(block)


def _local_processes(make_work: MakeWork, procs: int) -> Executor:
    """Not the standard pool, whose workers would run a calling script again."""
    from loky import ProcessPoolExecutor

    one_thread = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return ProcessPoolExecutor(procs, initializer=_start_worker, initargs=(make_work, os.getpid()), env=one_thread)


@contextmanager
def dask_workers(address: str) -> Iterator[Executor]:
    """`address` is a scheduler's, or that of the file that it wrote. Dask gives a dead worker's tasks to another."""
    require("--cluster", "cluster", "distributed")
    from distributed import Client, KilledWorker
    from distributed.client import ClosedClientError

    is_file = address.endswith(".json")
    if not address.strip() or (is_file and not Path(address).is_file()):
        raise InputError(f"--cluster takes a scheduler's address or its JSON file, and '{address}' is neither.")
    events.note(f"Connecting to {address}.")
    try:
        client = Client(**{"scheduler_file" if is_file else "address": address}, set_as_default=False)
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"no Dask scheduler answers at '{address}' ({error}). Check --cluster.") from None
    again = "Run the same command again: finished parts are kept."
    with client:  # closing it cancels the tasks that have not begun
        threads = sum(client.nthreads().values())
        events.note(f"Threads in the cluster: {threads:,}." if threads else "Waiting for a worker to join the cluster.")
        try:
            yield client.get_executor(pure=False)
        except KilledWorker:
            raise LmcliError(f"several workers died on one part, perhaps for want of memory. {again}") from None
        except (CancelledError, ClosedClientError):
            logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # closing would log a traceback
            raise LmcliError(f"the scheduler at '{address}' has gone, or cancelled the work. {again}") from None


def results_in_order(submit: Callable[[T], Future[R]], items: Iterable[T], ahead: int) -> Iterator[tuple[T, R]]:
    """Each item with its result. About `ahead` are under way at a time."""
    waiting: deque[tuple[T, Future[R]]] = deque()
    for item in items:
        waiting.append((item, submit(item)))
        while waiting and (len(waiting) > ahead or waiting[0][1].done()):
            done, future = waiting.popleft()
            yield done, future.result()
    while waiting:
        done, future = waiting.popleft()
        yield done, future.result()


def in_order(
    make_work: MakeWork, items: Iterable[T], block_of: Callable[[T], bytes], procs: int
) -> Iterator[tuple[T, BlockResult]]:
    """Each item with the result of its block. Only a few are ever under way."""
    items = iter(items)
    first = list(islice(items, 2))
    if procs == 1 or len(first) < 2:
        work = make_work()
        yield from ((item, work(block_of(item))) for item in chain(first, items))
        return
    ahead = _BLOCKS_AHEAD_FOR_EACH_WORKER * procs
    try:
        with _local_processes(make_work, procs) as executor:
            yield from results_in_order(lambda item: executor.submit(_do, block_of(item)), chain(first, items), ahead)
    except BrokenExecutor:
        raise LmcliError("a worker was killed, perhaps for want of memory. Try fewer with --procs.") from None

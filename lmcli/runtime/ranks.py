"""The processes of one job. With a single rank, control messages go nowhere.

Control messages travel as JSON over gloo, so that no pickle is read, no GPU is made to
wait, and a rank may wait for days while the leader tokenizes or a pipe stays silent.
"""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from lmcli import events
from lmcli.errors import LmcliError, describe, rebuild
from lmcli.runtime import wire
from lmcli.runtime.signals import exit_with_parent

RENDEZVOUS_FILE = "LMCLI_RENDEZVOUS"
_PATIENCE = timedelta(days=20)


class LostRank(LmcliError):
    """Another rank went away: the consequence of a failure, not its cause."""


def is_lost_contact(error: Exception) -> bool:
    """FSDP calls gloo itself, whose errors have no class of their own. NCCL would wait instead."""
    return isinstance(error, LostRank) or (isinstance(error, RuntimeError) and "gloo/transport/" in str(error))


@dataclass
class Ranks:
    index: int = 0
    count: int = 1
    control: Any = None  # the gloo group

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    @contextmanager
    def _exchanging(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise LostRank(f"rank {self.index} lost contact with another rank ({reason})") from error

    def gather(self, payload: bytes) -> list[bytes]:
        """Every rank's payload, on every rank."""
        if self.count == 1:
            return [payload]
        sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(self.count)]
        with self._exchanging():
            distributed.all_gather(sizes, torch.tensor([len(payload)]), self.control)
            padded = bytearray(payload.ljust(max(1, *map(int, sizes))))
            parts = [torch.empty(len(padded), dtype=torch.uint8) for _ in range(self.count)]
            distributed.all_gather(parts, torch.frombuffer(padded, dtype=torch.uint8), self.control)
        return [part[: int(size)].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]

    def from_each(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on every rank; every rank gets all the results, as `wire` carries them, or the first error."""
        if self.count == 1:
            return [work()]
        try:
            own = {"value": work()}
        except LmcliError as error:
            own = {"error": describe(error)}
        messages = list(map(wire.loads, self.gather(wire.dumps(own))))
        if failures := [message["error"] for message in messages if "error" in message]:
            raise rebuild(failures[0])
        return [message["value"] for message in messages]

    def from_leader(self, decide: Callable[[], Any]) -> Any:
        """Run `decide` on the leader alone; every rank gets its result, or its error."""
        return self.from_each(decide if self.is_leader else lambda: None)[0]

    def _reduced(self, values: Sequence[float], operation: Any) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        with self._exchanging():
            distributed.all_reduce(tensor, operation, self.control)
        return tensor.tolist()

    def maximum(self, values: Sequence[float]) -> list[float]:
        return self._reduced(values, distributed.ReduceOp.MAX)

    def total(self, counts: Sequence[int]) -> list[int]:
        return list(map(int, self._reduced(counts, distributed.ReduceOp.SUM)))

    def broadcast(self, tensor: Tensor) -> None:
        """Of a tensor on the CPU."""
        if self.count > 1:
            with self._exchanging():
                distributed.broadcast(tensor, 0, self.control)

    def start_sum(self, tensor: Tensor) -> Callable[[], None]:
        """Sum a tensor of the device in place, beside other work. Call the result before reading it."""
        with self._exchanging():
            work = distributed.all_reduce(tensor, async_op=True)

        def wait() -> None:
            with self._exchanging():
                work.wait()

        return wait

    def concatenated(self, own: Tensor) -> Tensor:
        """Every rank's tensor of the device, joined along the first side."""
        joined = own.new_empty(self.count, *own.shape)
        with self._exchanging():
            distributed.all_gather(list(joined), own.contiguous())
        return joined.flatten(0, 1)

    def exchanged(self, parts: Tensor) -> Tensor:
        """Part i goes to rank i, and part i of the result comes from it."""
        received = parts.new_empty(parts.shape)
        with self._exchanging():
            distributed.all_to_all_single(received, parts.contiguous())
        return received


def launched_rank_count() -> int | None:
    """The size of the job that torchrun or `launch` started this process in, if one did."""
    return int(os.environ["WORLD_SIZE"]) if {"WORLD_SIZE", "RANK", "LOCAL_RANK"} <= os.environ.keys() else None


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


@cache
def _connect(device: torch.device, count: int) -> Ranks:
    """Once for each process: a second meeting would find the addresses of the first in torchrun's store."""
    index = int(os.environ["RANK"])
    exit_with_parent(os.getppid())
    if not distributed.is_initialized():
        rendezvous = f"file://{os.environ[RENDEZVOUS_FILE]}" if RENDEZVOUS_FILE in os.environ else "env://"
        on_gpu = device.type == "cuda"
        distributed.init_process_group(
            "nccl" if on_gpu else "gloo", rendezvous, rank=index, world_size=count, device_id=device if on_gpu else None
        )
    return Ranks(index, count, distributed.new_group(backend="gloo", timeout=_PATIENCE))


def _disconnect(ranks: Ranks) -> None:
    # The group's threads end with its last reference. One that frees a tensor while Python exits aborts the process.
    ranks.control = None
    if distributed.is_initialized():
        distributed.destroy_process_group()


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    """Join the job that this process was started in. Only the leader's events are shown."""
    count = launched_rank_count() or 1
    if count == 1:
        yield Ranks()
        return
    ranks = _connect(device, count)
    # Not after an error: with a peer gone, NCCL's shutdown can wait for ever.
    atexit.unregister(_disconnect)
    with nullcontext() if ranks.is_leader else events.listening(lambda event: None):
        yield ranks
    atexit.register(_disconnect, ranks)

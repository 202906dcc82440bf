"""The next step's host work, done on a thread while the device runs this one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context

import torch

from lmcli.tasks.base import Example
from lmcli.training.gradients import Gradients, Prepared

Step = tuple[Sequence[Example], Prepared | None]


class BatchPrefetcher:
    """A step follows from its number alone, so making it early changes no result. Its errors wait for its turn."""

    def __init__(self, examples_at: Callable[[int], Sequence[Example]], gradients: Gradients, steps: int | None):
        self._examples_at, self._gradients, self._steps = examples_at, gradients, steps
        self._thread = ThreadPoolExecutor(1, "lmcli-batches")  # which starts with its first job
        self._coming: dict[int, Future[Step]] = {}

    def _make(self, step: int) -> Step:
        device = self._gradients.network.device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # a new thread begins on GPU 0, and would pin its memory through that
        examples = self._examples_at(step)
        return examples, self._gradients.prepare(examples)

    def take(self, step: int) -> Step:
        coming, self._coming = self._coming.get(step), {}
        made = coming.result() if coming else (self._examples_at(step), None)
        if self._gradients.passes.works_ahead and step + 1 != self._steps:
            self._coming[step + 1] = self._thread.submit(copy_context().run, self._make, step + 1)
        return made

    def wait(self) -> None:
        """Until the thread has done with the network."""
        wait(self._coming.values())

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

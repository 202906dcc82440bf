"""The queue. Whatever arrives while the model is busy becomes its next batch, so an idle server waits for nobody."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from lmcli.runtime.cores import dismiss_helper_threads
from lmcli.server.metrics import Metrics

Work = Callable[[list[Any]], Sequence[Any]]  # one output for each input
# A larger batch is no quicker for each input, and its first request waits for its last.
_BATCH_INPUTS = 128
_JOINED_INPUTS = 4096  # a batch holds on to all that joined it, so under a steady load it must end


@dataclass(eq=False)
class _Job:
    kind: Hashable
    work: Work
    inputs: list[Any]
    outputs: asyncio.Future[list[Any]]


class Batcher:
    """Its state belongs to the event loop. The model runs on one other thread."""

    def __init__(self, metrics: Metrics):
        dismiss_helper_threads()  # those that loaded the model
        self._metrics = metrics
        self._waiting: dict[_Job, None] = {}  # in order of arrival, and quick to leave
        self._thread = ThreadPoolExecutor(1, "lmcli-model")
        self._running: asyncio.Task[None] | None = None
        self._in_batch: list[_Job] = []
        self._inputs: list[Any] = []

    def submit(self, kind: Hashable, work: Work, inputs: list[Any]) -> asyncio.Future[list[Any]]:
        """Jobs of one `kind` may share a call of `work`. To cancel the future takes the job off the queue."""
        job = _Job(kind, work, inputs, asyncio.get_running_loop().create_future())
        self._waiting[job] = None
        job.outputs.add_done_callback(lambda _: self._waiting.pop(job, None))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run_all())
        return job.outputs

    def stop_if_abandoned(self) -> None:
        """For the model's thread to call between passes, of which a long completion has hundreds."""
        if self._in_batch and all(job.outputs.done() for job in self._in_batch):
            raise ConnectionAbortedError("every client of the batch has gone")

    def take_arrivals(self) -> list[Any]:
        """For the model's thread to call between passes. What it gets also joins the list that `work` was given.

        While a batch runs, the event loop only adds and removes single jobs, so a copy of the queue needs no lock.
        """
        if len(self._inputs) >= _JOINED_INPUTS:
            return []
        # None may pass a job of another kind, or that one could starve.
        jobs = list(takewhile(lambda job: job.kind == self._in_batch[0].kind, self._waiting.copy()))
        for job in jobs:
            self._waiting.pop(job, None)
        self._in_batch += jobs
        self._inputs += (inputs := [each for job in jobs for each in job.inputs])
        return inputs

    def close(self) -> None:
        self._thread.shutdown()

    async def _run_all(self) -> None:
        while self._waiting:
            await self._run(self._next_batch())

    def _next_batch(self) -> list[_Job]:
        """The oldest job and others of its kind, so that no kind starves."""
        kind, size, batch = next(iter(self._waiting)).kind, 0, list[_Job]()
        for job in [job for job in self._waiting if job.kind == kind]:
            size += len(job.inputs)
            if batch and size > _BATCH_INPUTS:
                break
            batch.append(job)
            del self._waiting[job]
        return batch

    async def _run(self, jobs: list[_Job]) -> None:
        if not (jobs := [job for job in jobs if not job.outputs.done()]):
            return
        inputs, loop = [each for job in jobs for each in job.inputs], asyncio.get_running_loop()
        self._metrics.batch_inputs.observe(len(inputs))
        self._in_batch, self._inputs = jobs, inputs
        try:
            with self._metrics.batch_seconds.time():
                outputs = iter(await loop.run_in_executor(self._thread, copy_context().run, jobs[0].work, inputs))
        except Exception as error:
            if len(jobs) == 1 and not jobs[0].outputs.done():
                jobs[0].outputs.set_exception(error)
        else:
            for job in jobs:
                own = list(islice(outputs, len(job.inputs)))
                if not job.outputs.done():
                    job.outputs.set_result(own)
        self._in_batch, self._inputs = [], []
        # After a failure, each half runs again, until the job that is to blame fails alone.
        await self._run(jobs[: len(jobs) // 2])
        await self._run(jobs[len(jobs) // 2 :])

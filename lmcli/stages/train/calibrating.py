"""From a model's outputs on data that it has not seen, to a head whose scores mean what they say."""

import io
import math
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, TypedDict

import numpy as np
import torch

from lmcli.data.records import Record
from lmcli.model.network import Network
from lmcli.tasks.base import BatchRunner
from lmcli.tasks.metrics.report import Report
from lmcli.tasks.supervised.common.base import SupervisedTask
from lmcli.tasks.supervised.common.calibration import fitted_factor, fitted_thresholds

_BYTES_IN_MEMORY = 2**25


class Calibration(TypedDict):
    factor: float
    thresholds: list[float] | None


class HeldOutAnswers:
    """The outputs of one model on dev, or of each fold's model on its fold. They can be graded again and again."""

    def __init__(self, task: SupervisedTask):
        self._task, self._records = task, list[Record]()
        # Outputs grow with records times labels, so many go to disk.
        self._file = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (open as long as this lives)
        # For each of a scorer's calls of its runner: the place, shape and type of every output.
        self._layouts: dict[int, list[tuple[int, tuple[int, ...], np.dtype]]] = defaultdict(list)
        weakref.finalize(self, self._file.close)

    def add(self, records: Sequence[Record], run: BatchRunner) -> None:
        calls = count()

        def recording(read: Any, sequences: Iterable[Any]) -> Iterator[np.ndarray]:
            layouts = self._layouts[next(calls)]
            self._file.seek(0, io.SEEK_END)
            for output in run(read, sequences):
                layouts.append((self._file.tell(), output.shape, output.dtype))
                self._file.write(output.tobytes())
                yield output

        self._task.scorer(records, "the training data's")(recording)
        self._records += records

    def _recorded(self, call: int) -> Iterator[np.ndarray]:
        for place, shape, dtype in self._layouts[call]:
            self._file.seek(place)
            yield np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

    def _report(self, score: Callable[[BatchRunner], Report], factor: float) -> Report:
        calls = count()

        def replaying(read: Any, sequences: Iterable[Any]) -> Iterator[np.ndarray]:
            for _, output in zip(sequences, self._recorded(next(calls)), strict=True):
                yield output if factor == 1 else self._task.scaled_output(output, factor)

        return score(replaying)

    def graded(self, calibrates: bool) -> tuple[Calibration, Report]:
        """The report is of the outputs as the calibration leaves them."""
        task, calibration = self._task, Calibration(factor=1.0, thresholds=None)
        report = self._report(score := task.scorer(self._records, "the training data's"), 1)
        if not (calibrates and report.outputs):
            return calibration, report
        logits, actual = report.outputs()
        calibration["factor"] = factor = fitted_factor(logits, actual)
        if actual.ndim == 2:
            calibration["thresholds"] = fitted_thresholds(logits * factor, actual)
            task.settings = replace(task.settings, thresholds=calibration["thresholds"])
        return calibration, self._report(score, factor)


@torch.no_grad()
def fold_into_head(network: Network, calibration: Calibration) -> None:
    for weight in network.classifier.parameters() if network.config.classifier else ():
        weight.mul_(calibration["factor"])

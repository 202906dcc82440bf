"""Run a model over any number of sequences: sorted by length, packed, and shared among the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count

import numpy as np
import torch

from lmcli import events
from lmcli.data.packing import fill_batches
from lmcli.errors import LmcliError
from lmcli.model.network import NanOutputError, Network
from lmcli.runtime.device import forget_shapes, free_cached_memory, is_out_of_memory, selected
from lmcli.runtime.ranks import Ranks
from lmcli.tasks.base import S

# A CPU is fastest while a batch's activations stay in its cache, which counts for more when products are quick.
_BATCH_TOKENS = {"cpu": 2048, "int8": 1024, "mps": 8192, "cuda": 32768}
_MOST_SHARDED_TOKENS = 4096  # such a model is large, and its batch cannot be halved if memory runs out
# Sorting happens within this many batches, which bounds the memory.
_BATCHES_AT_ONCE = 64
# And within fewer where their outputs could be more than this, as a score for every label of every token.
_OUTPUTS_AT_ONCE = 2**25
# Batches shrink to give every rank one, but below this many tokens a smaller one is no quicker.
_LEAST_SHARE = 2048


def _in_inference_mode(work: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
    with torch.inference_mode():
        return work()


@dataclass
class Runner:
    """A `tasks.base.BatchRunner`. Every rank must call it with the same sequences, and every rank gets all outputs."""

    network: Network
    ranks: Ranks = field(default_factory=Ranks)
    activity: str | None = None  # shown as progress, if given
    _batch_numbers: Iterator[int] = field(default_factory=count)

    def _read_batch(self, read: Callable[[Network, list[S]], Sequence[np.ndarray]], batch: list[S]) -> list[np.ndarray]:
        forget_shapes(self.network.device, next(self._batch_numbers))
        network, run_sharded = self.network, self.network.run_sharded
        try:
            with selected(network.device), network.autocast():
                return list((run_sharded or _in_inference_mode)(partial(read, network, batch)))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if run_sharded:  # the other ranks are in the middle of this batch
                raise LmcliError("out of memory while scoring. Resume on more ranks, or lower --max-length.") from error
            if len(batch) == 1:
                raise LmcliError("one sequence does not fit in memory. Lower --max-length.") from error
        free_cached_memory(self.network.device)  # outside the handler, whose traceback keeps the activations alive
        half = len(batch) // 2
        return self._read_batch(read, batch[:half]) + self._read_batch(read, batch[half:])

    def __call__(
        self, read: Callable[[Network, list[S]], Sequence[np.ndarray]], sequences: Iterable[S]
    ) -> Iterator[np.ndarray]:
        if self.network.training:
            self.network.eval()
        capacity = _BATCH_TOKENS["int8" if self.network.is_int8 else self.network.device.type]
        total = len(sequences) if isinstance(sequences, Sequence) else None
        done, ranks = 0, self.ranks
        if is_sharded := bool(self.network.run_sharded):
            # Sharded ranks must make the same passes, which a batch that generates cannot promise: all read every one.
            ranks, capacity = Ranks(), min(capacity, _MOST_SHARDED_TOKENS)
        fitting = _OUTPUTS_AT_ONCE // (capacity * max(1, len(self.network.config.labels)))
        for chunk in fill_batches(sequences, len, capacity * min(_BATCHES_AT_ONCE, max(ranks.count, fitting))):
            lengths = [len(sequence) for sequence in chunk]
            longest_first = sorted(range(len(chunk)), key=lengths.__getitem__, reverse=True)
            outputs: dict[int, np.ndarray] = {}
            size = min(capacity, max(_LEAST_SHARE, -(-sum(lengths) // ranks.count)))
            for number, indices in enumerate(fill_batches(longest_first, lengths.__getitem__, size)):
                if number % ranks.count == ranks.index:
                    outputs.update(zip(indices, self._read_batch(read, [chunk[i] for i in indices]), strict=True))
                done += len(indices)
                if self.activity:
                    events.emit(events.Progress(self.activity, done, total, "sequences"))
            if is_sharded and not self.ranks.is_leader:  # other cards may round otherwise, and all must decide alike
                outputs = {}
            outputs = dict(chain(*self.ranks.from_each(partial(list, outputs.items()))))
            if not (np.concatenate(list(outputs.values()), axis=None) < np.inf).all():
                raise NanOutputError
            yield from (outputs[index] for index in range(len(chunk)))
